"""Builds batches ahead of the step in ``preprocess_workers`` processes, seeding each batch."""

import contextlib
import itertools
import os
import random
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np
import torch

from orca._batches import forks
from orca._batches.converter import Converter, Held
from orca._runtime import pickling, randomness

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


def generators_of(converter: Converter) -> list[Any]:
    """Return the random generators that the user's functions hold, or use as globals."""
    found: dict[int, Any] = {}

    def find(value: Any, usual: pickling.Reducer) -> Any:
        if isinstance(value, _GENERATORS):
            found[id(value)] = value
        if isinstance(value, (*_GENERATORS, np.ndarray, torch.Tensor)):
            return tuple, ()
        if isinstance(value, FunctionType):
            named = map(value.__globals__.get, value.__code__.co_names)
            found.update((id(each), each) for each in named if isinstance(each, _GENERATORS))
        return usual(value)

    # A function that runs in the caller's own process need not be one that can be pickled.
    with open(os.devnull, "wb") as nowhere, contextlib.suppress(Exception):
        pickling.dump(converter.functions, nowhere, find)
    return list(found.values())


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)


def cut(
    converter: Converter,
    held: Held,
    order: np.ndarray,
    sizes: list[int],
    processes: int,
    key: tuple[int, ...],
    first: int,
    own: list[Any] | None = None,
) -> Iterator[Any]:
    """Yield the batches of ``converter.cut``, built in forked processes.

    The random numbers of a batch follow from ``key`` and its number in the pass, counted from
    ``first``. A caller with many short passes gives the result of ``generators_of`` as ``own``,
    because finding the generators pickles the user's functions.
    """
    starts = [0, *itertools.accumulate(sizes)]
    generators = generators_of(converter) if own is None else own

    def make(index: int) -> Any:
        randomness.seed_all(randomness.derive(*key, first + index))
        # Otherwise each fork would draw the same numbers.
        for number, generator in enumerate(generators):
            _seed(generator, randomness.derive(*key, first + index, number))
        return next(converter.cut(held, order[starts[index] : starts[index + 1]], [sizes[index]]))

    return forks.in_forks(make, len(sizes), processes)
