"""Gives each value of ``group_col`` the same id on all ranks, without gathering the values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orca._arrow import arrays, batches, hashing
from orca._arrow.encoding import values
from orca._arrow.table_stats import GROUP_IDS, ColumnStats, TableStats
from orca._batches.feeds.dataset import Dataset
from orca._parallel.collective import Collective
from orca.errors import DataError


def number(dataset: Dataset, name: str, table_stats: TableStats, collective: Collective) -> None:
    """Add a column of group ids. An id modulo the number of ranks is the rank that assigned it."""
    pieces = [values.plain(batch.column(name)) for batch in dataset.read()]
    found = {piece.type for piece in pieces}, sum(piece.null_count for piece in pieces)
    kinds, nulls = collective.combine(
        found, lambda ranks: ({k for own, _ in ranks for k in own}, sum(n for _, n in ranks))
    )
    if nulls:
        raise DataError(f"group_col {name!r} has {nulls:,} null(s). Give each row a group.")
    kind = values.common_type(name, kinds)
    if pa.types.is_nested(kind):
        raise DataError(f"group_col {name!r} is of type {kind}. It takes one number or text a row.")
    if pa.types.is_floating(kind) and any(map(pa.types.is_integer, kinds)):
        raise DataError(f"group_col {name!r} is of floats in some rows only. Give it one type.")
    kind = pa.large_string() if pa.types.is_string(kind) else kind
    own = pc.dictionary_encode(_joined([piece.cast(kind) for piece in pieces], kind))
    ids = _ids(own.dictionary, collective)[own.indices.to_numpy()]
    dataset.add_column(GROUP_IDS, ids)
    table_stats.columns[GROUP_IDS] = ColumnStats.of(arrays.from_numpy(np.zeros(1, np.int64)))


def _joined(pieces: list[pa.Array], kind: pa.DataType) -> pa.Array:
    return pa.concat_arrays([pa.nulls(0, kind), *pieces])


def _ids(distinct: pa.Array, collective: Collective) -> np.ndarray:
    """Return an id for each distinct value, assigned by the rank that its hash selects.

    That rank compares the values themselves, so equal hashes do not merge groups.
    """
    size = collective.size
    if size == 1:
        return np.arange(len(distinct))
    owners = hashing.of_values(distinct) % np.uint64(size)
    places = [np.flatnonzero(owners == rank) for rank in range(size)]
    questions = (pa.record_batch([distinct.take(each)], ["value"]) for each in places)
    sent = collective.exchange([batches.to_bytes(each).to_pybytes() for each in questions])
    asked = [batches.from_bytes(each).column(0) for each in sent]
    numbers = pc.dictionary_encode(_joined(asked, distinct.type)).indices.to_numpy()
    given = numbers.astype(np.int64) * size + collective.rank
    answers = collective.exchange(np.split(given, np.cumsum([len(each) for each in asked])[:-1]))
    ids = np.empty(len(distinct), np.int64)
    ids[np.concatenate(places)] = np.concatenate(answers)
    return ids
