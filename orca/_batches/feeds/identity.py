"""Fingerprints a table regardless of order, partitions and workers, and samples its rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, batches, row_hashes
from orca._arrow.selection import Selection, names_in
from orca._batches.feeds.dataset import Dataset
from orca._parallel.collective import Collective

# The rows that are sampled from each fit. There are fewer if the rows are large.
_SAMPLE_ROWS = 1024
_FEWEST_SAMPLE_ROWS = 64
_SAMPLE_BYTES = 4 << 20
# The limit for the samples of all fits together.
_MOST_SAMPLE_ROWS = 4096


def columns_of(batch: pa.RecordBatch, selection: Selection) -> dict[str, pa.Array]:
    """Return each column under its own name, also those that came packed into one."""
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    for name, members in selection.packed.items():
        items = columns.pop(name).flatten()
        row_starts = np.arange(batch.num_rows) * len(members)
        for place, member in enumerate(members):
            columns[member] = items.take(arrays.from_numpy(row_starts + place))
    return columns


def features_and_labels(batch: pa.RecordBatch, selection: Selection) -> dict[str, pa.Array]:
    """Return the features and the labels, which decide whether two rows are the same."""
    columns = columns_of(batch, selection)
    wanted = set(names_in([selection.features, selection.labels]))
    for name in set(selection.extra_columns) - wanted:
        del columns[name]
    return columns


def in_large_batches(dataset: Dataset) -> Iterator[pa.RecordBatch]:
    """Yield a dataset's rows in batches that are worth a pass over each column."""
    return filter(len, batches.gathered(dataset.read(), dataset.working_memory // 2))


def fingerprint(dataset: Dataset, selection: Selection, collective: Collective) -> str:
    """Return a row count and a checksum that identify the rows. All ranks call this together."""
    total = 0
    for batch in in_large_batches(dataset):
        total += int(row_hashes.of_rows(columns_of(batch, selection)).detailed.sum())
    total = collective.combine(total, sum)
    rows = collective.combine(dataset.rows, sum)
    return f"{rows} rows, {total % 2**64:016x}"


def sample_rows(dataset: Dataset, collective: Collective) -> tuple[list[pa.RecordBatch], float]:
    """Return evenly spaced rows of this rank, and how many rows each of them stands for."""
    if not dataset.rows:
        return [], 0.0
    first = next(batch for batch in dataset.read() if batch.num_rows)
    affordable = _SAMPLE_BYTES * first.num_rows // max(first.nbytes, 1)
    wanted = min(_SAMPLE_ROWS, max(affordable, _FEWEST_SAMPLE_ROWS)) // collective.size
    count = min(max(wanted, 1), dataset.rows)
    places = np.arange(count) * dataset.rows // count

    pieces = []
    start = 0
    for chunk in dataset.chunks:
        inside = places[(places >= start) & (places < start + chunk.rows)]
        if len(inside):
            pieces.append(chunk.read().take(arrays.from_numpy(inside - start)))
        start += chunk.rows
    return list(batches.gathered(pieces, _SAMPLE_BYTES)), dataset.rows / count


class LastTime(NamedTuple):
    """The latest time of some rows, as ``Axis.amount`` gives it."""

    column: str
    holds: str
    amount: int | float


@dataclass(frozen=True)
class RowSample:
    """The hashes of a sample of rows, each with the number of rows that it stands for."""

    rows_by_hash: dict[int, float] = field(default_factory=dict)
    # Known only if all the rows were cut in time, by one column.
    last: LastTime | None = None

    def scaled(self, share: float) -> "RowSample":
        """Return the sample with each row count multiplied by ``share``."""
        return RowSample({key: rows * share for key, rows in self.rows_by_hash.items()}, self.last)

    def merged(self, other: "RowSample") -> "RowSample":
        """Return a sample of the rows of both. A row that is in both counts once."""
        merged = dict(self.rows_by_hash)
        for key, rows in other.rows_by_hash.items():
            merged[key] = max(rows, merged.get(key, 0.0))
        if len(merged) > _MOST_SAMPLE_ROWS:
            merged = {key: 2 * merged[key] for key in sorted(merged)[::2]}
        return RowSample(merged, self._last_with(other))

    def _last_with(self, other: "RowSample") -> LastTime | None:
        if RowSample() in (self, other):
            return self.last or other.last
        if self.last and other.last and self.last[:2] == other.last[:2]:
            return max(self.last, other.last)
        return None

    def hashes(self) -> np.ndarray:
        """Return the hashes as an array."""
        return np.fromiter(self.rows_by_hash, np.uint64, len(self.rows_by_hash))

    def to_state(self) -> dict[str, Any]:
        """Return the sample as plain data for a checkpoint."""
        state = {"hashes": self.hashes(), "rows": np.array(list(self.rows_by_hash.values()))}
        return state if self.last is None else {**state, "last": list(self.last)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "RowSample":
        """Read what ``to_state`` returned."""
        rows_by_hash = dict(zip(state["hashes"].tolist(), state["rows"].tolist(), strict=True))
        return cls(rows_by_hash, LastTime(*state["last"]) if "last" in state else None)
