"""Reads and writes the searches in a folder. Each has a list of trials and a best checkpoint.

Each search takes its own number, and writes ``search-N.json`` with these keys:

- ``format_version``, the id of the ``writer``, and a ``checksum`` of the rest.
- ``job`` and ``rows``: checksums of the search's arguments and data, which ``resume`` compares.
- ``has_old_split``: whether rows are held out as in orca 0.2.
- ``seed``: the search's seed.
- ``ended_at``: the number of trials that were asked for if the search ended before that, or else 0.
- ``trials``: each finished trial's number, state, curve, score, error and parameters.
- ``best`` and ``best_file``: the best trial's number, and the name of its checkpoint.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orca._model import checkpoint_file
from orca._runtime import files
from orca._runtime.migrations.manifests import upgrade_search
from orca.errors import CheckpointError

FORMAT_VERSION = 2
_FILE = re.compile(r"search-(\d+)\.json")


def stored_name(parameter: str) -> str:
    """Return a parameter's saved name. The part in brackets may quote a secret, so it is hashed."""
    key, bracket, rest = parameter.partition("[")
    if not bracket:
        return key
    return f"{key}[{hashlib.sha256(rest.encode()).hexdigest()[:12]}]"


def _checksum(record: dict[str, Any]) -> str:
    content = {key: value for key, value in record.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class SavedSearch:
    """A search's file as it was read, with its record converted to the current format."""

    folder: str
    number: int
    content: bytes
    record: dict[str, Any]

    @property
    def location(self) -> str:
        """Where the file is."""
        return _location(self.folder, self.number)

    def checkpoint(self) -> dict[str, Any]:
        """Read the best trial's checkpoint."""
        return checkpoint_file.read(files.join(self.folder, self.record["best_file"]))


def _location(folder: str, number: int) -> str:
    return files.join(folder, f"search-{number}.json")


def _numbers(folder: str) -> list[int]:
    filesystem, path = files.locate(folder)
    if not filesystem.exists(path):
        return []
    names = [each.rpartition("/")[2] for each in filesystem.ls(path, detail=False)]
    return sorted(int(match[1]) for match in map(_FILE.fullmatch, names) if match)


def _content(location: str) -> bytes:
    filesystem, path = files.locate(location)
    content: bytes = filesystem.cat_file(path)
    return content


def saved_searches(folder: str) -> Iterator[SavedSearch]:
    """Yield the searches in a folder, newest first. A damaged file raises when it is reached."""
    for number in reversed(_numbers(folder)):
        location = _location(folder, number)
        try:
            content = _content(location)
        except OSError as error:
            raise CheckpointError(f"Cannot read {location}: {error!r}") from error
        try:
            record = _parse(content, location, number)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CheckpointError(
                f"{location} is damaged ({error!r}). Delete it, or search without resume."
            ) from None
        yield SavedSearch(folder, number, content, record)


def _parse(content: bytes, location: str, number: int) -> dict[str, Any]:
    record = dict(json.loads(content))
    version = record["format_version"]
    if version > FORMAT_VERSION:
        raise CheckpointError(f"{location} has format version {version}. Upgrade orca.")
    record = upgrade_search(record, number, stored_name, _checksum)
    if record["checksum"] != _checksum(record):
        raise ValueError("its checksum is wrong")
    return record


class SearchFile:
    """Writes one search, without overwriting a file that another process has changed.

    It replaces a file only if that still holds what it last wrote or read there. A new search takes
    the next free number. So does one whose file another process has resumed.
    """

    def __init__(self, folder: str, resumed: SavedSearch | None) -> None:
        self._folder = folder
        self._writer = secrets.token_hex(4)
        self._number: int | None = None
        self._content = b""
        # The best trial's checkpoint in the folder, and that trial's slot.
        self._best_file: str | None = None
        self._best_slot: int | None = None
        if resumed is not None:
            record = resumed.record
            self._number = resumed.number
            self._content = resumed.content
            self._best_file = record["best_file"]
            slots = {row["number"]: row["slot"] for row in record["trials"]}
            self._best_slot = slots.get(record["best"])

    def write(
        self, record: dict[str, Any], best_slot: int | None, checkpoint: dict[str, Any] | None
    ) -> None:
        """Write the best trial's checkpoint if it is new, and then the list of trials."""
        number = self._own_number(record)
        stale = self._best_file
        best_file = stale
        if checkpoint is not None and (best_slot != self._best_slot or not self._has_checkpoint()):
            best_file = f"search-{number}-trial-{best_slot}-{self._writer}.ckpt"
            checkpoint_file.write(files.join(self._folder, best_file), checkpoint)
        self._write_record(number, {**record, "best_file": best_file}, replace=True)
        self._best_file = best_file
        self._best_slot = best_slot
        if stale is not None and stale != best_file:
            files.remove_file(files.join(self._folder, stale))

    def _has_checkpoint(self) -> bool:
        if self._best_file is None:
            return False
        filesystem, path = files.locate(files.join(self._folder, self._best_file))
        return bool(filesystem.exists(path))

    def _own_number(self, record: dict[str, Any]) -> int:
        if self._number is not None and self._is_unchanged(self._number):
            return self._number
        empty: dict[str, object] = {**record, "trials": [], "best": None, "best_file": None}
        number = max(_numbers(self._folder), default=0) + 1
        while True:
            try:
                self._write_record(number, empty, replace=False)
            except FileExistsError:
                number += 1
            else:
                self._number = number
                self._best_file = None
                return number

    def _is_unchanged(self, number: int) -> bool:
        try:
            return _content(_location(self._folder, number)) == self._content
        except FileNotFoundError:
            return False

    def _write_record(self, number: int, record: dict[str, Any], replace: bool) -> None:
        whole = {"format_version": FORMAT_VERSION, "writer": self._writer, **record}
        whole["checksum"] = _checksum(whole)
        content = json.dumps(whole, indent=1).encode()
        files.write_whole(_location(self._folder, number), content, replace)
        self._content = content
