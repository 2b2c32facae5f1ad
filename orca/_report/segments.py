"""Numbers the values of a report's ``by`` column, in the same way on all ranks."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orca._arrow import arrays
from orca._arrow.encoding import counts, values
from orca._arrow.encoding.counts import Counts
from orca._arrow.selection import names_in
from orca._arrow.table_stats import STRUCTURE_KEY
from orca._batches.feeds.dataset import Dataset
from orca._parallel.collective import Collective
from orca.errors import DataError

MOST_SEGMENTS = 1000
# The column that holds the number of each row's segment.
SEGMENT_IDS = "<segment ids>"


def number(dataset: Dataset, name: str, used: list[str], collective: Collective) -> list[Any]:
    """Add a column of segment ids, and return the segments' values: sorted, and None last.

    The column ``name`` itself is dropped, unless it is among the ``used`` or is a shard's x or y.
    """
    found = collective.combine(_distinct(dataset, name), lambda ranks: _sorted(name, ranks))

    def with_ids(batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        notes = batch.schema.metadata or {}
        x_and_y = names_in(json.loads(notes.get(STRUCTURE_KEY, b"null")))
        column = columns[name] if name in (*used, *x_and_y) else columns.pop(name)
        if values.is_empty(column):
            ids = arrays.from_numpy(np.full(len(column), len(found), np.int32))
        else:
            ids = pc.index_in(values.plain(column).cast(found.type), found).fill_null(len(found))
        columns[SEGMENT_IDS] = ids
        return pa.record_batch(list(columns.values()), list(columns), metadata=notes)

    dataset.change(with_ids)
    return [*arrays.to_objects(found), None]


def _distinct(dataset: Dataset, name: str) -> list[Counts]:
    """Return the counts of this rank's values, if it has any. Raise once they are too many."""
    found: list[Counts] = []
    for batch in dataset.read():
        column = batch.column(name)
        if values.family(column.type) not in (*values.SCALARS, "null"):
            raise DataError(
                f"by={name!r} is of type {column.type}. It takes a column with one value a row, "
                "such as text, a number or a date."
            )
        if not values.is_empty(column):
            found = [_merged(name, [*found, counts.count(column)])]
    return found


def _sorted(name: str, ranks: list[list[Counts]]) -> pa.Array:
    pieces = [piece for rank in ranks for piece in rank]
    return _merged(name, pieces).column(0).sort() if pieces else pa.nulls(0)


def _merged(name: str, pieces: list[Counts]) -> Counts:
    merged = counts.merge(name, pieces)
    if merged.num_rows > MOST_SEGMENTS:
        raise DataError(
            f"by={name!r} has more than {MOST_SEGMENTS:,} distinct values, which is the limit of "
            "a report. Group them in a new column first, such as times by month."
        )
    return merged
