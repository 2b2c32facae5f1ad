"""The back end that runs each rank as a Ray actor."""

import contextlib
import math
import os
import pickle
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import ray

from orca._runtime.cluster import ray_on_spark, shipping
from orca._runtime.cluster.runtime import RUNTIME
from orca._runtime.placement import Placement
from orca._training.protocol import Emit, Report
from orca._workers.backends.base import Backend, GroupSize, WorkerLost
from orca._workers.backends.ray.demand import Demand, Node, suited
from orca._workers.backends.ray.pool import Actor, Pool
from orca._workers.jobs.base import Job, RankArgument, Result
from orca.errors import ClusterError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class RayActors(Backend):
    """Runs each rank in a Ray actor. It starts or joins Ray when it first needs the cluster."""

    kind = "ray"

    def count(self) -> int:
        """Return how many workers it would launch on the cluster as it is now."""
        if self.settings.num_workers:
            return self.settings.num_workers
        self._cluster = RUNTIME.ray(timeout=self.settings.timeout)
        self.fit_to(self._gpus())
        with_gpus = suited(nodes := self._cluster.nodes(), self.settings.device != "cpu")
        each = self.settings.workers_per_node
        return self.settings.num_workers or each * max(len(with_gpus or nodes), 1)

    def _gpus(self) -> list[int]:
        """Return the GPU count of each live GPU node, or else of the largest that may be added."""
        coming = sorted(int(node.get("GPU", 0)) for node in self._cluster.possible or ())
        live = [int(node["GPU"]) for node in suited(self._cluster.nodes(), gpu=True)]
        return list(filter(None, live or coming[-1:]))

    def capacity(self, cpus: int) -> GroupSize:
        """Return how many workers with ``cpus`` cores each would fit on the live nodes."""
        self._cluster = RUNTIME.ray(timeout=self.settings.timeout)
        nodes = suited(self._cluster.nodes(), gpu := self._wants_gpus())
        demand = Demand({"CPU": cpus} | ({"GPU": 1} if gpu else {}), [], False)
        return GroupSize(sum(map(demand.room, nodes)), gpu)

    def cache_workers(self, session: "SparkSession") -> int:
        """Return the number of nodes, unless Ray is on this machine alone."""
        cluster = RUNTIME.ray(session, self.settings.timeout)
        return 0 if cluster.folder else max(len(cluster.nodes()), 1)

    def is_lost(self) -> bool:
        """Whether the workers were released, or their Ray was shut down."""
        return self.ended or not self._cluster.is_running()

    def _wants_gpus(self) -> bool:
        if self.earlier:
            return self.earlier.gpu
        if self.settings.device != "auto":
            return self.settings.device == "cuda"
        live = suited(self._cluster.nodes(), gpu=True)
        return bool(live) or any(node.get("GPU") for node in self._cluster.possible or ())

    def _may_come(self, demand: Demand, live: list[Node]) -> bool:
        """Whether an autoscaler could meet a demand, or a node that was lost may be replaced."""
        lost = any(not node["Alive"] and node["Resources"].get("CPU") for node in ray.nodes())
        if self.earlier or lost or (possible := self._cluster.possible) is None:
            return not self._pool.embedded
        return demand.lacking(possible or live) is None

    def _reserve(self, gpu: bool, emit: Emit) -> Demand:
        """Reserve resources for the whole group, or else for a fallback that the settings allow.

        The fallback is a smaller group, or a group without GPUs.
        """
        settings = self.settings
        cluster = self._cluster
        pool = self._pool
        live = suited(cluster.nodes(), gpu)
        nodes = max(len(live), cluster.size.nodes if cluster.size else 1)
        usual = self.earlier.workers if self.earlier else settings.workers_per_node * nodes
        self.full = GroupSize(settings.num_workers or usual, gpu)
        demand = Demand.of(settings, self.full, nodes)
        waited = ""
        if demand.lacking(live) is None or self._may_come(demand, live):
            if (reservation := pool.reserve(demand, settings.timeout, emit)) is not None:
                self._reservation = reservation
                return demand
            live = suited(cluster.nodes(), gpu)
            waited = f"After {settings.timeout:g} s: "
        free = ray.available_resources()
        key, lack = demand.lacking(live) or ("", _not_free(demand, free))
        room = min(sum(map(demand.room, live)), demand.room(free) if waited else math.inf)
        room = int(
            room if settings.num_workers else min(room, settings.workers_per_node * len(live))
        )
        if self.settles_for(room, waited + lack, lacks_gpus=key == "GPU"):
            demand = Demand(demand.need, [1] * room, False)
            if not settings.num_workers and room == settings.workers_per_node * len(live):
                spread = Demand.of(settings, GroupSize(room, gpu), len(live))
                demand = demand if spread.lacking(live) else spread
            if (reservation := pool.reserve(demand, settings.timeout, emit)) is not None:
                self._reservation = reservation
                return demand
        elif key == "GPU":
            self.give_up_gpus(waited + lack)
            return self._reserve(False, emit)
        remedy = (
            "add nodes, or pass min_workers" if key else "stop other Ray jobs, or raise timeout"
        )
        if pool.embedded and key:
            cores = self.full.workers * settings.cpus_per_worker
            remedy = f"or call init_orca_context(cores={cores:g}) before Ray starts"
        raise ClusterError(f"{waited}{lack} Use fewer workers, {remedy}.")

    def require_room_for(self, session: "SparkSession") -> None:
        """Raise if a Ray on Spark that the user started holds all task slots.

        A Ray that orca started is not checked, as a lost executor may still return.
        """
        if not self.holds_slots:
            ray_on_spark.require_free_slot(session, RUNTIME.ray().nodes())

    def launch(self, session: "SparkSession | None", emit: Emit) -> list[Placement]:
        """Reserve the resources, and start or reuse the actors."""
        settings = self.settings
        cluster = RUNTIME.ray(session, self.settings.timeout)
        self._pool = pool = Pool.of(cluster)
        self._actors: list[Actor] = []
        # The polls that have not been answered, by rank.
        self._polls: dict[int, ray.ObjectRef] = {}
        self.folder = pool.folder
        self.on_loopback = pool.embedded
        self._cluster = cluster
        if cluster.on_spark is not None:
            self.holds_slots = True
            self.caveat = cluster.on_spark.executors.address_limit
        self.fit_to(gpus := self._gpus())
        demand = self._reserve(self._wants_gpus(), emit)
        self.warn_of_idle(sum(gpus) * ("GPU" in demand.need), sum(demand.bundles))
        # A hook may change its process permanently, and needs an unused one.
        fresh = self.recipe.initialization_hook is not None or "GPU" in demand.need
        self._reuse = pool.embedded and not fresh
        pool.backends.add(self)
        try:
            actors = pool.start(self._reservation, demand, self._reuse, settings.timeout)
        except BaseException as error:
            self.end(force=True)
            if not isinstance(error, ray.exceptions.RayError):
                raise
            if getattr(error, "actor_init_failed", False) or "ModuleNotFound" in str(error):
                raise ClusterError(f"A worker could not start: {error} {self.caveat}") from None
            raise WorkerLost(0, f"or another was lost while starting: {error}") from None
        # The ranks of one host get consecutive numbers.
        self._actors = sorted(actors, key=lambda actor: actor.node)
        for rank, actor in enumerate(self._actors):
            actor.call("enlist", rank, settings.log_level, settings.log_to_driver)
            if pool.embedded:
                actor.call("enter", os.getcwd())
        hosts = tuple(actor.node for actor in self._actors)
        cores = {node["NodeID"]: int(node["Resources"]["CPU"]) for node in cluster.nodes()}
        allowance = cluster.size and cluster.size.allowance
        return [
            Placement(
                rank,
                hosts,
                actor.address,
                cores=min(cores.get(actor.node, actor.cpus), actor.cpus),
                gpu=actor.gpu,
                container=(actor.node, allowance) if allowance else None,
                spin=hosts.count(actor.node) <= actor.cpus,
            )
            for rank, actor in enumerate(self._actors)
        ]

    def send(self, job: Job[RankArgument, Result], rank_arguments: Sequence[RankArgument]) -> None:
        """Start a job. A large one goes through the object store, once."""
        packed = shipping.pack(job)
        shared = ray.put(packed) if len(packed) * len(rank_arguments) > 1 << 20 else packed
        for rank, (actor, argument) in enumerate(zip(self._actors, rank_arguments, strict=True)):
            given = shipping.dumps(argument) if self._pool.sealed else [argument]
            self._polls[rank] = actor.call("submit", shared, given)

    def poll(self, ranks: Collection[int], seconds: float) -> dict[int, Report]:
        """Wait briefly, and return the reports that have arrived."""
        for rank in ranks:
            if rank not in self._polls:
                self._polls[rank] = self._actors[rank].call("poll", seconds)
        asked = {self._polls[rank]: rank for rank in ranks}
        ray.wait(list(asked), timeout=0.2)
        ready, _ = ray.wait(list(asked), num_returns=len(asked), timeout=0)
        return {asked[answer]: self._report(asked[answer]) for answer in ready}

    def _report(self, rank: int) -> Report:
        try:
            report = ray.get(self._polls.pop(rank))
            return pickle.loads(report) if self._pool.sealed else report
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            memory = " for lack of memory" * isinstance(error, ray.exceptions.OutOfMemoryError)
            where = self._actors[rank]
            raise WorkerLost(rank, f"(pid {where.pid} on {where.address}) died{memory}") from None

    def finish(self) -> None:
        """Tell the workers that Spark's tasks are done."""
        for actor in self._actors:
            actor.call("finish")

    def answer(self, stop: bool) -> None:
        """Tell rank 0 whether to stop."""
        self._actors[0].call("answer", stop)

    def end(self, force: bool = False) -> None:
        """Release the placement group, and kill the actors or keep them for reuse."""
        if self.ended:
            return
        self.ended = True
        self._pool.backends.discard(self)
        if self._pool.closed or not self._cluster.is_running():
            return
        if self._reuse and not force:
            self._pool.keep_warm(self._actors)
        else:
            for actor in self._actors:
                actor.kill()
        with contextlib.suppress(Exception):
            ray.util.remove_placement_group(self._reservation)


def _not_free(demand: Demand, free: Node) -> str:
    total = sum(demand.bundles)
    parts = (f"{total * n:g} {key}s ({free.get(key, 0):g} free)" for key, n in demand.need.items())
    return f"the workers' resources are not free: they need {' and '.join(parts)}."
