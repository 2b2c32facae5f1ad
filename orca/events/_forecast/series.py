"""Lays the series of a chunk out by period, and checks them."""

import functools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.encoding import values
from orca.errors import DataError
from orca.events._chunks import Chunk
from orca.events._forecast.frequency import Frequency
from orca.events._order import ranks

# Ages beyond this many periods are all alike, so that a series and an age fit one integer.
_OLDEST = 1 << 40


@dataclass(frozen=True)
class SeriesReader:
    """Says how the events of a chunk are series."""

    target: str
    frequency: Frequency
    scale: pa.DataType
    # The type that times are shown and returned in.
    time_type: pa.DataType

    def as_times(self, ticks: np.ndarray) -> pa.Array:
        """Return ticks as values of the time column."""
        try:
            return pa.array(ticks).view(self.scale).cast(self.time_type)
        except pa.ArrowInvalid as error:
            raise DataError(
                f"The time column is of type {self.time_type}, which cannot hold all periods that "
                f"are needed ({error}). Cast it to a wider type, such as int64."
            ) from None


class Series:
    """A chunk's series. A period's *age* is its distance before its series' last earlier row.

    Attributes:
        values: Each event's target, with NaN for null.
        ages: Each event's age, which is negative for the periods to be forecast.
        last: The number of each series' last period.
        sizes: Each series' number of earlier rows. A series with none has only later ones.
    """

    def __init__(self, reader: SeriesReader, chunk: Chunk) -> None:
        self.reader = reader
        self.chunk = chunk
        # The future may be a calendar, with days that the series do not have.
        is_used = ~(chunk.is_later & reader.frequency.skips(chunk.ticks, reader.scale))
        self.periods = np.zeros(len(is_used), np.int64)
        self.periods[is_used] = reader.frequency.periods(chunk.ticks[is_used], reader.scale)
        self._require_one_row_a_period(np.flatnonzero(is_used))
        target = chunk.columns[reader.target]
        self.values = np.full(len(target), np.nan)
        if target.null_count < len(target):
            self.values = values.floats(reader.target, target).astype(np.float64)
        for event in np.flatnonzero(np.isinf(self.values))[:1]:
            raise DataError(
                f"Column {reader.target!r} is infinite in {self._place(event)}. Make that null."
            )
        self.sizes = np.bincount(chunk.owners[~chunk.is_later], minlength=chunk.entities)
        self.last_events = chunk.offsets[:-1] + np.maximum(self.sizes - 1, 0)
        self.last = self.periods[self.last_events]
        self.ages = (self.last[chunk.owners] - self.periods).clip(-_OLDEST, _OLDEST)
        self.ages[~is_used] = _OLDEST

    def _require_one_row_a_period(self, events: np.ndarray) -> None:
        chunk = self.chunk
        is_same_table = (np.diff(chunk.owners[events]) == 0) & ~np.diff(chunk.is_later[events])
        for event in events[1:][is_same_table & (np.diff(self.periods[events]) == 0)][:1]:
            table = "future has" if chunk.is_later[event] else "The events have"
            raise DataError(
                f"{table} two rows for one period of {self.reader.frequency}, in "
                f"{self._place(event)}. Combine them, or add to the entity a column that "
                "tells them apart."
            )

    def _place(self, event: int) -> str:
        time = self.reader.as_times(self.chunk.ticks[event : event + 1])[0].as_py()
        return f"the series {self.chunk.name_of(self.chunk.owners[event])} at {time}"

    def require_static(self, name: str) -> None:
        """Raise if a column changes within a series."""
        chunk = self.chunk
        codes = ranks(values.plain(chunk.columns[name]))
        differs = (codes != codes[self.last_events][chunk.owners]) & ~chunk.is_later
        for event in np.flatnonzero(differs)[-1:]:
            raise DataError(
                f"The static column {name!r} changes in {self._place(event)}. Give it one value in "
                "all rows of a series, or name it as known."
            )

    @property
    def observed(self) -> np.ndarray:
        """The earlier events that have a value."""
        return np.flatnonzero(~self.chunk.is_later & ~np.isnan(self.values))

    @functools.cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """The events' keys in ascending order, without the later rows for earlier periods."""
        events = np.flatnonzero(~self.chunk.is_later | (self.ages < 0))
        keys = _keys(self.chunk.owners[events], self.ages[events])
        # A last entry that matches nothing spares the search a bound.
        return np.append(keys, np.iinfo(np.int64).max), np.append(events, -1)

    def events_at(self, owners: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """Return the event of each series at each age, or -1 where it has none."""
        keys, events = self._index
        wanted = _keys(owners, ages)
        places = np.searchsorted(keys, wanted)
        return np.where(keys[places] == wanted, events[places], -1)

    def values_of(self, events: np.ndarray) -> np.ndarray:
        """Return the targets of what ``events_at`` gave, with NaN for no event."""
        return np.where(events < 0, np.nan, self.values[events])

    def column_of(self, name: str, events: np.ndarray) -> pa.Array:
        """Return a column's values for what ``events_at`` gave, with null for no event."""
        return arrays.whole(self.chunk.columns[name]).take(pa.array(events, mask=events < 0))

    def following(self, count: int) -> pa.Array:
        """Return the next ``count`` times of each series that has earlier rows."""
        ticks = self.chunk.ticks[~self.chunk.is_later]
        ends = np.cumsum(self.sizes[self.sizes > 0])
        if len(ends):
            ticks = self.reader.frequency.following(ticks, ends, count, self.reader.scale)
        return self.reader.as_times(ticks)


def _keys(owners: np.ndarray, ages: np.ndarray) -> np.ndarray:
    keys: np.ndarray = owners * (4 * _OLDEST) - ages
    return keys
