"""Starts Ray on the driver's machine, either alone on loopback or as the head of a cluster.

This Ray contacts no outside service.
"""

import contextlib
import logging
import os
import shutil
import site
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path

import psutil

from orca._runtime.cluster import environment, janitor, patches
from orca.errors import ClusterError

NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "nowhere"}
# For each node that orca starts, on whichever machine.
NODE_SETTINGS = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # At Ray's low priority, any busy process would starve one rank and so stall them all.
    "RAY_worker_niceness": "0",
    **NO_REPORTS,
}
# An option of ``ray start``. The agent of Ray 2.52 runs anyone's jobs at this port, but goes on
# without that server if the port cannot be bound.
NO_JOB_AGENT = "--dashboard-agent-listen-port=-1"
# Despite its name, Ray uses 127.0.0.1 on any system where this is "0".
ON_NETWORK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def _private_home(stack: contextlib.ExitStack) -> dict[str, str]:
    """Return the variables that give a head node a HOME of its own.

    A head asks cloud metadata addresses where it is running, unless its HOME has this file.
    """
    home = tempfile.mkdtemp(prefix="orca-", dir="/tmp")  # Short, as it holds Unix sockets.
    stack.callback(shutil.rmtree, home, ignore_errors=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}


def start(cores: int, stack: contextlib.ExitStack) -> str:
    """Start Ray on loopback, push its cleanup onto ``stack``, and return its private folder."""
    folder, _ = _start(stack, {"num_cpus": cores}, on_network=False)
    return folder


def start_head(host: str, stack: contextlib.ExitStack) -> str:
    """Start a head that runs no worker, and return the address at which nodes join it."""
    options = {"num_cpus": 0, "num_gpus": 0, "_memory": 0, "_node_ip_address": host}
    try:
        _, address = _start(stack, options, on_network=True)
    except Exception as error:
        raise ClusterError(
            f"Ray's head did not start on the driver, at {host}: {error} Check that "
            'spark.driver.host is an address of this machine, or pass backend="spark".'
        ) from error
    return address


def _start(
    stack: contextlib.ExitStack, options: Mapping[str, object], on_network: bool
) -> tuple[str, str]:
    import ray

    users_home = os.path.expanduser("~")
    private = _private_home(stack)
    folder = private["HOME"]
    variables = {**private, **NODE_SETTINGS, ON_NETWORK: str(int(on_network))}

    def initialise() -> None:
        with environment.variables(variables), patches.embedded_ray(users_home, on_network):
            ray.init(
                address="local",
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                # Nothing reads the metrics, and Ray would send them through any http_proxy.
                _system_config={"enable_metrics_collection": False},
                _temp_dir=os.path.join(folder, "r"),  # Ray opens this folder to all users.
                **options,
            )

    stack.callback(_shut_down, folder)
    _on_lasting_thread(initialise)
    stack.enter_context(janitor.watching(folder))
    return folder, ray.get_runtime_context().gcs_address


def _shut_down(folder: str) -> None:
    """Shut Ray down, and end what it leaves running for a while: its agents and workers."""
    import ray

    started = janitor.started_for(folder)
    try:
        ray.shutdown()
    finally:
        _reap(folder, started)


def _reap(folder: str, known: list[psutil.Process]) -> None:
    left = list(known)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            files = (file.path for file in process.open_files())
            ours = process.pid != os.getpid() and process.name().startswith("ray::")
            starting = f"--temp-dir={folder}/r" in process.cmdline()
            if starting or (ours and any(path.startswith(folder + os.sep) for path in files)):
                left.append(process)
    janitor.kill(left)
    psutil.wait_procs(left, timeout=0.5)


def _on_lasting_thread(action: Callable[[], object]) -> None:
    """Run ``action`` on a thread that never exits.

    Ray's processes die with the thread that started them, so a pool's thread will not do.
    """
    if threading.current_thread() is threading.main_thread():
        action()
        return
    done: Future[object] = Future()

    def run() -> None:
        try:
            done.set_result(action())
        except BaseException as error:
            done.set_exception(error)
        else:
            threading.Event().wait()

    threading.Thread(target=run, name="orca-ray", daemon=True).start()
    done.result()
