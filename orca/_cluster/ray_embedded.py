"""Ray on the driver's machine: on loopback, with a token, and contacting nothing outside."""

import contextlib
import importlib.metadata
import logging
import os
import secrets
import shutil
import site
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import psutil

from orca._cluster import environment, janitor, patches, spark_session
from orca._log import logger

NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "nowhere"}
_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: use 127.0.0.1.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # At Ray's low priority, any busy process would starve one rank and so stall them all.
    "RAY_worker_niceness": "0",
}
_TOKEN = secrets.token_hex(32)


def secure(stack: contextlib.ExitStack) -> dict[str, str]:
    """Turn Ray's token on, without a file in the user's home, and return the variables for it."""
    if spark_session.release(version := importlib.metadata.version("ray")) < (2, 52):
        logger.warning(
            f"Ray {version} has no token, so anyone who can reach its ports can run code. Ray 2.52 "
            'has one, and backend="spark" and "local" need no Ray.'
        )
        return {}
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    file = Path(named or "~/.ray/auth_token").expanduser()
    if "RAY_AUTH_TOKEN" not in os.environ:
        token = file.read_text().strip() if named or file.exists() else _TOKEN
        stack.enter_context(environment.variables({"RAY_AUTH_TOKEN": token}))
    if "ray" not in sys.modules:  # Ray reads this at import. From 2.61 it is the default.
        os.environ.setdefault("RAY_AUTH_MODE", "token")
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

    def initialise() -> None:
        with environment.variables(head | _SETTINGS), patches.embedded_ray(users_home):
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

    stack.callback(_reap, head["HOME"])
    stack.callback(ray.shutdown)
    _on_lasting_thread(initialise)
    stack.enter_context(janitor.watching(head["HOME"]))
    return head["HOME"]


def _reap(folder: str) -> None:
    """End what Ray leaves running for a while after its shutdown: its agents and workers."""
    left = []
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
