"""Records which times training saw, and so what a model can know about any other time.

A model that gets a time's exact number, or its day of the year, learns what happened on each day
of training. That helps on those days and misleads on all others. Only what training saw repeat
carries over: the parts that came round often enough, and the level of each year.
"""

import functools
from dataclasses import dataclass

import numpy as np

from orca._arrow.encoding import values
from orca._arrow.encoding.histogram import Histogram

DAY = 86_400
_WEEK = 7 * DAY
_YEAR = 365.25 * DAY
# A longer time without rows is outside the trained range. So a placeholder such as 9999-12-31
# does not bring the future inside it.
_LONGEST_GAP = 31 * DAY
# In how many separate cycles training must see a part's value to learn it. A cycle is a year for
# the month and the day of the year, a month for the day, a week for the weekday, and a day for the
# hour. With few cycles, a value's embedding mostly holds the accidents of single days.
_CYCLES = {"month": 2, "day": 12, "weekday": 3, "day of the year": 3, "hour": 3}


@dataclass(frozen=True)
class SeenTimes:
    """The times of a column's training rows, in the seconds that ``values.seconds`` gives."""

    # Ascending, and thinned out to about one a day.
    times: list[float]
    # Whether training hides the day in some rows, so that the model learns to do without it.
    trains_unknown: bool

    @classmethod
    def of(cls, histogram: Histogram, trains_unknown: bool) -> "SeenTimes | None":
        """Return the times at the ends of a histogram's buckets, or None if it is empty."""
        if not histogram.total:
            return None
        return cls(_thinned(np.union1d(histogram.low, histogram.high)), trains_unknown)

    def merged(self, other: "SeenTimes") -> "SeenTimes":
        """Return the times of both."""
        return SeenTimes(_thinned(np.union1d(self.times, other.times)), self.trains_unknown)

    @functools.cached_property
    def _times(self) -> np.ndarray:
        return np.array(self.times)

    @functools.cached_property
    def _spans(self) -> tuple[np.ndarray, np.ndarray]:
        """The starts and the ends of the stretches of time that have no long gap."""
        days = self._times // DAY * DAY
        gaps = np.flatnonzero(np.diff(days) > _LONGEST_GAP)
        starts = np.append(self._times[0], days[gaps + 1])
        ends = np.append(days[gaps] + DAY - 1, self._times[-1])
        return starts, ends

    def is_outside(self, times: np.ndarray) -> np.ndarray:
        """Return which times are outside the trained range. NaN is not."""
        starts, ends = self._spans
        span = np.searchsorted(starts, times, side="right") - 1
        return np.asarray((span < 0) | (times > ends[span]))

    @functools.cached_property
    def learnt(self) -> dict[str, np.ndarray]:
        """For each part, whether each of its values was seen in enough cycles."""
        parts = values.calendar(self._times)
        learnt = {}
        for part, cycles in _cycles(self._times).items():
            pairs = np.unique(np.column_stack([parts[part], cycles]), axis=0)
            learnt[part] = (
                np.bincount(pairs[:, 0], minlength=values.CALENDAR[part]) >= _CYCLES[part]
            )
        return learnt

    @functools.cached_property
    def years(self) -> tuple[np.ndarray, np.ndarray]:
        """The borders between the trained years, and the middle of each year.

        Years are counted back from the last time, and the earliest takes what is left over. In a
        shorter stretch than a year, a trend could not be told from a season.
        """
        first = self.times[0]
        last = self.times[-1]
        count = round((last - first) / _YEAR)
        borders = last - _YEAR * np.arange(count - 1, 0, -1)
        edges = np.concatenate([[first], borders, [last]])
        return borders, (edges[:-1] + edges[1:]) / 2

    def middle_of_year(self, times: np.ndarray) -> np.ndarray:
        """Return the middle of the trained year that is nearest to each time."""
        borders, middles = self.years
        starts, ends = self._nearest_span(times)
        return middles[np.searchsorted(borders, times.clip(starts, ends))]

    def moved_inside(self, times: np.ndarray) -> np.ndarray:
        """Move times into the trained range in steps of 52 weeks, or of a week or day if short."""
        starts, ends = self._nearest_span(times)
        steps = [52 * _WEEK, _WEEK, DAY]
        step = np.select([ends - starts >= each - DAY for each in steps], steps, DAY)
        beyond = times - times.clip(starts, ends)
        moved = times - np.sign(beyond) * np.ceil(np.abs(beyond) / step) * step
        return np.asarray(moved.clip(starts, ends))

    def _nearest_span(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, ends = self._spans
        span = np.searchsorted((ends[:-1] + starts[1:]) / 2, times)
        return starts[span], ends[span]


def _cycles(times: np.ndarray) -> dict[str, np.ndarray]:
    """Return for each part the number of the cycle that each time is in."""
    days = (times // DAY).astype(np.int64)
    months = days.astype("M8[D]").astype("M8[M]").astype(np.int64)
    years = months // 12
    weeks = days // 7
    return {"month": years, "day": months, "weekday": weeks, "day of the year": years, "hour": days}


def _thinned(times: np.ndarray) -> list[float]:
    """Keep the first time of each day, the last of all, and enough to count each hour's cycles."""
    _, first_of_day = np.unique(times // DAY, return_index=True)
    hours, first_of_hour = np.unique(times // 3600, return_index=True)
    kept = [first_of_day, np.array([len(times) - 1])]
    kept += [first_of_hour[hours % 24 == hour][: _CYCLES["hour"]] for hour in range(24)]
    return list(np.unique(times[np.concatenate(kept)]).tolist())
