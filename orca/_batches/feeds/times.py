"""Orders the values of a time column exactly, whether they are dates, times, numbers or text.

Each value gets a *key*: an unsigned 64-bit integer that sorts as the values do.
"""

import contextlib
import datetime
import math
import numbers
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orca._arrow import arrays
from orca._arrow.encoding import text, values
from orca.errors import DataError

# A value of a time column: a date, a pandas Timestamp or a number.
Time = datetime.date | int | float
# The distance between two such values.
Length = datetime.timedelta | int | float

_MIDDLE = 1 << 63
_KEYS = 1 << 64
_NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def as_time(argument: str, value: Any) -> Time:
    """Check a point in time that the user gave, and return it as a Timestamp or a number."""
    import pandas as pd

    if _is_number(value):
        return _as_number(argument, value)
    if isinstance(value, pd.Period):
        value = value.start_time
    if not isinstance(value, str | datetime.date | np.datetime64):
        raise TypeError(f"{argument} takes a date, a time, ISO text or a number, not {value!r}.")
    time = pd.NaT
    # pandas would guess whether the day or the month comes first in other text.
    if not isinstance(value, str) or re.match(r"\d{4}-\d\d", value):
        with contextlib.suppress(ValueError):
            time = pd.Timestamp(value)
    if time is pd.NaT:
        raise ValueError(
            f'{argument}={value!r} is not a time. Write it as in "2026-03-01" or '
            '"2026-03-01 14:30". For a column of numbers, or of their text, pass a number.'
        )
    parsed: datetime.datetime = time
    return parsed


def as_length(argument: str, value: Any) -> Length:
    """Check a length of time that the user gave, and return it as a Timedelta or a number."""
    import pandas as pd

    if not (_is_number(value) or isinstance(value, str | datetime.timedelta | np.timedelta64)):
        raise TypeError(
            f'{argument} takes a timedelta, text such as "7D" or a number, not {value!r}.'
        )
    length = pd.NaT
    if _is_number(value):
        length = _as_number(argument, value)
    # pandas would read text without a unit as nanoseconds.
    elif not isinstance(value, str) or re.search("[A-Za-z:]", value):
        with contextlib.suppress(ValueError):
            length = pd.Timedelta(value)
    if length is pd.NaT:
        raise ValueError(
            f'{argument}={value!r} is not a fixed length of time. Write it as in "7D" or "12h", '
            "and a month as a number of days."
        )
    if _amount(length) < 0:
        raise ValueError(f"{argument} must not be negative, not {value!r}.")
    checked: Length = length
    return checked


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool | np.timedelta64)


def _as_number(argument: str, value: Any) -> int | float:
    if isinstance(value, numbers.Integral):
        return int(value)
    if not math.isfinite(value):
        raise ValueError(f"{argument} must be finite, not {value}.")
    return float(value)


def _amount(value: Any) -> Fraction:
    """Return a number as it is, and a Timestamp or a Timedelta in nanoseconds."""
    if isinstance(value, int | float):
        return Fraction(value)
    unit, _ = np.datetime_data(value.asm8.dtype)
    return Fraction(int(value.asm8.view(np.int64)) * _NANOSECONDS[unit])


def parsed(name: str, column: pa.Array) -> pa.Array:
    """Return a piece of a time column as dates, timestamps, integers or floats, or raise."""
    held = values.family(column.type)
    if held == "text":
        encoded = text.cleaned(column).dictionary_encode()
        return _from_text(name, encoded.dictionary).take(encoded.indices)
    if held not in ("times", "numbers", "null"):
        raise DataError(
            f"The time column {name!r} is of type {column.type}. It must hold dates, times, "
            "numbers, or text of those."
        )
    if pa.types.is_date(column.type):
        return column.cast(pa.date32(), safe=False)
    if pa.types.is_decimal(column.type):
        return _from_text(name, column.cast(pa.string()))
    return column


def _from_text(name: str, texts: pa.Array) -> pa.Array:
    if text.are_numbers(texts):
        if pc.all(pc.match_substring_regex(texts, r"^-?\d+$"), min_count=0).as_py():
            return _cast(name, texts, pa.int64())
        return text.to_numbers(name, texts)
    texts = pc.replace_substring_regex(texts, r"^(\d{4}-\d\d)$", r"\1-01")
    local, instants = text.to_times(name, texts, "us")
    if instants.null_count == len(texts):
        return local.cast(pa.date32()) if text.are_dates(texts) else local
    if instants.null_count:
        raise DataError(
            f"Some times in the column {name!r} have a zone, and others have none. Write all alike."
        )
    return instants


def _cast(name: str, column: pa.Array, kind: pa.DataType) -> pa.Array:
    try:
        return column.cast(kind)
    except pa.ArrowInvalid as error:
        raise DataError(
            f"The time column {name!r} has a value that {kind} cannot hold exactly ({error}). "
            "Give all its rows one type of at most 64 bits."
        ) from None


def count_missing(column: pa.Array) -> int:
    """Return how many values of a ``parsed`` column are null, NaN or infinite."""
    if pa.types.is_floating(column.type):
        return int((~np.isfinite(arrays.to_dense(column, ()))).sum())
    return int(column.null_count)


@dataclass(frozen=True)
class Axis:
    """Converts between the values of one time column and their keys."""

    name: str
    type: pa.DataType

    @classmethod
    def of(cls, name: str, kinds: Iterable[pa.DataType]) -> "Axis":
        """Return the axis of a column whose ``parsed`` pieces have these types."""
        kinds = set(kinds)
        if any(map(pa.types.is_timestamp, kinds)):
            kinds.discard(pa.date32())
        return cls(name, values.common_type(name, kinds))

    @property
    def holds(self) -> str:
        """What the column holds, in words. Values of two columns compare only if this is equal."""
        if values.family(self.type) == "numbers":
            return "numbers"
        return "times with a zone" if arrays.zone_of(self.type) else "times without a zone"

    @property
    def _is_float(self) -> bool:
        return bool(pa.types.is_floating(self.type))

    @property
    def _zero(self) -> int:
        """The key of the value 0."""
        return 0 if self.type == pa.uint64() else _MIDDLE

    @property
    def _step(self) -> int:
        """The amount between two neighbouring keys, except for floats."""
        if self.holds == "numbers":
            return 1
        return _NANOSECONDS["D" if pa.types.is_date(self.type) else self.type.unit]

    def keys(self, column: pa.Array) -> np.ndarray:
        """Return the key of each row of a piece of the column."""
        column = _cast(self.name, parsed(self.name, column), self.type)
        if self._is_float:
            return _float_keys(column.to_numpy())
        if self.holds != "numbers":
            column = column.view(pa.int32() if pa.types.is_date(self.type) else pa.int64())
        whole: np.ndarray = column.to_numpy().astype(np.int64, copy=False).view(np.uint64)
        return whole ^ np.uint64(self._zero)

    def amount(self, key: int) -> int | float:
        """Return the number that a key stands for, or its nanoseconds since 1970."""
        if self._is_float:
            size = float(np.uint64(abs(key - _MIDDLE)).view(np.float64))
            return size if key >= _MIDDLE else -size
        return (key - self._zero) * self._step

    def _key(self, amount: Fraction) -> int:
        """Return the first key that is not before an amount. It may lie beyond 64 bits."""
        if not self._is_float:
            return math.ceil(amount / self._step) + self._zero
        # Rounded as the column's values were, so that since=0.7 includes a float32's 0.7.
        with np.errstate(over="ignore"):
            rounded = np.array([float(amount)]).astype(f"f{self.type.bit_width // 8}")
        return int(_float_keys(rounded)[0])

    def key_of(self, argument: str, time: Any) -> int:
        """Return the first key from a result of ``as_time`` on, read in the column's zone."""
        is_number = isinstance(time, int | float)
        zone = arrays.zone_of(self.type)
        if is_number != (self.holds == "numbers") or (not is_number and time.tzinfo and not zone):
            raise DataError(
                f"{argument} is {time}, but the column {self.name!r} holds {self.holds}. Give "
                f"{argument} in the column's own terms."
            )
        if zone and time.tzinfo is None:
            time = time.tz_localize(values.zone_name(zone), True, "shift_forward")
        return self._key(_amount(time))

    def value(self, key: int) -> Time:
        """Return the date, the Timestamp or the number that a key stands for."""
        import pandas as pd

        if self.holds == "numbers":
            return self.amount(key)
        if pa.types.is_date(self.type):
            return datetime.date(1970, 1, 1) + datetime.timedelta(key - _MIDDLE)
        time = pd.Timestamp(np.datetime64(key - _MIDDLE, self.type.unit))
        if zone := arrays.zone_of(self.type):
            time = time.tz_localize("UTC").tz_convert(values.zone_name(zone))
        found: datetime.datetime = time
        return found

    def before(self, key: int, argument: str, length: Length, times: int = 1) -> int:
        """Return the first key that is at most ``times`` such lengths before ``key``."""
        if length and isinstance(length, int | float) != (self.holds == "numbers"):
            remedy = "a number" if self.holds == "numbers" else 'a timedelta, or text such as "7D"'
            raise DataError(
                f"{argument} is {length}, but the column {self.name!r} holds {self.holds}. Give "
                f"{argument} as {remedy}."
            )
        return self._key(Fraction(self.amount(key)) - times * _amount(length))

    def spans_before(self, key: int, span: Length, times: int = 1) -> int:
        """Like ``before``, but whole days follow the clock changes of the column's zone."""
        elapsed = self.before(key, "span", span, times)
        if not times or not arrays.zone_of(self.type) or _amount(span) % _NANOSECONDS["D"]:
            return elapsed
        time: Any = self.value(key)
        try:
            return self.key_of("span", time.tz_localize(None) - times * span)
        except (OverflowError, ValueError):  # It lies beyond the times that pandas can hold.
            return elapsed

    def within(self, key: int, span: Length) -> int:
        """Return the first key that is less than a span before ``key``."""
        first = self.spans_before(key, span)
        is_exact = self._is_float or _amount(span) % self._step == 0
        return first + 1 if is_exact else first


def _float_keys(floats: np.ndarray) -> np.ndarray:
    # The bits of a float that is not negative sort as it does.
    sizes = np.abs(floats.astype(np.float64)).view(np.uint64)
    middle = np.uint64(_MIDDLE)
    return np.where(floats < 0, middle - sizes, middle + sizes)


def are_before(keys: np.ndarray, bound: int) -> np.ndarray:
    """Return which keys are less than a bound, which may lie beyond 64 bits."""
    if 0 <= bound < _KEYS:
        return keys < np.uint64(bound)
    return np.full(len(keys), bound > 0)


def to_state(time: Any) -> Any:
    """Return a time as plain data for a checkpoint. Any other value is returned as it is."""
    if not isinstance(time, datetime.date):
        return time
    zone = getattr(time, "tzinfo", None)
    # zoneinfo and pytz name a zone differently. A fixed offset has no name, and is in the text.
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    return {"iso": time.isoformat(), "zone": name}


def from_state(state: Any) -> Any:
    """Read what ``to_state`` returned."""
    if not (isinstance(state, dict) and state.keys() == {"iso", "zone"}):
        return state
    if "T" not in state["iso"]:
        return datetime.date.fromisoformat(state["iso"])
    import pandas as pd

    time = pd.Timestamp(state["iso"])
    return time.tz_convert(state["zone"]) if state["zone"] else time
