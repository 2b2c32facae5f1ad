"""Keeps a group of workers in sync with the driver's state, and replaces it if one is lost."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orca._driver.state import State
from orca._model.snapshot import Snapshot
from orca._runtime.log import logger
from orca._training.protocol import Emit, Stage
from orca._training.replica import TrainingReplica
from orca._workers.backends.base import Backend, GroupSize, WorkerLost
from orca._workers.backends.choice import backend_for
from orca._workers.backends.group import Group
from orca._workers.jobs.base import Build, CheckRoom
from orca._workers.jobs.rows import DropDatasets
from orca.errors import WorkerError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass
class Call:
    """A call's event handler, Spark session and restart count, shared by all its attempts."""

    on_event: Emit
    session: "SparkSession | None"
    retries: int
    restarts: int = 0


class Supervisor:
    """Starts, rebuilds and replaces an estimator's workers.

    Workers can be replaced at any time, as they hold nothing that the snapshot lacks.
    """

    def __init__(self, state: State, replica: type[TrainingReplica]) -> None:
        self._state = state
        self._replica = replica
        self._group: Group | None = None
        # Whether the ranks have joined, and the snapshot and the recipe that their replicas match.
        self._joined = False
        self._built: Snapshot | None = None
        self._by = state.recipe
        # The size of the previous group, which its replacement should match.
        self._earlier: GroupSize | None = None
        self._caveat = ""
        self.had_gpus = False

    @property
    def group(self) -> Group | None:
        """The running group of workers, or None if there is none or it was lost."""
        return None if self._group is None or self._group.backend.is_lost() else self._group

    def new_backend(self) -> Backend:
        """Return the back end that new workers would come from."""
        return backend_for(self._state.recipe, self._state.settings)

    @contextlib.contextmanager
    def attempt(self, call: Call, built: bool = True) -> Iterator[Group]:
        """Yield workers that have joined their process group and, if ``built``, have replicas.

        If a worker is lost and retries remain, the block ends early without an error. The caller
        runs it again in a loop.
        """
        ready = False
        while not ready:  # One may be lost before the block begins.
            with self._surviving(call), contextlib.ExitStack() as stack:
                group = self._running(call, stack)
                group.on_event = call.on_event
                stack.callback(setattr, group, "on_event", lambda event: None)
                self._join(group)
                if built:
                    self.build(group)
                ready = True
                yield group
                self._built = self._state.snapshot

    @contextlib.contextmanager
    def _surviving(self, call: Call) -> Iterator[None]:
        """Handle a failure in the block: swallow a lost worker while retries remain, else raise.

        The workers are released, except idle ones that hold cached rows after an ordinary error.
        """
        try:
            yield
        except WorkerLost as lost:
            earlier = self._earlier
            self.release(force=True)
            self._earlier = earlier
            if call.restarts >= call.retries:
                raise WorkerError(
                    f"{lost}. Gave up after {call.restarts} restart(s); see max_retries and "
                    f"timeout. The estimator keeps its last snapshot. {self._caveat}".rstrip(),
                    lost.rank,
                ) from None
            call.restarts += 1
            logger.warning(
                "%s. Restarting the workers (%d of %d).", lost, call.restarts, call.retries
            )
        except BaseException as error:
            self._joined = False
            self._built = None
            failed = self.group
            is_reusable = failed and failed.has_cached_rows and not failed.running
            if not (isinstance(error, Exception) and is_reusable):
                self.release(force=not isinstance(error, Exception))
            raise

    def _running(self, call: Call, stack: contextlib.ExitStack) -> Group:
        """Return the running group, or start one. It is marked in use until ``stack`` closes."""
        if self._group is not None:  # Another estimator may be taking idle workers just now.
            stack.enter_context(self._group.backend.in_use)
        if (group := self.group) is None:
            backend = self.new_backend()
            backend.earlier = self._earlier
            backend.require_sendable(vars(self._state.recipe))
            stack.enter_context(backend.in_use)
            self._joined = False
            self._built = None
            call.on_event(Stage("starting the workers"))
            try:
                group = self._group = Group(backend, call.session, call.on_event)
            finally:
                self._caveat = backend.caveat
            self._earlier = backend.full
            self.had_gpus = group.places[0].gpu is not None
        return group

    def _join(self, group: Group) -> None:
        if not self._joined:
            group.join()
            self._joined = True
            if group.has_cached_rows:  # The call that failed may have left other rows.
                group.run(DropDatasets())

    def build(self, group: Group) -> None:
        """Have the workers build their replicas, unless these already match the state."""
        state = self._state
        if state.snapshot is None and state.settings.sharding:
            group.on_event(Stage("making the first weights"))
            group.run(CheckRoom(state.recipe, state.settings, None, self._replica))
            state.current()
        if self._built is None or self._built is not state.snapshot or self._by is not state.recipe:
            recipe = state.recipe.hollow() if state.snapshot else state.recipe
            build = Build(recipe, state.settings, state.snapshot, self._replica)
            group.on_event(Stage("building the model"))
            state.take(group.run(build)[0])
            self._built = state.snapshot
            self._by = state.recipe

    def take_over(self, other: "Supervisor") -> None:
        """Take another supervisor's workers. They build new replicas when next needed."""
        self._group, self._joined, self._earlier = other._group, other._joined, other._earlier  # noqa: SLF001
        self._built = other._group = None  # noqa: SLF001

    def release(self, force: bool = False) -> None:
        """Release the workers. The next call that needs some starts them from the snapshot."""
        group = self._group
        self._group = None
        self._built = None
        self._earlier = None
        if group is not None:
            group.backend.end(force)
