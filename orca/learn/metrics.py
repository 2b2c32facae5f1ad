"""Metrics that are exact over all workers' rows. Labels count from 0."""

from typing import Any

import torch

from orca.errors import DataError
from orca.learn import _losses
from orca.learn._metric_base import Metric as _Metric
from orca.learn._metric_base import mean_of as _mean_of
from orca.learn._metric_base import side_by_side as _side_by_side

__all__ = [
    "AUC",
    "MAE",
    "MSE",
    "Accuracy",
    "BinaryAccuracy",
    "BinaryCrossEntropy",
    "CategoricalAccuracy",
    "CategoricalCrossEntropy",
    "F1Score",
    "KLDivergence",
    "Poisson",
    "Precision",
    "Recall",
    "SparseCategoricalAccuracy",
    "SparseCategoricalCrossEntropy",
    "Top5Accuracy",
]

_Pair = tuple[torch.Tensor, torch.Tensor]


class _OnTensors(_Metric):
    def _tensors(self, output: Any, target: Any) -> _Pair:
        target = _side_by_side(target)
        if not (torch.is_tensor(output) and torch.is_tensor(target)):
            raise TypeError(
                f"{self._name} needs one output and one label, and got a {type(output).__name__} "
                f"and a {type(target).__name__}. Use a function f(output, target) as the metric."
            )
        return output.detach().double(), target.detach()

    def _alike(self, output: Any, target: Any) -> _Pair:
        output, target = self._tensors(output, target)
        if (target := _losses.aligned(output, target)).shape != output.shape:
            raise self._mismatch(output, target)
        return output, target.double()

    def _mismatch(self, output: torch.Tensor, target: torch.Tensor) -> DataError:
        return DataError(
            f"{self._name} cannot compare an output of shape {tuple(output.shape)} with labels of "
            f"shape {tuple(target.shape)}. Choose the metric that suits these labels."
        )


class MAE(_OnTensors):
    """The mean absolute error over all elements."""

    higher_is_better = False

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        output, target = self._alike(output, target)
        return _mean_of((output - target).abs())


class MSE(_OnTensors):
    """The mean squared error over all elements."""

    higher_is_better = False

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        output, target = self._alike(output, target)
        return _mean_of((output - target).square())


class Poisson(_OnTensors):
    """The mean of ``output - target * log(output)`` over all elements."""

    higher_is_better = False

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        output, target = self._alike(output, target)
        return _mean_of(output - torch.xlogy(target, output))


class _Classifier(_OnTensors):
    higher_is_better = True

    def __init__(self, from_logits: bool | None = None, threshold: float = 0.5) -> None:
        """Say whether the model gives logits (None follows the loss), and where 1 begins."""
        super().__init__()
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold is a probability from 0 to 1, not {threshold}.")
        self.from_logits = from_logits
        self.threshold = threshold
        self._ignored: int | None = None

    def _follow(self, loss: Any) -> None:
        if self.from_logits is None:
            self.from_logits = _losses.takes_logits(loss)
        self._ignored = getattr(loss, "ignore_index", None)

    def _has_logits(self) -> bool:
        if self.from_logits is None:
            raise ValueError(
                f"{self._name} cannot tell from the loss whether the model gives logits or "
                f"probabilities. Write {self._name}(from_logits=True) or from_logits=False."
            )
        return self.from_logits

    def _probabilities(self, scores: torch.Tensor) -> torch.Tensor:
        if not self._has_logits():
            return scores
        return scores.sigmoid() if scores.shape[1] == 1 else scores.softmax(1)

    def _log_probabilities(self, scores: torch.Tensor) -> torch.Tensor:
        if self._has_logits():
            return scores.log_softmax(1)
        return scores.clamp_min(torch.finfo(torch.float32).eps).log()

    def _indexed(self, output: Any, target: Any) -> _Pair:
        """Return scores as ``(N, classes)`` or ``(N, 1)``, and labels as ``(N,)`` indices."""
        scores, labels = self._tensors(output, target)
        scores = scores[:, None] if scores.ndim == 1 else scores
        if scores.shape == labels.shape and scores.shape[1] > 1:
            labels = labels.argmax(1)
        wanted = _losses.without_unit_axes(labels.shape)
        for candidate in (scores.movedim(1, -1), scores):  # Torch puts classes second, others last.
            if _losses.without_unit_axes(candidate.shape[:-1]) == wanted:
                scores, labels = candidate.reshape(-1, candidate.shape[-1]), labels.reshape(-1)
                break
        else:
            raise self._mismatch(scores, labels)
        if self._ignored is not None:
            scores, labels = scores[labels != self._ignored], labels[labels != self._ignored]
        self._check_range(labels, max(scores.shape[1], 2))
        return scores, labels.long()

    def _check_range(self, labels: torch.Tensor, classes: int) -> None:
        wrong = labels[(labels < 0) | (labels >= classes) | (labels != labels.long())]
        if len(wrong):
            raise DataError(
                f"{self._name} found the label {wrong[0].item()}, but the classes are 0 to "
                f"{classes - 1}. Number the labels from 0."
            )

    def _decide(self, scores: torch.Tensor) -> torch.Tensor:
        if scores.shape[1] > 2 and self.threshold != 0.5:
            raise ValueError(f"{self._name}'s threshold needs one or two scores a row.")
        if scores.shape[1] > 1 and self.threshold == 0.5:
            return scores.argmax(1)
        return (self._probabilities(scores)[:, -1] > self.threshold).long()


class Accuracy(_Classifier):
    """The share of right answers: the argmax of several scores, or one score over ``threshold``."""

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        scores, labels = self._indexed(output, target)
        return _mean_of(self._decide(scores) == labels)


class SparseCategoricalAccuracy(Accuracy):
    """Accuracy for labels that are class indices."""


class CategoricalAccuracy(Accuracy):
    """Accuracy for one-hot labels."""


class BinaryAccuracy(_Classifier):
    """The share of scores that are on the same side of ``threshold`` as their 0 or 1 label."""

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        scores, labels = self._alike(output, target)
        self._check_range(labels, 2)
        return _mean_of(self._decide(scores.reshape(-1, 1)) == labels.reshape(-1))


class Top5Accuracy(_Classifier):
    """The share of rows whose label is among the five highest scores."""

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        scores, labels = self._indexed(output, target)
        if scores.shape[1] == 1:
            raise self._mismatch(scores, labels)
        best = scores.argsort(dim=1, stable=True)[:, -5:]
        return _mean_of((best == labels[:, None]).any(1))


class BinaryCrossEntropy(_Classifier):
    """The mean binary cross-entropy over all elements."""

    higher_is_better = False

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        scores, labels = (each.reshape(-1, 1) for each in self._alike(output, target))
        against = torch.zeros_like(scores) if self._has_logits() else 1 - scores
        logs = self._log_probabilities(torch.cat([against, scores], 1))
        return _mean_of(-(torch.cat([1 - labels, labels], 1) * logs).sum(1))


class CategoricalCrossEntropy(_Classifier):
    """The mean cross-entropy, for labels that are one-hot or probabilities."""

    higher_is_better = False

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        scores, labels = self._alike(output, target)
        return _mean_of(-(labels * self._log_probabilities(scores)).sum(1))


class SparseCategoricalCrossEntropy(_Classifier):
    """The mean cross-entropy, for labels that are class indices."""

    higher_is_better = False

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        scores, labels = self._indexed(output, target)
        if scores.shape[1] == 1:
            raise self._mismatch(scores, labels)
        return _mean_of(-self._log_probabilities(scores).gather(1, labels[:, None]))


class KLDivergence(_Classifier):
    """The mean over rows of the sum of ``label * log(label / probability)``."""

    higher_is_better = False

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        scores, labels = self._alike(output, target)
        logs = self._log_probabilities(scores)
        return _mean_of((torch.xlogy(labels, labels) - labels * logs).sum(1))


class _FromCounts(_Classifier):
    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        scores, labels = self._indexed(output, target)
        chosen = self._decide(scores)
        kinds = {"right": labels[chosen == labels], "chosen": chosen, "actual": labels}
        classes = max(scores.shape[1], 2)
        return {key: torch.bincount(each, minlength=classes) for key, each in kinds.items()}

    def _denominator(self, chosen: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def compute(self) -> float:
        """Return the value for class 1 of two, or the mean over the classes that occur."""
        if not self._totals:
            return float("nan")
        right, chosen, actual = (self._totals[k].double() for k in ("right", "chosen", "actual"))
        by_class = (right / self._denominator(chosen, actual)).nan_to_num(0.0)
        return float(by_class[1] if len(right) == 2 else by_class[chosen + actual > 0].mean())


class Precision(_FromCounts):
    """Precision: binary for one or two scores a row, else the macro average."""

    def _denominator(self, chosen: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
        return chosen


class Recall(_FromCounts):
    """Recall: binary for one or two scores a row, else the macro average."""

    def _denominator(self, chosen: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
        return actual


class F1Score(_FromCounts):
    """The F1 score: binary for one or two scores a row, else the macro average."""

    def _denominator(self, chosen: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
        return (chosen + actual) / 2


class AUC(_Classifier):
    """The area under the ROC curve: binary, or the macro average of each class against the rest."""

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        scores, labels = self._indexed(output, target)
        if scores.shape[1] > 1:  # A single score ranks the rows the same either way.
            scores = self._probabilities(scores)
        kept = scores[:, -1:] if scores.shape[1] == 2 else scores
        return {"scores": [kept.cpu()], "labels": [labels.cpu()]}

    def compute(self) -> float:
        """Return the area, leaving out classes that no row or every row has."""
        if not self._totals:
            return float("nan")
        scores, labels = torch.cat(self._totals["scores"]), torch.cat(self._totals["labels"])
        classes = [1] if scores.shape[1] == 1 else range(scores.shape[1])
        areas = [_area(column, labels == k) for k, column in zip(classes, scores.T, strict=True)]
        return float(torch.stack(areas).nanmean())


def _area(scores: torch.Tensor, positive: torch.Tensor) -> torch.Tensor:
    """The chance that a positive row outranks a negative one, with ties counting half."""
    _, group, sizes = scores.unique(return_inverse=True, return_counts=True)
    ranks = (sizes.cumsum(0).double() - (sizes - 1).double() / 2)[group]
    count = positive.sum().double()
    return (ranks[positive].sum() - count * (count + 1) / 2) / (count * (len(scores) - count))
