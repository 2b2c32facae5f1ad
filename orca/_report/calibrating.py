"""Fits the map that calibrates a classifier, on its raw logits."""

import functools
import math

import numpy as np

from orca._arrow.encoding.calibration import Calibration
from orca._arrow.encoding.histogram import Histogram
from orca._arrow.encoding.task import LARGEST_LOGIT
from orca._batches.feeds.dataset import Dataset
from orca._parallel.collective import Collective
from orca._report.scoring import Scorer
from orca.errors import DataError

# The map for two classes may bend at these quantiles of the scores.
_QUANTILES = [0, 0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99, 1]
# The standard deviations of two priors: on the change of the slope's logarithm at a knot, and on
# the logarithm of the overall slope. With few rows the first keeps the map almost straight.
_BEND_PRIOR = 0.35
_SLOPE_PRIOR = 2.0
# The least rise of the log-odds over the scores' spread. Without it, useless scores would be
# mapped to one float32 value, and lose their order.
_LEAST_RISE = 0.02
_NEWTON_STEPS = 200
_HALVINGS = 30
# The logarithm of the temperature is sought between this and its negative.
_TEMPERATURE_RANGE = 16.0


def fit(dataset: Dataset, scorer: Scorer, collective: Collective) -> Calibration:
    """Return the calibration for all ranks' rows. All ranks call this together."""
    assert scorer.task is not None
    classes = scorer.task.classes
    own_counts = np.zeros(len(classes), np.int64)
    for batch in scorer.pieces(dataset):
        own_counts += np.bincount(scorer.observed(batch), minlength=len(classes))
    present = np.flatnonzero(collective.combine(own_counts, np.add.reduce))
    if len(present) == 1:
        raise DataError(
            f"All rows have the class {classes[present[0]].as_py()!r}, and calibrate needs rows "
            "of at least two. Check the data's filters."
        )

    scored = (
        (scorer.raw_logits(scorer.score(scorer.features(batch))), scorer.observed(batch))
        for batch in scorer.pieces(dataset)
    )
    if len(classes) > 2:
        pieces = list(scored)
        scorer.replica.finish_forwards()
        return Calibration.of_temperature(_temperature(pieces, collective))
    histograms = [Histogram.of(np.zeros(0))] * 2
    for logits, observed in scored:
        log_odds = logits[:, 1] - logits[:, 0]
        for index, histogram in enumerate(histograms):
            histograms[index] = histogram.merged(Histogram.of(log_odds[observed == index]))
    scorer.replica.finish_forwards()
    return collective.combine(histograms, _fit_two_classes)


def _temperature(pieces: list[tuple[np.ndarray, np.ndarray]], collective: Collective) -> float:
    """Return the temperature with the least log loss, by bisection on the loss's derivative.

    ``pieces`` has logits and class indices. The prior keeps it finite if every row is right.
    """
    low = -_TEMPERATURE_RANGE
    high = _TEMPERATURE_RANGE
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        own = sum(_loss_slope(*piece, math.exp(middle)) for piece in pieces)
        if collective.sum_numbers([float(own)])[0] + middle / _SLOPE_PRIOR**2 > 0:
            high = middle
        else:
            low = middle
    return math.exp((low + high) / 2)


def _loss_slope(logits: np.ndarray, observed: np.ndarray, temperature: float) -> float:
    """Return the derivative of some rows' summed log loss by the temperature's logarithm."""
    scaled = (logits - logits.max(1, keepdims=True)) / temperature
    weights = np.exp(scaled)
    expected = (weights * scaled).sum(1) / weights.sum(1)
    actual = scaled[np.arange(len(observed)), observed]
    # No temperature helps a row whose class the model has ruled out.
    is_possible = actual * temperature > -LARGEST_LOGIT / 2
    return float((actual - expected)[is_possible].sum())


def _fit_two_classes(ranks: list[list[Histogram]]) -> Calibration:
    """Fit the map to each rank's histograms of the log-odds, one for each class."""
    by_class = zip(*ranks, strict=True)
    negatives, positives = (functools.reduce(Histogram.merged, each) for each in by_class)
    scores = np.concatenate([(each.low + each.high) / 2 for each in (negatives, positives)])
    rows = np.concatenate([negatives.counts, positives.counts])
    # Platt's targets, which stay short of 0 and 1 so that separable classes give a finite map.
    short_of_one = (positives.total + 1) / (positives.total + 2)
    buckets = [len(negatives.low), len(positives.low)]
    targets = np.repeat([1 / (negatives.total + 2), short_of_one], buckets)

    is_finite = np.abs(scores) < LARGEST_LOGIT / 2
    if not is_finite.any():
        raise DataError("All of the model's scores are infinite, so no map can calibrate them.")
    scores = scores[is_finite]
    rows = rows[is_finite]
    targets = targets[is_finite]
    order = np.argsort(scores)
    ends = np.cumsum(rows[order])
    quantiles = scores[order][np.searchsorted(ends, np.multiply(_QUANTILES, ends[-1]))]
    return _LogisticSpline(quantiles, scores, targets, rows).fit()


class _LogisticSpline:
    """A logistic regression on a piecewise linear function of the score, whose slopes are positive.

    Its parameters are the value at the median score, and the logarithm of each piece's slope.
    """

    def __init__(
        self, quantiles: np.ndarray, scores: np.ndarray, targets: np.ndarray, rows: np.ndarray
    ) -> None:
        """Each of ``scores`` stands for as many ``rows``, with that mean of ``targets``."""
        self._median = quantiles[len(quantiles) // 2]
        spreads = [quantiles[-4] - quantiles[3], quantiles[-1] - quantiles[0], 1.0]
        self._spread = next(spread for spread in spreads if spread > 1e-6)
        is_apart = np.diff(quantiles, prepend=-np.inf) > 1e-6 * self._spread
        self._knots = quantiles[is_apart]
        if len(self._knots) == 1:  # All scores are equal, so only the base rate can be mended.
            self._knots = self._knots[0] + np.array([0, self._spread])
        self._ramps = self._ramps_at(scores)
        self._targets = targets
        self._rows = rows
        pieces = len(self._knots) - 1
        bends = np.diff(np.eye(pieces), axis=0)
        self._precision = np.zeros((1 + pieces, 1 + pieces))
        self._precision[1:, 1:] = bends.T @ bends / _BEND_PRIOR**2 + (pieces * _SLOPE_PRIOR) ** -2

    def _ramps_at(self, scores: np.ndarray) -> np.ndarray:
        """Return how far each score is from the median within each piece, in units of spread."""
        starts = self._knots[:-1]
        ends = self._knots[1:]
        ramps = scores[:, None].clip(starts, ends) - np.clip(self._median, starts, ends)
        return ramps / self._spread

    def _log_odds(self, parameters: np.ndarray, ramps: np.ndarray) -> np.ndarray:
        return parameters[0] + ramps @ (_LEAST_RISE + np.exp(parameters[1:]))

    def _loss(self, parameters: np.ndarray) -> float:
        log_odds = self._log_odds(parameters, self._ramps)
        losses = np.logaddexp(0, log_odds) - self._targets * log_odds
        return float(self._rows @ losses + parameters @ self._precision @ parameters / 2)

    def _newton_step(self, parameters: np.ndarray) -> np.ndarray:
        """Return the Gauss-Newton step, shortened so that no parameter moves by more than 1."""
        chances = np.exp(-np.logaddexp(0, -self._log_odds(parameters, self._ramps)))
        jacobian = np.column_stack([np.ones(len(chances)), self._ramps * np.exp(parameters[1:])])
        errors = self._rows * (chances - self._targets)
        gradient = jacobian.T @ errors + self._precision @ parameters
        weights = self._rows * chances * (1 - chances)
        curvature = (jacobian.T * weights) @ jacobian + self._precision
        step = -np.linalg.lstsq(curvature, gradient, rcond=None)[0]
        return step / max(np.abs(step).max(), 1)

    def fit(self) -> Calibration:
        """Return the map with the least log loss, given the priors."""
        parameters = np.zeros(len(self._precision))
        base_rate = np.average(self._targets, weights=self._rows)
        parameters[0] = math.log(base_rate / (1 - base_rate))
        for _ in range(_NEWTON_STEPS):
            loss = self._loss(parameters)
            step = self._newton_step(parameters)
            tries = (parameters + step / 2**halvings for halvings in range(_HALVINGS))
            better = next((each for each in tries if self._loss(each) < loss - 1e-9), None)
            if better is None:
                break
            parameters = better
        values = self._log_odds(parameters, self._ramps_at(self._knots))
        return Calibration(self._knots.tolist(), values.tolist())
