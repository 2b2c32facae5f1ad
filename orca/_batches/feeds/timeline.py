"""Finds where to cut the rows of all ranks in time. All ranks call everything here together."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.transport.store import RowStore
from orca._batches.feeds import times
from orca._batches.feeds.dataset import Dataset
from orca._batches.feeds.feed import no_rows
from orca._batches.feeds.latest import Latest
from orca._batches.feeds.times import Axis, Length, Time
from orca._parallel.collective import Collective
from orca._runtime.log import warn
from orca.errors import DataError

# Each pass over the keys narrows the search for one of them by this factor.
_BINS = 4096


@dataclass(frozen=True)
class Window:
    """The rows whose keys are from ``start`` on, and before ``end``."""

    axis: Axis
    start: int
    end: int

    def takes(self, batch: pa.RecordBatch) -> np.ndarray:
        """Return for each row whether it is inside."""
        keys = self.axis.keys(batch.column(self.axis.name))
        return times.are_before(keys, self.end) & ~times.are_before(keys, self.start)


@dataclass(frozen=True)
class Cut:
    """The rows to train on, and the later rows to score."""

    # Each ends just after its last row, or begins at the cut.
    earlier: Window
    later: Window

    @property
    def cutoff(self) -> Time:
        """The time from which rows are scored."""
        return self.later.axis.value(self.later.start)


@dataclass(frozen=True)
class Folds:
    """The arguments of a backtest that decide its cuts."""

    column: str
    count: int
    span: Length | None
    gap: Length | None


class Timeline:
    """The times of all ranks' rows, as if they were sorted. Its memory does not grow with them."""

    def __init__(self, dataset: Dataset, name: str, group: Collective) -> None:
        self._group = group
        self.rows = group.combine(dataset.rows, sum)
        if not self.rows:
            raise no_rows()
        self.axis = _axis_of(dataset, name, group)
        self._store = RowStore(dataset.working_memory)
        self._chunks = []
        for batch in filter(len, dataset.read()):
            keys = arrays.from_numpy(self.axis.keys(batch.column(name)))
            self._chunks.append(self._store.keep(pa.record_batch([keys], ["keys"])))
        ends = [int(end) for keys in self._keys() for end in (keys.min(), keys.max())]
        self.first, self.last = group.combine(sorted(ends)[:1] + sorted(ends)[-1:], _outermost)

    def _keys(self) -> Iterator[np.ndarray]:
        return (chunk.read().column(0).to_numpy() for chunk in self._chunks)

    def close(self) -> None:
        """Free the keys."""
        self._store.close()

    def __str__(self) -> str:
        first = self.axis.value(self.first)
        last = self.axis.value(self.last)
        return f"{self.axis.name!r} runs from {first} to {last}"

    def count_before(self, key: int) -> int:
        """Return how many rows lie before a key."""
        own = sum(int(times.are_before(keys, key).sum()) for keys in self._keys())
        return self._group.combine(own, sum)

    def key_at(self, place: int) -> int:
        """Return the key of the row that has ``place`` rows before it."""
        low = self.first
        high = self.last
        while low < high:
            width = (high - low) // _BINS + 1
            own = np.zeros(_BINS, np.int64)
            for keys in self._keys():
                inside = keys[(keys >= np.uint64(low)) & (keys <= np.uint64(high))]
                bins = (inside - np.uint64(low)) // np.uint64(width)
                own += np.bincount(bins.astype(np.int64), minlength=_BINS)
            counts = self._group.combine(own, lambda ranks: np.sum(ranks, axis=0))
            chosen = int(np.searchsorted(counts.cumsum(), place, "right"))
            place -= int(counts[:chosen].sum())
            low += chosen * width
            high = min(low + width - 1, high)
        return low

    def key_for(self, share: float) -> int:
        """Return the key of the row from which on there is most nearly a share of all rows."""
        if self.first == self.last:
            raise DataError(
                f"All rows have the same {self.axis.name!r}, {self.axis.value(self.first)}, so "
                "there is no cut in time. Choose a finer column."
            )
        wanted = (1 - share) * self.rows
        key = self.key_at(min(int(wanted), self.rows - 1))
        before = self.count_before(key)
        through = self.count_before(key + 1)
        if key == self.last or (before and wanted - before <= through - wanted):
            return key
        return self.key_at(through)

    def cut(self, start: int, end: int, gap: Length | None, subject: str, remedy: str) -> Cut:
        """Return the cut that scores the keys from ``start`` to ``end``, if each side has rows."""
        earlier_rows = self.count_before(start)
        if earlier_rows and self.count_before(end) <= earlier_rows:
            place = "after its cut"
            if end <= self.last:
                place += f" at {self.axis.value(start)} and before the next cut"
            raise DataError(f"{subject} has no rows {place}: {self}. {remedy}")
        if earlier_rows and gap is not None:
            earlier_rows = self.count_before(self.axis.before(start, "gap", gap))
            remedy = "Pass a shorter gap."
        if not earlier_rows:
            raise DataError(f"{subject} leaves no rows to train on: {self}. {remedy}")
        earlier = Window(self.axis, self.first, self.key_at(earlier_rows - 1) + 1)
        return Cut(earlier, Window(self.axis, start, end))


def _outermost(ranks: list[list[int]]) -> tuple[int, int]:
    keys = [key for own in ranks for key in own]
    return min(keys), max(keys)


def _axis_of(dataset: Dataset, name: str, group: Collective) -> Axis:
    kinds = set()
    missing = 0
    for batch in filter(len, dataset.read()):
        column = times.parsed(name, batch.column(name))
        kinds.add(column.type)
        missing += times.count_missing(column)
    missing = group.combine(missing, sum)
    if missing:
        raise DataError(
            f"The time column {name!r} is null, NaN or infinite in {missing:,} "
            f"row{'s' * (missing > 1)}. Give each row a time, or filter those rows out."
        )
    return Axis.of(name, group.combine(kinds, lambda ranks: set().union(*ranks)))


def cut_for(latest: Latest, timeline: Timeline) -> Cut:
    """Return the cut that ``Latest`` asks for."""
    if latest.share is None:
        start = timeline.axis.key_of("since", latest.since)
    else:
        start = timeline.key_for(latest.share)
        found = 1 - timeline.count_before(start) / timeline.rows
        if not 0.5 <= found / latest.share <= 2:
            warn(
                f"{latest} holds out {found:.0%} of the rows, because rows with equal times stay "
                "together. Pass since= to choose the cut, or use a finer column."
            )
    remedy = "Choose a time in between."
    return timeline.cut(start, timeline.last + 1, latest.gap, str(latest), remedy)


def cuts_for(folds: Folds, timeline: Timeline) -> list[Cut]:
    """Return the cuts of a backtest, oldest first. Each fold ends where the next begins."""
    later_folds = range(folds.count - 1, -1, -1)
    if folds.span is None:
        starts = [timeline.key_for((later + 1) / (folds.count + 1)) for later in later_folds]
        remedy = "Pass fewer folds, or a span."
    else:
        axis = timeline.axis
        # The last fold begins at a row, so that daily rows are cut at midnight.
        earliest = min(axis.within(timeline.last, folds.span), timeline.last)
        last_start = timeline.key_at(timeline.count_before(earliest))
        starts = [axis.spans_before(last_start, folds.span, later) for later in later_folds]
        remedy = "Pass fewer folds, or another span."
    cuts = []
    ends = [*starts[1:], timeline.last + 1]
    for number, (start, end) in enumerate(zip(starts, ends, strict=True), 1):
        cuts.append(timeline.cut(start, end, folds.gap, f"Fold {number} of {folds.count}", remedy))
    return cuts
