"""Feeds batches from a data creator: a dataset that orca splits, or a rank's own iterable."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from orca._batches.calling import Signature, count_rows
from orca._batches.feeds import sharding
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
from orca._runtime import randomness
from orca._runtime.log import warn
from orca.errors import DataError

_KEPT_OPTIONS = (
    "collate_fn",
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class NothingCreatedError(TypeError):
    """A data creator returned None."""


def _takes_size(creator: Any) -> bool:
    """Whether a creator's second parameter is for the batch size: it is required, or so named."""
    signature = Signature.of(creator)
    if len(signature.required) >= 2 or len(signature.positional) < 2:
        return signature.accepts(2)
    return bool(re.search("batch|^bs|^b$|^size$|^_$", signature.positional[1].lower()))


def _require_known_size(creator: Any, made: Any) -> None:
    """Raise if it is unclear whether a creator's optional second parameter is the batch size."""
    names = Signature.of(creator).positional
    if len(names) < 2:
        return
    default = inspect.signature(creator).parameters[names[1]].default
    is_batched_loader = isinstance(made, data.DataLoader) and made.batch_size is not None
    if (default is None or type(default) is int) and not is_batched_loader:
        raise TypeError(
            f"The data creator's parameter {names[1]!r} may or may not be the batch size. If it "
            "is, call it batch_size. If not, make it keyword-only."
        )


class CreatorResult:
    """The result of a data creator, as an iterable of batches."""

    def __init__(
        self, made: Any, batching: BatchOptions, again: Callable[[int], Any] | None = None
    ) -> None:
        """``again(round)`` calls the creator once more."""
        if isinstance(made, data.Dataset):
            shuffle = batching.shuffle and not isinstance(made, data.IterableDataset)
            if shuffle and not len(made):  # type: ignore[arg-type]
                raise no_rows("Its dataset is empty.")
            made = data.DataLoader(made, batching.batch_size, shuffle)
        is_loader = isinstance(made, data.DataLoader)
        pair = isinstance(made, tuple) and any(isinstance(each, data.DataLoader) for each in made)
        single = isinstance(made, str | dict | torch.Tensor | np.ndarray)
        self.can_be_split = is_loader and not isinstance(made.dataset, data.IterableDataset)
        if pair or single or not (self.can_be_split or np.iterable(made)):
            raise (NothingCreatedError if made is None else TypeError)(
                "A data creator must return one DataLoader, Dataset or iterable of batches, "
                f"not a {type(made).__name__}."
            )
        self.batches = made
        self.again = again

    def checked(self, batching: BatchOptions, whose: str) -> "CreatorResult":
        """Raise if a loader would train with another ``batch_size`` than the caller passed."""
        if not isinstance(self.batches, data.DataLoader):
            return self
        own = self.batches.batch_size
        if own in (None, batching.batch_size) or not (batching.size_given or batching.step_rows):
            return self
        conflict = (
            f"{whose} DataLoader takes {own} rows at a time, so batch_size={batching.batch_size} "
            "has no effect. Give a Dataset, or a function f(config, batch_size)"
        )
        # Only warn: scores do not depend on the size, and a group that lost a worker must go on.
        if batching.role != "train" or batching.step_rows:
            warn(f"{conflict}.")
            return self
        raise DataError(f"{conflict}, or leave batch_size out.")

    @classmethod
    def by(
        cls, creator: Any, config: dict[str, Any], rank: Rank, batching: BatchOptions
    ) -> "CreatorResult":
        """Call a data creator."""
        sized = _takes_size(creator)

        def create(round_: int) -> Any:
            # The same on all ranks, so that a random split or sample in it gives one dataset.
            with randomness.seeded(randomness.derive(rank.seed, randomness.CREATOR, round_)):
                if sized:
                    return creator(config, batching.batch_size)
                if not batching.size_given:
                    return creator(config)
                own = config | {"batch_size": batching.batch_size}
                made = creator(own)
                written = own.copy()
                written.pop("batch_size", None)
                config.update(written)
                return made

        made = cls(create(0), batching, create)
        if sized:
            return made
        _require_known_size(creator, made.batches)
        return made.checked(batching, "The data creator's")


class OwnBatches(Feed):
    """A feed for an iterable of this rank's own batches, whose number may differ between ranks."""

    def __init__(self, made: CreatorResult, rank: Rank) -> None:
        self._rank = rank
        self._batches = made.batches
        self._again = made.again
        self._used = False
        self.length = rank.collective.combine(
            self.count_batches(), lambda all_: None if None in all_ else max(n or 0 for n in all_)
        )

    def count_batches(self) -> int | None:
        """Return the iterable's length, if it has one."""
        try:
            return len(self._batches)
        except TypeError:
            return None

    def _open(self, round_: int) -> Any:
        if isinstance(self._batches, Iterator) and (self._used or round_) and self._again:
            self._batches = self._again(round_)  # A generator serves for one pass only.
        self._used = True
        if hasattr(sampler := getattr(self._batches, "sampler", None), "set_epoch"):
            sampler.set_epoch(round_)  # type: ignore[union-attr]
        return self._batches

    def steps(self, round_: int, start: int = 0) -> Iterator[FeedBatch]:
        """Yield steps for as long as any rank has a batch."""
        return itertools.islice(in_step(self._rank, counted(self._open(round_))), start, None)

    def batches(self) -> Iterator[Counted]:
        """Yield the user's batches."""
        return counted(self._open(0))


class _Indices:
    """The batches of indices that the loader is to fetch next."""

    def __init__(self) -> None:
        self.batches: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        return (each.tolist() if isinstance(each, np.ndarray) else each for each in self.batches)

    def __len__(self) -> int:
        return len(self.batches)


class SplitDataset(Feed):
    """A feed that splits a map-style dataset, which every rank has, without padding."""

    def __init__(self, loader: Any, rank: Rank, batching: BatchOptions) -> None:
        self._rank = rank
        self._given = loader
        self._may_shuffle = batching.shuffle
        self._step_rows = batching.step_rows if loader.batch_size == batching.batch_size else None
        self._count = len(loader.dataset)
        counts = rank.collective.combine(self._count, lambda each: sorted(set(each)))
        if len(counts) > 1:
            raise DataError(
                f"The creator's dataset has {counts[0]:,} rows on one worker and {counts[-1]:,} on "
                "another. Return the whole dataset on each, as orca splits it; or, to split it "
                "yourself, return iter(loader)."
            )
        self._indices = _Indices()
        self._generator = torch.Generator()
        options = {key: getattr(loader, key) for key in _KEPT_OPTIONS}
        if loader.batch_sampler is None:  # The dataset's items are batches already.
            options |= {"sampler": self._indices, "batch_size": None}
        else:
            options["batch_sampler"] = self._indices
        self._loader = data.DataLoader(loader.dataset, generator=self._generator, **options)
        self._by_rows = type(loader.batch_sampler) is data.BatchSampler
        if self._by_rows:
            sampler = loader.batch_sampler.sampler
            whole = isinstance(sampler, data.DistributedSampler)
            sizes, totals = self._schedule(self._count if whole else len(sampler))[1:]
            self.length = len(sizes)
            self.rows = sum(totals)
            if not loader.num_workers:  # The random streams of loader processes cannot be saved.
                shape = (self._count, self.length, rank.collective.size, batching.shuffle)
                self.fingerprint = randomness.derive(*shape)

    def _schedule(self, rows: int) -> tuple[list[int], list[int], list[int]]:
        rank = self._rank
        batch_sampler = self._given.batch_sampler
        shares = sharding.shares(rows, rank.collective.size, batch_sampler.batch_size)
        plan = sharding.schedule(
            shares, rank.number, batch_sampler.batch_size, batch_sampler.drop_last, self._step_rows
        )
        return shares, *plan

    def _draw(self, sampler: Any, round_: int, shuffle: bool) -> Any:
        """Return what a sampler gives in one pass, the same on every rank."""
        seed = randomness.derive(self._rank.seed, randomness.ORDER, round_)
        plain = type(sampler) is data.RandomSampler and len(sampler) == self._count
        shuffled = plain and not sampler.replacement
        if isinstance(sampler, data.DistributedSampler):
            shuffled = sampler.shuffle
        elif not shuffled and type(sampler) is not data.SequentialSampler:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(round_)
            if isinstance(getattr(sampler, "generator", None), torch.Generator):
                sampler.generator.manual_seed(seed)
            with randomness.seeded(seed):
                drawn = list(sampler) if self._rank.number == 0 else None
            return self._rank.collective.broadcast(drawn)
        order = np.arange(self._count)
        return np.random.default_rng(seed).permutation(order) if shuffled and shuffle else order

    def _fetch(self, batches: list[Any], round_: int) -> Iterator[Any]:
        rank = self._rank
        self._indices.batches = batches
        seed = randomness.derive(rank.seed, randomness.LOADER, round_, rank.number)
        self._generator.manual_seed(seed)
        return iter(self._loader)

    def _whole_batches(self, round_: int, shuffle: bool) -> list[Any]:
        """Return this rank's share of the loader's own batches, which the ranks take in turn."""
        given = self._given
        rank = self._rank
        if self._by_rows:
            batch_sampler = given.batch_sampler
            order = self._draw(batch_sampler.sampler, round_, shuffle)
            size = batch_sampler.batch_size
            drawn = [order[start : start + size] for start in range(0, len(order), size)]
            if batch_sampler.drop_last and len(order) % size:
                drawn.pop()
        else:
            sampler = given.sampler if given.batch_sampler is None else given.batch_sampler
            drawn = list(self._draw(sampler, round_, shuffle))
        return drawn[rank.number :: rank.collective.size]

    def steps(self, round_: int, start: int = 0) -> Iterator[FeedBatch]:
        """Yield the steps of one pass. Together the ranks take the sampler's rows in its order."""
        rank = self._rank
        if not self._by_rows:
            batches = self._counted(self._whole_batches(round_, self._may_shuffle), round_)
            yield from itertools.islice(in_step(rank, batches), start, None)
            return
        order = self._draw(self._given.batch_sampler.sampler, round_, self._may_shuffle)
        shares, sizes, totals = self._schedule(len(order))
        if not sizes:
            raise no_rows("Its dataset is empty, or smaller than a batch with drop_last.")
        own = order[rank.number :: sum(map(bool, shares))]
        ends = list(itertools.accumulate(sizes))
        wanted = [own[e - n : e] if n else order[:2] for e, n in zip(ends, sizes, strict=True)]
        for index, batch in enumerate(self._fetch(wanted[start:], round_), start):
            rows = sizes[index]
            total = totals[index]
            if self._given.collate_fn is not data.default_collate:  # It may leave rows out.
                rows = min(rows, count_rows(batch, rows))
                total = int(rank.collective.sum_numbers([rows])[0])
            if total:
                yield FeedBatch(batch, None, rows, total, index == len(sizes) - 1)

    def _counted(self, wanted: list[Any], round_: int) -> Iterator[Counted]:
        indexed = self._given.batch_sampler is not None
        for batch, indices in zip(self._fetch(wanted, round_), wanted, strict=True):
            if rows := count_rows(batch, len(indices) if indexed else None):
                yield batch, None, rows

    def batches(self) -> Iterator[Counted]:
        """Yield this rank's batches. Taken in turn by rank, they are in the loader's order."""
        return self._counted(self._whole_batches(0, False), 0)

    def count_batches(self) -> int:
        """Return how many ``batches`` yields."""
        count = len(self._given)
        if self._by_rows and isinstance(self._given.batch_sampler.sampler, data.DistributedSampler):
            batch_sampler = self._given.batch_sampler
            count = len(
                data.BatchSampler(
                    range(self._count), batch_sampler.batch_size, batch_sampler.drop_last
                )
            )
        return len(range(self._rank.number, count, self._rank.collective.size))
