"""The public ``Report``: a model's summaries as pandas frames, and as a page."""

import os
from typing import TYPE_CHECKING, Any

import pandas

from orca._arrow.encoding.task import Task
from orca._report import page
from orca._report.drift import COLUMNS
from orca._runtime import files

if TYPE_CHECKING:
    from orca._report.summaries import Summaries

_ALL = "all"
_THRESHOLD_COLUMNS = ["threshold", "precision", "recall", "share"]


class Report:
    """How a model does on some labelled rows. Get one from ``report`` of an estimator or a model.

    It shows itself in a notebook, and ``save`` writes it as one HTML page.

    **Metrics**, thresholds and calibration are exact over all rows, whose probabilities the first
    worker gathers. Rows that ``handle_invalid`` skips count nowhere. All segments share one
    baseline. Null is the segment None, and a value that is spelled ``all`` gets quotes. A segment
    with one class has NaN for its AUC. With more than two classes the AUC is the mean of each
    against the rest, and with several labels a metric is the mean over them. Precision is 0 where
    no row is flagged.

    The estimator's own metrics get calibrated scores, and orca's metrics take its threshold unless
    they have their own. Under ``PoissonNLLLoss`` on logarithms the report measures the rate, and
    for a regression under ``BCEWithLogitsLoss`` the share.

    **Calibration** bins have equal widths for a classifier, as in scikit-learn's
    ``calibration_curve``. With more than two classes they are of the likeliest class's probability.
    A regression's bins hold about equally many rows, and with several labels the column ``label``
    says whose they are.

    **Importance** is measured on up to 10,000 rows. With more than 20 columns, or large ones, the
    sample shrinks, down to 100 rows. Columns that stand in for each other share their importance.

    **Drift** is the Kolmogorov-Smirnov distance for numbers and times, so later times are always
    at 1. For categories and words it is the total variation distance, with rare values pooled. If
    the share of nulls has changed by more, it is that change. A ``Vector`` has the greatest
    distance of its places, and the fields of a ``Sequence`` have none. It compares with the first
    ``fit``, plus the counts that later ones added to a vocabulary. An encoder of orca 0.2 stored
    only quartiles, which show less. The distance is NaN for ``Hashed``, ``Passthrough``,
    ``Text(model=...)`` and shared vocabularies. Without an encoder, only ``null_share`` is known.

    Attributes:
        metrics: A frame with a row ``"all"``, and one for each value of the column ``by``. It has
            ``rows``, ``auc`` and ``log_loss`` (or ``rmse``, ``mae`` and ``r2``), and the
            estimator's own metrics in lower case. ``baseline_<metric>`` is that of one constant
            guess: the classes' shares, or the mean label, of all the report's rows.
        thresholds: For two classes, a frame of ``threshold`` from 0 to 1 in steps of 0.01, with the
            ``precision``, the ``recall`` and the ``share`` of the rows whose probability is at
            least that. It has no rows for other tasks.
        calibration: A frame of the mean ``predicted`` and ``observed`` values, and the ``rows``,
            in up to ten bins of the prediction.
        importance: A frame by raw column, largest first, of the ``loss_increase`` when the column
            is shuffled within a sample. The loss is the log loss, or the mean squared error.
        drift: A frame by raw column, farthest first, of the ``distance`` from the encoder's
            training rows, from 0 to 1. It has the ``null_share`` and the ``unseen_share``, and
            those of training as ``train_null_share`` and ``train_unseen_share``.

    Examples:
        >>> import pandas as pd
        >>> from orca.learn.pytorch import Estimator
        >>> from orca.table import TableEncoder, TableNet
        >>> rows = pd.DataFrame({"age": [20, 30, 40, 50], "buys": ["no", "no", "yes", "yes"]})
        >>> with Estimator.from_torch(
        ...     model=TableNet, encoder=TableEncoder(), task="classification", backend="local"
        ... ) as est:
        ...     history = est.fit(rows, label_cols="buys")
        ...     report = est.report(rows)
        >>> list(report.metrics.columns)
        ['rows', 'auc', 'log_loss', 'baseline_auc', 'baseline_log_loss']
        >>> report.save("buys.html")
        'buys.html'
    """

    def __init__(self, summaries: "Summaries", task: Task, by: str | None) -> None:
        names = [_ALL, *_segment_names([value for value, _ in summaries.segments])]
        rows = [summaries.overall, *(found for _, found in summaries.segments)]
        self.metrics = pandas.DataFrame(rows, pandas.Index(names, dtype=object, name=by))
        self.thresholds = pandas.DataFrame(
            summaries.thresholds, columns=_THRESHOLD_COLUMNS, dtype=float
        )
        self.calibration = pandas.DataFrame(summaries.calibration)
        increases = {name: [increase] for name, increase in summaries.importance.items()}
        self.importance = _by_column(increases, ["loss_increase"])
        self.drift = _by_column(summaries.drift, COLUMNS)
        self._context = page.Context(
            classes=task.classes.to_pylist() if task.classifies else None,
            is_calibrated=task.calibration is not None,
            threshold=task.threshold,
            sample_rows=summaries.sample_rows,
        )

    def save(self, path: files.Location) -> files.Location:
        """Write the report as one HTML file, which needs no network and runs no script.

        Args:
            path: The file to write, as a path or an fsspec URL.

        Returns:
            The path or URL that was given.
        """
        filesystem, inner_path = files.locate(path)
        if filesystem.isdir(inner_path):
            raise IsADirectoryError(
                f"{os.fspath(path)} is a folder. Name a file, such as report.html."
            )
        files.write_whole(path, page.document(self._frames(), self._context).encode())
        return path

    def _frames(self) -> page.Frames:
        return page.Frames(
            self.metrics, self.thresholds, self.calibration, self.importance, self.drift
        )

    def _repr_html_(self) -> str:
        return page.fragment(self._frames(), self._context)

    def __repr__(self) -> str:
        return f"<Report of {self.metrics['rows'].iloc[0]:,} rows>\n{self.metrics}"


def _segment_names(values: list[Any]) -> list[Any]:
    """Return the segments' values, with quotes around one that is spelled like the first row."""
    texts = {value for value in values if isinstance(value, str)}
    quoted = _ALL
    while quoted in texts:
        quoted = f'"{quoted}"'
    return [quoted if isinstance(value, str) and value == _ALL else value for value in values]


def _by_column(rows: dict[str, Any], columns: list[str]) -> pandas.DataFrame:
    """Return a frame with a row for each raw column, sorted by its first figure."""
    index = pandas.Index(list(rows), name="column")
    frame = pandas.DataFrame(list(rows.values()), index, columns)
    return frame.sort_values(columns[0], ascending=False, kind="stable")
