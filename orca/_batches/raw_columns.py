"""Prepares columns for ``preprocess``, with types that stay the same across batches and calls."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, casting
from orca._arrow.encoding import values
from orca._arrow.table_stats import POLICIES, Policy
from orca._batches.schema import Column, Field
from orca._batches.tensors import TensorPart
from orca._runtime.log import warn
from orca.errors import DataError

_NUMBERS = frozenset(np.dtype(code).name for code in "?bhiqBHIQefd")


def is_number(column: Column) -> bool:
    """Whether a column comes as an array with one number a row."""
    return column.shape == () and column.dtype in _NUMBERS


def as_trained(
    earlier: dict[str, Column],
    rows: Callable[[], Iterable[pa.RecordBatch]],
    agree: Callable[[bool], bool],
    field: Field,
) -> Field:
    """Give raw numbers the dtypes that they had in training, where all ranks' values fit those."""

    def settled(column: Column) -> Column:
        before = earlier.get(column.name, column)
        if before.dtype == column.dtype or not (is_number(before) and is_number(column)):
            return column
        pieces = (batch.column(column.name) for batch in rows())
        if agree(all(_fits(each, np.dtype(before.dtype), column.nulls) for each in pieces)):
            return dataclasses.replace(column, dtype=before.dtype, type=before.type)
        warn(
            f"Column {column.name!r} was {before.dtype} in training, and its values do not fit "
            f"that now, so your function gets it as {column.dtype}. Check that it handles both."
        )
        return column

    if field.dtype is not None:
        return field
    return dataclasses.replace(field, columns=tuple(map(settled, field.columns)))


def _fits(piece: pa.Array, dtype: np.dtype, nulls: Policy) -> bool:
    """Whether a dtype holds these numbers. A narrower float may round floats."""
    if pa.types.is_null(piece.type):  # A column of only nulls has no dtype, so the known one stays.
        return True
    whole = pa.types.is_integer(piece.type)
    given = arrays.to_whole(piece.drop_null(), ()) if whole else arrays.to_dense(piece, ())
    if dtype.kind != "f" and arrays.invalid_rows(piece) is not None:
        if isinstance(nulls, str | bytes) or not _fits(pa.array([float(nulls)]), dtype, "keep"):
            return False
        given = given[~np.isnan(given)]
    if given.dtype.kind == "f" and dtype.kind != "f" and casting.may_be_rounded(given).any():
        return False
    return not casting.misfits(given, dtype).any()


class HeldColumns:
    """Columns that stay Arrow until a batch of them goes to ``preprocess``."""

    def __init__(self, parts: list[TensorPart]) -> None:
        self._parts = parts
        self.names = [part.column for part in parts]
        self._batches: list[pa.RecordBatch] = []
        self._starts = [0]
        self._bounds = np.zeros(0)

    def append(self, batch: pa.RecordBatch) -> None:
        """Keep the next rows."""
        self._batches.append(batch.select(self.names))
        self._starts.append(self._starts[-1] + batch.num_rows)

    def lengths(self, name: str) -> np.ndarray:
        """Return how many characters, bytes or items each row has in a column."""
        return np.concatenate([[], *(_lengths(name, each.column(name)) for each in self._batches)])

    def take(self, rows: np.ndarray) -> dict[str, Any]:
        """Return some rows by column: an array for numeric scalars, and a list for all else."""
        if len(self._bounds) != len(self._starts):
            self._bounds = np.array(self._starts)
        homes = np.searchsorted(self._bounds, rows, side="right") - 1
        pieces = [
            self._batches[home].take(rows[homes == home] - self._starts[home])
            for home in np.unique(homes)
        ]
        back = np.argsort(np.argsort(homes, kind="stable"))
        return {
            part.column: _present(part, [piece.column(index) for piece in pieces], back)
            for index, part in enumerate(self._parts)
        }


def _lengths(name: str, array: pa.Array) -> np.ndarray:
    import pyarrow.compute as pc

    if pa.types.is_null(array.type):
        return np.zeros(len(array))
    if arrays.is_list(array.type):
        return arrays.lengths(array)
    if (family := values.family(array.type)) not in ("text", "bytes"):
        raise DataError(f"group_by_length takes text, bytes or arrays, and {name!r} has {family}.")
    measure = pc.utf8_length if family == "text" else pc.binary_length
    return np.asarray(measure(values.plain(array)).fill_null(0))


def _present(part: TensorPart, pieces: list[pa.Array], order: np.ndarray) -> Any:
    facts = part.facts
    scalar = facts.dtype is not None and facts.shapes <= {()} and not facts.foreign
    if scalar and not part.as_objects:
        dtype = _filled_dtype(part)
        return np.concatenate([_numbers(part, piece, dtype) for piece in pieces])[order]
    if part.zone is not None:
        pieces = [
            piece.cast(arrays.in_zone(piece.type, part.zone))
            if arrays.zone_of(piece.type)
            else piece
            for piece in pieces
        ]
    cells = [cell for piece in pieces for cell in arrays.to_objects(piece)]
    cells = [cells[index] for index in order]
    if part.invalid not in POLICIES:
        cells = [_fill(cell, part.invalid) for cell in cells]
    return arrays.object_array(cells) if scalar else cells


def _filled_dtype(part: TensorPart) -> np.dtype:
    """Return the column's own dtype if that holds its fill value, and else a wider one."""
    dtype = part.dtype
    fill = part.fill
    if fill is None or dtype.kind == "f" or not part.facts.has_null:
        return dtype
    if not float(fill).is_integer():
        return np.dtype(np.float64)
    if casting.misfits(np.array([fill]), dtype).any():
        return np.dtype(np.int64)
    return dtype


def _numbers(part: TensorPart, piece: pa.Array, dtype: np.dtype) -> np.ndarray:
    dense = arrays.to_dense(piece, ())
    if dtype.kind != "f" and pa.types.is_integer(piece.type):
        whole = arrays.to_whole(piece, ())
        result = whole.astype(dtype)
        changed = casting.misfits(whole, dtype)
        if piece.null_count:
            result[np.isnan(dense)] = part.fill
    else:
        result = part.filled(dense).astype(dtype)
        changed = np.zeros(len(piece), bool)
        if dtype.kind == "f" and arrays.holds_whole(piece.type):
            # Python compares these, as NumPy has no integers for the largest decimals.
            for row in np.flatnonzero(casting.may_be_rounded(dense.astype(np.float64))):
                changed[row] = int(result[row]) != int(piece[row].as_py())
    if changed.any():
        raise DataError(
            f"Column {part.column!r} holds {piece[changed.argmax()].as_py()}, which would change "
            f"as {dtype}. Make it a column of 64-bit integers, with a fill value of that type."
        )
    return result


def _fill(cell: Any, value: Policy) -> Any:
    if isinstance(cell, list):
        return [_fill(each, value) for each in cell]
    if isinstance(cell, np.ndarray):
        return np.where(np.isnan(cell), value, cell)
    return value if cell is None or cell != cell else cell
