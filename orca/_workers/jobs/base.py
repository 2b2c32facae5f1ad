"""The base class of all jobs, and the jobs that set up a worker and its replica."""

import functools
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from orca._model import room
from orca._model.settings import Recipe, Settings
from orca._model.snapshot import Snapshot
from orca._runtime import randomness
from orca._runtime.placement import Placement
from orca._training.replica import TrainingReplica
from orca._workers.worker import Worker
from orca.errors import ClusterError
from orca.learn.pytorch._operator import TrainingOperator

_CONNECT_SECONDS = 10
RankArgument = TypeVar("RankArgument")
Result = TypeVar("Result")


class Job(Generic[RankArgument, Result]):
    """A command that every rank runs, with an argument and a result for each rank."""

    # Whether it runs the model, the creators or the callbacks, which may ask torch for their rank.
    runs_users_code = True

    def run(self, worker: Worker, argument: RankArgument) -> Result:
        """Run the job on one worker, and return that rank's result."""
        raise NotImplementedError

    def start(self, worker: Worker, argument: RankArgument) -> Callable[[], Result]:
        """Return a callable that runs the job.

        The back end calls it, which keeps this method out of the job's tracebacks.
        """
        return functools.partial(self.run, worker, argument)


class Listen(Job[str | None, int]):
    """Opens a port for the other ranks to connect to, on each rank that is given its address."""

    def run(self, worker: Worker, argument: str | None) -> int:
        """Close any earlier listener and return the new port, or 0 if no address is given."""
        listener = worker.listener
        worker.listener = None
        if listener is not None:
            listener.close()
        if argument is None:
            return 0
        family = socket.AF_INET6 if ":" in argument else socket.AF_INET
        worker.listener = socket.create_server((argument, 0), family=family, backlog=4096)
        return int(worker.listener.getsockname()[1])


@dataclass(frozen=True)
class CheckPorts(Job[bool, None]):
    """Checks that these ports can be reached from each rank whose argument is True.

    Left to itself, gloo would hang or fail without naming the port.
    """

    ports: list[tuple[str, int]]

    def run(self, worker: Worker, argument: bool) -> None:
        """Raise ClusterError for the first port that cannot be reached."""
        if not argument:
            return
        for address, port in self.ports:
            try:
                socket.create_connection((address, port), _CONNECT_SECONDS).close()
            except OSError as error:
                raise ClusterError(
                    f"The worker on {socket.gethostname()} cannot reach another at "
                    f"{address}:{port} ({error}). Let the workers' machines reach each other on "
                    "any TCP port from 1024 up."
                ) from None


@dataclass(frozen=True)
class Join(Job[Placement, None]):
    """Joins the workers into one process group. It uses only the recipe's initialization hook."""

    runs_users_code = False
    recipe: Recipe
    settings: Settings

    def run(self, worker: Worker, argument: Placement) -> None:
        """Connect to the other ranks, at the given placement."""
        worker.join(argument, self.recipe, self.settings)


@dataclass(frozen=True)
class Build(Job[None, Snapshot | None]):
    """Builds a replica on each worker, replacing any earlier one."""

    recipe: Recipe
    settings: Settings
    snapshot: Snapshot | None
    kind: type[TrainingReplica] = TrainingReplica

    def run(self, worker: Worker, argument: None) -> Snapshot | None:
        """Load the given snapshot. Without one, return a snapshot of the new replica on rank 0."""
        state = self.snapshot.open() if self.snapshot else None
        self._build(worker, state["creation"] if state else None)
        if state is None:
            return TakeSnapshot().run(worker, None)
        worker.replica.load_state(state)
        worker.replica.frozen_weights.note_sent(self.snapshot.pieces if self.snapshot else ())
        return None

    def _build(self, worker: Worker, creation: randomness.Start | None) -> None:
        collective = worker.collective
        sharding = self.settings.sharding
        worker.drop_replica()
        if self.settings.seed is None and collective.size > 1:  # Random splits in setup must agree.
            randomness.restore({**collective.broadcast(randomness.capture()), "cuda": None})
        replica = self.kind(self.recipe, self.settings, worker.device, collective)
        with room.limiting_weights(worker.room * (collective.size if sharding else 1), sharding):
            worker.replica = replica.build(creation=creation)


class CheckRoom(Build):
    """Builds a sharded replica without any weights, to refuse one that cannot train."""

    def run(self, worker: Worker, argument: None) -> None:
        """Raise if a rank's share would not fit."""
        self._build(worker, None)
        room.require_for_training(worker.replica.parts(), worker.room, self.settings.sharding)
        worker.drop_replica()


class TakeSnapshot(Job[None, Snapshot | None]):
    """Takes a snapshot of the replica's state."""

    def run(self, worker: Worker, argument: None) -> Snapshot | None:
        """Return the snapshot on rank 0, and None on the other ranks."""
        state = worker.replica.state_on_first()
        return None if state is None else worker.replica.frozen_weights.snapshot(state)


@dataclass(frozen=True)
class Apply(Job[None, Any]):
    """Calls a function of the user's with each worker's operator."""

    function: Callable[[TrainingOperator], Any]

    def run(self, worker: Worker, argument: None) -> Any:
        """Return the function's result."""
        return self.function(worker.replica.operator)
