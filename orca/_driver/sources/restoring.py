"""Restores the types and values that Spark or pandas wrote, where Arrow reads them differently."""

import json
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, spans
from orca.data._spark_parquet import Conversion, JulianDates, written_schema

if TYPE_CHECKING:
    from pyarrow.dataset import Dataset, Fragment

# The metadata key under which Spark's Parquet files store their Spark schema.
SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
# 64 bits of nanoseconds span 584 years, so the years 1 to 9999 overflow this many times.
_OVERFLOWS = range(-4, 15)


def in_microseconds(fragment: "Fragment") -> "Fragment":
    """Return a Dataset fragment that reads Parquet's INT96 timestamps as microseconds.

    By default Arrow reads them as nanoseconds, in which 9999-12-31 overflows into 1816.
    """
    import pyarrow.dataset as ds

    if not isinstance(fragment, ds.ParquetFileFragment):
        return fragment
    options = fragment.format.read_options
    options.coerce_int96_timestamp_unit = "us"
    file_format = ds.ParquetFileFormat(options, fragment.format.default_fragment_scan_options)
    source = fragment.path if fragment.buffer is None else fragment.buffer
    row_groups = [group.id for group in fragment.row_groups]
    return file_format.make_fragment(
        source, fragment.filesystem, fragment.partition_expression, row_groups
    )


def schema_of(dataset: "Dataset", fragments: list["Fragment"]) -> pa.Schema:
    """Return a Dataset's schema, with the types ``in_microseconds`` gives its first fragment."""
    schema = dataset.schema
    if not (fragments and has_times(schema)):
        return schema
    first = fragments[0]
    by_default = {field.name: field.type for field in first.physical_schema}
    wanted = {field.name: field.type for field in in_microseconds(first).physical_schema}
    for place, field in enumerate(schema):
        if by_default.get(field.name) == field.type:
            schema = schema.set(place, field.with_type(wanted[field.name]))
    return schema


def has_times(schema: pa.Schema) -> bool:
    """Whether any column holds timestamps or dates, at any depth."""
    return any("timestamp" in text or "date32" in text for text in map(str, schema.types))


def batches_of(table: pa.Table) -> list[pa.RecordBatch]:
    """Return the batches of a table that was read elsewhere, restored by ``as_written``."""
    return [as_written(batch, table.schema) for batch in table.to_batches()]


def with_null_partitions(table: pa.Table) -> pa.Table:
    """Replace Hive's folder name for a null partition, which Ray reads as text, by null."""
    import pyarrow.compute as pc

    for place, field in enumerate(table.schema):
        if pa.types.is_string(field.type):
            is_null = pc.equal(table.column(place), "__HIVE_DEFAULT_PARTITION__")
            if pc.any(is_null).as_py():
                column = pc.if_else(is_null, None, table.column(place))
                table = table.set_column(place, field, column)
    return table


def as_written(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Return a batch with the types that the metadata of its table's ``schema`` records."""
    written = written_schema(batch.schema.with_metadata(schema.metadata or {}))
    spans_by_name = {field.name: field for field in schema if _is_unregistered_span(field)}
    if written.types == batch.schema.types and not spans_by_name:
        return batch
    columns = []
    for field, column in zip(written, batch.columns, strict=True):
        if field.name in spans_by_name:
            columns.append(_registered(column, spans_by_name[field.name]))
        else:
            columns.append(_as_type(column, field.type))
    return pa.RecordBatch.from_arrays(columns, written.names, metadata=schema.metadata)


def in_todays_calendar(batch: pa.RecordBatch, fragment: "Fragment") -> pa.RecordBatch:
    """Return a batch with its dates converted, if Spark wrote the file in the Julian calendar."""
    import pyarrow.dataset as ds

    if not (isinstance(fragment, ds.ParquetFileFragment) and has_times(batch.schema)):
        return batch
    notes = fragment.metadata.metadata or {}
    if (julian := JulianDates.of(fragment.path, notes)) is None:
        return batch
    table = pa.Table.from_batches([batch])
    written = written_schema(batch.schema.with_metadata(notes))
    columns = [Conversion(julian=julian).column(table, field).chunk(0) for field in written]
    return pa.RecordBatch.from_arrays(columns, schema=written)


def _as_type(column: pa.Array, written: pa.DataType) -> pa.Array:
    """Return a column with the type that Spark wrote, but with timestamps in microseconds."""
    kind = column.type
    if kind == written:
        return column
    if pa.types.is_timestamp(kind):
        column = _without_overflow(column)
        return column.cast(pa.timestamp(column.type.unit, written.tz))
    if pa.types.is_struct(kind):
        pairs = zip(column.flatten(), written, strict=True)
        children = [_as_type(child, field.type) for child, field in pairs]
        names = [field.name for field in kind]
        return pa.StructArray.from_arrays(children, names, mask=column.is_null())
    if pa.types.is_map(kind):
        entries = column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        keys, items = entries.flatten().flatten()
        keys = _as_type(keys, written.key_type)
        items = _as_type(items, written.item_type)
        return pa.MapArray.from_arrays(_offsets(entries), keys, items)
    if arrays.is_list(kind):
        items = _as_type(column.flatten(), written.value_type)
        return pa.ListArray.from_arrays(_offsets(column), items)
    return column.cast(written)


def _offsets(lists: pa.Array) -> pa.Array:
    """Return where each list begins among the flattened items. A null offset makes a null list."""
    offsets = np.append(0, np.cumsum(arrays.lengths(lists)))
    is_null = np.append(lists.is_null().to_numpy(zero_copy_only=False), False)
    return pa.array(offsets, pa.int32(), mask=is_null)


def _without_overflow(column: pa.Array) -> pa.Array:
    """Return Spark's timestamps in microseconds, undoing overflows from a read as nanoseconds.

    Spark stores only whole microseconds. Each overflow subtracts 2**64 nanoseconds, which is not a
    whole number of microseconds, so a value's last three digits show how often it overflowed.
    """
    if column.type.unit != "ns":
        return column
    microseconds, digits = np.divmod(arrays.to_whole(column.view(pa.int64()), ()), 1000)
    explained = np.zeros(len(column), bool)
    for count in _OVERFLOWS:
        lost, lost_digits = divmod(count * 2**64, 1000)
        rows = (digits + lost_digits) % 1000 == 0
        microseconds[rows] += lost + (lost_digits > 0)
        explained |= rows
    if not explained.all():  # The column has been replaced since Spark wrote it.
        return column
    is_null = column.is_null().to_numpy(zero_copy_only=False)
    return pa.array(microseconds, mask=is_null).view(pa.timestamp("us", column.type.tz))


def _is_unregistered_span(field: pa.Field) -> bool:
    """Whether a field's metadata names pandas' period or interval type.

    Arrow reads these as plain numbers until pandas has used them in the process.
    """
    return (field.metadata or {}).get(b"ARROW:extension:name", b"").decode() in spans.EXTENSIONS


def _registered(column: pa.Array, field: pa.Field) -> pa.Array:
    """Return a column of plain numbers as the pandas extension type that its field names."""
    import pandas as pd

    if isinstance(column, pa.ExtensionArray):
        return column
    details = json.loads(field.metadata[b"ARROW:extension:metadata"])
    if "freq" in details:
        dtype = pd.PeriodDtype(details["freq"])
    else:
        dtype = pd.IntervalDtype(column.type[0].type.to_pandas_dtype(), details["closed"])
    return pa.ExtensionArray.from_storage(pa.array(pd.array([], dtype)).type, column)
