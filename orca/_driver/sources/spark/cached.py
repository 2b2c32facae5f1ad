"""Implements WorkerCache: cache workers hold Spark's partitions whole, and serve any group.

Cache workers never build a model. If all workers are on the driver's machine, the driver's own
process is the only cache worker.
"""

import contextlib
import dataclasses
import functools
import secrets
import threading
import weakref

from orca._arrow.selection import Selection
from orca._driver.sources.sources import Source
from orca._driver.sources.spark import tasks
from orca._driver.sources.spark.delivery import SparkSource
from orca._model.settings import Recipe, Settings
from orca._runtime.cluster.runtime import RUNTIME
from orca._runtime.log import warn
from orca._workers.backends.base import Backend, WorkerLost
from orca._workers.backends.group import Group
from orca._workers.backends.in_process import InProcess
from orca._workers.jobs.base import Listen
from orca._workers.jobs.cached_rows import Fetch, Keep, Kept
from orca._workers.jobs.rows import Rows
from orca.data._cache import WorkerCache
from orca.errors import ClusterError, DataError
from orca.learn.pytorch._operator import TrainingOperator


class CacheWorkers:
    """The processes that hold one WorkerCache's partitions."""

    def __init__(self) -> None:
        self.token = secrets.token_hex(32)
        self.kept = list[Kept]()
        self._groups: list[Group] = []
        self._digests: dict[int, int] | None = None
        self._rows: int | None = None
        self._lock = threading.RLock()
        RUNTIME.on_stop(functools.partial(_end, self._groups))
        weakref.finalize(self, _end, self._groups).atexit = False

    def close(self) -> None:
        """Stop the cache workers."""
        _end(self._groups)

    def serve(self, group: Group) -> bool:
        """Whether all cache workers are running, and ``group`` can reach them."""
        with self._lock, contextlib.suppress(WorkerLost):
            for own in self._groups:
                reachable = group.backend.on_loopback or not own.backend.on_loopback
                return reachable and not own.backend.is_lost() and bool(own.run(Listen()))
        return False

    def provide(self, source: SparkSource, columns: list[str] | None, group: Group) -> list[Kept]:
        """Return what each cache worker holds.

        If they cannot serve ``group``, new ones are started and filled from Spark first.
        """
        with self._lock:
            if self.serve(group):
                return self.kept
            self.close()
            backend = _backend_beside(group.backend, source)
            self._groups.append(own := Group(backend, source.session, group.on_event))
            try:
                own.join()
                self.kept = self._fill(own, source, columns)
            except BaseException:
                self.close()
                raise
            own.on_event = lambda event: None
            self._require_as_many_rows()
            digests = {
                number: value for each in self.kept for number, value in each.digests.items()
            }
            if self._digests not in (None, digests):
                warn(
                    "A WorkerCache's rows were lost, and Spark has now given other rows, or the "
                    "same in another order. Make its data repeatable, as by writing it first."
                )
            self._digests = digests
            return self.kept

    def _require_as_many_rows(self) -> None:
        """Raise if refilling the cache gave a different number of rows.

        Scores on different rows cannot be compared, and a split that is drawn again leaks
        validation rows into training.
        """
        rows = sum(each.rows for each in self.kept)
        if self._rows not in (None, rows):
            self.close()
            raise DataError(
                f"A WorkerCache's {self._rows:,} rows were lost, and Spark has now given {rows:,}. "
                "Make its data repeatable, as by writing it first. To go on with other rows, "
                "make a new WorkerCache."
            )
        self._rows = rows

    def _fill(self, own: Group, source: SparkSource, columns: list[str] | None) -> list[Kept]:
        """Have Spark send each partition whole to one cache worker."""
        frame, convert = source.whole_rows(columns)
        # By default a worker may use half of its machine's memory, and so may the cache.
        with source.route(own, 1.0 if source.settings.worker_memory else 0.5) as route:
            winners, sent = source.send(
                own, frame, functools.partial(tasks.feed_one, route, convert)
            )
            kept = own.run(Keep(winners, self.token))
        source.require_all(sent, sum(each.rows for each in kept))
        return kept


def _end(groups: list[Group]) -> None:
    while groups:
        groups.pop().backend.end()


def _backend_beside(workers: Backend, source: SparkSource) -> Backend:
    """Return the back end for the cache workers that serve ``workers``."""
    given = workers.settings
    count = workers.cache_workers(source.session)
    settings = Settings(
        device="cpu", timeout=given.timeout, num_workers=count or 1, cpus_per_worker=0
    )
    backend = (type(workers) if count else InProcess)(Recipe(TrainingOperator), settings)
    backend.pinned = True
    return backend


class CachedSource(Source):
    """The source for selected columns of a WorkerCache."""

    def __init__(self, cache: WorkerCache, source: SparkSource) -> None:
        selection: Selection = dataclasses.replace(source.selection, packed={})
        super().__init__(cache, selection, source.recipe, source.settings)
        self.inner = source
        self.session = source.session
        self.is_shards = source.is_shards

    def warm_up(self, cold: bool) -> None:
        """Start Spark's Python workers, unless the cache is filled already."""
        self.inner.warm_up(cold and not self.data.__orca_holding__(CacheWorkers).kept)

    def deliver(self, group: Group, share: float = 1.0) -> Rows:
        """Have each worker fetch from the cache the rows that Spark would have sent it."""
        cache_workers = self.data.__orca_holding__(CacheWorkers)
        memory = self.settings.worker_memory
        addresses = [
            each.address for each in cache_workers.provide(self.inner, self.data.columns, group)
        ]
        job = Fetch(
            next(group.numbers), memory, share, addresses, self.selection, cache_workers.token
        )
        try:
            group.run(job)
        except ClusterError:
            if cache_workers.serve(group):
                raise
            raise WorkerLost(0, "lost the process that held a WorkerCache's rows") from None
        return Rows(job.number, self.selection)
