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
from orca._training.passes import BasePass
from orca._training.protocol import RunPlan, Stats
from orca._training.replica import TrainingReplica
from orca.learn._metric_base import MetricSet, free_key
from orca.learn.pytorch._meters import NUM_SAMPLES


class Validation(BasePass[Counted]):
    """Each rank goes through its own rows at its own pace."""

    loss_key = "val_loss"

    def __init__(self, replica: TrainingReplica, feed: Feed, hooks: Hooks, plan: RunPlan) -> None:
        super().__init__(replica, feed, hooks, plan, "val")
        self._hooks = hooks
        loss = replica.objective.loss
        if replica.recipe.classifies:
            loss = scores.loss_for_metrics(loss, replica.gives_probabilities)
        self._tally = MetricSet(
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
                given = [self._tally.metrics] if self._takes_metrics else []
                result = replica.operator.validate(self, dict(self._plan.info), *given)
                self.finish()
        self._tally.deal(replica.collective.exchange, replica.world_size)
        own = (self.rank_stats(result, "validate"), self._tally.states(), self._started)
        combined, by_rank = replica.collective.combine(own, self._merge)
        self._runner.epoch_stats = dict(combined)
        self._hooks.fire("after_val_epoch")
        return combined, by_rank

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        replica = self._replica
        replica.share_buffers()
        replica.set_training(False)
        replica.current, replica.objective.optional = self, bool(self._tally.metrics)
        seed = randomness.derive(replica.seed, randomness.EVALUATION, replica.rank)
        try:
            with randomness.seeded(seed), torch.no_grad():
                yield
        finally:
            del replica.current
            replica.objective.optional = False

    def rehearse(self) -> None:
        """Give the metrics one batch, so that a mistake in them shows before any training."""
        with self._evaluating():
            for item in itertools.islice(self._feed.batches(), 1):
                batch, info = self._begin(item), self.batch_info(self._plan.info)
                self.follow_up(*self._replica.operator.forward_batch(batch, info))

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
        kept, stats = {self.loss_key, NUM_SAMPLES} & set(stats), self.with_total(stats)
        return stats | {free_key(k, kept): v for k, v in self._tally.values(states).items()}

    def _source(self) -> Iterator[Counted]:
        self._started = True
        return itertools.islice(self._feed.batches(), self._plan.num_steps)

    def _length(self) -> int | None:
        count = self._feed.count_batches()
        return count and min(count, self._plan.num_steps or count)

    def _begin(self, item: Counted) -> Any:
        self._updates = self._tally.updates
        self._tally.begin(item[2], item[1], self._label_names)
        return self._present(*item)

    def computing(self, *given: Any) -> contextlib.AbstractContextManager[object]:
        """Time a batch, if the plan asks for that."""
        timers = self._replica.timers
        return timers.record("eval_fwd") if self._plan.profile else contextlib.nullcontext()

    def follow_up(self, output: Any, target: Any, loss: Any) -> Stats:
        """Give the metrics a batch's output."""
        for metric in self._tally.metrics.values():
            metric(output, target)
        return self._batch_stats(output, target, loss)

    def _end(self) -> bool:
        unfed = self._tally.needs_every_batch and self._updates == self._tally.updates
        # An operator that is handed the metrics and runs its own loop feeds them when it likes.
        if unfed and (self.meters is not None or not self._takes_metrics):
            info = self.batch_info(self._plan.info)
            self.follow_up(*self._replica.operator.forward_batch(self._runner.batch, info))
        self._require_weights_used()
        if self._after:
            self._after()
        self.counts.batches += 1
        self.counts.rows += self._rows
        return False
