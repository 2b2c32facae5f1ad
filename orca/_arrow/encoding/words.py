"""Splits texts into words, and hashes the words and their adjacent pairs into ids.

Stored models depend on these ids: never change one. A row's ids never depend on the other rows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orca._arrow import hashing
from orca._arrow.encoding import characters

_ID_BITS = 20
# 0 pads a list. Words have the ids below FIRST_PAIR, so that the many rare pairs never blur them.
ID_COUNT = 1 << _ID_BITS
FIRST_PAIR = 1 << 18
# Only this much of a text is read. It holds several times as many words as the longest list.
_MOST_BYTES = 1 << 16
# A column is hashed this many bytes at a time, as each takes several 8-byte temporaries.
_PIECE_BYTES = 1 << 18
_CODE_BITS = np.uint64(21)


class Bags(NamedTuple):
    """The distinct ids of some rows, sorted by row and then by id."""

    # The rows' place in the column. ``rows`` counts from its start.
    span: slice
    rows: np.ndarray
    ids: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        """The number of ids in each row."""
        return np.bincount(self.rows, minlength=self.span.stop - self.span.start)


def bags(texts: pa.Array) -> Iterator[Bags]:
    """Yield the ids of a column of text, some rows at a time. A null has none."""
    content, offsets = _bytes_of(texts)
    # Counting a byte more for each row bounds a piece of empty rows too.
    ends = offsets + np.arange(len(offsets))
    start = 0
    while start < len(texts):
        stop = int(np.searchsorted(ends, ends[start] + _PIECE_BYTES, "right")) - 1
        codes = characters.folded(_joined(content, offsets[start : stop + 1]))
        yield Bags(slice(start, stop), *_ids(*_words(codes)))
        start = stop


def beginnings(texts: pa.Array) -> pa.LargeBinaryArray:
    """Return the bytes that are read of each text, and none for a null."""
    binary = texts.cast(pa.large_binary())
    if binary.null_count:
        binary = binary.fill_null(b"")
    if binary.nbytes > _MOST_BYTES:
        binary = pc.binary_slice(binary, 0, _MOST_BYTES)
    return binary


def _bytes_of(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes that are read of all rows, and the offsets between the rows."""
    binary = beginnings(texts)
    _, offsets, content = binary.buffers()
    offsets = np.frombuffer(offsets or bytes(8), np.int64)[binary.offset :][: len(binary) + 1]
    return np.frombuffer(content or b"", np.uint8), offsets


def _joined(content: np.ndarray, offsets: np.ndarray) -> str:
    """Return some rows as one text, in which a NUL begins each row and occurs nowhere else."""
    own = np.maximum(content[offsets[0] : offsets[-1]], 1)
    joined = np.insert(own, offsets[:-1] - offsets[0], 0)
    return joined.tobytes().decode(errors="replace")  # Spark does not check its strings.


def _words(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the hash of each word, in the order of the text."""
    roles = characters.roles(codes)
    # A mark has the place of the character before it, so the order of its marks does not count.
    is_base = roles != characters.MARK
    places = np.cumsum(is_base) - 1
    roles = roles[is_base]

    # Cut the text into words and single spaces.
    is_letter = roles == characters.LETTER
    begins = np.ones(len(roles), bool)
    begins[1:] = ~(is_letter[1:] & is_letter[:-1])
    firsts = np.flatnonzero(begins)
    starts = np.flatnonzero(is_base)[firsts]

    within = places - np.repeat(firsts, np.diff(starts, append=len(codes)))
    terms = hashing.mix(within.astype(np.uint64) << _CODE_BITS | codes)
    hashes = hashing.mix(np.add.reduceat(terms, starts))
    rows = np.cumsum(codes[starts] == 0) - 1
    is_word = roles[firsts] != characters.SPACE
    return rows[is_word], hashes[is_word]


def _ids(rows: np.ndarray, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the id of each distinct word and pair."""
    is_pair = rows[1:] == rows[:-1]
    pairs = hashing.mix(hashing.mix(hashes[:-1]) + hashes[1:])[is_pair]
    word_ids = _between(hashes, 1, FIRST_PAIR)
    pair_ids = _between(pairs, FIRST_PAIR, ID_COUNT)
    keys = np.concatenate([rows << _ID_BITS | word_ids, rows[1:][is_pair] << _ID_BITS | pair_ids])
    keys.sort()
    keys = keys[np.diff(keys, prepend=0) > 0]
    return keys >> _ID_BITS, keys & (ID_COUNT - 1)


def _between(hashes: np.ndarray, start: int, stop: int) -> np.ndarray:
    return (hashes % np.uint64(stop - start)).astype(np.int64) + start
