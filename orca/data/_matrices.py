"""The numbers of shards as matrices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from orca._columnar import arrays, shards
from orca.errors import DataError

if TYPE_CHECKING:
    import pandas as pd


def _block(name: str, values: pd.Series) -> np.ndarray:
    column = shards.to_column(name, values)
    if column.null_count == len(column):
        return np.full((len(column), 1), np.nan)
    if arrays.number_dtype(column.type) is None:
        raise DataError(
            f"Column {name!r} holds {column.type}, not numbers. Convert it first; StringIndexer "
            "does so for text."
        )
    shapes = arrays.shapes(column)
    if len(shapes) > 1:
        raise DataError(f"The arrays of column {name!r} differ in shape: {sorted(shapes)[:3]}.")
    return arrays.to_dense(column, shapes.pop()).reshape(len(column), -1)


def blocks(frame: pd.DataFrame) -> list[np.ndarray]:
    """Return a matrix for each column of a frame that has rows. Null becomes NaN."""
    return [_block(str(name), values) for name, values in frame.items()]


def side_by_side(frame: pd.DataFrame) -> np.ndarray:
    """Return a frame's columns as one matrix, of a dtype that rounds none of its integers."""
    found = blocks(frame)
    matrix = np.hstack(found)
    for (name, values), block in zip(frame.items(), found, strict=True):
        if matrix.dtype.kind == "f" and values.dtype.kind in "iu":
            if np.nanmax(np.abs(block.astype(float)), initial=0) >= 2**53:
                raise DataError(
                    f"Column {name!r} has integers that would be rounded beside floats or nulls. "
                    "Pass the pandas shards to fit with feature_cols, which keeps each dtype."
                )
    return matrix


def stacked(_: int, partition: Iterator[Any]) -> Iterator[dict[str, np.ndarray]]:
    """Yield a partition of ``(feature, label)`` pairs as one float32 shard."""
    pairs = list(partition)
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise DataError(
                f"stack_feature_labels needs (feature, label) pairs, but a shard is {pair!r:.60}."
            )
    if pairs:
        yield {key: _float32(key, [pair[side] for pair in pairs]) for side, key in enumerate("xy")}


def _float32(key: str, cells: list[Any]) -> np.ndarray:
    try:
        exact = np.asarray(cells)
        result = exact.astype(np.float32)
    except (TypeError, ValueError) as error:
        raise DataError(f"The pairs' {key} must be numbers of one shape: {error}") from None
    if exact.dtype.kind in "iu" and (result.astype(exact.dtype) != exact).any():
        raise DataError(
            f"The pairs' {key} has integers that float32 would round. Build the "
            '{"x", "y"} shards with transform_shard.'
        )
    return result
