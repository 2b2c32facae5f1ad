"""Reads a Delta table's log, through ``deltalake``."""

import importlib.util
import urllib.parse
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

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


@dataclass(frozen=True)
class LiveFile:
    """A data file of a table's latest version."""

    # Relative to the table's folder. A shallow clone has URLs here.
    path: str
    size: int
    partition: dict[str, Any]
    # The numbers of the rows that its deletion vector removes.
    deleted: np.ndarray | None


@dataclass(frozen=True)
class Version:
    """The schema and the data files of a table's latest version."""

    schema: pa.Schema
    # Whether the files store the columns under the physical names in the schema's metadata.
    maps_columns: bool
    files: list[LiveFile]


def latest(location: str) -> Version:
    """Return the schema and the live files of the table in a folder."""
    if not importlib.util.find_spec("deltalake"):
        raise ImportError(
            f"The Delta table {location} needs the extra delta: pip install deltalake",
            name="deltalake",
        )
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    try:
        table = DeltaTable(location)
        mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none")
        _require_known_features(location, table, mapping)
        return Version(pa.schema(table.schema().to_arrow()), mapping != "none", _live_files(table))
    except (DeltaError, OSError) as error:
        raise DataError(
            f"Cannot read the log of the Delta table {location}: {error}. {USE_SPARK}"
        ) from None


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
