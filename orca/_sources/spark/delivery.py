"""DataFrames and SparkXShards: their tasks send rows straight to the workers."""

import contextlib
import dataclasses
import functools
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from orca._backends.group import Group
from orca._cluster import ray_on_spark, spark_jobs, spark_session
from orca._cluster.runtime import RUNTIME
from orca._cluster.spark_jobs import BackgroundJob
from orca._columnar import predictions
from orca._protocol import Intake, RunPlan
from orca._serving.bundle import FrozenModel
from orca._sources.sources import Source, Timings
from orca._sources.spark import scoring as spark_scoring
from orca._sources.spark import tasks
from orca._sources.spark.columns import project
from orca._transport.flight import FlightRoute
from orca._transport.routes import Route
from orca._transport.staging import StagedRoute, staging_folder
from orca.data._spark import SparkXShards, of_predictions, plan_of
from orca.data._xshards import XShards
from orca.errors import DataError


class _SparkSource(Source):
    session: Any

    def _rows(self) -> tuple[Any, Callable[[tasks.Batches], tasks.Batches]]:
        """Return a DataFrame, and what turns its batches into those that the workers get."""
        raise NotImplementedError

    def _scored(self, group: Group, intake: Intake, scorer: tasks.Scorer) -> SparkXShards:
        """Return the lazy result of prediction."""
        raise NotImplementedError

    def _tiny_job(self, function: Any, partitions: int = 1) -> Callable[[], Any]:
        frame = self.session.range(0, partitions, 1, partitions)
        return spark_jobs.map_batches(frame, function, "id long").collect

    def warm_up(self) -> None:
        """Start Spark's Python workers while Ray's start."""
        if not self.supervisor.has_workers and not getattr(self.session, "_orca_warm", False):
            self.session._orca_warm = True
            local = spark_session.is_local(self.session)
            slots = self.session.sparkContext.defaultParallelism if local else 1
            if local or spark_session.is_connect(self.session):
                BackgroundJob(self.session, lambda: self._tiny_job(tasks.warm_up, slots)())

    @contextlib.contextmanager
    def _job(self, action: Callable[[], Any]) -> Iterator[BackgroundJob]:
        job = BackgroundJob(self.session, action)
        try:
            yield job
        finally:
            job.cancel()

    def _run(self, group: Group, action: Callable[[], Any]) -> Any:
        with self._job(action) as job:
            group.watch(job.future)
            return job.future.result()

    def _require_task_slot(self) -> None:
        if not self.supervisor.settings.in_process:
            ray_on_spark.require_free_slot(self.session, RUNTIME.ray().nodes())

    @contextlib.contextmanager
    def _route(self, group: Group, intake: Intake) -> Iterator[Route]:
        """Open the way from the tasks to the workers for one job."""
        session, staging = self.session, RUNTIME.options.staging_dir
        local = spark_session.is_local(session)
        with contextlib.ExitStack() as stack:
            route: Route
            if staging is not None:
                folder = stack.enter_context(staging_folder(staging, group.size))
                group.call("open_inbox", intake=intake, folder=folder)
                route = StagedRoute(folder, group.size)
            else:
                host, token = None, secrets.token_hex(32)
                if group.on_loopback and not local and not spark_session.is_connect(session):
                    conf = session.sparkContext.getConf()  # Executors reach the driver there.
                    host = conf.get("spark.driver.bindAddress", conf.get("spark.driver.host"))
                addresses = group.call("open_inbox", intake=intake, token=token, host=host)
                if host is not None:
                    public = session.sparkContext.getConf().get("spark.driver.host")
                    addresses = [each.replace(host, public) for each in addresses]
                route = FlightRoute(addresses, token)
            if not local:  # Fail now, not after the table has been computed.
                self._run(group, self._tiny_job(functools.partial(tasks.check_route, route)))
            yield route

    def deliver(self, group: Group, intake: Intake) -> None:
        """Run the job that feeds the workers, and tell them which of its attempts count."""
        self._require_task_slot()
        intake = dataclasses.replace(intake, selection=self.selection)
        frame, convert = self._rows()
        with self._route(group, intake) as route:
            feed = functools.partial(tasks.feed, route, convert)
            receipts = self._run(group, spark_jobs.map_batches(frame, feed, tasks.RECEIPT).collect)
            winners = [(each.partition, each.attempt) for each in receipts if each.rows]
            sent = sum(each.rows for each in receipts)
            arrived = sum(group.call("load_sent", intake=intake, winners=winners))
        if arrived != sent:
            raise DataError(
                f"Spark sent {sent:,} rows, but {arrived:,} reached the workers. "
                "If staging_dir is set, it must show each file to all machines at once."
            )

    def predict(self, group: Group, intake: Intake, plan: RunPlan) -> tuple[XShards, Timings]:
        """Stream each partition through a worker and back, and cache the result."""
        self._require_task_slot()
        supervisor = self.supervisor
        intake = dataclasses.replace(intake, selection=self.selection)
        frozen = FrozenModel.of(
            supervisor.recipe, supervisor.settings, supervisor.current_snapshot()
        )
        model = spark_scoring.ship(self.session, frozen)
        with self._route(group, intake) as route:
            scorer = tasks.Scorer(self.selection, intake.batch_size, model, route)
            result = self._scored(group, intake, scorer)
            try:
                with self._job(result.compute) as job:
                    each = [None] * group.size
                    answers = group.call("predict", each, job.future, intake=intake, plan=plan)
                    job.future.result()
            except BaseException:
                result.uncache()
                raise
        return result, [timings for _, timings in answers]


class FrameSource(_SparkSource):
    """A Spark DataFrame."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.data.isStreaming:
            raise DataError("This DataFrame is a stream. Only transform takes one.")
        recipe, settings = self.supervisor.recipe, self.supervisor.settings
        self.session = self.data.sparkSession
        self._projection = project(self.data, self.selection, recipe, settings)
        self.selection = self._projection.selection

    def _rows(self) -> tuple[Any, Callable[[tasks.Batches], tasks.Batches]]:
        return self._projection.select(), functools.partial(tasks.renamed, self._projection.names)

    def _scored(self, group: Group, intake: Intake, scorer: tasks.Scorer) -> SparkXShards:
        spark_scoring.require_new_column(self.data, predictions.KEY)
        policy = self.supervisor.settings.handle_invalid
        rows = self._run(group, lambda: spark_scoring.sample(self._projection, policy))
        found = group.call("probe", [rows] + [None] * (group.size - 1), intake=intake)[0]
        kind = spark_scoring.spark_type(found)
        df = spark_scoring.with_predictions(
            self.data, self._projection, scorer, predictions.KEY, kind
        )
        return of_predictions(df)


class ShardSource(_SparkSource):
    """SparkXShards."""

    is_shards = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.session = plan_of(self.data)[0].sparkSession

    def _rows(self) -> tuple[Any, Callable[[tasks.Batches], tasks.Batches]]:
        frame, decode = plan_of(self.data)
        return frame, functools.partial(tasks.shards_to_batches, decode, self.selection)

    def _scored(self, group: Group, intake: Intake, scorer: tasks.Scorer) -> SparkXShards:
        return self.data.transform_shard(tasks.score_shard, scorer)
