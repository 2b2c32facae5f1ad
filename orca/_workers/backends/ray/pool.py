"""Provides Ray actors for a group: reserves their resources, and keeps idle ones for reuse."""

import collections
import contextlib
import math
import os
import time
import weakref
from dataclasses import dataclass
from typing import ClassVar

import psutil
import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orca._runtime.cluster import shipping
from orca._runtime.cluster.runtime import RayCluster
from orca._training.protocol import Emit, Waiting
from orca._workers.backends.base import Backend, later
from orca._workers.backends.ray.actor import ActorProcess
from orca._workers.backends.ray.demand import Demand

# On orca's own Ray, a released process stays this long, holding no resources, for the next
# estimator: importing torch is most of what starting a worker costs.
_WARM_SECONDS = 30.0
_KILL_SECONDS = 2.0
_QUIET_SECONDS = 3.0


@dataclass
class Actor:
    """The driver's handle on a worker's Ray actor, and where that actor runs."""

    handle: ray.actor.ActorHandle
    node: str = ""
    address: str = ""
    pid: int = 0
    cpus: int = 1
    gpu: int | None = None
    # Known only for orca's own Ray, which runs on this machine.
    process: psutil.Process | None = None

    def call(self, method: str, *arguments: object) -> ray.ObjectRef:
        """Call a method of its ActorProcess."""
        return self.handle.run.remote(method, *arguments)

    def kill(self) -> None:
        """End the process, even if it has been stopped by a signal."""
        if ray.is_initialized():
            with contextlib.suppress(Exception):
                ray.kill(self.handle)
        if self.process is not None:  # Ray goes first, as it reports any other end as a crash.
            later(_KILL_SECONDS, self._kill_process)

    def _kill_process(self) -> None:
        with contextlib.suppress(psutil.Error):
            if self.process is not None:
                self.process.kill()


def _actor_class() -> ray.actor.ActorClass:
    # Nested, so that Ray pickles it whole: orca itself arrives only with the first argument.
    class OrcaWorker:
        def __init__(self, host_class: bytes, sealed: bool) -> None:
            import pickle

            self._host = pickle.loads(host_class)(sealed)

        def where(self) -> tuple[str, str, int, int, int | None]:
            from orca._runtime.cluster.environment import usable_cpus

            node = ray.get_runtime_context().get_node_id()
            # Ray usually shows an actor its own GPU alone, but can be told not to.
            own = str(next(iter(ray.get_gpu_ids()), ""))
            shown = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            gpu: int | None = None
            if own:
                gpu = shown.index(own) if own in shown else int(own)
            return node, ray.util.get_node_ip_address(), os.getpid(), usable_cpus(), gpu

        def run(self, method: str, *arguments: object) -> object:
            return getattr(self._host, method)(*arguments)

    return ray.remote(OrcaWorker)


class Pool:
    """Tracks the driver's actors on one Ray cluster, both those in use and those kept for reuse."""

    _of: ClassVar["weakref.WeakKeyDictionary[RayCluster, Pool]"] = weakref.WeakKeyDictionary()

    @classmethod
    def of(cls, cluster: RayCluster) -> "Pool":
        """Return a cluster's pool."""
        if cluster not in cls._of:
            cls._of[cluster] = cls(cluster)
        return cls._of[cluster]

    def __init__(self, cluster: RayCluster) -> None:
        self.folder = cluster.folder
        self.embedded = self.folder is not None
        self.backends: weakref.WeakSet[Backend] = weakref.WeakSet()
        self.closed = False
        # Ray Client's server unpickles all that passes it, and may lack orca. So it gets bytes.
        self.sealed = ray.util.client.ray.is_connected()
        self._on_spark = cluster.on_spark
        self._class = _actor_class()
        self._warm: collections.deque[tuple[Actor, float]] = collections.deque()
        cluster.on_stop(self.close)

    def release_idle(self) -> None:
        """End the unpinned workers of estimators between calls. They restart from snapshots."""
        for backend in list(self.backends):
            if not backend.pinned and backend.in_use.acquire(blocking=False):
                try:
                    backend.end()
                finally:
                    backend.in_use.release()

    def reserve(self, demand: Demand, timeout: float, emit: Emit) -> PlacementGroup | None:
        """Reserve a placement group, which an autoscaler can see. Return None on a timeout."""
        bundles = [{key: n * count for key, n in demand.need.items()} for count in demand.bundles]
        reservation = ray.util.placement_group(
            bundles, "STRICT_SPREAD" if demand.spread else "PACK"
        )
        start = time.monotonic()
        met = False
        try:
            while not (met := reservation.wait(0.2)) and time.monotonic() < start + timeout:
                self.release_idle()
                if time.monotonic() > start + _QUIET_SECONDS:
                    each = " and ".join(f"{n:g} {key}" for key, n in demand.need.items())
                    wanted = f"{sum(demand.bundles)} worker(s) with {each} each"
                    emit(Waiting(f"Ray to find room for {wanted}, for up to {timeout:g} s"))
                    self._grow_for(demand)
        finally:
            if not met:
                ray.util.remove_placement_group(reservation)
        return reservation if met else None

    def _grow_for(self, demand: Demand) -> None:
        """Ask Spark for the nodes that a group lacks, if orca has put Ray on its executors."""
        if self._on_spark is None:
            return
        size = self._on_spark.size
        per_node = demand.room({"CPU": size.cpus, "GPU": size.gpus, "memory": 1})
        if not per_node:
            return
        unplaced = sum(demand.bundles) - demand.room(ray.available_resources())
        more = math.ceil(unplaced / per_node)
        if demand.spread:
            more = max(more, len(demand.bundles) - len(RayCluster.nodes()))
        self._on_spark.grow(max(more, 1))  # What is free may be split among the nodes.

    def start(
        self, reservation: PlacementGroup, demand: Demand, reuse: bool, timeout: float
    ) -> list[Actor]:
        """Return an actor for each worker in the bundles. With ``reuse``, idle actors go first."""
        need = demand.need
        bundle_indices = [index for index, count in enumerate(demand.bundles) for _ in range(count)]
        host_class = shipping.pack(ActorProcess)

        def create(bundle_index: int) -> Actor:
            # A reusable actor may outlive its group, so it runs outside the placement group.
            options: dict[str, object] = {"num_cpus": 0}
            if not reuse:
                strategy = PlacementGroupSchedulingStrategy(reservation, bundle_index)
                options = {"num_cpus": need.get("CPU", 0), "num_gpus": need.get("GPU", 0)}
                options["scheduling_strategy"] = strategy
            return Actor(self._class.options(**options).remote(host_class, self.sealed))

        actors = [
            (reuse and self._take_warm()) or create(bundle_index) for bundle_index in bundle_indices
        ]
        try:
            answers = [actor.handle.where.remote() for actor in actors]
            for index, actor in enumerate(actors):
                try:
                    found = ray.get(answers[index], timeout=5 if actor.pid else max(timeout, 60))
                except ray.exceptions.RayError:
                    if not actor.pid:
                        raise
                    actor.kill()  # It did not survive its last group.
                    actor = actors[index] = create(bundle_indices[index])
                    found = ray.get(actor.handle.where.remote(), timeout=max(timeout, 60))
                actor.node, actor.address, actor.pid, actor.cpus, actor.gpu = found
                with contextlib.suppress(psutil.Error):
                    actor.process = psutil.Process(actor.pid) if self.embedded else None
        except BaseException:
            for actor in actors:
                actor.kill()
            raise
        return actors

    def _take_warm(self) -> Actor | None:
        with contextlib.suppress(IndexError):
            return self._warm.popleft()[0]
        return None

    def keep_warm(self, actors: list[Actor]) -> None:
        """Reset the actors of a released group, and keep their processes for a while."""
        for actor in actors:
            actor.call("reset")
            self._warm.append((actor, time.monotonic() + _WARM_SECONDS))
        later(_WARM_SECONDS + 0.1, self._expire)

    def _expire(self) -> None:
        for entry in list(self._warm):
            if self.closed or entry[1] <= time.monotonic():
                with contextlib.suppress(ValueError):
                    self._warm.remove(entry)
                    entry[0].kill()

    def close(self) -> None:
        """End all workers."""
        for backend in list(self.backends):
            backend.end(force=True)
        self.closed = True
        self._expire()
