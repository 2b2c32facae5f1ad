"""The jobs that mark the rows on which an ensemble chooses its members."""

from dataclasses import dataclass

from orca._batches.feeds import marking
from orca._batches.feeds.timeline import Window
from orca._batches.feeds.times import Length
from orca._workers.jobs.base import Job
from orca._workers.jobs.rows import Rows
from orca._workers.worker import Worker


@dataclass(frozen=True)
class MarkLatest(Job[None, bool]):
    """Marks the latest of the rows that a cut in time leaves for training."""

    runs_users_code = False
    rows: Rows
    earlier: Window
    gap: Length | None

    def run(self, worker: Worker, argument: None) -> bool:
        """Return whether those rows had fine enough times, and so are marked."""
        dataset = worker.datasets[self.rows.number]
        return marking.mark_latest(dataset, self.earlier, self.gap, worker.collective)


@dataclass(frozen=True)
class MarkAtRandom(Job[None, int]):
    """Marks a share of the training rows, unless some are marked already."""

    runs_users_code = False
    rows: Rows
    seed: int
    by_class: bool

    def run(self, worker: Worker, argument: None) -> int:
        """Return the number of all training rows."""
        dataset = worker.datasets[self.rows.number]
        selection = self.rows.selection
        if not selection.is_marked:
            marking.mark_at_random(dataset, selection, self.seed, self.by_class, worker.collective)
        return worker.collective.combine(dataset.rows, sum)
