"""What the driver needs of a group of workers, and the group of one that runs in its process."""

import contextlib
import pickle
import threading
from concurrent.futures import Future, wait
from typing import Any

from orca._backends.host import describe
from orca._distributed.placement import Placement
from orca._model.settings import Settings
from orca._protocol import Emit, Failed, Received
from orca.errors import CheckpointError, ClusterError, DataError, OrcaError, WorkerError


class WorkerLost(Exception):  # noqa: N818
    """A worker died or fell silent. Unlike an error in its code, that is worth another try."""

    def __init__(self, rank: int, reason: str) -> None:
        super().__init__(f"The worker of rank {rank} {reason}")
        self.rank = rank


class Group:
    """Workers that run each job together."""

    size: int
    # For each rank, where it stands.
    places: list[Placement]
    # Whether the workers listen on this machine's loopback only.
    on_loopback = True

    def __init__(self) -> None:
        self.on_event: Emit = lambda event: None
        # Workers that are not busy with a call may be taken away, under the lock.
        self.busy = True
        self.lock = threading.RLock()
        self.closed = False

    def call(
        self, method: str, each: list[Any] | None = None, during: Any = None, **keywords: Any
    ) -> list[Any]:
        """Run a worker's method on all ranks, each with its item of ``each`` as first argument.

        If ``during`` is a future, the workers are told when it is done.
        """
        raise NotImplementedError

    def watch(self, future: Future[Any]) -> None:
        """Wait for a future, and raise WorkerLost if a worker goes meanwhile."""
        raise NotImplementedError

    def close(self, force: bool = False) -> None:
        """Release the workers."""
        raise NotImplementedError


def as_error(rank: int, failure: Failed, cause: BaseException | None = None) -> OrcaError:
    """Return a worker's failure as the error to raise on the driver."""
    if cause is None and failure.pickled is not None:
        with contextlib.suppress(Exception):  # Not every exception survives pickling.
            cause = pickle.loads(failure.pickled)
    for kind in (DataError, CheckpointError, ClusterError):
        if isinstance(cause, kind):
            return kind(str(cause))
    error = WorkerError(
        f"The worker of rank {rank} failed: {failure.summary}\n\n{failure.traceback}", rank
    )
    error.__cause__ = cause or RuntimeError(failure.summary)
    return error


class InProcessGroup(Group):
    """One worker on the caller's own thread, where a debugger works."""

    size = 1

    def __init__(self, settings: Settings) -> None:
        import torch

        from orca._worker import Worker

        super().__init__()
        gpu = torch.cuda.is_available() and settings.device != "cpu"
        self.places = [Placement(gpu=torch.cuda.current_device() if gpu else None)]
        self._worker = Worker(lambda event: self.on_event(event))

    def call(
        self, method: str, each: list[Any] | None = None, during: Any = None, **keywords: Any
    ) -> list[Any]:
        """Run a method of the worker."""
        if during is not None:
            during.add_done_callback(lambda _: self._worker.finished.set())
        try:
            return [getattr(self._worker, method)(*(each or ()), **keywords)]
        except OrcaError:
            raise
        except Exception as error:
            if type(error).__name__ == "BdbQuit":
                raise
            raise as_error(0, describe(error), error) from error

    def watch(self, future: Future[Any]) -> None:
        """Wait for a future."""
        while wait([future], 0.2).not_done:
            self.on_event(Received(self._worker.received()))

    def close(self, force: bool = False) -> None:
        """Drop the worker."""
        self.closed = True
        self._worker.close()
