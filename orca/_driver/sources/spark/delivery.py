"""The sources for DataFrames and SparkXShards, whose tasks send rows straight to the workers."""

import contextlib
import functools
import math
import secrets
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession, functions, types

from orca._arrow import predictions
from orca._arrow.transport.flight import FlightRoute
from orca._arrow.transport.output_files import Output
from orca._arrow.transport.routes import Route
from orca._arrow.transport.staging import StagedRoute, staging_folder
from orca._arrow.transport.store import Origin
from orca._driver.sources.sources import Source
from orca._driver.sources.spark import scoring, tasks, writing
from orca._driver.sources.spark.columns import cached_columns, project
from orca._runtime.cluster import executors, patches, spark_jobs, spark_session
from orca._runtime.cluster.runtime import RUNTIME
from orca._runtime.cluster.spark_jobs import BackgroundJob
from orca._training.protocol import Waiting
from orca._workers.backends.group import Group
from orca._workers.jobs.rows import Collect, OpenInbox, Rows
from orca.data._spark import of_predictions, plan_of
from orca.data._xshards import SparkXShards
from orca.errors import DataError

T = TypeVar("T")
Convert = Callable[[tasks.Batches], tasks.Batches]
# Returns the type of the predictions, given a sample of rows or None.
TypeFor = Callable[[pa.RecordBatch | None], pa.DataType | None]
_PATIENCE_SECONDS = 10
# Partitions are merged if each slot has more than _TASKS_A_SLOT, averaging at most _TINY_BYTES.
_TASKS_A_SLOT = 4
_TINY_BYTES = 1 << 20
_warmed: weakref.WeakSet[SparkSession] = weakref.WeakSet()


class SparkSource(Source):
    """The base class of the sources whose rows Spark computes."""

    session: SparkSession

    def rows(self) -> tuple[DataFrame, Convert]:
        """Return a DataFrame, and a function that converts its batches for the workers."""
        raise NotImplementedError

    def scored(self, group: Group, scorer: tasks.Scorer, type_for: TypeFor) -> SparkXShards:
        """Return lazy shards of the data with the scorer's prediction for each row."""
        raise NotImplementedError

    def written(
        self, group: Group, scorer: tasks.Scorer, type_for: TypeFor, output: Output
    ) -> writing.Writing:
        """Return the job that writes the data with the scorer's prediction for each row."""
        raise NotImplementedError

    def count(self, scored: SparkXShards) -> int:
        """Return how many rows the result of ``scored`` has."""
        raise NotImplementedError

    def _tiny_job(self, function: Convert, partitions: int = 1) -> object:
        frame = self.session.range(0, partitions, 1, partitions)
        return spark_jobs.map_batches(frame, function, "id long").collect()

    def warm_up(self, cold: bool) -> None:
        """Start Spark's Python workers in the background while orca's workers start."""
        if cold and self.session not in _warmed:
            _warmed.add(self.session)
            local = spark_session.is_local(self.session)
            slots = self.session.sparkContext.defaultParallelism if local else 1
            if local or spark_session.is_connect(self.session):
                BackgroundJob(self.session, lambda: self._tiny_job(tasks.warm_up, slots))

    @contextlib.contextmanager
    def job(self, action: Callable[[], T]) -> Iterator[Future[T]]:
        """Run a Spark action in the background, and cancel it when the block ends."""
        job = BackgroundJob(self.session, action)
        try:
            yield job.future
        finally:
            job.cancel()

    def _run(self, group: Group, action: Callable[[], T]) -> T:
        with self.job(action) as future:
            group.watch(future)
            return future.result()

    @contextlib.contextmanager
    def route(self, group: Group, share: float = 1.0) -> Iterator[Route]:
        """Open a route from Spark's tasks to the workers for one job: Flight, or staged files."""
        session = self.session
        staging = RUNTIME.options.staging_dir
        group.backend.require_room_for(session)
        local = spark_session.is_local(session)
        memory = self.settings.worker_memory
        with contextlib.ExitStack() as stack:
            route: Route
            if staging is not None:
                folder = stack.enter_context(staging_folder(staging, group.size))
                group.run(OpenInbox(memory, share, folder=folder))
                route = StagedRoute(folder, group.size)
            else:
                host = None
                public = ""
                token = secrets.token_hex(32)
                if group.backend.on_loopback and not (local or spark_session.is_connect(session)):
                    conf = session.sparkContext.getConf()  # Executors reach the driver there.
                    public = str(conf.get("spark.driver.host"))
                    host = conf.get("spark.driver.bindAddress", public)
                addresses = group.run(OpenInbox(memory, share, token, host))
                route = FlightRoute(
                    [a.replace(host, public) if host else a for a in addresses], token
                )
            if not local or group.backend.holds_slots:  # Fail now, not after the table is computed.
                self._check_route(group, route)
            yield route

    def _check_route(self, group: Group, route: Route) -> None:
        """Run a tiny job to check that Spark's tasks can reach the workers.

        It also shows whether the workers have left a slot free for those tasks.
        """
        classic = not spark_session.is_connect(self.session)
        count = max(len(executors.live_cores(self.session)), 1) if classic else 1
        check = functools.partial(tasks.check_route, route)
        seconds = self.settings.timeout if group.backend.holds_slots else math.inf
        with self.job(lambda: self._tiny_job(check, count)) as future:
            group.watch(future, min(seconds, _PATIENCE_SECONDS))
            if not future.done():
                group.on_event(Waiting("Spark to find a slot for the tasks that feed the workers"))
                group.watch(future, seconds - _PATIENCE_SECONDS)
            if not future.done():
                raise spark_jobs.no_slot(seconds)
            future.result()

    def deliver(self, group: Group, share: float = 1.0) -> Rows:
        """Run the Spark job that feeds the workers, and tell them which task attempts to keep."""
        frame, convert = self.rows()
        number = next(group.numbers)
        merged = None if self.is_shards else _merged(frame)
        feed = tasks.feed
        if merged is not None:
            frame = merged
            feed = tasks.feed_merged
        with self.route(group, share) as route:
            winners, sent = self.send(group, frame, functools.partial(feed, route, convert))
            self.require_all(sent, sum(group.run(Collect(number, winners))))
        return Rows(number, self.selection)

    def send(self, group: Group, frame: DataFrame, feed: Convert) -> tuple[list[Origin], int]:
        """Run ``feed`` on each partition. Return the successful attempts and their row total."""
        receipts = self._run(group, spark_jobs.map_batches(frame, feed, tasks.RECEIPT).collect)
        winners = [(each.partition, each.attempt) for each in receipts if each.rows]
        return winners, sum(each.rows for each in receipts)

    @staticmethod
    def require_all(sent: int, arrived: int) -> None:
        """Raise if the workers received a different number of rows than Spark sent."""
        if arrived != sent:
            raise DataError(
                f"Spark sent {sent:,} rows, but {arrived:,} reached the workers. "
                "If staging_dir is set, it must show each file to all machines at once."
            )

    def whole_rows(self, columns: list[str] | None) -> tuple[DataFrame, Convert]:
        """Like ``rows``, but return ``columns`` (all, for None) as the user has them, to cache."""
        raise NotImplementedError


def _merged(frame: DataFrame) -> DataFrame | None:
    """Merge many tiny partitions into a few, or return None if that does not apply.

    Each Python task has a high fixed cost. An added last column records each row's original
    partition.
    """
    if (found := patches.partitions_and_bytes(frame)) is None:
        return None
    count, size = found
    slots = frame.sparkSession.sparkContext.defaultParallelism
    if count <= _TASKS_A_SLOT * slots or size > count * _TINY_BYTES:
        return None
    return frame.withColumn("partition", functions.spark_partition_id()).coalesce(slots)


class FrameSource(SparkSource):
    """The source for a Spark DataFrame."""

    def _check(self) -> None:
        if self.data.isStreaming:
            raise DataError("This DataFrame is a stream. Only transform takes one.")
        self.session = self.data.sparkSession
        self._projection = project(self.data, self.selection, self.recipe, self.settings)
        self.selection = self._projection.selection
        self.reorders = self._projection.reorders

    def rows(self) -> tuple[DataFrame, Convert]:
        """Return a DataFrame of the selected columns, and a function that names them."""
        return self._projection.select(), functools.partial(tasks.renamed, self._projection.names)

    def whole_rows(self, columns: list[str] | None) -> tuple[DataFrame, Convert]:
        """Return a DataFrame of ``columns`` (all, for None), and a function that names them."""
        kept = cached_columns(self.data, columns)
        frame = self._projection.frame.select(*(f"c{place}" for place in kept))
        return frame, functools.partial(tasks.renamed, list(kept.values()))

    def scored(self, group: Group, scorer: tasks.Scorer, type_for: TypeFor) -> SparkXShards:
        """Return shards of the DataFrame with the predictions."""
        projection = self._projection
        names = predictions.names_for(predictions.KEY, self.recipe.classifies)
        scoring.require_new_column(self.data, *names)
        kind = self._output_type(group, type_for)
        return of_predictions(scoring.with_predictions(self.data, projection, scorer, names, kind))

    def count(self, scored: SparkXShards) -> int:
        """Count the rows of ``scored`` in the JVM."""
        return scored.to_spark_df().count()

    def _output_type(self, group: Group, type_for: TypeFor) -> types.DataType:
        given = self._projection, self.recipe, self.settings
        return scoring.spark_type(type_for(self._run(group, lambda: scoring.sample(*given))))

    def written(
        self, group: Group, scorer: tasks.Scorer, type_for: TypeFor, output: Output
    ) -> writing.Writing:
        """Return the job that writes the DataFrame."""
        kind = self._output_type(group, type_for)
        return writing.of_frame(self.data, self._projection, scorer, kind, output)


class ShardSource(SparkSource):
    """The source for SparkXShards."""

    is_shards = True

    def _check(self) -> None:
        self.session = plan_of(self.data)[0].sparkSession

    def rows(self) -> tuple[DataFrame, Convert]:
        """Return the shards' DataFrame, and a function that decodes the selected columns."""
        frame, decode = plan_of(self.data)
        return frame, functools.partial(tasks.shards_to_batches, decode, self.selection)

    def whole_rows(self, columns: list[str] | None) -> tuple[DataFrame, Convert]:
        """Return the shards' DataFrame, and a function that decodes ``columns`` for a cache."""
        frame, decode = plan_of(self.data)
        return frame, functools.partial(tasks.shards_to_whole_batches, decode, columns)

    def scored(self, group: Group, scorer: tasks.Scorer, type_for: TypeFor) -> SparkXShards:
        """Return each shard with its predictions."""
        return self.data.transform_shard(tasks.score_shard, scorer)

    def count(self, scored: SparkXShards) -> int:
        """Count the predictions, as a shard may have entries of other lengths."""
        return len(scored[predictions.KEY])

    def written(
        self, group: Group, scorer: tasks.Scorer, type_for: TypeFor, output: Output
    ) -> writing.Writing:
        """Return the job that writes the shards."""
        return writing.of_shards(*plan_of(self.data), scorer, output)
