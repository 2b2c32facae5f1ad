"""Times as plain numbers, and the grid of cut-offs.

A time's *tick* is its microseconds since 1970, or its nanoseconds if a column has those. A number
is its own tick. A *scale* is the Arrow type that says which: a timestamp, int64 or float64.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orca._arrow import arrays
from orca._batches.feeds import times
from orca.errors import DataError

MICROSECONDS_A_DAY = 86_400 * 10**6
_MOST_CUTOFFS = 1_000_000
Tick = int | float


def scale_of(*kinds: pa.DataType) -> pa.DataType:
    """Return the scale on which time columns of these types compare."""
    if any(map(pa.types.is_floating, kinds)):
        return pa.float64()
    if not any(map(pa.types.is_temporal, kinds)):
        return pa.int64()
    has_nanoseconds = any(getattr(kind, "unit", None) == "ns" for kind in kinds)
    zone = next(filter(None, map(arrays.zone_of, kinds)), None)
    return pa.timestamp("ns" if has_nanoseconds else "us", zone)


def common_scale(time: times.Axis, as_of: times.Axis) -> pa.DataType:
    """Return the scale for the events' time and the rows' ``as_of``, or raise if they differ."""
    kinds = (time.type, as_of.type)
    is_empty = any(map(pa.types.is_null, kinds))
    has_dates = any(map(pa.types.is_date, kinds)) and all(map(pa.types.is_temporal, kinds))
    if time.holds != as_of.holds and not has_dates and not is_empty:
        raise DataError(
            f"The events' column {time.name!r} holds {time.holds}, but the rows' column "
            f"{as_of.name!r} holds {as_of.holds}. Convert one to the type of the other."
        )
    return scale_of(*kinds)


def ticks_a_microsecond(scale: pa.DataType) -> int:
    """Return how many ticks of a scale of timestamps make a microsecond."""
    return 1000 // nanoseconds_a_tick(scale)


def nanoseconds_a_tick(scale: pa.DataType) -> int:
    """Return the length of a tick on a scale of timestamps."""
    return 1 if scale.unit == "ns" else 1000


def to_ticks(name: str, column: pa.Array, scale: pa.DataType) -> np.ndarray:
    """Return the ticks of a column without nulls. A date stands for its midnight."""
    try:
        if pa.types.is_date(column.type) and scale.tz:
            column = in_zone(column.cast(pa.timestamp(scale.unit)), scale.tz)
        column = column.cast(scale)
    except pa.ArrowInvalid as error:
        raise inexact(name, scale) from error
    if pa.types.is_timestamp(scale):
        column = column.view(pa.int64())
    ticks: np.ndarray = column.to_numpy()
    return ticks


def inexact(name: str, scale: pa.DataType) -> DataError:
    """Return the error for times that a scale would change."""
    return DataError(
        f"Column {name!r} has a value that {scale} cannot hold exactly. Give the events' time "
        "and the rows' as_of one type, with a sign and at most 64 bits."
    )


def in_zone(clock: pa.Array, zone: str) -> pa.Array:
    """Return the times at which a zone's clock shows these timestamps."""
    return pc.assume_timezone(clock, zone, ambiguous="earliest", nonexistent="latest")


def first_tick_from(axis: times.Axis, at: Any) -> Tick:
    """Return the tick of the first value of a column's type that is not before ``at``."""
    if pa.types.is_null(axis.type):  # The table has no rows.
        return 0
    amount = axis.amount(axis.key_of("at", times.as_time("at", at)))
    if axis.holds == "numbers":
        return amount
    return amount // nanoseconds_a_tick(scale_of(axis.type))


@dataclass(frozen=True)
class Grid:
    """The cut-offs, with the end of each one's horizon and the start of its active period."""

    cutoffs: np.ndarray
    ends: np.ndarray
    starts: np.ndarray | None


@dataclass(frozen=True)
class Schedule:
    """The lengths of time that ``examples`` was given, in ticks."""

    axis: times.Axis
    every: Tick
    horizon: Tick
    active: Tick | None

    @classmethod
    def of(cls, axis: times.Axis, every: Any, horizon: Any, active: Any) -> "Schedule":
        """Check the user's lengths against the time column."""
        every = _length(axis, "every", every)
        horizon = _length(axis, "horizon", horizon)
        if active is not None:
            active = _length(axis, "active", active)
        return cls(axis, every, horizon, active)

    def grid(self, first: Tick, last: Tick) -> Grid:
        """Return the cut-offs after the first event whose horizon ends by the last.

        They are multiples of ``every`` from a fixed origin, so no event can move them.
        """
        scale = scale_of(self.axis.type)
        origin = 0
        if pa.types.is_timestamp(scale):
            origin = 4 * _day(scale)  # The first Monday of 1970.
        # One more on each side, as a zone's midnights are up to a day from those of UTC.
        lowest = int((first - origin) // self.every) - 1
        count = int((last - origin) // self.every) + 2 - lowest
        if count > _MOST_CUTOFFS:
            raise ValueError(f"every gives {count:,} cut-offs for these events. Make it longer.")
        steps = lowest + np.arange(count)
        if pa.types.is_floating(scale):
            whole = self._of_floats(steps)
        else:
            whole = self._of_ticks(origin + steps * self.every)
        covered = last + _step(self.axis.type)
        kept = (whole.cutoffs > first) & (whole.ends <= covered)
        if not kept.any():
            raise DataError(
                f"The events in {self.axis.name!r} span too little time: no cut-off has an event "
                "before it and a whole horizon after it. Shorten every or horizon."
            )
        starts = None if whole.starts is None else whole.starts[kept]
        return Grid(whole.cutoffs[kept], whole.ends[kept], starts)

    def _of_ticks(self, cutoffs: np.ndarray) -> Grid:
        if self._follows_clock(self.every):
            cutoffs = np.unique(self._from_clock(cutoffs))
        starts = None if self.active is None else self._shifted(cutoffs, -self.active)
        return Grid(cutoffs, self._shifted(cutoffs, self.horizon), starts)

    def _of_floats(self, steps: np.ndarray) -> Grid:
        cutoffs = self._rounded(steps, 0)
        if not np.diff(cutoffs).all():
            raise DataError(
                f"every is {self.every}, which is finer than the floats in {self.axis.name!r}. "
                "Make it longer, or count the times from a later origin."
            )
        starts = None if self.active is None else self._rounded(steps, -self.active)
        return Grid(cutoffs, self._rounded(steps, self.horizon), starts)

    def _rounded(self, steps: np.ndarray, shift: Tick) -> np.ndarray:
        """Return ``steps * every + shift``, computed exactly and rounded as the column's times."""
        every = _as_written(self.every)
        offset = _as_written(shift)
        denominator = math.lcm(every.denominator, offset.denominator)
        numerators = steps.astype(object) * int(every * denominator) + int(offset * denominator)
        width = np.float32 if pa.types.is_float32(self.axis.type) else np.float64
        rounded: np.ndarray = (numerators / denominator).astype(width).astype(np.float64)
        return rounded

    def _follows_clock(self, length: Tick) -> bool:
        """Whether a length counts days of the calendar, which may have 23 or 25 hours."""
        if not arrays.zone_of(self.axis.type):
            return False
        day = _day(scale_of(self.axis.type))
        return self.every % day == 0 and length % day == 0

    def _shifted(self, cutoffs: np.ndarray, length: Tick) -> np.ndarray:
        if not self._follows_clock(length):
            return cutoffs + length
        scale = scale_of(self.axis.type)
        clock = pc.local_timestamp(pa.array(cutoffs).view(scale)).view(pa.int64()).to_numpy()
        # Where a clock change skips midnight, that cut-off is at one o'clock.
        midnights = clock - clock % _day(scale)
        return self._from_clock(midnights + length)

    def _from_clock(self, clock: np.ndarray) -> np.ndarray:
        scale = scale_of(self.axis.type)
        zoned = in_zone(pa.array(clock).view(pa.timestamp(scale.unit)), scale.tz)
        return to_ticks(self.axis.name, zoned, scale)


def _as_written(length: Tick) -> Fraction:
    """Return the fraction that a float stands for, such as 1/10 or 1/3."""
    decimal = Fraction(str(length))
    simple = decimal.limit_denominator(10_000)
    return simple if float(simple) == length else decimal


def _day(scale: pa.DataType) -> int:
    return MICROSECONDS_A_DAY * 1000 // nanoseconds_a_tick(scale)


def _step(kind: pa.DataType) -> int:
    """Return the ticks that one value stands for: a date or an integer is a whole period."""
    if pa.types.is_date(kind):
        return MICROSECONDS_A_DAY
    return int(pa.types.is_integer(kind))


def _length(axis: times.Axis, argument: str, value: Any) -> Tick:
    length: Any = times.as_length(argument, value)
    if not length:
        raise ValueError(f"{argument} must be above 0, not {value!r}.")
    holds_numbers = axis.holds == "numbers"
    if isinstance(length, int | float) != holds_numbers:
        remedy = "a number" if holds_numbers else 'a timedelta, or text such as "7D"'
        raise DataError(
            f"{argument} is {value!r}, but the column {axis.name!r} holds {axis.holds}. Give "
            f"{argument} as {remedy}."
        )
    if pa.types.is_floating(axis.type):
        return float(length)
    if not holds_numbers:
        length = -(-length.value // nanoseconds_a_tick(scale_of(axis.type)))
    if length % max(_step(axis.type), 1):
        unit = "numbers" if holds_numbers else "days"
        raise DataError(
            f"{argument} is {value!r}, but the column {axis.name!r} holds whole {unit}. Give "
            f"{argument} in whole {unit} too."
        )
    return math.floor(length)
