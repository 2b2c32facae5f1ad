"""The process that imports torch once and forks the ranks.

It is not a fork of the driver, and never imports the user's script. So it inherits no Spark or CUDA
threads, and a script needs no ``__main__`` guard. It kills everything that it started once the
driver exits, for whatever reason.
"""

import contextlib
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from typing import NoReturn

from orca._workers.backends.link import Link
from orca._workers.backends.rank import serve
from orca._workers.backends.worker_process import import_worker


def main(descriptor: int, driver: int, folder: str) -> None:
    """Fork a rank for each socket that the driver sends, until the driver is gone."""
    ranks: set[int] = set()
    try:
        with contextlib.suppress(Exception):  # A rank's first job then tells the driver why.
            import_worker()
            _import_compiler()
        control = socket.socket(fileno=descriptor)
        while os.getppid() == driver:
            _reap(ranks)
            if select.select([control], [], [], 0.2)[0]:
                _, descriptors, *_ = socket.recv_fds(control, 1, 3)
                if not descriptors:
                    break
                if (pid := os.fork()) == 0:
                    control.close()
                    _live(*descriptors)
                with contextlib.suppress(OSError):
                    os.setpgid(pid, pid)
                ranks.add(pid)
                for each in descriptors:
                    os.close(each)
    finally:
        for pid in ranks:
            _kill_group(pid)
            os.waitpid(pid, 0)
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _import_compiler() -> None:
    """Make an optimizer. The first one imports torch's compiler, which the ranks then inherit."""
    import torch

    # Should the import ask for GPUs, this way of asking leaves CUDA usable after a fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    torch.optim.SGD([torch.empty(0)])


def _reap(ranks: set[int]) -> None:
    for pid in list(ranks):
        reaped, _ = os.waitpid(pid, os.WNOHANG)
        if reaped:
            ranks.remove(pid)
            _kill_group(pid)


def _kill_group(pid: int) -> None:
    """Kill a rank's process group, which includes its DataLoader processes.

    This is safe after the rank has exited, as a group's id is not reused while it has members.
    """
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def _live(descriptor: int, stdout: int, stderr: int) -> NoReturn:
    """Run a forked rank with the driver's current environment, path, folder and arguments.

    Jobs run on the main thread.
    """
    try:
        import numpy as np
        import torch

        for given, standard in ((stdout, 1), (stderr, 2)):
            os.dup2(given, standard)
            os.close(given)
        os.set_inheritable(descriptor, False)
        link = Link(socket.socket(fileno=descriptor))
        link.send(os.getpid())
        environment, sys.path[:], folder, sys.argv[:] = link.receive()
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        torch.seed()  # Or all forks would draw the same numbers.
        np.random.seed()
        link.send()
        serve(link)
    except ConnectionError:
        pass  # The driver gave up on this rank before it began.
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
