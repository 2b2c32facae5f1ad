"""Histories, examples and splits of a Spark DataFrame, computed with the DataFrame API alone.

The user's columns are renamed ``c0``, ``c1`` and so on, so that Spark parses none of their names.
The columns ``id0``, ``id1`` and so on repeat the entity, and ``tick`` is the time.
"""

import math
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window, functions, types
from pyspark.sql.functions import col, lit

from orca._arrow.encoding import values
from orca._batches.feeds import times
from orca._runtime.cluster.spark_jobs import by_position
from orca._runtime.cluster.spark_session import time_zone
from orca.errors import DataError
from orca.events import _columns, _ticks

_EPOCH = "TIMESTAMP_NTZ '1970-01-01 00:00:00'"
_FLOATS = (types.FloatType, types.DoubleType)
# A clock change moves a cut-off by at most a day, which is at most one step of a grid of days.
_SLACK = 2


def _axis(data: DataFrame, place: int) -> times.Axis:
    """Describe a time column by the Arrow type that it would have in a local table."""
    field = data.schema[place]
    kind = field.dataType
    if isinstance(kind, types.DateType):
        return times.Axis(field.name, pa.date32())
    if isinstance(kind, types.TimestampNTZType):
        return times.Axis(field.name, pa.timestamp("us"))
    if isinstance(kind, types.TimestampType):
        zone = values.zone_name(time_zone(data.sparkSession) or "UTC")
        return times.Axis(field.name, pa.timestamp("us", zone))
    if isinstance(kind, types.IntegralType) or getattr(kind, "scale", None) == 0:
        return times.Axis(field.name, pa.int64())
    if isinstance(kind, types.FloatType):
        return times.Axis(field.name, pa.float32())
    if isinstance(kind, types.FractionalType):
        return times.Axis(field.name, pa.float64())
    raise DataError(
        f"The time column {field.name!r} is of type {kind.simpleString()}. It must hold dates, "
        "timestamps or numbers: convert it, as with to_timestamp."
    )


def family_of(kind: types.DataType) -> str:
    """Return what a column holds, in words. Types of one family can stand for each other."""
    if isinstance(kind, types.NullType):
        return "null"
    if isinstance(kind, types.NumericType):
        return "numbers"
    if isinstance(kind, types.BooleanType):
        return "booleans"
    if isinstance(kind, types.StringType | types.VarcharType | types.CharType):
        return "text"
    return kind.simpleString()


def _to_ticks(place: int, kind: pa.DataType, scale: pa.DataType) -> Column:
    column = col(f"c{place}")
    if not pa.types.is_timestamp(scale):
        return column.cast("double" if pa.types.is_floating(scale) else "long")
    if scale.tz:
        return functions.unix_micros(column.cast("timestamp"))
    if pa.types.is_date(kind):
        return functions.unix_date(column).cast("long") * _ticks.MICROSECONDS_A_DAY
    # A cast to timestamp would apply the session's clock changes.
    seconds = (column - functions.expr(_EPOCH)).cast("decimal(19, 6)")
    return (seconds * 1_000_000).cast("long")


def _from_ticks(ticks: Column, kind: pa.DataType) -> Column:
    if pa.types.is_date(kind):
        return functions.date_from_unix_date((ticks / _ticks.MICROSECONDS_A_DAY).cast("int"))
    if not pa.types.is_timestamp(kind):
        return ticks
    if kind.tz:
        return functions.timestamp_micros(ticks)
    return functions.expr(_EPOCH) + functions.expr("INTERVAL '0.000001' SECOND") * ticks


def _elapsed(later: Column, earlier: Column, scale: pa.DataType) -> Column:
    """Return the ticks between two times, as a double."""
    if pa.types.is_integer(scale):  # The difference may need more than 63 bits.
        later = later.cast("decimal(20, 0)")
    return (later - earlier).cast("double")


def _check_complete(data: DataFrame, places: list[int], table: str) -> None:
    """Raise if these columns have missing values. It reads them once."""
    counts = []
    for place in places:
        column = col(f"c{place}")
        is_missing = column.isNull()
        if isinstance(data.schema[place].dataType, _FLOATS):
            is_missing |= functions.isnan(column) | (functions.abs(column) == math.inf)
        counts.append(functions.count_if(is_missing))
    found = by_position(data).agg(*counts).collect()[0]
    for place, missing in zip(places, found, strict=True):
        _columns.check_complete(data.columns[place], missing, table)


def _check_exact(data: DataFrame, place: int, scale: pa.DataType) -> None:
    """Raise if a column's integers are to be compared with floats, and would be rounded."""
    if pa.types.is_floating(scale) and pa.types.is_integer(_axis(data, place).type):
        if not _fits_double(data, place):
            raise _ticks.inexact(data.columns[place], scale)


def _fits_double(data: DataFrame, place: int) -> bool:
    """Whether a column of numbers keeps its values apart as doubles."""
    kind = data.schema[place].dataType
    if isinstance(kind, _FLOATS):
        return True
    column = col(f"c{place}")
    is_rounded = ~column.between(-(2**53), 2**53)
    if isinstance(kind, types.DecimalType):
        is_rounded |= column.cast("double").cast(kind) != column
    return not by_position(data).where(is_rounded).take(1)


def _as_given(data: DataFrame) -> list[Column]:
    """Return the columns that undo ``by_position``."""
    return [
        col(f"c{place}").alias(field.name, metadata=field.metadata)
        for place, field in enumerate(data.schema)
    ]


@dataclass(frozen=True)
class SparkEvents:
    """An event table in Spark."""

    data: DataFrame
    layout: _columns.Layout

    @classmethod
    def checked(cls, data: DataFrame, layout: _columns.Layout) -> "SparkEvents":
        """Raise for a time of another type, and for a missing entity or time."""
        _axis(data, layout.time)
        _check_complete(data, [*layout.entity, layout.time], "events")
        return cls(data, layout)

    @property
    def axis(self) -> times.Axis:
        """The name and the type of the time column."""
        return _axis(self.data, self.layout.time)

    @property
    def ids(self) -> list[str]:
        """The names under which ``keyed`` repeats the entity."""
        return [f"id{index}" for index in range(len(self.layout.entity))]

    def span(self) -> tuple[_ticks.Tick, _ticks.Tick, _ticks.Tick] | None:
        """Return the first tick, that of 99% of the events and the last, or None without events."""
        events = self.keyed(_ticks.scale_of(self.axis.type))
        most = functions.percentile_approx("tick", 0.99, 1000)
        found = events.agg(functions.min("tick"), most, functions.max("tick"))
        first, nearly_last, last = found.collect()[0]
        if first is None:
            return None
        return first, nearly_last, last

    def _with_keys(
        self, data: DataFrame, ids: list[int], time: int, scale: pa.DataType
    ) -> DataFrame:
        keys = [col(f"c{place}").alias(name) for place, name in zip(ids, self.ids, strict=True)]
        tick = _to_ticks(time, _axis(data, time).type, scale)
        return by_position(data).select("*", *keys, tick.alias("tick"))

    def keyed(self, scale: pa.DataType) -> DataFrame:
        """Return the events with their ids and their ticks on a scale."""
        return self._with_keys(self.data, self.layout.entity, self.layout.time, scale)

    def order(self) -> list[Column]:
        """Return what sorts an entity's events: the time, and then the values."""
        order = [col("tick")]
        floats = []
        for place in self.layout.values:
            column = col(f"c{place}")
            if isinstance(self.data.schema[place].dataType, types.MapType):
                column = functions.map_entries(column)
            elif isinstance(self.data.schema[place].dataType, _FLOATS):
                floats.append(column)
                column = functions.when(~functions.isnan(column), column)
            order.append(column)
        # NaN sorts as null, as in pandas, and after it only where all else is equal.
        return order + floats

    def join_history(
        self, rows: DataFrame, ids: list[int], as_of: int, length: int, name: str
    ) -> DataFrame:
        """Add the histories to rows, which have the entity and the time at these positions."""
        for own, theirs in zip(self.layout.entity, ids, strict=True):
            in_events = family_of(self.data.schema[own].dataType)
            in_rows = family_of(rows.schema[theirs].dataType)
            _columns.check_same_ids(self.layout.names[own], in_events, in_rows)
        scale = _ticks.common_scale(self.axis, _axis(rows, as_of))
        _check_complete(rows, [*ids, as_of], "rows")
        _check_exact(rows, as_of, scale)
        _check_exact(self.data, self.layout.time, scale)
        keyed = self._with_keys(rows, ids, as_of, scale)
        for key, own, theirs in zip(self.ids, self.layout.entity, ids, strict=True):
            if self.compares_as_double(own, rows, theirs):
                # Spark might otherwise compare an int with a float in 32 bits.
                keyed = keyed.withColumn(key, col(key).cast("double"))
        joined = self._with_history(keyed, scale, length)
        return joined.select(*_as_given(rows), col("history").alias(name))

    def compares_as_double(self, own: int, rows: DataFrame, theirs: int) -> bool:
        """Whether an id is a float in just one table. Raise if the other's would be rounded."""
        in_events = self.data.schema[own].dataType
        in_rows = rows.schema[theirs].dataType
        if isinstance(in_events, _FLOATS) == isinstance(in_rows, _FLOATS):
            return False
        if not (_fits_double(self.data, own) and _fits_double(rows, theirs)):
            name = self.layout.names[own]
            raise _columns.inexact_ids(name, in_events.simpleString(), in_rows.simpleString())
        return True

    def _with_history(self, rows: DataFrame, scale: pa.DataType, length: int) -> DataFrame:
        """Add ``history`` to rows with ids and a tick. Each meets one block of events, not all."""
        counted = self._with_count(rows, scale)
        counted = counted.withColumn("block", functions.floor(col("before") / length))
        # Spark cannot estimate the size of the blocks, and might broadcast them.
        blocks = self._blocks(scale, length).hint("merge")
        joined = counted.join(blocks, [*self.ids, "block"], "left")

        size = functions.least(col("before"), lit(length))
        block_start = functions.greatest(col("block") - 1, lit(0)) * length
        skipped = col("before") - size - block_start
        latest = functions.slice("events", (skipped + 1).cast("int"), size.cast("int"))

        def as_shown(event: Column) -> Column:
            age = _elapsed(col("tick"), event["tick"], scale)
            if pa.types.is_timestamp(scale):
                age = age / _ticks.MICROSECONDS_A_DAY
            held = [event[f"c{at}"].alias(self.layout.names[at]) for at in self.layout.values]
            return functions.struct(*held, age.alias(_columns.AGE))

        history = functions.coalesce(functions.transform(latest, as_shown), functions.array())
        return joined.withColumn("history", history)

    def _with_count(self, rows: DataFrame, scale: pa.DataType) -> DataFrame:
        """Add ``before``: the number of the entity's events that are strictly before the row."""
        events = self.keyed(scale)
        if pa.types.is_date(self.axis.type):
            # An event shows only once its date has ended, so it counts at that day's last tick.
            time = self.layout.time
            events = events.withColumn(f"c{time}", functions.date_add(f"c{time}", 1))
            events = events.withColumn("tick", _to_ticks(time, self.axis.type, scale) - 1)
        events = events.select(*self.ids, "tick", lit(1).alias("is_event"))
        both = rows.withColumn("is_event", lit(0)).unionByName(events, allowMissingColumns=True)
        # A row sorts before the events of its own time. The window spills to disk if it must.
        in_order = Window.partitionBy(*self.ids).orderBy("tick", "is_event")
        so_far = in_order.rowsBetween(Window.unboundedPreceding, Window.currentRow)
        counted = both.withColumn("before", functions.sum("is_event").over(so_far))
        return counted.where(col("is_event") == 0)

    def _blocks(self, scale: pa.DataType, length: int) -> DataFrame:
        """Return each entity's ordered ``events`` in overlapping blocks.

        Block b has the positions from (b - 1) * length up to (b + 1) * length. So it holds the
        whole history of a row with between b * length and (b + 1) * length events before it.
        """
        in_order = Window.partitionBy(*self.ids).orderBy(*self.order())
        position = functions.row_number().over(in_order) - 1
        numbered = self.keyed(scale).withColumn("position", position)
        own = functions.floor(col("position") / length)
        twice = numbered.withColumn("block", functions.explode(functions.array(own, own + 1)))
        event = functions.struct("position", "tick", *(f"c{at}" for at in self.layout.values))
        events = functions.array_sort(
            functions.collect_list(event), lambda left, right: left["position"] - right["position"]
        )
        return twice.groupBy(*self.ids, "block").agg(events.alias("events"))

    def examples(
        self, schedule: _ticks.Schedule, grid: _ticks.Grid, how: str, of: int | None, length: int
    ) -> DataFrame:
        """Return the examples. ``of`` is the position of the label's column."""
        scale = _ticks.scale_of(schedule.axis.type)
        events = self.keyed(scale)
        rows = self._active(events, schedule, grid)
        rows = rows.join(self._labels(events, schedule, grid, how, of), rows.columns, "left")
        label = col("label")
        if how in ("any", "count", "sum"):
            label = functions.coalesce(label, lit(0))
        joined = self._with_history(rows.withColumnRenamed("cutoff", "tick"), scale, length)
        names = zip(self.ids, self.layout.entity_names, strict=True)
        return joined.select(
            *(col(key).alias(name) for key, name in names),
            _from_ticks(col("tick"), schedule.axis.type).alias(_columns.CUTOFF),
            col("history").alias(_columns.HISTORY),
            label.alias(_columns.LABEL),
        )

    def _active(self, events: DataFrame, schedule: _ticks.Schedule, grid: _ticks.Grid) -> DataFrame:
        """Return the ids and the ``cutoff`` of each example."""
        if schedule.active is None:
            firsts = events.groupBy(*self.ids).agg(functions.min("tick").alias("tick"))
            pairs = _near_cutoffs(firsts, schedule, grid, 0, None)
            return pairs.where(col("tick") < col("cutoff")).select(*self.ids, "cutoff")
        # An active period that has an event of a shorter period has its first or its last.
        period = functions.floor(_since_first(schedule, grid) / (schedule.active / 2))
        outer = functions.array(functions.min("tick"), functions.max("tick"))
        periods = events.groupBy(*self.ids, period.alias("period")).agg(outer.alias("outer"))
        few = periods.select(*self.ids, functions.explode("outer").alias("tick"))
        pairs = _near_cutoffs(few, schedule, grid, 0, math.ceil(schedule.active / schedule.every))
        recent = pairs.where((col("start") <= col("tick")) & (col("tick") < col("cutoff")))
        return recent.select(*self.ids, "cutoff").distinct()

    def _labels(
        self,
        events: DataFrame,
        schedule: _ticks.Schedule,
        grid: _ticks.Grid,
        how: str,
        of: int | None,
    ) -> DataFrame:
        """Return the ``label`` of each entity and ``cutoff`` with an event in the horizon."""
        if of is not None:
            _columns.check_summable(self.layout.names[of], family_of(self.data.schema[of].dataType))
            number = functions.nanvl(col(f"c{of}").cast("double"), lit(None).cast("double"))
            label = getattr(functions, how)(number)
        elif how == "count":
            label = functions.count(lit(1))
        else:
            label = functions.max(lit(1).cast("long"))
        back = math.ceil(schedule.horizon / schedule.every)
        pairs = _near_cutoffs(events, schedule, grid, back, 0)
        within = pairs.where((col("cutoff") <= col("tick")) & (col("tick") < col("end")))
        return within.groupBy(*self.ids, "cutoff").agg(label.alias("label"))

    def split_at(self, tick: _ticks.Tick) -> tuple["SparkEvents", "SparkEvents"]:
        """Return the events before a tick, and the others."""
        events = self.keyed(_ticks.scale_of(self.axis.type))
        return self._split(events, col("tick") >= tick)

    def split_last(self) -> tuple["SparkEvents", "SparkEvents"]:
        """Return all but each entity's last event, and those last events."""
        backwards = Window.partitionBy(*self.ids).orderBy(*(key.desc() for key in self.order()))
        events = self.keyed(_ticks.scale_of(self.axis.type))
        numbered = events.withColumn("from_end", functions.row_number().over(backwards))
        return self._split(numbered, col("from_end") == 1)

    def _split(self, events: DataFrame, is_later: Column) -> tuple["SparkEvents", "SparkEvents"]:
        earlier = events.where(~is_later).select(*_as_given(self.data))
        later = events.where(is_later).select(*_as_given(self.data))
        return SparkEvents(earlier, self.layout), SparkEvents(later, self.layout)


def _since_first(schedule: _ticks.Schedule, grid: _ticks.Grid) -> Column:
    """Return the ticks from the first cut-off to ``tick``."""
    first = lit(grid.cutoffs[0].item())
    return _elapsed(col("tick"), first, _ticks.scale_of(schedule.axis.type))


def _near_cutoffs(
    events: DataFrame, schedule: _ticks.Schedule, grid: _ticks.Grid, back: int, ahead: int | None
) -> DataFrame:
    """Pair each event with the cut-offs from ``back`` steps before it to ``ahead`` after it.

    With None it takes all later ones. It adds the grid's ``cutoff``, ``end`` and ``start``. A few
    more pairs come too, which the caller filters out. A join on a range would compare all pairs.
    """
    last = len(grid.cutoffs) - 1
    step = functions.floor(_since_first(schedule, grid) / schedule.every)
    low = functions.greatest(step - back - _SLACK, lit(0))
    high = lit(last)
    if ahead is not None:
        high = functions.least(step + ahead + _SLACK, high)
    steps = functions.when(low <= high, functions.sequence(low, high))

    columns = {"step": range(last + 1), "cutoff": grid.cutoffs.tolist(), "end": grid.ends.tolist()}
    if grid.starts is not None:
        columns["start"] = grid.starts.tolist()
    table = events.sparkSession.createDataFrame(
        list(zip(*columns.values(), strict=True)), list(columns)
    )
    return events.withColumn("step", functions.explode(steps)).join(table.hint("broadcast"), "step")
