"""What runs on an executor: a task that holds a slot, and the rank that it starts beside it.

Spark reuses its Python processes, so the rank, which takes over stdout and exits as it likes, gets
one of its own. It ends when the task does, however that goes.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from orca._backends.host import import_worker
from orca._backends.link import SignedLink
from orca._backends.rank import serve
from orca._cluster import memory, shipping
from orca._cluster.environment import usable_cpus

_CONNECT_SECONDS = 10
_PROGRAM = f"""{shipping.BARE}
import sys
sys.path[:], content, *given = marshal.load(sys.stdin.buffer)
unpack(content).live(*given)
"""


@dataclass(frozen=True)
class Arrival:
    """What a rank tells the driver of itself."""

    # Names that ranks share if they can share memory, and if they are on one executor.
    host: str
    executor: str
    address: str
    pid: int
    cpus: int
    has_gpu: bool


@dataclass(frozen=True)
class Summons:
    """Where the driver waits for its ranks."""

    address: tuple[str, int]
    token: bytes = field(repr=False)
    wants_gpu: bool
    folder: str | None

    def live(self, executor: str, gpus: list[str], complaints: int) -> None:
        """Be a rank. What keeps it from the driver is written to a descriptor."""
        threading.Thread(target=_end_with_the_task, daemon=True).start()
        if self.wants_gpu and gpus:  # Spark's addresses count within those that it can see.
            shown = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            indexed = shown != [""] and gpus[0].isdigit() and int(gpus[0]) < len(shown)
            os.environ["CUDA_VISIBLE_DEVICES"] = shown[int(gpus[0])] if indexed else gpus[0]
        if self.folder is not None:
            os.chdir(self.folder)
        try:
            end = socket.create_connection(self.address, _CONNECT_SECONDS)
            link = SignedLink(end, self.token, is_driver=False)
        except OSError as error:
            sys.exit(
                f"A worker on {socket.gethostname()} cannot reach the driver at "
                f"{self.address[0]}:{self.address[1]} ({error}). Let the executors reach the "
                "driver on any TCP port from 1024 up."
            )
        os.dup2(complaints, 2)  # From here on, that is the executor's log.
        os.close(complaints)
        try:
            end.settimeout(None)
            host = f"{memory.machine()} {socket.gethostname()} {os.stat('/tmp').st_dev}"
            where = end.getsockname()[0], os.getpid(), usable_cpus()
            link.send(Arrival(host, f"{host} {executor}", *where, self.wants_gpu and bool(gpus)))
            if link.receive() == (True,):  # Or the group has no use for it.
                with contextlib.suppress(Exception):  # Its first job then tells the driver why.
                    import_worker()
                serve(link)
        except ConnectionError:
            pass  # The driver gave up on this rank before it began.
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)


def _end_with_the_task() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def task_for(summons: Summons) -> Callable[[Any], Iterator[None]]:
    """Return the function of Spark's tasks. It imports nothing of orca's."""
    program, content = _PROGRAM, shipping.pack_bare(summons)

    def hold(_: Any) -> Iterator[None]:
        import marshal
        import subprocess

        from pyspark import SparkFiles, TaskContext

        context = TaskContext.get()
        gpu = context.resources().get("gpu") if context else None
        log, pipe = os.dup(2), subprocess.PIPE
        given = SparkFiles.getRootDirectory(), list(gpu.addresses) if gpu else [], log
        options: dict[str, Any] = {"stdin": pipe, "stdout": log, "stderr": pipe, "pass_fds": [log]}
        command = [sys.executable, "-u", "-c", program]
        with subprocess.Popen(command, start_new_session=True, **options) as rank:
            try:
                assert rank.stdin is not None and rank.stderr is not None
                rank.stdin.write(marshal.dumps((list(map(str, sys.path)), content, *given)))
                rank.stdin.flush()
                said = rank.stderr.read().decode(errors="replace").strip()
                ended = os.waitid(os.P_PID, rank.pid, os.WEXITED | os.WNOWAIT)
            finally:  # With its DataLoaders' processes. Until it is reaped, the id is its own.
                os.close(log)
                with contextlib.suppress(OSError):
                    os.killpg(rank.pid, signal.SIGKILL)
        if said and ended and ended.si_status == 1:
            raise RuntimeError(f"\norca.errors.ClusterError: {said.splitlines()[-1]}")
        return iter(())

    return hold
