"""Makes a report's summaries from the rows that the ranks hold."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from orca._batches.feeds.dataset import Dataset
from orca._parallel.collective import Collective
from orca._report import importance
from orca._report.curves import ProbabilityBins, Table, Thresholds, ValueBins
from orca._report.drift import Drift
from orca._report.metrics import SegmentMetrics
from orca._report.scoring import Scorer
from orca.errors import DataError


@dataclass(frozen=True)
class Summaries:
    """All that the driver gets of a report. Its size does not depend on the number of rows."""

    # The metrics of all rows, and those of each segment with its value.
    overall: dict[str, Any]
    segments: list[tuple[Any, dict[str, Any]]]
    thresholds: Table | None
    calibration: Table
    importance: dict[str, float]
    # How many rows the importance was measured on.
    sample_rows: int
    drift: dict[str, dict[str, float]]


def summarise(
    dataset: Dataset, scorer: Scorer, segments: list[Any], collective: Collective
) -> Summaries | None:
    """Return the summaries on rank 0, given the segments' values. All ranks call this together."""
    constant = _best_constant(dataset, scorer, collective)
    metrics = SegmentMetrics(scorer, len(segments), constant)
    drift = Drift(scorer)
    bins: ProbabilityBins | ValueBins = ProbabilityBins()
    thresholds = None
    if scorer.task is None:
        bins = ValueBins(scorer.value_names(len(constant)))
    elif len(constant) == 2:
        thresholds = Thresholds()

    for batch in scorer.pieces(dataset):
        features = scorer.features(batch)
        scored = scorer.score(features)
        if scored.predicted.shape[1] != len(constant):
            raise DataError(
                f"The model predicts {scored.predicted.shape[1]} values a row, and the labels "
                f"have {len(constant)}. A report needs one prediction for each."
            )
        observed = scorer.observed(batch)
        metrics.add(batch, scored, observed)
        bins.add(scored.predicted, observed)
        if thresholds is not None:
            thresholds.add(scored.predicted, observed)
        drift.add(features)
    scorer.replica.finish_forwards()

    by_place = metrics.table(collective)
    by_threshold = None if thresholds is None else thresholds.table(collective)
    by_bin = bins.table(collective)
    by_column = drift.table(collective)
    increases, sample_rows = importance.measure(dataset, scorer, collective)
    if collective.rank:
        return None
    overall = by_place.pop(0)
    by_segment = [(segments[place - 1], found) for place, found in by_place.items()]
    return Summaries(overall, by_segment, by_threshold, by_bin, increases, sample_rows, by_column)


def _best_constant(dataset: Dataset, scorer: Scorer, collective: Collective) -> np.ndarray:
    """Return the share of each class, or the mean of each label, over all ranks' rows."""
    sums = []
    for batch in scorer.pieces(dataset):
        observed = scorer.observed(batch)
        if scorer.task is None:
            sums.append(observed.sum(0))
        else:
            sums.append(np.bincount(observed, minlength=len(scorer.task.classes)))
    total = collective.combine(sum(sums), sum)
    return np.asarray(total) / collective.sum_numbers([dataset.rows])[0]
