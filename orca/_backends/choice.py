"""Which back end the settings ask for."""

from orca._backends.base import Backend
from orca._backends.in_process import InProcess
from orca._backends.local.backend import LocalProcesses
from orca._model.settings import Recipe, Settings


def backend_for(recipe: Recipe, settings: Settings) -> Backend:
    """Return a back end that has launched nothing yet. Only Ray's imports Ray."""
    if settings.backend == "ray":
        from orca._backends.ray.backend import RayActors

        return RayActors(recipe, settings)
    processes = LocalProcesses(recipe, settings)
    return processes if processes.count() > 1 else InProcess(recipe, settings)
