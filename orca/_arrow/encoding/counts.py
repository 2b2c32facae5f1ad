"""Counts a column's values exactly, in parts that fit in memory, and builds its vocabulary."""

import contextlib
import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orca._arrow import casting, hashing
from orca._arrow.encoding import spelling, values
from orca.errors import DataError

# Distinct values, and how often each occurs.
Counts: TypeAlias = pa.RecordBatch
NULL = 0
UNSEEN = 1
FIRST = 2
_SAMPLE = 256
# For so few rows, as in a request, a dict is faster than hashing them together.
_FEW_ROWS = 16


def _counts(distinct: pa.Array, counts: np.ndarray | pa.Array) -> Counts:
    return pa.record_batch([distinct, pa.array(counts, pa.int64())], ["value", "count"])


def count(array: pa.Array) -> Counts:
    """Count the values that are neither null nor NaN."""
    counts = _counts(*pc.value_counts(values.plain(array)).flatten())
    return counts.filter(counts.column(0).is_valid())


def _joined(name: str, pieces: list[Counts]) -> Counts:
    kind = values.common_type(name, (each.schema.types[0] for each in pieces))
    try:
        distinct = pa.concat_arrays([each.column(0).cast(kind) for each in pieces])
    except pa.ArrowInvalid as error:
        raise DataError(
            f"Column {name!r} has several types, and {kind} does not hold all its values "
            f"({error}). Give all its rows one type."
        ) from None
    return _counts(distinct, pa.concat_arrays([each.column(1) for each in pieces]))


def merge(name: str, pieces: list[Counts]) -> Counts:
    """Add up the counts of several pieces of a column."""
    if len(pieces) == 1:
        return pieces[0]
    distinct, counts = _joined(name, pieces).columns
    coded = distinct.dictionary_encode()
    sums = np.bincount(coded.indices.to_numpy(), counts.to_numpy(), len(coded.dictionary))
    return _counts(coded.dictionary, sums.astype(np.int64))


def split(counts: Counts, parts: int) -> Iterable[tuple[int, Counts]]:
    """Split counts by hash into numbered parts, so that a value always lands in the same part."""
    homes = (hashing.of_values(counts.column(0)) % np.uint64(parts)).astype(np.int64)
    order = np.argsort(homes)
    sizes = np.bincount(homes)
    for part, rows in enumerate(np.split(order, np.cumsum(sizes)[:-1])):
        if len(rows):
            yield part, counts.take(rows)


@dataclass(frozen=True)
class Limits:
    """The limits that decide which values get an id of their own."""

    min_count: int
    max_categories: int


@dataclass(frozen=True)
class ValueStats:
    """Summarises final value counts: the most common values, a sample, and the totals.

    The sample is of the distinct values. ``distinct`` is their number, and ``total`` is the sum of
    their counts.
    """

    common: Counts
    sample: Counts
    distinct: int
    total: int

    @classmethod
    def of(cls, counts: Counts, limits: Limits) -> "ValueStats":
        """Summarise a part whose counts are final."""
        total = int(counts.column(1).to_numpy().sum())
        return cls(_commonest(counts, limits), _sample(counts), counts.num_rows, total)

    def merged(self, other: "ValueStats", name: str, limits: Limits) -> "ValueStats":
        """Combine these statistics with those of other parts, which share no value with it."""
        return ValueStats(
            _commonest(_joined(name, [self.common, other.common]), limits),
            _sample(_joined(name, [self.sample, other.sample])),
            self.distinct + other.distinct,
            self.total + other.total,
        )

    @functools.cached_property
    def vocabulary(self) -> "Vocabulary":
        """The vocabulary of the common values, ordered by descending count and then by value."""
        distinct, counts = self.common.take(_order(self.common)).columns
        return Vocabulary(distinct, counts.to_numpy(), self.distinct, self.total)


def _order(counts: Counts) -> pa.Array:
    return pc.sort_indices(counts, [("count", "descending"), ("value", "ascending")])


def _commonest(counts: Counts, limits: Limits) -> Counts:
    counts = counts.filter(pc.greater_equal(counts.column(1), limits.min_count))
    many = counts.num_rows > limits.max_categories
    return counts.take(_order(counts)[: limits.max_categories]) if many else counts


def _sample(counts: Counts) -> Counts:
    """Sample the values with the smallest hashes, so that the order of the rows does not matter."""
    hashes = hashing.of_values(counts.column(0))
    least = np.argpartition(hashes, min(_SAMPLE, len(hashes)) - 1)[:_SAMPLE]
    return counts.take(least[np.argsort(hashes[least])])


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Maps a column's known values to ids. ``values`` and ``counts`` are in id order."""

    values: pa.Array
    counts: np.ndarray
    # How many distinct values training had, and how many in all.
    distinct: int
    total: int

    @classmethod
    def empty(cls) -> "Vocabulary":
        """Return the vocabulary of a column that has no values."""
        return cls(pa.nulls(0), np.zeros(0, np.int64), 0, 0)

    @property
    def size(self) -> int:
        """How many ids there are, with those for null and for unseen values."""
        return FIRST + len(self.values)

    @functools.cached_property
    def rare_share(self) -> float:
        """The share of training's values that have no id of their own."""
        return 1 - int(self.counts.sum()) / self.total if self.total else 1.0

    @functools.cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        hashes = hashing.of_values(self.values)
        order = np.argsort(hashes)
        return hashes[order], order + FIRST

    @functools.cached_property
    def _listed_type(self) -> pa.DataType | None:
        kind = self.values.type
        plain = pa.types.is_string(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)
        return kind if plain else None

    @functools.cached_property
    def _listed(self) -> dict[object, int]:
        known = self.values.to_numpy(zero_copy_only=False).tolist()
        return {None: NULL, **dict(zip(known, itertools.count(FIRST), strict=False))}

    def ids(self, name: str, array: pa.Array) -> np.ndarray:
        """Return each row's id. A value must match a known one exactly to get its id."""
        if len(array) <= _FEW_ROWS and array.type == self._listed_type:
            return np.array(
                [self._listed.get(each, UNSEEN) for each in array.to_pylist()], np.int64
            )
        return values.by_distinct(array, functools.partial(self._of_distinct, name))

    def lenient_ids(self, name: str, array: pa.Array) -> np.ndarray:
        """Return each row's id, also matching text that differs in case, spaces or Unicode form."""
        ids = self.ids(name, array)
        if not pa.types.is_string(self.values.type):
            return ids
        unseen = np.flatnonzero(ids == UNSEEN)
        if len(unseen):
            ids[unseen] = values.by_distinct(
                array.take(unseen), functools.partial(self._of_respelled, name)
            )
        return ids

    @functools.cached_property
    def _folds(self) -> list[spelling.Fold]:
        return spelling.harmless_folds(self.values)

    @functools.cached_property
    def _folded(self) -> "Vocabulary":
        return replace(self, values=spelling.folded(self.values, self._folds))

    def _of_respelled(self, name: str, distinct: pa.Array) -> np.ndarray:
        return self._folded.ids(name, spelling.folded(distinct, self._folds))

    def _of_distinct(self, name: str, distinct: pa.Array) -> np.ndarray:
        if not len(self.values):
            return np.full(len(distinct), UNSEEN)
        distinct = as_fitted(name, distinct, self.values.type)
        (known, ids) = self._index
        hashes = hashing.of_values(distinct)
        places = np.searchsorted(known, hashes).clip(max=len(known) - 1)
        return np.where(known[places] == hashes, ids[places], UNSEEN)

    def extended(self, name: str, later: "Vocabulary", most: int, scale: float) -> "Vocabulary":
        """Return the vocabulary with ids for the new values of a later one, up to ``most`` values.

        Whatever has an id keeps it, in any spelling. A known value's count becomes the greater of
        its two, and a new value's count is multiplied by ``scale``.
        """
        ids = self.lenient_ids(name, later.values)
        is_new = ids == UNSEEN
        again = np.bincount(ids, later.counts, self.size)[FIRST:].astype(np.int64)
        known = _counts(self.values, np.maximum(self.counts, again))
        scaled = (later.counts[is_new] * scale).round().astype(np.int64)
        new_values = later.values.filter(pa.array(is_new))
        new = self._distinct_from_known(name, _counts(new_values, scaled))
        new = new.slice(0, max(most - len(self.values), 0))
        parts = [each for each in (known, new) if each.num_rows]
        if not parts:
            return self
        distinct, rows = _joined(name, parts).columns
        counts = rows.to_numpy()
        total = self.total + int(counts.sum() - self.counts.sum())
        return Vocabulary(distinct, counts, max(self.distinct, len(distinct)), total)

    def _distinct_from_known(self, name: str, new: Counts) -> Counts:
        """Return new values in this vocabulary's type, and in one spelling each."""
        distinct = new.column(0)
        if len(self.values):
            distinct = as_fitted(name, distinct, self.values.type)
            with contextlib.suppress(pa.ArrowInvalid):  # They need a wider type.
                distinct = distinct.cast(self.values.type)
        new = _counts(distinct, new.column(1))
        if not pa.types.is_string(distinct.type):
            return new.take(spelling.firsts(distinct))
        return new.take(spelling.addable(self.values.cast(pa.string()), distinct))

    def to_state(self) -> dict[str, Any]:
        """Return the vocabulary as plain data."""
        stored = {"values": self.values, "counts": pa.array(self.counts)}
        totals = {"distinct": self.distinct, "total": self.total}
        return {key: values.to_state(each) for key, each in stored.items()} | totals

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Vocabulary":
        """Rebuild a vocabulary from the result of ``to_state``."""
        known, counts = (values.from_state(state[key]) for key in ("values", "counts"))
        return cls(known, counts.to_numpy(), state["distinct"], state["total"])


def as_fitted(name: str, distinct: pa.Array, fitted: pa.DataType) -> pa.Array:
    """Convert floats so that they match the values seen at ``fit``, or raise if digits are lost."""
    if not pa.types.is_floating(distinct.type) or distinct.type == fitted:
        return distinct
    numbers = distinct.to_numpy(zero_copy_only=False)
    if fitted == pa.float32():
        return distinct.cast(fitted, safe=False)
    if fitted != pa.float64() and len(lossy := numbers[casting.may_be_rounded(numbers)]):
        raise DataError(
            f"Column {name!r} was of type {fitted} at fit, and is {distinct.type} now, which has "
            f'rounded an id such as {lossy[0]:.0f}. Keep it whole: in pandas, read it as "Int64".'
        )
    # Cast through text, so that float32's 0.1 becomes float64's 0.1.
    return distinct.cast(pa.string()).cast(pa.float64()) if numbers.itemsize < 8 else distinct
