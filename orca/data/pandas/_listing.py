"""Finds the files behind a path, folder, glob, URL or list, and fetches their bytes."""

import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from orca._runtime import files
from orca.data import _delta, _table_formats
from orca.data._table_formats import Format, Table, TableFinder
from orca.data.pandas import _folders, _text
from orca.errors import DataError

Paths = files.Location | Iterable[files.Location]


@dataclass(frozen=True)
class File:
    """A file to read."""

    location: str
    size: int
    # The key=value folders between it and the folder that the user named.
    folders: _folders.Texts = field(default_factory=dict)
    # For a file of a Delta table: the table, and what its log says of the file.
    table: _delta.Table | None = None
    entry: _delta.LiveFile | None = None


def locations(path: Paths) -> list[str]:
    """Return the ``path`` argument as a list."""
    given = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not given:
        raise DataError("The list of paths is empty.")
    return [files.normalise(each) for each in given]


def is_spark_part(location: str) -> bool:
    """Whether a file has the name that Spark gives to a part of its output."""
    name = posixpath.basename(location)
    return re.match(r"part-\d{5,}-(tid-\d+-)?[0-9a-f-]{36}", name) is not None


def find(paths: list[str], formats: Iterable[Format]) -> list[File]:
    """Return the files, each folder's in order of name, without hidden and empty ones.

    Inside a table of one of the ``formats``, only the files that its log names count.
    """
    logs = _Logs(list(formats))
    found = []
    for location in paths:
        found += _Search(location, logs).files()
    return found


@dataclass
class _Logs:
    """A cache of table logs for one call, so that all its paths see the same version of a table."""

    formats: list[Format]
    finders: dict[object, TableFinder] = field(default_factory=dict)
    # These two are by the table's location.
    delta: dict[str, dict[str, File]] = field(default_factory=dict)
    streams: dict[str, set[str]] = field(default_factory=dict)


class _Search:
    """The search for the files of one path, folder, glob or URL."""

    def __init__(self, location: str, logs: _Logs) -> None:
        self._location = location
        self._logs = logs
        self._filesystem, path = files.locate(location)
        self._path = path.rstrip("/") or path
        self._is_glob = not self._filesystem.exists(path)
        finder = TableFinder(self._filesystem, logs.formats)
        self._finder = logs.finders.setdefault(self._filesystem, finder)

    def files(self) -> list[File]:
        if not self._is_glob:
            matches = [self._path]
        elif glob.has_magic(self._path):
            matches = sorted(self._filesystem.glob(self._path))
        else:
            matches = []
        found: dict[str, File] = {}  # With **, a glob matches a folder and also its files.
        for match in matches:
            if self._is_hidden(match):
                continue
            is_folder = self._filesystem.isdir(match)
            of_match = self._in_folder(match) if is_folder else self._single(match)
            for file in of_match:
                found.setdefault(file.location, file)
        if not found:
            what = "holds no data" if matches else "matches no file"
            raise DataError(f"{self._location} {what}. Check the path.")
        return list(found.values())

    def _is_hidden(self, path: str) -> bool:
        """Whether a part of a path is marked as hidden. One that the user spelt out is not."""
        parts = set(path.split("/")) - set(self._path.split("/"))
        for part in parts:
            if part.startswith((".", "~$")) or (part.startswith("_") and "=" not in part):
                return True
        return False

    def _single(self, path: str) -> Iterator[File]:
        table = self._finder.around(path)
        if table is None or self._is_live(table, path):
            if table is not None and table.format is Format.DELTA:
                yield self._delta_files(table)[path]
            else:
                size = self._filesystem.size(path)
                if size != 0:  # A server may give None.
                    yield File(self._url(path), size or 0)
        elif not self._is_glob:
            raise table.refusal(f"Its log does not name {path}. Pass the folder instead.")

    def _in_folder(self, folder: str) -> Iterator[File]:
        entries = self._filesystem.find(folder, withdirs=True, detail=True)
        self._finder.learn(folder, entries)
        tables = {self._finder.around(f"{folder}/"): None}
        for path, info in sorted(entries.items()):
            table = self._finder.around(path)
            if table is not None and not self._is_hidden(table.root):
                tables[table] = None
            if info["type"] == "directory" or self._is_hidden(path):
                continue
            if table is None or (table.format is Format.STREAM and self._is_live(table, path)):
                size = self._filesystem.size(path) if info.get("islink") else info["size"]
                if size != 0:
                    yield File(self._url(path), size or 0, _folders.texts_of(path[len(folder) :]))
        # These come from the log, so that a file which is missing is an error.
        for table in tables:
            if table is not None and table.format is not Format.STREAM:
                is_whole = len(table.root) >= len(folder)
                for path, file in self._delta_files(table).items():
                    if is_whole or path.startswith(f"{folder}/"):
                        yield file

    def _is_live(self, table: Table, path: str) -> bool:
        if table.format is not Format.STREAM:
            return path in self._delta_files(table)
        location = self._url(table.root)
        if location not in self._logs.streams:
            self._logs.streams[location] = _table_formats.committed_names(self._filesystem, table)
        return posixpath.basename(path) in self._logs.streams[location]

    def _delta_files(self, table: Table) -> dict[str, File]:
        """Return a table's live files by their paths. Only Delta's log can be read."""
        if table.format is not Format.DELTA:
            raise table.refusal("orca cannot read its log.")
        location = self._url(table.root)
        if location not in self._logs.delta:
            version, entries = _delta.latest(location)
            live = {}
            for entry in entries:
                if entry.is_elsewhere:
                    path = entry.path
                    url = entry.path
                else:
                    path = f"{table.root}/{entry.path}"
                    url = files.join(location, entry.path)
                live[path] = File(url, entry.size, table=version, entry=entry)
            self._logs.delta[location] = live
        return self._logs.delta[location]

    def _url(self, path: str) -> str:
        """Return the location of a path nearby, with the host and the port that the user gave."""
        if files.is_local(self._filesystem):
            return path
        if "://" in path:  # A web server's paths are whole URLs.
            return path
        given = self._path.rstrip("/").split("/")
        wanted = path.split("/")
        shared = 0
        while shared < min(len(given), len(wanted)) and given[shared] == wanted[shared]:
            shared += 1
        start = self._location.rstrip("/").rsplit("/", len(given) - shared)[0]
        return "/".join([start, *wanted[shared:]])


def samples(listed: list[File]) -> list[_text.Sample]:
    """Return the start of each file."""
    with ThreadPoolExecutor(16) as threads:
        return list(
            threads.map(lambda file: fetch(file.location, None, _text.SAMPLE_BYTES), listed)
        )


def fetch(location: str, span: tuple[int, int] | None, size: int = -1) -> _text.Sample:
    """Return the lines that begin within a byte ``span``, or else the first ``size`` bytes."""
    filesystem, path = files.locate(location)
    with filesystem.open(path, "rb") as stream:
        if span is None:
            return _text.read(location, stream, size)
        start, stop = span
        if start:
            stream.seek(start - 1)
            stream.readline()
        content = stream.read(max(stop - stream.tell(), 0))
        if content and not content.endswith(b"\n"):
            content += stream.readline()
        return _text.Sample(content, True, False)
