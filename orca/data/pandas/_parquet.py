"""Plans the reading of Parquet files on the driver, and reads one piece of them in a task."""

import dataclasses
import datetime
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs
import pyarrow.parquet as pq

from orca._runtime.arguments import suggest
from orca.data import _frames, _spark_parquet
from orca.data._pieces import STORED_INDEX, Piece, PieceReader, open_file
from orca.data.pandas import _folders, _numbers
from orca.data.pandas._listing import File
from orca.errors import DataError


def whole_files(listed: list[File]) -> list[Piece]:
    """Return a piece for each file."""

    def schema_of(file: File) -> pa.Schema:
        if file.table is not None:
            return file.table.schema
        return _spark_parquet.written_schema(open_file(file.location).physical_schema)

    with ThreadPoolExecutor(16) as threads:
        schemas = list(threads.map(schema_of, listed))
    stored_types = {field.name: field.type for field in schemas[0]}
    from_folders = _folders.columns([file.folders for file in listed], stored_types)
    pieces = []
    for place, (file, schema) in enumerate(zip(listed, schemas, strict=True)):
        constants = {name: values[place] for name, values in from_folders.items()}
        if file.table is not None and file.entry is not None:
            piece = Piece.of_delta(file.location, file.table, file.entry)
            pieces.append(dataclasses.replace(piece, constants=constants | piece.constants))
            continue
        for name in set(schema.names) - set(file.folders):
            constants.pop(name, None)
        pieces.append(Piece(file.location, schema, constants))
    return pieces


class Scan:
    """The columns and rows that one call of ``read_parquet`` asks for."""

    def __init__(self, pieces: list[Piece], columns: list[str] | None, filters: Any) -> None:
        self._columns = None if columns is None else list(columns)
        # Which columns must be read. An expression does not tell which it uses.
        needed = None
        if columns is not None and not isinstance(filters, ds.Expression):
            needed = set(columns)
            for name, _, _ in itertools.chain.from_iterable(_alternatives(filters)):
                needed.add(name if isinstance(name, str) else name[0])
        self._schema = _common_schema(pieces, needed)
        self._condition = filters
        if filters is not None and not isinstance(filters, ds.Expression):
            typed = [[self._typed(*test) for test in group] for group in _alternatives(filters)]
            self._condition = pq.filters_to_expression(typed)

    def _typed(self, name: Any, operator: str, value: Any) -> tuple[Any, str, Any]:
        """Convert a filter's value to its column's type. A time without a zone is taken as UTC."""
        if not isinstance(name, str):  # The path of a nested field.
            return name, operator, value
        if name not in self._schema.names:
            raise DataError(
                f"filters names no column {name!r}. {suggest(name, self._schema.names)}"
            )
        kind = self._schema.field(name).type

        def convert(each: Any) -> Any:
            if isinstance(each, str) and (pa.types.is_date(kind) or pa.types.is_floating(kind)):
                return pa.scalar(each).cast(kind).as_py()
            if isinstance(each, str) and pa.types.is_timestamp(kind):
                each = pd.Timestamp(each)
            if isinstance(each, datetime.datetime) and getattr(kind, "tz", None):
                return each.replace(tzinfo=each.tzinfo or datetime.UTC)
            return each

        try:
            if operator in ("in", "not in"):
                return name, operator, [convert(each) for each in value]
            return name, operator, convert(value)
        except ValueError as error:
            raise DataError(
                f"filters compares {name!r}, a {kind}, with {value!r}: {error}"
            ) from None

    def possible(self, pieces: list[Piece]) -> list[bool]:
        """Return for each piece whether its partition values could pass the filters."""
        if self._condition is None:
            return [True] * len(pieces)
        parquet = ds.ParquetFileFormat()
        local = pyarrow.fs.LocalFileSystem()
        fragments: list[ds.Fragment] = []
        for piece in pieces:  # These are never opened.
            known = ds.scalar(True)
            for name, value in piece.constants.items():
                if name not in self._schema.names:
                    continue
                if value.is_valid:
                    known &= ds.field(name) == value
                else:
                    known &= ds.field(name).is_null()
            fragments.append(parquet.make_fragment(f"/{len(fragments)}", local, known))
        dataset = ds.FileSystemDataset(fragments, self._schema, parquet, local)
        try:
            kept = {fragment.path for fragment in dataset.get_fragments(self._condition)}
        except pa.ArrowException as error:
            raise DataError(f"filters do not fit the columns' types: {error}") from None
        return [fragment.path in kept for fragment in fragments]

    def read(self, piece: Piece) -> pd.DataFrame:
        """Return a piece's rows."""
        table = PieceReader(piece, self._schema, self._condition).table()
        if self._condition is not None:
            table = table.filter(self._condition)
        if self._columns is not None:
            table = table.select(self._columns)
        # Each file has its own index and categories.
        frame = _to_pandas(table.replace_schema_metadata(piece.schema.metadata))
        return frame if self._columns is not None else with_stored_index(frame)


def _alternatives(filters: Any) -> list[list[Any]]:
    """Return pyarrow's filters in disjunctive form: a row must pass all tests of any one list."""
    if filters is None:
        return []
    if not filters or not all(filters):
        raise ValueError("filters is empty. Pass None to read all rows.")
    is_flat = isinstance(filters[0][0], str)
    return [filters] if is_flat else filters


def _common_schema(pieces: list[Piece], needed: set[str] | None) -> pa.Schema:
    schemas = []
    for piece in pieces:
        types = {field.name: field.type for field in piece.schema}
        types.update({name: value.type for name, value in piece.constants.items()})
        if needed:
            types = {name: kind for name, kind in types.items() if name in needed}
        schemas.append(pa.schema(list(types.items())))
    # Spark's instants have a zone, and the same column from another writer may have none.
    zones = {field.name: field.type.tz for each in schemas for field in each if _has_zone(field)}
    schemas = [pa.schema([_in_zone(field, zones) for field in each]) for each in schemas]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(
            f"{pieces[0].location} and the files read with it differ in a column's type: {error}"
        ) from None


def _has_zone(field: pa.Field) -> bool:
    return getattr(field.type, "tz", None) is not None


def _in_zone(field: pa.Field, zones: dict[str, str]) -> pa.Field:
    if pa.types.is_timestamp(field.type) and zones.get(field.name) == "UTC":
        return field.with_type(pa.timestamp(field.type.unit, "UTC"))
    return field


def _to_pandas(table: pa.Table) -> pd.DataFrame:
    """Return a table as pandas reads it, but with nested columns as a DataFrame's shards have."""
    with _frames.refusing_far_times():
        frame = table.to_pandas()
    for name in _numbers.maybe_rounded(frame):
        if str(name) in table.column_names and pa.types.is_integer(table[str(name)].type):
            frame[name] = pd.array(table[str(name)].to_pylist())
    for field in table.schema:
        if pa.types.is_nested(field.type) and field.name in frame:
            if frame[field.name].dtype == object:
                frame[field.name] = _frames.to_series(table[field.name]).to_numpy()
    return frame


def with_stored_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Restore an index whose pandas metadata was lost, as when Spark copied the file."""
    levels = [name for name in frame if isinstance(name, str) and STORED_INDEX.fullmatch(name)]
    if not levels:
        return frame
    if any(frame.index.names):
        return frame.drop(columns=levels)
    return frame.set_index(levels).rename_axis([None] * len(levels))
