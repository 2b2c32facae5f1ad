"""Computes 64-bit hashes of values, independent of their type's width.

Stored models depend on these hashes: never change one.
"""

import contextlib

import numpy as np
import pyarrow as pa

from orca._arrow import arrays

_NULL = np.uint64(0x6F7263616E756C6C)
_FRACTION = np.uint64(0x6F72636172656131)
# A long column is hashed this many items at a time, as each takes several 8-byte temporaries.
_ITEMS = 1 << 18


def mix(numbers: np.ndarray) -> np.ndarray:
    """Return SplitMix64's scrambling of unsigned numbers, which is one to one."""
    mixed = numbers + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def of_values(array: pa.Array) -> np.ndarray:
    """Return a hash for each row. 1 and 1.0 hash alike, and so do null and NaN."""
    array = arrays.whole(array)
    hashes = np.full(len(array), _NULL)
    if array.null_count < len(array):
        present = array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else ...
        hashes[present] = _of_present(array.drop_null())
    return hashes


def of_rows(columns: dict[str, pa.Array], seed: int) -> np.ndarray:
    """Return a hash for each row of several columns, independent of the columns' order."""
    salts = of_values(pa.array(list(columns)))
    parts = (
        mix(of_values(each) ^ salt) for each, salt in zip(columns.values(), salts, strict=True)
    )
    return mix(mix(sum(parts, np.uint64(0))) ^ np.uint64(seed % 2**64))  # type: ignore[arg-type]


def _of_present(array: pa.Array) -> np.ndarray:
    kind = array.type
    if pa.types.is_map(kind):
        return _of_present(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if pa.types.is_struct(kind):
        return of_rows(dict(zip((each.name for each in kind), array.flatten(), strict=True)), 0)
    if pa.types.is_temporal(kind):
        array = arrays.microseconds(array)
    if pa.types.is_decimal(kind) and kind.scale == 0:
        return _of_digits(array)
    if arrays.is_list(kind):
        return _of_sequences(array, arrays.lengths(array))
    if arrays.number_dtype(array.type) is not None:
        return _of_numbers(arrays.to_dense(array, ()))
    array = array.cast(pa.large_binary())
    return _of_sequences(array, np.diff(_offsets(array)))


def _of_numbers(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "f":
        return mix(values.astype(np.uint64))
    values = values.astype(np.float64)
    whole = (values == np.trunc(values)) & (np.abs(values) < 2.0**63)
    integers = np.where(whole, values, 0).astype(np.int64).view(np.uint64)
    hashes = mix(np.where(whole, integers, values.view(np.uint64) ^ _FRACTION))
    return np.where(np.isnan(values), _NULL, hashes)


def _of_digits(array: pa.Array) -> np.ndarray:
    """Hash whole decimals as integers, and as text those that no integer holds."""
    with contextlib.suppress(pa.ArrowInvalid):
        return _of_present(array.cast(pa.int64()))
    numbers = [int(each) for each in array.to_pylist()]
    small = _of_numbers(np.array([each % 2**64 for each in numbers], np.uint64))
    fits = np.array([-(2**63) <= each < 2**64 for each in numbers])
    return np.where(fits, small, _of_present(array.cast(pa.string())))


def _offsets(array: pa.LargeBinaryArray) -> np.ndarray:
    return np.frombuffer(array.buffers()[1], np.int64)[array.offset : array.offset + len(array) + 1]


def _of_sequences(array: pa.Array, lengths: np.ndarray) -> np.ndarray:
    """Hash lists or bytes: each item times an odd number for its place, summed by row."""
    ends = np.cumsum(lengths, dtype=np.int64)
    if ends[-1] > _ITEMS and (half := len(array) // 2):
        halves = (slice(None, half), slice(half, None))
        return np.concatenate([_of_sequences(array[each], lengths[each]) for each in halves])
    if arrays.is_list(array.type):
        items = of_values(array.flatten())
    else:
        first = _offsets(array)[0]
        items = np.frombuffer(array.buffers()[2] or b"", np.uint8)[first : first + ends[-1]]
    factors = mix(np.arange(lengths.max(), dtype=np.uint64)) | np.uint64(1)
    places = np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)
    sums = np.zeros(ends[-1] + 1, np.uint64)
    np.cumsum(factors[places] * items, out=sums[1:])
    return mix(mix(sums[ends] - sums[ends - lengths]) + lengths.astype(np.uint64))
