"""The job that looks through a later fit's training rows for what the encoder lacks."""

from dataclasses import dataclass

import pyarrow as pa

from orca._arrow import batches
from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.growth import Growth
from orca._arrow.encoding.preparation import Preparation
from orca._arrow.encoding.task import Task
from orca._arrow.table_stats import HandleInvalid
from orca._batches.feeds import cached, encoder_fitting
from orca._workers.jobs.base import Job
from orca._workers.jobs.rows import Rows
from orca._workers.worker import Worker

_SAMPLE_ROWS = 8


@dataclass(frozen=True)
class GrowEncoder(Job[None, tuple[Growth | None, bytes | None]]):
    """Counts the values of the training rows. Validation rows must have been held out already."""

    runs_users_code = False
    rows: Rows
    task: Task | None
    encoding: Encoding
    handle_invalid: HandleInvalid

    def run(self, worker: Worker, argument: None) -> tuple[Growth | None, bytes | None]:
        """Return the growth on rank 0, and on each rank that has rows a few to try a model on."""
        group = worker.collective
        dataset = worker.datasets[self.rows.number]
        selection = self.rows.selection
        preparation = Preparation(self.encoding, self.task, selection, self.handle_invalid)
        cached.admit(dataset, preparation.table_stats(), group)
        growth = encoder_fitting.later_encoding(dataset, preparation, self.encoding, group)
        first = next(filter(len, dataset.read()), None)
        if first is None:
            return growth, None
        sample = first.select(self.encoding.names).take(pa.array(range(len(first))[:_SAMPLE_ROWS]))
        return growth, batches.to_bytes(sample).to_pybytes()
