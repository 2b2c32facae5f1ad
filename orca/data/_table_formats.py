"""Recognises Delta, Hudi, Iceberg and Spark stream folders, whose log names the valid files.

Reading every file of such a folder would include deleted rows and failed writes.
"""

import enum
import json
import os
import posixpath
import re
import urllib.parse
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow.fs

from orca._runtime import files
from orca.data import _delta
from orca.errors import DataError

if TYPE_CHECKING:
    import pyarrow.dataset
    from fsspec import AbstractFileSystem


class Format(enum.Enum):
    """A table format, with the name of its log folder. If a folder has two, the first one wins."""

    DELTA = "_delta_log"
    HUDI = ".hoodie"
    ICEBERG = "metadata"
    STREAM = "_spark_metadata"


_ICEBERG_VERSION = r"(v\d+|\d+-[^/]*?)(\.gz)?\.metadata\.json"
_LOG_PATH = re.compile(
    rf"/(_delta_log|\.hoodie|_spark_metadata)(?=/|$)|/(metadata)/{_ICEBERG_VERSION}"
)


@dataclass(frozen=True)
class Table:
    """A table's format, and the path of its folder."""

    format: Format
    root: str

    def refusal(self, why: str) -> DataError:
        """Return the error for a table that cannot be read in the way that was asked for."""
        if self.format is Format.STREAM:
            what = "the output of a Spark stream (see its _spark_metadata)"
            reader = "spark.read"
        else:
            what = f"a table in {self.format.name.title()} format"
            reader = f'spark.read.format("{self.format.name.lower()}")'
        return DataError(
            f"{self.root} is {what}, whose folder also keeps rows that are no part of it. "
            f"{why} You can read the whole folder with {reader}, and use that DataFrame."
        )


def tables_among(paths: Iterable[str], formats: Iterable[Format]) -> dict[str, Table]:
    """Return the tables whose logs are among some paths, by their folders."""
    found = set()
    for path in paths:
        if match := _LOG_PATH.search(path):
            found.add(Table(Format(match[1] or match[2]), path[: match.start()]))
    tables: dict[str, Table] = {}
    for each in formats:
        for table in found:
            if table.format is each:
                tables.setdefault(table.root, table)
    return tables


class TableFinder:
    """Finds the table that a path lies in. It asks the file system once for each folder."""

    def __init__(self, filesystem: "AbstractFileSystem", formats: Iterable[Format]) -> None:
        self._filesystem = filesystem
        self._formats = list(formats)
        self._known: dict[str, Table | None] = {}

    def learn(self, folder: str, listing: Iterable[str]) -> None:
        """Record a folder's recursive listing, which saves a request for each subfolder."""
        names = list(listing)
        for name in names:
            parent = posixpath.dirname(name)
            while len(parent) >= len(folder) and parent not in self._known:
                self._known[parent] = None
                parent = posixpath.dirname(parent)
        self._known.update(tables_among(names, self._formats))

    def around(self, path: str) -> Table | None:
        """Return the innermost table that holds a file or folder."""
        if path.startswith(("http://", "https://")):  # A web server may answer to any path.
            return None
        folder = posixpath.dirname(path)
        while folder.strip("/"):
            if folder not in self._known:
                self._known[folder] = self._ask(folder)
            if table := self._known[folder]:
                return table
            folder = posixpath.dirname(folder)
        return None

    def _ask(self, folder: str) -> Table | None:
        for each in self._formats:
            log = f"{folder}/{each.value}"
            try:
                if not self._filesystem.isdir(log):
                    continue
                if each is not Format.ICEBERG:
                    return Table(each, folder)
                if tables_among(self._filesystem.ls(log, detail=False), [each]):
                    return Table(each, folder)
            except PermissionError:  # Access often ends above the user's own folder.
                continue
        return None


def committed_names(filesystem: "AbstractFileSystem", table: Table) -> set[str]:
    """Return the names of the files that a Spark stream has committed. Each holds a UUID."""
    batches = {}
    for path in filesystem.ls(f"{table.root}/{table.format.value}", detail=False):
        if match := re.search(r"/(\d+)(\.compact)?$", path):
            batches[int(match[1])] = path
    # A compacted batch repeats all before it.
    first = max((n for n, path in batches.items() if path.endswith(".compact")), default=0)
    names = set()
    for number in range(first, max(batches, default=-1) + 1):
        try:
            version, *lines = filesystem.cat_file(batches[number]).splitlines()
            entries = [json.loads(line) for line in lines]
        except (KeyError, ValueError):
            raise table.refusal(f"Batch {number} of its log is missing or damaged.") from None
        if version != b"v1":
            raise table.refusal(f"orca cannot read version {version!r} of its log.")
        for entry in entries:
            if entry["action"] == "add":
                names.add(urllib.parse.unquote(posixpath.basename(entry["path"])))
    return names


def check_dataset(dataset: "pyarrow.dataset.Dataset") -> None:
    """Raise if a pyarrow Dataset bypasses a table's log, and so would read invalid rows."""
    from fsspec.implementations.arrow import ArrowFSWrapper

    for child in getattr(dataset, "children", ()):
        check_dataset(child)
    if getattr(dataset, "filesystem", None) is None:
        return
    paths = dataset.files
    if isinstance(dataset.filesystem, pyarrow.fs.LocalFileSystem):
        filesystem = files.locate("/")[0]
        paths = [os.path.abspath(path) for path in paths]
    elif not isinstance(dataset.filesystem, pyarrow.fs.PyFileSystem):
        filesystem = ArrowFSWrapper(dataset.filesystem, skip_instance_cache=True)
    elif isinstance(dataset.filesystem.handler, pyarrow.fs.FSSpecHandler):
        filesystem = dataset.filesystem.handler.fs
    else:  # Another library's own, as DeltaTable.to_pyarrow_dataset() has.
        return
    check_files(filesystem, paths)


def check_files(filesystem: "AbstractFileSystem", paths: Iterable[str]) -> None:
    """Raise if these files, read without their table's log, give rows that are not in the table."""
    finder = TableFinder(filesystem, Format)
    by_table: dict[Table, set[str]] = {}
    for path in paths:
        if table := finder.around(path):
            by_table.setdefault(table, set()).add(path)
    for table, listed in by_table.items():
        if not _are_plain_and_live(filesystem, table, listed):
            why = "A Dataset of its files ignores its log."
            if table.format is Format.DELTA:
                why += " Pass deltalake's DeltaTable(path) itself."
            raise table.refusal(why)


def _are_plain_and_live(filesystem: "AbstractFileSystem", table: Table, paths: set[str]) -> bool:
    if table.format is Format.STREAM:
        return set(map(posixpath.basename, paths)) <= committed_names(filesystem, table)
    if table.format is not Format.DELTA or not files.is_local(filesystem):
        return False
    version, live = _delta.latest(table.root)
    whole = {f"{table.root}/{file.path}" for file in live if file.deleted is None}
    return paths <= whole and not version.maps_columns
