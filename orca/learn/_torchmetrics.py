"""Reads and merges torchmetrics' state, as its own syncing hangs on a rank without rows."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

State = dict[str, Any]


def is_metric(value: Any) -> bool:
    """Whether this is a ``torchmetrics.Metric``."""
    library = sys.modules.get("torchmetrics")  # Slow to import, and loaded if the user has one.
    return library is not None and isinstance(value, library.Metric)


def within(module: nn.Module) -> dict[str, Any]:
    """Return the metrics in a module by their paths, itself too if it is one."""
    return {name: each for name, each in module.named_modules() if is_metric(each)}


def keep_apart(metrics: Iterable[Any]) -> None:
    """Turn off the metrics' own syncing between ranks."""
    for each in metrics:
        each.sync_on_compute = False
        each._to_sync = False
        each.dist_sync_on_step = False


def is_used(metric: Any) -> bool:
    """Whether a metric has seen a batch since its last reset."""
    return bool(metric.update_called)


def of_last_batch(metric: Any) -> Any:
    """Return the value of a metric's last call, or None if only ``update`` was called."""
    return metric._forward_cache


def state_of(metric: Any) -> State:
    """Return a copy of a metric's state, which later batches do not change."""
    return {
        name: each.detach().clone() if torch.is_tensor(each) else list(each)
        for name, each in metric.metric_state.items()
    }


def merge(metric: Any, states: list[State]) -> None:
    """Set a metric's state to the combination of several ranks' states."""
    # Metric.merge_state refuses every metric that does not set full_state_update=False, such as
    # PearsonCorrCoef and most that users write. It also weights a mean by the number of updates.
    for name, reduce in metric._reductions.items():
        values: Any = [state[name] for state in states]
        if isinstance(values[0], list):
            setattr(metric, name, [item for items in values for item in items])
        elif len(values) == 1:
            setattr(metric, name, values[0].clone())
        elif getattr(reduce, "__name__", "") == "dim_zero_cat":
            setattr(metric, name, reduce(values))
        else:
            values = torch.stack(values)
            setattr(metric, name, values if reduce is None else reduce(values))
    metric._computed = None
    metric._update_count = max(metric.update_count, 1)


def clear(metric: Any) -> None:
    """Reset a metric, and not those inside it."""
    import torchmetrics

    torchmetrics.Metric.reset(metric)  # A wrapper's own reset goes on to the metrics inside it.
