"""Draws a sample that depends only on the rows, and not on their order or on who holds them."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, batches, hashing
from orca._parallel.collective import Collective

Read = Callable[[], Iterable[pa.RecordBatch]]
# Some of the sample's rows: their hashes, and the rows as an Arrow stream.
_Piece = tuple[np.ndarray, bytes]
_NO_HASHES = np.zeros(0, np.uint64)


def sample(read: Read, size: int, collective: Collective) -> pa.RecordBatch:
    """Return on all ranks the same ``size`` of their rows, or all if there are fewer, shuffled.

    ``read()`` yields this rank's rows, in the same batches each time.
    """
    hashes = [_hashes(batch) for batch in read()]
    chosen = _choose(np.concatenate([_NO_HASHES, *hashes]), size, collective)
    missing = chosen
    pieces: list[_Piece] = []
    for batch, own in zip(read(), hashes, strict=True):
        found, rows, _ = np.intersect1d(own, missing, return_indices=True)
        if len(found):
            missing = np.setdiff1d(missing, found)
            pieces.append((found, batches.to_bytes(batch.take(rows)).to_pybytes()))
    return batches.from_bytes(collective.combine(pieces, lambda ranks: _joined(ranks, chosen)))


def _hashes(batch: pa.RecordBatch) -> np.ndarray:
    return hashing.of_rows(dict(zip(batch.schema.names, batch.columns, strict=True)), 0)


def _choose(hashes: np.ndarray, size: int, collective: Collective) -> np.ndarray:
    """Return the hashes of the rows that draw the smallest lots, in the order of their lots.

    Equal rows have one hash, and would be drawn all together or not at all. So each hash goes to
    one rank, which numbers its copies and gives each a lot of its own.
    """
    owners = hashes % np.uint64(collective.size)
    outgoing = [hashes[owners == rank] for rank in range(collective.size)]
    owned = np.sort(np.concatenate(collective.exchange(outgoing)))
    copies = np.arange(len(owned)) - np.searchsorted(owned, owned)
    lots = hashing.mix(owned ^ hashing.mix(copies.astype(np.uint64)))
    drawn = _smallest([np.stack([lots, owned])], size)
    return collective.combine(drawn, lambda ranks: _smallest(ranks, size))[1]


def _smallest(parts: list[np.ndarray], size: int) -> np.ndarray:
    """Join matrices whose first row has lots, and return the columns of the smallest lots."""
    joined = np.hstack(parts)
    return joined[:, np.argsort(joined[0])[:size]]


def _joined(ranks: list[list[_Piece]], chosen: np.ndarray) -> bytes:
    """Return a row for each chosen hash, as an Arrow stream."""
    pieces = [piece for rank in ranks for piece in rank]
    hashes = np.concatenate([found for found, _ in pieces])
    order = np.argsort(hashes)
    rows = order[np.searchsorted(hashes[order], chosen)]
    tables = [pa.Table.from_batches([batches.from_bytes(content)]) for _, content in pieces]
    table = pa.concat_tables(tables, promote_options="permissive").take(rows)
    batch = pa.record_batch(list(map(arrays.whole, table.columns)), table.column_names)
    return bytes(batches.to_bytes(batch.replace_schema_metadata(table.schema.metadata)))
