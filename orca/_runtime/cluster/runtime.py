"""Holds this process's Spark session and Ray cluster, and tracks which of them orca must stop."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from orca._runtime.cluster import (
    environment,
    ray_embedded,
    ray_on_spark,
    ray_remote,
    ray_token,
    spark_session,
)
from orca._runtime.cluster.ray_nodes import Nodes
from orca._runtime.cluster.spark_session import Options
from orca._runtime.log import logger

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class RayCluster:
    """The Ray cluster in use, as orca's own code sees it."""

    def __init__(
        self, folder: str | None, stack: contextlib.ExitStack, on_spark: Nodes | None
    ) -> None:
        # The private folder of a Ray that orca embedded, or the nodes of one that it put on Spark.
        self.folder = folder
        self.on_spark = on_spark
        self.size = None if on_spark is None else on_spark.size
        self.identity = _ray_identity()
        self._stack = stack

    def is_running(self) -> bool:
        """Whether this Ray is still up, along with any Spark whose executors it runs on."""
        if self.on_spark is not None and not spark_session.is_alive(self.on_spark.session):
            return False
        return self.identity == _ray_identity()

    @functools.cached_property
    def possible(self) -> list[dict[str, float]] | None:
        """The resources of each node that an autoscaler may have; None if that is unknown."""
        if self.size is not None:
            return [{"CPU": self.size.cpus, "GPU": self.size.gpus}] * self.size.most
        return [] if self.folder else ray_remote.possible_nodes()

    @staticmethod
    def nodes() -> list[dict[str, Any]]:
        """Return Ray's records of the nodes that can run workers."""
        import ray

        return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]

    def on_stop(self, callback: Callable[[], object]) -> None:
        """Register a callback for when the context stops. It is skipped if this Ray is down."""
        self._stack.callback(lambda: self.is_running() and callback())


class Runtime:
    """Starts Spark and Ray when they are first needed."""

    def __init__(self) -> None:
        self.options = Options()
        self.pandas_read_backend = "spark"
        self._lock = threading.RLock()
        self._session: SparkSession | None = None
        self._own_session: SparkSession | None = None  # The same, if orca started it.
        self._ray: RayCluster | None = None
        self._ray_stack = contextlib.ExitStack()
        self._callbacks = contextlib.ExitStack()

    def configure(self, options: Options) -> None:
        """Take the arguments of ``init_orca_context``."""
        with self._lock:
            old = self.options
            running = self._current_ray() is not None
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
                self._session = spark_session.live_session()
                self._own_session = None
                if self._session is not None and not spark_session.is_connect(self._session):
                    spark_session.warn_of_mismatch(self._session.version)
            if self._session is None:
                self._session = self._own_session = spark_session.start(self.options)
                self._stop_at_exit()
            return self._session

    def _current_ray(self) -> RayCluster | None:
        if self._ray is not None and not self._ray.is_running():
            if _ray_identity() not in (None, self._ray.identity):  # The user has started another.
                self._ray_stack.pop_all()
            self._ray = None
            self._ray_stack.close()
        return self._ray

    def ray(self, session: SparkSession | None = None, timeout: float = 300) -> RayCluster:
        """Return the Ray cluster, starting or joining one if there is none."""
        with self._lock:
            if (current := self._current_ray()) is not None:
                return current
            try:
                with environment.whole_streams():
                    self._ray = self._start_ray(session or spark_session.live_session(), timeout)
            except BaseException:
                self._ray_stack.close()
                raise
            self._stop_at_exit()
            return self._ray

    def _ray_address(self) -> str | None:
        address = self.options.ray_address or os.environ.get("RAY_ADDRESS")
        return None if address in ("", "local") else address

    def would_start_ray(self) -> bool:
        """Whether no Ray runs in this process, and none is named that it could join."""
        with self._lock:
            self._current_ray()
            return _ray_identity() is None and self._ray_address() is None

    def _start_ray(self, session: SparkSession | None, timeout: float) -> RayCluster:
        stack = self._ray_stack
        if _ray_identity() is not None:
            logger.info("Using the Ray that is already initialised.")
            return RayCluster(None, stack, None)
        if address := self._ray_address():
            ray_remote.join(address, timeout, stack)
            logger.info("Using the Ray cluster at %s.", address)
            return RayCluster(None, stack, None)
        token = ray_token.turn_on(stack)
        if session is not None and spark_session.has_executors(session):
            nodes = ray_on_spark.start(session, token, timeout, stack)
            size = nodes.size
            logger.info("Started Ray on %d executors, %d core(s) each.", size.nodes, size.cpus)
            return RayCluster(None, stack, nodes)
        cores = self.options.cores or environment.usable_cpus()
        folder = ray_embedded.start(cores, stack)
        logger.info("Started Ray on this machine, with %d core(s).", cores)
        return RayCluster(folder, stack, None)

    def on_stop(self, callback: Callable[[], object]) -> None:
        """Register a callback for the next stop or the program's exit, before Ray and Spark end."""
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


RUNTIME = Runtime()
