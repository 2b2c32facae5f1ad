"""Marks the training rows on which an ensemble chooses its members.

They stay among the other rows, as the chosen members train on all of them in the end. All ranks
call everything here together.
"""

import contextlib

import numpy as np

from orca._arrow import hashing, row_hashes
from orca._arrow.selection import MARK, Selection, names_in
from orca._batches.feeds import copies, identity
from orca._batches.feeds.dataset import Dataset
from orca._batches.feeds.holdout import smallest_hashes
from orca._batches.feeds.timeline import Timeline, Window
from orca._batches.feeds.times import Length
from orca._parallel.collective import Collective
from orca.errors import DataError

# The marks of the rows that choose, and of those in the gap before them. The others have 0.
SCORED = 1
IN_GAP = 2
_LEAST_SEARCHED_SHARE = 0.1
_SHARE = 0.15
# A small table gives a larger share, to get nearer to this many rows. A large one gives the most.
_FEWEST_ROWS = 30
_GREATEST_SHARE = 0.3
MOST_ROWS = 30_000
# Rows with equal features stay on one side, so that a copy cannot give its label away. With this
# many they are a segment of the table, which both sides need.
_SEGMENT_ROWS = 8
_COUNTED_KEYS = 1024


def mark_latest(dataset: Dataset, earlier: Window, gap: Length | None, group: Collective) -> bool:
    """Mark the latest rows of a window. Return False instead if its times are too coarse."""
    with contextlib.closing(Timeline(dataset, earlier.axis.name, group)) as times:
        rows = times.count_before(earlier.end)
        wanted = rows * _share(rows)
        start = times.key_at(min(int(rows - wanted), rows - 1))
        if times.count_before(start) < rows / 2:  # Equal times stay on one side.
            start = times.key_at(min(times.count_before(start + 1), rows - 1))
        if not wanted / 3 <= rows - times.count_before(start) <= rows / 2:
            return False
        gap_start = start if gap is None else times.axis.before(start, "gap", gap)
        if times.count_before(gap_start) < _LEAST_SEARCHED_SHARE * rows:
            raise DataError(
                "The ensemble chooses its members on the latest training rows, from "
                f"{times.axis.value(start)} on, and the gap before those leaves too few rows to "
                "train on. Pass a shorter gap, or more rows."
            )
    scored = Window(earlier.axis, start, earlier.end)
    between = Window(earlier.axis, gap_start, start)
    marks = [np.empty(0, np.int8)]
    for batch in filter(len, dataset.read()):
        own = SCORED * scored.takes(batch) + IN_GAP * between.takes(batch)
        marks.append(own.astype(np.int8))
    dataset.add_column(MARK, np.concatenate(marks))
    return True


def mark_at_random(
    dataset: Dataset, selection: Selection, seed: int, by_class: bool, group: Collective
) -> None:
    """Mark rows by a hash of their content, so that partitions and workers change nothing.

    With ``by_class`` each class gives its share, unless the rows are in groups.
    """
    rows = group.combine(dataset.rows, sum)
    hashes = _hashes(dataset, selection)
    keys = hashes[:, 0]
    strata = np.zeros_like(keys)
    if selection.group is None:
        keys = copies.numbered(hashes, _SEGMENT_ROWS, group)
        strata = hashes[:, 1] if by_class else strata
    keys = hashing.mix(keys ^ np.uint64(seed))
    marks = keys < _limits(keys, strata, _share(rows), group)
    if not group.combine(int(marks.sum()), sum):
        units = "rows" if selection.group is None else f"values of {selection.group!r}"
        raise DataError(
            "The ensemble holds some rows out to choose its members, and these "
            f"{rows:,} rows have too few distinct {units} for that. Pass more, or train TableNet."
        )
    dataset.add_column(MARK, marks.astype(np.int8))


def _share(rows: int) -> float:
    share = min(max(_SHARE, _FEWEST_ROWS / rows), _GREATEST_SHARE)
    return min(share, MOST_ROWS / rows)


def _limits(keys: np.ndarray, strata: np.ndarray, share: float, group: Collective) -> np.ndarray:
    """Return for each row the key below which it is marked.

    Chance could leave a small stratum on one side. So its keys are counted, and it gives at least
    one, and never all.
    """
    names, of_row, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    by_stratum = np.split(keys[np.argsort(of_row, kind="stable")], np.cumsum(sizes)[:-1])
    own = {
        int(name): smallest_hashes([each], _COUNTED_KEYS)
        for name, each in zip(names, by_stratum, strict=False)
    }

    def limits_of(ranks: list[dict[int, np.ndarray]]) -> dict[int, int]:
        limits = {}
        for name in set().union(*ranks):
            found = smallest_hashes([each[name] for each in ranks if name in each], _COUNTED_KEYS)
            limits[name] = int(share * 2.0**64)
            if len(found) < _COUNTED_KEYS:
                limits[name] = int(found[min(max(round(share * len(found)), 1), len(found) - 1)])
        return limits

    limits = group.combine(own, limits_of)
    return np.array([limits[name] for name in own], np.uint64)[of_row]


def _hashes(dataset: Dataset, selection: Selection) -> np.ndarray:
    """Return two columns: a hash of each row's features or group, and one of its labels."""
    labels = names_in(selection.labels)
    pieces = [np.empty((0, 2), np.uint64)]
    for batch in identity.in_large_batches(dataset):
        features = identity.features_and_labels(batch, selection)
        targets = {name: features.pop(name) for name in labels}
        if selection.group is not None:
            features = {"group": batch.column(selection.group)}
        both = [row_hashes.of_rows(each).detailed for each in (features, targets)]
        pieces.append(np.column_stack(both))
    return np.concatenate(pieces)
