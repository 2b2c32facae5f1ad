"""Which back end the settings ask for."""

import importlib.util

from orca._backends.base import Backend
from orca._backends.in_process import InProcess
from orca._backends.local.backend import LocalProcesses
from orca._model.settings import Recipe, Settings
from orca.errors import ClusterError


def backend_for(recipe: Recipe, settings: Settings) -> Backend:
    """Return a back end that has launched nothing yet. Only Ray's imports Ray."""
    if settings.backend == "ray":
        if importlib.util.find_spec("ray") is None:
            raise ClusterError(
                'The default back end needs Ray. Install "ray[default]", or pass backend="spark" '
                'for workers in Spark\'s tasks, or backend="local" for this machine.'
            )
        from orca._backends.ray.backend import RayActors

        return RayActors(recipe, settings)
    if settings.backend == "spark":
        from orca._backends.spark.backend import SparkTasks

        return SparkTasks(recipe, settings)
    processes = LocalProcesses(recipe, settings)
    return processes if processes.count() > 1 or settings.threads else InProcess(recipe, settings)
