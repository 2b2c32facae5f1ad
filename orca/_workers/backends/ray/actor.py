"""The code that runs in a Ray actor. One actor may serve several groups in turn."""

import os
import pickle
import sys
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle

from orca._training.protocol import Event
from orca._workers.backends.worker_process import WorkerProcess

# A job that is told to stop gets this long before its process exits instead.
_GRACE_SECONDS = 1.0


@dataclass(frozen=True)
class _LoadRequest(Event):
    """Asks the main thread to unpickle a job. This event never leaves the process."""

    packed: bytes
    job: Future[object]


class ActorProcess(WorkerProcess):
    """The WorkerProcess in a Ray actor. Ray calls it on the main thread, so jobs run on another."""

    def __init__(self, sealed: bool) -> None:
        """If ``sealed``, job arguments arrive and reports leave as pickled bytes."""
        super().__init__()
        self._sealed = sealed
        self._thread = ThreadPoolExecutor(1, "orca-job")
        self._job: Future[None] | None = None
        self._environment = dict(os.environ)

    def load_job(self, packed: bytes) -> Any:
        """Unpickle a job, on the main thread if a module sets a signal handler on import.

        That is not the first choice, as the main thread answers no polls while it imports.
        """
        try:
            return super().load_job(packed)
        except ValueError as error:
            if "main thread" not in str(error):
                raise
        request = _LoadRequest(packed, Future())
        self.emit(request)
        return request.job.result()

    def poll(self, seconds: float) -> Any:
        """Serve the job thread's request to load a job, if any, and report its other events."""
        report = super().poll(seconds)
        events = []
        for event in report.events:
            if not isinstance(event, _LoadRequest):
                events.append(event)
                continue
            try:
                event.job.set_result(super().load_job(event.packed))
            except Exception as error:
                event.job.set_exception(error)
        report = replace(report, events=events)
        return cloudpickle.dumps(report) if self._sealed else report

    def enter(self, folder: str) -> None:
        """Change to the driver's working folder."""
        os.chdir(folder)

    def submit(self, packed: bytes, argument: Any) -> Any:
        """Start a job, and poll."""
        if self._sealed:
            self._job = self._thread.submit(self.run, packed, argument, pickle.loads)
        else:
            self._job = self._thread.submit(self.run, packed, *argument)
        return self.poll(0.1)

    def reset(self) -> None:
        """Reset the process for the next group, or exit if that cannot be done promptly."""
        self.interrupt()
        if self._job is not None and wait([self._job], _GRACE_SECONDS).not_done:
            os._exit(0)
        try:
            self._thread.submit(self._scrub).result(10 * _GRACE_SECONDS)
        except Exception:
            os._exit(0)

    def _scrub(self) -> None:
        self.clear()
        os.environ.clear()
        os.environ.update(self._environment)
        if torch := sys.modules.get("torch"):
            torch.set_default_dtype(torch.float32)
            torch.set_grad_enabled(True)
            torch.autograd.set_detect_anomaly(False)
            if torch.are_deterministic_algorithms_enabled():
                torch.use_deterministic_algorithms(False)
            torch.seed()
