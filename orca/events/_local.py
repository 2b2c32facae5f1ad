"""Histories, examples and splits of a local table, computed with Arrow and NumPy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from orca._arrow import arrays, shards
from orca._arrow.encoding import values
from orca._batches.feeds import times
from orca._runtime.log import warn
from orca.data._frames import to_series
from orca.errors import DataError
from orca.events import _columns, _ticks
from orca.events._order import Ordered, joint_ranks, ranges

# Histories are built in chunks of about this many events, as Arrow's offsets have 32 bits.
_CHUNK_EVENTS = 1 << 20


def to_frame(table: Any) -> pd.DataFrame:
    """Return a pandas frame as it is, and an Arrow table or a dict of columns as one."""
    if shards.is_frame(table):
        return table
    if isinstance(table, pa.Table | pa.RecordBatch):
        columns = dict(enumerate(map(to_series, table.columns)))
        return pd.DataFrame(columns).set_axis(table.schema.names, axis=1)
    converted = {str(name): shards.to_column(str(name), table[name]) for name in table}
    if len(set(map(len, converted.values()))) > 1:
        raise DataError("The arrays of the dict differ in length. Give each one value a row.")
    frame = to_frame(pa.table(converted))
    for name in table:
        if _holds_periods(table[name]):  # Arrow would keep only their starts.
            frame[str(name)] = list(table[name])
    return frame


def _holds_periods(cells: Any) -> bool:
    return isinstance(next(iter(cells), None), pd.Period)


def _check_not_periods(name: str, cells: pd.Series, column: pa.Array) -> None:
    """Raise for times that would be read as the start of a longer period."""
    has_months = False
    if values.family(column.type) == "text":
        has_months = pc.any(pc.match_substring_regex(column, r"^\s*\d{4}-\d\d\s*$")).as_py()
    if has_months or _holds_periods(cells):
        raise DataError(
            f"The time column {name!r} holds periods, whose events would show before the period "
            "has ended. Give each one's last moment, as with .dt.end_time of pandas' periods."
        )


def _column(frame: pd.DataFrame, place: int) -> pa.Array:
    return shards.to_column(str(frame.columns[place]), frame.iloc[:, place])


def _check_complete(name: str, column: pa.Array, table: str) -> None:
    _columns.check_complete(name, times.count_missing(column), table)


def joined(name: str, parts: list[pa.Array]) -> pa.Array:
    """Return a column of the events, followed by that of any other table, in one type."""
    if len(parts) == 1:
        return parts[0]
    kinds = [each.type for each in parts if not values.is_empty(each)] or [parts[0].type]
    _columns.check_same_ids(name, values.family(kinds[0]), values.family(kinds[-1]))
    kind = values.common_type(name, kinds)
    try:
        return pa.concat_arrays(
            [
                pa.nulls(len(each), kind) if values.is_empty(each) else each.cast(kind)
                for each in parts
            ]
        )
    except pa.ArrowInvalid:
        raise _columns.inexact_ids(name, str(kinds[0]), str(kinds[-1])) from None


def _ages(as_of: np.ndarray, ticks: np.ndarray, scale: pa.DataType) -> np.ndarray:
    if pa.types.is_floating(scale):
        return as_of - ticks
    elapsed = (as_of - ticks).view(np.uint64)  # It is positive, and may need all 64 bits.
    if pa.types.is_integer(scale):
        return elapsed.astype(np.float64)
    if scale.unit == "us":
        return elapsed / _ticks.MICROSECONDS_A_DAY
    # In two parts, to round as Spark's microseconds do.
    microseconds, rest = np.divmod(elapsed, np.uint64(1000))
    return (microseconds + rest / 1000) / _ticks.MICROSECONDS_A_DAY


@dataclass(frozen=True)
class LocalEvents:
    """An event table in this process: the user's frame, and its columns in Arrow."""

    data: pd.DataFrame
    layout: _columns.Layout
    columns: list[pa.Array]

    @classmethod
    def checked(cls, data: pd.DataFrame, layout: _columns.Layout) -> "LocalEvents":
        """Convert a frame, and raise for a missing entity or time."""
        columns = [_column(data, place) for place in range(data.shape[1])]
        _check_not_periods(layout.time_name, data.iloc[:, layout.time], columns[layout.time])
        columns[layout.time] = times.parsed(layout.time_name, columns[layout.time])
        for place in (*layout.entity, layout.time):
            _check_complete(layout.names[place], columns[place], "events")
        return cls(data, layout, columns)

    @property
    def axis(self) -> times.Axis:
        """The name and the type of the time column."""
        return times.Axis(self.layout.time_name, self.columns[self.layout.time].type)

    def span(self) -> tuple[_ticks.Tick, _ticks.Tick, _ticks.Tick] | None:
        """Return the first tick, that of 99% of the events and the last, or None without events."""
        ticks = self.ticks_on(_ticks.scale_of(self.axis.type))
        if not len(ticks):
            return None
        nearly_last = np.quantile(ticks, 0.99, method="higher")
        return ticks.min().item(), nearly_last.item(), ticks.max().item()

    def ticks_on(self, scale: pa.DataType) -> np.ndarray:
        """Return the events' times on a scale."""
        return _ticks.to_ticks(self.axis.name, self.columns[self.layout.time], scale)

    def _ordered(self) -> Ordered:
        entities = joint_ranks([self.columns[place] for place in self.layout.entity])
        return self._ordered_by(entities, _ticks.scale_of(self.axis.type))

    def _ordered_by(self, entities: np.ndarray, scale: pa.DataType) -> Ordered:
        held = [self.columns[place] for place in self.layout.values]
        return Ordered(entities, self.ticks_on(scale), held)

    def join_history(
        self, rows: pd.DataFrame, ids: list[int], as_of: int, length: int, name: str
    ) -> pd.DataFrame:
        """Add the histories to rows, which have the entity and the time at these positions."""
        shared = []
        for id_name, own, theirs in zip(
            self.layout.entity_names, self.layout.entity, ids, strict=True
        ):
            column = _column(rows, theirs)
            _check_complete(id_name, column, "rows")
            shared.append(joined(id_name, [self.columns[own], column]))
        of_events, of_rows = np.split(joint_ranks(shared), [len(self.data)])

        as_of_name = str(rows.columns[as_of])
        moments = times.parsed(as_of_name, _column(rows, as_of))
        _check_complete(as_of_name, moments, "rows")
        scale = _ticks.common_scale(self.axis, times.Axis(as_of_name, moments.type))
        ticks = _ticks.to_ticks(as_of_name, moments, scale)

        ordered = self._ordered_by(of_events, scale)
        before = ticks
        if pa.types.is_date(self.axis.type) and pa.types.is_timestamp(moments.type):
            # An event shows only once its date has ended.
            days = pc.local_timestamp(moments).cast(pa.date32())
            before = _ticks.to_ticks(as_of_name, days, scale)
        stops = ordered.end_before(of_rows, before)
        result = rows.copy()
        result[name] = self._histories(ordered, of_rows, stops, ticks, scale, length)
        return result

    def _warn_of_categories(self) -> None:
        """Warn of categories that become plain numbers, as Spark and JSON have no such type."""
        for place, name in zip(self.layout.values, self.layout.value_names, strict=True):
            is_category = isinstance(self.data.dtypes.iloc[place], pd.CategoricalDtype)
            if is_category and values.family(self.columns[place].type) == "numbers":
                warn(
                    f"Column {name!r} is a category, but a history holds it as plain numbers, "
                    "which an encoder reads as a quantity. Give the history the kind "
                    f"Sequence(columns={{{name!r}: Categorical()}})."
                )

    def _histories(
        self,
        ordered: Ordered,
        entities: np.ndarray,
        stops: np.ndarray,
        as_of: np.ndarray,
        scale: pa.DataType,
        length: int,
    ) -> pd.api.extensions.ExtensionArray:
        self._warn_of_categories()
        starts = np.maximum(ordered.first(entities), stops - min(length, len(self.data)))
        sizes = stops - starts
        chunk_of_row = np.cumsum(sizes) // _CHUNK_EVENTS
        chunks = []
        for part in np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(chunk_of_row)) + 1):
            positions, owners = ranges(starts[part], stops[part])
            taken = pa.array(ordered.rows[positions])
            fields = [self.columns[place].take(taken) for place in self.layout.values]
            fields.append(pa.array(_ages(as_of[part][owners], ordered.ticks[positions], scale)))
            events = pa.StructArray.from_arrays(fields, [*self.layout.value_names, _columns.AGE])
            chunks.append(arrays.lists_of(events, sizes[part]))
        return pd.arrays.ArrowExtensionArray(pa.chunked_array(chunks))

    def examples(
        self, schedule: _ticks.Schedule, grid: _ticks.Grid, how: str, of: int | None, length: int
    ) -> pd.DataFrame:
        """Return the examples, by entity and then by cut-off. ``of`` is the label's column."""
        scale = _ticks.scale_of(schedule.axis.type)
        ordered = self._ordered()
        # Each event keeps its entity active at a range of cut-offs. Those of an earlier event
        # are left out of it, so that each pair of an entity and a cut-off comes once.
        lows = np.searchsorted(grid.cutoffs, ordered.ticks, "right")
        highs = np.full(len(lows), len(grid.cutoffs))
        if grid.starts is not None:
            highs = np.searchsorted(grid.starts, ordered.ticks, "right")
        follows = np.flatnonzero(ordered.entities[1:] == ordered.entities[:-1]) + 1
        lows[follows] = np.maximum(lows[follows], highs[follows - 1])
        steps, positions = ranges(lows, np.maximum(lows, highs))

        entities = ordered.entities[positions]
        cutoffs = grid.cutoffs[steps]
        starts = ordered.end_before(entities, cutoffs)
        stops = ordered.end_before(entities, grid.ends[steps])
        found = self.data.iloc[ordered.rows[positions], self.layout.entity].reset_index(drop=True)
        found[_columns.CUTOFF] = to_series(self._as_times(cutoffs, scale))
        found[_columns.HISTORY] = self._histories(ordered, entities, starts, cutoffs, scale, length)
        if of is not None:
            found[_columns.LABEL] = self._aggregate(how, of, ordered, starts, stops)
        elif how == "count":
            found[_columns.LABEL] = stops - starts
        else:
            found[_columns.LABEL] = (stops > starts).astype(np.int64)
        return found

    def _as_times(self, ticks: np.ndarray, scale: pa.DataType) -> pa.Array:
        column = pa.array(ticks).view(scale)
        if pa.types.is_date(self.axis.type):
            return column.cast(pa.date32())
        return column

    def _aggregate(
        self, how: str, of: int, ordered: Ordered, starts: np.ndarray, stops: np.ndarray
    ) -> np.ndarray:
        """Return the sum, mean, minimum or maximum of a column in each range of positions."""
        _columns.check_summable(self.layout.names[of], values.family(self.columns[of].type))
        column = self.columns[of].cast(pa.float64(), safe=False)
        positions, owners = ranges(starts, stops)
        numbers = pd.Series(arrays.to_dense(column, ())[ordered.rows[positions]])
        empty = 0.0 if how == "sum" else np.nan
        labels = numbers.groupby(owners).agg(how).reindex(range(len(starts)), fill_value=empty)
        return np.asarray(labels)

    def split_at(self, tick: _ticks.Tick) -> tuple["LocalEvents", "LocalEvents"]:
        """Return the events before a tick, and the others."""
        is_later = self.ticks_on(_ticks.scale_of(self.axis.type)) >= tick
        return self._where(~is_later), self._where(is_later)

    def split_last(self) -> tuple["LocalEvents", "LocalEvents"]:
        """Return all but each entity's last event, and those last events."""
        ordered = self._ordered()
        is_later = np.empty(len(self.data), bool)
        is_later[ordered.rows] = np.diff(ordered.entities, append=-1) != 0
        return self._where(~is_later), self._where(is_later)

    def _where(self, kept: np.ndarray) -> "LocalEvents":
        columns = [column.filter(pa.array(kept)) for column in self.columns]
        return LocalEvents(self.data.take(np.flatnonzero(kept)), self.layout, columns)
