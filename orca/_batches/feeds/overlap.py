"""Notes on a table that its labels overlap in time, so that a cut without a gap is refused."""

import json
from typing import Any

from orca._arrow import shards
from orca._batches.feeds import times
from orca._batches.feeds.times import Length
from orca.errors import DataError

_KEY = "orca_label_horizon"


def noted(table: Any, column: str, horizon: Length) -> Any:
    """Return a table whose labels reach ``horizon`` past a column, and so past its next value."""
    shown = json.dumps(horizon, default=str)
    if shards.is_dataframe(table):
        return table.withMetadata(column, {_KEY: shown})
    table.attrs[_KEY] = {column: shown}
    return table


def require_gap(table: Any, column: str, gap: Length | None) -> None:
    """Raise if the labels before a cut in this column would tell of the time after it."""
    horizon = None
    if shards.is_frame(table):
        horizon = table.attrs.get(_KEY, {}).get(column)
    elif shards.is_dataframe(table) and column in table.columns:
        horizon = (table.schema[column].metadata or {}).get(_KEY)
    if horizon is None:
        return
    least: Any = times.as_length("horizon", json.loads(horizon))
    # A gap of the wrong kind is refused as the rows are cut.
    is_comparable = isinstance(gap, int | float) == isinstance(least, int | float)
    if gap is None or (is_comparable and gap < least):
        raise DataError(
            f"The examples' horizon is longer than the time between their cut-offs in {column!r}, "
            f"so the last labels that train would tell of the held-out time. Pass gap={horizon} "
            "to Latest, and to any backtest."
        )
