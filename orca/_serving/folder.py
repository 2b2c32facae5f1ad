"""Reads and writes an export's folder: a manifest, and files that are named by their checksums.

The manifest has ``format_version``, the ``python`` of any bytecode, the ``packages`` that the model
imports, the names of the two ``files`` that ``torch.save`` wrote, and for a sharded model those of
its ``weights``. Each name holds a checksum and an id of the export.
"""

import contextlib
import hashlib
import importlib.util
import json
import re
from collections.abc import Iterator

from orca._runtime import files, leftovers
from orca._runtime.migrations.models import OLD_EXPORT_PART
from orca._serving import publishing
from orca._serving.exported_model import PYTHON, ExportedModel
from orca.errors import CheckpointError

FORMAT_VERSION = 2
MANIFEST = "orca-model.json"
_PARTS = ("about", "module")
_PART_NAME = rf"(about|module|weights)-[0-9a-f]{{32}}-{leftovers.NAME.pattern}\.(pt|bin)"
_NAME = re.compile(f"{_PART_NAME}|{OLD_EXPORT_PART}")


def _stem(part: str, content: bytes) -> str:
    return f"{part}-{hashlib.sha256(content).hexdigest()[:32]}"


def write(location: files.Location, model: ExportedModel) -> None:
    """Write a model, replacing any earlier export. If that fails, the earlier one stays intact."""
    folder = files.normalise(location)
    unique = leftovers.new_name()
    names = {part: f"{_stem(part, getattr(model, part))}-{unique}.pt" for part in _PARTS}
    manifest = {
        "format_version": FORMAT_VERSION,
        "python": model.python,
        "packages": model.packages,
        "files": names,
    }
    contents: dict[str, bytes | str] = {name: getattr(model, part) for part, name in names.items()}
    if model.weights:
        weights = {digest: f"weights-{digest}-{unique}.bin" for digest in model.weights}
        manifest["weights"] = weights
        contents |= {name: model.weights[digest] for digest, name in weights.items()}
    content = json.dumps(manifest, indent=1).encode()
    try:
        publishing.publish(files.join(folder, MANIFEST), content, contents, _NAME)
    except Exception as error:
        raise CheckpointError(f"Cannot export to {location}: {error}") from error


def _read(folder: str, name: str) -> bytes:
    try:
        filesystem, path = files.locate(files.join(folder, name))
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
        version = manifest["format_version"]
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"{folder} has format version {version}, and this orca reads up to "
                f"{FORMAT_VERSION}. Upgrade orca."
            )
        named = all(_NAME.fullmatch(manifest["files"][part]) for part in _PARTS)
        named &= all(map(_NAME.fullmatch, dict(manifest.get("weights", {})).values()))
        has_only_parts = len(manifest["files"]) == len(_PARTS)
        if named and has_only_parts and "python" in manifest and "packages" in manifest:
            return dict(manifest)
    raise CheckpointError(f"{MANIFEST} in {folder} is damaged. Export or copy the model again.")


def read(location: files.Location) -> ExportedModel:
    """Read an export, after checking its checksums and the Python version that it needs."""
    folder = files.normalise(location)
    manifest = _manifest(folder)
    while True:
        try:
            return _read_parts(folder, manifest)
        except CheckpointError:
            latest = _manifest(folder)
            if latest == manifest:
                raise
            manifest = latest  # An export has replaced the model, and removed those parts.


def _read_parts(folder: str, manifest: dict) -> ExportedModel:
    if manifest["python"] not in (None, PYTHON):
        raise CheckpointError(
            f"{folder} holds your code as Python {manifest['python']} compiled it, and this is "
            f"Python {PYTHON}. Load it with that one, or export a checkpoint again with this one."
        )
    contents = {part: _read(folder, name) for part, name in manifest["files"].items()}
    for part, name in manifest["files"].items():
        if not name.startswith(_stem(part, contents[part])):
            raise CheckpointError(
                f"{name} in {folder} is truncated or damaged. Export or copy the model again."
            )
    weights = {key: files.join(folder, name) for key, name in manifest.get("weights", {}).items()}
    return ExportedModel(
        contents["about"], contents["module"], manifest["packages"], manifest["python"], weights
    )


@contextlib.contextmanager
def opening(model: ExportedModel, location: object) -> Iterator[None]:
    """Turn an import failure during unpickling into an error that says what to install."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        missing = [name for name in model.packages if importlib.util.find_spec(name) is None]
        remedy = "Install the versions of its packages that it was exported with"
        if missing:
            remedy = f"Install what gives {missing}"
        raise CheckpointError(f"Cannot load {location}: {error}. {remedy}.") from error
