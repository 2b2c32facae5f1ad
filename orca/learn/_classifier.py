"""How the built-in metrics read scores and labels, whatever their layout."""

import math
from typing import Any

import torch
from torch import nn

from orca.errors import DataError
from orca.learn import _losses
from orca.learn._heads import Head
from orca.learn._metric_base import Metric

Pair = tuple[torch.Tensor, torch.Tensor]
Totals = dict[str, Any]
# Torch's losses have the classes second, and models of sequences have them last.
_AXES = (1, -1)
_HELD_BYTES = 16 << 20


class OnTensors(Metric):
    """The base of the metrics that compare one output tensor with one label tensor."""

    _takes_doubles = True

    def _tensors(self, output: Any, target: Any) -> Pair:
        target = _losses.side_by_side(target, torch.float64)
        if not (torch.is_tensor(output) and torch.is_tensor(target)):
            raise TypeError(
                f"{self._name} needs one output and one label, and got a {type(output).__name__} "
                f"and a {type(target).__name__}. Pick a head, as in {self._name}(output=name), "
                "or use a function f(output, target) as the metric."
            )
        return _losses.with_batch_axis(output, target).detach().double(), target.detach()

    def _alike(self, output: Any, target: Any) -> Pair:
        output, target = self._tensors(output, target)
        target = _losses.aligned(output, target)
        if target.shape != output.shape:
            raise self._mismatch(output, target)
        return output, target.double()

    def _mismatch(self, output: torch.Tensor, target: torch.Tensor) -> DataError:
        return DataError(
            f"{self._name} cannot compare an output of shape {tuple(output.shape)} with labels of "
            f"shape {tuple(target.shape)}. Choose the metric that suits these labels."
        )


class Classifier(OnTensors):
    """The base of the classification metrics.

    An output with more than two axes may have its classes second or last. Each batch is counted
    both ways, and ``compute`` decides between them.
    """

    higher_is_better = True
    # Inferred from the loss: whether the scores are independent, whether the classes are on the
    # second axis, and the number of classes if the loss computes the scores itself.
    _independent = False
    _classes_second = False
    _own_classes: int | None = None
    # The shapes of the batches that wait to be counted.
    _form: object = None
    _held: list[Pair]
    # A metric that an earlier release pickled has no value of its own.
    class_axis: int | None = None

    def __init__(
        self,
        from_logits: bool | None = None,
        threshold: float = 0.5,
        *,
        output: Head | None = None,
        class_axis: int | None = None,
    ) -> None:
        """Create the metric.

        Args:
            from_logits: Whether the model outputs logits rather than probabilities. None infers
                it from the loss.
            threshold: The probability above which a binary prediction counts as class 1.
            output: For a model with several outputs, the key or position of the one to measure.
                It is compared with the label of the same name or position.
            class_axis: The output's axis that holds the classes, such as 1 or -1. It is needed
                only for tokens or pixels, and only if the labels' shape fits both axes.
        """
        super().__init__(output=output)
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold is a probability from 0 to 1, not {threshold}.")
        if class_axis is not None and (type(class_axis) is not int or class_axis == 0):
            raise ValueError(
                f"class_axis is an axis of the output other than that of its rows, such as 1 or "
                f"-1, not {class_axis!r}."
            )
        if class_axis is not None and isinstance(self, OnElements):
            raise ValueError(f"{self._name} takes each score by itself, so it has no class_axis.")
        self.class_axis = class_axis
        self.from_logits = from_logits
        self.threshold = threshold
        self._ignored: int | None = None

    def _follow(self, loss: Any) -> None:
        if self.from_logits is None:
            self.from_logits = _losses.takes_logits(loss)
        self._ignored = _losses.ignored_class(loss)
        self._independent = isinstance(loss, _losses.INDEPENDENT)
        self._classes_second = _losses.label_kind(loss) == "index"
        if isinstance(loss, (*_losses.WITH_HEAD, nn.AdaptiveLogSoftmaxWithLoss)):
            self._own_classes = vars(loss).get("num_classes") or vars(loss)["n_classes"]

    def _count(self, scores: torch.Tensor, labels: torch.Tensor) -> Totals:
        """Return the totals of what ``_arranged`` gives."""
        raise NotImplementedError

    def _value(self, totals: Totals) -> float:
        return float(totals["sum"]) / totals["count"] if totals["count"] else math.nan

    def _measure(self, output: Any, target: Any) -> dict[Any, Any]:
        scores, labels = self._tensors(output, target)
        if scores.is_cpu or not labels.ndim:
            return self._totals_of(scores, labels)
        # Counting waits for a GPU, so it is done for many batches at once.
        form = scores.shape[1:], labels.shape[1:], labels.dtype
        if form != self._form or len(self._held) * scores.nbytes > _HELD_BYTES:
            self._count_held()
        self._form = form
        self._held.append((scores.clone(), labels.clone()))
        return {}

    def _count_held(self) -> None:
        held = vars(self).get("_held")
        self._held = []
        if held:
            scores, labels = zip(*held, strict=True)
            self._add(self._totals_of(torch.cat(scores), torch.cat(labels)))

    def reset(self) -> None:
        """Forget all batches."""
        super().reset()
        self._held = []

    def _export(self) -> Any:
        self._count_held()
        return super()._export()

    def _totals_of(self, scores: torch.Tensor, labels: torch.Tensor) -> dict[Any, Any]:
        scores = scores.reshape(-1, 1) if scores.ndim < 2 else scores
        if self._own_classes not in (None, scores.shape[1]):
            raise DataError(
                f"{self._name} needs a score for each class, but the model gives features, from "
                "which the loss makes the scores. Have forward_batch return those as the output."
            )
        if self.class_axis is not None:
            if not -scores.ndim < self.class_axis < scores.ndim:
                raise DataError(
                    f"{self._name} has class_axis={self.class_axis}, but the output has shape "
                    f"{tuple(scores.shape)}, with the rows first."
                )
            return self._counted(scores, labels, self.class_axis)
        if scores.ndim == 2:
            return self._counted(scores, labels, 1)
        # Count along both axes. A total's key is (axis, name), and an error's key is its axis.
        totals: dict[Any, Any] = {"deep": 1}
        for axis in _AXES:
            try:
                totals |= {(axis, k): v for k, v in self._counted(scores, labels, axis).items()}
            except DataError as error:
                totals[axis] = [str(error)]
        if all(axis in totals or axis in self._totals for axis in _AXES):
            reasons = [totals[axis][0] for axis in _AXES if axis in totals]
            raise DataError(min(reasons, key=lambda reason: "cannot compare" in reason))
        return totals

    def _counted(self, scores: torch.Tensor, labels: torch.Tensor, axis: int) -> Totals:
        scores, labels = self._arranged(scores, labels, axis)
        totals = self._count(scores, labels)
        return {**totals, "nan": scores.isnan().sum() + totals.get("nan", 0)}

    def compute(self) -> float:
        """Return the metric of the batches so far: NaN if they had no rows, or a NaN score."""
        self._count_held()
        axes = [axis for axis in _AXES if axis not in self._totals]
        if not axes:
            raise DataError(self._totals[_AXES[0]][0])
        if "deep" not in self._totals:  # No output had a choice of axis.
            return self._along(axes[0])
        first, *others = map(self._along, axes)
        if not others or (self._classes_second and self._loss_gets_output):
            return first
        if first == others[0] or (math.isnan(first) and math.isnan(others[0])):
            return first
        raise DataError(
            f"{self._name} cannot tell whether the classes are on the output's second axis or its "
            f"last, as both fit the labels. Write {self._name}(class_axis=1) or class_axis=-1."
        )

    def _along(self, axis: int) -> float:
        totals: Totals = {}
        for key, each in self._totals.items():
            # What was counted without a choice of axis holds for both.
            own, name = key if isinstance(key, tuple) else (axis, key)
            if own == axis and name not in ("deep", *_AXES):
                totals[name] = totals[name] + each if name in totals else each
        if not totals or totals.get("nan"):
            return math.nan
        return self._value(totals)

    def _arranged(self, scores: torch.Tensor, labels: torch.Tensor, axis: int) -> Pair:
        """Return scores as ``(N, classes)`` or ``(N, 1)``, and labels as ``(N,)`` indices."""
        moved = scores.movedim(axis, -1)
        classes = moved.shape[-1]
        if labels.shape == scores.shape and classes > 1:
            hot = labels.movedim(axis, -1).reshape(-1, classes).double()
            labels = self._only_class(hot, lenient=scores.ndim == 2 and not self._independent)
        elif _losses.without_unit_axes(labels.shape) != _losses.without_unit_axes(moved.shape[:-1]):
            raise self._mismatch(scores, labels)
        scores = moved.reshape(-1, classes)
        labels = labels.reshape(-1)
        if self._ignored is not None:
            counted = labels.double() != self._ignored
            scores = scores[counted]
            labels = labels[counted]
        self._check_range(labels, max(classes, 2))
        return scores, labels.long()

    def _only_class(self, hot: torch.Tensor, lenient: bool) -> torch.Tensor:
        """Return the class of one-hot or soft labels. If ``lenient``, they need not add up to 1."""
        clear = ((hot.sum(1) - 1).abs() < 0.02) & (hot.amin(1) >= 0)
        if lenient:
            clear |= (hot == hot.amax(1, keepdim=True)).sum(1) == 1
        if not clear.all():
            raise DataError(
                f"{self._name} needs one class a row, but found the labels "
                f"{hot[~clear][0, :12].tolist()}. For several labels a row, use BinaryAccuracy or "
                "one of torchmetrics' multilabel metrics."
            )
        return hot.argmax(1)

    def _check_range(self, labels: torch.Tensor, classes: int) -> None:
        wrong = labels[(labels < 0) | (labels.double() >= classes) | (labels != labels.long())]
        if len(wrong):
            raise DataError(
                f"{self._name} found the label {wrong[0].item()}, but the classes are 0 to "
                f"{classes - 1}. Number the labels from 0."
            )

    def _check_probabilities(self, values: torch.Tensor, what: str, remedy: str) -> None:
        wrong = values[(values < -1e-6) | (values > 1.01)]
        if len(wrong):
            raise DataError(
                f"{self._name} takes the {what} for probabilities, but found "
                f"{wrong[0].item():.6g}. {remedy}"
            )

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
        if scores.shape[1] == 1 or self._independent:
            return scores.sigmoid()
        return scores.softmax(1)

    def _log_probabilities(self, scores: torch.Tensor) -> torch.Tensor:
        if self._has_logits():
            return scores.log_softmax(1)
        self._check_probabilities(scores, "scores", "If they are logits, pass from_logits=True.")
        return scores.clamp_min(torch.finfo(torch.float32).eps).log()

    def _decide(self, scores: torch.Tensor) -> torch.Tensor:
        if scores.shape[1] > 2 and self.threshold != 0.5:
            raise ValueError(f"{self._name}'s threshold needs one or two scores a row.")
        if scores.shape[1] > 1 and self.threshold == 0.5:
            return scores.argmax(1)
        return (self._probabilities(scores)[:, -1] > self.threshold).long()


class OnElements(Classifier):
    """The base of the metrics that treat each score as a separate yes-or-no prediction."""

    def _tensors(self, output: Any, target: Any) -> Pair:
        scores, labels = super()._tensors(output, target)
        if _losses.aligned(scores, labels).shape != scores.shape:
            raise self._mismatch(scores, labels)
        return scores.reshape(-1, 1), labels.double().reshape(-1, 1)

    def _arranged(self, scores: torch.Tensor, labels: torch.Tensor, axis: int) -> Pair:
        return scores, labels


class OnDistributions(Classifier):
    """The base of the metrics whose labels are one-hot, or probabilities of the classes."""

    higher_is_better = False

    def _arranged(self, scores: torch.Tensor, labels: torch.Tensor, axis: int) -> Pair:
        labels = _losses.aligned(scores, labels).double()
        classes = scores.shape[axis]
        if labels.shape != scores.shape or classes == 1:
            raise self._mismatch(scores, labels)
        flat = scores.movedim(axis, -1).reshape(-1, classes)
        wanted = labels.movedim(axis, -1).reshape(-1, classes)
        self._check_probabilities(wanted, "labels", "Make them one-hot, or add up to 1.")
        sums = wanted.sum(1)
        if scores.ndim > 2 and not (((sums - 1).abs() < 0.02) | (sums == 0)).all():
            raise DataError(f"{self._name} needs labels that add up to 1 over the classes.")
        return flat, wanted
