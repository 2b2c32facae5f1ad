"""A group of Ray actors: runs jobs on them, and watches their heartbeats."""

import contextlib
import os
import pickle
import time
import uuid
from concurrent.futures import Future, wait
from typing import Any

import ray

from orca._backends.group import Group, WorkerLost, as_error
from orca._backends.ray.pool import Actor, Demand, Pool
from orca._cluster import shipping
from orca._cluster.runtime import RayCluster
from orca._distributed.placement import Placement
from orca._model.settings import Settings
from orca._protocol import Done, Failed, Received
from orca.errors import ClusterError

# After an error that only follows from another rank's, the cause gets this long to show.
_CAUSE_SECONDS = 5.0


class RayGroup(Group):
    """One actor a rank."""

    def __init__(self, context: RayCluster, settings: Settings, fresh: bool) -> None:
        """With ``fresh`` the processes are new, and end with the group."""
        super().__init__()
        self._pool = pool = Pool.of(context)
        self._timeout = settings.timeout
        self._actors: list[Actor] = []
        self.on_loopback = pool.embedded
        nodes = context.nodes()
        demand = Demand.of(settings, nodes, pool.embedded)
        seats = [index for index, count in enumerate(demand.bundles) for _ in range(count)]
        self.size = len(seats)
        # Large groups poll less often, so that the driver's load stays the same.
        self._poll_seconds = min(max(0.1, self.size / 500), self._timeout / 4)
        # A poll returns at any event. Idle ones are rare, as each takes the core from a rank.
        self._idle_seconds = min(max(1.0, self._poll_seconds), self._timeout / 4)
        self._reuse = pool.embedded and not fresh and "GPU" not in demand.need
        bundles = [{key: n * count for key, n in demand.need.items()} for count in demand.bundles]
        self._reservation = pool.reserve(bundles, demand.spread, settings.timeout)
        pool.groups.add(self)
        try:
            self._actors = pool.start(
                self._reservation, seats, demand.need, self._reuse, settings.timeout
            )
            self._enlist(settings, nodes, "GPU" in demand.need)
        except BaseException as error:
            self.close(force=True)
            if not isinstance(error, ray.exceptions.RayError):
                raise
            if getattr(error, "actor_init_failed", False) or "ModuleNotFound" in str(error):
                raise ClusterError(f"A worker could not start: {error}") from None
            raise WorkerLost(0, f"or another was lost while starting: {error}") from None

    def _enlist(self, settings: Settings, nodes: list[dict[str, Any]], gpus: bool) -> None:
        actors = self._actors
        actors.sort(key=lambda actor: actor.node)  # A host's ranks are neighbours.
        private = self._pool.folder
        setup = (settings.log_level, settings.log_to_driver, private and os.getcwd())
        for rank, actor in enumerate(actors):
            actor.handle.run.remote("enlist", rank, *setup)
        meeting: Any = f"{private}/ranks-{uuid.uuid4().hex}"
        if private is None:
            port = actors[0].handle.run.remote("listen", actors[0].address)
            meeting = (actors[0].address, ray.get(port, timeout=self._timeout))
        hosts = tuple(actor.node for actor in actors)
        cores = {node["NodeID"]: int(node["Resources"]["CPU"]) for node in nodes}
        self.places = [
            Placement(
                rank,
                hosts,
                actor.address,
                meeting,
                cores=min(cores.get(actor.node, actor.cpus), actor.cpus),
                gpu=0 if gpus else None,  # Ray shows each actor only its own.
                spin=hosts.count(actor.node) <= actor.cpus,
            )
            for rank, actor in enumerate(actors)
        ]

    def call(
        self, method: str, each: list[Any] | None = None, during: Any = None, **keywords: Any
    ) -> list[Any]:
        """Run a worker's method on all ranks, passing on their events until all are done."""
        job = shipping.pack((method, keywords))
        shared = ray.put(job) if len(job) * self.size > 1 << 20 else job
        polls = {
            actor.handle.run.remote("submit", shared, each[r : r + 1] if each else [], 0.1): r
            for r, actor in enumerate(self._actors)
        }
        results: dict[int, Any] = {}
        watch = _Watch(self.size, self._timeout)
        while len(results) < self.size:
            if during is not None and during.done():
                during = None
                for actor in self._actors:
                    actor.handle.run.remote("finish")
            for rank, (events, waiting_on, _) in self._answers(
                polls, watch, 0.02 if during else 0.2
            ):
                watch.note_wait(rank, waiting_on)
                for event in events:
                    if isinstance(event, Done):
                        results[rank] = pickle.loads(event.result)
                    elif isinstance(event, Failed):
                        watch.note_failure(rank, event)
                    else:
                        self.on_event(event)
                if rank in results:
                    watch.note_wait(rank, "done")
                else:
                    # While Spark's job runs, a poll must not hold up the word that it is over.
                    seconds = self._poll_seconds if during else self._idle_seconds
                    polls[self._actors[rank].handle.run.remote("poll", seconds)] = rank
                    watch.due[rank] = time.monotonic() + seconds
            if (failure := watch.cause) is not None:
                if 0 not in watch.failed:
                    self._hear_first_rank_out(polls)
                raise as_error(*failure)
        return [results[rank] for rank in range(self.size)]

    def _hear_first_rank_out(self, polls: dict[Any, int]) -> None:
        """Take what rank 0 has still to say, such as the snapshot of an epoch that it finished."""
        last = [poll for poll, rank in polls.items() if rank == 0]
        last.append(self._actors[0].handle.run.remote("poll", 0))
        with contextlib.suppress(ray.exceptions.RayError):
            for events, _, _ in ray.get(last, timeout=self._idle_seconds + _CAUSE_SECONDS):
                for event in events:
                    if not isinstance(event, Done | Failed):
                        self.on_event(event)

    def _answers(self, polls: dict[Any, int], watch: "_Watch", seconds: float) -> list[Any]:
        """Return the polls that have been answered, by rank, and remove them."""
        ray.wait(list(polls), timeout=seconds)
        ready, _ = ray.wait(list(polls), num_returns=len(polls), timeout=0)
        answers = []
        for answer in ready:
            rank = polls.pop(answer)
            try:
                answers.append((rank, ray.get(answer)))
            except ray.exceptions.RayTaskError:
                raise
            except ray.exceptions.RayError as error:
                memory = " for lack of memory" * isinstance(error, ray.exceptions.OutOfMemoryError)
                where = self._actors[rank]
                raise WorkerLost(
                    rank, f"(pid {where.pid} on {where.address}) died{memory}"
                ) from None
        if not ready or time.monotonic() > watch.next_check:
            watch.check(polls.values())
        return answers

    def watch(self, future: Future[Any]) -> None:
        """Wait for a future, and raise WorkerLost if a worker goes meanwhile."""
        while wait([future], max(0.2, self._poll_seconds)).not_done:
            self._heartbeat()
        if future.exception() is not None:  # A lost worker may be the reason.
            time.sleep(0.2)
            self._heartbeat()

    def _heartbeat(self) -> None:
        polls = {actor.handle.run.remote("poll", 0): r for r, actor in enumerate(self._actors)}
        watch, rows = _Watch(self.size, self._timeout), 0
        while polls:
            for _, (events, _, received) in self._answers(polls, watch, 0.2):
                rows += received
                for event in events:
                    self.on_event(event)
        self.on_event(Received(rows))

    def close(self, force: bool = False) -> None:
        """Give the resources back. It waits for nothing, as the garbage collector may call it."""
        if self.closed:
            return
        self.closed = True
        self._pool.groups.discard(self)
        if self._pool.closed or not ray.is_initialized():
            return
        if self._reuse and not force:
            self._pool.keep_warm(self._actors)
        else:
            for actor in self._actors:
                actor.kill()
        with contextlib.suppress(Exception):
            ray.util.remove_placement_group(self._reservation)


class _Watch:
    """Decides when a job has failed, and whose failure is the cause."""

    def __init__(self, size: int, timeout: float) -> None:
        self._timeout = timeout
        now = self._moved = self.next_check = time.monotonic()
        # When each rank's poll should be answered, which is when its silence begins.
        self.due = [now] * size
        self.failed: set[int] = set()
        self.cause: tuple[int, Failed] | None = None
        self._waits: list[Any] = [None] * size
        self._follower: tuple[int, Failed, float] | None = None

    def note_wait(self, rank: int, waiting_on: Any) -> None:
        if waiting_on is None or waiting_on != self._waits[rank]:
            self._moved = time.monotonic()
        self._waits[rank] = waiting_on

    def note_failure(self, rank: int, failure: Failed) -> None:
        self.failed.add(rank)
        if not failure.secondary:
            self.cause = self.cause or (rank, failure)
        self._follower = self._follower or (rank, failure, time.monotonic() + _CAUSE_SECONDS)

    def check(self, unanswered: Any) -> None:
        now = time.monotonic()
        self.next_check = now + 0.2
        for rank in unanswered:
            if now - self.due[rank] > self._timeout:
                raise WorkerLost(rank, f"has been silent for {self._timeout:g} s")
        if self._follower is not None and now > self._follower[2]:
            rank, failure, _ = self._follower
            raise WorkerLost(rank, f"lost its link to the others ({failure.summary})")
        # Longer than a silence, so that a silent rank is named rather than one that waits for it.
        if None not in self._waits and now - self._moved > self._timeout + 3:
            rank = next((r for r, waiting in enumerate(self._waits) if waiting != "done"), 0)
            raise WorkerLost(
                rank,
                f"and all others have waited for each other for {self._timeout:g} s: a link "
                "between them is cut, or they do not run the same backward passes",
            )
