"""A report's tables of thresholds and of calibration, from counts that ranks add up."""

import functools

import numpy as np

from orca._arrow.encoding.histogram import Histogram
from orca._parallel.collective import Collective

# Columns by name.
Table = dict[str, np.ndarray]

_THRESHOLDS = np.arange(101) / 100
_BINS = 10


class Thresholds:
    """Counts the rows of each of two classes between each threshold and the next."""

    def __init__(self) -> None:
        self._counts = np.zeros((2, len(_THRESHOLDS)), np.int64)

    def add(self, probabilities: np.ndarray, classes: np.ndarray) -> None:
        """Count some rows. A row at a threshold is flagged, as for ``predicted_label``."""
        thresholds = _THRESHOLDS.astype(probabilities.dtype)
        highest = np.searchsorted(thresholds, probabilities[:, 1], side="right") - 1
        np.add.at(self._counts, (classes, highest), 1)

    def table(self, collective: Collective) -> Table:
        """Return the table over all ranks' rows."""
        counts = collective.combine(self._counts, np.add.reduce)
        false, true = np.cumsum(counts[:, ::-1], axis=1)[:, ::-1]
        flagged = true + false
        # As in scikit-learn, a share of no rows is 0.
        return {
            "threshold": _THRESHOLDS,
            "precision": true / np.maximum(flagged, 1),
            "recall": true / max(true[0], 1),
            "share": flagged / flagged[0],
        }


class ProbabilityBins:
    """Compares probabilities with how often they came true, in bins of equal width.

    With more than two classes, those are the probabilities of each row's likeliest class.
    """

    def __init__(self) -> None:
        self._sums = np.zeros((3, _BINS))

    def add(self, probabilities: np.ndarray, classes: np.ndarray) -> None:
        """Count some rows."""
        if probabilities.shape[1] == 2:
            predicted = probabilities[:, 1]
            observed = classes == 1
        else:
            predicted = probabilities.max(1)
            observed = classes == probabilities.argmax(1)
        self._sums += _sums(np.linspace(0, 1, _BINS + 1), predicted, observed)

    def table(self, collective: Collective) -> Table:
        """Return the bins that hold rows on any rank."""
        return _means(collective.combine(self._sums, np.add.reduce))


class ValueBins:
    """Compares a regression's predictions with its labels, in bins of about equally many rows."""

    def __init__(self, names: list[str]) -> None:
        """``names`` has one for each value that a row predicts."""
        self._names = names
        nothing = np.zeros((0, len(names)))
        self._predicted = [nothing]
        self._observed = [nothing]

    def add(self, predicted: np.ndarray, observed: np.ndarray) -> None:
        """Keep some rows, as the bins' edges are known only after the last."""
        self._predicted.append(predicted)
        self._observed.append(observed)

    def table(self, collective: Collective) -> Table:
        """Return the bins of each label in turn. With several, the column ``label`` says which."""
        tables = []
        for place, name in enumerate(self._names):
            predicted = np.concatenate([each[:, place] for each in self._predicted])
            observed = np.concatenate([each[:, place] for each in self._observed])
            edges = collective.combine(Histogram.of(predicted), _edges)
            table = _means(collective.combine(_sums(edges, predicted, observed), np.add.reduce))
            if len(self._names) > 1:
                table["label"] = np.full(len(table["rows"]), name, object)
            tables.append(table)
        return {key: np.concatenate([table[key] for table in tables]) for key in tables[0]}


def _edges(histograms: list[Histogram]) -> np.ndarray:
    return functools.reduce(Histogram.merged, histograms).sample(_BINS + 1)


def _sums(edges: np.ndarray, predicted: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return each bin's sum of the predictions, its sum of the outcomes, and its rows."""
    bins = np.searchsorted(edges[1:-1], predicted)
    return np.array([np.bincount(bins, each, _BINS) for each in (predicted, observed, None)])


def _means(sums: np.ndarray) -> Table:
    predicted, observed, rows = sums[:, sums[2] > 0]
    return {"predicted": predicted / rows, "observed": observed / rows, "rows": rows.astype(int)}
