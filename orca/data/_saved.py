"""Saves and loads shards: a folder with one pickle for each partition, and a manifest.

The manifest is written last, so a folder without one is an unfinished save.

Each ``part-*.pickle`` holds a list of shards. The manifest ``_shards.json`` has ``format_version``,
the file names as ``partitions``, each file's SHA-256 as ``checksums``, and a ``checksum`` of
itself. Version 1, which has no checksums, still opens. A new save removes what a killed one left.
"""

import contextlib
import hashlib
import json
import pickle
import posixpath
import re
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import cloudpickle

from orca._runtime import files, leftovers
from orca._runtime.migrations.manifests import upgrade_shards
from orca.data._partitions import LocalPartitions, SparkPartitions
from orca.errors import ClusterError, DataError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

FORMAT_VERSION = 2
_MANIFEST = "_shards.json"
# An empty file that marks a save in progress. The save's parts have its token in their names.
_MARK = re.compile(r"_saving-([0-9a-f]{16})")
_PART = re.compile(r"part-\d+-[0-9a-f]{16}-[0-9a-f]{8}\.pickle")


def save(partitions: LocalPartitions | SparkPartitions, path: files.Location) -> None:
    """Write each partition from the process that holds it, and then the manifest."""
    folder = files.normalise(path)
    filesystem, inner = files.locate(folder)
    inner = inner.rstrip("/")
    _clear_unfinished(filesystem, inner, path)
    token = secrets.token_hex(8)
    mark = f"{inner}/_saving-{token}"
    if not filesystem.async_impl:  # An object store has no folders.
        filesystem.makedirs(inner, exist_ok=True)
    filesystem.pipe_file(mark, b"")

    def write(index: int, shards: Iterator[Any]) -> list[tuple[int, str, str]]:
        # Each attempt of a task has a name of its own, as a late one may hold other shards.
        name = f"part-{index:05}-{token}-{secrets.token_hex(4)}.pickle"
        content = cloudpickle.dumps(list(shards), protocol=5)
        files.write_whole(files.join(folder, name), content)
        return [(index, name, hashlib.sha256(content).hexdigest())]

    kept: dict[str, str] = {}
    try:
        written = partitions.map(write).take()
        names = {index: name for index, name, _ in written}
        checksums = {name: checksum for _, name, checksum in written}
        manifest: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "partitions": [names.get(index) for index in range(partitions.size())],
            "checksums": checksums,
        }
        manifest["checksum"] = _checksum_of(manifest)
        present = _names(filesystem, inner)
        if _MANIFEST in present or posixpath.basename(mark) not in present:
            raise FileExistsError(f"Another job began to save to {path}. Choose another path.")
        if missing := sorted(set(checksums) - set(present)):
            raise ClusterError(
                f"The driver cannot see {missing[0]}, which a task wrote to {path}. Choose a "
                "folder or URL that Spark's tasks and the driver all reach."
            )
        files.write_whole(
            files.join(folder, _MANIFEST), json.dumps(manifest).encode(), replace=False
        )
        kept = checksums
    finally:
        own = [name for name in _names(filesystem, inner) if token in name and name not in kept]
        _remove(filesystem, inner, own)


def _names(filesystem: "AbstractFileSystem", folder: str) -> list[str]:
    filesystem.invalidate_cache()
    if not filesystem.exists(folder):
        return []
    return [posixpath.basename(each.rstrip("/")) for each in filesystem.ls(folder, detail=False)]


def _remove(filesystem: "AbstractFileSystem", folder: str, names: list[str]) -> None:
    # Remove the marks last, so that an interruption still leaves a recognisably unfinished save.
    for name in sorted(names, key=lambda name: _MARK.fullmatch(name) is not None):
        with contextlib.suppress(FileNotFoundError):
            filesystem.rm_file(f"{folder}/{name}")


def _clear_unfinished(filesystem: "AbstractFileSystem", folder: str, path: files.Location) -> None:
    """Remove what unfinished saves have left. Raise if the folder holds anything else."""
    names = _names(filesystem, folder)
    # Without a mark, parts are those of a whole save whose manifest was lost.
    is_marked = any(map(_MARK.fullmatch, names))
    for name in names:
        is_draft = leftovers.NAME.fullmatch(name.removeprefix(".").removesuffix(".tmp"))
        if not is_marked or not (_MARK.fullmatch(name) or _PART.fullmatch(name) or is_draft):
            raise FileExistsError(
                f"{path} exists and is not empty. Remove it, or choose another path."
            )
    _remove(filesystem, folder, names)


def _checksum_of(manifest: dict[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def _read(folder: str, name: str) -> bytes:
    filesystem, path = files.locate(files.join(folder, name))
    return bytes(filesystem.cat_file(path))


def _read_manifest(folder: str) -> dict[str, Any]:
    try:
        content = _read(folder, _MANIFEST)
    except OSError:
        raise DataError(
            f"{folder} has no readable {_MANIFEST}: save_pickle did not write it, or did not "
            "finish."
        ) from None
    damaged = DataError(f"{_MANIFEST} in {folder} is damaged. Save the shards again.")
    try:
        manifest: dict[str, Any] = json.loads(content)
        is_newer = manifest["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    if is_newer:
        raise DataError(
            f"{folder} has format version {manifest['format_version']}, and this orca reads up to "
            f"{FORMAT_VERSION}. Upgrade orca."
        )
    manifest = upgrade_shards(manifest, _checksum_of)
    if manifest.get("checksum") != _checksum_of(manifest):
        raise damaged
    return manifest


def load(path: files.Location) -> SparkPartitions:
    """Return partitions that Spark's tasks read for themselves."""
    folder = files.normalise(path)
    manifest = _read_manifest(folder)
    checksums = manifest["checksums"]

    def read(_: int, names: Iterator[str]) -> Iterator[Any]:
        for name in names:
            try:
                content = _read(folder, name)
                if checksums and hashlib.sha256(content).hexdigest() != checksums[name]:
                    raise DataError(
                        f"{name} in {folder} is damaged: its checksum does not match. Save the "
                        "shards again."
                    )
                shards = pickle.loads(content)
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                raise DataError(f"Cannot read {name} in {folder}: {error!r}") from None
            yield from shards

    # An empty partition has no file.
    file_names = [[name] if name else [] for name in manifest["partitions"]]
    return SparkPartitions.of(file_names or [[]]).map(read)
