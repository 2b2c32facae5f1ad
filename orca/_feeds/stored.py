"""Batches cut by index from a row store: from memory, or window by window from disk."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from orca._columnar import nested
from orca._distributed.replica import TrainingReplica
from orca._feeds import sharding
from orca._feeds.feed import Counted, Feed, Step, counted, in_step, no_rows
from orca._inputs.converter import Converter
from orca._model import randomness
from orca._protocol import Intake
from orca._transport.store import Chunk, RowStore

# So many blocks, from all over the data, are shuffled together in one window.
_BLOCKS_A_WINDOW = 512


class StoredFeed(Feed):
    """This rank's share of rows whose counts all ranks know."""

    def __init__(
        self,
        replica: TrainingReplica,
        converter: Converter,
        store: RowStore,
        chunks: list[Chunk],
        shares: list[int],
        spare: pa.RecordBatch | None,
        intake: Intake,
        fingerprint: int,
    ) -> None:
        self._replica, self._converter, self._intake = replica, converter, intake
        self._store, self._chunks, self._spare = store, chunks, spare
        self._count = shares[replica.rank]
        drop_last = bool(intake.loader_options.get("drop_last"))
        self._sizes, self._totals = sharding.schedule(
            shares, replica.rank, intake.batch_size, drop_last
        )
        if not self._sizes:
            raise no_rows(f"drop_last leaves none of {sum(shares)}; lower batch_size.")
        self.length, self.rows = len(self._sizes), sum(self._totals)
        size = sum(chunk.size for chunk in chunks)
        self._held: list[Any] | None = None
        self._window_steps = len(self._sizes)
        if size <= store.capacity:
            self._held = self._hold(_consume(chunks), self._count)
            store.close()
        else:
            store.spill()
            window_rows = store.budget // 3 * self._count // size
            self._window_steps = max(window_rows // intake.batch_size, 1)
        windows = replica.collective.sum_numbers([self._window_steps])
        order = (intake.batch_size, intake.shuffle, drop_last, int(windows[0]))
        self.fingerprint = randomness.derive(fingerprint, *order)

    def _hold(self, batches: Iterator[pa.RecordBatch], rows: int) -> list[Any]:
        held = self._converter.hold(batches, rows)
        self.label_range = self._converter.label_range(held)
        return held

    def steps(self, round_: int, start: int = 0) -> Iterator[Step]:
        """Yield the steps of one pass from step ``start``."""
        replica, sizes = self._replica, self._sizes
        key = (replica.seed, randomness.ORDER, round_, replica.rank)
        real = [size for size in sizes if size]  # Only the last steps can be empty.
        batches = self._cut(key if self._intake.shuffle else None, real, start)
        for index in range(start, len(sizes)):
            batch, weights = next(batches) if sizes[index] else self._borrow()
            yield Step(batch, weights, sizes[index], self._totals[index], index == len(sizes) - 1)

    def batches(self) -> Iterator[Counted]:
        """Yield this rank's rows in order."""
        size = self._intake.batch_size
        sizes = [min(size, self._count - start) for start in range(0, self._count, size)]
        for (batch, weights), rows in zip(self._cut(None, sizes, 0), sizes, strict=True):
            yield batch, weights, rows

    def count_batches(self) -> int:
        """Return how many ``batches`` yields."""
        return -(-self._count // self._intake.batch_size)

    def _borrow(self) -> tuple[Any, Any]:
        if self._held is not None and self._count:
            held, rows = self._held, min(self._count, 2)
        else:
            sample = self._chunks[0].read()[:2] if self._count else self._spare
            assert sample is not None
            held, rows = self._hold(iter([sample]), sample.num_rows), sample.num_rows
        return next(self._converter.cut(held, np.arange(rows), [rows]))

    def _cut(
        self, key: tuple[int, ...] | None, sizes: list[int], start: int
    ) -> Iterator[tuple[Any, Any]]:
        """Yield batches from number ``start`` on, shuffled by ``key`` if there is one."""
        starts = [0, *itertools.accumulate(sizes)]
        if self._held is not None:
            order = _order(self._count, key, 0)[starts[min(start, len(sizes))] :]
            yield from self._converter.cut(self._held, order, sizes[start:])
            return
        blocks, span = self._blocks(key), self._window_steps
        for first in range(start - start % span, len(sizes), span):
            last, begin = min(first + span, len(sizes)), max(first, start)
            rows = starts[last] - starts[first]
            held = self._hold(self._read(blocks, starts[first], starts[last]), rows)
            order = _order(rows, key, first + 1)[starts[begin] - starts[first] :]
            yield from self._converter.cut(held, order, sizes[begin:last])
            del held  # Before the next window is read.

    def _blocks(self, key: tuple[int, ...] | None) -> np.ndarray:
        """Return the chunk, first row and length of each block, in this pass's order."""
        size = max(self._window_steps * self._intake.batch_size // _BLOCKS_A_WINDOW, 1)
        size = size if key else self._count
        blocks = np.array(
            [
                (index, start, min(size, chunk.rows - start))
                for index, chunk in enumerate(self._chunks)
                for start in range(0, chunk.rows, size)
            ]
        )
        return blocks[_order(len(blocks), key, 0)]

    def _read(self, blocks: np.ndarray, begin: int, end: int) -> Iterator[pa.RecordBatch]:
        ends = np.cumsum(blocks[:, 2])
        for place in range(np.searchsorted(ends, begin, "right"), np.searchsorted(ends, end) + 1):
            index, start, rows = blocks[place].tolist()
            at = int(ends[place]) - rows
            yield self._chunks[index].read()[
                start + max(begin - at, 0) : start + min(end - at, rows)
            ]

    def close(self) -> None:
        """Free the rows."""
        self._held = None
        self._store.close()


def _consume(chunks: list[Chunk]) -> Iterator[pa.RecordBatch]:
    """Free each chunk as it is converted, so that the rows are never in memory twice."""
    for chunk in chunks:
        yield chunk.read()
        chunk.free()


def _order(count: int, key: tuple[int, ...] | None, window: int) -> np.ndarray:
    order = np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)
    if key is not None:
        np.random.default_rng(randomness.derive(*key, window)).shuffle(order)
    return order


class LoadedShards(StoredFeed, Dataset[Any]):
    """Stored rows behind a DataLoader, for a config that sets any of its keywords."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.fingerprint = self.length = None
        if self._held is None or self._intake.selection.weight:
            raise ValueError(
                f"The config keys {sorted(self._intake.loader_options)} need a DataLoader, which "
                "works neither with weight_col nor on rows that exceed worker_memory."
            )

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < self._count:
            raise IndexError(f"A sampler gave {index}, but this worker has {self._count} rows.")
        batch, _ = next(self._converter.cut(self._held or [], np.array([index]), [1]))
        return nested.apply(lambda leaf: leaf if leaf is None else leaf[0], batch)

    def steps(self, round_: int, start: int = 0) -> Iterator[Step]:
        """Yield the loader's batches. Its samplers index this worker's own rows."""
        replica, options = self._replica, dict(self._intake.loader_options)
        if options.get("batch_sampler") is None:
            options["batch_size"] = self._intake.batch_size
            options["shuffle"] = self._intake.shuffle and options.get("sampler") is None
        options["collate_fn"] = options.get("collate_fn") or _collate
        seed = randomness.derive(replica.seed, randomness.LOADER, round_, replica.rank)
        generator = torch.Generator().manual_seed(seed)
        loader: Any = DataLoader(self, generator=generator, **options) if self._count else []
        steps = in_step(replica.collective, counted(loader), replica.settings.accumulate_steps > 1)
        return itertools.islice(steps, start, None)


def _collate(rows: Sequence[Any]) -> Any:
    return nested.apply(
        lambda *leaves: None if leaves[0] is None else default_collate(list(leaves)), *rows
    )
