"""The job that scores one fold of a backtest."""

from dataclasses import dataclass
from typing import NamedTuple

from orca._batches.feeds import label_means
from orca._batches.feeds.feed import BatchOptions
from orca._batches.feeds.timeline import Window
from orca._training import baseline
from orca._training.protocol import RunPlan, Stats
from orca._workers.jobs.base import Job
from orca._workers.jobs.calls import evaluate
from orca._workers.jobs.rows import Rows
from orca._workers.worker import Worker


class FoldScores(NamedTuple):
    """A fold's number of training rows, and the statistics of its model and of a constant guess."""

    train_rows: int
    model: Stats
    constant: Stats


@dataclass(frozen=True)
class ScoreFold(Job[None, FoldScores]):
    """Evaluates the model, and a constant guess that is learnt from the rows before the cut."""

    plan: RunPlan
    all_rows: Rows
    earlier: Window
    later: Rows
    batch_size: int

    def run(self, worker: Worker, argument: None) -> FoldScores:
        """Return the scores."""
        replica = worker.replica
        batching = BatchOptions.of("validation", self.batch_size)
        feed = self.later.open(worker, batching, replica.schema)
        stats, _ = evaluate(worker, feed, self.plan)
        labels = label_means.of_window(
            worker.datasets[self.all_rows.number],
            self.earlier,
            replica.recipe.preparation(self.all_rows.selection, replica.settings),
            replica.schema.labels,
            replica.rules,
            worker.collective,
        )
        constant = baseline.scores(replica, feed, labels, self.plan, worker.emit)
        return FoldScores(labels.rows, stats, constant)
