"""The back end that runs each rank as a process on this machine."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time

import psutil
import torch

from orca._model.settings import Recipe, Settings
from orca._runtime.cluster.environment import usable_cpus
from orca._runtime.cluster.runtime import RUNTIME
from orca._runtime.placement import Placement
from orca._training.protocol import Emit
from orca._workers.backends.base import GroupSize, WorkerLost, later
from orca._workers.backends.link import Link
from orca._workers.backends.linked import Linked

# An idle fork server stays this long, as importing torch is most of the startup time.
_WARM_SECONDS = 30.0
# A released rank that still runs after this long is stuck, and is killed.
_KILL_SECONDS = 10.0
_PROGRAM = """
import sys
descriptor, driver, folder, *sys.path[:] = sys.argv[1:]
from orca._workers.backends.local.fork_server import main
main(int(descriptor), int(driver), folder)
"""


class _ForkServer:
    """The driver's side of the process that forks the ranks."""

    def __init__(self) -> None:
        self.folder = ""
        self._process: subprocess.Popen[bytes] | None = None
        self._users: set[LocalProcesses] = set()
        self._idle_since = 0.0
        self._lock = threading.RLock()

    def fork(self, user: "LocalProcesses", output: list[int]) -> socket.socket:
        """Start a rank whose stdout and stderr are ``output``, and return a socket to it."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            self._users.add(user)
            near, far = socket.socketpair()
            with far, contextlib.suppress(OSError):  # The link then shows that no rank came.
                socket.send_fds(self._control, [b"r"], [far.fileno(), *output])
            return near

    def _start(self) -> None:
        if not (self._users and os.path.isdir(self.folder)):
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder = tempfile.mkdtemp(prefix="orca-")
        self._control, far = socket.socketpair()
        RUNTIME.on_stop(self.stop)
        arguments = [str(far.fileno()), str(os.getpid()), self.folder, *map(str, sys.path)]
        with far:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[far.fileno()],
                start_new_session=True,  # Ctrl-C is for the driver to act on.
            )

    def leave(self, user: "LocalProcesses") -> None:
        """Record that a group no longer needs the server, which stops after a time unused."""
        self._users.discard(user)
        self._idle_since = time.monotonic()
        later(_WARM_SECONDS, self._expire)

    def _expire(self) -> None:
        with self._lock:
            if not self._users and time.monotonic() >= self._idle_since + _WARM_SECONDS:
                self.stop()

    def stop(self) -> None:
        """Stop the fork server and all its ranks."""
        with self._lock:
            for user in list(self._users):
                user.end(force=True)
            process = self._process
            self._process = None
            if process is not None:
                Link(self._control).close()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                process.kill()  # It may still be importing.
                process.wait()
                shutil.rmtree(self.folder, ignore_errors=True)


_FORK_SERVER = _ForkServer()


class LocalProcesses(Linked):
    """Runs each rank in a local process, forked from a server that has already imported torch."""

    # Whether their output goes through the driver, which marks each line with its rank.
    relays_output = True

    def __init__(self, recipe: Recipe, settings: Settings) -> None:
        super().__init__(recipe, settings)
        self._processes: list[psutil.Process] = []
        if settings.per_gpu and (gpus := torch.cuda.device_count()):
            self.fit_to([gpus])

    def launch(self, session: object, emit: Emit) -> list[Placement]:
        """Start the processes, each with a GPU if there are any."""
        count = self.count()
        settings = self.settings
        gpus = 0 if settings.device == "cpu" else torch.cuda.device_count()
        self.full = GroupSize(count, bool(gpus))
        if gpus < count and (gpus or settings.device == "cuda"):
            lack = f"{count} workers need {count} GPUs, but this machine has {gpus}."
            if self.settles_for(gpus, lack, lacks_gpus=True):
                count = gpus
            else:
                self.give_up_gpus(lack)
                gpus = 0
        try:
            self._start(count)
        except BaseException:
            self.end(force=True)
            raise
        cpus = usable_cpus()
        cores = min(RUNTIME.options.cores or cpus, cpus)
        return [
            Placement(
                rank,
                ("here",) * count,
                cores=cores,
                gpu=settings.first_gpu + rank if gpus else None,
                spin=count <= cpus,
            )
            for rank in range(count)
        ]

    def _start(self, count: int) -> None:
        settings = self.settings
        with open(os.devnull, "wb") as nowhere:
            output = [1, 2] if settings.log_to_driver else [nowhere.fileno()] * 2
            for _ in range(count):
                self._links.append(Link(_FORK_SERVER.fork(self, output)))
        self.folder = _FORK_SERVER.folder
        for rank, link in enumerate(self._links):
            with self._reaching(rank):
                link.end.settimeout(max(settings.timeout, 60))
                try:
                    self._processes.append(psutil.Process(*link.receive()))
                except psutil.Error:
                    raise WorkerLost(rank, self._fate(rank)) from None
                link.send(dict(os.environ), sys.path, os.getcwd(), sys.argv)
                link.receive()
                link.end.settimeout(settings.timeout)
                if self.relays_output:
                    link.send("enlist", rank, settings.log_level, settings.log_to_driver)

    def _fate(self, rank: int) -> str:
        started = rank < len(self._processes)
        return f"(pid {self._processes[rank].pid}) died" if started else "could not start"

    def _is_running(self, rank: int) -> bool:
        """Check the process itself, as a DataLoader's children keep a dead rank's socket open."""
        return bool(self._processes[rank].is_running())

    def end(self, force: bool = False) -> None:
        """Close the connections, which makes the processes exit. ``force`` kills them at once."""
        if self.ended:
            return
        self.ended = True
        if force:
            self._kill()
        else:
            later(_KILL_SECONDS, self._kill)
        for link in self._links:
            link.close()
        _FORK_SERVER.leave(self)

    def _kill(self) -> None:
        for process in self._processes:
            with contextlib.suppress(psutil.Error):  # psutil never signals a reused process id.
                process.kill()
