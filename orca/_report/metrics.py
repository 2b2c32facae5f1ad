"""A report's exact metrics, of the model and of a constant guess, overall and by segment."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from orca._arrow import nested
from orca._batches.converter import BatchExtras
from orca._model import scores
from orca._model.replica import CPU
from orca._parallel.collective import Collective
from orca._report.scoring import Scored, Scorer
from orca._report.segments import SEGMENT_IDS
from orca._runtime.log import warn
from orca.learn._classifier import Classifier
from orca.learn._metric_base import Metric, MetricSet, free_key
from orca.learn.metrics import AUC, MAE, R2, RMSE, SparseCategoricalCrossEntropy

BASELINE = "baseline_"


def _standard_metrics(classifies: bool) -> dict[str, Metric]:
    """Return the metrics that every report has. They get ``Scored.predicted``."""
    if classifies:
        log_loss = SparseCategoricalCrossEntropy(from_logits=False)
        return {"auc": AUC(from_logits=False), "log_loss": log_loss}
    return {"rmse": RMSE(), "mae": MAE(), "r2": R2()}


@dataclass(frozen=True)
class _Answers:
    """A guess's answers for some rows with their labels, in the two forms that metrics take."""

    predicted: np.ndarray
    observed: np.ndarray
    # For the estimator's own metrics, if it has any: what ``evaluate`` would give them.
    output: Any = None
    target: Any = None
    extras: BatchExtras | None = None

    def take(self, rows: np.ndarray) -> "_Answers":
        """Return copies of some rows. A metric that kept a view would send all rows to rank 0."""

        def taken(leaf: Any) -> Any:
            return leaf[rows] if getattr(leaf, "ndim", 0) else leaf

        return _Answers(**nested.apply(taken, vars(self)))


class _Tally:
    """Accumulates the metrics of one guess on one segment."""

    def __init__(self, scorer: Scorer, standard: dict[str, Metric], strict: bool) -> None:
        """Unless ``strict``, one of the estimator's own metrics that fails becomes NaN."""
        replica = scorer.replica
        task = scorer.task
        loss = replica.objective.loss
        if task is not None:
            loss = scores.loss_for_metrics(loss, replica.gives_probabilities)
        self._standard = MetricSet(standard, None, CPU)
        self._own = MetricSet(_own_metrics(scorer), loss, CPU, classifies=task is not None)
        if task is not None and task.threshold is not None:
            for metric in self._own.metrics.values():
                if isinstance(metric, Classifier) and metric.threshold == 0.5:
                    metric.threshold = task.threshold
        self._label_names = replica.schema.label_names
        self._strict = strict
        self._failed: set[str] = set()

    def add(self, answers: _Answers) -> None:
        """Measure some rows."""
        for metric in self._standard.metrics.values():
            metric(torch.from_numpy(answers.predicted), torch.from_numpy(answers.observed))
        self._own.begin(len(answers.observed), answers.extras, self._label_names)
        output = nested.apply(_as_tensor, answers.output)
        for name, metric in self._own.metrics.items():
            with self._tolerating(name):
                metric(output, answers.target)

    @contextlib.contextmanager
    def _tolerating(self, name: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # As some of scikit-learn's raise for rows of one class.
            if self._strict:
                raise
            self._failed.add(name)
            warn(f"The metric {name} is NaN for some segments or for the constant guess: {error}")

    def state(self, collective: Collective) -> dict[str, Any]:
        """Return this rank's totals. All ranks call this together."""
        self._own.deal(collective.exchange, collective.size)
        own = self._own.states()
        return {"standard": self._standard.states(), "own": own, "failed": self._failed}

    def values(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the metrics by their names in lower case, from all ranks' totals."""
        found = self._standard.values([state["standard"] for state in states])
        nothing = dict.fromkeys(self._own.metrics)
        for name in self._own.metrics:
            own = {name: math.nan}
            if not any(name in state["failed"] for state in states):
                with self._tolerating(name):
                    own = self._own.values([nothing | {name: each["own"][name]} for each in states])
            for key, value in own.items():
                found[free_key(key.lower(), {"rows", "auc", *found})] = value
        return found


def _as_tensor(leaf: Any) -> Any:
    is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"
    return torch.from_numpy(leaf) if is_numeric else leaf


def _own_metrics(scorer: Scorer) -> dict[str, Metric]:
    """Return the estimator's metrics, except those that every report has."""
    standard = _standard_metrics(scorer.task is not None)
    return {
        name: metric
        for name, metric in scorer.replica.recipe.metrics.items()
        if type(metric) is not type(standard.get(name.lower()))
    }


class SegmentMetrics:
    """Accumulates the table of metrics. Its first row is for all rows, and then come segments."""

    def __init__(self, scorer: Scorer, segments: int, constant: np.ndarray) -> None:
        """``constant`` is what the constant guess predicts for every row."""
        self._scorer = scorer
        self._constant = constant
        self._has_own_metrics = bool(_own_metrics(scorer))
        self._rows = np.zeros(1 + segments, np.int64)
        standard = _standard_metrics(scorer.task is not None)
        places = range(1 + segments)
        self._model = [_Tally(scorer, standard, strict=place == 0) for place in places]
        # The AUC of a constant is known without keeping a score for each row.
        without_auc = {name: metric for name, metric in standard.items() if name != "auc"}
        self._baseline = [_Tally(scorer, without_auc, strict=False) for _ in places]

    def add(self, batch: pa.RecordBatch, scored: Scored, observed: np.ndarray) -> None:
        """Measure some rows."""
        scorer = self._scorer
        constant = np.tile(self._constant, (batch.num_rows, 1))
        model = _Answers(scored.predicted, observed)
        baseline = _Answers(constant, observed)
        if self._has_own_metrics:
            output = scored.output
            if scorer.task is not None and scorer.task.calibration is not None:
                output = scorer.output_for(scored.predicted, output)
            labels = scorer.target(batch)
            model = _Answers(scored.predicted, observed, output, *labels)
            baseline = _Answers(constant, observed, scorer.output_for(constant, output), *labels)
        for place, rows in _rows_by_place(batch):
            self._rows[place] += len(rows)
            self._model[place].add(model.take(rows))
            self._baseline[place].add(baseline.take(rows))

    def table(self, collective: Collective) -> dict[int, dict[str, Any]]:
        """Return, on rank 0, the metrics of each place in the table that has rows."""
        table = {}
        for place, rows in enumerate(collective.combine(self._rows, np.add.reduce)):
            if not rows:
                continue
            model = self._model[place]
            baseline = self._baseline[place]
            states = collective.gather((model.state(collective), baseline.state(collective)))
            if not states:
                continue
            found = model.values([state for state, _ in states])
            guessed = baseline.values([state for _, state in states])
            if self._scorer.task is not None:
                guessed = {"auc": math.nan if math.isnan(found["auc"]) else 0.5, **guessed}
            prefixed = {BASELINE + name: value for name, value in guessed.items()}
            table[place] = {"rows": int(rows), **found, **prefixed}
        return table


def _rows_by_place(batch: pa.RecordBatch) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the indices of a batch's rows that count in each place of the table."""
    yield 0, np.arange(batch.num_rows)
    if SEGMENT_IDS in batch.schema.names:
        ids = batch.column(SEGMENT_IDS).to_numpy()
        order = np.argsort(ids, kind="stable")
        segments, starts = np.unique(ids[order], return_index=True)
        yield from zip((segments + 1).tolist(), np.split(order, starts[1:]), strict=True)
