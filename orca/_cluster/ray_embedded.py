"""Ray on the driver's machine: on loopback, with a token, and contacting nothing outside."""

import contextlib
import logging
import os
import secrets
import shutil
import site
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from unittest import mock

import psutil

from orca._cluster import environment, janitor

NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "nowhere"}
# Processes that would only report usage, autoscale and forward logs, at a second's start each.
_UNUSED = ("start_api_server", "start_monitor", "start_log_monitor")
_TOKEN = secrets.token_hex(32)


def secure(stack: contextlib.ExitStack) -> dict[str, str]:
    """Turn Ray's token on, without a file in the user's home, and return the variables for it."""
    wanted = {}
    if not (
        os.environ.get("RAY_AUTH_TOKEN_PATH") or Path("~/.ray/auth_token").expanduser().exists()
    ):
        wanted["RAY_AUTH_TOKEN"] = _TOKEN
    elif "RAY_AUTH_TOKEN" not in os.environ:
        file = os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")
        wanted["RAY_AUTH_TOKEN"] = Path(file).expanduser().read_text().strip()
    if "ray" not in sys.modules:  # Ray reads this at import. From 2.61 it is the default.
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    stack.enter_context(environment.variables(environment.unless_set(wanted)))
    return {
        key: os.environ[key] for key in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN") if key in os.environ
    }


def private_home(stack: contextlib.ExitStack) -> dict[str, str]:
    """Return the variables that give a head node a HOME of its own.

    A head asks cloud metadata addresses where it is running, unless its HOME has this file.
    """
    home = tempfile.mkdtemp(prefix="orca-", dir="/tmp")  # Short, as it holds Unix sockets.
    stack.callback(shutil.rmtree, home, ignore_errors=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": home, "PYTHONUSERBASE": site.getuserbase(), **NO_REPORTS}


def start(cores: int, stack: contextlib.ExitStack) -> str:
    """Start Ray, leave on ``stack`` what stops it, and return its private folder."""
    secure(stack)
    users_home = os.path.expanduser("~")
    head = private_home(stack)
    import ray
    from ray._private import node, ray_constants

    start_raylet = node.Node.start_raylet

    def start_raylet_at_home(*arguments: object, **keywords: object) -> None:
        # Workers inherit this. A runtime_env would cost each of them one more start of Python.
        with environment.variables({"HOME": users_home}):
            start_raylet(*arguments, **keywords)

    def initialise() -> None:
        wanted = {
            **head,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: use 127.0.0.1.
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            # At Ray's low priority, any busy process would starve one rank and so stall them all.
            "RAY_worker_niceness": "0",
        }
        # The import has read two of these variables already.
        with (
            environment.variables(wanted),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False, create=True),
            mock.patch.multiple(node.Node, create=True, **dict.fromkeys(_UNUSED, mock.DEFAULT)),
            mock.patch.object(node.Node, "start_raylet", start_raylet_at_home),
            _sparing_spark_connections(),
        ):
            ray.init(
                address="local",
                num_cpus=cores,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                # Nothing reads the metrics, and Ray would send them through any http_proxy.
                _system_config={"enable_metrics_collection": False},
                _temp_dir=os.path.join(head["HOME"], "r"),  # Ray opens this folder to all users.
            )

    stack.enter_context(_reaping(head["HOME"]))
    stack.callback(ray.shutdown)
    _on_lasting_thread(initialise)
    stack.enter_context(janitor.watching(head["HOME"]))
    return head["HOME"]


def _sparing_spark_connections() -> contextlib.AbstractContextManager[object]:
    """Ray forks, and in the child py4j would shut the sockets of the parent's other threads."""
    py4j = sys.modules.get("py4j.clientserver")
    if py4j is None:
        return contextlib.nullcontext()
    parent, shut = os.getpid(), py4j.quiet_shutdown
    return mock.patch.object(py4j, "quiet_shutdown", lambda s: os.getpid() == parent and shut(s))


@contextlib.contextmanager
def _reaping(folder: str) -> Iterator[None]:
    """End what Ray leaves running for a while after its shutdown: its agents and workers."""
    try:
        yield
    finally:
        left = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                files = (file.path for file in process.open_files())
                ours = process.pid != os.getpid() and process.name().startswith("ray::")
                if ours and any(path.startswith(folder + os.sep) for path in files):
                    process.kill()
                    left.append(process)
        psutil.wait_procs(left, timeout=0.5)


def _on_lasting_thread(action: Callable[[], object]) -> None:
    """Ray's processes die with the thread that started them, so that must not be a pool's."""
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
