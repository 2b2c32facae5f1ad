"""The back end that runs each rank in a long-running Spark task.

These are ordinary tasks. Unlike a barrier stage, they work under dynamic allocation.
"""

import contextlib
import os
import shutil
import tempfile
import time
import weakref
from typing import TYPE_CHECKING

from orca._runtime.cluster import executors, spark_session
from orca._runtime.cluster.executors import Executors
from orca._runtime.cluster.launcher import LongTasks
from orca._runtime.cluster.long_task import Arrival
from orca._runtime.cluster.runtime import RUNTIME
from orca._runtime.cluster.spark_jobs import BackgroundJob
from orca._runtime.placement import Placement
from orca._training.protocol import Emit, Waiting
from orca._workers.backends.base import GroupSize, later
from orca._workers.backends.linked import Linked
from orca._workers.backends.spark.task import Rank
from orca.errors import ClusterError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_QUIET_SECONDS = 5.0
# A released rank that still runs after this long is stuck, and its task is cancelled.
_CANCEL_SECONDS = 10.0
_running: "weakref.WeakSet[SparkTasks]" = weakref.WeakSet()


def _end_all() -> None:
    for backend in list(_running):
        backend.end(force=True)


def _session(given: "SparkSession | None") -> "SparkSession":
    if spark_session.is_connect(session := given or RUNTIME.session()):
        raise ClusterError(
            'backend="spark" needs a SparkContext, and Spark Connect has none. Use '
            'backend="local", or a Ray cluster by ray_address.'
        )
    return session


def slots_of(spec: Executors, cores: list[int], gpu: bool) -> int:
    """Return how many workers fit on executors with these cores, leaving one task slot free."""
    slots = [each // spec.task_cpus for each in cores]
    if spec.task_gpus:  # The tasks that feed the workers then need a GPU too.
        each = spec.gpus // max(spec.task_gpus, 1) if gpu else spec.gpus / spec.task_gpus
        return sum(min(n, int(each)) for n in slots) - 1
    return min(sum(slots) - 1, sum(min(n, spec.gpus) for n in slots) if gpu else sum(slots))


def _most_with_gpus(spec: Executors) -> int:
    """Return how many executors can hold workers with GPUs, under dynamic allocation."""
    most = spec.most or spec.expected
    if spec.cap is None or spec.task_gpus >= 1:
        return most
    # Tasks with a larger resource profile get their own executors, so one must be left for ordinary
    # tasks.
    return min(most, spec.cap - 1)


class SparkTasks(Linked):
    """Runs each rank in a Spark task. Ranks connect to the driver, which executors always reach."""

    kind = "spark"
    holds_slots = True

    def count(self) -> int:
        """Return how many workers the executors would get."""
        return self.settings.num_workers or self._for_each_executor(_session(None))

    def _for_each_executor(self, session: "SparkSession") -> int:
        spec = Executors.of(session)
        live = executors.await_expected(session, self.settings.timeout)
        self.fit_to([spec.gpus] * bool(spec.gpus))
        nodes = len(live) if spark_session.is_local(session) else spec.expected
        if not spec.dynamic:
            nodes = max(nodes, len(live))
        elif spec.gpus and self.settings.device != "cpu":
            nodes = max(min(nodes, _most_with_gpus(spec)), 1)
        return self.settings.workers_per_node * nodes

    def capacity(self, cpus: int) -> GroupSize:
        """Return how many workers with ``cpus`` cores each would fit on the executors."""
        spec = Executors.of(session := _session(None))
        cores = executors.await_expected(session, self.settings.timeout)
        cores += [int(spec.conf.get("spark.executor.cores", 1))] * (spec.expected - len(cores))
        gpu = bool(spec.gpus) and self.settings.device != "cpu"
        return GroupSize(min(slots_of(spec, cores, gpu), sum(each // cpus for each in cores)), gpu)

    def cache_workers(self, session: "SparkSession") -> int:
        """Return one for each executor, capped at a quarter of the slots, or 0 in local mode."""
        if spark_session.is_local(_session(session)):
            return 0
        cores = executors.live_cores(session)
        return max(min(len(cores), sum(cores) // Executors.of(session).task_cpus // 4), 1)

    def is_lost(self) -> bool:
        """Whether the workers were released, or their Spark was stopped."""
        return self.ended or not spark_session.is_alive(self._spark)

    def launch(self, session: "SparkSession | None", emit: Emit) -> list[Placement]:
        """Start the tasks, and wait for their ranks."""
        self._spark = session = _session(session)
        self._spec = Executors.of(session)
        settings = self.settings
        self.caveat = self._spec.address_limit
        if settings.device == "cuda" and not self._spec.gpus:
            raise ClusterError(
                'device="cuda", but Spark gives its executors no GPU. Set '
                'spark.executor.resource.gpu.amount and a discovery script, or pass device="cpu".'
            )
        gpu = bool(self._spec.gpus) and settings.device != "cpu"
        usual = settings.num_workers or self._for_each_executor(session)
        self.full = self.earlier or GroupSize(usual, gpu)
        count = self.full.workers if self.earlier else self._possible(self.full)
        self.warn_of_idle(self._spec.gpus * count * self.full.gpu, count)
        self._arrivals: list[Arrival] = []
        self._make_room(count)
        self._start(count, self.full.gpu)
        try:
            arrived = self._tasks.listener.keep(self._await(count, emit))
            for arrival, link in sorted(arrived, key=lambda each: (each[0].host, each[0].executor)):
                self._arrivals.append(arrival)
                self._links.append(link)
                link.end.settimeout(max(settings.timeout, 60))
            for rank, each in enumerate(self._links):
                with self._reaching(rank):
                    each.send("enlist", rank, settings.log_level, settings.log_to_driver)
            return self._places()
        except BaseException:
            self.end(force=True)
            raise

    def _possible(self, wanted: GroupSize) -> int:
        """Return how many workers to ask for, or raise if Spark could never hold enough."""
        spec = self._spec
        cores = executors.await_expected(self._spark, self.settings.timeout)
        named = int(spec.conf.get("spark.executor.cores", 0))
        if not spark_session.is_local(self._spark):
            if not (each := named or min(cores, default=0)):
                return wanted.workers
            cores += [each] * ((spec.most or spec.expected) - len(cores))
        room = slots_of(spec, cores, wanted.gpu)
        if wanted.gpu and spec.dynamic:
            room = min(room, spec.gpus * _most_with_gpus(spec))
        if room >= wanted.workers:
            return wanted.workers
        lack = (
            f"{wanted.workers} worker(s) need a task slot{' and a GPU' * wanted.gpu} each, and one "
            f"slot must stay free to feed them, but Spark has room for {room}."
        )
        fits_on_cpus = not spec.task_gpus and slots_of(spec, cores, False) >= wanted.workers
        lacks_gpus = wanted.gpu and fits_on_cpus
        if self.settles_for(room, lack, lacks_gpus):
            return room
        if lacks_gpus:
            self.give_up_gpus(lack)
            return wanted.workers
        remedy = "give Spark more cores"
        if spec.task_gpus:
            remedy = "set spark.task.resource.gpu.amount to 0"
        raise ClusterError(f"{lack} Use fewer workers, or {remedy}.")

    def _held_by_others(self) -> int:
        return sum(len(each._links) for each in _running if each is not self and not each.is_lost())  # noqa: SLF001

    def _room(self) -> int:
        gpu = bool(self.full and self.full.gpu)
        return slots_of(self._spec, executors.live_cores(self._spark), gpu) - self._held_by_others()

    def _make_room(self, count: int) -> None:
        """End the workers of idle estimators until ``count`` fit. They restart from snapshots."""
        for other in list(_running):
            short = other is not self and not other.pinned and self._room() < count
            if short and other.in_use.acquire(blocking=False):
                try:
                    other.end()
                finally:
                    other.in_use.release()

    def _start(self, count: int, gpu: bool) -> None:
        local = spark_session.is_local(self._spark)
        rank = Rank(os.getcwd() if local else None)
        self._tasks = LongTasks(self._spark, rank, count, self._spec.task_cpus, gpus=int(gpu))
        self.on_loopback = local
        self.folder = tempfile.mkdtemp(prefix="orca-") if local else None
        _running.add(self)
        RUNTIME.on_stop(_end_all)

    def _await(self, count: int, emit: Emit) -> int:
        """Wait for the ranks to connect and for a slot to be free, and return how many to use."""
        start = time.monotonic()
        timeout = self.settings.timeout
        with contextlib.ExitStack() as stack:
            probe = None
            while (waited := time.monotonic() - start) < timeout:
                if self._tasks.have_ended():
                    self._tasks.raise_failure()
                    break
                if (arrived := len(self._tasks.listener.arrived)) == count:
                    if self._room() >= count or (probe and probe.future.done()):
                        return count
                    if probe is None:  # A task that waits makes Spark ask for another executor.
                        one = self._spark.range(0, 1, 1, 1)
                        stack.callback((probe := BackgroundJob(self._spark, one.collect)).cancel)
                self._make_room(count)
                if waited > _QUIET_SECONDS:
                    slots = f"{count - arrived} more slot(s)" if arrived < count else "a free slot"
                    why = f"for {count} worker(s), for up to {timeout:g} s"
                    emit(Waiting(f"Spark to give {slots} {why}"))
                time.sleep(0.05 if waited < _QUIET_SECONDS else 0.5)
        room = max(min(len(self._tasks.listener.arrived), self._room()), 0)
        if not self.settings.num_workers:
            room = min(
                room, self.settings.workers_per_node * len(executors.live_cores(self._spark))
            )
        lack = f"After {timeout:g} s Spark has room to run and feed {room} of {count} workers."
        if room == count or self.settles_for(room, lack):
            return room
        remedy = self.caveat or "Add executors, use fewer workers, or pass min_workers."
        raise ClusterError(f"{lack} {remedy}")

    def _places(self) -> list[Placement]:
        hosts = tuple(each.host for each in self._arrivals)
        allowance = self._spec.allowance()
        cores = min(executors.live_cores(self._spark), default=1)
        places = []
        for rank, arrival in enumerate(self._arrivals):
            executors_on_host = {
                each.executor for each in self._arrivals if each.host == arrival.host
            }
            place = Placement(
                rank,
                hosts,
                arrival.address,
                cores=min(cores * len(executors_on_host), arrival.cpus),
                gpu=0 if arrival.has_gpu else None,
                spin=hosts.count(arrival.host) <= arrival.cpus,
                container=(arrival.executor, allowance) if allowance else None,
            )
            places.append(place)
        return places

    def _fate(self, rank: int) -> str:
        return f"(pid {self._arrivals[rank].pid} on {self._arrivals[rank].address}) died"

    def end(self, force: bool = False) -> None:
        """Close the connections, which makes the ranks exit and their tasks end."""
        if self.ended:
            return
        self.ended = True
        _running.discard(self)
        self._tasks.listener.close()
        later(0 if force else _CANCEL_SECONDS, self._tasks.cancel)
        if self.folder is not None:
            shutil.rmtree(self.folder, ignore_errors=True)
