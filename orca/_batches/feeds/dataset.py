"""Holds a worker's rows, independently of any model or batch size."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, batches
from orca._arrow.digest import Digest
from orca._arrow.table_stats import TableStats
from orca._arrow.transport.store import Chunk, RowStore
from orca._parallel.collective import Collective


@dataclass
class Dataset:
    """One rank's rows, in order, as Arrow batches."""

    store: RowStore
    chunks: list[Chunk]
    moving_seconds: float

    @property
    def rows(self) -> int:
        """The number of rows on this rank."""
        return sum(chunk.rows for chunk in self.chunks)

    @property
    def working_memory(self) -> int:
        """How many bytes of rows, or of counts, to work on at once. The work takes far more."""
        return min(max(self.store.budget // 32, 1 << 20), 32 << 20)

    def add(self, batch: pa.RecordBatch) -> None:
        """Append a batch of rows."""
        self.chunks += map(self.store.keep, batches.split(batch))

    def change(
        self, function: Callable[[pa.RecordBatch], pa.RecordBatch], added_bytes: int = 0
    ) -> None:
        """Replace each batch by the result of ``function``, which adds so many bytes to a row."""
        earlier = Dataset(self.store, self.chunks, 0.0)
        self.chunks = []
        for batch in batches.gathered(earlier.consume(), self.working_memory // 2):
            step = max(self.working_memory // added_bytes if added_bytes else len(batch), 1)
            for start in range(0, len(batch), step):
                self.add(function(batch.slice(start, step)))

    def add_column(self, name: str, values: np.ndarray) -> None:
        """Append a column, given its values for all of this rank's rows in order."""
        done = 0

        def with_column(batch: pa.RecordBatch) -> pa.RecordBatch:
            nonlocal done
            done += batch.num_rows
            columns = [*batch.columns, arrays.from_numpy(values[done - batch.num_rows : done])]
            names = [*batch.schema.names, name]
            return pa.record_batch(columns, names, metadata=batch.schema.metadata)

        self.change(with_column)

    def read(self) -> Iterator[pa.RecordBatch]:
        """Yield the rows."""
        return (chunk.read() for chunk in self.chunks)

    def consume(self) -> Iterator[pa.RecordBatch]:
        """Yield the rows and free each batch after it, so that none is in memory twice."""
        for chunk in self.chunks:
            yield chunk.read()
            chunk.free()

    def admit(self, own: TableStats, collective: Collective) -> tuple[TableStats, list[int]]:
        """Drop the rows to be skipped. Return all ranks' statistics, and each rank's row count."""
        arrived = self.chunks
        self.chunks = []
        for chunk in arrived:
            batch, mask = own.admit(chunk.read())
            if mask is not None:
                chunk.free()
            if batch.num_rows:
                self.chunks.append(chunk if mask is None else self.store.keep(batch))
        return collective.combine(own.findings(), _merge)

    def fingerprint(self, collective: Collective) -> int:
        """Return a checksum of all ranks' rows."""
        digest = Digest()
        for batch in self.read():
            digest.update(batch)
        return collective.combine(digest.value(), lambda each: zlib.crc32(repr(each).encode()))

    def exchange(self, collective: Collective, moves: list[tuple[int, int, int]]) -> None:
        """Send and receive rows as each ``(sender, receiver, rows)`` says."""
        for sender, receiver, rows in moves:
            if sender == collective.rank:
                for batch in self._take_tail(rows):
                    collective.send(batches.to_bytes(batch), receiver)
            elif receiver == collective.rank:
                while rows:
                    batch = batches.from_bytes(collective.receive(sender))
                    self.chunks.append(self.store.keep(batch))
                    rows -= batch.num_rows

    def _take_tail(self, rows: int) -> Iterator[pa.RecordBatch]:
        """Remove the last ``rows`` rows, and yield them in order."""
        tail: list[Chunk] = []
        while rows > 0:
            tail.append(self.chunks.pop())
            rows -= tail[-1].rows
        for chunk in reversed(tail):
            batch = chunk.read()
            chunk.free()
            if rows < 0:
                self.chunks.append(self.store.keep(batch[:-rows]))
                batch = batch[-rows:]
                rows = 0
            yield batch


def _merge(all_stats: list[TableStats]) -> tuple[TableStats, list[int]]:
    counts = [table_stats.rows for table_stats in all_stats]
    for table_stats in all_stats[1:]:
        all_stats[0].merge(table_stats)
    return all_stats[0], counts
