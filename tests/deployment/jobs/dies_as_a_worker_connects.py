"""Kills itself just as a new worker of Ray has changed its name, and prints that worker's id."""

import contextlib
import os
import signal

import psutil

from orca._runtime.cluster.runtime import RUNTIME

RUNTIME.ray()
import ray  # noqa: E402  (Ray reads orca's token as it is imported.)


def starting():
    with contextlib.suppress(psutil.Error):  # Some of Ray's helpers end meanwhile.
        workers = raylet.children()
        return [each for each in workers if "default_worker" in " ".join(each.cmdline())]


@ray.remote(num_cpus=0)
class Idle:
    pass


(raylet,) = (each for each in psutil.Process().children() if each.name() == "raylet")
actors = [Idle.remote() for _ in range(3)]
while not (workers := starting()):
    pass
while not workers[0].name().startswith("ray::"):
    pass
print(workers[0].pid, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
