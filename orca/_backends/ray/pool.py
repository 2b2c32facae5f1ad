"""Getting Ray actors for a group: reserving their resources, and keeping processes warm."""

import collections
import contextlib
import os
import time
import weakref
from dataclasses import dataclass
from typing import Any, ClassVar

import psutil
import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orca._backends.base import Backend, later
from orca._backends.ray.actor import ActorHost
from orca._cluster import shipping
from orca._cluster.runtime import RayCluster
from orca._model.settings import Settings
from orca.errors import ClusterError

# On orca's own Ray, a released process stays this long, holding no resources, for the next
# estimator: importing torch is most of what starting a worker costs.
_WARM_SECONDS = 30.0
_KILL_SECONDS = 2.0


@dataclass
class Actor:
    """A worker's process."""

    handle: ray.actor.ActorHandle
    node: str = ""
    address: str = ""
    pid: int = 0
    cpus: int = 1
    # Known only for orca's own Ray, which runs on this machine.
    process: psutil.Process | None = None

    def call(self, method: str, *arguments: object) -> ray.ObjectRef:
        """Call a method of its ActorHost."""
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
        def __init__(self, host_class: type) -> None:
            self._host = host_class()

        def where(self) -> tuple[str, str, int, int]:
            from orca._cluster.environment import usable_cpus

            node = ray.get_runtime_context().get_node_id()
            return node, ray.util.get_node_ip_address(), os.getpid(), usable_cpus()

        def run(self, method: str, *arguments: object) -> object:
            return getattr(self._host, method)(*arguments)

    return ray.remote(OrcaWorker)


class Pool:
    """This process's workers on one Ray cluster."""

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
        self._class = _actor_class()
        self._warm: collections.deque[tuple[Actor, float]] = collections.deque()
        cluster.on_stop(self.close)

    def release_idle(self) -> None:
        """Take the workers of estimators that are between calls. They restart from snapshots."""
        for backend in list(self.backends):
            if backend.in_use.acquire(blocking=False):
                try:
                    backend.end()
                finally:
                    backend.in_use.release()

    def reserve(self, demand: "Demand", timeout: float) -> PlacementGroup:
        """Return a placement group once its resources are free."""
        bundles = [{key: n * count for key, n in demand.need.items()} for count in demand.bundles]
        reservation = ray.util.placement_group(
            bundles, "STRICT_SPREAD" if demand.spread else "PACK"
        )
        deadline = time.monotonic() + timeout
        try:
            while not reservation.wait(0.2):
                self.release_idle()
                if time.monotonic() > deadline:
                    free = ray.available_resources()
                    asked = {key: sum(each[key] for each in bundles) for key in bundles[0]}
                    raise ClusterError(
                        f"After {timeout:g} s the workers' resources are not free: they need "
                        + " and ".join(
                            f"{n:g} {k}s ({free.get(k, 0):g} free)" for k, n in asked.items()
                        )
                        + ". Stop other Ray jobs, use fewer workers, or raise timeout."
                    )
        except BaseException:
            ray.util.remove_placement_group(reservation)
            raise
        return reservation

    def start(
        self, reservation: PlacementGroup, demand: "Demand", reuse: bool, timeout: float
    ) -> list[Actor]:
        """Return an actor for each seat in the bundles."""
        need = demand.need
        seats = [index for index, count in enumerate(demand.bundles) for _ in range(count)]
        host_class = shipping.Parcel(ActorHost)

        def create(seat: int) -> Actor:
            # A process that may outlast its group stands outside the reservation made for it.
            options: dict[str, object] = {"num_cpus": 0}
            if not reuse:
                strategy = PlacementGroupSchedulingStrategy(reservation, seat)
                options = {"num_cpus": need["CPU"], "num_gpus": need.get("GPU", 0)}
                options["scheduling_strategy"] = strategy
            return Actor(self._class.options(**options).remote(host_class))

        actors = [(reuse and self._take_warm()) or create(seat) for seat in seats]
        try:
            answers = [actor.handle.where.remote() for actor in actors]
            for index, actor in enumerate(actors):
                try:
                    found = ray.get(answers[index], timeout=5 if actor.pid else max(timeout, 60))
                except ray.exceptions.RayError:
                    if not actor.pid:
                        raise
                    actor.kill()  # It did not survive its last group.
                    actor = actors[index] = create(seats[index])
                    found = ray.get(actor.handle.where.remote(), timeout=max(timeout, 60))
                actor.node, actor.address, actor.pid, actor.cpus = found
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
        """Empty the actors of a released group, and keep their processes for a while."""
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


@dataclass(frozen=True)
class Demand:
    """What a group needs of a cluster."""

    # The resources of one worker, and how many workers each bundle has.
    need: dict[str, float]
    bundles: list[int]
    spread: bool

    @staticmethod
    def suited(settings: Settings, nodes: list[dict[str, Any]]) -> list[dict[str, float]]:
        """Return the resources of the nodes that can run workers: those with GPUs, if wanted."""
        sizes = [node["Resources"] for node in nodes]
        return [each for each in sizes if each.get("GPU") and settings.device != "cpu"] or sizes

    @classmethod
    def of(cls, settings: Settings, nodes: list[dict[str, Any]], embedded: bool) -> "Demand":
        """Work out the workers for a cluster's nodes, or raise if it can never hold them."""
        sizes = cls.suited(settings, nodes)
        need = {"CPU": settings.cpus_per_worker}
        gpus = any(each.get("GPU") for each in sizes)
        if settings.device == "cuda" or (settings.device == "auto" and gpus):
            need["GPU"] = 1
        per_node = settings.workers_per_node
        total = settings.num_workers or per_node * max(len(sizes), 1)
        spread = settings.num_workers is None or per_node > 1
        bundles = [min(per_node, total - start) for start in range(0, total, per_node)]
        if not spread or len(bundles) > len(sizes):
            bundles, spread = [1] * total, False
        for key, amount in need.items():
            room = sorted((int(each.get(key, 0) // amount) for each in sizes), reverse=True)
            fits = all(b <= r for b, r in zip(bundles, room, strict=False)) or not spread
            if sum(room) < total or not fits:
                have = sum(each.get(key, 0) for each in sizes)
                detail = f", and {bundles[0]} workers do not fit on each node" * (
                    sum(room) >= total
                )
                remedy = 'pass device="cpu"' if key == "GPU" else "add nodes"
                if embedded and key == "CPU":
                    remedy = f"call init_orca_cluster(cores={total * amount:g}) before Ray starts"
                raise ClusterError(
                    f"{total} workers need {total * amount:g} {key}s, but the Ray cluster has "
                    f"{have:g} on {len(sizes)} node(s){detail}. Use fewer workers, or {remedy}."
                )
        return cls(need, bundles, spread)
