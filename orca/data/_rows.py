"""Counts, slices and concatenates the rows of shards."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from orca._arrow import nested, shards
from orca._arrow.selection import is_name
from orca._runtime.arguments import suggest
from orca.errors import DataError


def has_rows(shard: Any) -> bool:
    """Whether a shard is a frame, a Series, or arrays nested in lists, tuples and dicts."""
    leaves = list(nested.leaves(shard))
    return bool(leaves) and all(len(getattr(leaf, "shape", ())) for leaf in leaves)


def count(shard: Any) -> int:
    """Return a shard's number of rows. Any other object counts as its length, or as one."""
    if has_rows(shard):
        lengths = sorted({leaf.shape[0] for leaf in nested.leaves(shard)})
        if len(lengths) > 1:
            raise DataError(
                f"The arrays of a shard differ in their number of rows: {lengths}. "
                "Give them equal first axes."
            )
        return int(lengths[0])
    if isinstance(shard, Mapping) and "x" in shard:
        return count(shard["x"])
    if hasattr(shard, "__len__") and not isinstance(shard, str | bytes):
        return len(shard)
    return 1


def cut(shard: Any, start: int, stop: int) -> Any:
    """Return the rows of a shard from ``start`` up to ``stop``."""

    def cut_leaf(leaf: Any) -> Any:
        return leaf.iloc[start:stop] if hasattr(leaf, "iloc") else leaf[start:stop]

    return nested.apply(cut_leaf, shard)


def join(pieces: list[Any]) -> Any:
    """Concatenate shards of the same structure, keeping their dtypes."""
    filled = [piece for piece in pieces if count(piece)] or pieces[:1]
    return filled[0] if len(filled) == 1 else nested.apply(_join_leaves, *filled)


def _join_leaves(*leaves: Any) -> Any:
    if not hasattr(leaves[0], "iloc"):
        return np.concatenate(_in_one_unit(leaves))
    if leaves[0].ndim == 1:
        return _join_pandas(_in_one_unit(leaves))
    return _join_pandas(_times_in_one_unit(leaves))


def _join_pandas(leaves: Sequence[Any]) -> Any:
    import pandas as pd

    joined = pd.concat(leaves)
    if joined.ndim == 1:
        joined = _unrounded(joined, leaves)
        return joined.astype("category") if leaves[0].dtype == "category" else joined
    whole = {name for leaf in leaves for name, kind in leaf.dtypes.items() if kind.kind in "iu"}
    if joined.columns.is_unique:
        for name in whole & set(joined.select_dtypes("floating")):
            parts = [leaf.get(name, pd.Series(np.nan, leaf.index)) for leaf in leaves]
            joined[name] = _unrounded(joined[name], parts).array
    # Categories that differ between the pieces would otherwise become objects.
    kinds = leaves[0].dtypes.items()
    return joined.astype({name: "category" for name, kind in kinds if kind == "category"})


def _in_one_unit(parts: Sequence[Any]) -> Sequence[Any]:
    """Return arrays or Series of times in microseconds, if some are out of nanoseconds' range.

    Joined as they are, NumPy would wrap 9999-12-31 round to 1816, and pandas would raise.
    """
    if not all(getattr(part.dtype, "kind", None) == "M" for part in parts):
        return parts
    times = [np.asarray(getattr(part, "values", part)) for part in parts]
    if len({each.dtype for each in times}) == 1 or not any(map(_is_far, times)):
        return parts
    for each in times:
        if ((each.astype("datetime64[us]") != each) & ~np.isnat(each)).any():
            raise DataError(
                "Some shards have times with nanoseconds, and others times outside the years 1678 "
                "to 2261, which no one dtype holds. Round them in transform_shard."
            )
    if hasattr(parts[0], "iloc"):
        return [part.dt.as_unit("us") for part in parts]
    return [part.astype("datetime64[us]") for part in parts]


def _is_far(times: np.ndarray) -> bool:
    years = times.astype("datetime64[Y]")
    return bool(((years < np.datetime64("1678")) | (years > np.datetime64("2261"))).any())


def _times_in_one_unit(frames: Sequence[Any]) -> Sequence[Any]:
    names = {name for frame in frames for name, kind in frame.dtypes.items() if kind.kind == "M"}
    if not names or not all(frame.columns.is_unique for frame in frames):
        return frames
    frames = [frame.copy(deep=False) for frame in frames]
    for name in names:
        holders = [frame for frame in frames if name in frame]
        columns = _in_one_unit([frame[name] for frame in holders])
        for frame, column in zip(holders, columns, strict=True):
            frame[name] = column.array
    return frames


def _unrounded(joined: Any, parts: Sequence[Any]) -> Any:
    """Concatenate again as objects, if pandas has turned large integers into inexact floats."""
    import pandas as pd

    whole = (each for each in parts if each.dtype.kind in "iu")
    if joined.dtype.kind == "f" and any((each.abs() >= 2**53).any() for each in whole):
        return pd.concat([each.astype(object) for each in parts])
    return joined


def bounds(rows: int, parts: int) -> list[int]:
    """Return the ``parts + 1`` boundaries that divide ``rows`` into even parts."""
    return [part * (rows // parts) + min(part, rows % parts) for part in range(parts + 1)]


def runs(items: list[Any], most: int) -> list[list[Any]]:
    """Split a list into at most ``most`` even slices. Only an empty list gives an empty slice."""
    ends = bounds(len(items), max(min(len(items), most), 1))
    return [items[start:stop] for start, stop in itertools.pairwise(ends)]


def as_frame(shard: Any, method: str) -> Any:
    """Return the shard if it is a pandas frame. Otherwise raise an error that names ``method``."""
    if not shards.is_frame(shard):
        raise DataError(
            f"{method} needs pandas shards, but one is a {type(shard).__name__}. "
            "Convert them with transform_shard."
        )
    return shard


def columns(shard: Any, cols: Any, method: str) -> Any:
    """Return one column or several of a pandas shard, as a frame."""
    frame = as_frame(shard, method)
    names = [cols] if is_name(cols) else list(cols)
    for name in names:
        if name not in frame:
            raise DataError(f"There is no column {name!r}. {suggest(str(name), frame.columns)}")
    return frame[names]
