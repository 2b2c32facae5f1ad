"""Has Spark sort events, and hands them to its Python tasks in chunks."""

import functools
import pickle
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window, functions, types
from pyspark.sql.functions import col, lit
from pyspark.sql.pandas.types import from_arrow_type

from orca._arrow import arrays, batches
from orca._driver.sources.spark.columns import arrow_type
from orca._runtime.cluster import spark_jobs
from orca.events import _columns, _ticks
from orca.events._chunks import CHUNK_EVENTS, Chunk, Result
from orca.events._spark import SparkEvents, family_of

if TYPE_CHECKING:
    from orca._model.replica import Replica
    from orca._serving.servable import Servable

T = TypeVar("T")
Batches = Iterator[pa.RecordBatch]


class SparkChunks:
    """Implements ``SortedEvents`` with the DataFrame API. Each call sorts the events again."""

    def __init__(self, events: SparkEvents, names: list[str], later: SparkEvents | None) -> None:
        """Plan the sort of the events and of any later ones, which may lack some named columns."""
        self._events = events
        self._names = names
        self.axis = events.axis
        self.scale = _ticks.scale_of(events.axis.type)
        values = [f"v{place}" for place in range(len(names))]
        if later is not None:
            self.scale = _ticks.common_scale(events.axis, later.axis)
            _check_alike(events, later, names)

        frame = events.keyed(self.scale)
        frame = frame.select("*", *_named(events, names), lit(False).alias("is_later"))
        if later is not None:
            added = [*_named(later, names), lit(True).alias("is_later")]
            other = later.keyed(self.scale).select(*later.ids, "tick", *added)
            frame = frame.unionByName(other, allowMissingColumns=True)
        self._unsorted = frame
        order = [col("is_later"), *events.order()]
        is_first = functions.row_number().over(Window.partitionBy(*events.ids).orderBy(*order)) == 1
        frame = frame.withColumn("is_first", is_first).sortWithinPartitions(*events.ids, *order)
        self._frame = frame.select("is_first", "is_later", "tick", *values, *events.ids)
        kinds = [arrow_type(self._frame.schema[each].dataType) for each in values]
        self.types = dict(zip(names, kinds, strict=True))

    def count(self) -> int:
        """Return the number of events."""
        return int(self._unsorted.count())

    def summaries(self, function: Callable[[Chunk], T]) -> list[T]:
        """Return a small result of each chunk."""
        pickled = functools.partial(_pickled, function)
        frame = self.rows(pickled, pa.schema([("summary", pa.binary())]))
        with spark_jobs.readable_errors():
            return [pickle.loads(row[0]) for row in frame.collect()]

    def rows(self, function: Callable[[Chunk], list[pa.Array]], schema: pa.Schema) -> DataFrame:
        """Return the rows that the chunks give."""
        return self._mapped(function, list(map(_spark_type, schema.types))).toDF(*schema.names)

    def results(self, function: Callable[[Chunk], Result], schema: pa.Schema) -> DataFrame:
        """Return the chunks' results, after the entity's columns in the types that they had."""
        events = self._events
        kinds = [events.data.schema[place].dataType for place in events.layout.entity]
        kinds += map(_spark_type, schema.types)
        frame = self._mapped(functools.partial(_with_ids, function), kinds)
        return frame.toDF(*events.layout.entity_names, *schema.names)

    def check(self, function: Callable[[Chunk], object]) -> None:
        """Run a function on all chunks for its errors, which the user would else meet in Spark."""
        self.summaries(functools.partial(_without_result, function))

    def share(self, model: "Servable", built: Callable[[], "Replica"]) -> Callable[[], "Replica"]:
        """Send the model to the tasks, and return what builds it there."""
        from orca._driver.sources.spark import scoring

        return scoring.ship(self._frame.sparkSession, model).replica

    def _mapped(
        self, function: Callable[[Chunk], list[pa.Array]], kinds: list[types.DataType]
    ) -> DataFrame:
        fields = [types.StructField(f"c{place}", kind) for place, kind in enumerate(kinds)]
        schema = pa.schema([(each.name, arrow_type(each.dataType)) for each in fields])
        task = functools.partial(_map_chunks, function, self._names, schema)
        return spark_jobs.map_batches(self._frame, task, types.StructType(fields))


def _spark_type(kind: pa.DataType) -> types.DataType:
    return from_arrow_type(kind, prefer_timestamp_ntz=True)


def _named(table: SparkEvents, names: list[str]) -> list[Column]:
    """Return those of the named columns that a table has, as ``v0``, ``v1`` and so on."""
    own = table.layout.names
    return [
        col(f"c{own.index(name)}").alias(f"v{place}")
        for place, name in enumerate(names)
        if name in own
    ]


def _check_alike(events: SparkEvents, later: SparkEvents, names: list[str]) -> None:
    """Raise if a column holds another family of values later, as a union would cast it."""
    for name in (*events.layout.entity_names, *names):
        if name in later.layout.names:
            kinds = [each.data.schema[name].dataType for each in (events, later)]
            _columns.check_same_ids(name, *map(family_of, kinds))
    for own, theirs in zip(events.layout.entity, later.layout.entity, strict=True):
        events.compares_as_double(own, later.data, theirs)  # It raises for ids that would merge.


def _pickled(function: Callable[[Chunk], Any], chunk: Chunk) -> list[pa.Array]:
    return [pa.array([pickle.dumps(function(chunk))])]


def _without_result(function: Callable[[Chunk], object], chunk: Chunk) -> None:
    function(chunk)


def _with_ids(function: Callable[[Chunk], Result], chunk: Chunk) -> list[pa.Array]:
    owners, columns = function(chunk)
    return [*(each.take(owners) for each in chunk.ids), *columns]


def _map_chunks(
    function: Callable[[Chunk], list[pa.Array]], names: list[str], schema: pa.Schema, rows: Batches
) -> Batches:
    for events in _whole_entities(rows):
        for chunk in _as_chunk(events, names).pieces():
            pairs = zip(function(chunk), schema.types, strict=True)
            result = pa.record_batch([each.cast(kind) for each, kind in pairs], schema=schema)
            yield from batches.split(result)


def _whole_entities(rows: Batches) -> Batches:
    """Regroup a partition's batches, so that no entity's events are in two."""
    held: list[pa.RecordBatch] = []
    count = 0
    for batch in rows:
        starts = np.flatnonzero(arrays.to_dense(batch.column("is_first"), ()))
        if count >= CHUNK_EVENTS and len(starts):
            yield batches.concatenate([*held, batch[: starts[0]]])
            held = []
            count = 0
            batch = batch[starts[0] :]
        held.append(batch)
        count += batch.num_rows
    if count:
        yield batches.concatenate(held)


def _as_chunk(events: pa.RecordBatch, names: list[str]) -> Chunk:
    is_first, is_later, ticks = (each.to_numpy(zero_copy_only=False) for each in events.columns[:3])
    columns = events.columns[3:]
    starts = np.flatnonzero(is_first)
    ids = [each.take(starts) for each in columns[len(names) :]]
    values = dict(zip(names, columns, strict=False))
    return Chunk(np.append(starts, events.num_rows), ids, ticks, is_later, values)
