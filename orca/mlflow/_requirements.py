"""Lists the pip requirements of a logged model: enough to serve it, and installable together."""

import importlib.metadata
from collections.abc import Iterable

import mlflow
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from orca._serving.requirements import pins


def requirements(packages: Iterable[str], extra: Iterable[str]) -> list[str]:
    """Pin what is installed here, and add the user's own lines. orca's code goes along as files.

    Args:
        packages: The top-level modules that the model imports.
        extra: Lines of a requirements file. One for the same package takes the place of the pin.
    """
    pinned = pins(each for each in packages if each != "mlflow")
    own = {_name_in(line): line for line in extra}
    lines = [line for name, line in pinned.items() if canonicalize_name(name) not in own]
    if not own.keys() & {"mlflow", "mlflow-skinny"}:
        lines = [*_server(), *lines]
    return [*lines, *own.values()]


def _server() -> list[str]:
    """Return the requirements of MLflow's scoring server.

    Without them MLflow adds its full package, whose bounds on pyarrow and others may conflict with
    the pins.
    """
    lines = [f"mlflow-skinny=={mlflow.__version__}"]
    if "uvicorn" not in map(_name_in, importlib.metadata.requires("mlflow-skinny") or ()):
        lines += ["flask<4", "gunicorn"]  # The scoring server of MLflow before 2.21.
    return lines


def _name_in(line: str) -> str:
    """Return the package that a line asks for, or the line itself if it is an option or a path."""
    try:
        return canonicalize_name(Requirement(line).name)
    except InvalidRequirement:
        return line
