"""Shards in Spark: a DataFrame, and a function that makes shards of each of its partitions.

Nothing here but ``SparkXShards(rdd)``, ``rdd`` and ``SharedValue`` needs a SparkContext.
"""

import functools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import cloudpickle
import pyarrow as pa

from orca._cluster import environment, spark_session
from orca._cluster.runtime import RUNTIME
from orca._cluster.spark_jobs import (
    by_position,
    is_dataframe,
    map_batches,
    readable_errors,
    shipped,
    task_origin,
)
from orca.data import _frames
from orca.data._xshards import PartitionFunction, XShards
from orca.errors import ClusterError, DataError

Decoder = Callable[[Iterable[pa.RecordBatch]], Iterator[Any]]
_PICKLED = "shard binary"
_DEALT = "key long, source long, place long, shard binary"
_MAX_SHARD_BYTES = (1 << 31) - (1 << 20)
_BATCH_BYTES = 1 << 20


def default_partitions() -> int:
    """Return how many tasks Spark runs at once, as far as can be told."""
    session = RUNTIME.session()
    if spark_session.is_connect(session):
        return environment.usable_cpus()
    return int(session.sparkContext.defaultParallelism)


def _dumps(shard: Any) -> bytes:
    content: bytes = cloudpickle.dumps(shard)
    if len(content) > _MAX_SHARD_BYTES:
        raise DataError(
            f"A shard takes {len(content):,} bytes, and Spark holds at most 2 GiB in one value. "
            "Use more, smaller shards."
        )
    return content


def _as_batches(rows: Iterable[dict[str, Any]]) -> Iterator[pa.RecordBatch]:
    run, size = [], 0
    for row in rows:
        run.append(row)
        if (size := size + len(row["shard"])) > _BATCH_BYTES:
            yield pa.RecordBatch.from_pylist(run)
            run, size = [], 0
    if run:
        yield pa.RecordBatch.from_pylist(run)


def _unpickled(batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
    return (pickle.loads(cell.as_buffer()) for batch in batches for cell in batch.column("shard"))


def _context(session: Any, feature: str) -> Any:
    if spark_session.is_connect(session):
        raise ClusterError(f"{feature} needs a SparkContext, and Spark Connect has none.")
    return session.sparkContext


class SparkXShards(XShards):
    """Shards in Spark's partitions. Like a DataFrame, they are computed when they are used."""

    _in_spark = True

    def __init__(self, rdd: Any) -> None:
        """Make shards of the elements of an RDD."""
        if not hasattr(type(rdd), "mapPartitions"):
            raise TypeError(
                f"SparkXShards takes an RDD, not a {type(rdd).__name__}. See "
                "SparkXShards.from_spark_df and XShards.partition."
            )
        rows = rdd.mapPartitions(shipped(lambda shards: ((_dumps(each),) for each in shards)))
        self._set(RUNTIME.session().createDataFrame(rows, _PICKLED), _unpickled, None)

    def _set(self, frame: Any, decode: Decoder, partitions: int | None, df: Any = None) -> Self:
        self._frame, self._decode, self._partitions = frame, decode, partitions
        # The DataFrame that these shards are a view of, and what uncache frees.
        self._df = df
        self._cached: Any = None
        self._caches_df = False
        return self

    @classmethod
    def _make(cls, frame: Any, decode: Decoder, partitions: int | None, df: Any = None) -> Self:
        return cls.__new__(cls)._set(frame, decode, partitions, df)

    @classmethod
    def _of(cls, partitions: list[list[Any]]) -> Self:
        """Return the driver's shards, partitioned as given."""
        session, count = RUNTIME.session(), len(partitions)
        blobs = [[_dumps(shard) for shard in partition] for partition in partitions]
        if not spark_session.is_connect(session):
            rdd = session.sparkContext.parallelize(blobs, count)
            rows = rdd.flatMap(lambda partition: [(blob,) for blob in partition])
            return cls._make(session.createDataFrame(rows, _PICKLED), _unpickled, count)
        keys = _keys_for(session, count)
        dealt = [
            (keys[i], 0, n, blob) for i, each in enumerate(blobs) for n, blob in enumerate(each)
        ]
        return cls._make(_place(session.createDataFrame(dealt, _DEALT), count), _unpickled, count)

    @classmethod
    def from_spark_df(cls, df: Any) -> Self:
        """Return a pandas shard for each partition of a DataFrame that has rows."""
        if not is_dataframe(df):
            raise TypeError(f"from_spark_df takes a Spark DataFrame, not a {type(df).__name__}.")
        return cls._make(
            by_position(df), functools.partial(_frames.to_pandas, df.columns), None, df
        )

    @classmethod
    def _of_predictions(cls, df: Any) -> Self:
        made = cls._make(by_position(df), functools.partial(_frames.to_dict, df.columns), None, df)
        made._caches_df = True
        return made

    def _plan(self) -> tuple[Any, Decoder]:
        return self._frame, self._decode

    def _map(self, function: PartitionFunction) -> Self:
        decode = self._decode

        def mapped(batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
            return iter(function(task_origin()[0], decode(batches)))

        return self._make(self._frame, mapped, self._partitions)

    def _pickled(self) -> Any:
        decode = self._decode
        if decode is _unpickled:
            return self._frame.select("shard")
        return map_batches(
            self._frame,
            lambda rows: _as_batches({"shard": _dumps(s)} for s in decode(rows)),
            _PICKLED,
        )

    def _regroup(self, deal: PartitionFunction, partitions: int, *others: Any) -> Self:
        keys = _keys_for(self._frame.sparkSession, partitions)

        def dealt(decode: Decoder, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            index = task_origin()[0]
            return _as_batches(
                {"key": keys[target], "source": index, "place": place, "shard": _dumps(piece)}
                for place, (target, piece) in enumerate(deal(index, decode(batches)))
            )

        frames = [
            map_batches(each._frame, functools.partial(dealt, each._decode), _DEALT)
            for each in (self, *others)
        ]
        if others:  # A stage each: under a union, a task would not know its own partition.
            frames = [frame.repartition(partitions, "key") for frame in frames]
        everything = functools.reduce(lambda first, second: first.union(second), frames)
        return self._make(_place(everything, partitions), _unpickled, partitions)

    def collect(self) -> list[Any]:
        """Return all shards, on the driver."""
        with readable_errors():
            return [pickle.loads(row[0]) for row in self._pickled().collect()]

    def take(self, n: int) -> list[Any]:
        """Return the first ``n`` shards."""
        with readable_errors():
            return [pickle.loads(row[0]) for row in self._pickled().take(n)]

    def num_partitions(self) -> int:
        """Return how many partitions there are. Spark Connect shows no empty ones at the end."""
        if self._partitions is not None:
            return self._partitions
        if not spark_session.is_connect(self._frame):
            return int(self._frame.rdd.getNumPartitions())
        return max(self._gather(lambda _: None), default=-1) + 1

    @property
    def rdd(self) -> Any:
        """The shards as an RDD."""
        _context(self._frame.sparkSession, "rdd")
        return self._pickled().rdd.mapPartitions(
            shipped(lambda rows: (pickle.loads(r[0]) for r in rows))
        )

    def to_spark_df(self) -> Any:
        """Return pandas or dict shards as a Spark DataFrame."""
        if self._df is not None:
            return self._df
        found = self._gather(_frames.schemas_of).values()
        schema, spark_schema, names = _frames.common_schema([s for each in found for s in each])
        decode = self._decode
        convert = lambda rows: (_frames.conform(shard, names, schema) for shard in decode(rows))  # noqa: E731
        if not names:
            return self._frame.sparkSession.range(0).select()
        return map_batches(self._frame, convert, spark_schema).toDF(*names)

    def cache(self) -> Self:
        """Keep the shards once they are computed."""
        if self._cached is None:
            if self._caches_df:
                self._cached = self._df.cache()
            else:
                self._cached = self._frame = self._pickled().cache()
                self._decode = _unpickled
        return self

    def uncache(self) -> Self:
        """Free what ``cache`` keeps. The shards are computed again when they are next used."""
        if self._cached is not None:
            self._cached.unpersist()
            self._cached = None
        return self

    def is_cached(self) -> bool:
        """Whether the shards are kept once computed."""
        return self._cached is not None

    def compute(self) -> Self:
        """Compute and cache the shards now."""
        with readable_errors():
            self.cache()._cached.count()
        return self


def plan_of(shards: SparkXShards) -> tuple[Any, Decoder]:
    """Return the DataFrame under some shards, and what makes shards of a partition's batches."""
    return shards._plan()


def of_predictions(df: Any) -> SparkXShards:
    """Return a dict shard for each partition of a DataFrame whose last column is predicted."""
    return SparkXShards._of_predictions(df)


def _keys_for(session: Any, partitions: int) -> list[int]:
    """Return, for each partition, a key that Spark's hash partitioning sends there."""
    keys: dict[int, int] = {}
    span = 32 * partitions
    while len(keys) < partitions:
        homes = session.range(0, span, 1, 1).selectExpr(f"pmod(hash(id), {partitions}) home", "id")
        keys, span = dict(homes.groupBy("home").min("id").collect()), span * 2
    return [keys[partition] for partition in range(partitions)]


def _place(dealt: Any, partitions: int) -> Any:
    return dealt.repartition(partitions, "key").sortWithinPartitions("source", "place")


class SharedValue:
    """A value that is sent to each executor once, for use in ``transform_shard``."""

    def __init__(self, data: Any) -> None:
        self._broadcast = _context(RUNTIME.session(), "SharedValue").broadcast(data)

    @property
    def value(self) -> Any:
        """The value."""
        return self._broadcast.value

    def unpersist(self) -> None:
        """Free the executors' copies."""
        self._broadcast.unpersist()
