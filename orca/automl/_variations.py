"""Configs that cover a space: each value of a choice, and the ends and the middle of a range."""

import itertools
import math
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from orca._model.structure import outline
from orca._workers.jobs.reads import Path
from orca.automl._space import Drawn, Space

_MOST_COMBINATIONS = 64
_MOST_CHOICES = 256
_MOST_STEPS = 16
_RANDOM_POINTS = 32
_SEEDS = 8


class Point:
    """Stands in for an Optuna trial, and gives each parameter the candidate at an index."""

    def __init__(self, indices: Mapping[str, int], default: int = 0) -> None:
        self._indices = indices
        self._default = default
        # How many candidates each parameter has, and those that have too many to try them all.
        self.sizes: dict[str, int] = {}
        self.thinned: set[str] = set()

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        """Return one of the choices."""
        self.sizes[name] = len(choices)
        return choices[self._indices.get(name, self._default) % len(choices)]

    def suggest_int(self, name: str, low: int, high: int, step: int = 1) -> Any:
        """Return one of the steps."""
        steps = (high - low) // step
        return low + step * self._step(name, steps)

    def suggest_float(
        self, name: str, low: float, high: float, step: float | None = None, log: bool = False
    ) -> Any:
        """Return one of the steps, or else an end or the middle."""
        if step is not None:
            return low + step * self._step(name, round((high - low) / step))
        if low == high:
            return self.suggest_categorical(name, [low])
        middle = math.sqrt(low * high) if log else (low + high) / 2
        return self.suggest_categorical(name, [low, middle, high])

    def _step(self, name: str, steps: int) -> Any:
        if steps < _MOST_STEPS:
            return self.suggest_categorical(name, range(steps + 1))
        self.thinned.add(name)
        return self.suggest_categorical(name, [0, steps // 2, steps])


class Variations:
    """Finds the keys of a space that vary, and makes configs that hold some of them fixed."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._sizes: dict[str, int] = {}
        self._thinned: set[str] = set()
        # The keys whose sample_from draws random numbers.
        self._random: set[Path] = set()
        for default in (0, 1, -1):
            point = Point({}, default)
            draws = [self.draw(point, seed) for seed in range(_SEEDS)]
            self._sizes |= point.sizes
            self._thinned |= point.thinned
            self._note_random([each for each in draws if each is not None])

    def _note_random(self, draws: list[Drawn]) -> None:
        for name, path in self._space.keys.items():
            values = {outline(each.computed.get(name)) for each in draws}
            if len(values) > 1:
                self._random.add(path)

    def draw(self, point: Point, seed: int) -> Drawn | None:
        """Return a point's config, or None if a sample_from rejects the point."""
        try:
            return self._space.draw(point, seed)
        except Exception:
            return None

    def searched(self) -> set[Path]:
        """Return the keys that are drawn from several values, not those derived from others."""
        drawn = {self._space.key_of(name) for name, size in self._sizes.items() if size > 1}
        return drawn | self._random

    def _varied(self, held: Collection[Path]) -> dict[str, int]:
        key_of = self._space.key_of
        return {name: size for name, size in self._sizes.items() if key_of(name) not in held}

    def is_exhaustive(self, held: Collection[Path]) -> bool:
        """Whether ``points`` has every combination of the other keys' values."""
        sizes = self._varied(held)
        # What a sample_from draws from may depend on the other values.
        is_open = any(self._space.is_computed(name) for name in sizes)
        if is_open or self._random.difference(held) or self._thinned.intersection(sizes):
            return False
        return math.prod(sizes.values()) <= _MOST_COMBINATIONS

    def points(self, held: Collection[Path]) -> Iterator[Point]:
        """Yield points that differ in all keys but those that are held."""
        sizes = self._varied(held)
        if self.is_exhaustive(held):
            for indices in itertools.product(*map(range, sizes.values())):
                yield Point(dict(zip(sizes, indices, strict=True)))
            return
        longest = min(max(sizes.values(), default=0), _MOST_CHOICES)
        for index in (*range(longest), -1):
            yield Point(dict.fromkeys(sizes, index))
        stream = random.Random(0)
        for _ in range(_RANDOM_POINTS):
            indices_by_name = {name: stream.randrange(size) for name, size in sizes.items()}
            yield Point(indices_by_name)
