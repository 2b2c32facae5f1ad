"""One pass of evaluation, with metrics merged over the ranks."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from orca._distributed.replica import TrainingReplica
from orca._feeds.feed import Counted, Feed, no_rows
from orca._inputs.calling import Signature
from orca._model import randomness
from orca._protocol import RunPlan
from orca._training import statistics
from orca._training.hooks import Runner
from orca._training.passes import BasePass

Stats = dict[str, Any]


class Validation(BasePass):
    """Each rank goes through its own rows at its own pace."""

    loss_key = "val_loss"

    def __init__(self, replica: TrainingReplica, feed: Feed, runner: Runner, plan: RunPlan) -> None:
        super().__init__(replica, feed, runner, plan, "val")
        loss, device = replica.objective.criterion, replica.device
        self._metrics = {k: each._fresh(loss, device) for k, each in replica.recipe.metrics.items()}
        self._takes_metrics = Signature.of(replica.operator.validate).accepts(3)
        self._measured = 0
        self._started = False

    def run(self) -> tuple[Stats, list[Stats]]:
        """Return the statistics over all ranks, and those of each if the plan asks for them."""
        replica, runner = self._replica, self._runner
        replica.share_buffers()
        replica.set_training(False)
        replica.current, replica.objective.optional = self, bool(self._metrics)
        seed = randomness.derive(replica.seed, randomness.EVALUATION, replica.rank)
        try:
            with randomness.seeded(seed), torch.no_grad():
                runner._fire("before_val_epoch")
                with replica.timers.record("validation"):
                    metrics = [self._metrics] if self._takes_metrics else []
                    result = replica.operator.validate(self, dict(self._plan.info), *metrics)
                    self.finish()
        finally:
            replica.current, replica.objective.optional = None, False
        states = {name: metric._export() for name, metric in self._metrics.items()}
        own = (self.rank_stats(result, "validate"), states, self._started)
        combined, by_rank = replica.collective.combine(own, self._merge)
        runner.epoch_stats = dict(combined)
        runner._fire("after_val_epoch")
        return combined, by_rank

    def _merge(self, ranks: list[tuple[statistics.RankStats, Stats, bool]]) -> tuple[Stats, Any]:
        if any(started for *_, started in ranks) and not any(each.rows for each, *_ in ranks):
            raise no_rows()
        combined = statistics.combine([each for each, *_ in ranks])
        combined |= self._metric_values([states for _, states, _ in ranks])
        if self._plan.reduce_results:
            return combined, []
        return combined, [each.own() | self._metric_values([own]) for each, own, _ in ranks]

    def _metric_values(self, ranks: list[Stats]) -> Stats:
        values: Stats = {}
        for name, metric in self._metrics.items():
            if states := [each[name] for each in ranks if each[name]]:
                value = metric._merged(states)
                values |= value if isinstance(value, dict) else {name: value}
        return values

    def _source(self) -> Iterator[Counted]:
        self._started = True
        return itertools.islice(self._feed.batches(), self._plan.num_steps)

    def _length(self) -> int | None:
        count = self._feed.count_batches()
        return count and min(count, self._plan.num_steps or count)

    def _begin(self, item: Counted) -> Any:
        self._measured = sum(metric._batches for metric in self._metrics.values())
        return self._present(*item)

    def forward(self, forward_batch: Callable[..., Any], batch: Any, info: Stats) -> Stats:
        """Compute a batch's loss, and give the metrics its output."""
        if self._plan.profile:
            with self._replica.timers.record("eval_fwd"):
                output, target, loss = forward_batch(batch, info)
        else:
            output, target, loss = forward_batch(batch, info)
        for metric in self._metrics.values():
            metric(output, target)
        return self._batch_stats(output, target, loss)

    def _end(self) -> bool:
        operator = self._replica.operator
        unfed = self._measured == sum(metric._batches for metric in self._metrics.values())
        # An operator that is handed the metrics and runs its own loop feeds them when it likes.
        wanted = any(not metric._optional for metric in self._metrics.values())
        if wanted and unfed and (self.meters is not None or not self._takes_metrics):
            self.forward(
                operator.forward_batch, self._runner.batch, self.batch_info(self._plan.info)
            )
        self._require_weights_used()
        if self._after:
            self._after()
        self.index += 1
        self.seen += self._rows
        return False
