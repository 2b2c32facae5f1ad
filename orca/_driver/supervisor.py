"""Owns the latest snapshot, and keeps a group of workers in line with it."""

import dataclasses
import itertools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from orca._backends.group import Group, InProcessGroup, WorkerLost
from orca._cluster import shipping, spark_jobs
from orca._cluster.runtime import RUNTIME
from orca._log import logger
from orca._model.replica import CPU, Replica, build_alone
from orca._model.settings import Recipe, Settings
from orca._model.snapshot import Snapshot
from orca._protocol import Emit
from orca.errors import WorkerError

T = TypeVar("T")


class Supervisor:
    """Workers hold nothing that the snapshot lacks, so they can be replaced at any time."""

    def __init__(self, recipe: Recipe, settings: Settings) -> None:
        self.recipe, self.settings = recipe, settings
        # None until the creators have run, anywhere.
        self.snapshot: Snapshot | None = None
        self._group: Any = None
        self._workers_behind = False
        self._calls = threading.RLock()

    @property
    def has_workers(self) -> bool:
        """Whether a call would find its workers running."""
        return self._group is not None and not self._group.closed

    def count_workers(self) -> int:
        """Return how many workers a call has."""
        if self.settings.in_process or self.settings.num_workers:
            return self.settings.num_workers or 1
        if self.has_workers:
            return int(self._group.size)
        from orca._backends.ray.pool import Demand

        nodes = RUNTIME.ray(timeout=self.settings.timeout).nodes()
        return self.settings.workers_per_node * max(len(Demand.suited(self.settings, nodes)), 1)

    def current_snapshot(self) -> Snapshot:
        """Return the snapshot. Before any call, the creators run here to make the first."""
        if self.snapshot is None:
            self.snapshot = Snapshot.of(self.build_here().state())
        return self.snapshot

    def build_here(self, *, trainable: bool = True) -> Replica:
        """Return a new replica on the driver's CPU, as the creators make it."""
        plain = dataclasses.replace(self.settings, precision="32", compile=False)
        return build_alone(self.recipe, plain, CPU, trainable)

    def replace_snapshot(self, snapshot: Snapshot) -> None:
        """Take a state that the workers do not have."""
        with self._calls:
            self.snapshot, self._workers_behind = snapshot, True

    def run(
        self,
        work: Callable[[Group], T],
        on_event: Emit,
        session: Any = None,
        retries: int | None = None,
    ) -> T:
        """Return ``work(group)``, starting it again on a new group whenever a worker is lost."""
        retries = self.settings.max_retries if retries is None else retries
        with self._calls, spark_jobs.sparing_other_jobs():
            for attempt in itertools.count():
                try:
                    return self._attempt(work, on_event, session)
                except WorkerLost as lost:
                    self.release(force=True)
                    if attempt >= retries:
                        raise WorkerError(
                            f"{lost}. Gave up after {attempt} restart(s); see max_retries and "
                            "timeout. The estimator keeps its last snapshot.",
                            lost.rank,
                        ) from None
                    logger.warning(
                        "%s. Restarting the workers (%d of %d).", lost, attempt + 1, retries
                    )
                except BaseException as error:
                    self.release(force=not isinstance(error, Exception))
                    raise
        raise AssertionError("unreachable")

    def _attempt(self, work: Callable[[Group], T], on_event: Emit, session: Any) -> T:
        if self._group is not None:
            with self._group.lock:  # Another estimator may be taking idle workers just now.
                self._group.busy = True
        new = not self.has_workers
        if new:
            self._group = self._new_group(session)
        group = self._group
        group.on_event = on_event
        try:
            if new:
                parts = {"recipe": self.recipe, "settings": self.settings}
                first = group.call("start", group.places, snapshot=self.snapshot, **parts)[0]
                self.snapshot = self.snapshot or first
            elif self._workers_behind:
                group.call("restore", snapshot=self.snapshot)
            self._workers_behind = False
            return work(group)
        finally:
            group.on_event, group.busy = lambda event: None, False

    def _new_group(self, session: Any) -> Group:
        if self.settings.in_process:
            return InProcessGroup(self.settings)
        shipping.require_picklable(vars(self.recipe))
        context = RUNTIME.ray(session, self.settings.timeout)
        from orca._backends.ray.backend import RayGroup

        # A hook may change its process for good, and must find it unused.
        return RayGroup(context, self.settings, self.recipe.initialization_hook is not None)

    def release(self, force: bool = False) -> None:
        """Let the workers go. The next call that needs some starts them from the snapshot."""
        group, self._group = self._group, None
        if group is not None:
            group.close(force)
