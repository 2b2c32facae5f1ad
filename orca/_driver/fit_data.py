"""Delivers a fit's rows to the workers, and holds out some of them for validation."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from orca._batches.feeds import cutting
from orca._batches.feeds.holdout import Holdout
from orca._batches.feeds.identity import RowSample
from orca._batches.feeds.latest import Latest
from orca._batches.feeds.times import Time
from orca._driver import encoder_fitting, ensemble_fit
from orca._driver.sources.sources import Source
from orca._driver.state import State
from orca._runtime.arguments import concerning
from orca._training.protocol import Stage
from orca._workers.backends.group import Group
from orca._workers.jobs.cutting import (
    DropNewClasses,
    Part,
    PlanCuts,
    RefuseTrainedRows,
    TakeParts,
)
from orca._workers.jobs.identity import Fingerprint, PlanSplit
from orca._workers.jobs.rows import FeedSpec, Rows

# The fingerprint of a data creator's batches, which cannot be read without using them up.
UNKNOWN = "unknown"
# The training rows' and the validation rows' shares of a worker's memory.
TRAINING_MEMORY = 0.75
VALIDATION_MEMORY = 0.25
# What a fit validates on: data of its own, a fraction of the rows, or the latest rows.
ValidationData = Source | float | Latest


class Prepared(NamedTuple):
    """A fit's training and validation data, after any rows were held out."""

    rows: FeedSpec
    validation: FeedSpec | None
    # A sample of ``rows``, for ``Split.having_trained``.
    sample: RowSample
    # The time from which rows were held out, if they were cut in time.
    cutoff: Time | None


@dataclass(frozen=True)
class FitData:
    """Refers to a fit's data once it has been delivered to the workers."""

    source: Source
    rows: FeedSpec
    # At most one of these two is given.
    validation: FeedSpec | None
    rule: float | Latest | None
    # Where the validation rows were cut off, if that was done before this fit.
    cutoff: Time | None = None

    @classmethod
    def deliver(cls, group: Group, data: Source, validation: ValidationData | None) -> "FitData":
        """Send the rows to the workers."""
        group.on_event(Stage("moving data"))
        if not isinstance(validation, Source):
            return cls(data, data.deliver(group, 1.0), None, validation)
        rows = data.deliver(group, TRAINING_MEMORY)
        with concerning("validation_data"):
            held_out = validation.deliver(group, VALIDATION_MEMORY)
        return cls(data, rows, held_out, None, validation.cutoff)

    def fingerprints(self, group: Group) -> dict[str, str]:
        """Return fingerprints of the training and validation rows. Call it before ``prepare``."""
        data = _fingerprint(group, self.rows)
        if self.validation is not None:
            validation = _fingerprint(group, self.validation)
        elif self.rule is not None:
            validation = f"{self.rule} of {data}"
        else:
            validation = "none"
        return {"data": data, "validation_data": validation}

    def prepare(self, group: Group, state: State) -> Prepared:
        """Hold out the validation rows, and fit the classes and the encoder if needed."""
        if isinstance(self.rule, Latest):
            return self._cut_in_time(group, state, self.rule)
        sample = RowSample()
        if self.rule is not None:
            state.draw_split_seed()
        if isinstance(self.rows, Rows):
            split, sample = group.run(PlanSplit(self.rows, state.split, self.rule))[0]
            state.use_split(split)
        holdout = None if self.rule is None else Holdout(self.rule, state.split)
        held_out = encoder_fitting.settle(state, group, self.source, self.rows, holdout)
        return Prepared(self.rows, held_out or self.validation, sample, self.cutoff)

    def _cut_in_time(self, group: Group, state: State, latest: Latest) -> Prepared:
        """Cut the rows first, so that all that is learnt comes from the earlier ones."""
        assert isinstance(self.rows, Rows)
        (cut,) = group.run(PlanCuts(self.rows, latest))[0]
        rows = self.rows
        if state.recipe.trains_ensemble:
            rows = ensemble_fit.mark_latest(group, rows, cut, latest.gap)
        selection = dataclasses.replace(rows.selection, time=None)
        training = Rows(next(group.numbers), selection)
        held_out = Rows(next(group.numbers), selection)
        parts = [
            Part(training, cut.earlier, TRAINING_MEMORY),
            Part(held_out, cut.later, VALIDATION_MEMORY),
        ]
        group.run(TakeParts(rows, parts))
        group.run(RefuseTrainedRows(cut, state.split, training, held_out))
        sample = FitData(self.source, training, None, None).prepare(group, state).sample
        drop_new_classes(group, state, held_out)
        sample = dataclasses.replace(sample, last=cutting.last_time(cut))
        return Prepared(training, held_out, sample, cut.cutoff)


def for_retry(validation: ValidationData | None, cutoff: Time | None) -> ValidationData | None:
    """Return what holds out the same times again, even if the table has grown meanwhile."""
    if isinstance(validation, Latest):
        return Latest(validation.column, since=cutoff, gap=validation.gap)
    return validation


def drop_new_classes(group: Group, state: State, later: Rows) -> None:
    """Leave out the rows after a cut whose class the earlier rows did not have."""
    task = state.recipe.task
    if task is not None and task.classifies:
        preparation = state.recipe.preparation(later.selection, state.settings)
        group.run(DropNewClasses(later, task, preparation))


def _fingerprint(group: Group, feed_spec: FeedSpec) -> str:
    if not isinstance(feed_spec, Rows):
        return UNKNOWN
    return group.run(Fingerprint(feed_spec))[0]
