"""Reads a Delta table's log, through ``deltalake``."""

import importlib.util
import re
import urllib.parse
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.fs

from orca._runtime import redaction
from orca.errors import DataError

if TYPE_CHECKING:
    from deltalake import DeltaTable

# The table features that orca reads, or that leave the data files as they are.
_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}
USE_SPARK = 'Read it with spark.read.format("delta"), and use that DataFrame.'
# In these URLs the text before the @ names a container, and not a user.
_AZURE_SCHEMES = ("abfs", "abfss", "wasb", "wasbs")


@dataclass(frozen=True)
class LiveFile:
    """A data file of one version of a table."""

    # Relative to the table's folder. A shallow clone has URLs here.
    path: str
    size: int
    partition: dict[str, Any]
    # The numbers of the rows that its deletion vector removes.
    deleted: np.ndarray | None

    @property
    def is_elsewhere(self) -> bool:
        """Whether it is another table's file, which the log names by its whole location."""
        return re.match(r"/|[A-Za-z][\w+.-]*:/", self.path) is not None


@dataclass(frozen=True, repr=False)
class Store:
    """Reaches remote files as a ``DeltaTable`` does. Its URI and its options may hold secrets."""

    uri: str
    options: dict[str, str]

    def locate(self, location: str) -> tuple[pyarrow.fs.FileSystem, str]:
        """Return the file system of one of the table's files, and the path within it."""
        from deltalake.fs import DeltaStorageHandler

        folder = f"{_public_location(self.uri)}/"
        if location.startswith(folder):
            root = self.uri
            path = location.removeprefix(folder)
        else:  # A shallow clone's file.
            scheme, _, rest = location.partition("://")
            host, _, path = rest.partition("/")
            root = f"{scheme}://{host}"
        return pyarrow.fs.PyFileSystem(DeltaStorageHandler(root, self.options)), path


@dataclass(frozen=True)
class Table:
    """One version of a table: all that a worker needs, beside a file's entry, to read that file."""

    # A path or a URL, without credentials.
    location: str
    version: int
    schema: pa.Schema
    # Whether the files store the columns under the physical names in the schema's metadata.
    maps_columns: bool
    # None if its files are opened like any others: from disk, or through fsspec.
    store: Store | None = None

    def location_of(self, file: LiveFile) -> str:
        """Return the path or the URL of one of its files."""
        return file.path if file.is_elsewhere else f"{self.location}/{file.path}"

    def failure(self, location: str, error: Exception) -> DataError:
        """Return the error for one of its files that cannot be read."""
        table = f"version {self.version} of the Delta table {self.location}"
        if isinstance(error, FileNotFoundError):
            return DataError(
                f"{location} is missing, although it is part of {table}. VACUUM removes the "
                "files of old versions, so read a newer version. If the table is on a local "
                "disk, every worker must see that disk."
            )
        reason = _without_secrets(error, self.store)
        return DataError(f"Cannot read {location} of {table}: {reason}")


def latest(location: str) -> tuple[Table, list[LiveFile]]:
    """Return the latest version of the table in a folder, and its files."""
    if not importlib.util.find_spec("deltalake"):
        raise ImportError(
            f"The Delta table {location} needs the extra delta: pip install deltalake",
            name="deltalake",
        )
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    try:
        table = DeltaTable(location)
    except (DeltaError, OSError) as error:
        raise DataError(
            f"Cannot read the log of the Delta table {location}: {error}. {USE_SPARK}"
        ) from None
    return _read_log(table, None)


def loaded(table: "DeltaTable") -> tuple[Table, list[LiveFile]]:
    """Return the version that a table object has loaded, and its files."""
    if table.table_uri.startswith("file:"):
        return _read_log(table, None)
    # deltalake has no public API for a table's storage options.
    options = table._storage_options or {}  # noqa: SLF001
    return _read_log(table, Store(table.table_uri, dict(options)))


def _read_log(table: "DeltaTable", store: Store | None) -> tuple[Table, list[LiveFile]]:
    from deltalake.exceptions import DeltaError

    location = _public_location(table.table_uri)
    try:
        mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none")
        _require_known_features(location, table, mapping)
        schema = pa.schema(table.schema().to_arrow())
        files = _live_files(table)
    except (DeltaError, OSError, pa.ArrowException) as error:
        raise DataError(
            f"Cannot read the log or the deletion vectors of version {table.version()} of the "
            f"Delta table {location}: {_without_secrets(error, store)}. If VACUUM has removed "
            f"them, read a newer version. If not: {USE_SPARK}"
        ) from None
    return Table(location, table.version(), schema, mapping != "none", store), files


def _public_location(uri: str) -> str:
    """Return a table's path, or its URL without the user, the password and the query."""
    parts = urllib.parse.urlsplit(uri)
    path = urllib.parse.unquote(parts.path).rstrip("/")
    if parts.scheme == "file":
        return path
    host = parts.netloc.rpartition("@")[2]
    if parts.scheme in _AZURE_SCHEMES and parts.username:
        host = f"{parts.username}@{host}"
    return f"{parts.scheme}://{host}{path}"


def _without_secrets(error: Exception, store: Store | None) -> str:
    return redaction.Secrets(None if store is None else store.options).in_text(str(error))


def _require_known_features(location: str, table: "DeltaTable", mapping: str) -> None:
    features = {name.removesuffix("-preview") for name in table.protocol().reader_features or ()}
    unknown = sorted(features - _FEATURES)
    if mapping not in ("none", "name"):
        unknown.append(f"column mapping by {mapping}")
    if unknown:
        raise DataError(
            f"The Delta table {location} uses {', '.join(unknown)}, which orca cannot read. "
            + USE_SPARK
        )


def _live_files(table: "DeltaTable") -> list[LiveFile]:
    actions = pa.table(table.get_add_actions())
    wanted = {"path", "size_bytes", "partition", "deletion_vector"}
    rows = actions.select([name for name in actions.column_names if name in wanted]).to_pylist()
    deleted = _deleted_rows(table)
    files = []
    for row in rows:
        path = urllib.parse.unquote(row["path"])
        removed = None
        if row.get("deletion_vector") is not None:
            candidates = deleted[path.rpartition("/")[2]]
            removed = next(found for url, found in candidates if url.endswith(path))
        files.append(LiveFile(path, row["size_bytes"], row.get("partition") or {}, removed))
    return sorted(files, key=lambda file: file.path)


def _deleted_rows(table: "DeltaTable") -> dict[str, list[tuple[str, np.ndarray]]]:
    """Return the URL and the deleted rows of each file that has some, by the file's name."""
    found: dict[str, list[tuple[str, np.ndarray]]] = {}
    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return found
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for quoted, kept in zip(batch["filepath"], batch["selection_vector"], strict=True):
            url = urllib.parse.unquote(quoted.as_py())
            rows = np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False))
            found.setdefault(url.rpartition("/")[2], []).append((url, rows))
    return found
