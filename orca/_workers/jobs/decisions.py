"""The jobs of ``report`` and ``calibrate``, which predict a dataset's rows where they lie."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from orca._arrow.encoding.calibration import Calibration
from orca._arrow.selection import Selection
from orca._batches.feeds import cached, groups
from orca._batches.feeds.dataset import Dataset
from orca._model.replica import Replica
from orca._report import calibrating, segments, summaries
from orca._report.scoring import Scorer
from orca._report.summaries import Summaries
from orca._serving.exported_model import ExportedModel
from orca._training.prediction import Prediction
from orca._training.protocol import RunPlan
from orca._workers.jobs.base import Job
from orca._workers.jobs.rows import Rows
from orca._workers.worker import Worker

# These stand in for a loss of the user's own, which an export does not keep.
_LOSS_FOR_LINK: dict[str | None, type] = {"log": nn.PoissonNLLLoss, "logit": nn.BCEWithLogitsLoss}


@dataclass(frozen=True)
class Summarise(Job[None, Summaries | None]):
    """Makes the summaries of a report. It consumes the dataset."""

    rows: Rows
    # The model to report on, if it is not the workers' own replica.
    exported: ExportedModel | None = None

    def run(self, worker: Worker, argument: None) -> Summaries | None:
        """Return the summaries, on rank 0."""
        dataset = worker.datasets.pop(self.rows.number)
        by = self.rows.selection.segment
        selection = dataclasses.replace(self.rows.selection, segment=None)
        with contextlib.closing(dataset.store):
            values = []
            if by is not None:  # Before the null checks, as null is a segment.
                values = segments.number(dataset, by, selection.names, worker.collective)
            with _scoring(worker, dataset, selection, self.exported) as scorer:
                return summaries.summarise(dataset, scorer, values, worker.collective)


@dataclass(frozen=True)
class Calibrate(Job[None, Calibration]):
    """Fits a calibration to the model's raw scores. It consumes the dataset."""

    rows: Rows

    def run(self, worker: Worker, argument: None) -> Calibration:
        """Return the calibration."""
        dataset = worker.datasets.pop(self.rows.number)
        with (
            contextlib.closing(dataset.store),
            _scoring(worker, dataset, self.rows.selection) as scorer,
        ):
            return calibrating.fit(dataset, scorer, worker.collective)


def _built(exported: ExportedModel, worker: Worker) -> Replica:
    """Return an exported model's replica, with the loss that tells how to read its output."""
    replica = exported.build(worker.device.index)
    loss = (exported.training or {}).get("loss")
    if loss is None and not exported.recipe.classifies:
        loss = _LOSS_FOR_LINK.get(exported.link)
    if loss is not None and replica.objective.loss is None:
        replica.adopt("criterion", loss() if isinstance(loss, type) else loss)
    return replica


@contextlib.contextmanager
def _scoring(
    worker: Worker, dataset: Dataset, selection: Selection, exported: ExportedModel | None = None
) -> Iterator[Scorer]:
    """Check the rows as ``evaluate`` does, and yield their scorer in evaluation mode."""
    replica = worker.replica if exported is None else _built(exported, worker)
    preparation = replica.recipe.preparation(selection, replica.settings)
    table_stats, _ = cached.admit(dataset, preparation.table_stats(), worker.collective)
    if selection.group is not None:
        groups.number(dataset, selection.group, table_stats, worker.collective)
    (nesting,) = table_stats.structures
    with contextlib.ExitStack() as stack:
        if exported is None:  # An export's modules are in evaluation mode already.
            stack.enter_context(Prediction(replica, selection, 1, RunPlan(), worker.emit).running())
        yield Scorer(replica, selection, nesting)
