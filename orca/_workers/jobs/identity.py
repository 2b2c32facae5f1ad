"""The jobs that identify a fit's rows and model, and plan its validation split."""

from dataclasses import dataclass

from orca._batches.feeds import holdout, identity
from orca._batches.feeds.holdout import Split
from orca._batches.feeds.identity import RowSample
from orca._workers.jobs.base import Job
from orca._workers.jobs.rows import Rows
from orca._workers.worker import Worker


@dataclass(frozen=True)
class Fingerprint(Job[None, str]):
    """Computes a fingerprint of all rows, which tells them apart from any other rows."""

    runs_users_code = False
    rows: Rows

    def run(self, worker: Worker, argument: None) -> str:
        """Return the fingerprint."""
        dataset = worker.datasets[self.rows.number]
        return identity.fingerprint(dataset, self.rows.selection, worker.collective)


@dataclass(frozen=True)
class PlanSplit(Job[None, tuple[Split, RowSample]]):
    """Decides how to hold out rows, if ``share`` is given, and samples the training rows."""

    runs_users_code = False
    rows: Rows
    split: Split
    share: float | None

    def run(self, worker: Worker, argument: None) -> tuple[Split, RowSample]:
        """Return the split, and a sample of the rows that will be trained on."""
        dataset = worker.datasets[self.rows.number]
        selection = self.rows.selection
        group = worker.collective
        split = holdout.with_zone(self.split, dataset, group)
        if self.share is not None:
            split = holdout.with_hash(split, dataset, selection, group)
        return split, holdout.sample_training_rows(split, self.share, dataset, selection, group)


class DescribeReplica(Job[None, dict[str, str]]):
    """Reports the structure of what the creators built."""

    runs_users_code = False

    def run(self, worker: Worker, argument: None) -> dict[str, str]:
        """Return a checksum for the model, the optimizer, the scheduler and the loss."""
        return worker.replica.structure
