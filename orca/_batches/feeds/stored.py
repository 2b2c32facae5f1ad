"""Feeds batches taken by index from a Dataset: in memory, or window by window from disk."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils import data

from orca._arrow import batches, nested
from orca._arrow.encoding.histogram import Histogram
from orca._arrow.selection import Selection
from orca._batches import ahead
from orca._batches.binding import Binding, Rules
from orca._batches.converter import BatchExtras, Converter, Held, require_digits
from orca._batches.device import room_on
from orca._batches.feeds import sharding
from orca._batches.feeds.cached import CachedDataset, Prepared
from orca._batches.feeds.dataset import Dataset
from orca._batches.feeds.feed import (
    BatchOptions,
    Counted,
    Feed,
    FeedBatch,
    Rank,
    counted,
    in_step,
    no_rows,
)
from orca._batches.masking import Draw
from orca._batches.schema import Schema
from orca._parallel.collective import Collective
from orca._runtime import randomness

# This many blocks, from all over the data, are shuffled together in one window.
_BLOCKS_A_WINDOW = 512


def feed_of(
    dataset: Dataset,
    prepared: Prepared,
    rules: Rules,
    known: Schema,
    rank: Rank,
    batching: BatchOptions,
    cached: CachedDataset | None = None,
) -> Feed:
    """Settle the schema of prepared rows, and return their feed.

    ``cached`` is the cache that the rows came from, if any. It may hold their tensors too.
    """
    rules = dataclasses.replace(rules, handle_invalid=prepared.handle_invalid)
    binding = Binding(rules, prepared.selection, prepared.table_stats)
    schema = binding.settle(known, dataset.read, lambda fit: rank.collective.combine(fit, all))
    converter = Converter(schema, binding, batching.batch_size, batching.role)
    if batching.role == "train":
        _require_label_digits(converter, dataset, rank.collective)
    feed = StoredFeed(dataset, converter, prepared, rank, batching, cached)
    feed.schema = schema
    if set(batching.loader_options) - {"drop_last"}:
        return LoadedShards(feed, rank, batching, prepared.selection)
    return feed


def _require_label_digits(converter: Converter, dataset: Dataset, group: Collective) -> None:
    """Raise if the loss would get labels that float32 has rounded by much of their spread."""
    first = list(itertools.islice(dataset.read(), 1))
    suspects = converter.coarse_labels(first[0]) if first else []
    # The first rows may lie close together by chance, so decide on all the rows.
    for name in group.combine(suspects, lambda ranks: sorted(set().union(*ranks))):
        own = converter.label_histogram(name, dataset.read())
        whole = group.combine(own, lambda ranks: functools.reduce(Histogram.merged, ranks))
        require_digits(name, whole)


class StoredFeed(Feed):
    """A feed for this rank's stored rows, where every rank's row count is known.

    It consumes its dataset.
    """

    def __init__(
        self,
        dataset: Dataset,
        converter: Converter,
        prepared: Prepared,
        rank: Rank,
        batching: BatchOptions,
        cached: CachedDataset | None,
    ) -> None:
        shares = prepared.shares
        fingerprint = prepared.fingerprint
        self._dataset = dataset
        self._converter = converter
        self._rank = rank
        self._batching = batching
        self.count = shares[rank.number]
        self.moving_seconds = dataset.moving_seconds
        self.labels = prepared.labels
        if not min(shares):  # A rank without rows needs some to borrow.
            lent = b"" if rank.number else batches.to_bytes(next(dataset.read())[:2]).to_pybytes()
            self._spare = batches.from_bytes(rank.collective.broadcast(lent))
        drop_last = bool(batching.loader_options.get("drop_last"))
        self._sizes, self._totals = sharding.schedule(
            shares, rank.number, batching.batch_size, drop_last, batching.step_rows
        )
        if not self._sizes:
            raise no_rows(f"drop_last leaves none of {sum(shares)}; lower batch_size.")
        self.length = len(self._sizes)
        self.rows = sum(self._totals)
        store = dataset.store
        size = sum(chunk.size for chunk in dataset.chunks)
        # All the rows, converted, if they fit in memory.
        self.held: Held | None = None
        self._window_steps = len(self._sizes)
        if size <= store.capacity:
            if cached is None or not self.count:
                self.held = self._hold(dataset.consume(), self.count)
            else:
                head = next(dataset.read())[:4096]
                converter.hold([head], head.num_rows)  # The converter checks these for rounding.
                convert = functools.partial(converter.hold, dataset.consume(), self.count)
                self.held = cached.converted(converter.way, convert)
                self.label_range = converter.label_range(self.held or [])
            store.close()
        else:
            store.spill()
            window_rows = store.budget // 3 * self.count // size
            self._window_steps = max(window_rows // batching.batch_size, 1)
        # Unfinished passes may still have processes or a thread running, which close must stop.
        self._passes: weakref.WeakSet[Any] = weakref.WeakSet()
        self._resident = None
        if (
            rank.upload
            and self.held
            and self.count
            and not set(batching.loader_options) - {"drop_last"}
        ):
            device = rank.upload.device
            self._resident = converter.on(device, self.held, room_on(device))
        windows = rank.collective.sum_numbers([self._window_steps])
        order = (batching.batch_size, batching.shuffle, drop_last, int(windows[0]))
        self.is_sorted = converter.by_length is not None
        self.fingerprint = randomness.derive(fingerprint, *order, *[1] * self.is_sorted)

    def _hold(self, pieces: Iterator[pa.RecordBatch], rows: int) -> Held:
        held = self._converter.hold(pieces, rows)
        self.label_range = self._converter.label_range(held)
        return held

    def steps(self, round_: int, start: int = 0) -> Iterator[FeedBatch]:
        """Yield the steps of one pass from step ``start``."""
        rank = self._rank
        sizes = self._sizes
        key = (rank.seed, randomness.ORDER, round_, rank.number)
        real = [size for size in sizes if size]  # Only the last steps can be empty.
        cut = self._cut(key if self._batching.shuffle else None, real, start, round_)
        self._passes.add(cut)
        for index in range(start, len(sizes)):
            batch, extras = next(cut) if sizes[index] else self._borrow()
            yield FeedBatch(
                batch, extras, sizes[index], self._totals[index], index == len(sizes) - 1
            )

    def batches(self) -> Iterator[Counted]:
        """Yield this rank's rows in order."""
        size = self._batching.batch_size
        sizes = [min(size, self.count - start) for start in range(0, self.count, size)]
        self._passes.add(cut := self._cut(None, sizes, 0, None))
        for (batch, extras), rows in zip(cut, sizes, strict=True):
            yield batch, extras, rows

    def count_batches(self) -> int:
        """Return how many ``batches`` yields."""
        return -(-self.count // self._batching.batch_size)

    def row(self, index: int, round_: int) -> Any:
        """Return a batch of a single in-memory row, masked as in pass ``round_``."""
        held = self._masked(self.held or [], round_, 0)
        return next(self._converter.cut(held, np.array([index]), [1]))[0]

    def _masked(self, held: Held, round_: int | None, first_row: int) -> Held:
        """Return the rows with some ids masked as unseen or null, as in pass ``round_``."""
        if round_ is None:
            return held
        rank = self._rank
        ranks = rank.collective.size
        # Rows are assigned to ranks in turn, so this gives their global numbers.
        draw = Draw(_masking_seed(rank.seed, round_), first_row * ranks + rank.number, ranks)
        return self._converter.masked(held, draw)

    def _borrow(self) -> tuple[Any, BatchExtras | None]:
        if self.held is not None and self.count:
            held = self.held
            rows = min(self.count, 2)
        else:
            sample = self._dataset.chunks[0].read()[:2] if self.count else self._spare
            held = self._hold(iter([sample]), sample.num_rows)
            rows = sample.num_rows
        return next(self._converter.cut(held, np.arange(rows), [rows]))

    def _cut(
        self, key: tuple[int, ...] | None, sizes: list[int], start: int, round_: int | None
    ) -> Iterator[tuple[Any, BatchExtras | None]]:
        """Yield batches from number ``start`` on, shuffled by ``key`` if there is one.

        ``round_`` is the number of the pass when ``steps`` calls this, and None for ``batches``.
        """
        starts = [0, *itertools.accumulate(sizes)]
        if self.held is not None:
            order = self._order(self.held, sizes, key, 0)[starts[min(start, len(sizes))] :]
            yield from self._made(self.held, order, sizes[start:], round_, start, 0)
            return
        blocks = self._blocks(key)
        span = self._window_steps
        for first in range(start - start % span, len(sizes), span):
            last = min(first + span, len(sizes))
            begin = max(first, start)
            rows = starts[last] - starts[first]
            held = self._hold(self._read(blocks, starts[first], starts[last]), rows)
            order = self._order(held, sizes[first:last], key, first + 1)
            skipped = starts[begin] - starts[first]
            yield from self._made(
                held, order[skipped:], sizes[begin:last], round_, begin, starts[first]
            )
            del held  # Before the next window is read.

    def _made(
        self,
        held: Held,
        order: np.ndarray,
        sizes: list[int],
        round_: int | None,
        first: int,
        first_row: int,
    ) -> Iterator[tuple[Any, BatchExtras | None]]:
        """Return batches of some rows, built on the GPU, in forks or on a thread if possible."""
        rank = self._rank
        converter = self._converter
        upload = self._rank.upload
        if upload and self._resident:
            resident = self._masked(self._resident, round_, first_row)
            return converter.cut(resident, upload(torch.from_numpy(order)), sizes)
        held = self._masked(held, round_, first_row)
        if rank.preprocess_workers and converter.runs_users_code:
            training = self._batching.role == "train"
            key = rank.seed, randomness.PREPROCESS, training, round_ or 0, rank.number
            made = ahead.cut(converter, held, order, sizes, rank.preprocess_workers, key, first)
        else:
            made = converter.cut(held, order, sizes)
            # The user's code shares the step's random numbers, so it stays on this thread.
            if converter.runs_users_code:
                return made
        return upload.ahead(made) if upload else made

    def _order(
        self, held: Held, sizes: list[int], key: tuple[int, ...] | None, window: int
    ) -> np.ndarray:
        order = _order(sum(sizes) if window else self.count, key, window)
        if (lengths := self._converter.lengths(held)) is None:
            return order
        # Evaluation mixes the lengths too, as num_steps would else see only the shortest rows.
        unshuffled = None if self._batching.role == "train" else 0
        seed = unshuffled if key is None else randomness.derive(*key[:-1], window)
        return sharding.by_length(order[: sum(sizes)], lengths, sizes, len(self._sizes), seed)

    def _blocks(self, key: tuple[int, ...] | None) -> np.ndarray:
        """Return the chunk, first row and length of each block, in this pass's order."""
        size = max(self._window_steps * self._batching.batch_size // _BLOCKS_A_WINDOW, 1)
        size = size if key else self.count
        blocks = np.array(
            [
                (index, start, min(size, chunk.rows - start))
                for index, chunk in enumerate(self._dataset.chunks)
                for start in range(0, chunk.rows, size)
            ]
        )
        return blocks[_order(len(blocks), key, 0)]

    def _read(self, blocks: np.ndarray, begin: int, end: int) -> Iterator[pa.RecordBatch]:
        ends = np.cumsum(blocks[:, 2])
        for place in range(np.searchsorted(ends, begin, "right"), np.searchsorted(ends, end) + 1):
            index, start, rows = blocks[place].tolist()
            at = int(ends[place]) - rows
            yield self._dataset.chunks[index].read()[
                start + max(begin - at, 0) : start + min(end - at, rows)
            ]

    def close(self) -> None:
        """Free the rows."""
        for each in list(self._passes):
            each.close()
        self.held = self._resident = None
        self._dataset.store.close()


@functools.lru_cache(1)  # A DataLoader asks for each row.
def _masking_seed(seed: int, round_: int) -> int:
    return randomness.derive(seed, randomness.ORDER, round_)


def _order(count: int, key: tuple[int, ...] | None, window: int) -> np.ndarray:
    order = np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)
    if key is not None:
        np.random.default_rng(randomness.derive(*key, window)).shuffle(order)
    return order


class LoadedShards(Feed, data.Dataset[Any]):
    """A feed that serves stored rows through a DataLoader, if the config has loader keywords."""

    def __init__(
        self, feed: StoredFeed, rank: Rank, batching: BatchOptions, selection: Selection
    ) -> None:
        has_extras = selection.weight or selection.is_marked
        if feed.held is None or has_extras or feed.is_sorted or rank.preprocess_workers:
            raise ValueError(
                f"The config keys {sorted(batching.loader_options)} need a DataLoader, which "
                "does not work with weight_col, group_by_length, preprocess_workers, from_table, "
                "or rows beyond worker_memory."
            )
        self._feed = feed
        self._rank = rank
        self._batching = batching
        self.rows = feed.rows
        self.label_range = feed.label_range
        self.schema = feed.schema
        self.moving_seconds = feed.moving_seconds
        self.labels = feed.labels
        self._round = 0

    def __len__(self) -> int:
        return self._feed.count

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(f"A sampler gave {index}, but this worker has {len(self)} rows.")
        batch = self._feed.row(index, self._round)
        return nested.apply(lambda leaf: leaf if leaf is None else leaf[0], batch)

    def steps(self, round_: int, start: int = 0) -> Iterator[FeedBatch]:
        """Yield the loader's batches. Its samplers index this worker's own rows."""
        self._round = round_
        rank = self._rank
        options = dict(self._batching.loader_options)
        if options.get("batch_sampler") is None:
            options["batch_size"] = self._batching.batch_size
            options["shuffle"] = self._batching.shuffle and options.get("sampler") is None
        options["collate_fn"] = options.get("collate_fn") or _collate
        if options.get("num_workers"):  # The rows are in this process, and only a fork has them.
            options["multiprocessing_context"] = "fork"
        seed = randomness.derive(rank.seed, randomness.LOADER, round_, rank.number)
        generator = torch.Generator().manual_seed(seed)
        loader = data.DataLoader(self, generator=generator, **options) if len(self) else ()
        return itertools.islice(in_step(rank, counted(loader)), start, None)


def _collate(rows: Sequence[Any]) -> Any:
    return nested.apply(
        lambda *leaves: None if leaves[0] is None else data.default_collate(list(leaves)), *rows
    )
