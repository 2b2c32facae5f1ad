"""The Metric base class, and the adapters for functions and for torchmetrics."""

import copy
import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch

from orca._arrow import nested
from orca._batches.calling import Signature, count_rows
from orca._batches.converter import BatchExtras
from orca._runtime.log import warn
from orca.errors import DataError
from orca.learn import _broadcasts, _heads, _losses, _torchmetrics
from orca.learn._heads import Head

# An all-to-all: sends one value to each rank, and returns the value that each rank sent here.
Exchange = Callable[[list[Any]], list[Any]]


@dataclass(frozen=True)
class _Batch:
    """What the loop knows about the batch that is being measured."""

    rows: int = 0
    extras: BatchExtras | None = None
    # What the labels are called, if they come from columns.
    labels: tuple[str, ...] = ()

    def as_given(self, target: Any) -> Any:
        """Return the target with the batch's labels as they were before the cast to float32."""
        unused = list(self.extras.given) if self.extras else []

        def restored(leaf: Any) -> Any:
            if not torch.is_tensor(leaf) or leaf.dtype != torch.float32:
                return leaf
            for place, given in enumerate(unused):
                if given.numel() == leaf.numel():
                    given = given.reshape(leaf.shape).to(leaf.device)
                    if torch.equal(given.float().nan_to_num(), leaf.nan_to_num()):
                        del unused[place]
                        return given
            return leaf

        return nested.apply(restored, target)


class Metric:
    """Accumulates batches into totals that can be added up across workers."""

    higher_is_better: bool | None = None
    _batch = _Batch()
    # Whether it works in float64. A user's metric gets that only if float32 is too coarse.
    _takes_doubles = False
    # Whether the estimator's task is a classification.
    _classifies = False
    # Whether the loss is given the output as the metric is. A custom step may rearrange it.
    _loss_gets_output = True

    # Whether it takes the groups of group_col, and whether it requires them.
    _takes_groups = False
    _needs_groups = False
    _head: Head | None = None

    def __init__(self, *, output: Head | None = None) -> None:
        """Create the metric.

        Args:
            output: For a model with several outputs, the key or position of the one to measure.
                It is compared with the label of the same name or position.
        """
        if not isinstance(output, str | int | None):
            raise TypeError(f"output takes a key of the model's output, not {output!r}.")
        self._head = output
        self.reset()

    def reset(self) -> None:
        """Forget all batches."""
        self._totals: dict[Any, Any] = {}
        self._batches = 0

    def __call__(self, output: Any, target: Any) -> None:
        """Add one batch to the totals.

        Args:
            output: The model's output for the batch.
            target: The batch's labels.
        """
        if target is None:
            raise ValueError(
                f"The metric {self._name} needs labels, and the data has none. "
                "Pass label_cols, or leave the metric out."
            )
        self._batches += 1
        if self._head is not None:
            output, target = _heads.pick(self._name, self._head, output, target, self._batch.labels)
        output = _losses.scores_of(output)
        extras = self._batch.extras
        if extras and extras.given and (self._takes_doubles or extras.rounded):
            output = nested.apply(_doubled, output)
            target = self._batch.as_given(target)
        self._add(self._measure(output, target))

    update = __call__

    def compute(self) -> Any:
        """Return the metric of the batches so far."""
        count = float(self._totals.get("count", 0))
        return float(self._totals["sum"]) / count if count else float("nan")

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _key(self) -> str:
        """The key that it is reported under, unless the user names it."""
        return self._name if self._head is None else f"{self._head}_{self._name}"

    def _exchange_rows(self, exchange: Exchange, ranks: int) -> None:
        """Move rows among the ranks after the last batch. All ranks call this together."""

    def _groups(self, device: torch.device) -> torch.Tensor | None:
        groups = self._batch.extras.groups if self._batch.extras else None
        return None if groups is None else groups.to(device)

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        """Return what a batch adds to the totals: numbers, tensors, or lists of tensors."""
        raise NotImplementedError

    def _follow(self, loss: Any) -> None:
        """Infer from the loss how to read the model's output, such as whether it is logits."""

    def _needs_every_batch(self) -> bool:
        """Whether orca must rerun the model if a custom step does not update this metric."""
        return True

    def _add(self, totals: dict[str, Any]) -> None:
        for key, value in totals.items():
            if isinstance(value, list):
                self._totals.setdefault(key, []).extend(value)
            else:
                self._totals[key] = self._totals.get(key, 0) + value

    def _export(self) -> Any:
        """Return this worker's state, on the CPU, or nothing if it saw no rows."""
        return nested.apply(
            lambda each: each.cpu() if torch.is_tensor(each) else each, self._totals
        )

    def _merged(self, states: list[Any]) -> Any:
        """Return the metric over the exported states of all workers that saw rows."""
        self.reset()
        for state in states:
            self._add(state)
        return self.compute()

    def _fresh(self, loss: Any, device: torch.device) -> "Metric":
        metric = copy.copy(self)
        metric.reset()
        metric._follow(loss.of(self._head) if isinstance(loss, _heads.Heads) else loss)
        return metric


def _doubled(leaf: Any) -> Any:
    return leaf.double() if torch.is_tensor(leaf) and leaf.is_floating_point() else leaf


class MetricSet:
    """Holds fresh copies of the metrics, for one pass over the data on one rank."""

    def __init__(
        self,
        metrics: dict[str, Metric],
        loss: Any,
        device: torch.device,
        classifies: bool = False,
        loss_gets_output: bool = True,
    ) -> None:
        self.metrics = {name: each._fresh(loss, device) for name, each in metrics.items()}
        for metric in self.metrics.values():
            metric._classifies = classifies
            metric._loss_gets_output = loss_gets_output
        self.needs_every_batch = any(each._needs_every_batch() for each in metrics.values())

    def begin(self, rows: int, extras: BatchExtras | None, labels: tuple[str, ...]) -> None:
        """Give the metrics the row count, the extras and the label names of the next batch."""
        for metric in self.metrics.values():
            metric._batch = _Batch(rows, extras, labels)

    def deal(self, exchange: Exchange, ranks: int) -> None:
        """Move each group's rows to one rank. All ranks call this after their last batch."""
        for metric in self.metrics.values():
            metric._exchange_rows(exchange, ranks)

    @property
    def updates(self) -> int:
        """A number that grows whenever a metric is given a batch."""
        return sum(each._batches for each in self.metrics.values())

    def states(self) -> dict[str, Any]:
        """Return this rank's state of each metric, for ``values`` to merge."""
        return {name: each._export() for name, each in self.metrics.items()}

    def values(self, ranks: list[dict[str, Any]]) -> dict[str, Any]:
        """Return each metric over the states of some ranks."""
        values: dict[str, Any] = {}
        for name, metric in self.metrics.items():
            states = [each[name] for each in ranks if each[name]]
            if not states:
                continue
            result = metric._merged(states)
            by_key = result if isinstance(result, dict) else {name: result}
            for key, value in by_key.items():
                values[free_key(key, values)] = value
        return values


def grouped(metrics: dict[str, Metric], needed: bool = False) -> list[str]:
    """Return the names of the metrics that take groups or, with ``needed``, that require them."""
    if needed:
        return [name for name, metric in metrics.items() if metric._needs_groups]
    return [name for name, metric in metrics.items() if metric._takes_groups]


def are_particular(metrics: dict[str, Metric]) -> bool:
    """Whether any metric needs a head or a ranking, which only a real batch can confirm."""
    return any(each._head is not None or each._takes_groups for each in metrics.values())


def higher_is_better(metrics: dict[str, Metric], key: str) -> bool | None:
    """Return which way a statistic of ``fit`` improves, if that is known."""
    known = {f"val_{name.lower()}": each.higher_is_better for name, each in metrics.items()}
    if known.get(key) is not None and key != "val_loss":
        return bool(known[key])
    return False if key.endswith("loss") else None


def free_key(key: str, taken: Container[str]) -> str:
    """Return a key for a metric's value, with a suffix and a warning if ``key`` is taken."""
    free = key
    while free in taken:
        free += "_metric"
    if free != key:
        warn(f"A metric would replace {key!r}, so it is reported as {free!r}. Rename it.")
    return free


def mean_of(values: torch.Tensor) -> dict[str, Any]:
    """Return the totals of a metric that is a mean of ``values``."""
    return {"sum": values.sum(dtype=torch.float64), "count": values.numel()}


def flat_if_one_column(values: torch.Tensor) -> torch.Tensor:
    """Turn the shape ``(rows, 1)`` into ``(rows,)``, and leave any other as it is."""
    return values[:, 0] if values.shape[1:] == (1,) else values


def name_of(function: Callable[..., Any]) -> str:
    """Return the name of a user's function, or of the one inside a partial."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


class FunctionMetric(Metric):
    """Wraps a function ``f(output, target)``, and averages it over batches, weighted by rows."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self._function = function

    @property
    def _name(self) -> str:
        return name_of(self._function)

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        rows = count_rows([target], self._batch.rows or None)
        if torch.is_tensor(output):
            target = _losses.aligned(output, _losses.side_by_side(target))
        if self._batches == 1:
            name = f"The metric {self._name}"
            value = _broadcasts.watched(name, self._function, (output, target), max(rows, 2))
        else:
            value = self._function(output, target)
        mean = torch.as_tensor(value, dtype=torch.float64).detach().mean()
        if torch.is_tensor(output):  # An argmax or a comparison would hide a NaN.
            mean = torch.where(output.isnan().any().to(mean.device), math.nan, mean)
        return {"sum": mean * rows, "count": rows}


@dataclass(frozen=True)
class _TorchState:
    """What one rank's TorchMetric has counted."""

    totals: dict[str, Any]
    # The state of each metric within it.
    parts: list[_torchmetrics.State]
    are_logits: bool
    # The alternative state, to use if its scores, all from 0 to 1, turn out to be logits.
    if_logits: list[_torchmetrics.State] | None


class TorchMetric(Metric):
    """Wraps a ``torchmetrics.Metric``. orca merges it, as its syncing hangs on an empty rank."""

    # Until it is known whether the scores are logits, this copy counts the batches as if they are.
    _if_logits: "TorchMetric | None" = None

    def __init__(self, metric: Any) -> None:
        self._metric = copy.deepcopy(metric)
        self._logits: bool | None = None
        self.higher_is_better = metric.higher_is_better
        _torchmetrics.keep_apart(self._parts())
        self._needs_groups = any(
            "indexes" in Signature.of(part.update).required for part in self._parts()
        )
        self._takes_groups = self._needs_groups
        super().__init__()

    def _parts(self) -> list[Any]:
        return list(_torchmetrics.within(self._metric).values())

    @property
    def _name(self) -> str:
        return type(self._metric).__name__

    def reset(self) -> None:
        """Forget all batches."""
        super().reset()
        self._metric.reset()
        self._if_logits = None

    def compute(self) -> Any:
        """Return the metric of the batches so far, as plain numbers."""
        value = nested.plain(self._metric.compute(), arrays=True)
        return nested.apply(lambda _: math.nan, value) if self._totals.get("nan") else value

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        if torch.is_tensor(output):
            target = _losses.side_by_side(target)
        if torch.is_tensor(output) and torch.is_tensor(target):
            output = flat_if_one_column(_losses.with_batch_axis(output, target))
            target = flat_if_one_column(target)
            kinds = [type(part) for part in self._parts()]
            names = " ".join(k.__name__ for k in kinds if ".classification." in k.__module__)
            if names:
                if output.isnan().any():  # It would count as a class, or as a no.
                    self._totals["nan"] = True
                    output = output.nan_to_num(0.0)
                target = self._classes(target)
                output = self._probabilities(output, target, names)
        if not self._takes_groups:
            self._metric.update(output, target)
            return {}
        groups = self._groups(output.device)
        if groups is None:
            raise DataError(f"{self._name} ranks the rows of each group. Pass group_col.")
        if not getattr(self._metric, "allow_non_binary_target", False):
            target = self._classes(target)
        self._metric.update(output, target, indexes=groups)
        return {}

    def _classes(self, target: torch.Tensor) -> torch.Tensor:
        if not target.is_floating_point():
            return target
        wrong = target[target != target.round()]
        if len(wrong):
            raise DataError(
                f"{self._name} needs whole numbers as labels, but got {wrong[0].item()}. "
                "For soft labels use a function f(output, target) as the metric."
            )
        return target.long()

    def _probabilities(
        self, output: torch.Tensor, target: torch.Tensor, names: str
    ) -> torch.Tensor:
        """Turn logits into probabilities, as torchmetrics would guess anew for each batch."""
        if "Hinge" in names or not output.is_floating_point():
            return output
        if "Multiclass" in names:
            return output.softmax(1) if self._logits else output
        if self._logits is None:
            self._count_both_readings(output, target)
        return output.sigmoid() if self._logits else output

    def _count_both_readings(self, output: torch.Tensor, target: torch.Tensor) -> None:
        """Also count scores from 0 to 1 as logits, until a batch or a rank shows which they are."""
        if ((output < 0) | (output > 1)).any():
            self._logits = True
            if self._if_logits is not None:
                self._metric = self._if_logits._metric
                self._if_logits = None
            return
        if self._if_logits is None:
            self._if_logits = TorchMetric(self._metric)
            self._if_logits._logits = True
        self._if_logits(output, target)

    def _export(self) -> Any:
        if not self._batches:
            return None
        self._metric.cpu()
        parts = list(map(_torchmetrics.state_of, self._parts()))
        if_logits = None if self._if_logits is None else self._if_logits._export().parts
        return _TorchState(self._totals, parts, bool(self._logits), if_logits)

    def _merged(self, states: list[Any]) -> Any:
        self._totals = {key: each for state in states for key, each in state.totals.items()}
        if any(state.are_logits for state in states):
            readings = [state.if_logits or state.parts for state in states]
        else:
            readings = [state.parts for state in states]
        for part, *by_rank in zip(self._parts(), *readings, strict=True):
            _torchmetrics.merge(part, by_rank)
        return self.compute()

    def _fresh(self, loss: Any, device: torch.device) -> Metric:
        metric = TorchMetric(self._metric)
        metric._metric.to(device)
        metric._logits = _losses.takes_logits(loss)
        return metric


def by_name(metrics: Any) -> dict[str, Metric]:
    """Return the ``metrics`` argument as metrics by their keys."""
    if metrics is None:
        return {}
    if hasattr(metrics, "items"):
        return {str(name): _adapt(each) for name, each in metrics.items()}
    named: dict[str, Metric] = {}
    if not isinstance(metrics, list | tuple):
        metrics = [metrics]
    listed = list(map(_adapt, metrics))
    for each in listed:
        several = sum(other._key == each._key for other in listed) > 1
        k = getattr(each, "k", None)
        key = f"{each._key}_{k}" if several and k else each._key
        if key in named:
            raise ValueError(f"Two metrics are called {key!r}. Pass metrics as a dict by name.")
        named[key] = each
    return named


def _adapt(metric: Any) -> Metric:
    if isinstance(metric, Metric):
        return metric
    if _torchmetrics.is_metric(metric):
        return TorchMetric(metric)
    if isinstance(metric, type):
        raise TypeError(f"metrics takes instances: write {metric.__name__}(), with parentheses.")
    if callable(metric):
        return FunctionMetric(metric)
    raise TypeError(
        "metrics takes those of orca.learn.metrics, such as Accuracy(), a torchmetrics.Metric "
        f"or a function f(output, target), not {metric!r}."
    )
