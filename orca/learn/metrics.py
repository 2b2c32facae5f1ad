"""Metrics that are exact over the rows of all workers. Class labels count from 0.

Pass instances as an estimator's ``metrics``. You can also call one on tensors, once per batch,
and then read its value with ``compute``.

The loss's ``ignore_index`` is left out, and a NaN among the scores makes a metric NaN. Labels may
be indices, one-hot or soft. For rows with several labels, use ``BinaryAccuracy`` or the multilabel
metrics of torchmetrics. A metric whose name is taken, such as ``"loss"``, gets ``_metric`` added to
it.

``AUC`` and ``AveragePrecision`` gather every score on the first worker. ``AveragePrecision`` is NaN
without a positive row.

The ranking metrics spread the groups over the workers. Tied rows count by the mean over all their
orders, as in scikit-learn's ``ndcg_score``. With ``task="classification"``, the second of two
classes is the relevant one. Several of one kind are told apart by their ``k``, as in
``val_ndcg_3``. The retrieval metrics of torchmetrics get the groups as ``indexes``, on one worker,
and treat ties and negative scores in their own way.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from orca._arrow.nested import plain as _plain
from orca.learn import _classifier, _losses
from orca.learn._classifier import Classifier as _Classifier
from orca.learn._classifier import OnTensors as _OnTensors
from orca.learn._classifier import Totals as _Totals
from orca.learn._heads import Head as _Head
from orca.learn._metric_base import Metric as _Metric
from orca.learn._metric_base import flat_if_one_column as _flat_if_one_column
from orca.learn._metric_base import mean_of as _mean_of
from orca.learn._metric_base import name_of as _name_of
from orca.learn._ranking import Ranked as _Ranked
from orca.learn._ranking import Ranking as _Ranking

__all__ = [
    "AUC",
    "MAE",
    "MRR",
    "MSE",
    "NDCG",
    "R2",
    "RMSE",
    "Accuracy",
    "AveragePrecision",
    "BinaryAccuracy",
    "BinaryCrossEntropy",
    "CategoricalAccuracy",
    "CategoricalCrossEntropy",
    "F1Score",
    "HitRate",
    "KLDivergence",
    "OnAllRows",
    "Poisson",
    "Precision",
    "Recall",
    "SparseCategoricalAccuracy",
    "SparseCategoricalCrossEntropy",
    "Top5Accuracy",
]


class MAE(_OnTensors):
    """The mean absolute error over all elements.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import MAE
        >>> metric = MAE()
        >>> metric(tensor([1.0, 2.0, 5.0]), tensor([1.0, 2.0, 3.0]))
        >>> round(metric.compute(), 3)
        0.667
    """

    higher_is_better = False

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        output, target = self._alike(output, target)
        return _mean_of((output - target).abs())


class MSE(_OnTensors):
    """The mean squared error over all elements.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import MSE
        >>> metric = MSE()
        >>> metric(tensor([1.0, 2.0, 5.0]), tensor([1.0, 2.0, 3.0]))
        >>> round(metric.compute(), 3)
        1.333
    """

    higher_is_better = False

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        output, target = self._alike(output, target)
        return _mean_of((output - target).square())


class RMSE(MSE):
    """The root mean squared error. With several outputs, it is the mean of their RMSEs.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import RMSE
        >>> metric = RMSE()
        >>> metric(tensor([1.0, 2.0, 5.0]), tensor([1.0, 2.0, 3.0]))
        >>> round(metric.compute(), 3)
        1.155
    """

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        output, target = self._alike(output, target)
        errors = _by_output(output - target)
        return {"sum": errors.square().sum(0), "count": len(errors)}

    def compute(self) -> float:
        """Return the metric of the batches so far."""
        count = self._totals.get("count")
        return float((self._totals["sum"] / count).sqrt().mean()) if count else math.nan


class R2(_OnTensors):
    """The share of the labels' variance that is explained, averaged over the outputs.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import R2
        >>> metric = R2()
        >>> metric(tensor([1.0, 2.0, 4.0]), tensor([1.0, 2.0, 3.0]))
        >>> round(metric.compute(), 3)
        0.5
    """

    higher_is_better = True

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        output, target = map(_by_output, self._alike(output, target))
        # Moments about each batch's own mean, as large labels would cancel in a sum of squares.
        mean = target[0] + (target - target[0]).mean(0)
        moments = torch.stack(
            [torch.full_like(mean, len(target)), mean, (target - mean).square().sum(0)]
        )
        return {"errors": (output - target).square().sum(0), "moments": [moments]}

    def compute(self) -> float:
        """Return the metric of the batches so far. As in scikit-learn, equal labels give 0 or 1."""
        if not self._totals:
            return math.nan
        rows, means, squares = torch.stack(self._totals["moments"]).cpu().unbind(1)
        mean = means[0] + (rows * (means - means[0])).sum(0) / rows.sum(0)
        spread = (squares + rows * (means - mean).square()).sum(0)
        errors = self._totals["errors"].cpu()
        scores = torch.where(spread > 0, 1 - errors / spread, (errors == 0) + 0 * errors)
        return float(scores.mean()) if rows[:, 0].sum() > 1 else math.nan


def _by_output(values: torch.Tensor) -> torch.Tensor:
    """Return ``(rows, outputs)``. Further axes, which may vary in length, count as more rows."""
    return values if values.ndim == 2 else values.reshape(-1, 1)


class OnAllRows(_Metric):
    """Computes a function of all rows at once, such as one of scikit-learn's metrics.

    One worker gathers all labels and outputs, in no particular order.

    Args:
        function: A function ``f(y_true, y_pred)`` of NumPy arrays. With
            ``task="classification"`` it gets class indices and probabilities. With two classes,
            it gets only the second class's probability.
        output: For a model with several outputs, the key or position of the one to measure.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import OnAllRows
        >>> metric = OnAllRows(lambda y_true, y_pred: abs(y_true - y_pred).max())
        >>> metric(tensor([1.0, 2.0, 5.0]), tensor([1.0, 2.0, 3.0]))
        >>> round(metric.compute(), 3)
        2.0
    """

    _takes_doubles = True

    def __init__(self, function: Callable[[Any, Any], Any], *, output: _Head | None = None) -> None:
        super().__init__(output=output)
        if not callable(function):
            raise TypeError(f"OnAllRows takes a function f(y_true, y_pred), not {function!r}.")
        self.function = function

    @property
    def _name(self) -> str:
        return _name_of(self.function)

    def _follow(self, loss: Any) -> None:
        self._logits = _losses.takes_logits(loss)

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        target = _losses.side_by_side(target)
        if not (torch.is_tensor(output) and torch.is_tensor(target)):
            raise TypeError(
                f"OnAllRows needs one output and one label, as {self._name} takes arrays."
            )
        output = _losses.with_batch_axis(output, target).detach()
        if self._classifies:
            scores = output.double().reshape(len(output), -1)
            target = target.long()
            if self._logits:
                scores = scores.sigmoid() if scores.shape[1] == 1 else scores.softmax(1)
            output = scores[:, -1] if scores.shape[1] <= 2 else scores
        return {"labels": [_for_numpy(target)], "outputs": [_for_numpy(output)]}

    def compute(self) -> Any:
        """Return the function's value for the batches so far."""
        if not self._totals:
            return math.nan
        arrays = (torch.cat(self._totals[key]).numpy() for key in ("labels", "outputs"))
        return _plain(self.function(*arrays), arrays=True)


def _for_numpy(values: torch.Tensor) -> torch.Tensor:
    """Return a copy on the CPU, in a dtype that NumPy has."""
    values = _flat_if_one_column(values.detach())
    if values.dtype == torch.bfloat16:
        values = values.float()
    return values.cpu().clone()


class Poisson(_OnTensors):
    """The Poisson loss: the mean of ``rate - target * log(rate)``.

    The output is the rate, or its logarithm if the loss is a ``PoissonNLLLoss`` with ``log_input``.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import Poisson
        >>> metric = Poisson()
        >>> metric(tensor([1.0, 2.0]), tensor([1.0, 0.0]))
        >>> round(metric.compute(), 3)
        1.5
    """

    higher_is_better = False
    _logs = False

    def _follow(self, loss: Any) -> None:
        self._logs = _losses.link_of(loss) == "log"

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        output, target = self._alike(output, target)
        rate = output.exp() if self._logs else output
        return _mean_of(rate - torch.xlogy(target, rate))


class Accuracy(_Classifier):
    """The fraction of rows whose class is predicted correctly.

    The prediction is the highest of several scores, or whether a single one exceeds ``threshold``.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import Accuracy
        >>> metric = Accuracy()
        >>> metric(tensor([[0.8, 0.2], [0.6, 0.4]]), tensor([0, 1]))
        >>> round(metric.compute(), 3)
        0.5
    """

    def _count(self, scores: torch.Tensor, labels: torch.Tensor) -> _Totals:
        return _mean_of(self._decide(scores) == labels)


class SparseCategoricalAccuracy(Accuracy):
    """Accuracy for labels that are class indices.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import SparseCategoricalAccuracy
        >>> metric = SparseCategoricalAccuracy()
        >>> metric(tensor([[0.8, 0.2], [0.6, 0.4]]), tensor([0, 1]))
        >>> round(metric.compute(), 3)
        0.5
    """


class CategoricalAccuracy(Accuracy):
    """Accuracy for one-hot labels.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import CategoricalAccuracy
        >>> metric = CategoricalAccuracy()
        >>> metric(tensor([[0.8, 0.2], [0.6, 0.4]]), tensor([[1, 0], [0, 1]]))
        >>> round(metric.compute(), 3)
        0.5
    """


class BinaryAccuracy(_classifier.OnElements):
    """The share of scores that are on the same side of ``threshold`` as their 0 or 1 label.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import BinaryAccuracy
        >>> metric = BinaryAccuracy(from_logits=False)
        >>> metric(tensor([0.9, 0.6, 0.7, 0.2]), tensor([1, 1, 0, 0]))
        >>> round(metric.compute(), 3)
        0.75
    """

    def _count(self, scores: torch.Tensor, labels: torch.Tensor) -> _Totals:
        self._check_range(labels, 2)
        return _mean_of(self._decide(scores) == labels[:, 0])


class Top5Accuracy(_Classifier):
    """The share of rows whose label is among the five highest scores.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import Top5Accuracy
        >>> metric = Top5Accuracy()
        >>> metric(tensor([[6.0, 5.0, 4.0, 3.0, 2.0, 1.0]]), tensor([4]))
        >>> round(metric.compute(), 3)
        1.0
    """

    def _count(self, scores: torch.Tensor, labels: torch.Tensor) -> _Totals:
        if scores.shape[1] == 1:
            raise self._mismatch(scores, labels)
        best = scores.argsort(dim=1, stable=True)[:, -5:]
        return _mean_of((best == labels[:, None]).any(1))


class BinaryCrossEntropy(_classifier.OnElements):
    """The mean binary cross-entropy over all elements.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import BinaryCrossEntropy
        >>> metric = BinaryCrossEntropy(from_logits=False)
        >>> metric(tensor([0.5, 0.5]), tensor([0, 1]))
        >>> round(metric.compute(), 3)
        0.693
    """

    higher_is_better = False

    def _count(self, scores: torch.Tensor, labels: torch.Tensor) -> _Totals:
        self._check_probabilities(labels, "labels", "Make them 0 or 1.")
        against = torch.zeros_like(scores) if self._has_logits() else 1 - scores
        logs = self._log_probabilities(torch.cat([scores, against], 1))
        return _mean_of(-(torch.cat([labels, 1 - labels], 1) * logs).sum(1))


class CategoricalCrossEntropy(_classifier.OnDistributions):
    """The mean cross-entropy, for labels that are one-hot or probabilities.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import CategoricalCrossEntropy
        >>> metric = CategoricalCrossEntropy(from_logits=False)
        >>> metric(tensor([[0.8, 0.2], [0.6, 0.4]]), tensor([[1, 0], [0, 1]]))
        >>> round(metric.compute(), 3)
        0.57
    """

    def _count(self, scores: torch.Tensor, labels: torch.Tensor) -> _Totals:
        return _mean_of(-(labels * self._log_probabilities(scores)).sum(1))


class SparseCategoricalCrossEntropy(_Classifier):
    """The mean cross-entropy, for labels that are class indices.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import SparseCategoricalCrossEntropy
        >>> metric = SparseCategoricalCrossEntropy(from_logits=False)
        >>> metric(tensor([[0.8, 0.2], [0.6, 0.4]]), tensor([0, 1]))
        >>> round(metric.compute(), 3)
        0.57
    """

    higher_is_better = False

    def _count(self, scores: torch.Tensor, labels: torch.Tensor) -> _Totals:
        if scores.shape[1] == 1:
            raise self._mismatch(scores, labels)
        return _mean_of(-self._log_probabilities(scores).gather(1, labels[:, None]))


class KLDivergence(_classifier.OnDistributions):
    """The Kullback-Leibler divergence: each row's ``sum(label * log(label / p))``, averaged.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import KLDivergence
        >>> metric = KLDivergence(from_logits=False)
        >>> metric(tensor([[0.8, 0.2]]), tensor([[0.5, 0.5]]))
        >>> round(metric.compute(), 3)
        0.223
    """

    def _count(self, scores: torch.Tensor, labels: torch.Tensor) -> _Totals:
        logs = self._log_probabilities(scores)
        return _mean_of((torch.xlogy(labels, labels) - labels * logs).sum(1))


class _FromCounts(_Classifier):
    def _count(self, scores: torch.Tensor, labels: torch.Tensor) -> _Totals:
        chosen = self._decide(scores)
        kinds = {"right": labels[chosen == labels], "chosen": chosen, "actual": labels}
        classes = max(scores.shape[1], 2)
        return {key: torch.bincount(each, minlength=classes) for key, each in kinds.items()}

    def _denominator(self, chosen: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _value(self, totals: _Totals) -> float:
        """Return the value for class 1 of two, or the mean over the classes that occur."""
        right, chosen, actual = (totals[key].double() for key in ("right", "chosen", "actual"))
        if not actual.any():
            return float("nan")
        by_class = (right / self._denominator(chosen, actual)).nan_to_num(0.0)
        return float(by_class[1] if len(right) == 2 else by_class[chosen + actual > 0].mean())


class Precision(_FromCounts):
    """The fraction of predicted positives that are correct.

    It is binary for one or two scores per row, and otherwise the macro average over the classes.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import Precision
        >>> metric = Precision(from_logits=False)
        >>> metric(tensor([0.9, 0.6, 0.7, 0.2]), tensor([1, 1, 0, 0]))
        >>> round(metric.compute(), 3)
        0.667
    """

    def _denominator(self, chosen: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
        return chosen


class Recall(_FromCounts):
    """The fraction of actual positives that are found.

    It is binary for one or two scores per row, and otherwise the macro average over the classes.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import Recall
        >>> metric = Recall(from_logits=False)
        >>> metric(tensor([0.9, 0.6, 0.7, 0.2]), tensor([1, 1, 0, 0]))
        >>> round(metric.compute(), 3)
        1.0
    """

    def _denominator(self, chosen: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
        return actual


class F1Score(_FromCounts):
    """The harmonic mean of precision and recall.

    It is binary for one or two scores per row, and otherwise the macro average over the classes.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import F1Score
        >>> metric = F1Score(from_logits=False)
        >>> metric(tensor([0.9, 0.6, 0.7, 0.2]), tensor([1, 1, 0, 0]))
        >>> round(metric.compute(), 3)
        0.8
    """

    def _denominator(self, chosen: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
        return (chosen + actual) / 2


class AUC(_Classifier):
    """The area under the ROC curve: binary, or the macro average of each class against the rest.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import AUC
        >>> metric = AUC()
        >>> metric(tensor([0.9, 0.6, 0.7, 0.2]), tensor([1, 1, 0, 0]))
        >>> round(metric.compute(), 3)
        0.75
    """

    def _count(self, scores: torch.Tensor, labels: torch.Tensor) -> _Totals:
        if scores.shape[1] > 1 and not self._independent:  # Others rank the same either way.
            scores = self._probabilities(scores)
            scores = scores[:, -1:] if scores.shape[1] == 2 else scores
        return {"scores": [scores.cpu()], "labels": [labels.cpu()], "nan": scores.isnan().sum()}

    def _value(self, totals: _Totals) -> float:
        """Return the area, leaving out classes that no row or every row has."""
        scores = torch.cat(totals["scores"])
        labels = torch.cat(totals["labels"])
        classes = [1] if scores.shape[1] == 1 else range(scores.shape[1])
        columns = zip(classes, scores.T, strict=True)
        return float(torch.stack([self._area(each, labels == k) for k, each in columns]).nanmean())

    def _area(self, scores: torch.Tensor, positive: torch.Tensor) -> torch.Tensor:
        """The chance that a positive row outranks a negative one, with ties counting half."""
        _, group, sizes = scores.unique(return_inverse=True, return_counts=True)
        ranks = (sizes.cumsum(0).double() - (sizes - 1).double() / 2)[group]
        count = positive.sum().double()
        return (ranks[positive].sum() - count * (count + 1) / 2) / (count * (len(scores) - count))


class AveragePrecision(AUC):
    """The mean precision at each positive row's score: binary, or the mean over the classes.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import AveragePrecision
        >>> metric = AveragePrecision()
        >>> metric(tensor([0.9, 0.6, 0.7, 0.2]), tensor([1, 1, 0, 0]))
        >>> round(metric.compute(), 3)
        0.833
    """

    def _area(self, scores: torch.Tensor, positive: torch.Tensor) -> torch.Tensor:
        _, group, sizes = (-scores).unique(return_inverse=True, return_counts=True)
        hits = torch.bincount(group[positive], minlength=len(sizes)).double()
        return (hits * hits.cumsum(0) / sizes.cumsum(0)).sum() / hits.sum()


class NDCG(_Ranking):
    """The normalised discounted cumulative gain, averaged over groups.

    It is a group's relevance, discounted by position, as a fraction of that of the best order.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import NDCG
        >>> metric = NDCG(k=2)
        >>> metric(tensor([[0.2, 0.5, 0.3]]), tensor([2]))
        >>> round(metric.compute(), 3)
        0.631
    """

    def _worth(self, places: np.ndarray) -> np.ndarray:
        return 1 / np.log2(places + 2)

    def _total(self, ranked: _Ranked) -> float:
        group = ranked.group
        worth = self._cut(ranked.place)
        shared = (np.bincount(ranked.run, ranked.gain) / np.bincount(ranked.run))[ranked.run]
        best = ranked.gain[np.lexsort((-ranked.gain, group))]
        found = np.bincount(group, shared * worth)
        ideal = np.bincount(group, best * worth)
        return float((found[ideal > 0] / ideal[ideal > 0]).sum())


class MRR(_Ranking):
    """The mean reciprocal rank: 1 / the position of a group's first relevant row, averaged.

    A group counts as 0 if that row is not among its ``k`` highest scores.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import MRR
        >>> metric = MRR()
        >>> metric(tensor([[0.2, 0.5, 0.3]]), tensor([2]))
        >>> round(metric.compute(), 3)
        0.5
    """

    def _worth(self, places: np.ndarray) -> np.ndarray:
        return 1 / (places + 1)


class HitRate(_Ranking):
    """The share of groups with a relevant row among their ``k`` highest scores.

    Examples:
        >>> from torch import tensor
        >>> from orca.learn.metrics import HitRate
        >>> metric = HitRate(k=2)
        >>> metric(tensor([[0.2, 0.5, 0.3]]), tensor([2]))
        >>> round(metric.compute(), 3)
        1.0
    """

    def _worth(self, places: np.ndarray) -> np.ndarray:
        return np.ones(len(places))
