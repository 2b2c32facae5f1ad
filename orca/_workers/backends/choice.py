"""Chooses the back end that the settings ask for."""

import functools
import importlib.util

from orca._model.settings import Recipe, Settings
from orca._runtime.cluster import ray_token, spark_session
from orca._runtime.cluster.runtime import RUNTIME
from orca._runtime.log import logger
from orca._workers.backends.base import Backend
from orca._workers.backends.in_process import InProcess
from orca._workers.backends.local.backend import LocalProcesses
from orca._workers.backends.spark.backend import SparkTasks
from orca.errors import ClusterError


def backend_for(recipe: Recipe, settings: Settings) -> Backend:
    """Return a back end that has launched nothing yet. Ray is imported only if it is chosen."""
    if settings.backend == "ray":
        if importlib.util.find_spec("ray") is None:
            raise ClusterError(
                'The default back end needs Ray. Install "ray[default]", or pass backend="spark" '
                'for workers in Spark\'s tasks, or backend="local" for this machine.'
            )
        if not settings.ray_by_name and not ray_token.exists() and RUNTIME.would_start_ray():
            return _instead_of_ray(recipe, settings)
        from orca._workers.backends.ray.backend import RayActors

        return RayActors(recipe, settings)
    if settings.backend == "spark":
        return SparkTasks(recipe, settings)
    processes = LocalProcesses(recipe, settings)
    if processes.count() > 1 or settings.threads:
        return processes
    return InProcess(recipe, settings)


def _instead_of_ray(recipe: Recipe, settings: Settings) -> Backend:
    """Return the fallback for a Ray that has no token: Spark's tasks, or local processes."""
    session = spark_session.live_session()
    if session is not None and spark_session.has_executors(session):
        _say_once("in Spark's tasks")
        return SparkTasks(recipe, settings)
    _say_once("as processes of this machine")
    return LocalProcesses(recipe, settings)


@functools.cache
def _say_once(where: str) -> None:
    logger.warning(
        "Ray %s has no token, so orca does not start it, and the workers run %s. "
        'Ray 2.52 has one, and backend="ray" starts any Ray.',
        ray_token.version(),
        where,
    )
