"""Counts a rank's statistics, and combines those of all ranks."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from orca._arrow.nested import plain
from orca._model.checkpoint_file import can_hold
from orca.learn._metric_base import free_key
from orca.learn.pytorch._meters import BATCH_COUNT, NUM_SAMPLES, AverageMeterCollection, Timers

_UNTIMED = contextlib.nullcontext()


class Stopwatch:
    """Times the parts of a step if a profile was asked for, and otherwise costs nothing."""

    def __init__(self, timers: Timers, on_gpu: bool, is_wanted: bool) -> None:
        self._timers = timers
        self._on_gpu = on_gpu
        self._is_wanted = is_wanted

    def __call__(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Return a context that times its block."""
        return self._timed(name) if self._is_wanted else _UNTIMED

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        self._wait_for_device()
        with self._timers.record(name):
            yield
            self._wait_for_device()

    def _wait_for_device(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()


class PassMeters(AverageMeterCollection):
    """The meters of one pass, extended with per-value denominators and snapshot support."""

    def weigh_in(
        self, stats: Mapping[str, Any], rows: int, denominators: Mapping[str, Any]
    ) -> None:
        """Add one batch's values. Each is a mean over its denominator, or else over the rows."""
        self._update(stats, rows, denominators)

    def denominators(self) -> dict[str, float]:
        """Return the total weight behind each mean."""
        return {key: plain(meter.count) for key, meter in self._meters.items()}

    def totals(self, key: str) -> list[float]:
        """Return the weighted sum of a value, and the sum of its weights."""
        meter = self._meters.get(key)
        return [float(meter.sum), float(meter.count)] if meter else [0.0, 0.0]

    def state_dict(self) -> dict[str, Any]:
        """Return what a snapshot keeps."""
        return {
            "batches": self._batches,
            "samples": plain(self._samples),
            "meters": {key: plain(vars(meter)) for key, meter in self._meters.items()},
            "others": {key: each for key, each in self._others.items() if can_hold(each)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what ``state_dict`` returned."""
        self._batches = state["batches"]
        self._samples = state["samples"]
        self._others = state["others"]
        for key, values in state["meters"].items():
            vars(self._meters[key]).update(values)


@dataclass
class RankStats:
    """What one rank's operator returned for a pass."""

    values: dict[str, Any]
    # The real rows that the rank was given.
    rows: int
    # The denominator of each mean, where that is not num_samples.
    denominators: dict[str, float] = field(default_factory=dict)

    def own(self) -> dict[str, Any]:
        """Return this rank's statistics alone."""
        return {NUM_SAMPLES: self.rows, **self.values}


def combine(ranks: list[RankStats]) -> dict[str, Any]:
    """Add up the samples, average the numbers, and take all else from the first rank."""
    active = [rank for rank in ranks if rank.rows] or ranks
    combined = {NUM_SAMPLES: sum(rank.own()[NUM_SAMPLES] for rank in active)}
    for key in dict.fromkeys(key for rank in active for key in rank.values if key != NUM_SAMPLES):
        holders = [rank for rank in active if key in rank.values]
        values = [rank.values[key] for rank in holders]
        if not all(type(value) in (int, float) for value in values) or len(set(values)) == 1:
            combined[key] = values[0]
        elif key == BATCH_COUNT:
            combined[key] = max(values)
        else:
            weights = [
                rank.denominators.get(key, rank.values.get(NUM_SAMPLES, 1)) for rank in holders
            ]
            weights = weights if any(weights) else [1] * len(weights)
            pairs = zip(values, weights, strict=True)
            combined[key] = sum(value * weight for value, weight in pairs if weight) / sum(weights)
    return combined


def mean_timings(ranks: list[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each timer over the ranks that used it."""
    means = combine([RankStats(timings, 1) for timings in ranks])
    return {key: value for key, value in means.items() if key != NUM_SAMPLES}


def as_validation(stats: dict[str, Any]) -> dict[str, Any]:
    """Return the result of validation under the keys that it has in ``fit``."""
    renamed: dict[str, Any] = {}
    for key, value in stats.items():
        name = key if key.startswith("val_") else f"val_{key.lower()}"
        # On a clash, the key that already has the name, such as val_loss, keeps it.
        renamed[name if name == key else free_key(name, {*stats, *renamed})] = value
    return renamed
