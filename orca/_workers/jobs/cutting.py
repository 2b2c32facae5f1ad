"""The jobs that cut a dataset in time."""

import contextlib
from dataclasses import dataclass

from orca._arrow.encoding.preparation import Preparation
from orca._arrow.encoding.task import Task
from orca._arrow.transport.store import RowStore
from orca._batches.feeds import cutting, timeline
from orca._batches.feeds.dataset import Dataset
from orca._batches.feeds.holdout import Split
from orca._batches.feeds.latest import Latest
from orca._batches.feeds.timeline import Cut, Folds, Timeline, Window
from orca._workers.jobs.base import Job
from orca._workers.jobs.rows import Rows
from orca._workers.worker import Worker


@dataclass(frozen=True)
class PlanCuts(Job[None, list[Cut]]):
    """Checks the time column, and finds the cut of a fit or the cuts of a backtest."""

    runs_users_code = False
    rows: Rows
    rule: Latest | Folds

    def run(self, worker: Worker, argument: None) -> list[Cut]:
        """Return the cuts, oldest first."""
        dataset = worker.datasets[self.rows.number]
        with contextlib.closing(Timeline(dataset, self.rule.column, worker.collective)) as times:
            if isinstance(self.rule, Folds):
                return timeline.cuts_for(self.rule, times)
            return [timeline.cut_for(self.rule, times)]


@dataclass(frozen=True)
class Part:
    """The dataset to make of the rows in a window, and its share of the source's memory."""

    rows: Rows
    window: Window
    share: float


@dataclass(frozen=True)
class TakeParts(Job[None, None]):
    """Makes a new dataset of the rows in each of some windows."""

    runs_users_code = False
    source: Rows
    parts: list[Part]
    # Whether the source stays, for more parts to be taken later.
    keep: bool = False

    def run(self, worker: Worker, argument: None) -> None:
        """Add the datasets to the worker's."""
        source = worker.datasets[self.source.number]
        store = source.store
        if self.keep and sum(chunk.size for chunk in source.chunks) > store.capacity // 2:
            store.spill()  # The copies need its memory.
        writers = []
        for part in self.parts:
            dataset = Dataset(RowStore(int(store.budget * part.share)), [], source.moving_seconds)
            worker.datasets[part.rows.number] = dataset
            writers.append(cutting.Rechunker(dataset))
        for batch in filter(len, source.read() if self.keep else source.consume()):
            for part, writer in zip(self.parts, writers, strict=True):
                writer.add(cutting.rows_in(part.window, batch, part.rows.selection))
        for writer in writers:
            writer.flush()
        if not self.keep:
            worker.datasets.pop(self.source.number).store.close()


@dataclass(frozen=True)
class RefuseTrainedRows(Job[None, None]):
    """Checks that no earlier fit has trained on the rows after a cut."""

    runs_users_code = False
    cut: Cut
    split: Split
    training: Rows
    held_out: Rows

    def run(self, worker: Worker, argument: None) -> None:
        """Raise a DataError if one has."""
        training = worker.datasets[self.training.number]
        held_out = worker.datasets[self.held_out.number]
        selection = self.held_out.selection
        cutting.refuse_trained_rows(
            self.cut, self.split, training, held_out, selection, worker.collective
        )


@dataclass(frozen=True)
class DropNewClasses(Job[None, None]):
    """Drops the rows after a cut whose class no earlier row has."""

    runs_users_code = False
    rows: Rows
    task: Task
    preparation: Preparation

    def run(self, worker: Worker, argument: None) -> None:
        """Change the dataset, and warn if any row was dropped."""
        dataset = worker.datasets[self.rows.number]
        cutting.drop_new_classes(dataset, self.task, self.preparation, worker.collective)
