"""Stores the rows that a worker receives: in memory, or on local disk once over a budget."""

import contextlib
import ctypes
import mmap
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import IO

import pyarrow as pa

from orca._arrow import batches
from orca.errors import ClusterError

# A partition, and the attempt of the Spark task that sent it.
Origin = tuple[int, int]
_OWN_MAPPING_BYTES = 64 << 10


class Chunk:
    """One serialised batch of a RowStore, held in memory or in the spill file."""

    def __init__(self, store: "RowStore", content: bytes | mmap.mmap, rows: int) -> None:
        self._store = store
        self.content: bytes | mmap.mmap | None = content
        self.size = len(content)
        self.offset = 0
        self.rows = rows

    def read(self) -> pa.RecordBatch:
        """Return the batch, without copying it."""
        return batches.from_bytes(self.buffer())

    def buffer(self) -> pa.Buffer:
        """Return its bytes, without copying them."""
        content = self.content
        if content is None:
            return self._store.mapped(self.offset, self.size)
        return pa.py_buffer(content)

    def free(self) -> None:
        """Release the batch. Its memory is freed when the last view of it is gone."""
        self.content = None
        self.size = 0


class RowStore:
    """Stores batches that arrive on several threads, and returns them in partition order."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        # The rest of the budget is for the shuffled order and for rows in transit.
        self.capacity = budget * 3 // 5
        self.received = 0
        self._lock = threading.RLock()
        self._streams: dict[Origin, list[Chunk]] = defaultdict(list)
        self._in_memory: list[Chunk] = []
        self._held = 0
        self._file: IO[bytes] | None = None
        self._written = 0
        self._map = pa.py_buffer(b"")

    def add(self, origin: Origin, batch: pa.RecordBatch) -> None:
        """Keep the next batch of a stream."""
        chunk = self.keep(batch)
        with self._lock:
            self._streams[origin].append(chunk)
            self.received += chunk.rows

    def keep(self, batch: pa.RecordBatch) -> Chunk:
        """Copy a batch into the store."""
        chunk = Chunk(self, _copy(batch), batch.num_rows)
        with self._lock:
            self._in_memory.append(chunk)
            self._held += chunk.size
            if self._held > self.capacity:
                self._held = sum(each.size for each in self._in_memory)
            if self._file is not None or self._held > self.capacity:
                self.spill()
        return chunk

    def of(self, origin: Origin) -> list[Chunk]:
        """Return the chunks received so far from one task attempt. Call it before ``seal``."""
        with self._lock:
            return list(self._streams.get(origin, ()))

    def seal(self, winners: Iterable[Origin]) -> list[Chunk]:
        """Return the chunks of the attempts that Spark accepted, and drop all others."""
        with self._lock:
            kept = [chunk for origin in sorted(winners) for chunk in self._streams.pop(origin, [])]
            for stream in self._streams.values():
                for chunk in stream:
                    chunk.free()
            self._streams.clear()
        return kept

    def spill(self) -> None:
        """Move all rows to disk."""
        with self._lock:
            try:
                if self._file is None:
                    # It has no name, so it goes with the process, however that ends.
                    self._file = tempfile.TemporaryFile(prefix="orca-rows-", buffering=0)  # noqa: SIM115
                for chunk in self._in_memory:
                    if chunk.content is not None:
                        self._write(self._file.fileno(), chunk)
            except OSError as error:
                raise ClusterError(
                    f"A worker's rows exceed its memory of {self.budget:,} bytes and cannot be "
                    f"written to {tempfile.gettempdir()}: {error.strerror}. Free space there, set "
                    "TMPDIR on the workers to a larger disk, raise worker_memory or add workers."
                ) from None
            self._in_memory = []
            self._held = 0

    def _write(self, descriptor: int, chunk: Chunk) -> None:
        # Written rather than mapped: a full disk is then an error instead of a bus error.
        view = memoryview(chunk.content or b"")
        done = 0
        while done < chunk.size:
            done += os.pwrite(descriptor, view[done:], self._written + done)
        chunk.offset = self._written
        chunk.content = None
        self._written += -(-chunk.size // 64) * 64

    def mapped(self, offset: int, size: int) -> pa.Buffer:
        """Return a part of the spill file."""
        with self._lock:
            if offset + size > self._map.size and self._file is not None:
                self._map = pa.py_buffer(mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ))
            return self._map.slice(offset, size)

    def close(self) -> None:
        """Free the memory and the disk."""
        with self._lock:
            self.seal([])
            for chunk in self._in_memory:
                chunk.free()
            self._in_memory = []
            self._map = pa.py_buffer(b"")
            if self._file is not None:
                self._file.close()


def _copy(batch: pa.RecordBatch) -> bytes | mmap.mmap:
    if batch.nbytes < _OWN_MAPPING_BYTES:
        return batches.to_bytes(batch).to_pybytes()
    # A mapping of its own goes back to the system when freed, which malloc does not promise.
    counter = pa.MockOutputStream()
    batches.write(batch, counter)
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)
    content = mmap.mmap(-1, counter.size(), flags=flags)
    batches.write(batch, pa.FixedSizeBufferWriter(pa.py_buffer(content)))
    return content


def trim_memory() -> None:
    """Return to the operating system the freed memory that the allocators still hold."""
    pa.default_memory_pool().release_unused()
    with contextlib.suppress(AttributeError, OSError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
