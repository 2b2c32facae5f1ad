"""Reads a raw column as numbers, as times or as categories, whatever its width and its source."""

import contextlib
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orca._arrow import arrays, batches, vectors
from orca._arrow.encoding import text
from orca.errors import DataError

SCALARS = ("numbers", "booleans", "text", "bytes", "times", "durations", "times of day")
# Larger numbers are clipped to this, so that the difference of two never overflows.
_LARGEST = 1e300
_DAY = 86_400
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


@functools.lru_cache(1024)
def family(kind: pa.DataType) -> str:
    """Return what a column holds, in words. Types of one family can stand for each other."""
    types = pa.types
    if types.is_dictionary(kind):
        return family(kind.value_type)
    if vectors.is_ml(kind):
        return "arrays of numbers"
    if arrays.is_list(kind):
        return f"arrays of {family(kind.value_type)}"
    if types.is_boolean(kind):
        return "booleans"
    if arrays.number_dtype(kind) is not None:
        return "numbers"
    if types.is_date(kind) or types.is_timestamp(kind):
        return "times"
    if types.is_duration(kind) or types.is_time(kind):
        return "times of day" if types.is_time(kind) else "durations"
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return "bytes"
    return "text" if str(kind) in ("string", "large_string", "string_view") else str(kind)


def common_type(name: str, kinds: Iterable[pa.DataType]) -> pa.DataType:
    """Return the type that holds all pieces of a column, or raise if they differ in family."""
    ordered = sorted(set(kinds), key=str)
    if len(set(map(family, ordered))) == 1:
        with contextlib.suppress(pa.ArrowException):
            schemas = [pa.schema([("column", each)]) for each in ordered]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    raise DataError(
        f"Column {name!r} is of type {ordered[0]} in some rows and {ordered[-1]} in others. "
        "Give all its rows one type."
    )


def plain(array: pa.Array) -> pa.Array:
    """Return a column in which equal values have equal bits, and NaN is null."""
    if family(array.type) == "text":
        return array.cast(pa.string())
    if not pa.types.is_floating(array.type):
        return array
    values = arrays.to_dense(array, ())
    values = values.astype(np.promote_types(values.dtype, np.float32)) + 0  # -0.0 becomes 0.0.
    return pa.array(values, mask=np.isnan(values))


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Return the type that ``plain`` gives, with every kind of list as Arrow's standard list."""
    if arrays.is_list(kind):
        return pa.list_(plain_type(kind.value_type))
    return plain(pa.nulls(0, kind)).type


def is_empty(array: pa.Array) -> bool:
    """Whether a column holds nothing but null, NaN and empty arrays, and so shows no type."""
    if arrays.is_list(array.type):
        return is_empty(array.flatten())
    if pa.types.is_floating(array.type):
        if len(array) and (first := array[0].as_py()) is not None and first == first:
            return False
        return bool(np.isnan(arrays.to_dense(array, ())).all())
    return bool(array.null_count == len(array))


def filled(name: str, array: pa.Array, value: object) -> pa.Array:
    """Return a column with a value in the place of null and NaN."""
    if is_empty(array) and not arrays.is_list(array.type):
        return pa.repeat(value, len(array))
    try:
        return plain(array).fill_null(pa.scalar(value).cast(plain_type(array.type)))
    except pa.ArrowException:
        raise DataError(
            f"handle_invalid gives {name!r} the value {value!r}, which is not of its type, "
            f'{array.type}. Give it one that is, or "skip".'
        ) from None


def twins(texts: Iterable[str]) -> tuple[str, str] | None:
    """Return two texts that a person would take for the same, if there are any."""
    seen: dict[str, str] = {}
    for each in texts:
        folded = unicodedata.normalize("NFKC", each).casefold().translate(_STRAIGHT)
        if (twin := seen.setdefault(" ".join(folded.split()).rstrip("."), each)) != each:
            return twin, each
    return None


def by_distinct(array: pa.Array, ids: Callable[[pa.Array], np.ndarray]) -> np.ndarray:
    """Return each row's id, calling ``ids`` only on the distinct values. A null gets 0."""
    if is_empty(array):
        return np.zeros(len(array), np.int64)
    coded = plain(array).dictionary_encode(null_encoding="encode")
    found = np.where(coded.dictionary.is_null(), 0, ids(coded.dictionary))
    return found.take(coded.indices.to_numpy())


def floats(name: str, array: pa.Array) -> np.ndarray:
    """Return a column's numbers, with NaN for null. Durations are in seconds."""
    kind = array.type
    if array.null_count < len(array) and (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    if (held := family(kind)) == "text":
        array = text.to_numbers(name, array)
    elif held in ("durations", "times of day"):
        array = pc.divide(arrays.microseconds(array).cast(pa.float64(), safe=False), 1e6)
    return arrays.to_dense(array, ())


def bounded(values: np.ndarray | list[np.ndarray]) -> np.ndarray:
    """Return what ``floats`` gave, for one column or several, as float64 with NaN for infinity."""
    wide = np.array(values, np.float64)
    wide[np.isinf(wide)] = np.nan
    return wide.clip(-_LARGEST, _LARGEST, out=wide)


def numbers(name: str, array: pa.Array) -> np.ndarray:
    """Return a column as bounded float64 values, with NaN for null and infinity."""
    return bounded(floats(name, array))


def zone_name(zone: str) -> str:
    """Return Arrow's name for a time zone, which may be spelled as Spark takes it."""
    if offset := re.fullmatch(r"(?:GMT|UTC|UT)?([+-])(\d\d?):?(\d\d)?", zone):
        if int(offset[2]) <= 18 and int(offset[3] or 0) < 60:
            return f"{offset[1]}{int(offset[2]):02}:{offset[3] or '00'}"
    zone = "UTC" if zone in ("Z", "UT") else zone
    try:
        pc.local_timestamp(pa.scalar(0, pa.timestamp("s", zone)))
    except pa.ArrowException:
        raise ValueError(
            f'There is no time zone {zone!r}. Name one as in Calendar(zone="America/New_York") '
            'or Calendar(zone="+02:00").'
        ) from None
    return zone


def seconds(name: str, array: pa.Array, zone: str) -> np.ndarray:
    """Return the seconds since 1970 in the local time of ``zone``. Naive times count as local."""
    if is_empty(array):
        return np.full(len(array), np.nan)
    if family(array.type) == "text":
        local, instants = text.to_times(name, array)
        return np.fmax(seconds(name, local, zone), seconds(name, instants, zone))
    shift = 0
    if arrays.zone_of(array.type) and zone[0] in "+-":  # Older versions of Arrow know only names.
        shift = int(f"{zone[0]}1") * (int(zone[1:3]) * 3600 + int(zone[4:]) * 60)
    elif arrays.zone_of(array.type):
        array = pc.local_timestamp(array.cast(pa.timestamp("us", zone), safe=False))
    micros = arrays.microseconds(array)
    whole = arrays.to_whole(micros, ()) // 10**6 + shift
    return np.where(micros.is_null().to_numpy(zero_copy_only=False), np.nan, whole)


def require_one_day(name: str, array: pa.Array, times: np.ndarray) -> None:
    """Raise if a midnight in the column's own zone falls on another day in ``times``."""
    own = seconds(name, array, zone_name(str(arrays.zone_of(array.type))))
    present = ~np.isnan(times)
    own = own[present]
    times = times[present]
    if ((own // _DAY != times // _DAY) & (own % _DAY == 0)).any():
        raise DataError(
            f"Column {name!r} held dates when the encoder was fitted, and now holds times whose "
            f"day depends on the zone ({array.type}). Cast it to dates."
        )


# The parts of a time, and how many values each has.
CALENDAR = {"month": 12, "day": 31, "weekday": 7, "day of the year": 366, "hour": 24}


def calendar(times: np.ndarray) -> dict[str, np.ndarray]:
    """Return the parts of what ``seconds`` gave, each counted from 0. Monday is the first day."""
    count, within = np.divmod(np.nan_to_num(times).astype(np.int64), _DAY)
    days = count.astype("M8[D]")
    months = days.astype("M8[M]")
    month = months.astype(np.int64) % 12
    day = (days - months).astype(np.int64)
    # As in a leap year, so that a date has the same number in all years.
    starts = np.cumsum([0, 31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30])
    parts = month, day, (count + 3) % 7, starts[month] + day, within // 3600
    return dict(zip(CALENDAR, parts, strict=True))


def to_state(array: pa.Array) -> bytes:
    """Return values with their type, as a checkpoint holds them: an Arrow IPC stream."""
    return bytes(batches.to_bytes(pa.record_batch([array], ["values"])))


def from_state(content: bytes) -> pa.Array:
    """Rebuild an array from the result of ``to_state``."""
    array = batches.from_bytes(content).column(0)
    array.validate(full=True)
    return array
