"""Separates per-row predictions from the rest of a model's output, such as a cache or a penalty."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from orca._arrow import nested
from orca._runtime import randomness

# The keys and indices that lead to a part of the output.
Path = tuple[object, ...]
Shape = tuple[int, ...]
# Hugging Face's names. Its older key-value caches are plain tuples of tensors.
_NO_PREDICTION = ("loss", "past_key_values")
_SCORES = ("logits",)


def is_column(part: object) -> bool:
    """Whether a part is a list of plain values, which counts as one array."""
    if not isinstance(part, list | tuple):
        return False
    return all(isinstance(each, str | bytes | int | float) for each in part)


def _children(part: Any) -> list[tuple[object, Any]] | None:
    if isinstance(part, Mapping):
        return [(key, each) for key, each in part.items() if key not in _NO_PREDICTION]
    if nested.is_sequence(part) and not is_column(part):
        return list(enumerate(part))
    return None


def _arrays(part: Any, path: Path = ()) -> Iterator[tuple[Path, Shape]]:
    if isinstance(part, torch.Tensor | np.ndarray):
        yield path, tuple(part.shape)
    elif is_column(part):
        yield path, (len(part),)
    for step, child in _children(part) or ():
        yield from _arrays(child, (*path, step))


def arrays_of(output: Any, without: Collection[Path] = ()) -> Any:
    """Return an output's arrays, except those at the paths ``without``, or None if it has none."""

    def kept(part: Any, path: Path) -> Any:
        children = _children(part)
        if children is None:
            is_array = isinstance(part, torch.Tensor | np.ndarray) or is_column(part)
            return part if is_array and path not in without else None
        found = {step: kept(child, (*path, step)) for step, child in children}
        found = {step: each for step, each in found.items() if each is not None}
        if not found:
            return None
        return found if isinstance(part, Mapping) else list(found.values())

    return kept(output, ())


class RowParts:
    """Finds which of a model's output arrays have one entry per row, and remembers the answer.

    One batch cannot show that: the state of a two-layer LSTM looks like two rows. So a model with
    several outputs is also run once on a small batch of another size.
    """

    def __init__(self) -> None:
        self._others: set[Path] | None = None

    def select(self, output: Any, features: Any, rows: int, forward: Callable[[Any], Any]) -> Any:
        """Return the parts of the output for a batch that have one entry a row."""
        if self._others is None:
            self._others = _not_per_row(dict(_arrays(output)), features, rows, forward)
        return arrays_of(output, self._others) if self._others else output


def _not_per_row(
    shapes: dict[Path, Shape], features: Any, rows: int, forward: Callable[[Any], Any]
) -> set[Path]:
    """Return the paths of the arrays that do not have one entry per row.

    If that cannot be determined, the result is empty, and a wrong shape raises an error later.
    """
    if len(shapes) < 2 or not all(_has_rows(each, rows) for each in nested.leaves(features)):
        return set()
    other_rows = 3 if rows == 2 else 2
    other_shapes: dict[Path, Shape] = {}
    with contextlib.suppress(Exception), randomness.seeded(0):  # It need not take such a batch.
        repeated = nested.apply(lambda each: _first_row(each, other_rows), features)
        other_shapes = dict(_arrays(forward(repeated)))
    if other_shapes.keys() != shapes.keys():
        return set()
    others = set()
    for path, shape in shapes.items():
        other = other_shapes[path]
        squeezed = rows == 1 and len(shape) < len(other)
        if other[:1] != (other_rows,) or not (shape[:1] == (rows,) or squeezed):
            others.add(path)
    if _SCORES in others or len(others) == len(shapes):
        return set()
    return others


def _has_rows(feature: object, rows: int) -> bool:
    if isinstance(feature, torch.Tensor | np.ndarray):
        return tuple(feature.shape[:1]) == (rows,)
    return feature is None


def _first_row(feature: Any, times: int) -> Any:
    return None if feature is None else feature[[0] * times]
