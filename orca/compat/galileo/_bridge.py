"""Adapts a Trainer's Module, hooks and inputs to the engine's operator, callbacks and data."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from orca._model.instances import as_list
from orca._runtime.log import logger
from orca.learn.pytorch._meters import is_number
from orca.learn.pytorch._operator import TrainingOperator
from orca.learn.pytorch.callbacks import Callback, Runner


def _own_keys(stats: dict[str, Any]) -> dict[str, Any]:
    """Return statistics without the keys that only the engine needs."""
    return {k: v for k, v in stats.items() if k != "train_loss" and not k.startswith("last_")}


def _scalars(outputs: Any) -> dict[str, Any]:
    return {key: value for key, value in dict(outputs).items() if is_number(value)}


class Steps(TrainingOperator):
    """An operator that passes each batch to the Galileo Module in ``config["module"]``."""

    def setup(self, config: dict[str, Any]) -> None:
        """Start without outputs."""
        self.outputs: Any = None
        self.predictions: list[Any] = []

    def train_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        """Run ``train_step``."""
        self.outputs = self.config["module"].train_step(batch, self.model, self.optimizer)
        scalars = _scalars(self.outputs)
        if "loss" in scalars:
            scalars["train_loss"] = scalars["loss"]
        return scalars

    def validate_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        """Run ``evaluate_step`` or ``predict_step``."""
        module = self.config["module"]
        if not batch_info["predicting"]:
            self.outputs = module.evaluate_step(batch, self.model)
            return _scalars(self.outputs)
        self.outputs = module.predict_step(batch, self.model)
        if not {"ids", "embeddings"} <= set(self.outputs):
            raise ValueError(
                "In prediction the model must return 'ids' and 'embeddings', "
                f"not {list(self.outputs)}."
            )
        self.predictions.append({k: torch.as_tensor(v).cpu() for k, v in self.outputs.items()})
        return {}


class Hooks(Callback):
    """A callback that calls the user's Galileo hooks, and logs the progress."""

    def __init__(self, options: dict[str, Any], operator: Steps, steps: int | None) -> None:
        self._options = options
        self.operator = operator
        self._steps = steps
        self.stats: dict[str, Any] = {}
        shortest_interval = math.ceil((steps or 0) / options["log_max_times_per_epoch"])
        self._interval = max(options["log_steps"], shortest_interval)

    def fire(self, name: str, *arguments: Any) -> None:
        """Call one method of every hook."""
        for hook in as_list(self._options["hooks"]):
            getattr(hook, name)(*arguments)

    def before_train_epoch(self, runner: Runner) -> None:
        """Call ``on_epoch_begin``."""
        self.fire("on_epoch_begin", runner.epochs, self._steps)

    def after_train_epoch(self, runner: Runner) -> None:
        """Call ``on_epoch_end``."""
        self.stats = _own_keys(runner.epoch_stats)
        self.fire("on_epoch_end", self.stats)
        values = {key: value for key, value in self.stats.items() if key != "epoch"}
        self._log(runner, f"Epoch {runner.epochs}", values)

    def before_iter(self, runner: Runner) -> None:
        """Call ``on_batch_begin``."""
        self.fire("on_batch_begin", runner.batch_idx + 1)

    def after_iter(self, runner: Runner) -> None:
        """Call ``on_batch_end``."""
        outputs = self.operator.outputs
        self.fire("on_batch_end", outputs)
        times, rest = divmod(runner.batch_idx + 1, self._interval)
        if not rest and times <= self._options["log_max_times_per_epoch"]:
            self._log(runner, f"Step {runner.batch_idx + 1}", _scalars(outputs))

    def after_val_epoch(self, runner: Runner) -> None:
        """Log the result."""
        self.stats = _own_keys(runner.epoch_stats)
        self._log(runner, self._options["mode"].capitalize(), self.stats)

    def _log(self, runner: Runner, title: str, values: dict[str, Any]) -> None:
        if runner.rank:
            return
        parts = [f"{key} {torch.as_tensor(value).item():.4g}" for key, value in values.items()]
        if self._options["gpu_status"]:
            used = torch.cuda.memory_allocated() if self.operator.use_gpu else 0
            parts.append(f"GPU memory {used >> 20} MiB")
        logger.info("%s: %s", title, ", ".join(parts))


class Batches:
    """One process's batches, iterable once for each epoch. A used iterator is created again."""

    def __init__(self, get: Callable[[], Any], limit: int | None) -> None:
        self._get = get
        self._made = get()
        self._used = False
        try:
            self.steps: int | None = len(self._made)
            self._limit = None
        except TypeError:  # It may be endless.
            self.steps = limit
            self._limit = limit

    def __iter__(self) -> Iterator[Any]:
        if self._used and isinstance(self._made, Iterator):
            self._made = self._get()
        self._used = True
        return itertools.islice(self._made, self._limit)
