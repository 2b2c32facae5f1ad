"""Detects accidental broadcasting in a user's loss or metric.

Subtracting shape ``(N,)`` from ``(N, 1)``, for example, compares every row with every other.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from orca._arrow import nested
from orca._runtime.log import warn


class _Watch(TorchFunctionMode):
    """Tracks the tensors computed from a batch, and notes a broadcast. It changes no result."""

    def __init__(self, batch: Any, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self._of_batch: weakref.WeakValueDictionary[int, torch.Tensor] = (
            weakref.WeakValueDictionary()
        )
        self._follow(batch)
        self.shapes: list[tuple[int, ...]] = []

    def _follow(self, values: Any) -> None:
        self._of_batch.update({id(t): t for t in nested.leaves(values) if torch.is_tensor(t)})

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            return result
        given = [each for each in nested.leaves([args, kwargs]) if id(each) in self._of_batch]
        if given:
            self._follow(result)
        reduces = getattr(func, "__name__", "").endswith(("_loss", "kl_div"))
        for first, second in itertools.combinations(given[:3], 2):
            shape = self._spread(first.shape, second.shape)
            if shape is None or self.shapes:
                continue
            if reduces or getattr(result, "shape", None) == shape:
                self.shapes = [tuple(first.shape), tuple(second.shape), shape]
        return result

    def _spread(self, first: torch.Size, second: torch.Size) -> tuple[int, ...] | None:
        """Return the broadcast shape if it pairs every row with every other, and else None."""
        short, long = sorted((first, second), key=len)
        extra = len(long) - len(short)
        both_have_rows = short[:1] == long[:1] == (self._rows,)
        if not extra or not both_have_rows or long[extra] != 1:
            return None
        return (*long[:extra], *map(max, long[extra:], short))


def happens_in(function: Callable[..., Any], arguments: Any, rows: int) -> bool:
    """Whether ``function(*arguments)`` broadcasts each row against all the others."""
    with _Watch(arguments, rows) as watch:
        function(*arguments)
    return bool(watch.shapes)


def watched(name: str, function: Callable[..., Any], arguments: Any, rows: int) -> Any:
    """Return ``function(*arguments)``, and warn if it broadcasts each row against the others."""
    with _Watch(arguments, rows) as watch:
        result = function(*arguments)
    if watch.shapes:
        first, second, both = watch.shapes
        warn(
            f"{name} broadcasts shape {first} against {second}, which gives {both}: each row is "
            "compared with every other. Unless it is pairwise on purpose, give both one shape, "
            "as with output.squeeze(1)."
        )
    return result
