"""Reads a Parquet file or a row group as Arrow, with the columns and rows that its table has."""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs

from orca._runtime import files
from orca.data import _delta
from orca.data._spark_parquet import Conversion, JulianDates
from orca.errors import DataError

# pandas stores an index without a name as a column like this.
STORED_INDEX = re.compile(r"__index_level_\d+__")
_BATCH_ROWS = 16_384


@dataclass(frozen=True)
class Piece:
    """A file, or one of its row groups."""

    location: str
    schema: pa.Schema
    # The columns that its folders or its table's log give, with one value for all its rows.
    constants: dict[str, pa.Scalar]
    # The Delta table that the file belongs to, if any.
    table: _delta.Table | None = None
    # The sorted numbers of the rows that are deleted, counted from the piece's first.
    deleted: np.ndarray | None = None
    row_group: int | None = None

    @classmethod
    def of_delta(cls, location: str, table: _delta.Table, file: _delta.LiveFile) -> "Piece":
        """Return the piece for a whole file of a Delta table."""
        constants = {}
        for name, value in file.partition.items():
            constants[name] = pa.scalar(value, table.schema.field(name).type)
        return cls(location, table.schema, constants, table, file.deleted)

    @property
    def columns(self) -> list[str]:
        """The names of its columns, without an index that has no name."""
        names = dict.fromkeys([*self.schema.names, *self.constants])
        return [name for name in names if not STORED_INDEX.fullmatch(name)]


def open_file(location: str, table: _delta.Table | None = None) -> ds.ParquetFileFragment:
    """Open a file, and read its footer."""
    # In Arrow's default of nanoseconds, Spark's INT96 wraps round outside the years 1677 to 2262.
    parquet = ds.ParquetFileFormat(coerce_int96_timestamp_unit="us")
    filesystem, path = _locate(location, table)
    try:
        fragment = parquet.make_fragment(path, filesystem)
        fragment.ensure_complete_metadata()
    except (pa.ArrowException, OSError) as error:
        if table is not None:
            raise table.failure(location, error) from None
        raise DataError(f"{location} is missing, or is not whole Parquet: {error}") from None
    return fragment


def _locate(location: str, table: _delta.Table | None) -> tuple[pyarrow.fs.FileSystem, str]:
    if table is not None and table.store is not None:
        return table.store.locate(location)
    filesystem, path = files.locate(location)
    if files.is_local(filesystem):
        return pyarrow.fs.LocalFileSystem(), path
    return pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(filesystem)), path


def row_groups(piece: Piece) -> list[Piece]:
    """Return a piece for each row group of a file."""
    for index in (piece.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] is not None:
            return [piece]  # Only its start and step are stored, and those are the whole file's.
    pieces = []
    start = 0
    for group in open_file(piece.location, piece.table).row_groups:
        deleted = _deleted_among(piece, start, group.num_rows)
        pieces.append(dataclasses.replace(piece, row_group=group.id, deleted=deleted))
        start += group.num_rows
    return pieces or [piece]


def _deleted_among(piece: Piece, start: int, rows: int) -> np.ndarray | None:
    """Return which of the rows from ``start`` on are deleted, counted from there."""
    if piece.deleted is None:
        return None
    first, last = np.searchsorted(piece.deleted, [start, start + rows])
    return piece.deleted[first:last] - start


class PieceReader:
    """Reads the columns of ``schema`` from a piece. A column that the piece lacks is null.

    Row groups in which no row can pass ``condition`` may be left out.
    """

    def __init__(
        self, piece: Piece, schema: pa.Schema, condition: ds.Expression | None = None
    ) -> None:
        self._piece = piece
        self._schema = schema
        fragment = open_file(piece.location, piece.table)
        self._physical = fragment.physical_schema
        julian = JulianDates.of(piece.location, fragment.metadata.metadata or {})
        self._conversion = Conversion(piece.table is not None and piece.table.maps_columns, julian)
        if piece.row_group is not None:
            fragment = fragment.subset(row_group_ids=[piece.row_group])
        if condition is not None and self._conversion.is_plain and piece.deleted is None:
            fragment = fragment.subset(condition, schema)
        self._fragment = fragment
        wanted = set(schema.names) - set(piece.constants)
        self._fields = {field.name: field for field in piece.schema if field.name in wanted}
        names = set(map(self._conversion.stored_name, self._fields.values()))
        self._stored_names = [name for name in self._physical.names if name in names]

    def table(self) -> pa.Table:
        """Return all the rows at once."""
        try:
            return self._converted(self._fragment.to_table(self._physical, self._stored_names), 0)
        except (pa.ArrowException, OSError) as error:
            raise self._failure(error) from None

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the rows in small batches, none of them empty."""
        options = {"batch_size": _BATCH_ROWS, "batch_readahead": 1, "use_threads": False}
        start = 0
        try:
            for stored in self._fragment.to_batches(self._physical, self._stored_names, **options):
                table = self._converted(pa.Table.from_batches([stored]), start)
                yield from filter(len, table.to_batches())
                start += stored.num_rows
        except (pa.ArrowException, OSError) as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> DataError:
        if self._piece.table is not None:
            return self._piece.table.failure(self._piece.location, error)
        return DataError(f"Cannot read {self._piece.location}: {error}")

    def _converted(self, stored: pa.Table, start: int) -> pa.Table:
        """Return the table's rows for stored ones, which begin at row ``start`` of the piece."""
        constants = self._piece.constants
        columns = {}
        for field in self._schema:
            if field.name in constants:
                value = constants[field.name].cast(field.type)
                columns[field.name] = pa.repeat(value, stored.num_rows)
            elif field.name in self._fields:
                columns[field.name] = self._column(stored, field)
            elif not STORED_INDEX.fullmatch(field.name):
                columns[field.name] = pa.nulls(stored.num_rows, field.type)
        table = pa.table(columns)
        deleted = _deleted_among(self._piece, start, stored.num_rows)
        if deleted is None or not len(deleted):
            return table
        kept = np.ones(table.num_rows, bool)
        kept[deleted] = False
        return table.filter(kept)

    def _column(self, stored: pa.Table, field: pa.Field) -> pa.ChunkedArray:
        """Convert a column to the piece's own type, and then to the type that all pieces share."""
        column = self._conversion.column(stored, self._fields[field.name])
        if column.type == field.type:
            return column
        return Conversion().column(pa.table({field.name: column}), field)


def read_batches(schema: pa.Schema, piece: Piece) -> Iterator[pa.RecordBatch]:
    """Yield a piece's rows in small batches, with the columns of ``schema``."""
    return PieceReader(piece, schema).batches()
