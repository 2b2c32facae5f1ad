"""An exported model's folder: two files named by their content, and a manifest that comes last."""

import contextlib
import hashlib
import importlib.util
import json
import re
from collections.abc import Iterator

from orca import _files
from orca._serving.frozen import PYTHON, Frozen
from orca.errors import CheckpointError

FORMAT_VERSION = 1
MANIFEST = "orca-model.json"
_PARTS = ("about", "module")
_NAME = re.compile(r"(about|module)-[0-9a-f]{32}\.pt")


def _name(part: str, content: bytes) -> str:
    return f"{part}-{hashlib.sha256(content).hexdigest()[:32]}.pt"


def write(location: _files.Location, model: Frozen) -> None:
    """Write a model in the place of any other. If that fails, the other is still whole."""
    folder, contents = _files.normalise(location), {part: getattr(model, part) for part in _PARTS}
    files = {part: _name(part, content) for part, content in contents.items()}
    manifest = {"format_version": FORMAT_VERSION, "python": model.python}
    text = json.dumps({**manifest, "packages": model.packages, "files": files}, indent=1)
    earlier = _listed(folder)
    try:
        for part, name in files.items():
            _files.write_whole(_files.join(folder, name), contents[part])
        _files.write_whole(_files.join(folder, MANIFEST), text.encode())
    except Exception as error:
        raise CheckpointError(f"Cannot export to {location}: {error}") from error
    finally:
        with contextlib.suppress(Exception):  # Unless the manifest can be read, all files stay.
            filesystem, path = _files.locate(folder)
            kept = set(_manifest(folder)["files"].values()) if _has_manifest(folder) else set()
            for name in (earlier | set(files.values())) - kept:
                with contextlib.suppress(OSError):
                    filesystem.rm_file(f"{path}/{name}")


def _has_manifest(folder: str) -> bool:
    filesystem, path = _files.locate(folder)
    try:
        return bool(filesystem.info(f"{path}/{MANIFEST}"))
    except FileNotFoundError:
        return False


def _listed(folder: str) -> set[str]:
    with contextlib.suppress(CheckpointError):
        return set(_manifest(folder)["files"].values())
    return set()


def _read(folder: str, name: str) -> bytes:
    try:
        filesystem, path = _files.locate(_files.join(folder, name))
        return bytes(filesystem.cat_file(path))
    except NotADirectoryError:
        raise CheckpointError(
            f"{folder} is a file, and an exported model is a folder. For a checkpoint, call an "
            "estimator's load, and then its export."
        ) from None
    except FileNotFoundError:
        raise CheckpointError(
            f"{folder} has no {name}: export did not write it, or it was not copied whole. Export "
            "or copy it again."
        ) from None
    except Exception as error:
        raise CheckpointError(f"Cannot read {name} in {folder}: {error!r}") from error


def _manifest(folder: str) -> dict:
    content = _read(folder, MANIFEST)
    with contextlib.suppress(ValueError, KeyError, TypeError):
        manifest = json.loads(content)
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise CheckpointError(
                f"{folder} has format version {version}, and this orca reads up to "
                f"{FORMAT_VERSION}. Upgrade orca."
            )
        named = all(_NAME.fullmatch(manifest["files"][part]) for part in _PARTS)
        if (
            named
            and len(manifest["files"]) == len(_PARTS)
            and {"python", "packages"} <= {*manifest}
        ):
            return dict(manifest)
    raise CheckpointError(f"{MANIFEST} in {folder} is damaged. Export or copy the model again.")


def read(location: _files.Location) -> Frozen:
    """Return a model, once it is known to be whole and able to run here."""
    manifest = _manifest(folder := _files.normalise(location))
    if manifest["python"] not in (None, PYTHON):
        raise CheckpointError(
            f"{location} holds your code as Python {manifest['python']} compiled it, and this is "
            f"Python {PYTHON}. Load it with that one, or export a checkpoint again with this one."
        )
    contents = [_read(folder, manifest["files"][part]) for part in _PARTS]
    for part, content in zip(_PARTS, contents, strict=True):
        if _name(part, content) != manifest["files"][part]:
            raise CheckpointError(
                f"{manifest['files'][part]} in {location} is truncated or damaged. Export or copy "
                "the model again."
            )
    return Frozen(contents[0], contents[1], manifest["packages"], manifest["python"])


@contextlib.contextmanager
def opening(model: Frozen, location: object) -> Iterator[None]:
    """Say what is missing here, if a whole model cannot be unpickled."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        missing = [name for name in model.packages if importlib.util.find_spec(name) is None]
        remedy = "Install the versions of its packages that it was exported with"
        raise CheckpointError(
            f"Cannot load {location}: {error}. "
            f"{f'Install what gives {missing}' if missing else remedy}."
        ) from error
