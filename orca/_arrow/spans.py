"""Converts pandas periods and intervals ("spans"), which Arrow would give as bare numbers.

A period becomes the time at which it starts, and an interval its text, such as ``"(0, 30]"``.
"""

from typing import Any

import numpy as np
import pyarrow as pa

EXTENSIONS = ("pandas.period", "pandas.interval")


def is_span(kind: type) -> bool:
    """Whether a class is pandas' Period or Interval. It does not import pandas."""
    return kind.__module__.startswith("pandas") and kind.__name__ in ("Period", "Interval")


def holds_spans(dtype: object) -> bool:
    """Whether a pandas dtype is that of periods or of intervals."""
    return str(dtype).startswith(("period", "interval"))


def plain(cell: Any) -> Any:
    """Return a period as a datetime, an interval as text, and any other value as it is."""
    if not is_span(type(cell)):
        return cell
    if type(cell).__name__ == "Interval":
        return str(cell)
    return np.datetime64(cell.asfreq("us", how="start").ordinal, "us").item()


def ordinal(cell: Any) -> Any:
    """Return a period as the number of periods since 1970, and any other value as it is."""
    if is_span(type(cell)) and hasattr(cell, "ordinal"):
        return cell.ordinal
    return cell


def to_column(values: Any) -> pa.Array:
    """Return a pandas array of periods or of intervals as a column."""
    missing = np.asarray(values.isna())
    if str(values.dtype).startswith("interval"):
        return pa.array([str(each) for each in values], pa.string(), mask=missing)
    # Not to_timestamp, whose nanoseconds end in the year 2262.
    starts = values.asfreq("us", how="start").asi8
    return pa.array(starts, mask=missing).view(pa.timestamp("us"))


def from_extension(column: pa.ExtensionArray) -> pa.Array:
    """Convert a column of pandas' Arrow extension type for periods or intervals."""
    return to_column(column.to_pandas().array)
