"""Infers the frequency from the distances between each series' consecutive times."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._arrow import arrays
from orca.errors import DataError
from orca.events import _ticks
from orca.events._chunks import Chunk, SortedEvents
from orca.events._forecast import frequency
from orca.events._forecast.frequency import Frequency

# Any times are whole multiples of some tiny step. A real one is at least this share of the gaps.
_LEAST_SHARE = 0.1
# Days without a weekend are business days, given at least so many gaps.
_BUSINESS_GAPS = 10
# Stands among the units if all times are numbers such as 202603 or 20260301.
_DIGITS = "digits of dates"


@dataclass(frozen=True)
class _Gaps:
    """Summarises the gaps between consecutive times, in one unit."""

    count: int
    divisor: int
    shortest: int
    # How many gaps are the shortest.
    at_shortest: int

    @classmethod
    def of(cls, gaps: np.ndarray) -> "_Gaps":
        shortest = int(gaps.min())
        return cls(len(gaps), int(np.gcd.reduce(gaps)), shortest, int((gaps == shortest).sum()))

    def merged(self, other: "_Gaps") -> "_Gaps":
        shortest = min(self.shortest, other.shortest)
        at_shortest = sum(each.at_shortest for each in (self, other) if each.shortest == shortest)
        divisor = math.gcd(self.divisor, other.divisor)
        return _Gaps(self.count + other.count, divisor, shortest, at_shortest)

    @property
    def is_regular(self) -> bool:
        return 0 < self.shortest == self.divisor and self.at_shortest >= _LEAST_SHARE * self.count


def infer(table: SortedEvents) -> Frequency:
    """Return the coarsest frequency that all series keep to, or raise."""
    parts = list(filter(None, table.summaries(functools.partial(_gaps_by_unit, table.scale))))
    name = table.axis.name
    if not parts:
        raise DataError(f"No series has two different times in {name!r}. Pass longer series.")
    zone = arrays.zone_of(table.axis.type)
    found = {
        unit: functools.reduce(_Gaps.merged, (each[unit] for each in parts))
        for unit in parts[0]
        if all(unit in each for each in parts)
    }
    if _DIGITS in found:
        raise DataError(
            f"The numbers in {name!r} look like dates, such as 202603 or 20260301, and adding 1 "
            "does not always give the next. Convert them to dates. If they do count periods, pass "
            "their step, as in frequency=1."
        )
    for unit, gaps in found.items():
        is_likely = unit != frequency.BUSINESS_DAY or (
            gaps.shortest == 1 and gaps.count >= _BUSINESS_GAPS
        )
        if gaps.is_regular and is_likely:
            return Frequency(unit, gaps.shortest, zone)
    unit, gaps = next((u, g) for u, g in found.items() if u != frequency.BUSINESS_DAY)
    reason = f"only {gaps.at_shortest:,} of the {gaps.count:,} gaps are that short"
    if gaps.divisor != gaps.shortest:
        reason = "not all other gaps are multiples of that"
    raise DataError(
        f"The times in {name!r} have no regular step: the shortest gap in a series is "
        f"{Frequency(unit, gaps.shortest)}, and {reason}. If each row stands for a period, pass "
        'that, as in frequency="D" or "M". If they are single events, sum them by period first.'
    )


def _gaps_by_unit(scale: pa.DataType, chunk: Chunk) -> dict[str, _Gaps]:
    """Return the gaps in each unit that they are whole multiples of, from the coarsest on."""
    # Equal times are reported once the period is known.
    follows = np.flatnonzero((np.diff(chunk.owners) == 0) & (np.diff(chunk.ticks) != 0)) + 1
    if not len(follows):
        return {}
    units = [frequency.NUMBER]
    if pa.types.is_timestamp(scale):
        clock = Frequency(frequency.CLOCK, 1).readings(chunk.ticks, scale)
        units = [*_calendar_units(clock, follows), frequency.ELAPSED, frequency.CLOCK]
    found = {}
    for unit in units:
        counts = Frequency(unit, 1).periods(chunk.ticks, scale)
        found[unit] = _Gaps.of(counts[follows] - counts[follows - 1])
    if frequency.NUMBER in found and _spell_dates(chunk.ticks):
        found[_DIGITS] = found[frequency.NUMBER]
    return found


def _spell_dates(numbers: np.ndarray) -> bool:
    """Whether all numbers are a year followed by a month or a week, or by a month and a day."""
    leading, last = np.divmod(numbers, 100)
    years, months = np.divmod(leading, 100)
    are_months_or_weeks = _within(leading, 1900, 2100) and _within(last, 0, 53)
    are_days = _within(years, 1900, 2100) and _within(months, 1, 12) and _within(last, 1, 31)
    return are_months_or_weeks or are_days


def _within(numbers: np.ndarray, least: int, most: int) -> bool:
    return bool(least <= numbers.min() and numbers.max() <= most)


def _calendar_units(clock: np.ndarray, follows: np.ndarray) -> list[str]:
    if ((clock[follows] - clock[follows - 1]) % _ticks.MICROSECONDS_A_DAY).any():
        return []
    units = []
    days, is_last = frequency.days_of_month(clock)
    lesser = np.where(days[follows] < days[follows - 1], follows, follows - 1)
    if ((days[follows] == days[follows - 1]) | is_last[lesser]).all():
        units.append(frequency.MONTH)
    if not frequency.is_weekend(clock).any():
        units.append(frequency.BUSINESS_DAY)
    return [*units, frequency.DAY]
