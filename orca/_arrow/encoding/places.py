"""The statistics of a column of arrays, which has a distribution of numbers at each place."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, vectors
from orca._arrow.encoding import histogram, values
from orca._arrow.encoding.histogram import Histogram, Spread

# Longer arrays are not scaled. Most are images, or sparse vectors that would not fit once dense.
MOST_PLACES = 4096
# The histograms of a column's places share this many buckets.
_BUCKETS_A_COLUMN = 1 << 20
# Knots take 2 kB a place in every checkpoint, so the places of longer arrays have none.
_MOST_WITH_KNOTS = 1024
_MOST_FLAGS = 64
# This many places are read at once, so that a cache line of each row is used whole.
_PLACES_A_BLOCK = 16
_CACHED_VALUES = 1 << 14


@dataclass(frozen=True)
class PlaceStats:
    """A mergeable histogram for each place of some rows."""

    histograms: list[Histogram]
    # The number of rows that have a finite value at any place.
    present: int

    @classmethod
    def of(cls, array: pa.Array, shape: arrays.Shape) -> "PlaceStats":
        """Count the finite values of rows that all have this shape, or are null."""
        array = array.drop_null()
        width = math.prod(shape)
        limit = min(histogram.BUCKETS, _BUCKETS_A_COLUMN // width)
        if vectors.is_ml(array.type) and not vectors.is_dense(array):
            sparse = vectors.to_sparse(array, shape)
            rows = np.repeat(np.arange(len(array)), sparse.counts)
            gaps = np.bincount(rows[~np.isfinite(sparse.values)], minlength=len(array))
            return cls(list(_of_sparse(sparse, limit)), int((gaps < width).sum()))
        dense = arrays.to_dense(array, shape).reshape(len(array), width)
        return cls(list(_of_dense(dense, limit)), int(np.isfinite(dense).any(1).sum()))

    def merged(self, other: "PlaceStats") -> "PlaceStats":
        """Return the statistics of the rows of both, which must have one width."""
        pairs = zip(self.histograms, other.histograms, strict=True)
        return PlaceStats([own.merged(more) for own, more in pairs], self.present + other.present)

    def fitted(self) -> "Places":
        """Return what an encoder stores."""
        spreads = [each.spread() for each in self.histograms]
        if len(spreads) > _MOST_WITH_KNOTS:
            spreads = [Spread(s.quartiles, s.mean, s.deviation, [], False) for s in spreads]
        gaps = self.present - np.array([each.total for each in self.histograms])
        most_gaps = np.argsort(-gaps, kind="stable")[:_MOST_FLAGS]
        return Places(spreads, sorted(int(place) for place in most_gaps if gaps[place]))


def each_place(dense: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each column of a matrix as bounded float64 values, with NaN where one is missing."""
    for start in range(0, dense.shape[1], _PLACES_A_BLOCK):
        block = dense[:, start : start + _PLACES_A_BLOCK]
        yield from values.bounded(np.ascontiguousarray(block.T))


def _of_dense(dense: np.ndarray, limit: int) -> Iterator[Histogram]:
    return (Histogram.of_present(numbers, limit) for numbers in each_place(dense))


def _of_sparse(sparse: vectors.SparseRows, limit: int) -> Iterator[Histogram]:
    """Yield each place's histogram, without making the rows dense."""
    by_place = values.bounded(sparse.values[np.argsort(sparse.positions)])
    counts = np.bincount(sparse.positions, minlength=math.prod(sparse.shape))
    for stored in np.split(by_place, np.cumsum(counts)[:-1]):
        counted = Histogram.of_present(stored, limit)
        zeros = len(sparse.counts) - len(stored)
        if zeros:
            counted = counted.merged(Histogram(0, np.zeros(1), np.zeros(1), np.array([zeros])))
        yield counted


def magnitude(array: pa.Array) -> float:
    """Return the greatest absolute value in a column of arrays of numbers, of any shapes."""
    if vectors.is_ml(array.type):
        array = vectors.stored_values(array)
    while arrays.is_list(array.type):
        array = array.flatten()
    numbers = arrays.to_dense(array, ())
    greatest = float(np.fmax.reduce(numbers, initial=0))
    least = float(np.fmin.reduce(numbers, initial=0))
    return max(greatest, -least)


@dataclass(frozen=True)
class Places:
    """The statistics that an encoder stores for the places of an array, in row-major order."""

    spreads: list[Spread]
    # The places that some training rows lacked although they had others. Each gets a flag.
    flagged: list[int]

    @functools.cached_property
    def _medians(self) -> np.ndarray:
        return np.array([each.quartiles[2] for each in self.spreads])

    @functools.cached_property
    def _scales(self) -> np.ndarray:
        return np.array([each.scale for each in self.spreads])

    def scaled(self, dense: np.ndarray) -> np.ndarray:
        """Return a matrix scaled as numbers are, as float32 and with 0 where a value is missing.

        Rows are processed in blocks that fit in the CPU's cache.
        """
        result = np.empty(dense.shape, np.float32)
        step = _CACHED_VALUES // len(self.spreads) + 1
        for start in range(0, len(dense), step):
            raw = values.bounded(dense[start : start + step])
            scaled = histogram.scaled(raw, self._medians, self._scales)
            result[start : start + step] = np.where(np.isnan(raw), 0, scaled)
        return result

    def to_state(self) -> dict[str, Any]:
        """Return plain data. The spreads are Arrow's bytes, as so many floats load slowly."""
        spreads = pa.array([vars(each) for each in self.spreads])
        return {"spreads": values.to_state(spreads), "flagged": self.flagged}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Places":
        """Rebuild the statistics from the result of ``to_state``."""
        spreads = values.from_state(state["spreads"]).to_pylist()
        return cls([Spread(**each) for each in spreads], state["flagged"])
