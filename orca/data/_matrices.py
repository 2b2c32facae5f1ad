"""Converts the numeric columns of shards to NumPy matrices."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, casting, nested, shards
from orca.errors import DataError

if TYPE_CHECKING:
    import pandas as pd


def _numbers(name: Any, values: pd.Series) -> tuple[pa.Array, arrays.Shape | None]:
    """Return a column and the shape of its rows, which is None if all are null."""
    column = shards.to_column(str(name), values)
    if column.null_count == len(column):
        return column, None
    if arrays.number_dtype(column.type) is None:
        raise DataError(
            f"Column {name!r} holds {column.type}, not numbers. Convert it first; StringIndexer "
            "does so for text."
        )
    shapes = arrays.shapes(column)
    if len(shapes) > 1:
        raise DataError(f"The arrays of column {name!r} differ in shape: {sorted(shapes)[:3]}.")
    return column, shapes.pop()


def widths(frame: pd.DataFrame) -> dict[Any, int]:
    """Return how many numbers a row has in each column that is not all null."""
    shapes = {name: _numbers(name, values)[1] for name, values in frame.items()}
    return {name: math.prod(shape) for name, shape in shapes.items() if shape is not None}


def agreed(found: Iterable[dict[Any, int]]) -> dict[Any, int]:
    """Merge the column widths of several shards. Raise if they disagree."""
    known: dict[Any, int] = {}
    for of_shard in found:
        for name, width in of_shard.items():
            if known.setdefault(name, width) != width:
                raise DataError(
                    f"Column {name!r} holds {known[name]} numbers a row in some shards and {width} "
                    "in others. Give its arrays one length."
                )
    return known


def _block(name: Any, values: pd.Series, width: int) -> tuple[np.ndarray, bool]:
    """Return a column as a matrix, and whether its type is one of whole numbers."""
    column, shape = _numbers(name, values)
    if shape is None:
        return np.full((len(column), width), np.nan), False
    agreed([{name: width}, {name: math.prod(shape)}])
    return arrays.to_dense(column, shape).reshape(len(column), -1), arrays.holds_whole(column.type)


def blocks(frame: pd.DataFrame, widths: dict[Any, int]) -> list[np.ndarray]:
    """Return a matrix for each column of a frame that has rows. Null becomes NaN."""
    return [_block(name, values, widths.get(name, 1))[0] for name, values in frame.items()]


def side_by_side(frame: pd.DataFrame, widths: dict[Any, int]) -> np.ndarray:
    """Return a frame's columns as one matrix, of a dtype that rounds none of its integers."""
    found = [_block(name, values, widths.get(name, 1)) for name, values in frame.items()]
    matrix = np.hstack([block for block, _ in found])
    for name, (block, whole) in zip(frame, found, strict=True):
        if matrix.dtype.kind == "f" and whole:
            if casting.may_be_rounded(block.astype(float)).any():
                raise DataError(
                    f"Column {name!r} has integers that would be rounded as floats. "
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
        features = [feature for feature, _ in pairs]
        labels = [label for _, label in pairs]
        yield {"x": _float32("x", features), "y": _float32("y", labels)}


def _float32(key: str, cells: list[Any]) -> np.ndarray:
    try:
        exact = np.asarray(cells)
        if exact.dtype.kind not in "biufO":
            raise TypeError(f"they are {exact.dtype}")
        with np.errstate(over="ignore"):
            result = exact.astype(np.float32)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"The pairs' {key} must be numbers of one shape: {error}") from None
    if not (np.abs(result) >= 2**24).any():  # float32 holds every smaller integer.
        return result
    # Check each original value, as np.asarray has turned integers next to floats into floats.
    for given in nested.leaves(cells):
        if casting.misfits(np.asarray(given), "float32").any():
            raise DataError(
                f"The pairs' {key} has numbers that float32 would round or make infinite. Build "
                'the {"x", "y"} shards with transform_shard.'
            )
    return result
