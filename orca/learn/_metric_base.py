"""What every metric is to the engine, and the adapters for functions and torchmetrics."""

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from orca._columnar import nested
from orca.learn import _losses


class Metric:
    """Accumulates batches into totals that can be added up across workers."""

    higher_is_better: bool | None = None

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all batches."""
        self._totals: dict[str, Any] = {}
        self._batches = 0

    def __call__(self, output: Any, target: Any) -> None:
        """Take in a batch."""
        if target is None:
            raise ValueError(
                f"The metric {self._name} needs labels, and the data has none. "
                "Pass label_cols, or leave the metric out."
            )
        self._batches += 1
        self._add(self._measure(_losses.scores_of(output), target))

    update = __call__

    def compute(self) -> Any:
        """Return the metric of the batches so far."""
        count = float(self._totals.get("count", 0))
        return float(self._totals["sum"]) / count if count else float("nan")

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        """Return what a batch adds to the totals: numbers, tensors, or lists of tensors."""
        raise NotImplementedError

    def _follow(self, loss: Any) -> None:
        """Learn from the loss how to read the model's output."""

    def _needs_every_batch(self) -> bool:
        """Whether orca runs the model again where an operator's own step does not feed it."""
        return True

    def _add(self, totals: dict[str, Any]) -> None:
        for key, value in totals.items():
            if isinstance(value, list):
                self._totals.setdefault(key, []).extend(value)
            else:
                self._totals[key] = self._totals.get(key, 0) + value

    def _export(self) -> Any:
        """Return this worker's state, on the CPU, or nothing if it saw no rows."""
        return {k: v.cpu() if torch.is_tensor(v) else v for k, v in self._totals.items()}

    def _merged(self, states: list[Any]) -> Any:
        """Return the metric over the exported states of all workers that saw rows."""
        self.reset()
        for state in states:
            self._add(state)
        return self.compute()

    def _fresh(self, loss: Any, device: torch.device) -> "Metric":
        metric = copy.copy(self)
        metric.reset()
        metric._follow(loss)
        return metric


class Tally:
    """The engine's side of the metrics: fresh ones for one pass on one rank."""

    def __init__(self, metrics: dict[str, Metric], loss: Any, device: torch.device) -> None:
        self.metrics = {name: each._fresh(loss, device) for name, each in metrics.items()}
        self.needs_every_batch = any(each._needs_every_batch() for each in metrics.values())

    @property
    def updates(self) -> int:
        """A number that grows whenever a metric is given a batch."""
        return sum(each._batches for each in self.metrics.values())

    def states(self) -> dict[str, Any]:
        """Return what ``values`` needs of this rank."""
        return {name: each._export() for name, each in self.metrics.items()}

    def values(self, ranks: list[dict[str, Any]]) -> dict[str, Any]:
        """Return each metric over the states of some ranks."""
        values: dict[str, Any] = {}
        for name, metric in self.metrics.items():
            if states := [each[name] for each in ranks if each[name]]:
                value = metric._merged(states)
                values |= value if isinstance(value, dict) else {name: value}
        return values


def mean_of(values: torch.Tensor) -> dict[str, Any]:
    """Return the totals of a metric that is a mean of ``values``."""
    return {"sum": values.sum(dtype=torch.float64), "count": values.numel()}


def side_by_side(target: Any) -> Any:
    """Return several labels as the columns of one tensor, and a single label as it is."""
    if isinstance(target, list | tuple) and target and all(map(torch.is_tensor, target)):
        return target[0] if len(target) == 1 else torch.column_stack(list(target))
    return target


class FunctionMetric(Metric):
    """``f(output, target)``, averaged over batches by their rows."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self._function = function

    @property
    def _name(self) -> str:
        function = getattr(self._function, "func", self._function)
        return str(getattr(function, "__name__", type(function).__name__))

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        if torch.is_tensor(output):
            target = _losses.aligned(output, side_by_side(target))
        rows = len(next(iter(target.values())) if isinstance(target, Mapping) else _first(target))
        value = torch.as_tensor(self._function(output, target), dtype=torch.float64)
        return {"sum": value.detach().mean() * rows, "count": rows}


def _first(target: Any) -> Any:
    return target[0] if isinstance(target, list | tuple) and torch.is_tensor(target[0]) else target


class TorchMetric(Metric):
    """A ``torchmetrics.Metric``. Its own syncing hangs on a rank without rows, so orca merges."""

    def __init__(self, metric: Any) -> None:
        self._metric = copy.deepcopy(metric)
        self._logits: bool | None = None
        self.higher_is_better = metric.higher_is_better
        for part in self._parts():
            part.sync_on_compute = part._to_sync = part.dist_sync_on_step = False
        super().__init__()

    def _parts(self) -> list[Any]:
        return [each for each in self._metric.modules() if _is_torchmetric(each)]

    @property
    def _name(self) -> str:
        return type(self._metric).__name__

    def reset(self) -> None:
        """Forget all batches."""
        super().reset()
        self._metric.reset()

    def compute(self) -> Any:
        """Return the metric of the batches so far, as plain numbers."""
        return nested.plain(self._metric.compute(), arrays=True)

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        if torch.is_tensor(output):
            pair = (output, side_by_side(target))
            output, target = (t[:, 0] if t.ndim == 2 and t.shape[1] == 1 else t for t in pair)
            kinds = [type(part) for part in self._parts()]
            names = " ".join(k.__name__ for k in kinds if ".classification." in k.__module__)
            if names and target.is_floating_point():
                target = target.long()
            # torchmetrics guesses from each batch whether it holds logits.
            if names and self._logits and "Hinge" not in names:
                output = output.softmax(1) if "Multiclass" in names else output.sigmoid()
        self._metric.update(output, target)
        return {}

    def _export(self) -> Any:
        if not self._batches:
            return None
        self._metric.cpu()
        return [part.metric_state for part in self._parts()]

    def _merged(self, states: list[Any]) -> Any:
        for part, *by_rank in zip(self._parts(), *states, strict=True):
            for name, reduce in part._reductions.items():
                values: Any = [state[name] for state in by_rank]
                if isinstance(values[0], list):
                    setattr(part, name, [item for items in values for item in items])
                elif len(values) == 1:
                    setattr(part, name, values[0])
                elif getattr(reduce, "__name__", "") == "dim_zero_cat":
                    setattr(part, name, reduce(values))
                else:
                    values = torch.stack(values)
                    setattr(part, name, values if reduce is None else reduce(values))
            part._computed, part._update_count = None, max(part._update_count, 1)
        return self.compute()

    def _fresh(self, loss: Any, device: torch.device) -> Metric:
        metric = TorchMetric(self._metric)
        metric._metric.to(device)
        metric._logits = _losses.takes_logits(loss)
        return metric


def _is_torchmetric(value: Any) -> bool:
    library = sys.modules.get("torchmetrics")  # Slow to import, and loaded if the user has one.
    return library is not None and isinstance(value, library.Metric)


def by_name(metrics: Any) -> dict[str, Metric]:
    """Return the ``metrics`` argument as metrics by their keys."""
    if metrics is None:
        return {}
    if hasattr(metrics, "items"):
        return {str(name): _adapt(each) for name, each in metrics.items()}
    named: dict[str, Metric] = {}
    for each in map(_adapt, metrics if isinstance(metrics, list | tuple) else [metrics]):
        if each._name in named:
            raise ValueError(
                f"Two metrics are called {each._name!r}. Pass metrics as a dict by name."
            )
        named[each._name] = each
    return named


def _adapt(metric: Any) -> Metric:
    if isinstance(metric, Metric):
        return metric
    if _is_torchmetric(metric):
        return TorchMetric(metric)
    if isinstance(metric, type):
        raise TypeError(f"metrics takes instances: write {metric.__name__}(), with parentheses.")
    if callable(metric):
        return FunctionMetric(metric)
    raise TypeError(
        "metrics takes those of orca.learn.metrics, such as Accuracy(), a torchmetrics.Metric "
        f"or a function f(output, target), not {metric!r}."
    )
