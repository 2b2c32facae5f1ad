"""What training and validation share: a pass through a feed, with its hooks and its statistics."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from orca._arrow.nested import plain
from orca._batches.converter import BatchExtras
from orca._batches.feeds.feed import Feed
from orca._model.losses import BatchContext, LossDenominator
from orca._model.replica_state import on_cpu
from orca._training.hooks import Hooks
from orca._training.protocol import RunPlan
from orca._training.replica import TrainingReplica
from orca._training.statistics import PassMeters, RankStats
from orca._training.weighting import BatchLosses
from orca.learn.pytorch._meters import NUM_SAMPLES

Item = TypeVar("Item")


@dataclass
class Counts:
    """The progress of a pass. Checkpoints store these field names, so do not rename them."""

    batches: int = 0
    # This rank's real rows, and those of all ranks.
    rows: int = 0
    all_rows: int = 0
    # The denominator of the last batch's loss.
    last_mass: LossDenominator = 0
    # The learning rate of the last batch.
    rate: Any = None


class BasePass(Generic[Item]):
    """One pass over a feed, which shows each batch to the callbacks and collects statistics."""

    loss_key: str

    def __init__(
        self, replica: TrainingReplica, feed: Feed, hooks: Hooks, plan: RunPlan, mode: str
    ) -> None:
        self._replica = replica
        self._feed = feed
        self._runner = hooks.runner
        self._plan = plan
        self._before_batch = hooks.each_batch(f"before_{mode}_iter")
        self._after_batch = hooks.each_batch(f"after_{mode}_iter")
        self.counts = Counts()
        self.meters: PassMeters | None = None
        self.losses = BatchLosses(BatchContext())
        # The keys of the loss's parts, each with its denominator in the current batch.
        self._part_denominators: dict[str, LossDenominator] = {}
        self._label_names = feed.schema.label_names if feed.schema else ()
        accumulates = mode == "train" and replica.settings.accumulate_steps > 1
        self._ragged = _may_be_ragged(feed) and not accumulates

    def length(self) -> int | None:
        """Return the number of batches, if it is known."""
        raise NotImplementedError

    def _source(self) -> Iterator[Item]:
        raise NotImplementedError

    def begin_batch(self, item: Item) -> Any:
        """Call the before-batch hooks, and return the batch, which they may have replaced."""
        raise NotImplementedError

    def items(self) -> Iterator[Item]:
        """Return the feed's items for this pass."""
        if self._plan.profile:
            return self._timed(self._source())
        return self._source()

    def _timed(self, source: Iterator[Item]) -> Iterator[Item]:
        start = time.perf_counter()
        for item in source:
            self._replica.timers.add("data_wait", time.perf_counter() - start)
            yield item
            start = time.perf_counter()

    def _on_device(
        self,
        batch: Any,
        extras: BatchExtras | None,
        rows: int,
        training: bool,
        optional: bool = False,
    ) -> tuple[Any, BatchContext]:
        weights = extras.weights if extras else None
        if self._replica.on_gpu:
            batch, weights = self._replica.upload((batch, weights))
        label_range = self._feed.label_range
        context = BatchContext(
            rows, weights, label_range, self._label_names, self._ragged, training, optional
        )
        return batch, context

    def _show_to_callbacks(self, batch: Any) -> Any:
        self._replica.follow(self._feed.schema)
        runner = self._runner
        runner.batch = batch
        runner.batch_idx = self.counts.batches
        runner.output = None
        runner.target = None
        runner.loss = None
        if self._before_batch:
            self._before_batch()
        return runner.batch

    def _require_weights_used(self) -> None:
        if self.losses.context.weights is None or self.losses.denominators:
            return
        if self._replica.framework:
            raise ValueError(
                "weight_col has no effect on a module's own steps. Make the weights a second "
                "label column, and apply them there."
            )
        raise ValueError(
            "weight_col had no effect, because this operator computes its loss itself. Use "
            "one of torch's losses as self.criterion, or the default forward_batch."
        )

    def batch_info(self, info: dict[str, Any]) -> dict[str, Any]:
        """Return ``info`` with ``batch_idx`` and ``global_step``."""
        return {**info, "batch_idx": self.counts.batches, "global_step": self._replica.global_step}

    def open_meters(self) -> PassMeters:
        """Start the meters of this pass."""
        self.meters = PassMeters()
        return self.meters

    def step_schedulers(self, frequency: str) -> None:
        """Step the schedulers if this is their frequency. Only training does."""

    def _batch_stats(self, output: Any, target: Any, loss: Any) -> dict[str, Any]:
        runner = self._runner
        runner.output = output
        runner.target = target
        runner.loss = loss
        rows = self.losses.context.rows
        if loss is None:
            return {NUM_SAMPLES: rows}
        stats = {self.loss_key: _reported(loss), NUM_SAMPLES: rows}
        for name, part in self.losses.parts.items():
            key = self.loss_key.removesuffix("loss") + name
            stats[key] = _reported(part.value)
            self._part_denominators[key] = part.denominator
            if part.denominator is None:  # A summed loss is reported per row.
                stats[key] = stats[key] / max(rows, 1)
                self._part_denominators[key] = rows
        return stats

    def with_total(self, stats: dict[str, Any]) -> dict[str, Any]:
        """Return the statistics with the loss recomputed as the sum of its heads' exact means."""
        prefix = self.loss_key.removesuffix("loss")
        keys = [f"{prefix}{name}_loss" for name in self._replica.objective.heads]
        if self._replica.overrides.output or not keys or not stats.keys() >= set(keys):
            return stats
        if not math.isfinite(stats[self.loss_key]):
            return stats
        total = sum(stats[key] for key in keys if not math.isnan(stats[key]))
        return stats | {self.loss_key: total}

    def record(self, stats: Mapping[str, Any]) -> None:
        """Add the current batch's statistics to the meters. The loss has its own denominator."""
        key = self.loss_key
        if type(stats) is not dict and not isinstance(stats, Mapping):
            raise TypeError(
                f"train_batch and validate_batch must return a dict such as "
                f"{{{key!r}: ..., 'num_samples': ...}}, not a {type(stats).__name__}."
            )
        real_rows = self.losses.context.rows
        rows = stats.get(NUM_SAMPLES, real_rows)
        denominator = rows
        if getattr(stats.get(key), "shape", ()) == (1,):
            stats = {**stats, key: stats[key].reshape(())}
        if len(self.losses.denominators) == 1 and key in stats:
            if self.losses.denominators[0] is None:
                stats = {**stats, key: stats[key] / max(rows, 1)}
            else:
                denominator = self.losses.denominators[0]
        if self._runner.loss is None and key in stats:
            self._runner.loss = torch.as_tensor(stats[key])
        self.counts.last_mass = denominator if real_rows else 0
        assert self.meters is not None
        self.meters.weigh_in(stats, rows, {key: denominator, **self._part_denominators})

    def rank_stats(self, result: Any, method: str) -> RankStats:
        """Return the result of the operator's ``method``, with weights for combining the ranks."""
        if result is not None and not isinstance(result, Mapping):
            raise TypeError(f"{method} must return a dict, not a {type(result).__name__}.")
        denominators = {} if self.meters is None else self.meters.denominators()
        if self.loss_key in denominators:
            denominators[f"last_{self.loss_key}"] = plain(self.counts.last_mass)
        values = plain(result or {})
        if self._replica.on_gpu:
            values = on_cpu({"values": values})["values"]
        for key in self._part_denominators:
            values.pop(f"last_{key}", None)
        # A mean over nothing, as when every label is ignored.
        for key, value in values.items():
            if denominators.get(key) == 0 and value == 0:
                values[key] = math.nan
        return RankStats(values, self.counts.rows, denominators)


class BatchIterator(Generic[Item]):
    """The iterator over a pass that an operator's ``train_epoch`` or ``validate`` receives.

    It runs the hooks around each batch. Iterating again after its end starts over.
    """

    def __init__(self, batches: BasePass[Item], end_batch: Callable[[], bool]) -> None:
        """``end_batch`` runs after each batch, and returns whether to stop."""
        self._pass = batches
        self._end_batch = end_batch
        self._iterator: Iterator[Any] | None = None
        self._is_in_batch = False

    def __iter__(self) -> Iterator[Any]:
        if self._iterator is None:
            self._iterator = self._run()
        return self._iterator

    def __next__(self) -> Any:
        return next(iter(self))

    def __len__(self) -> int:
        length = self._pass.length()
        if length is None:
            raise TypeError("The number of batches of this data is not known in advance.")
        return length

    def _run(self) -> Iterator[Any]:
        for item in self._pass.items():
            batch = self._pass.begin_batch(item)
            self._is_in_batch = True
            yield batch
            self._is_in_batch = False
            if self._end_batch():
                break
        self._iterator = None

    def finish(self) -> None:
        """End the last batch, if the operator left its loop early."""
        if self._is_in_batch:
            self._is_in_batch = False
            self._end_batch()
        self._iterator = None


def _may_be_ragged(feed: Feed) -> bool:
    """Whether the number of labels may vary by row, as with a creator or ``preprocess_labels``."""
    if feed.schema is None:
        return True
    labels = feed.schema.labels
    return bool(labels and labels.basis and labels.basis.preprocessed)


def _reported(loss: torch.Tensor) -> Any:
    """Return a loss for the statistics. On a GPU it stays a tensor, so that no step waits."""
    return loss.item() if loss.is_cpu else loss.detach()
