"""Divides a rank's rows at a cut in time, so that the later ones leave no trace on the earlier."""

import pyarrow as pa

from orca._arrow.encoding.preparation import Preparation
from orca._arrow.encoding.task import Task
from orca._arrow.selection import Selection
from orca._arrow.table_stats import STRUCTURE_KEY
from orca._batches.feeds import holdout
from orca._batches.feeds.dataset import Dataset
from orca._batches.feeds.holdout import Split
from orca._batches.feeds.identity import LastTime
from orca._batches.feeds.timeline import Cut, Window
from orca._parallel.collective import Collective
from orca._runtime.log import warn
from orca.errors import DataError

_FIRST_CHUNK_ROWS = 16
_CHUNK_BYTES = 2 << 20


class Rechunker:
    """Stores rows in chunks whose bounds follow from those rows alone.

    Rows arrive in batches that were cut by their bytes, those of the later rows included. The
    bounds of chunks decide how rows beyond memory are shuffled, so they must not inherit that.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._pieces: list[pa.RecordBatch] = []
        self._rows = 0
        self._wanted = _FIRST_CHUNK_ROWS

    def add(self, batch: pa.RecordBatch) -> None:
        """Append a batch of rows."""
        while batch.num_rows:
            if self._pieces and not batch.schema.equals(self._pieces[0].schema, True):
                self.flush()
            piece = batch[: self._wanted - self._rows]
            batch = batch[piece.num_rows :]
            self._pieces.append(piece)
            self._rows += piece.num_rows
            if self._rows == self._wanted:
                self.flush()

    def flush(self) -> None:
        """Store the rows that wait, and size the next chunk by them."""
        if not self._pieces:
            return
        # Even one piece is copied, as a slice's size depends on the rows around it.
        columns = zip(*(piece.columns for piece in self._pieces), strict=True)
        joined = [pa.concat_arrays(list(pieces)) for pieces in columns]
        batch = pa.RecordBatch.from_arrays(joined, schema=self._pieces[0].schema)
        chunk = self._dataset.store.keep(batch)
        self._dataset.chunks.append(chunk)
        fitting = _CHUNK_BYTES * chunk.rows // chunk.size
        self._wanted = max(min(fitting, 16 * self._wanted), 1)
        self._pieces = []
        self._rows = 0


def rows_in(window: Window, batch: pa.RecordBatch, selection: Selection) -> pa.RecordBatch:
    """Return a batch's rows inside a window, with the time column only if it is selected."""
    inside = window.takes(batch)
    if not selection.uses(window.axis.name):
        names = batch.schema.names
        batch = batch.select([at for at, name in enumerate(names) if name != window.axis.name])
    return batch if inside.all() else batch.filter(pa.array(inside))


def last_time(cut: Cut) -> LastTime:
    """Return the time of the last row that is trained on."""
    axis = cut.earlier.axis
    return LastTime(axis.name, axis.holds, axis.amount(cut.earlier.end - 1))


def refuse_trained_rows(
    cut: Cut,
    split: Split,
    training: Dataset,
    held_out: Dataset,
    selection: Selection,
    group: Collective,
) -> None:
    """Raise if an earlier fit has trained on rows from the cut on. All ranks call this together."""
    axis = cut.later.axis
    last = split.trained.last
    if last is not None and (last.column, last.holds) == (axis.name, axis.holds):
        has_leak = last.amount >= axis.amount(cut.later.start)
    else:
        has_leak = holdout.leaked_share(split, held_out, selection, group, training=training) > 0
    if has_leak:
        raise DataError(
            f"This model has trained on rows whose {axis.name!r} is {cut.cutoff} or later, so its "
            "scores on those would be too good. Pass Latest a since= after the rows of each "
            "earlier fit, or start with a new estimator."
        )


def drop_new_classes(
    dataset: Dataset, task: Task, preparation: Preparation, group: Collective
) -> None:
    """Drop the rows of classes that a model has no score for. All ranks call this together."""
    new_labels: list[object] = []

    def known(batch: pa.RecordBatch) -> pa.RecordBatch:
        name = preparation.label_in((batch.schema.metadata or {}).get(STRUCTURE_KEY, b""))
        if name is None:
            return batch
        labels = preparation.filled(batch).column(name)
        is_new = task.are_new(name, labels)
        if not is_new.any():
            return batch
        new_labels.append(labels[is_new.argmax()].as_py())
        return batch.filter(pa.array(~is_new))

    rows = group.combine(dataset.rows, sum)
    dataset.change(known)
    kept = group.combine(dataset.rows, sum)
    if kept == rows:
        return
    examples = group.combine(new_labels[:1], lambda ranks: [new for own in ranks for new in own])
    found = (
        f"{rows - kept:,} of the {rows:,} rows after the cut have a class that no earlier row "
        f"has, such as {examples[0]!r}."
    )
    if not kept:
        raise DataError(f"{found} There is nothing to score. Choose a later cut.")
    if group.rank == 0:
        warn(f"{found} The model cannot predict it, and the scores leave those rows out.")
