"""Saved shards: a folder with a pickle a partition, and a manifest that is written last."""

import json
import pickle
from collections.abc import Iterator
from typing import Any

import cloudpickle

from orca import _files
from orca.data._partitions import Held, Plan
from orca.errors import DataError

FORMAT_VERSION = 1
_MANIFEST = "_shards.json"


def save(partitions: Held | Plan, path: _files.Location) -> None:
    """Write each partition from where it is."""
    folder = _files.normalise(path)
    filesystem, inner = _files.locate(folder)
    if filesystem.exists(inner) and filesystem.ls(inner):
        raise FileExistsError(f"{path} exists and is not empty. Remove it, or choose another path.")

    def write(index: int, shards: Iterator[Any]) -> list[tuple[int, str]]:
        name = f"part-{index:05}.pickle"
        _files.write_whole(_files.join(folder, name), cloudpickle.dumps(list(shards), protocol=5))
        return [(index, name)]

    written = dict(partitions.map(write).take())
    parts = [written.get(index) for index in range(partitions.size())]
    manifest = {"format_version": FORMAT_VERSION, "partitions": parts}
    _files.write_whole(_files.join(folder, _MANIFEST), json.dumps(manifest).encode())


def _read(folder: str, name: str) -> bytes:
    filesystem, path = _files.locate(_files.join(folder, name))
    return bytes(filesystem.cat_file(path))


def load(path: _files.Location) -> Plan:
    """Return partitions that Spark's tasks read for themselves."""
    folder = _files.normalise(path)
    try:
        manifest = json.loads(_read(folder, _MANIFEST))
    except (OSError, ValueError):
        raise DataError(
            f"{path} has no readable {_MANIFEST}: save_pickle did not write it, or did not finish."
        ) from None
    if manifest["format_version"] > FORMAT_VERSION:
        raise DataError(
            f"{path} has format version {manifest['format_version']}, and this orca reads up to "
            f"{FORMAT_VERSION}. Upgrade orca."
        )

    def read(_: int, names: Iterator[str]) -> Iterator[Any]:
        for name in names:
            try:
                shards = pickle.loads(_read(folder, name))
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                raise DataError(f"Cannot read {name} in {folder}: {error!r}") from None
            yield from shards

    return Plan.of([[n] if n else [] for n in manifest["partitions"]] or [[]]).map(read)
