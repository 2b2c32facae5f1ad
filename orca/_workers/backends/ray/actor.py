"""The code that runs in a Ray actor. One actor may serve several groups in turn."""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle

from orca._training.protocol import Event
from orca._workers.backends.worker_process import WorkerProcess

# A job that is told to stop gets this long before its process exits instead.
_GRACE_SECONDS = 1.0
_POLL_SECONDS = 30.0


@dataclass(frozen=True)
class _MainThreadCall(Event):
    """An action that a job asks the main thread to run. This event never leaves the process."""

    action: Callable[[], object]
    outcome: Future[object]


class ActorProcess(WorkerProcess):
    """The WorkerProcess in a Ray actor. Ray calls it on the main thread, so jobs run on another."""

    def __init__(self, sealed: bool) -> None:
        """If ``sealed``, job arguments arrive and reports leave as pickled bytes."""
        super().__init__()
        self._sealed = sealed
        self._thread = ThreadPoolExecutor(1, "orca-job")
        self._job: Future[None] | None = None
        self._environment = dict(os.environ)
        self._signal = signal.signal
        # Some modules set a signal handler on import, which only the main thread may do.
        signal.signal = self._set_handler  # type: ignore[assignment]

    def _set_handler(self, *arguments: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            return self._signal(*arguments)
        self.emit(main_call := _MainThreadCall(lambda: self._signal(*arguments), Future()))
        return main_call.outcome.result(_POLL_SECONDS)

    def poll(self, seconds: float) -> Any:
        """Run the actions that the job queued for the main thread, and report its other events."""
        report = super().poll(seconds)
        for main_call in (each for each in report.events if isinstance(each, _MainThreadCall)):
            try:
                main_call.outcome.set_result(main_call.action())
            except Exception as error:
                main_call.outcome.set_exception(error)
        report = replace(
            report, events=[e for e in report.events if not isinstance(e, _MainThreadCall)]
        )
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
