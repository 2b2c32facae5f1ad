"""Ends the processes that orca started, both when orca stops and when the driver is killed."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator

import psutil

# The watchdog's program. It uses psutil, which never signals a reused process id.
_PROGRAM = """
import contextlib, os, shutil, sys, time, psutil
folder, driver, *pids = sys.argv[1:]
processes, raylets, workers = [], [], set()
for pid in pids:
    with contextlib.suppress(psutil.Error):
        processes.append(process := psutil.Process(int(pid)))
        if process.name() == "raylet":
            raylets.append(process)
while os.getppid() == int(driver):
    # While a worker connects, only its parent shows whose it is. It would try for a minute.
    for raylet in raylets:
        with contextlib.suppress(psutil.Error):
            workers = {each for each in workers if each.is_running()} | set(raylet.children())
    time.sleep(0.25)
processes += workers
for process in processes:
    with contextlib.suppress(psutil.Error):
        process.kill()
psutil.wait_procs(processes, 1)
# A worker that is still starting has not noticed the loss, and would make the folder anew.
starting = [each for each in psutil.process_iter(["cmdline"]) if any(
    argument.startswith(f"--temp-dir={folder}/") for argument in each.info["cmdline"] or ())]
for process in starting:
    with contextlib.suppress(psutil.Error):
        process.kill()
psutil.wait_procs(starting, 1)
shutil.rmtree(folder, ignore_errors=True)
"""


def kill(processes: Iterable[psutil.Process]) -> None:
    """Kill those of the processes that are still there."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


@contextlib.contextmanager
def ending(process: subprocess.Popen) -> Iterator[None]:
    """Wait for a process that the block tells to exit, then kill it and any descendants left."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(process.pid)
            stack.callback(kill, [parent, *parent.children(recursive=True)])
        yield
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)


def started_for(folder: str) -> list[psutil.Process]:
    """Return this process's children whose commands name a folder, and their children."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if any(folder in argument for argument in child.cmdline()):
                found += [child, *child.children()]
    return found


@contextlib.contextmanager
def watching(folder: str) -> Iterator[None]:
    """Run a watchdog that cleans up if this process dies during the block.

    The watchdog kills the processes that were started for the folder, and removes the folder.
    Without it, Ray's agents spend a minute trying to report to a head that is gone.
    """
    pids = [str(each.pid) for each in started_for(folder)]
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM, folder, str(os.getpid()), *pids],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Out of reach of Ctrl-C, and of a signal to the whole job.
    ) as janitor:
        try:
            yield
        finally:
            janitor.kill()
