"""The storage behind XShards: partitions on the driver, and partitions in Spark.

Both classes offer the same few operations, on which all methods of XShards are built.
"""

from __future__ import annotations

import functools
import itertools
import pickle
import secrets
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import cloudpickle
import pyarrow as pa

from orca._runtime.cluster import environment, spark_session
from orca._runtime.cluster.runtime import RUNTIME
from orca._runtime.cluster.spark_jobs import map_batches, readable_errors, shipped, task_origin
from orca.data import _frames, _rows
from orca.errors import DataError

if TYPE_CHECKING:
    from pyspark import RDD
    from pyspark.sql import DataFrame, SparkSession

# A PartitionFunction takes a partition's index and its shards.
PartitionFunction = Callable[[int, Iterator[Any]], Iterable[Any]]
Decoder = Callable[[Iterable[pa.RecordBatch]], Iterator[Any]]
_PICKLED = "shard binary"
_ROUTED = "key long, source long, place long, shard binary"
_MAX_SHARD_BYTES = (1 << 31) - (1 << 20)
_BATCH_BYTES = 1 << 20


class LocalPartitions(list[Iterable[Any]]):
    """Partitions that the driver holds, or reads from a file when they are used."""

    def map(self, function: PartitionFunction) -> LocalPartitions:
        """Return new partitions, each made by ``function(index, shards)``."""
        return LocalPartitions(list(function(index, iter(each))) for index, each in enumerate(self))

    def regroup(self, route: PartitionFunction, count: int, *others: Any) -> LocalPartitions:
        """Shuffle into ``count`` partitions. ``route`` yields ``(target partition, piece)``.

        The pieces keep their order. ``others`` are further partitions to include.
        """
        regrouped: list[list[Any]] = [[] for _ in range(count)]
        for source in (self, *others):
            for target, piece in source.map(route).take():
                regrouped[target].append(piece)
        return LocalPartitions(regrouped)

    def take(self, n: int | None = None) -> list[Any]:
        """Return all shards, or the first ``n``."""
        shards = itertools.chain.from_iterable(self)
        if n is None or n < 0:
            return list(shards)[:n]
        return list(itertools.islice(shards, n))

    def size(self) -> int:
        """Return how many partitions there are."""
        return len(self)

    def pinned(self) -> LocalPartitions:
        """Return these partitions, which are never recomputed and so cannot change."""
        return self

    def to_spark_df(self) -> DataFrame:
        """Send the shards to Spark, and return their rows."""
        return SparkPartitions.of(_rows.runs(self.take(), default_partitions())).to_spark_df()


def _unpickled(batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
    return (pickle.loads(cell.as_buffer()) for batch in batches for cell in batch.column("shard"))


@dataclass
class SparkPartitions:
    """Partitions in Spark: a DataFrame, and a function that decodes its batches into shards."""

    frame: DataFrame
    decode: Decoder = _unpickled
    known_size: int | None = None
    # The DataFrame that the shards are a view of, and whether it is orca's own to cache.
    df: DataFrame | None = None
    caches_df: bool = False

    @classmethod
    def of(cls, partitions: list[list[Any]]) -> SparkPartitions:
        """Send shards from the driver to Spark, with one partition for each inner list."""
        session = RUNTIME.session()
        count = len(partitions)
        blobs = [[_dumps(shard) for shard in partition] for partition in partitions]
        if not spark_session.is_connect(session):
            rdd = session.sparkContext.parallelize(blobs, count)
            rows = rdd.flatMap(lambda partition: [(blob,) for blob in partition])
            return cls(session.createDataFrame(rows, _PICKLED), known_size=count)
        keys = _keys_for(session, count)
        routed = []
        for key, partition in zip(keys, blobs, strict=True):
            routed += [(key, 0, place, blob) for place, blob in enumerate(partition)]
        return _placed(session.createDataFrame(routed, _ROUTED), count)

    @classmethod
    def of_rdd(cls, rdd: RDD) -> SparkPartitions:
        """Return the elements of an RDD as shards."""
        session = RUNTIME.session()
        pickled = shipped(session, lambda shards: ((_dumps(each),) for each in shards))
        return cls(session.createDataFrame(rdd.mapPartitions(pickled), _PICKLED))

    def map(self, function: PartitionFunction) -> SparkPartitions:
        """Return new partitions, each made lazily by ``function(index, shards)``."""
        decode = self.decode  # The tasks' functions must not hold the plan, with its DataFrame.
        return SparkPartitions(
            self.frame, lambda rows: iter(function(task_origin()[0], decode(rows))), self.known_size
        )

    def pickled(self) -> DataFrame:
        """Return a DataFrame with one pickled shard in each row."""
        if self.decode is _unpickled:
            return self.frame.select("shard")
        return self.encoded(lambda _, shards: ({"shard": _dumps(s)} for s in shards), _PICKLED)

    def encoded(self, to_rows: PartitionFunction, schema: str) -> DataFrame:
        """Return a DataFrame of the dicts that ``to_rows`` yields, each with a pickled shard."""
        decode = self.map(to_rows).decode
        return map_batches(self.frame, lambda rows: _as_batches(decode(rows)), schema)

    def regroup(self, route: PartitionFunction, count: int, *others: Any) -> SparkPartitions:
        """Shuffle into ``count`` partitions. ``route`` yields ``(target partition, piece)``.

        The pieces keep their order. ``others`` are further partitions to include.
        """
        keys = _keys_for(self.frame.sparkSession, count)

        def routed_rows(index: int, shards: Iterator[Any]) -> Iterator[dict[str, object]]:
            for place, (target, piece) in enumerate(route(index, shards)):
                yield {"key": keys[target], "source": index, "place": place, "shard": _dumps(piece)}

        frames = [each.encoded(routed_rows, _ROUTED) for each in (self, *others)]
        if others:  # Shuffle each side first: under a union, a task's partition index is wrong.
            frames = [frame.repartition(count, "key") for frame in frames]
        return _placed(functools.reduce(lambda first, second: first.union(second), frames), count)

    def take(self, n: int | None = None) -> list[Any]:
        """Return all shards, or the first ``n``, on the driver."""
        with readable_errors():
            rows = self.pickled().collect() if n is None else self.pickled().take(n)
            return [pickle.loads(row[0]) for row in rows]

    def size(self) -> int:
        """Return how many partitions there are."""
        if self.known_size is not None:
            return self.known_size
        if not spark_session.is_connect(self.frame):
            return self.frame.rdd.getNumPartitions()
        return max(self.map(lambda index, _: [index]).take(), default=-1) + 1

    def to_spark_df(self) -> DataFrame:
        """Return the rows of the shards."""
        if self.df is not None:
            return self.df
        found = self.map(lambda _, shards: _frames.forms_of(shards)).take()
        schema, spark_schema, names = _frames.common_schema(found)
        if not names:
            return self.frame.sparkSession.range(0).select()
        batches = self.map(lambda _, shards: _frames.conform(shards, names, schema))
        return map_batches(self.frame, batches.decode, spark_schema).toDF(*names)

    def pinned(self) -> SparkPartitions:
        """Return partitions that raise if Spark later recomputes different shards."""

        def cells(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Buffer]:
            return (cell.as_buffer() for batch in batches for cell in batch.column("shard"))

        frame = self.pickled()
        known = set(SparkPartitions(frame, lambda batches: map(zlib.crc32, cells(batches))).take())

        def decode(batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
            for content in cells(batches):
                if zlib.crc32(content) not in known:
                    raise DataError(
                        "The shards under split() were computed again and came out differently, "
                        "so its parts no longer belong together. Seed what makes them."
                    )
                yield pickle.loads(content)

        return SparkPartitions(frame, decode, self.known_size)

    def cache(self) -> DataFrame:
        """Have Spark keep the shards, and return the DataFrame that it keeps."""
        if self.df is None:
            self.frame = self.pickled().cache()
            self.decode = _unpickled
            return self.frame
        if self.caches_df:
            return self.df.cache()
        # A random column makes the plan distinct, or uncache would free the user's own cache.
        kept = self.frame.selectExpr("*", f"{secrets.randbits(62)} mark").cache()
        self.frame = kept.drop("mark")
        self.df = self.frame.toDF(*self.df.columns)
        return kept


def default_partitions() -> int:
    """Return how many tasks Spark runs at once, as far as can be told."""
    session = RUNTIME.session()
    if spark_session.is_connect(session):
        return environment.usable_cpus()
    return session.sparkContext.defaultParallelism


def _dumps(shard: Any) -> bytes:
    content: bytes = cloudpickle.dumps(shard)
    if len(content) > _MAX_SHARD_BYTES:
        raise DataError(
            f"A shard takes {len(content):,} bytes, and Spark holds at most 2 GiB in one value. "
            "Use more, smaller shards."
        )
    return content


def _as_batches(rows: Iterable[dict[str, Any]]) -> Iterator[pa.RecordBatch]:
    run = []
    size = 0
    for row in rows:
        run.append(row)
        size += len(row["shard"])
        if size > _BATCH_BYTES:
            yield pa.RecordBatch.from_pylist(run)
            run = []
            size = 0
    if run:
        yield pa.RecordBatch.from_pylist(run)


def _keys_for(session: SparkSession, partitions: int) -> list[int]:
    """Return, for each partition, a key that Spark's hash partitioning sends there."""
    keys: dict[int, int] = {}
    span = 32 * partitions
    while len(keys) < partitions:
        homes = session.range(0, span, 1, 1).selectExpr(f"pmod(hash(id), {partitions}) home", "id")
        keys = dict(map(tuple, homes.groupBy("home").min("id").collect()))
        span = span * 2
    return [keys[partition] for partition in range(partitions)]


def _placed(routed: DataFrame, count: int) -> SparkPartitions:
    """Move each row to the partition of its key, in the order of its source and its place."""
    ordered = routed.repartition(count, "key").sortWithinPartitions("source", "place")
    return SparkPartitions(ordered, known_size=count)
