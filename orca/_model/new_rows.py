"""Finds the rows that new ids take in a model's tensors, by watching the model look them up."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from orca._arrow import nested
from orca._arrow.encoding import counts


class CannotGrowError(Exception):
    """Says why a model cannot take new ids."""


class Lookups(TorchFunctionMode):
    """Records the indices that are passed to any torch function together with a watched tensor."""

    def __init__(self, watched: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.indices: dict[int, list[torch.Tensor]] = {id(each): [] for each in watched}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in nested.leaves([args, kwargs]) if torch.is_tensor(each)]
        for table in tensors:
            if id(table) in self.indices:
                others = [each for each in tensors if each is not table]
                self.indices[id(table)] += [each.clone() for each in others if _is_index(each)]
        return function(*args, **kwargs)

    def of(self, tensor: torch.Tensor) -> list[int]:
        """Return all the indices that were recorded for a tensor, in order."""
        return [index for each in self.indices[id(tensor)] for index in each.flatten().tolist()]


def _is_index(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


@dataclass(frozen=True, order=True)
class Section:
    """The rows of one vocabulary's new ids in a grown tensor, and its row for unseen values."""

    unseen: int
    first: int
    last: int


def sections(unseen: list[int], first: list[int], last: list[int]) -> list[Section]:
    """Return the sections that a tensor's lookups show.

    The three lists are for the same rows with unseen values, the first new ids, and the last.
    """
    if not len(unseen) == len(first) == len(last):
        return []
    found = {Section(*each) for each in zip(unseen, first, last, strict=True)}
    return sorted(each for each in found if each.unseen != each.first)


@dataclass(frozen=True)
class Expansion:
    """Says, for each axis of a tensor that grows, which old row each row is a copy of."""

    old_shape: torch.Size
    sources: dict[int, torch.Tensor]

    @classmethod
    def of(
        cls,
        name: str,
        old_shape: torch.Size,
        new_shape: torch.Size,
        looked_up: Sequence[Section],
        vocabulary_sizes: Sequence[tuple[int, int]],
    ) -> "Expansion":
        """Explain a tensor's new shape by its lookups, or else by one vocabulary's two sizes."""
        failure = CannotGrowError(
            f"{name} goes from shape {tuple(old_shape)} to {tuple(new_shape)}, which is not one "
            "more row for each new id"
        )
        if len(old_shape) != len(new_shape):
            raise failure
        sources = {}
        for axis, (old, new) in enumerate(zip(old_shape, new_shape, strict=True)):
            if old == new:
                continue
            rows = _sources(old, new, looked_up)
            if rows is None and (old, new) in vocabulary_sizes:
                rows = _sources(old, new, [Section(counts.UNSEEN, old, new - 1)])
            if rows is None:
                raise failure
            sources[axis] = rows
        return cls(old_shape, sources)

    def new_rows(self, axis: int) -> torch.Tensor:
        """Return the rows of the new ids, which are those that repeat an earlier row."""
        rows = self.sources[axis]
        return torch.nonzero(rows[1:] <= rows.cummax(0).values[:-1]).flatten() + 1

    def __call__(self, value: Any) -> Any:
        """Expand the tensor, or one that an optimizer keeps for it. Any other value passes."""
        if not torch.is_tensor(value) or value.ndim != len(self.old_shape):
            return value
        for axis, rows in self.sources.items():
            if value.shape[axis] == self.old_shape[axis]:  # Adafactor averages over an axis.
                value = value.index_select(axis, rows)
        return value


def _sources(old: int, new: int, found: Sequence[Section]) -> torch.Tensor | None:
    """Return the old row for each of ``new`` rows, or None if the sections do not add up."""
    is_old = torch.ones(new, dtype=torch.bool)
    for section in found:
        if not (0 <= section.unseen < new and 0 <= section.first <= section.last < new):
            return None
        is_old[section.first : section.last + 1] = False
    if int(is_old.sum()) != old:
        return None
    rows = is_old.cumsum(0) - 1
    for section in found:
        rows[section.first : section.last + 1] = int(rows[section.unseen])
    return rows
