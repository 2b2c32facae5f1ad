"""Tries whether a user's loss is a mean over rows, as summing the ranks' gradients assumes."""

import contextlib
import math
import os
import select
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from orca._arrow import nested
from orca._batches.forks import end_child

# A loss that asks the other ranks gets no answer in the trial, which then ends without a verdict.
_SECONDS = 2.0


def is_no_mean(loss: Callable[..., Any], arguments: Any, rows: int) -> bool:
    """Whether the loss of a batch is seen to differ from the mean over the parts of it.

    It runs in a fork, so it leaves no trace in the random streams or in any state of the loss.
    """
    arguments = nested.apply(lambda t: t.detach().cpu() if torch.is_tensor(t) else t, arguments)
    reader, writer = os.pipe()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, reader)
        try:
            with warnings.catch_warnings(action="ignore"):  # Of threads, as for any DataLoader.
                child = os.fork()
            if child == 0:
                try:
                    torch.set_num_threads(1)
                    os.write(writer, bytes([_differs(loss, arguments, rows)]))
                finally:
                    os._exit(0)
        except OSError:
            return False
        finally:
            os.close(writer)
        stack.callback(end_child, child)
        return bool(select.select([reader], [], [], _SECONDS)[0]) and os.read(reader, 1) == b"\1"


@torch.no_grad()
def _differs(loss: Callable[..., Any], arguments: Any, rows: int) -> bool:
    def by_row(leaf: Any) -> bool:
        return torch.is_tensor(leaf) and leaf.shape[:1] == (rows,)

    if rows == 1:  # A sum shows only over two rows.
        arguments = nested.apply(lambda t: torch.cat([t, t]) if by_row(t) else t, arguments)
        rows = 2

    def of(start: int, stop: int) -> float:
        part = nested.apply(lambda t: t[start:stop].clone() if by_row(t) else t, arguments)
        value = loss(*part)
        return float((value["loss"] if isinstance(value, Mapping) else value).mean())

    tensors = list(filter(by_row, nested.leaves(arguments)))
    whole = of(0, rows)
    # One that draws random numbers, or counts its calls, differs even from itself.
    if not tensors or not math.isfinite(whole) or of(0, rows) != whole:
        return False
    coarsest = max((torch.finfo(t.dtype).eps for t in tensors if t.is_floating_point()), default=0)
    for cut in {rows // 2, max(rows // 3, 1), rows - max(rows // 3, 1)}:
        with contextlib.suppress(Exception):
            first, second = of(0, cut), of(cut, rows)
            margin = max(1e-4, 4 * coarsest) * (abs(first) + abs(second)) + 1e-6
            if not abs((first * cut + second * (rows - cut)) / rows - whole) <= margin:
                return True
    return False
