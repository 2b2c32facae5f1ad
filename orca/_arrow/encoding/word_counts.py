"""Counts the training rows that have each id of a text column, and sizes its list of ids."""

import functools
import zlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orca._arrow.encoding import words

# A list has room for all ids of this share of the texts, within the three bounds below.
_WHOLE_SHARE = 0.99
_SHORTEST_LIST = 32
_LONGEST_LIST = 2048
# Every row is padded, so a few long texts must not set the length for many short ones.
_TIMES_THE_MEAN = 4


@dataclass(frozen=True)
class FittedWords:
    """What ``fit`` stores of a column of hashed text."""

    # The number of ids in each encoded row.
    length: int
    # The number of training rows that had each id. It is mostly zeros, and so is compressed.
    packed: bytes

    @functools.cached_property
    def rows_by_id(self) -> np.ndarray:
        """The number of training rows that had each id."""
        return np.frombuffer(zlib.decompress(self.packed), "<u4")

    def __reduce__(self) -> tuple[object, ...]:
        return FittedWords, (self.length, self.packed)  # Without the unpacked counts.


@dataclass(frozen=True)
class WordCounts:
    """Counts a text column's rows by id and by size. Merging is independent of order."""

    # The ids that occur, in ascending order, and the number of rows that have each.
    ids: np.ndarray
    rows: np.ndarray
    # How many rows have 0, 1, 2 and more ids. The last entry counts all longer rows too.
    sizes: np.ndarray

    @classmethod
    def of(cls, texts: pa.Array) -> "WordCounts":
        """Count one piece of a column."""
        distinct, repeats = pc.value_counts(texts).flatten()
        repeats = repeats.to_numpy()
        rows = np.zeros(words.ID_COUNT, np.int64)
        sizes = np.zeros(_LONGEST_LIST + 1, np.int64)
        for bags in words.bags(distinct):
            own = repeats[bags.span]
            np.add.at(rows, bags.ids, own[bags.rows])
            np.add.at(sizes, np.minimum(bags.sizes, _LONGEST_LIST), own)
        return cls._of_all_ids(rows, sizes)

    @classmethod
    def _of_all_ids(cls, rows: np.ndarray, sizes: np.ndarray) -> "WordCounts":
        ids = np.flatnonzero(rows != 0)
        return cls(ids.astype(np.int32), rows[ids], sizes)

    def _rows_by_id(self) -> np.ndarray:
        rows = np.zeros(words.ID_COUNT, np.int64)
        rows[self.ids] = self.rows
        return rows

    def merged(self, other: "WordCounts") -> "WordCounts":
        """Return the counts of both sets of rows together."""
        rows = self._rows_by_id()
        rows[other.ids] += other.rows
        return self._of_all_ids(rows, self.sizes + other.sizes)

    @property
    def texts(self) -> int:
        """The number of rows that have any word."""
        return int(self.sizes[1:].sum())

    def fitted(self) -> FittedWords:
        """Return the counts as an encoder stores them, with a length that suits the rows."""
        rows = np.minimum(self._rows_by_id(), np.iinfo(np.uint32).max).astype("<u4")
        return FittedWords(self._length(), zlib.compress(rows.tobytes()))

    def _length(self) -> int:
        enough = 1 + np.searchsorted(np.cumsum(self.sizes[1:]), _WHOLE_SHARE * self.texts)
        mean = self.sizes @ np.arange(len(self.sizes)) / max(self.texts, 1)
        return int(max(min(enough, _TIMES_THE_MEAN * mean), _SHORTEST_LIST))
