"""What the driver does for the fit of an ensemble: it has rows marked, and sizes the batches."""

import dataclasses
import math

from orca._batches.feeds.feed import BatchOptions
from orca._batches.feeds.timeline import Cut
from orca._batches.feeds.times import Length
from orca._driver.state import State
from orca._runtime import randomness
from orca._runtime.arguments import DefaultInt
from orca._workers.backends.group import Group
from orca._workers.jobs.marking import MarkAtRandom, MarkLatest
from orca._workers.jobs.rows import FeedSpec, Rows

# The rows of a batch in ``evaluate`` and ``predict``, unless the user chooses.
_SCORING_ROWS = 1024
# An epoch has about the usual number of steps, as far as the bounds on a step's rows allow. Those
# rows grow again for a table that would take more than the most steps.
_USUAL_STEPS = 32
_MOST_STEPS = 1000
_LEAST_ROWS = 16
_USUAL_MOST_ROWS = 1024
_MOST_ROWS = 4096


def mark_latest(group: Group, rows: Rows, cut: Cut, gap: Length | None) -> Rows:
    """Mark the latest rows before a cut, unless their times are too coarse."""
    is_marked = group.run(MarkLatest(rows, cut.earlier, gap))[0]
    return _marked(rows) if is_marked else rows


def prepare(
    state: State, group: Group, rows: FeedSpec, batching: BatchOptions
) -> tuple[Rows, BatchOptions]:
    """Return the rows with marks, and batches that suit them unless the user gave a size."""
    if not isinstance(rows, Rows):
        raise ValueError(
            "TableEnsemble chooses its members on rows that it holds out itself. It takes a table "
            "in fit, and neither a data creator nor a part in a search."
        )
    state.draw_split_seed()
    assert state.split.seed is not None
    # With the split's own seed, the marked rows would be those of validation_data.
    seed = randomness.derive(state.split.seed, randomness.MARKS)
    count = group.run(MarkAtRandom(rows, seed, state.recipe.classifies))[0]
    if batching.size_given:
        return _marked(rows), batching
    step_rows = _step_rows(count)
    batch_size = math.ceil(step_rows / group.size)
    return _marked(rows), dataclasses.replace(batching, batch_size=batch_size, step_rows=step_rows)


def scoring_rows(state: State, batch_size: int) -> int:
    """Return a larger batch size in place of the default, if the model is an ensemble."""
    if state.recipe.trains_ensemble and isinstance(batch_size, DefaultInt):
        return _SCORING_ROWS
    return batch_size


def _step_rows(rows: int) -> int:
    """Return the rows of one step over all workers, so that no last batch is much smaller."""
    size = min(max(rows / _USUAL_STEPS, _LEAST_ROWS), _USUAL_MOST_ROWS)
    size = min(max(size, rows / _MOST_STEPS), _MOST_ROWS)
    return math.ceil(rows / math.ceil(rows / size))


def _marked(rows: Rows) -> Rows:
    return Rows(rows.number, dataclasses.replace(rows.selection, is_marked=True))
