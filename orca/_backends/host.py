"""A worker in a process of its own: jobs run on one thread, and the driver polls on another.

A poll that returns is the heartbeat, so a slow job is not mistaken for a dead worker.
"""

import contextlib
import ctypes
import functools
import gc
import logging
import os
import pickle
import queue
import re
import socket
import sys
import threading
import traceback
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import cloudpickle

from orca._protocol import Done, Failed, Printed, Saved
from orca.errors import ClusterError

# A job that is told to stop gets this long before its process exits instead.
_GRACE_SECONDS = 1.0
# M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD.
_MALLOC = {-1: 256 << 20, -2: 64 << 20, -3: 32 << 20}
_PEER_LOST = re.compile(
    r"PeerLostError|Another worker on this host|Connection (closed|reset) by peer|Broken pipe"
    r"|DistNetworkError|DistStoreError|ncclRemoteError|gloo/transport"
)


class _Lines:
    """Stands in for stdout or stderr, and hands each line to the driver."""

    def __init__(self, host: "Host", stream: Any, stderr: bool) -> None:
        self._host, self._stream, self._stderr = host, stream, stderr
        self._partial = ""

    def write(self, text: str) -> int:
        *lines, partial = (self._partial + text).split("\n")
        self._partial = partial.rpartition("\r")[2]
        for line in lines if self._host.forwarding else ():
            self._host.emit(Printed(self._host.rank, line.rpartition("\r")[2], self._stderr))
        if not self._host.forwarding:
            self._stream.write(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Host:
    """Serves one group after another. It imports torch only once it has a job."""

    def __init__(self) -> None:
        self.rank, self.forwarding = 0, False
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # One snapshot at most waits for the driver, however slowly that writes its files.
        self._room = threading.Semaphore()
        self._thread = ThreadPoolExecutor(1, "orca-job")
        self._job: Future[None] | None = None
        self._worker: Any = None
        self._listener: socket.socket | None = None
        self._environment = dict(os.environ)
        self._pid = os.getpid()
        sys.stdout, sys.stderr = _Lines(self, sys.stdout, False), _Lines(self, sys.stderr, True)
        logging.getLogger().addHandler(handler := logging.StreamHandler(sys.stderr))
        handler.setFormatter(logging.Formatter("%(levelname)s %(name)s: %(message)s"))

    def enlist(self, rank: int, log_level: int | str, forwarding: bool, folder: str | None) -> None:
        """Become a rank, in the driver's working folder if that is on this machine."""
        self.rank, self.forwarding = rank, forwarding
        logging.getLogger().setLevel(log_level)
        if folder is not None:
            os.chdir(folder)

    def listen(self, address: str) -> int:
        """Return a port where the ranks can meet."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family, backlog=4096)
        return int(self._listener.getsockname()[1])

    def emit(self, event: Any) -> None:
        """Queue an event for the driver."""
        if os.getpid() == self._pid:  # Not in a DataLoader's forked process.
            if isinstance(event, Saved):
                self._room.acquire()
            self._events.put(event)

    def submit(self, job: bytes, own: list[Any], seconds: float) -> tuple[list[Any], Any, int]:
        """Start a pickled ``(method, keywords)`` of the worker, and poll."""
        self._job = self._thread.submit(self._run, job, own)
        return self.poll(seconds)

    def _run(self, job: bytes, own: list[Any]) -> None:
        try:
            try:
                if self._worker is None:
                    self._worker = _import_worker()(self.emit, self._listener)
                method, keywords = pickle.loads(job)
            except ModuleNotFoundError as error:
                raise ClusterError(
                    f"The worker on {socket.gethostname()} lacks the module {error.name!r}. "
                    "Install it on every machine that runs workers."
                ) from error
            self.emit(Done(cloudpickle.dumps(getattr(self._worker, method)(*own, **keywords))))
        except BaseException as error:
            self.emit(describe(error))
            if self._worker is not None:
                self._worker.interrupt()

    def poll(self, seconds: float) -> tuple[list[Any], Any, int]:
        """Return the events so far, what the job waits on if anything, and the rows received."""
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=seconds))
            while len(events) < 10_000:
                events.append(self._events.get_nowait())
        if any(isinstance(event, Saved) for event in events):
            self._room.release()
        worker = self._worker
        collective = worker and worker.collective
        return events, collective and collective.waiting_on, worker.received() if worker else 0

    def finish(self) -> None:
        """Tell a job that serves Spark's tasks that they are done."""
        self._worker.finished.set()

    def reset(self) -> None:
        """Drop the worker and all that it holds, or exit if that cannot be done at once."""
        if self._worker is not None:
            self._worker.interrupt()
        self._room.release()
        if self._job is not None and wait([self._job], _GRACE_SECONDS).not_done:
            os._exit(0)
        try:
            self._thread.submit(self._clear).result(10 * _GRACE_SECONDS)
        except Exception:
            os._exit(0)
        self._events, self._room = queue.SimpleQueue(), threading.Semaphore()

    def _clear(self) -> None:
        worker, self._worker, self.forwarding = self._worker, None, False
        if self._listener is not None:
            self._listener.close()
            self._listener = None
        if worker is not None:
            worker.close()
            _reset_torch()
        del worker
        gc.collect()
        os.environ.clear()
        os.environ.update(self._environment)


@functools.cache
def _import_worker() -> Any:
    """Import the engine, and tune a process that does nothing but train."""
    gc.disable()  # Imports make objects that last, and visiting them is a quarter of the time.
    try:
        import torch._dynamo  # noqa: F401  # Every optimizer imports it.

        from orca._worker import Worker
    finally:
        gc.freeze()
        gc.enable()
    # Each step frees and allocates the same tensors. By default glibc hands their pages back to
    # the system in between, and takes a page fault for each.
    with contextlib.suppress(AttributeError, OSError):
        for setting, value in _MALLOC.items():
            ctypes.CDLL(None).mallopt(setting, value)
    return Worker


def _reset_torch() -> None:
    import torch

    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    torch.autograd.set_detect_anomaly(False)
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)
    torch.seed()


def describe(error: BaseException) -> Failed:
    """Return an exception in a form that always reaches the driver."""
    if "finished reduction in the prior iteration" in str(error):
        error.add_note('Pass ddp_options={"find_unused_parameters": True} to the estimator.')
    summary = f"{type(error).__name__}: {error}"
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = None
    secondary = isinstance(error, RuntimeError) and bool(_PEER_LOST.search(summary))
    return Failed(summary, "".join(traceback.format_exception(error)), pickled, secondary)
