"""``Latest``, the rule that holds out the latest rows for validation."""

import numbers
from typing import Any

from orca._arrow.selection import is_name
from orca._batches.feeds import times

_USUAL_SHARE = 0.2


class Latest:
    """Holds out the latest rows. Pass it as ``validation_data``.

    The model, its encoder and its classes are learnt from the earlier rows alone. Rows with equal
    times stay on one side. Each epoch's statistics have the cut as ``cutoff``.

    The column may hold pandas Periods too, and text with offsets counts as UTC. It becomes a
    feature if ``feature_cols`` is left to an encoder. A null time is an error, whatever
    ``handle_invalid`` says. A day of ``gap`` is 24 hours. The cut is the same on any number of
    workers and after a recovery.

    The cut goes by time alone, so a ``group_col`` value may have rows on both sides. Later rows of
    a class that no earlier row has are left out of the scores, with a warning. An encoder that you
    fitted beforehand knows whichever rows you gave it.

    ``fit`` refuses a cut if an earlier ``fit`` has trained on rows after it. That check is exact if
    every ``fit`` used ``Latest`` on this column. Otherwise it compares a sample of the trained
    rows, and can miss a small overlap. An export keeps no such sample.

    Args:
        column: A column of dates, times or numbers, or text of those. It need not be a feature.
        share: About which fraction of the rows to hold out. The default is 0.2.
        since: Hold out the rows from this time on, instead of a share. It may be ISO text, and
            without a zone of its own it is read in the column's.
        gap: Use the rows within this time before the cut for neither side. It is a timedelta or
            text such as ``"7D"``, or a number for a column of numbers.

    Examples:
        >>> import pandas as pd
        >>> from torch import nn
        >>> from orca.data import Latest
        >>> from orca.learn.pytorch import Estimator
        >>> days = pd.date_range("2026-03-01", periods=10)
        >>> rows = pd.DataFrame({"day": days, "x": 1.0, "y": 2.0})
        >>> model = nn.Linear(1, 1)
        >>> with Estimator.from_torch(model=model, task="regression", backend="local") as est:
        ...     (stats,) = est.fit(
        ...         rows, feature_cols="x", label_cols="y", validation_data=Latest("day", gap="1D")
        ...     )
        >>> stats["cutoff"], stats["num_samples"], stats["val_num_samples"]
        (Timestamp('2026-03-09 00:00:00'), 7, 2)
    """

    def __init__(
        self, column: str, share: float | None = None, *, since: Any = None, gap: Any = None
    ) -> None:
        if not is_name(column):
            raise TypeError(f"Latest takes the name of a time column, not {column!r}.")
        if share is not None and since is not None:
            raise ValueError("Latest takes a share or since, not both. Leave one out.")
        if share is None and since is None:
            share = _USUAL_SHARE
        if share is not None and not isinstance(share, numbers.Real):
            raise TypeError(f"share is a fraction, not {share!r}. Pass a time as since=.")
        if share is not None and not 0 < share < 1:
            raise ValueError(f"share must lie between 0 and 1, not {share}. Pass a time as since=.")
        self.column = str(column)
        self.share = None if share is None else float(share)
        self.since = None if since is None else times.as_time("since", since)
        self.gap = None if gap is None else times.as_length("gap", gap)

    def __repr__(self) -> str:
        cut = self.share if self.since is None else f"since={_shown(self.since)}"
        gap = "" if self.gap is None else f", gap={_shown(self.gap)}"
        return f"Latest({self.column!r}, {cut}{gap})"


def _shown(value: object) -> str:
    return repr(value if isinstance(value, int | float) else str(value))
