"""The one Spark session and the one Ray of this process, and which of them orca must stop."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from orca._cluster import environment, ray_embedded, ray_on_spark, spark_session
from orca._cluster.spark_session import Options
from orca._log import logger
from orca.errors import ClusterError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class RayCluster:
    """The Ray cluster in use, as orca's own code sees it."""

    def __init__(self, folder: str | None, stack: contextlib.ExitStack) -> None:
        # The private folder of a Ray that orca embedded; None for any other.
        self.folder = folder
        self._stack = stack

    @staticmethod
    def nodes() -> list[dict[str, Any]]:
        """Return Ray's records of the nodes that can run workers."""
        import ray

        return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]

    def on_stop(self, callback: Callable[[], object]) -> None:
        """Have the context's stop call this, unless the user has shut this Ray down by then."""
        self._stack.callback(lambda: _ray_identity() and callback())


class Runtime:
    """Starts Spark and Ray when they are first needed."""

    def __init__(self) -> None:
        self.options = Options()
        self.pandas_read_backend = "spark"
        self._lock = threading.RLock()
        self._session: SparkSession | None = None
        self._own_session: SparkSession | None = None  # The same, if orca started it.
        self._ray: RayCluster | None = None
        self._ray_identity: tuple[str, str] | None = None
        self._ray_stack = contextlib.ExitStack()
        self._callbacks = contextlib.ExitStack()

    def configure(self, options: Options) -> None:
        """Take the arguments of ``init_orca_context``."""
        with self._lock:
            old, running = self.options, self._current_ray() is not None
            if running and options.ray_address not in (None, old.ray_address):
                raise ValueError("Ray is running. Call stop_orca_context() to change ray_address.")
            if self._own_session and spark_session.is_alive(self._own_session):
                if spark_session.settings_for(old) != spark_session.settings_for(options):
                    logger.warning(
                        "Spark is already running and keeps its settings. "
                        "Call stop_orca_context() first to change them."
                    )
            self.options = options

    def session(self) -> SparkSession:
        """Return the live SparkSession, starting one if there is none."""
        with self._lock:
            if self._session is None or not spark_session.is_alive(self._session):
                self._session, self._own_session = spark_session.live_session(), None
            if self._session is None:
                self._session = self._own_session = spark_session.start(self.options)
                self._stop_at_exit()
            return self._session

    def _current_ray(self) -> RayCluster | None:
        if self._ray is not None and self._ray_identity != _ray_identity():
            self._ray = None  # The user shut it down, and may have started another.
            if _ray_identity() is not None:
                self._ray_stack.pop_all()
            self._ray_stack.close()
        return self._ray

    def ray(self, session: SparkSession | None = None, timeout: float = 300) -> RayCluster:
        """Return the Ray cluster, starting or joining one if there is none."""
        with self._lock:
            if (current := self._current_ray()) is not None:
                return current
            try:
                with environment.whole_streams():
                    folder = self._start_ray(session or spark_session.live_session(), timeout)
            except BaseException:
                self._ray_stack.close()
                raise
            self._ray, self._ray_identity = RayCluster(folder, self._ray_stack), _ray_identity()
            self._stop_at_exit()
            return self._ray

    def _start_ray(self, session: SparkSession | None, timeout: float) -> str | None:
        address = self.options.ray_address or os.environ.get("RAY_ADDRESS")
        if _ray_identity() is not None:
            logger.info("Using the Ray that is already initialised.")
        elif address and address != "local":
            _join(address, self._ray_stack)
            logger.info("Using the Ray cluster at %s.", address)
        elif session is not None and ray_on_spark.is_possible(session):
            size = ray_on_spark.start(session, timeout, self._ray_stack)
            logger.info("Started Ray on %d executors, %d core(s) each.", size.nodes, size.cpus)
        else:
            cores = self.options.cores or environment.usable_cpus()
            folder = ray_embedded.start(cores, self._ray_stack)
            logger.info("Started Ray on this machine, with %d core(s).", cores)
            return folder
        return None

    def on_stop(self, callback: Callable[[], object]) -> None:
        """Have the next stop, or else the program's exit, call this before Ray and Spark end."""
        self._callbacks.callback(callback)
        self._stop_at_exit()

    def _stop_at_exit(self) -> None:
        # Registered anew, so that it runs before the handlers of what was just started.
        atexit.unregister(self.stop)
        atexit.register(self.stop)

    def stop(self) -> None:
        """Release the workers, and stop what orca started."""
        with self._lock, contextlib.ExitStack() as stack:
            if self._own_session:
                stack.callback(spark_session.stop, self._own_session)
            self._current_ray()  # A Ray that the user has put in the place of orca's is theirs.
            stack.callback(self._ray_stack.close)
            stack.callback(self._callbacks.close)
            self._session = self._own_session = self._ray = None
            self.options = Options()


def _ray_identity() -> tuple[str, str] | None:
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _join(address: str, stack: contextlib.ExitStack) -> None:
    import ray

    try:
        host, _, port = address.split("://")[-1].rpartition(":")
        if port.isdigit():  # Ray itself would retry for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise ClusterError(
            f"Cannot join the Ray cluster at {address}: {error}\nCheck the address, that the "
            "cluster has the same Ray and Python, and that RAY_AUTH_TOKEN holds its token."
        ) from error
    stack.callback(ray.shutdown)


RUNTIME = Runtime()
