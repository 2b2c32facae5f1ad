"""Reads Spark ML vectors and matrices, which reach Arrow as structs.

Each row may be sparse or dense.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

VECTOR = pa.struct(
    [
        pa.field("type", pa.int8(), nullable=False),
        ("size", pa.int32()),
        ("indices", pa.list_(pa.int32())),
        ("values", pa.list_(pa.float64())),
    ]
)
_VECTOR_FIELDS = {field.name for field in VECTOR}
_MATRIX_FIELDS = {"type", "numRows", "numCols", "colPtrs", "rowIndices", "values", "isTransposed"}
_DENSE = 1


def is_ml(kind: pa.DataType) -> bool:
    """Whether an Arrow type is that of an ML vector or matrix."""
    names = {field.name for field in kind} if isinstance(kind, pa.StructType) else None
    return names in (_VECTOR_FIELDS, _MATRIX_FIELDS)


def fields_of(array: pa.StructArray) -> dict[str, pa.Array]:
    """Return the children of a struct array by name."""
    return dict(zip((field.name for field in array.type), array.flatten(), strict=True))


def _numbers(array: pa.Array) -> np.ndarray:
    return np.asarray(array.fill_null(0).to_numpy(), dtype=np.int64)


def _within(counts: np.ndarray) -> np.ndarray:
    """Number the items of consecutive groups from 0 in each group."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def stored_values(array: pa.StructArray) -> pa.Array:
    """Return each row's stored numbers as a list array."""
    return fields_of(array)["values"]


def row_shapes(array: pa.StructArray) -> np.ndarray:
    """Return the dense shape of each row of an array without nulls, as ``(rows, axes)``."""
    fields = fields_of(array)
    if "numRows" in fields:
        return np.stack([_numbers(fields["numRows"]), _numbers(fields["numCols"])], axis=1)
    dense = _numbers(fields["type"]) == _DENSE
    stored = _numbers(fields["values"].value_lengths())
    return np.where(dense, stored, _numbers(fields["size"]))[:, None]


@dataclass
class SparseRows:
    """Rows in compressed form: the flat position and the value of each stored number."""

    counts: np.ndarray
    positions: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        self._starts = np.cumsum(self.counts) - self.counts

    @classmethod
    def concatenate(cls, pieces: list["SparseRows"]) -> "SparseRows":
        """Put pieces of one shape end to end."""
        return cls(
            np.concatenate([piece.counts for piece in pieces]),
            np.concatenate([piece.positions for piece in pieces]),
            np.concatenate([piece.values for piece in pieces]),
            pieces[0].shape,
        )

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Return the given rows as a dense array."""
        counts = self.counts[rows]
        stored = np.repeat(self._starts[rows], counts) + _within(counts)
        dense = np.zeros((len(rows), int(np.prod(self.shape))), self.values.dtype)
        dense[np.repeat(np.arange(len(rows)), counts), self.positions[stored]] = self.values[stored]
        return dense.reshape(len(rows), *self.shape)


def to_sparse(array: pa.StructArray, shape: tuple[int, ...]) -> SparseRows:
    """Compress an array of one ``shape``. A null row becomes NaN throughout."""
    fields = fields_of(array)
    counts = _numbers(fields["values"].value_lengths())
    values = fields["values"].flatten().to_numpy(zero_copy_only=False)
    sparse_rows = _numbers(fields["type"]) != _DENSE
    sparse = np.repeat(sparse_rows, counts)
    positions = _within(counts)
    if len(shape) == 1:
        positions[sparse] = _numbers(fields["indices"].filter(pa.array(sparse_rows)).flatten())
    else:
        positions = _matrix_positions(fields, shape, counts, positions, sparse_rows)
    if array.null_count:
        null = array.is_null().to_numpy(zero_copy_only=False)
        width = int(np.prod(shape))
        at = np.repeat((np.cumsum(counts) - counts)[null], width)
        positions = np.insert(positions, at, np.tile(np.arange(width), array.null_count))
        values = np.insert(values, at, np.nan)
        counts = np.where(null, width, counts)
    return SparseRows(counts, positions.astype(np.int32), values, shape)


def _matrix_positions(
    fields: dict[str, pa.Array],
    shape: tuple[int, ...],
    counts: np.ndarray,
    order: np.ndarray,
    sparse_rows: np.ndarray,
) -> np.ndarray:
    # Spark stores a matrix column by column, or row by row where it is marked as transposed.
    height, width = shape
    by_row = np.repeat(_numbers(fields["isTransposed"].cast(pa.int8())) == 1, counts)
    line, place = np.divmod(order, np.where(by_row, width, height))
    mask = pa.array(sparse_rows)
    pointers = fields["colPtrs"].filter(mask)
    lines = _within(_numbers(pointers.value_lengths()))
    per_line = np.diff(_numbers(pointers.flatten()), prepend=0)
    sparse = np.repeat(sparse_rows, counts)
    line[sparse] = np.repeat(lines[lines > 0] - 1, per_line[lines > 0])
    place[sparse] = _numbers(fields["rowIndices"].filter(mask).flatten())
    return np.where(by_row, line * width + place, place * width + line)


def is_dense(array: pa.StructArray) -> bool:
    """Whether all rows are dense, and none is null."""
    return bool((_numbers(fields_of(array)["type"]) == _DENSE).all())


def to_dense(array: pa.StructArray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the rows, which all have this ``shape``, as a dense array."""
    if len(shape) == 1 and is_dense(array):
        values = stored_values(array).flatten().to_numpy(zero_copy_only=False)
        return np.asarray(values).reshape(len(array), *shape)
    return to_sparse(array, shape).take(np.arange(len(array)))


def from_objects(cells: Any) -> pa.Array:
    """Turn pyspark's vector objects, as ``toPandas`` gives them, into their Arrow form."""

    def describe(cell: Any) -> dict[str, Any]:
        if hasattr(cell, "indices"):
            return {"type": 0, "size": cell.size, "indices": cell.indices, "values": cell.values}
        return {"type": _DENSE, "values": cell.toArray()}

    return pa.array([None if cell is None else describe(cell) for cell in cells], VECTOR)
