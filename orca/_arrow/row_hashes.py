"""Hashes rows so that they match whether they come from Spark, pandas, CSV or a cast to float32.

The coarse hash uses only what all those sources preserve: numbers as float32, even if they came as
text, and no times, as ``toPandas()`` shifts those by the session's zone. The detailed hash adds
local times and the last digits of large numbers. Stored splits depend on both: never change one.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orca._arrow import arrays, hashing

# Whole numbers of over 15 digits stay text, as float64 would make neighbours equal.
_NUMBER = r"^[-+]?(\d{1,15}|(\d+\.\d*|\.\d+|\d+[eE][-+]?\d+|\d+\.\d*[eE][-+]?\d+)|inf|Infinity)$"
_TIME = r"^\d{4}-\d\d-\d\d([ T]\d\d:\d\d.*)?$"
# What a CSV file has for a null, or what pandas reads as one.
_NULLS = ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "<NA>"]
_TRUE = ["true", "True", "TRUE"]
_FALSE = ["false", "False", "FALSE"]
_EXACT_IN_FLOAT32 = 2.0**24


class RowHashes(NamedTuple):
    """The coarse and the detailed hash of each row."""

    coarse: np.ndarray
    detailed: np.ndarray


def of_rows(columns: dict[str, pa.Array], zone: str | None = None) -> RowHashes:
    """Hash the rows of some columns. Times are read in ``zone``, or else in their own."""
    rows = len(next(iter(columns.values())))
    coarse = np.zeros(rows, np.uint64)
    details = np.zeros(rows, np.uint64)
    salts = hashing.of_values(pa.array(list(columns)))
    for salt, column in zip(salts, columns.values(), strict=True):
        column_hashes, column_details = _of_column(arrays.whole(column), zone)
        coarse += hashing.mix(column_hashes ^ salt)
        if column_details is not None:
            details += hashing.mix(column_details) * (salt | np.uint64(1)) * (column_details != 0)
    return RowHashes(hashing.mix(coarse), hashing.mix(coarse + details))


def _of_column(column: pa.Array, zone: str | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the coarse hash of each value, and its detail, which is 0 where there is none."""
    kind = column.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return _of_text(column)
    hashes = hashing.of_values(_coarsened(column))
    if _is_time(kind):
        return hashes, _seconds_on_the_clock(column, zone)
    if arrays.number_dtype(kind) is not None and not pa.types.is_nested(kind):
        return hashes, _large_numbers(column)
    return hashes, None


def _is_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def _coarsened(column: pa.Array) -> pa.Array:
    """Return a column with its numbers as float32, and with null for its times."""
    kind = column.type
    if _is_time(kind):
        return pa.nulls(len(column))
    if arrays.is_list(kind):
        offsets = np.concatenate([[0], np.cumsum(arrays.lengths(column), dtype=np.int64)])
        items = _coarsened(arrays.whole(column.flatten()))
        return pa.LargeListArray.from_arrays(pa.array(offsets), items, mask=column.is_null())
    if pa.types.is_struct(kind) and kind.num_fields:
        fields = [_coarsened(arrays.whole(each)) for each in column.flatten()]
        return pa.StructArray.from_arrays(fields, [field.name for field in kind])
    if arrays.number_dtype(kind) is not None:
        with np.errstate(over="ignore"):
            return pa.array(arrays.to_dense(column, ()).astype(np.float32))
    return column


def _large_numbers(column: pa.Array) -> np.ndarray | None:
    """Return a hash of the whole part of each number whose last digits float32 would lose."""
    numbers = arrays.to_dense(column, ()).astype(np.float64, copy=False)
    is_large = np.abs(numbers) > _EXACT_IN_FLOAT32
    if not is_large.any():
        return None
    whole = column if arrays.holds_whole(column.type) else pa.array(np.floor(numbers))
    return hashing.of_values(whole) * is_large


def _seconds_on_the_clock(column: pa.Array, zone: str | None) -> np.ndarray:
    if own_zone := arrays.zone_of(column.type):
        column = column.cast(pa.timestamp(column.type.unit, zone or own_zone))
        column = pc.local_timestamp(column)
    seconds = arrays.microseconds(column).fill_null(0).to_numpy() // 1_000_000
    return seconds.view(np.uint64)


def _of_text(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Hash text. Text that spells a number, a time or a null hashes as that value does."""
    encoded = column.fill_null("").dictionary_encode()
    words = encoded.dictionary.cast(pa.string())
    words = pc.if_else(pc.is_in(words, pa.array(_TRUE)), "1", words)
    words = pc.if_else(pc.is_in(words, pa.array(_FALSE)), "0", words)
    is_number = pc.match_substring_regex(words, _NUMBER)
    is_time = pc.match_substring_regex(words, _TIME)
    is_null = pc.is_in(words, pa.array(_NULLS))

    hashes = hashing.of_values(pc.if_else(pc.or_(is_null, is_time), None, words))
    details = np.zeros(len(words), np.uint64)
    if pc.any(is_number).as_py():  # true_count crashes pyarrow 15 on such a result.
        numbers = pc.utf8_ltrim(words.filter(is_number), "+").cast(pa.float64())
        number_hashes, number_details = _of_column(numbers, None)
        places = is_number.to_numpy(zero_copy_only=False)
        hashes[places] = number_hashes
        details[places] = 0 if number_details is None else number_details
    if pc.any(is_time).as_py():
        places = is_time.to_numpy(zero_copy_only=False)
        details[places] = _seconds_on_the_clock(_parsed_times(words.filter(is_time)), None)
    indices = encoded.indices.to_numpy()
    return hashes[indices], details[indices]


def _parsed_times(text: pa.Array) -> pa.Array:
    """Read ISO dates and times to the second, and leave their offsets out."""
    text = pc.replace_substring_regex(text, r"^(.{10})$", r"\1 00:00")
    text = pc.replace_substring_regex(text, r"^(.{10}).(\d\d:\d\d)($|[^:].*)", r"\1 \2:00")
    text = pc.replace_substring_regex(text, r"^(.{10}).(.{8}).*", r"\1 \2")
    return pc.strptime(text, "%Y-%m-%d %H:%M:%S", "s", error_is_null=True)
