"""The job that fits the classes and the encoder before there is a model, and holds rows out."""

from dataclasses import dataclass

from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.preparation import Preparation
from orca._arrow.encoding.summary import EncoderFitRequest
from orca._arrow.encoding.task import Task
from orca._arrow.selection import names_in
from orca._arrow.table_stats import HandleInvalid, TableStats
from orca._batches.binding import needs_preprocess
from orca._batches.feeds import cached, encoder_fitting
from orca._batches.feeds.holdout import Holdout
from orca._workers.jobs.base import Job
from orca._workers.jobs.rows import Rows
from orca._workers.worker import Worker
from orca.errors import DataError


@dataclass(frozen=True)
class FitEncoder(Job[None, tuple[Task | None, Encoding | None]]):
    """Finds the task's classes, holds out validation rows and fits the encoding.

    The classes come from all rows, and the encoding only from those that are not held out.
    """

    runs_users_code = False
    rows: Rows
    task: Task | None
    encoding: Encoding | None
    handle_invalid: HandleInvalid
    # Which parts of the encoding to fit, or None to fit nothing.
    request: EncoderFitRequest | None
    # What to hold out, and the number of the dataset that it becomes.
    holdout: tuple[Holdout, int] | None

    def run(self, worker: Worker, argument: None) -> tuple[Task | None, Encoding | None]:
        """Return, on rank 0, the newly fitted task and encoding. Each is None if not fitted."""
        selection = self.rows.selection
        number = self.rows.number
        group = worker.collective
        preparation = Preparation(self.encoding, self.task, selection, self.handle_invalid)
        dataset = worker.datasets[number]
        task = None
        encoding = None
        # A feed checks its rows too, but the encoder must not learn from those that are skipped.
        table_stats, _ = cached.admit(dataset, preparation.table_stats(), group)
        if self.task is not None and self.task.lacks_classes:
            label = preparation.label_in(next(iter(table_stats.structures)))
            if not label:
                raise DataError("A task needs labels. Pass label_cols, or give the shards a 'y'.")
            task = encoder_fitting.classes(dataset, preparation, label, group)
        if self.task is not None and self.request is not None and self.request.raw_labels:
            for name in self.request.labels:
                kind = table_stats.columns[name].foreign
                if kind:
                    raise needs_preprocess({name: kind}, label=True)
        if self.holdout is not None:
            holdout, held_out_number = self.holdout
            dataset, held_out = holdout.split(dataset, selection, group)
            worker.datasets |= {number: dataset, held_out_number: held_out}
        if self.request is not None:
            names = [*self._features(table_stats), *self.request.labels]
            encoding = encoder_fitting.encoding(dataset, preparation, self.request, names, group)
        return task, encoding

    def _features(self, table_stats: TableStats) -> list[str]:
        selection = self.rows.selection
        if self.encoding is None or self.encoding.codes is not None:
            return []
        others = names_in([selection.labels, selection.extra_columns])
        return names_in(selection.features) or [n for n in table_stats.columns if n not in others]
