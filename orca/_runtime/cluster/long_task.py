"""The executor's side of a long task: the task holds a slot, and starts a child process.

Spark reuses its Python processes. A rank or a Ray node takes over stdout and may exit at any time,
so it gets a process of its own. That process ends when the task does, for whatever reason.
"""

import abc
import contextlib
import importlib
import importlib.util
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from orca._runtime.cluster import memory, shipping
from orca._runtime.cluster.connections import SignedLink
from orca._runtime.cluster.environment import usable_cpus

_CONNECT_SECONDS = 10
# The address space that threads and their heaps take, once the packages are loaded.
_SPARE_ADDRESSES = 1 << 30
# A process writes this to its task last, once it has connected to the driver.
_CONNECTED = b"\0"
_PROGRAM = f"""{shipping.BARE}
import sys
sys.path[:], content, *given = marshal.load(sys.stdin.buffer)
unpack(content).live(*given)
"""


@dataclass(frozen=True)
class Arrival:
    """The first message from a task's process to the driver, which says where the process runs."""

    # Processes with the same host can share memory. Those with the same executor run on one.
    host: str
    executor: str
    address: str
    pid: int
    cpus: int
    has_gpu: bool


class Role(abc.ABC):
    """The work that a task's process does once the driver has accepted its connection."""

    # The packages that an executor must have for it.
    packages: ClassVar[tuple[str, ...]]

    @abc.abstractmethod
    def play(self, link: SignedLink, arrival: Arrival) -> None:
        """Do the work until the driver disconnects."""


@dataclass(frozen=True)
class RankLaunchSpec:
    """Tells a task's process how to connect to the driver, and which role to run."""

    address: tuple[str, int]
    token: bytes = field(repr=False)
    role: Role
    gpus: int

    def live(self, executor: str, assigned: list[str], log: int) -> None:
        """Connect to the driver and run the role. Errors before connecting go to stderr.

        Args:
            executor: A name that only the tasks of this executor have.
            assigned: The GPUs that Spark has given to the task.
            log: The descriptor of the executor's log.
        """
        threading.Thread(target=_end_with_the_task, daemon=True).start()
        gpus = assigned[: self.gpus]
        if gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(_device_of, gpus))
        _require(self.role.packages)
        link = self._connect()
        os.write(2, _CONNECTED)
        os.dup2(log, 2)
        os.close(log)
        try:
            host = f"{memory.machine()} {socket.gethostname()} {os.stat('/tmp').st_dev}"
            address = link.end.getsockname()[0]
            arrival = Arrival(
                host, f"{host} {executor}", address, os.getpid(), usable_cpus(), bool(gpus)
            )
            link.send(arrival)
            if link.receive() == (True,):  # Otherwise the driver does not need this process.
                self.role.play(link, arrival)
        except ConnectionError:
            pass  # The driver gave up on this process before it began.
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def _connect(self) -> SignedLink:
        try:
            end = socket.create_connection(self.address, _CONNECT_SECONDS)
            link = SignedLink(end, self.token, is_driver=False)
        except OSError as error:
            sys.exit(
                f"A worker on {socket.gethostname()} cannot reach the driver at "
                f"{self.address[0]}:{self.address[1]} ({error}). Let the executors reach the "
                "driver on any TCP port from 1024 up."
            )
        end.settimeout(None)
        return link


def _device_of(address: str) -> str:
    """Return CUDA's name for a GPU. Spark's addresses are indices into the visible devices."""
    shown = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if shown != [""] and address.isdigit() and int(address) < len(shown):
        return shown[int(address)]
    return address


def _require(packages: tuple[str, ...]) -> None:
    """Exit with the reason if a package is missing, or has too little address space to work in."""
    for name in packages:
        if importlib.util.find_spec(name) is None:
            other = ', or pass backend="spark"' if name == "ray" else ""
            sys.exit(f"Spark's executors lack {name}. Install it there{other}.")
    if memory.free_addresses() is None:
        return
    free = 0
    with contextlib.suppress(Exception):  # Each library fails in its own way.
        if (memory.free_addresses() or 0) >= _SPARE_ADDRESSES:  # Some would hang in less.
            for name in packages:
                importlib.import_module(name)
            free = memory.free_addresses() or 0
    if free < _SPARE_ADDRESSES:
        sys.exit(f"A task's address space is too small for {' and '.join(packages)}.")


def end_with_its_children() -> None:
    """Kill the calling process, which a task started, and the rest of its process group."""
    os.killpg(0, signal.SIGKILL)


def _end_with_the_task() -> None:
    os.read(0, 1)
    end_with_its_children()


def task_for(launch_spec: RankLaunchSpec) -> Callable[[object], Iterator[None]]:
    """Return the function that Spark runs in each task. That function imports nothing from orca."""
    program = _PROGRAM
    connected = _CONNECTED
    content = shipping.pack_bare(launch_spec)

    def hold(_: object) -> Iterator[None]:
        import marshal
        import subprocess

        from pyspark import SparkFiles, TaskContext

        context = TaskContext.get()
        gpu = context.resources().get("gpu") if context else None
        log = os.dup(2)
        executor = os.path.abspath(SparkFiles.getRootDirectory())  # On a cluster it is ".".
        given = executor, list(gpu.addresses) if gpu else [], log
        with subprocess.Popen(
            [sys.executable, "-u", "-c", program],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=subprocess.PIPE,
            pass_fds=[log],
            start_new_session=True,
        ) as process:
            try:
                assert process.stdin is not None and process.stderr is not None
                process.stdin.write(marshal.dumps((list(map(str, sys.path)), content, *given)))
                process.stdin.flush()
                said = process.stderr.read()
                process.wait()
            finally:
                os.close(log)
                # Kill its children too. A group's id is not reused while the group has members.
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
        if connected not in said:
            lines = said.decode(errors="replace").strip().splitlines()
            reason = lines[-1] if lines else f"A task's process ended with {process.returncode}."
            raise RuntimeError(f"\norca.errors.ClusterError: {reason}")
        return iter(())

    return hold
