"""A worker in a process of its own: jobs run on one thread, and the driver polls on another.

A poll that returns is the heartbeat, so a slow job is not mistaken for a dead worker.
"""

import contextlib
import functools
import gc
import logging
import os
import pickle
import queue
import socket
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TextIO

import cloudpickle

from orca._runtime import allocator
from orca._training.protocol import Done, Event, Printed, Report, Saved
from orca._workers.backends import spawning
from orca._workers.backends.failures import describe
from orca.errors import ClusterError

if TYPE_CHECKING:
    from orca._workers.worker import Worker


class _Lines:
    """Replaces stdout or stderr, and sends each line to the driver while forwarding is on."""

    def __init__(self, host: "WorkerProcess", stream: TextIO, stderr: bool) -> None:
        self._host = host
        self._stream = stream
        self._stderr = stderr
        self._partial = ""
        self._pid = os.getpid()

    def write(self, text: str) -> int:
        # A forked child cannot reach the driver, and exits without flushing.
        if os.getpid() != self._pid:
            print(text, end="", file=self._stream, flush=True)
            return len(text)
        *lines, partial = (self._partial + text).split("\n")
        self._partial = partial.rpartition("\r")[2]
        for line in lines if self._host.forwarding else ():
            self._host.emit(Printed(self._host.rank, line.rpartition("\r")[2], self._stderr))
        if not self._host.forwarding:
            self._stream.write(text)
        return len(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


class WorkerProcess:
    """Runs jobs on a process's Worker, and queues their events for the driver.

    It does not import torch until it has a job.
    """

    def __init__(self) -> None:
        self.rank = 0
        self.forwarding = False
        self.worker: Worker | None = None
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        # One snapshot at most waits for the driver, however slowly that writes its files.
        self._room = threading.Semaphore()
        self._pid = os.getpid()

    def enlist(self, rank: int, log_level: int | str, forwarding: bool) -> None:
        """Set this process's rank, its log level, and whether its output goes to the driver."""
        self.rank = rank
        self.forwarding = forwarding
        logging.getLogger().setLevel(log_level)
        if not isinstance(sys.stdout, _Lines):
            sys.stdout = _Lines(self, sys.stdout, False)
            sys.stderr = _Lines(self, sys.stderr, True)
            logging.getLogger().addHandler(handler := logging.StreamHandler(sys.stderr))
            handler.setFormatter(logging.Formatter("%(levelname)s %(name)s: %(message)s"))

    def emit(self, event: Event) -> None:
        """Queue an event for the driver."""
        if os.getpid() == self._pid:  # Not in a DataLoader's forked process.
            if isinstance(event, Saved):
                self._room.acquire()
            self._events.put(event)

    def load_job(self, packed: bytes) -> Any:
        """Unpickle a job, which imports the user's modules."""
        return pickle.loads(packed)

    def run(self, packed: bytes, argument: Any, unpack: Callable[[Any], Any] | None = None) -> None:
        """Run a pickled job, and emit Done or Failed. ``unpack`` decodes a packed argument."""
        try:
            try:
                worker = self.worker = self.worker or import_worker()(self.emit)
                job = self.load_job(packed)
                argument = unpack(argument) if unpack else argument
            except ModuleNotFoundError as error:
                raise ClusterError(
                    f"The worker on {socket.gethostname()} lacks the module {error.name!r}. "
                    "Install it on every machine that runs workers."
                ) from error
            with worker.at_work():
                result = _Pickled(job.start(worker, argument)())
            self.emit(Done(result))
        except BaseException as error:
            self.emit(describe(error))
            if self.worker is not None:
                self.worker.give_up()

    def poll(self, seconds: float) -> Report:
        """Return a report of the queued events, waiting up to ``seconds`` for the first."""
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=seconds))
            while len(events) < 10_000:
                events.append(self._events.get_nowait())
        if any(isinstance(event, Saved) for event in events):
            self._room.release()
        if (worker := self.worker) is None:
            return Report(events)
        return Report(events, worker.collective.waiting_on, worker.received)

    def finish(self) -> None:
        """Tell a job that serves Spark's tasks that they are done."""
        if self.worker is not None:
            self.worker.finished.set()

    def answer(self, stop: bool) -> None:
        """Give the running job the driver's answer on whether to stop."""
        if self.worker is not None:
            self.worker.answers.put(stop)

    def interrupt(self) -> None:
        """Have the job stop waiting for the other ranks, and for the driver."""
        if self.worker is not None:
            self.worker.interrupt()
        self._room.release()

    def clear(self) -> None:
        """Drop the worker and all that it holds. Call this on the thread that runs the jobs."""
        worker = self.worker
        self.worker = None
        self.forwarding = False
        if worker is not None:
            worker.close()
        del worker
        gc.collect()
        self._events = queue.SimpleQueue()
        self._room = threading.Semaphore()


class _Pickled:
    """A job's result, pickled early so that a pickling error counts as a failure of that job."""

    def __init__(self, value: object) -> None:
        self._content = cloudpickle.dumps(value)

    def __reduce__(self) -> tuple[object, ...]:
        return pickle.loads, (self._content,)


@functools.cache
def import_worker() -> type["Worker"]:
    """Import and return the Worker class, and tune this process for training alone."""
    # Imports create long-lived objects, and scanning them takes a quarter of the time.
    gc.disable()
    try:
        import orca._workers.jobs.calls  # noqa: F401
        from orca._workers.worker import Worker

        spawning.send_code_along()
    finally:
        gc.freeze()
        gc.enable()
    allocator.keep_freed_memory(True)  # Each step frees and allocates the same tensors.
    return Worker
