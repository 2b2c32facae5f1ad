"""One pass of evaluation, with metrics merged over the ranks."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from orca._batches.calling import Signature
from orca._batches.feeds.feed import Counted, Feed, no_rows
from orca._model import scores
from orca._runtime import randomness
from orca._training import statistics
from orca._training.hooks import Hooks
from orca._training.passes import BasePass, BatchIterator
from orca._training.protocol import RunPlan, Stats
from orca._training.replica import TrainingReplica
from orca._training.weighting import BatchLosses
from orca.learn._metric_base import MetricSet, free_key
from orca.learn.pytorch._meters import NUM_SAMPLES


class Validation(BasePass[Counted]):
    """Evaluates the model on one rank's rows. The ranks need not take equally many batches."""

    loss_key = "val_loss"

    def __init__(self, replica: TrainingReplica, feed: Feed, hooks: Hooks, plan: RunPlan) -> None:
        super().__init__(replica, feed, hooks, plan, "val")
        self._hooks = hooks
        loss = replica.objective.loss
        if replica.recipe.classifies:
            loss = scores.loss_for_metrics(loss, replica.gives_probabilities)
        self._metric_set = MetricSet(
            replica.recipe.metrics,
            loss,
            replica.device,
            classifies=replica.recipe.classifies,
            loss_gets_output=not replica.overrides.output,
        )
        self._takes_metrics = Signature.of(replica.operator.validate).accepts(3)
        self._updates = 0
        self._started = False

    def run(self) -> tuple[Stats, list[Stats]]:
        """Return the statistics over all ranks, and those of each if the plan asks for them."""
        replica = self._replica
        with self._evaluating():
            self._hooks.fire("before_val_epoch")
            with replica.timers.record("validation"):
                given = [self._metric_set.metrics] if self._takes_metrics else []
                iterator = BatchIterator(self, self._end_batch)
                result = replica.operator.validate(iterator, dict(self._plan.info), *given)
                iterator.finish()
        self._metric_set.deal(replica.collective.exchange, replica.world_size)
        own = (self.rank_stats(result, "validate"), self._metric_set.states(), self._started)
        combined, by_rank = replica.collective.combine(own, self._merge)
        self._runner.epoch_stats = dict(combined)
        self._hooks.fire("after_val_epoch")
        return combined, by_rank

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        replica = self._replica
        replica.share_buffers()
        replica.set_training(False)
        seed = randomness.derive(replica.seed, randomness.EVALUATION, replica.rank)
        with replica.running(self), randomness.seeded(seed), torch.no_grad():
            yield
            replica.finish_forwards()

    def try_one_batch(self) -> None:
        """Give the metrics one batch, so that a mistake in them shows before any training."""
        with self._evaluating():
            for item in itertools.islice(self._feed.batches(), 1):
                self._measure(self.begin_batch(item), self.batch_info(self._plan.info))

    def _merge(
        self, ranks: list[tuple[statistics.RankStats, Stats, bool]]
    ) -> tuple[Stats, list[Stats]]:
        if any(started for *_, started in ranks) and not any(each.rows for each, *_ in ranks):
            raise no_rows()
        combined = statistics.combine([each for each, *_ in ranks])
        combined = self._with_metrics(combined, [states for _, states, _ in ranks])
        if self._plan.reduce_results:
            return combined, []
        return combined, [self._with_metrics(each.own(), [own]) for each, own, _ in ranks]

    def _with_metrics(self, stats: Stats, states: list[Stats]) -> Stats:
        kept = {self.loss_key, NUM_SAMPLES} & set(stats)
        stats = self.with_total(stats)
        return stats | {free_key(k, kept): v for k, v in self._metric_set.values(states).items()}

    def _source(self) -> Iterator[Counted]:
        self._started = True
        return itertools.islice(self._feed.batches(), self._plan.num_steps)

    def length(self) -> int | None:
        """Return the number of batches, if it is known."""
        count = self._feed.count_batches()
        if count is None or self._plan.num_steps is None:
            return count
        return min(count, self._plan.num_steps)

    def begin_batch(self, item: Counted) -> Any:
        """Call the before-batch hooks, and return the batch, which they may have replaced."""
        batch, extras, rows = item
        self._updates = self._metric_set.updates
        self._metric_set.begin(rows, extras, self._label_names)
        has_metrics = bool(self._metric_set.metrics)
        batch, context = self._on_device(batch, extras, rows, training=False, optional=has_metrics)
        self.losses = BatchLosses(context)
        return self._show_to_callbacks(batch)

    def run_batch(self, batch: Any, info: dict[str, Any]) -> Stats:
        """Compute a batch's loss and metrics, and return its statistics."""
        if not self._plan.profile:
            return self._measure(batch, info)
        with self._replica.timers.record("eval_fwd"):
            return self._measure(batch, info)

    def _forward(self, batch: Any, info: dict[str, Any]) -> tuple[Any, Any, Any]:
        return self._replica.operator.forward_batch(batch, info)

    def _measure(self, batch: Any, info: dict[str, Any]) -> Stats:
        output, target, loss = self._forward(batch, info)
        for metric in self._metric_set.metrics.values():
            metric(output, target)
        return self._batch_stats(output, target, loss)

    def _end_batch(self) -> bool:
        is_unmeasured = (
            self._metric_set.needs_every_batch and self._updates == self._metric_set.updates
        )
        # An operator that takes the metrics and runs its own loop updates them itself.
        if is_unmeasured and (self.meters is not None or not self._takes_metrics):
            self._measure(self._runner.batch, self.batch_info(self._plan.info))
        self._require_weights_used()
        if self._after_batch:
            self._after_batch()
        self.counts.batches += 1
        self.counts.rows += self.losses.context.rows
        return False
