"""Cuts batches in ``preprocess_workers``, with random numbers that follow from each batch."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from orca._inputs import forks
from orca._inputs.converter import Converter, Held
from orca._model import randomness


def cut(
    converter: Converter,
    held: Held,
    order: np.ndarray,
    sizes: list[int],
    processes: int,
    key: tuple[int, ...],
    first: int,
) -> Iterator[Any]:
    """Yield what the converter would, for the batches from number ``first`` of a pass."""
    starts = [0, *itertools.accumulate(sizes)]

    def make(index: int) -> Any:
        randomness.seed_all(randomness.derive(*key, first + index))
        return next(converter.cut(held, order[starts[index] : starts[index + 1]], [sizes[index]]))

    return forks.in_forks(make, len(sizes), processes)
