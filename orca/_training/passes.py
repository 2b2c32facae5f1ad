"""What training and validation share: one run through a feed, its hooks and its statistics."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from orca._arrow.nested import plain
from orca._batches.converter import BatchExtras
from orca._batches.feeds.feed import Feed
from orca._model.objective import LossDenominator
from orca._model.replica import on_cpu
from orca._training.hooks import Hooks
from orca._training.protocol import RunPlan
from orca._training.replica import TrainingReplica
from orca._training.statistics import PassMeters, RankStats
from orca.learn.pytorch._meters import NUM_SAMPLES

Item = TypeVar("Item")


@dataclass
class Counts:
    """How far a pass has come."""

    batches: int = 0
    # This rank's real rows, and those of all ranks.
    rows: int = 0
    all_rows: int = 0
    # What the last loss was a mean over.
    last_mass: LossDenominator = 0
    # The learning rate of the last batch.
    rate: Any = None


class BasePass(Generic[Item]):
    """The iterator that an operator is given. Iterating again after its end starts over."""

    loss_key: str

    def __init__(
        self, replica: TrainingReplica, feed: Feed, hooks: Hooks, plan: RunPlan, mode: str
    ) -> None:
        self._replica, self._feed, self._runner, self._plan = replica, feed, hooks.runner, plan
        self._before = hooks.each_batch(f"before_{mode}_iter")
        self._after = hooks.each_batch(f"after_{mode}_iter")
        self._batches: Iterator[Any] | None = None
        self._open = False
        self.counts = Counts()
        self.meters: PassMeters | None = None
        # The rows of the current batch, and the denominators of the losses computed for it.
        self._rows = 0
        self._denominators: list[LossDenominator] = []
        self._label_names = feed.schema.label_names if feed.schema else ()
        # The keys of the loss's parts, each with its denominator in the current batch.
        self._parts: dict[str, LossDenominator] = {}
        labels = feed.schema and feed.schema.labels
        unsettled = feed.schema is None or bool(
            labels and labels.basis and labels.basis.preprocessed
        )
        # Only then can the number of labels in a row change from batch to batch.
        self._ragged = unsettled and (mode == "val" or replica.settings.accumulate_steps == 1)

    def __iter__(self) -> Iterator[Any]:
        if self._batches is None:
            self._batches = self._run()
        return self._batches

    def __next__(self) -> Any:
        return next(iter(self))

    def __len__(self) -> int:
        if (length := self._length()) is None:
            raise TypeError("The number of batches of this data is not known in advance.")
        return length

    def _length(self) -> int | None:
        return None

    def _source(self) -> Iterator[Item]:
        raise NotImplementedError

    def _begin(self, item: Item) -> Any:
        """Prepare for a batch, and return it."""
        raise NotImplementedError

    def _end(self) -> bool:
        """Finish with a batch, and return whether to stop."""
        raise NotImplementedError

    def _run(self) -> Iterator[Any]:
        source = self._source()
        for item in self._timed(source) if self._plan.profile else source:
            batch = self._begin(item)
            self._open = True
            yield batch
            self._open = False
            if self._end():
                break
        self._batches = None

    def _timed(self, source: Iterator[Item]) -> Iterator[Item]:
        start = time.perf_counter()
        for item in source:
            self._replica.timers.add("data_wait", time.perf_counter() - start)
            yield item
            start = time.perf_counter()

    def _present(self, batch: Any, extras: BatchExtras | None, rows: int) -> Any:
        replica, runner, objective = self._replica, self._runner, self._replica.objective
        weights = extras.weights if extras else None
        if replica.on_gpu:
            batch, weights = replica.upload((batch, weights))
        objective.rows, objective.row_weights, objective.ragged = rows, weights, self._ragged
        objective.label_range, replica.applied = self._feed.label_range, self._feed.schema
        objective.label_names, objective.parts = self._label_names, {}
        self._rows, self._denominators = rows, []
        runner.batch, runner.batch_idx = batch, self.counts.batches
        runner.output = runner.target = runner.loss = None
        if self._before:
            self._before()
        return runner.batch

    def _require_weights_used(self) -> None:
        if self._replica.objective.row_weights is not None and not self._denominators:
            if self._replica.framework:
                raise ValueError(
                    "weight_col has no effect on a module's own steps. Make the weights a second "
                    "label column, and apply them there."
                )
            raise ValueError(
                "weight_col had no effect, because this operator computes its loss itself. Use "
                "one of torch's losses as self.criterion, or the default forward_batch."
            )

    def finish(self) -> None:
        """End the last batch, if the operator left its loop early."""
        if self._open:
            self._open = False
            self._end()
        self._batches = None

    def batch_info(self, info: dict[str, Any]) -> dict[str, Any]:
        """Return ``info`` with ``batch_idx`` and ``global_step``."""
        return {**info, "batch_idx": self.counts.batches, "global_step": self._replica.global_step}

    def open_meters(self) -> PassMeters:
        """Start the meters of this pass."""
        self.meters = PassMeters()
        return self.meters

    def step_schedulers(self, frequency: str) -> None:
        """Step the schedulers if this is their frequency. Only training does."""

    def weigh(self, loss: torch.Tensor, denominator: LossDenominator) -> None:
        """Hear of a loss that is not a mean over rows."""
        self._denominators.append(denominator)

    def _batch_stats(self, output: Any, target: Any, loss: Any) -> dict[str, Any]:
        runner = self._runner
        runner.output, runner.target, runner.loss = output, target, loss
        if loss is None:
            return {NUM_SAMPLES: self._rows}
        stats = {self.loss_key: _reported(loss), NUM_SAMPLES: self._rows}
        for name, (value, denominator) in self._replica.objective.parts.items():
            key = self.loss_key.removesuffix("loss") + name
            stats[key] = _reported(value) / (max(self._rows, 1) if denominator is None else 1)
            self._parts[key] = self._rows if denominator is None else denominator
        return stats

    def with_total(self, stats: dict[str, Any]) -> dict[str, Any]:
        """Return statistics in which the loss is the sum of its heads', each an exact mean."""
        replica, prefix = self._replica, self.loss_key.removesuffix("loss")
        keys = [f"{prefix}{name}_loss" for name in replica.objective.heads]
        if replica.overrides.output or not keys or not stats.keys() >= set(keys):
            return stats
        counted = (stats[key] for key in keys if not math.isnan(stats[key]))
        return (
            stats | {self.loss_key: sum(counted)} if math.isfinite(stats[self.loss_key]) else stats
        )

    def record(self, stats: Mapping[str, Any]) -> None:
        """Count the statistics of the current batch, the loss by its own denominator."""
        if type(stats) is not dict and not isinstance(stats, Mapping):
            raise TypeError(
                f"train_batch and validate_batch must return a dict such as "
                f"{{{self.loss_key!r}: ..., 'num_samples': ...}}, not a {type(stats).__name__}."
            )
        rows, key = stats.get(NUM_SAMPLES, self._rows), self.loss_key
        denominator = rows
        if getattr(stats.get(key), "shape", ()) == (1,):
            stats = {**stats, key: stats[key].reshape(())}
        if len(self._denominators) == 1 and key in stats:
            if self._denominators[0] is None:
                stats = {**stats, key: stats[key] / max(rows, 1)}
            else:
                denominator = self._denominators[0]
        if self._runner.loss is None and key in stats:
            self._runner.loss = torch.as_tensor(stats[key])
        self.counts.last_mass = denominator if self._rows else 0
        assert self.meters is not None
        self.meters.weigh_in(stats, rows, {key: denominator, **self._parts})

    def rank_stats(self, result: Any, method: str) -> RankStats:
        """Return what the operator's method returned, with the weights to combine it by."""
        if result is not None and not isinstance(result, Mapping):
            raise TypeError(f"{method} must return a dict, not a {type(result).__name__}.")
        denominators = {} if self.meters is None else self.meters.denominators()
        if self.loss_key in denominators:
            denominators[f"last_{self.loss_key}"] = plain(self.counts.last_mass)
        values = plain(result or {})
        values = on_cpu({"values": values})["values"] if self._replica.on_gpu else values
        for key in self._parts:
            values.pop(f"last_{key}", None)
        # A mean over nothing, as when every label is ignored.
        values |= {key: math.nan for key in values if denominators.get(key) == 0 == values[key]}
        return RankStats(values, self.counts.rows, denominators)


def _reported(loss: torch.Tensor) -> Any:
    """A GPU's loss stays a tensor, so that no step waits for it."""
    return loss.item() if loss.is_cpu else loss.detach()
