"""One Ray actor a rank."""

import contextlib
import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import ray

from orca._backends.base import Backend, WorkerLost
from orca._backends.ray.pool import Actor, Demand, Pool
from orca._cluster import ray_on_spark, shipping
from orca._cluster.runtime import RUNTIME
from orca._jobs.base import Hand, Job, Result
from orca._model.placement import Placement
from orca._protocol import Emit, Report
from orca.errors import ClusterError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class RayActors(Backend):
    """It starts or joins Ray when it first needs to know the cluster."""

    def count(self) -> int:
        """Return how many workers the cluster as it is now would get."""
        if self.settings.num_workers:
            return self.settings.num_workers
        nodes = RUNTIME.ray(timeout=self.settings.timeout).nodes()
        return self.settings.workers_per_node * max(len(Demand.suited(self.settings, nodes)), 1)

    def require_room_for(self, session: "SparkSession") -> None:
        """Raise if Ray on Spark has taken all of Spark's slots."""
        ray_on_spark.require_free_slot(session, RUNTIME.ray().nodes())

    def launch(self, session: "SparkSession | None", emit: Emit) -> list[Placement]:
        """Reserve the resources, and start or reuse the actors."""
        settings, cluster = self.settings, RUNTIME.ray(session, self.settings.timeout)
        self._pool = pool = Pool.of(cluster)
        self._actors: list[Actor] = []
        # The polls that have not been answered, by rank.
        self._polls: dict[int, ray.ObjectRef] = {}
        self.folder, self.on_loopback, nodes = pool.folder, pool.embedded, cluster.nodes()
        demand = Demand.of(settings, nodes, pool.embedded)
        # A hook may change its process for good, and must find it unused.
        fresh = self.recipe.initialization_hook is not None or "GPU" in demand.need
        self._reuse = pool.embedded and not fresh
        self._reservation = pool.reserve(demand, settings.timeout)
        pool.backends.add(self)
        try:
            actors = pool.start(self._reservation, demand, self._reuse, settings.timeout)
        except BaseException as error:
            self.end(force=True)
            if not isinstance(error, ray.exceptions.RayError):
                raise
            if getattr(error, "actor_init_failed", False) or "ModuleNotFound" in str(error):
                raise ClusterError(f"A worker could not start: {error}") from None
            raise WorkerLost(0, f"or another was lost while starting: {error}") from None
        self._actors = sorted(
            actors, key=lambda actor: actor.node
        )  # A host's ranks are neighbours.
        for rank, actor in enumerate(self._actors):
            actor.call("enlist", rank, settings.log_level, settings.log_to_driver)
            if pool.embedded:
                actor.call("enter", os.getcwd())
        hosts = tuple(actor.node for actor in self._actors)
        cores = {node["NodeID"]: int(node["Resources"]["CPU"]) for node in nodes}
        return [
            Placement(
                rank,
                hosts,
                actor.address,
                cores=min(cores.get(actor.node, actor.cpus), actor.cpus),
                gpu=0 if "GPU" in demand.need else None,  # Ray shows each actor only its own.
                spin=hosts.count(actor.node) <= actor.cpus,
            )
            for rank, actor in enumerate(self._actors)
        ]

    def send(self, job: Job[Hand, Result], hands: Sequence[Hand]) -> None:
        """Start a job. A large one goes through the object store, once."""
        packed = shipping.pack(job)
        shared = ray.put(packed) if len(packed) * len(hands) > 1 << 20 else packed
        for rank, (actor, hand) in enumerate(zip(self._actors, hands, strict=True)):
            self._polls[rank] = actor.call("submit", shared, [hand])

    def poll(self, ranks: Collection[int], seconds: float) -> dict[int, Report]:
        """Return the reports that come within a moment."""
        for rank in ranks:
            if rank not in self._polls:
                self._polls[rank] = self._actors[rank].call("poll", seconds)
        asked = {self._polls[rank]: rank for rank in ranks}
        ray.wait(list(asked), timeout=0.2)
        ready, _ = ray.wait(list(asked), num_returns=len(asked), timeout=0)
        return {asked[answer]: self._report(asked[answer]) for answer in ready}

    def _report(self, rank: int) -> Report:
        try:
            return ray.get(self._polls.pop(rank))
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

    def end(self, force: bool = False) -> None:
        """Give the resources back."""
        if self.ended:
            return
        self.ended = True
        self._pool.backends.discard(self)
        if self._pool.closed or not ray.is_initialized():
            return
        if self._reuse and not force:
            self._pool.keep_warm(self._actors)
        else:
            for actor in self._actors:
                actor.kill()
        with contextlib.suppress(Exception):
            ray.util.remove_placement_group(self._reservation)
