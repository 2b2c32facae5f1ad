"""Lists what a serving host must install for an export, and writes that into its folder."""

import importlib.metadata
from collections.abc import Iterable

from orca._runtime import files
from orca._runtime.log import warn
from orca.errors import CheckpointError

# What predicting imports, beside orca itself.
_NEEDED = ("torch", "numpy", "pandas", "pyarrow", "cloudpickle", "fsspec")
_HEADER = b"# orca writes this file with each export. Install it, and then orca with --no-deps.\n"


def pins(packages: Iterable[str]) -> dict[str, str]:
    """Return a line of a requirements file for each distribution that predicting needs.

    ``packages`` are the top-level modules that the model imports. The versions are those that are
    installed here, which are known to work together.
    """
    names = list(_NEEDED)
    others = [each for each in packages if each not in _NEEDED]
    if others:  # This reads the list of files of all that is installed.
        distributions = importlib.metadata.packages_distributions()
        names += [name for each in others for name in distributions.get(each, ())]
    return {name: f"{name}=={_version(name)}" for name in names}


def _version(name: str) -> str:
    """Return the installed version, without a suffix like +cpu that pip cannot find."""
    return importlib.metadata.version(name).partition("+")[0]


def write(folder: files.Location, packages: Iterable[str]) -> None:
    """Write ``requirements.txt`` into an export's folder, unless the user has one there."""
    folder = files.normalise(folder)
    location = files.join(folder, "requirements.txt")
    content = _HEADER + "".join(f"{line}\n" for line in pins(packages).values()).encode()
    try:
        if _is_foreign(location):
            location = files.join(folder, "orca-requirements.txt")
            warn(f"The folder has a requirements.txt of yours, so the model's is {location}.")
        files.write_whole(location, content)
    except OSError as error:
        raise CheckpointError(
            f"The model was exported, but {location} could not be written: {error}"
        ) from error


def _is_foreign(location: str) -> bool:
    filesystem, path = files.locate(location)
    try:
        return not filesystem.cat_file(path).startswith(_HEADER)
    except FileNotFoundError:
        return False
