"""What a job is, and the jobs that set a worker up."""

import functools
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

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
    """All ranks run it together. Each is dealt its own hand, and gives its own result."""

    # Whether it runs the model, the creators or the callbacks, which may ask torch for their rank.
    runs_users_code = True

    def run(self, worker: Worker, argument: RankArgument) -> Result:
        """Do the job."""
        raise NotImplementedError

    def start(self, worker: Worker, argument: RankArgument) -> Callable[[], Result]:
        """Return what does the job. A back end calls that, so this is in no traceback of it."""
        return functools.partial(self.run, worker, argument)


class Listen(Job[str | None, int]):
    """Opens a port for the ranks to meet at, on the rank that is dealt its address."""

    def run(self, worker: Worker, argument: str | None) -> int:
        """Return the port."""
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
    """Has the ranks that are dealt True try these ports. gloo itself would wait, or name none."""

    ports: list[tuple[str, int]]

    def run(self, worker: Worker, argument: bool) -> None:
        """Raise for one that cannot be reached."""
        for address, port in self.ports if argument else ():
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
    """Makes the workers a group. Of the recipe it needs only the hook."""

    runs_users_code = False
    recipe: Recipe
    settings: Settings

    def run(self, worker: Worker, argument: Placement) -> None:
        """Meet the others."""
        worker.join(argument, self.recipe, self.settings)


@dataclass(frozen=True)
class Build(Job[None, Snapshot | None]):
    """Builds a replica, in the place of any other."""

    recipe: Recipe
    settings: Settings
    snapshot: Snapshot | None
    kind: type[TrainingReplica] = TrainingReplica

    def run(self, worker: Worker, argument: None) -> Snapshot | None:
        """Return its state on rank 0, if none was given."""
        collective = worker.collective
        worker.drop_replica()
        if self.settings.seed is None and collective.size > 1:  # Random splits in setup must agree.
            randomness.restore({**collective.broadcast(randomness.capture()), "cuda": None})
        state = self.snapshot.open() if self.snapshot else None
        replica = self.kind(self.recipe, self.settings, worker.device, collective)
        worker.replica = replica.build(creation=state["creation"] if state else None)
        if state is None:
            return TakeSnapshot().run(worker, None)
        worker.replica.load_state(state)
        worker.replica.frozen_weights.note_sent(self.snapshot.pieces if self.snapshot else ())
        return None


class TakeSnapshot(Job[None, Snapshot | None]):
    """Freezes the replica's state."""

    def run(self, worker: Worker, argument: None) -> Snapshot | None:
        """Return it on rank 0."""
        return (
            None
            if worker.replica.rank
            else worker.replica.frozen_weights.snapshot(worker.replica.state())
        )


@dataclass(frozen=True)
class Apply(Job[None, Any]):
    """Calls one of the user's functions."""

    function: Callable[[TrainingOperator], Any]

    def run(self, worker: Worker, argument: None) -> Any:
        """Return what it makes of the operator."""
        return self.function(worker.replica.operator)
