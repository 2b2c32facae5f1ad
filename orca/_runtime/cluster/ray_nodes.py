"""Keeps Ray's nodes running on Spark's executors: replaces lost ones, grows and shrinks."""

from __future__ import annotations

import contextlib
import selectors
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from orca._runtime.cluster import ray_embedded, ray_token, spark_session
from orca._runtime.cluster.connections import SignedLink
from orca._runtime.cluster.executors import Executors, live_cores
from orca._runtime.cluster.launcher import LongTasks
from orca._runtime.cluster.long_task import Arrival
from orca._runtime.cluster.ray_node import RayNode
from orca._runtime.log import logger
from orca.errors import ClusterError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# How often the nodes are checked: while some are starting, and otherwise.
_BUSY_SECONDS = 0.1
_CALM_SECONDS = 1.0
# Ray gets this long to place a group on a new node, before another is added.
_SETTLE_SECONDS = 3.0
# The pause after a node has failed to start.
_RETRY_SECONDS = 10.0
# Tasks get this long to end by themselves, as Spark logs a warning for each that it has to kill.
_ENDING_SECONDS = 2.0
# The nodes that were added go once the whole cluster has been idle for this long.
_IDLE_SECONDS = 60.0


@dataclass(frozen=True)
class Size:
    """How many Ray nodes to start, and what each takes from its executor."""

    nodes: int
    cpus: int
    gpus: int
    # The most nodes that the cluster may grow to.
    most: int
    # Whether each is a task like any other, which takes one slot on any executor.
    plain: bool = False
    # The bytes that an executor's container leaves to its node, if it is in one.
    allowance: int | None = None


@dataclass
class _Job:
    """A Spark job that launches nodes, and how many of its connected processes were handled."""

    tasks: LongTasks
    seen: int = 0


@dataclass
class _Node:
    """A process that has been told to join Ray."""

    link: SignedLink
    executor: str
    name: str = field(default_factory=lambda: f"orca-{uuid.uuid4().hex}")
    joined: bool = False

    def last_words(self) -> str | None:
        """Return why the node's process has ended, or None if it still runs."""
        with selectors.PollSelector() as waiting:
            waiting.register(self.link, selectors.EVENT_READ)
            if not waiting.select(0):
                return None
        try:
            return str(self.link.receive()[0])
        except OSError:
            return "Its process ended."


class Nodes:
    """Manages the Ray nodes on a session's executors. Creating it launches their tasks."""

    def __init__(self, session: SparkSession, size: Size, token: dict[str, str]) -> None:
        self.session = session
        self.size = size
        self.executors = Executors.of(session)
        variables = {**ray_embedded.NODE_SETTINGS, ray_embedded.ON_NETWORK: "1", **token}
        self._role = RayNode(ray_token.version(), size.cpus, size.gpus, size.allowance, variables)
        self._wanted = size.nodes
        self._jobs: list[_Job] = []
        self._nodes: list[_Node] = []
        # Why a node last failed to start, and when to try again.
        self._failure: Exception | None = None
        self._retry_at = 0.0
        self._joined_at = time.monotonic()
        self._used_at = time.monotonic()
        self._changed = threading.Condition()
        self._launch(size.nodes)

    @contextlib.contextmanager
    def joining(self, head: str) -> Iterator[None]:
        """Have the nodes join a head, and supervise them on a thread while the block runs."""
        over = threading.Event()
        thread = threading.Thread(
            target=self._watch, args=(head, over), name="orca-ray-nodes", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join(_RETRY_SECONDS)

    def wait(self, seconds: float) -> int:
        """Wait for the first nodes, and return how many have joined. Raise if one cannot start."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._failure is not None or self._count_joined() >= self.size.nodes,
                seconds,
            )
            if self._failure is not None:
                raise self._failure
            return self._count_joined()

    def grow(self, more: int) -> None:
        """Ask for up to ``more`` extra nodes, unless some are starting or have just joined."""
        with self._changed:
            self._used_at = time.monotonic()
            settled = time.monotonic() > self._joined_at + _SETTLE_SECONDS
            if settled and self._count_joined() >= self._wanted:
                self._wanted = min(self._wanted + more, self.size.most)

    def end(self) -> None:
        """Close the connections, which makes the nodes exit and their tasks end."""
        with self._changed:
            jobs = self._jobs
            self._jobs = []
            self._nodes = []
            self._wanted = 0
        for job in jobs:
            job.tasks.listener.close()
        deadline = time.monotonic() + _ENDING_SECONDS
        for job in jobs:
            job.tasks.cancel(after=max(deadline - time.monotonic(), 0))

    def _count_joined(self) -> int:
        return sum(node.joined for node in self._nodes)

    def _launch(self, count: int) -> None:
        size = self.size
        tasks = LongTasks(
            self.session,
            self._role,
            count,
            cpus=self.executors.task_cpus if size.plain else size.cpus,
            gpus=size.gpus,
            own_executors=self.executors.dynamic and not size.plain,
        )
        self._jobs.append(_Job(tasks))

    def _watch(self, head: str, over: threading.Event) -> None:
        pause = 0.0
        while not over.wait(pause):
            with self._changed:
                try:
                    if not self._is_needed(head):
                        break
                    self._admit(head)
                    self._drop_lost()
                    self._shrink()
                    self._replenish()
                except Exception as error:
                    self._note(error)
                self._changed.notify_all()
                pause = _BUSY_SECONDS if self._count_joined() < self._wanted else _CALM_SECONDS
        if not over.is_set():
            self.end()

    def _is_needed(self, head: str) -> bool:
        """Whether the user has stopped neither the head nor Spark."""
        import ray

        if not ray.is_initialized() or not spark_session.is_alive(self.session):
            return False
        # Unlike ray.get_runtime_context, this never starts a Ray.
        return bool(ray.runtime_context.get_runtime_context().gcs_address == head)

    def _admit(self, head: str) -> None:
        """Send the head's address to the processes that have arrived."""
        for job in list(self._jobs):
            ended = job.tasks.have_ended()
            for arrival, link in job.tasks.listener.arrived[job.seen :]:
                job.seen += 1
                if not self._has_use_for(arrival):
                    link.close()
                    continue
                node = _Node(link, arrival.executor)
                self._nodes.append(node)
                with contextlib.suppress(OSError):  # _drop_lost reports the reason.
                    link.send(head, node.name)
            if ended:
                self._drop_lost()  # Before their links are closed.
                self._jobs.remove(job)
                self._close(job)
                job.tasks.raise_failure()

    def _has_use_for(self, arrival: Arrival) -> bool:
        if len(self._nodes) >= self._wanted:
            return False
        if self.executors.most is not None:
            return True
        # In a fixed cluster, an executor's second node would hold the slot that feeds the first.
        return all(node.executor != arrival.executor for node in self._nodes)

    def _close(self, job: _Job) -> None:
        links = [link for _, link in job.tasks.listener.arrived]
        self._nodes = [node for node in self._nodes if node.link not in links]
        job.tasks.listener.close()

    def _drop_lost(self) -> None:
        """Note the nodes that have joined, and forget those that Ray or their task has lost."""
        import ray

        alive = {record["NodeName"]: record["Alive"] for record in ray.nodes()}
        for node in list(self._nodes):
            reason = node.last_words()
            if reason is None and alive.get(node.name, True):
                if node.name in alive and not node.joined:
                    node.joined = True
                    self._joined_at = time.monotonic()
                continue
            self._nodes.remove(node)
            node.link.close()
            if not node.joined:
                remedy = self.executors.address_limit or (
                    "See the executors' logs, and install the driver's 'ray[default]' there, or "
                    'pass backend="spark".'
                )
                self._note(ClusterError(f"Ray did not start on an executor: {reason} {remedy}"))

    def _note(self, failure: Exception) -> None:
        """Record a failure, log it if it is new and some nodes run, and delay the next try."""
        if self._count_joined() and str(failure) != str(self._failure):
            logger.warning("A Ray node is missing, and orca will try again. %s", failure)
        self._failure = failure
        self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _shrink(self) -> None:
        """Give the nodes that were added back to Spark, once nothing uses any node."""
        import ray

        if self._wanted == self.size.nodes:
            return
        free = ray.available_resources()
        total = ray.cluster_resources()
        if any(free.get(key) != total.get(key) for key in ("CPU", "GPU", "memory")):
            self._used_at = time.monotonic()
        if time.monotonic() < self._used_at + _IDLE_SECONDS:
            return
        self._wanted = self.size.nodes
        for node in self._nodes[self._wanted :]:
            node.link.close()
        del self._nodes[self._wanted :]
        for job in list(self._jobs):
            if not job.seen:  # Its tasks still wait for executors.
                self._jobs.remove(job)
                self._close(job)
                job.tasks.cancel()

    def _replenish(self) -> None:
        """Launch tasks for the nodes that are missing."""
        coming = sum(job.tasks.count - job.seen for job in self._jobs)
        present = len(self._nodes) + coming
        if present >= self._wanted or time.monotonic() < self._retry_at:
            return
        possible = self._wanted
        if self.executors.most is None:  # A fixed cluster has to bring an executor back first.
            possible = min(possible, len(live_cores(self.session)))
        if possible > present:
            self._launch(possible - present)
