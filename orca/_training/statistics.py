"""Combines the statistics of the ranks."""

from dataclasses import dataclass, field
from typing import Any

from orca.learn.pytorch._meters import BATCH_COUNT, NUM_SAMPLES


@dataclass
class RankStats:
    """What one rank's operator returned for a pass."""

    values: dict[str, Any]
    # The real rows that the rank was given.
    rows: int
    # What a value is a mean over, where that is not num_samples.
    masses: dict[str, float] = field(default_factory=dict)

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
            weights = [rank.masses.get(key, rank.values.get(NUM_SAMPLES, 1)) for rank in holders]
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
    return {
        key if key.startswith("val_") else f"val_{key.lower()}": value
        for key, value in stats.items()
    }
