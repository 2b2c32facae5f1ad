"""A mergeable histogram of a numeric column, with bounded memory and independent of row order."""

from dataclasses import dataclass

import numpy as np

# Up to this many distinct values are kept exactly.
BUCKETS = 1 << 14
_QUARTILES = np.linspace(0, 1, 5)
KNOTS = 128


def _buckets(ordered: np.ndarray, shift: int, limit: int) -> tuple[int, np.ndarray]:
    """Return the smallest shift, at least ``shift``, with few enough buckets, and their starts."""
    bits = ordered.view(np.uint64)
    steps = bits[1:] ^ bits[:-1]
    if len(steps) >= limit:
        shift = max(shift, int(np.partition(steps, -limit)[-limit]).bit_length())
    return shift, np.flatnonzero(np.append(len(bits) > 0, steps >= np.uint64(1 << shift)))


@dataclass(frozen=True)
class Histogram:
    """Counts floats in buckets whose members differ only in their last ``shift`` bits.

    The shift is the smallest that leaves at most ``limit`` buckets, so it depends only on the
    set of values.
    """

    shift: int
    low: np.ndarray
    high: np.ndarray
    counts: np.ndarray
    limit: int = BUCKETS

    @classmethod
    def of(cls, values: np.ndarray, limit: int = BUCKETS) -> "Histogram":
        """Count finite float64 values."""
        ordered = values + 0.0  # -0.0 becomes 0.0.
        ordered.sort()
        shift, starts = _buckets(ordered, 0, limit)
        ends = np.append(starts, len(ordered))[1:]
        return cls(shift, ordered[starts], ordered[ends - 1], ends - starts, limit)

    @classmethod
    def of_present(cls, values: np.ndarray, limit: int = BUCKETS) -> "Histogram":
        """Count float64 values that are finite, or NaN where they are missing."""
        return cls.of(values[~np.isnan(values)], limit)

    @property
    def total(self) -> int:
        """How many values it has counted."""
        return int(self.counts.sum())

    def sample(self, size: int) -> np.ndarray:
        """Return ``size`` values at evenly spaced ranks, in ascending order."""
        ranks = np.linspace(0, self.total - 1, size).round()
        return self.low[np.searchsorted(np.cumsum(self.counts), ranks, side="right")]

    def merged(self, other: "Histogram") -> "Histogram":
        """Return the histogram of the values of both."""
        pairs = (self.low, other.low), (self.high, other.high), (self.counts, other.counts)
        low, high, counts = map(np.concatenate, pairs)
        order = np.argsort(low, kind="stable")
        shift, starts = _buckets(low := low[order], max(self.shift, other.shift), self.limit)
        high = np.maximum.reduceat(high[order], starts)
        counts = np.add.reduceat(counts[order], starts)
        return Histogram(shift, low[starts], high, counts, self.limit)

    def spread(self) -> "Spread":
        """Return the statistics, with the values of a bucket taken as evenly spaced."""
        if not len(self.low):
            return Spread([0.0] * len(_QUARTILES), 0.0, 0.0, [], True)
        ends = np.cumsum(self.counts)
        ranks = np.column_stack([ends - self.counts, ends - 1]).ravel()
        edges = np.column_stack([self.low, self.high]).ravel()
        quartiles = np.interp(_QUARTILES * (ends[-1] - 1), ranks, edges)
        median = quartiles[2]
        shares = self.counts / ends[-1]
        unit = (edges[-1] - edges[0]) or 1.0  # So that no square overflows.
        middles = ((self.low + self.high) / 2 - median) / unit
        mean = (middles * shares).sum()
        deviation = np.sqrt(((middles - mean) ** 2 * shares).sum())
        moments = float(median + mean * unit), float(deviation * unit)
        knots = self._knots()
        buckets = np.searchsorted(self.low, knots, side="right") - 1
        below = (ends - self.counts)[buckets] / ends[-1]
        return Spread(quartiles.tolist(), *moments, knots, len(self.low) <= KNOTS, below.tolist())

    def _knots(self) -> list[float]:
        """Return all values if there are few, or else some with equal row counts between them."""
        if len(self.low) <= KNOTS:
            return list(self.low.tolist())
        # A value that most rows have, such as 0, takes one knot and leaves the others to the rest.
        falling = np.sort(self.counts)[::-1]
        caps = (falling.sum() - np.cumsum(falling) + falling)[:KNOTS] / np.arange(KNOTS, 0, -1)
        cumulative = np.cumsum(np.minimum(self.counts, caps.min()))
        places = np.searchsorted(cumulative, np.arange(1, KNOTS - 1) / (KNOTS - 1) * cumulative[-1])
        return list(np.unique([self.low[0], *self.low[places], self.high[-1]]).tolist())


@dataclass(frozen=True)
class Spread:
    """The statistics that an encoder stores for a numeric column."""

    # Five values: the minimum, the three quartiles and the maximum.
    quartiles: list[float]
    mean: float
    deviation: float
    # Values at which a model may bend its response, and whether those are all the values.
    knots: list[float]
    discrete: bool
    # The share of the values below each knot, if that is known.
    shares_below: list[float] | None = None

    @property
    def scale(self) -> float:
        """The interquartile range, or else half the range. A constant column has 0."""
        least, low, _, high, greatest = self.quartiles
        return high - low or (greatest - least) / 2

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """Return values centred, scaled, and smoothly clipped to between -3 and 3."""
        return scaled(values, np.array(self.quartiles[2]), np.array(self.scale))


def scaled(values: np.ndarray, medians: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Centre, scale and smoothly clip several columns at once.

    A column with a scale of 0 gives 0, because it was constant in training.
    """
    with np.errstate(over="ignore"):
        standard = ((values - medians) / np.where(scales, scales, np.inf)).clip(-1e9, 1e9)
    return standard / np.sqrt(1 + standard * standard / 9)
