"""Converts a DataFrame's Arrow batches to shards, and shards to Arrow batches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, nested, predictions, shards, vectors
from orca.errors import DataError

if TYPE_CHECKING:
    import pandas as pd
    from pyspark.sql.types import DataType, StructType


def _partition(names: list[str], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    if found := [batch for batch in batches if batch.num_rows]:
        yield pa.Table.from_batches(found).rename_columns(names)


def to_dict(names: list[str], batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    """Yield a partition of predictions as one dict of arrays."""
    for table in _partition(names, batches):
        place = names.index(predictions.KEY)
        output = arrays.whole(table.column(place))
        without_output = table.set_column(place, predictions.KEY, pa.nulls(len(table)))
        shard = predictions.batch_to_dict(without_output)
        yield {**shard, predictions.KEY: predictions.from_column(output)}


def to_pandas(names: list[str], batches: Iterable[pa.RecordBatch]) -> Iterator[pd.DataFrame]:
    """Yield a partition as one pandas frame."""
    import pandas as pd

    for table in _partition(names, batches):
        columns = {index: to_series(column) for index, column in enumerate(table.columns)}
        yield pd.DataFrame(columns).set_axis(names, axis=1)


def to_series(column: pa.ChunkedArray) -> pd.Series:
    """Convert a column to a Series without loss. Spark's vectors and maps stay objects."""
    import pandas as pd

    if vectors.is_ml(column.type):
        from pyspark.ml.linalg import MatrixUDT, VectorUDT

        kind = VectorUDT() if column.type.num_fields == 4 else MatrixUDT()
        cells = [cell and kind.deserialize(tuple(cell.values())) for cell in column.to_pylist()]
        return pd.Series(arrays.object_array(cells))
    if pa.types.is_integer(column.type) and column.null_count:  # Floats would round large ones.
        return column.to_pandas(types_mapper=lambda _: pd.Int64Dtype())
    if pa.types.is_map(column.type):
        return pd.Series(arrays.object_array(arrays.to_objects(arrays.whole(column))))
    if arrays.is_list(column.type) and getattr(arrays.leaf_type(column.type), "tz", None):
        return pd.Series(arrays.object_array(column.to_pylist()))  # NumPy has no zones.
    if arrays.is_list(column.type) and pa.types.is_integer(arrays.leaf_type(column.type)):
        items = arrays.whole(column)
        while arrays.is_list(items.type):
            items = items.flatten()
        if items.null_count and np.nanmax(np.abs(arrays.to_dense(items, ())), initial=0) >= 2**53:
            return pd.Series(arrays.object_array(column.to_pylist()))
    with refusing_far_times():
        has_structs = pa.types.is_struct(arrays.leaf_type(column.type))
        return column.to_pandas(integer_object_nulls=has_structs)


@contextlib.contextmanager
def refusing_far_times() -> Iterator[None]:
    """Explain why a conversion to pandas 1 fails on a time such as 9999-12-31."""
    try:
        yield
    except pa.ArrowInvalid as error:
        if "out of bounds timestamp" not in str(error):
            raise
        raise DataError(
            "A column has a time outside the years 1677 to 2262, which pandas 1 cannot hold. Cast "
            "it to a date, leave it out, or install pandas 2. An estimator takes the Spark "
            "DataFrame as it is."
        ) from None


def _to_columns(shard: Any) -> dict[str, pa.Array]:
    if shards.is_frame(shard):
        if any(shard.index.names):
            shard = shard.reset_index(allow_duplicates=True)
    elif not isinstance(shard, Mapping):
        raise DataError(
            f"to_spark_df needs pandas or dict shards, but one is a {type(shard).__name__}. "
            "Convert them with transform_shard."
        )
    names = list(map(str, shard))
    if len(set(names)) < len(names):
        raise DataError(f"A shard repeats a name in its columns or index: {names}. Rename one.")
    return {str(name): to_column(str(name), values) for name, values in shard.items()}


def to_column(name: str, values: Any) -> pa.Array:
    """Return an entry of a shard as one column: a struct, if it holds several arrays."""
    if _is_spans(getattr(values, "dtype", None)):
        values = values.astype(str).where(values.notna(), None)
    first = None
    if getattr(values, "dtype", None) == "object":
        first = next(iter(values), None)
    if isinstance(first, list | Mapping) and any(hasattr(x, "dtype") for x in nested.leaves(first)):
        # Each cell holds one row of a model's several outputs.
        values = nested.apply(lambda *cells: arrays.object_array(list(cells)), *values)
    if isinstance(values, Mapping | list | tuple):
        if any(len(getattr(leaf, "shape", ())) for leaf in nested.leaves(values)):
            columns = nested.apply(lambda leaf: shards.to_column(name, leaf), values)
            return predictions.to_column(columns)
    column = shards.to_column(name, values)
    if not pa.types.is_struct(arrays.leaf_type(column.type)):
        return column
    return _with_fields_of(_in_order_of(values, column.type), column)


def _in_order_of(cells: Iterable[Any], kind: pa.DataType) -> pa.DataType:
    """Return the cells' type with fields in the order of their keys, which an older Arrow sorts."""
    if pa.types.is_list(kind):
        items = (item for cell in cells if isinstance(cell, list | np.ndarray) for item in cell)
        return pa.list_(_in_order_of(items, kind.value_type))
    first = next((cell for cell in cells if isinstance(cell, Mapping)), None)
    if first is None or not pa.types.is_struct(kind):
        return kind
    fields = {field.name: _in_order_of([first.get(field.name)], field.type) for field in kind}
    return pa.struct({name: fields[name] for name in first if name in fields} | fields)


def _with_fields_of(kind: pa.DataType, column: pa.Array) -> pa.Array:
    """Return a column with its structs' fields in a type's order, as an older Arrow's cast asks."""
    if column.type == kind:
        return column
    if pa.types.is_list(kind) and pa.types.is_list(column.type):
        offsets = np.append(0, arrays.lengths(column).cumsum()).astype(np.int32)
        items = _with_fields_of(kind.value_type, column.flatten())
        return pa.ListArray.from_arrays(offsets, items, mask=column.is_null())
    if not (pa.types.is_struct(kind) and pa.types.is_struct(column.type)):
        return column
    own = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
    absent = pa.nulls(len(column))
    fields = [_with_fields_of(field.type, own.get(field.name, absent)) for field in kind]
    return pa.StructArray.from_arrays(fields, [field.name for field in kind], mask=column.is_null())


def _is_spans(dtype: Any) -> bool:
    """Whether a dtype holds periods, which Arrow would give as numbers, or ``pd.cut``'s bins."""
    categories = getattr(dtype, "categories", None)
    if categories is not None:
        return str(categories.dtype).startswith(("period", "interval"))
    return str(dtype).startswith("period")


class Form(NamedTuple):
    """A shard's Arrow schema, its columns that are not all null, and whether it has rows."""

    schema: pa.Schema
    filled: frozenset[str]
    has_rows: bool


def forms_of(partition: Iterator[Any]) -> list[Form]:
    """Return the distinct forms of a partition's shards."""
    found: list[Form] = []
    for columns in map(_to_columns, partition):
        schema = pa.schema({name: _for_spark(each.type) for name, each in columns.items()})
        filled = frozenset(name for name, each in columns.items() if each.null_count < len(each))
        form = Form(schema, filled, has_rows=any(map(len, columns.values())))
        if form not in found:
            found.append(form)
    return found


def _for_spark(kind: pa.DataType) -> pa.DataType:
    types = pa.types
    if arrays.is_list(kind):
        return pa.list_(_for_spark(kind.value_type))
    if types.is_struct(kind) and not vectors.is_ml(kind):
        return pa.struct([(field.name, _for_spark(field.type)) for field in kind])
    if types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    if types.is_duration(kind):
        return pa.duration("us")
    if types.is_unsigned_integer(kind):
        return {8: pa.int16(), 16: pa.int32()}.get(kind.bit_width, pa.int64())
    same = {
        pa.float16(): pa.float32(),
        pa.large_string(): pa.string(),
        pa.large_binary(): pa.binary(),
    }
    return same.get(kind, kind)


def _deciding_fields(name: str, forms: list[Form]) -> list[pa.Field]:
    """Return the fields whose types a column's common type must fit.

    The type that pandas gave an all-null column is arbitrary, so it is used only as a last resort.
    """
    filled = [form.schema.field(name) for form in forms if name in form.filled]
    if filled:
        return filled
    blank = [form.schema.field(name) for form in forms]
    typed = [field for field in blank if field.type != pa.null()]
    return typed[:1] or blank


def _unified(forms: list[Form]) -> pa.Schema:
    """Return one schema that fits all shards."""
    deciding = [form for form in forms if form.has_rows] or forms
    names = deciding[0].schema.names if deciding else []
    for form in deciding:
        if different := set(form.schema.names) ^ set(names):
            raise DataError(
                f"Only some shards have the columns {sorted(different)}. Add them to all."
            )
    kinds = {}
    for name in names:
        schemas = [pa.schema([field]) for field in _deciding_fields(name, deciding)]
        try:
            common = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise DataError(
                f"The shards' types differ: {error}. Cast them in transform_shard."
            ) from None
        kinds[name] = common.field(0).type
    return pa.schema(kinds)


def common_schema(forms: list[Form]) -> tuple[pa.Schema, StructType, list[str]]:
    """Return the shards' Arrow and Spark schemas, with columns c0, c1..., and the real names."""
    from pyspark.sql.pandas.types import from_arrow_type
    from pyspark.sql.types import StructField, StructType

    common = _unified(forms)

    def spark_type(kind: pa.DataType) -> DataType:
        if not vectors.is_ml(kind):
            return from_arrow_type(kind, prefer_timestamp_ntz=True)
        from pyspark.ml.linalg import VectorUDT

        return VectorUDT()

    fields = [(f"c{index}", field.type) for index, field in enumerate(common)]
    spark_fields = [StructField(name, spark_type(kind)) for name, kind in fields]
    return pa.schema(fields), StructType(spark_fields), list(common.names)


def conform(
    partition: Iterator[Any], names: list[str], schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    """Yield each shard that has rows as a batch of the common schema."""
    for found in map(_to_columns, partition):
        if any(map(len, found.values())):
            columns = [
                _cast(n, found[n], kind) for n, kind in zip(names, schema.types, strict=True)
            ]
            yield pa.RecordBatch.from_arrays(columns, schema=schema)


def _cast(name: str, column: pa.Array, kind: pa.DataType) -> pa.Array:
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    try:
        is_safe = not pa.types.is_temporal(kind)  # Spark has no nanoseconds.
        return _with_fields_of(kind, column).cast(kind, is_safe)
    except pa.ArrowInvalid as error:
        raise DataError(
            f"Column {name!r} is {column.type} in a shard, and does not fit the {kind} that it has "
            f"in Spark: {error}. Cast it in transform_shard, as to text."
        ) from None
