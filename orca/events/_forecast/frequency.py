"""How a series steps through time: which period a time is in, and which times come next."""

import contextlib
import math
import numbers
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from orca._batches.feeds import times
from orca.errors import DataError
from orca.events import _ticks

MONTH = "month"
DAY = "day"
BUSINESS_DAY = "business day"
# These two count microseconds: those that have passed, and those on the zone's clock.
ELAPSED = "elapsed"
CLOCK = "clock"
NUMBER = "number"

_DAY = _ticks.MICROSECONDS_A_DAY
_HOUR = _DAY // 24
# Days are counted from the first Monday of 1970.
_MONDAY = 4
_LONGEST_SEASON = 336
# pandas' names of the calendar's periods. A start or an end of one is the same period.
_ALIASES = {
    r"B?[YA][SE]?": (MONTH, 12),
    r"B?Q[SE]?": (MONTH, 3),
    r"B?M[SE]?": (MONTH, 1),
    "W": (DAY, 7),
    "B": (BUSINESS_DAY, 1),
}
_SEASONS = {(DAY, 1): 7, (DAY, 7): 52, (DAY, 14): 26, (BUSINESS_DAY, 1): 5}


@dataclass(frozen=True)
class Frequency:
    """A period of ``step`` units. Times with a zone are read in ``zone``, if it is set."""

    unit: str
    step: int
    zone: str | None = None

    @classmethod
    def of(cls, given: Any) -> "Frequency":
        """Read the user's ``frequency``."""
        if isinstance(given, numbers.Integral) and not isinstance(given, bool | np.timedelta64):
            if int(given) > 0:
                return cls(NUMBER, int(given))
        elif not isinstance(given, numbers.Real | bool) or isinstance(given, np.timedelta64):
            with contextlib.suppress(TypeError, ValueError):
                return cls._of_time(getattr(given, "freqstr", given))
        raise ValueError(
            f'frequency={given!r} is no period. Write it as in "15min", "h", "D", "B" (business '
            'days), "W", "M", "Q" or "Y", or as a whole number for a numeric time.'
        )

    @classmethod
    def _of_time(cls, given: Any) -> "Frequency":
        if isinstance(given, str):
            for alias, (unit, step) in _ALIASES.items():
                if found := re.fullmatch(rf"([1-9]\d*)?{alias}(-[A-Z]{{3}})?", given):
                    return cls(unit, step * int(found[1] or 1))
            given = re.sub(r"^(?=[A-Za-z])", "1", given)
        length: Any = times.as_length("frequency", given)
        microseconds = length // pd.Timedelta(microseconds=1)
        if not microseconds:
            raise ValueError(given)
        if microseconds % _DAY:
            return cls(ELAPSED, microseconds)
        return cls(DAY, microseconds // _DAY)

    def __str__(self) -> str:
        if self.unit in (ELAPSED, CLOCK):
            return str(pd.Timedelta(microseconds=self.step).to_pytimedelta())
        if self.unit == NUMBER:
            return str(self.step)
        return f"{self.step} {self.unit}{'s' * (self.step > 1)}"

    @property
    def season(self) -> int:
        """The number of periods after which a series with this frequency usually repeats."""
        if self.unit == MONTH:
            return 1 if 12 % self.step else 12 // self.step
        if self.unit not in (ELAPSED, CLOCK):
            return _SEASONS.get((self.unit, self.step), 1)
        if self.step % _DAY == 0:
            return Frequency(DAY, self.step // _DAY).season
        for cycle in (_DAY, _HOUR):
            if cycle % self.step == 0 and cycle // self.step <= _LONGEST_SEASON:
                return cycle // self.step
        return 1

    @property
    def week(self) -> int:
        """The number of whole periods in a week."""
        lengths = {DAY: 7, BUSINESS_DAY: 5, ELAPSED: 7 * _DAY, CLOCK: 7 * _DAY}
        return lengths.get(self.unit, 0) // self.step

    def check(self, axis: times.Axis) -> None:
        """Raise unless a time column can have this frequency."""
        is_too_fine = pa.types.is_date(axis.type) and self.unit in (ELAPSED, CLOCK)
        if is_too_fine or (self.unit == NUMBER) != (axis.holds == "numbers"):
            holds = "dates" if is_too_fine else axis.holds
            raise DataError(
                f"The frequency is {self}, but the time column {axis.name!r} holds {holds}. "
                "Convert that column, or train with another frequency."
            )

    def periods(self, ticks: np.ndarray, scale: pa.DataType) -> np.ndarray:
        """Return the number of each time's period."""
        return self.counts(self.readings(ticks, scale)) // self.step

    def skips(self, ticks: np.ndarray, scale: pa.DataType) -> np.ndarray:
        """Return which times are in no period, as a weekend is among business days."""
        if self.unit != BUSINESS_DAY:
            return np.zeros(len(ticks), bool)
        return is_weekend(self.readings(ticks, scale))

    def readings(self, ticks: np.ndarray, scale: pa.DataType) -> np.ndarray:
        """Return times as whole numbers, or as the microseconds that the unit is counted in."""
        if self.unit == NUMBER:
            return _whole(ticks)
        microseconds: np.ndarray = ticks // _ticks.ticks_a_microsecond(scale)
        if self.unit == ELAPSED or not scale.tz:
            return microseconds
        zoned = pa.array(microseconds).view(pa.timestamp("us", self.zone or scale.tz))
        return np.asarray(pc.local_timestamp(zoned).view(pa.int64()))

    def counts(self, readings: np.ndarray) -> np.ndarray:
        """Return the number of whole units up to each reading."""
        if self.unit == MONTH:
            return readings.view("M8[us]").astype("M8[M]").view(np.int64)
        if self.unit not in (DAY, BUSINESS_DAY):
            return readings
        days: np.ndarray = readings // _DAY - _MONDAY
        if self.unit == DAY:
            return days
        if is_weekend(readings).any():
            day = readings[is_weekend(readings)].view("M8[us]").astype("M8[D]")[0]
            raise DataError(
                f"The frequency is one of business days, but {day} is on a weekend. Drop such "
                'rows, or train with frequency="D".'
            )
        return days - 2 * (days // 7)

    def starts(self, counts: np.ndarray) -> np.ndarray:
        """Return the reading at which each of these units begins."""
        if self.unit == MONTH:
            return counts.view("M8[M]").astype("M8[us]").view(np.int64)
        if self.unit == BUSINESS_DAY:
            return (counts + 2 * (counts // 5) + _MONDAY) * _DAY
        if self.unit == DAY:
            return (counts + _MONDAY) * _DAY
        return counts

    def to_ticks(self, readings: np.ndarray, scale: pa.DataType) -> np.ndarray:
        """Undo ``readings``."""
        if self.unit == NUMBER:
            return readings.astype(scale.to_pandas_dtype())
        if self.unit != ELAPSED and scale.tz:
            clock = pa.array(readings).view(pa.timestamp("us"))
            readings = np.asarray(_ticks.in_zone(clock, self.zone or scale.tz).view(pa.int64()))
        return readings * _ticks.ticks_a_microsecond(scale)

    def following(
        self, ticks: np.ndarray, ends: np.ndarray, count: int, scale: pa.DataType
    ) -> np.ndarray:
        """Return the ``count`` times after each series, whose ticks end at one of ``ends``."""
        readings = self.readings(ticks, scale)
        last = readings[ends - 1, None]
        units = self.counts(last)
        later = units + self.step * np.arange(1, count + 1)
        within = last - self.starts(units)
        if self.unit == MONTH:
            days = np.minimum(_day_of_series(readings, ends)[:, None], _days_in(later))
            within = within % _DAY + (days - 1) * _DAY
        result = self.to_ticks((self.starts(later) + within).ravel(), scale)
        if self.unit != NUMBER:
            result += np.repeat(ticks[ends - 1] % _ticks.ticks_a_microsecond(scale), count)
        return result


def is_weekend(readings: np.ndarray) -> np.ndarray:
    """Return which readings of a clock are on a Saturday or a Sunday."""
    weekend: np.ndarray = (readings // _DAY - _MONDAY) % 7 >= 5
    return weekend


def days_of_month(readings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each reading's day of the month, and whether that is the last."""
    monthly = Frequency(MONTH, 1)
    months = monthly.counts(readings)
    days = (readings - monthly.starts(months)) // _DAY + 1
    return days, days == _days_in(months)


def _days_in(months: np.ndarray) -> np.ndarray:
    monthly = Frequency(MONTH, 1)
    days: np.ndarray = (monthly.starts(months + 1) - monthly.starts(months)) // _DAY
    return days


def _day_of_series(readings: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the day of the month that each series keeps to. A short month may have cut it."""
    days, is_last = days_of_month(readings)
    starts = np.append(0, ends[:-1])
    uncut = np.where(
        np.logical_and.reduceat(is_last, starts), 31, np.maximum.reduceat(days, starts)
    )
    return np.where(is_last[ends - 1], uncut, days[ends - 1])


def _whole(ticks: np.ndarray) -> np.ndarray:
    is_whole = (ticks == np.floor(ticks)) & (np.abs(ticks) < math.ldexp(1, 63))
    if not is_whole.all():
        raise DataError(
            f"A series has the time {ticks[~is_whole][0]}, but a forecast steps by whole numbers. "
            "Multiply the times to make them whole, or convert them to timestamps."
        )
    return ticks.astype(np.int64)
