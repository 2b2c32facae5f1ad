"""Delivers a fit's rows to the workers, and holds out a fraction of them for validation."""

from dataclasses import dataclass
from typing import NamedTuple

from orca._batches.feeds.holdout import Holdout
from orca._batches.feeds.identity import RowSample
from orca._driver import encoder_fitting
from orca._driver.sources.sources import Source
from orca._driver.state import State
from orca._runtime.arguments import concerning
from orca._training.protocol import Stage
from orca._workers.backends.group import Group
from orca._workers.jobs.identity import Fingerprint, PlanSplit
from orca._workers.jobs.rows import FeedSpec, Rows

# The fingerprint of a data creator's batches, which cannot be read without using them up.
UNKNOWN = "unknown"


class Prepared(NamedTuple):
    """A fit's training and validation data, after any rows were held out."""

    rows: FeedSpec
    validation: FeedSpec | None
    # A sample of ``rows``, for ``Split.having_trained``.
    sample: RowSample


@dataclass(frozen=True)
class FitData:
    """Refers to a fit's data once it has been delivered to the workers."""

    source: Source
    rows: FeedSpec
    # At most one of these two is given.
    validation: FeedSpec | None
    share: float | None

    @classmethod
    def deliver(cls, group: Group, data: Source, validation: Source | float | None) -> "FitData":
        """Send the rows to the workers. ``validation`` is a source, or a fraction of ``data``."""
        group.on_event(Stage("moving data"))
        if not isinstance(validation, Source):
            return cls(data, data.deliver(group, 1.0), None, validation)
        rows = data.deliver(group, 0.75)
        with concerning("validation_data"):
            return cls(data, rows, validation.deliver(group, 0.25), None)

    def fingerprints(self, group: Group) -> dict[str, str]:
        """Return fingerprints of the training and validation rows. Call it before ``prepare``."""
        data = _fingerprint(group, self.rows)
        if self.validation is not None:
            validation = _fingerprint(group, self.validation)
        elif self.share is not None:
            validation = f"{self.share} of {data}"
        else:
            validation = "none"
        return {"data": data, "validation_data": validation}

    def prepare(self, group: Group, state: State) -> Prepared:
        """Hold out the validation rows, and fit the classes and the encoder if needed."""
        sample = RowSample()
        if self.share is not None:
            state.draw_split_seed()
        if isinstance(self.rows, Rows):
            split, sample = group.run(PlanSplit(self.rows, state.split, self.share))[0]
            state.use_split(split)
        holdout = None if self.share is None else Holdout(self.share, state.split)
        held_out = encoder_fitting.settle(state, group, self.source, self.rows, holdout)
        return Prepared(self.rows, held_out or self.validation, sample)


def _fingerprint(group: Group, feed_spec: FeedSpec) -> str:
    if not isinstance(feed_spec, Rows):
        return UNKNOWN
    return group.run(Fingerprint(feed_spec))[0]
