"""Converts model outputs to and from Arrow columns, and adds predictions to shards."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, nested, shards, vectors
from orca.errors import DataError

KEY = shards.PREDICTION
# The fields of a struct that carries several new columns as one.
SEVERAL = [f"<{name}>" for name in shards.ADDED]


def names_for(name: str, classifies: bool) -> list[str]:
    """Return the names of the columns that predicting adds, if the model's output is ``name``."""
    others = shards.ADDED[1:] if classifies else ()
    return [name, *(each if name == KEY else f"{name}_{each}" for each in others)]


def to_column(output: Any) -> pa.Array:
    """Return arrays as a column. A tuple becomes a struct with fields ``_1``, ``_2``, and so on."""
    if isinstance(output, pa.Array):
        return output
    if isinstance(output, list | tuple):
        output = {f"_{place}": each for place, each in enumerate(output, 1)}
    if isinstance(output, Mapping):
        fields = [to_column(each) for each in output.values()]
        return pa.StructArray.from_arrays(fields, [str(key) for key in output])
    if output.dtype.kind == "u":  # Spark has no unsigned types.
        if output.size and int(output.max()) >= 2**63:
            raise DataError(f"The prediction {output.max()} does not fit a signed 64-bit column.")
        output = output.astype(np.int16 if output.itemsize == 1 else np.int64)
    return arrays.from_numpy(output)


def from_column(column: pa.Array) -> Any:
    """Return a column of predictions as an array, or a list or dict of arrays."""
    if not pa.types.is_struct(column.type) or vectors.is_ml(column.type):
        return arrays.to_numpy(column)
    names = [field.name for field in column.type]
    parts = [from_column(child) for child in column.flatten()]
    return parts if _is_tuple(names) else dict(zip(names, parts, strict=True))


def to_plain(cell: Any) -> Any:
    """Return one row's prediction as Arrow gave it, but with a tuple of outputs as a list again."""
    if not isinstance(cell, dict):
        return cell
    parts = list(map(to_plain, cell.values()))
    return parts if _is_tuple(list(cell)) else dict(zip(cell, parts, strict=True))


def _is_tuple(names: list[str]) -> bool:
    return names == [f"_{place}" for place in range(1, len(names) + 1)]


def join(columns: list[pa.Array]) -> pa.Array:
    """Concatenate pieces of predictions. A piece of only skipped rows takes the others' type."""
    kind = next((c.type for c in columns if not pa.types.is_null(c.type)), pa.null())
    return pa.concat_arrays([cast(column, kind) for column in columns] or [pa.nulls(0)])


def cast(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Return predictions as ``kind``."""
    if column.type == kind:
        return column
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), kind)
    if arrays.is_list(kind) and pa.types.is_primitive(column.type):
        column = pa.ListArray.from_arrays(
            np.arange(len(column) + 1, dtype=np.int32), column, mask=column.is_null()
        )
    return column.cast(kind)


def attach(shard: Any, column: pa.Array, like: pa.Array | None = None) -> Any:
    """Return a copy of a shard with its predictions added.

    If the column is empty or has the null type, ``like`` supplies the type of the predictions.
    """
    added = _added(column, like)
    if shards.is_frame(shard):
        return shard.assign(**{key: _cells(each, len(shard)) for key, each in added.items()})
    if isinstance(shard, pa.RecordBatch):
        shard = batch_to_dict(shard)
    return {**shard, **added}


def frame_columns(column: pa.Array) -> dict[str, np.ndarray]:
    """Return the predictions as the columns of a pandas frame, by name."""
    return {key: _cells(each, len(column)) for key, each in _added(column, None).items()}


def _added(column: pa.Array, like: pa.Array | None) -> dict[str, Any]:
    """Return the arrays that predicting adds, by name."""
    if pa.types.is_null(column.type):
        column = pa.nulls(len(column), pa.float32() if like is None else like.type)
    source = column if len(column) or like is None else like[:1]
    several = pa.types.is_struct(source.type) and source.type[0].name == SEVERAL[0]
    parts = map(from_column, source.flatten() if several else [source])
    added = dict(zip(shards.ADDED, parts, strict=False))
    if source is not column:
        added = nested.apply(lambda leaf: leaf[:0], added)
    return added


def _cells(values: Any, rows: int) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values if values.ndim == 1 else arrays.object_array(list(values))
    return arrays.object_array(
        [nested.apply(lambda leaf, row=row: leaf[row], values) for row in range(rows)]
    )


def batch_to_dict(batch: pa.RecordBatch) -> dict[str, np.ndarray]:
    """Return arrays by column name. A repeated name is numbered as pandas does: ``id.1``."""
    shard: dict[str, np.ndarray] = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        key = name
        repeat = 0
        while key in shard:
            repeat += 1
            key = f"{name}.{repeat}"
        shard[key] = arrays.to_numpy(arrays.whole(column))
    return shard
