"""One epoch of training on one rank: its position in the data, and its statistics."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from orca._arrow.nested import plain
from orca._batches.calling import count_rows
from orca._batches.feeds.feed import Feed, FeedBatch
from orca._training.borrowed_batch import BorrowedBatch
from orca._training.checks import Checks
from orca._training.hooks import Hooks
from orca._training.passes import BasePass, Counts
from orca._training.protocol import FitPlan
from orca._training.replica import TrainingReplica
from orca._training.statistics import PassMeters, RankStats
from orca._training.step import Step
from orca._training.weighting import Accumulation, RankShare
from orca.learn.pytorch._meters import NUM_SAMPLES, discarding


class Epoch(BasePass[FeedBatch]):
    """Runs the batches of one training epoch on one rank.

    All ranks take the same number of batches. A rank that has run out of rows trains on a borrowed
    batch, which does not count.
    """

    loss_key = "train_loss"

    def __init__(
        self,
        replica: TrainingReplica,
        feed: Feed,
        hooks: Hooks,
        plan: FitPlan,
        checks: Checks,
        step: Step,
    ) -> None:
        super().__init__(replica, feed, hooks, plan, "train")
        self.has_hooks = bool(self._before_batch or self._after_batch)
        self.item = FeedBatch(None, None, 0, 0, False)
        self._checks = checks
        self._step = step
        self._accumulation = Accumulation(replica.settings.accumulate_steps)
        self._share = RankShare(self.losses.context, self.item, replica.collective)
        self._ran_default_step = False
        self._borrowed: BorrowedBatch | None = None
        self._borrowed_rows = 0
        # The batch at which a resumed epoch continues, and its meters so far.
        self._first_batch = 0
        self._resumed_meters: PassMeters | None = None
        # The losses that are still on a GPU, each with its step.
        self._unchecked_losses: list[tuple[int, torch.Tensor]] = []

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's position in the epoch, and its meters."""
        meters = self.meters or PassMeters()
        return {"counts": plain(vars(self.counts)), "meters": meters.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from what ``state_dict`` returned."""
        self.counts = Counts(**state["counts"])
        self._first_batch = self.counts.batches
        self._resumed_meters = PassMeters()
        self._resumed_meters.load_state_dict(state["meters"])

    def open_meters(self) -> PassMeters:
        """Start the meters of this epoch."""
        self.meters = self._resumed_meters or PassMeters()
        self._resumed_meters = None
        return self.meters

    def length(self) -> int | None:
        """Return the number of batches, if it is known."""
        return self._feed.length

    def _source(self) -> Iterator[FeedBatch]:
        start = self._first_batch
        self._first_batch = 0
        return self._feed.steps(self._replica.epoch, start)

    def begin_batch(self, item: FeedBatch) -> Any:
        """Call the before-batch hooks, and return the batch, which they may have replaced."""
        replica = self._replica
        self.item = item
        self._ran_default_step = False
        self._accumulation.begin(item)
        # Under accumulation gradients are exchanged once an update, so each loss is scaled instead.
        weight = item.rows / item.total if self._accumulation.length == 1 else 1.0
        replica.strategy.set_weight(weight, is_borrowed=not item.rows)
        self._borrowed = None
        if not item.rows:
            self._borrowed = BorrowedBatch(replica)
            self._borrowed_rows += count_rows(item.batch)

        batch, context = self._on_device(item.batch, item.extras, item.rows, training=True)
        self._share = RankShare(context, item, replica.collective)
        self.losses = self._share
        batch = self._show_to_callbacks(batch)
        self.counts.rate = replica.rate()
        self._share.is_stepping = True
        return batch

    def run_batch(self, batch: Any, info: dict[str, Any]) -> dict[str, Any]:
        """Take the default step, and return its statistics."""
        self._ran_default_step = True
        return self._batch_stats(*self._step(batch, info, self._share, self._accumulation))

    def end_batch(self) -> bool:
        """Call the hooks after a batch, and return whether it ended with an update."""
        self._share.is_stepping = False
        has_updated = self._accumulation.is_last
        if self._accumulation.length > 1 and not self._ran_default_step:
            raise ValueError(
                "accumulate_steps needs the default train_batch, as a custom one steps the "
                "optimizer itself. Override forward_batch instead, or accumulate in your step."
            )
        self._require_weights_used()
        self._accumulation.end()
        if has_updated:
            self._checks.after_update()
            self._replica.count_step()

        if self._borrowed:
            self._borrowed.undo()
        if self._after_batch:
            self._after_batch()
        if self._borrowed:
            discarding.set(False)
        self.counts.batches += 1
        self.counts.rows += self.item.rows
        self.counts.all_rows += self.item.total
        return has_updated

    def step_schedulers(self, frequency: str) -> None:
        """Step the schedulers of this frequency, "batch" or "epoch", if an update was made."""
        replica = self._replica
        if frequency == "batch" and not self._accumulation.is_last:
            return
        if replica.framework:
            replica.framework.step_schedulers(frequency, self.item.last)
        if frequency == replica.settings.scheduler_step_freq:
            for scheduler in replica.schedulers:
                if not isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.step()

    def record(self, stats: Mapping[str, Any]) -> None:
        """Add the current batch's statistics to the meters, and check that its loss is finite."""
        super().record(stats)
        loss = stats.get(self.loss_key)
        if loss is None or not self.item.rows:
            return
        step = self._replica.global_step
        if isinstance(loss, torch.Tensor) and not loss.is_cpu:
            self._unchecked_losses.append((step, loss.detach().reshape(())))
        elif type(loss) is float:
            self._require_finite(step, loss)
        else:
            self._require_finite(step, float(torch.as_tensor(loss).detach()))

    def check_losses(self) -> None:
        """Raise if a loss is not finite, among those left on the GPU to avoid waiting for it."""
        unchecked = self._unchecked_losses
        self._unchecked_losses = []
        if unchecked:
            values = torch.stack([loss for _, loss in unchecked]).tolist()
            for (step, _), value in zip(unchecked, values, strict=True):
                self._require_finite(step, value)

    def _require_finite(self, step: int, loss: float) -> None:
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"The loss became {loss} at step {step + 1} (epoch {self._replica.epoch + 1}). The "
                "estimator keeps its last good snapshot. Lower the learning rate, pass "
                "max_grad_norm, or look for extreme values in the data."
            )

    def rank_stats(self, result: Any, method: str) -> RankStats:
        """Return the epoch's statistics, without borrowed rows that a custom loop counted."""
        stats = super().rank_stats(result, method)
        if stats.values.get(NUM_SAMPLES) == self.counts.rows + self._borrowed_rows:
            stats.values[NUM_SAMPLES] = self.counts.rows
        return stats
