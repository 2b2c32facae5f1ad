"""Writes the Parquet files of ``predict(output_dir=...)``, from a worker or a Spark task.

Each attempt writes draft files under unique names. The driver publishes only the drafts that
finished attempts report to it.
"""

import contextlib
import itertools
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from orca._arrow import arrays, batches
from orca._arrow.selection import Finder, finder_for
from orca._runtime import files
from orca.errors import ClusterError, DataError

# Readers of Parquet folders skip names that begin with an underscore.
DRAFTS = "_pending"
OPEN = f"{DRAFTS}/open"
INDEXES = "_index"
_GROUP_BYTES = 16 << 20
# A file is read back as one shard.
_FILE_BYTES = 256 << 20


@dataclass(frozen=True)
class OutputFile:
    """Describes a draft file that has been written completely."""

    name: str
    rows: int
    schema: pa.Schema
    # The form of the input rows: "frame", "dict" or "table".
    form: str
    # The columns that hold only nulls, whose types are therefore unreliable.
    blank: frozenset[str]
    # The information needed to restore a pandas frame's index.
    index: Any = None


@dataclass(frozen=True)
class Output:
    """Writes one call's predictions to ``folder``, with the input columns in ``keep``."""

    folder: str
    keep: list[str] | None
    added: list[str]

    def kept(self, find: Finder[Any]) -> dict[str, list[int]]:
        """Return the place of each column to keep, by the name that it is written under."""
        names = [name for name, _ in find.fields]
        paths = [[top] for top in range(len(names))]
        if self.keep is not None:
            paths = list(map(find, self.keep))
            pairs = zip(self.keep, paths, strict=True)
            names = [given if len(path) > 1 else names[path[0]] for given, path in pairs]
        seen = {name.lower() for name in self.added}
        for name in names:  # Spark cannot read names that differ only in case.
            if name.lower() in seen:
                raise DataError(
                    f"The files in output_dir would have two columns named {name!r}. Rename the "
                    "data's, or pass keep_cols without it."
                )
            seen.add(name.lower())
        return dict(zip(names, paths, strict=True))

    def beside(self, rows: pa.RecordBatch, column: pa.Array) -> pa.RecordBatch:
        """Return the kept columns of ``rows``, followed by the predictions."""
        columns = {}
        for name, (top, *steps) in self.kept(finder_for(rows.schema)).items():
            columns[name] = rows.column(top)
            for step in steps:
                columns[name] = columns[name].flatten()[step]
        return self.joined(columns, column)

    def joined(self, kept: dict[str, pa.Array], column: pa.Array) -> pa.RecordBatch:
        """Return some columns with the predictions after them."""
        added = column.flatten() if len(self.added) > 1 else [column]
        return pa.RecordBatch.from_arrays(
            [*map(_for_spark, kept.values()), *added], [*kept, *self.added]
        )

    def write(self, rows: Iterable[pa.RecordBatch], form: str = "table") -> list[OutputFile]:
        """Write batches in their order, in as few drafts as their size and their types allow."""
        parts: list[OutputFile] = []
        for schema, run in itertools.groupby(filter(len, rows), lambda batch: batch.schema):
            groups = _groups(run)
            for first in groups:
                rest = itertools.islice(groups, _FILE_BYTES // _GROUP_BYTES - 1)
                parts.append(self.draft(schema, itertools.chain([first], rest), form))
        return parts

    def draft(self, schema: pa.Schema, groups: Iterable[pa.Table], form: str) -> OutputFile:
        """Write one draft file, and return its description."""
        filesystem, path = files.locate(self.folder)
        if not filesystem.exists(f"{path}/{OPEN}"):
            raise ClusterError(
                f"A worker or a Spark task cannot see {self.folder}. output_dir must be a folder "
                "or URL that they and the driver all reach, and as the same user."
            )
        name = f"{DRAFTS}/{uuid.uuid4().hex}.parquet"
        rows = 0
        blank = frozenset(schema.names)
        # Floats seldom repeat, and trying a dictionary takes most of the time of writing them.
        repeating = [each.name for each in schema if _may_repeat(each.type)]
        with (
            filesystem.open(f"{path}/{name}", "wb") as file,
            pq.ParquetWriter(file, schema, use_dictionary=repeating) as writer,
        ):
            for group in groups:
                writer.write_table(group)
                rows += group.num_rows
                blank = frozenset(n for n in blank if group[n].null_count == group.num_rows)
        return OutputFile(name, rows, schema, form, blank)


def read(location: str) -> pa.Table:
    """Return the rows of one file."""
    filesystem, path = files.locate(location)
    try:
        with filesystem.open(path, "rb") as file:
            return pq.ParquetFile(file).read(use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise DataError(
            f"Cannot read {location}: {error}. These shards need the files that predict wrote."
        ) from None


def _may_repeat(kind: pa.DataType) -> bool:
    return not (pa.types.is_floating(kind) or pa.types.is_nested(kind))


def _groups(rows: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    run = []
    size = 0
    for batch in rows:
        for piece in batches.split(batch):
            run.append(piece)
            if (size := size + piece.nbytes) >= _GROUP_BYTES:
                yield pa.Table.from_batches(run)
                run = []
                size = 0
    if run:
        yield pa.Table.from_batches(run)


def _for_spark(column: pa.Array) -> pa.Array:
    """Return a column in a form that Parquet can hold and Spark can read.

    pandas gives times in nanoseconds, which Spark refuses. They become microseconds if nothing
    is lost.
    """
    if pa.types.is_dictionary(column.type) and column.dictionary.null_count:
        # Parquet wants the nulls among the indices, and not in the dictionary.
        column = column.dictionary_decode().dictionary_encode().cast(column.type)
    if getattr(arrays.leaf_type(column.type), "unit", None) == "ns":
        with contextlib.suppress(pa.ArrowInvalid):
            return column.cast(_in_microseconds(column.type))
    return column


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    if arrays.is_list(kind):
        return pa.list_(_in_microseconds(kind.value_type))
    return pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) else kind
