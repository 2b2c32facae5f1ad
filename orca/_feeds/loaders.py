"""Batches from a data creator: a dataset that orca splits, or an iterable that the user did."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from orca._distributed.replica import TrainingReplica
from orca._feeds import sharding
from orca._feeds.feed import Counted, Feed, Step, counted, in_step, no_rows
from orca._inputs.calling import Signature
from orca._model import randomness
from orca._protocol import Intake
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


def from_creator(replica: TrainingReplica, creator: Callable[..., Any], intake: Intake) -> Feed:
    """Call a data creator, and return the feed for what it gives."""
    config, sized = replica.operator.config, Signature.of(creator).accepts(2)

    def create(round_: int = 0) -> Any:
        # The same on all ranks, so that a random split or sample in it gives one dataset.
        with randomness.seeded(randomness.derive(replica.seed, randomness.CREATOR, round_)):
            return creator(config, intake.batch_size) if sized else creator(config)

    return from_loader(replica, create(), intake, create)


def from_loader(
    replica: TrainingReplica, made: Any, intake: Intake, again: Callable[[int], Any] | None = None
) -> Feed:
    """Return the feed for a DataLoader, a Dataset or an iterable of batches."""
    if isinstance(made, data.Dataset):
        shuffle = intake.shuffle and not isinstance(made, data.IterableDataset)
        if shuffle and not len(made):  # type: ignore[arg-type]
            raise no_rows("Its dataset is empty.")
        made = data.DataLoader(made, intake.batch_size, shuffle)
    if isinstance(made, data.DataLoader) and not isinstance(made.dataset, data.IterableDataset):
        if replica.settings.split_datasets:
            return SplitDataset(replica, made, intake)
    pair = isinstance(made, tuple) and any(isinstance(each, data.DataLoader) for each in made)
    if pair or not np.iterable(made) or isinstance(made, str | dict | torch.Tensor | np.ndarray):
        raise (NothingCreatedError if made is None else TypeError)(
            "A data creator must return one DataLoader, Dataset or iterable of batches, "
            f"not a {type(made).__name__}."
        )
    return OwnBatches(replica, made, again)


class OwnBatches(Feed):
    """An iterable that holds this rank's batches, however many."""

    def __init__(
        self, replica: TrainingReplica, batches: Any, again: Callable[[int], Any] | None
    ) -> None:
        self._replica, self._batches, self._again = replica, batches, again
        self._used = False
        self.length = replica.collective.combine(
            self.count_batches(), lambda counts: None if None in counts else max(counts)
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

    def steps(self, round_: int, start: int = 0) -> Iterator[Step]:
        """Yield steps for as long as any rank has a batch."""
        ahead = self._replica.settings.accumulate_steps > 1
        steps = in_step(self._replica.collective, counted(self._open(round_)), ahead)
        return itertools.islice(steps, start, None)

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
    """A map-style dataset that every rank has, split among them without padding."""

    def __init__(self, replica: TrainingReplica, loader: Any, intake: Intake) -> None:
        self._replica, self._given = replica, loader
        self._may_shuffle = intake.shuffle
        self._count = len(loader.dataset)
        counts = replica.collective.combine(self._count, lambda each: sorted(set(each)))
        if len(counts) > 1:
            raise DataError(
                f"The creator's dataset has {counts[0]:,} rows on one worker and {counts[-1]:,} on "
                "another. Return the whole dataset on each, as orca splits it; or, to split it "
                "yourself, return iter(loader)."
            )
        self._indices, self._generator = _Indices(), torch.Generator()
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
            self.length, self.rows = len(sizes), sum(totals)
            if not loader.num_workers:  # The random streams of loader processes cannot be saved.
                shape = (self._count, self.length, replica.world_size, intake.shuffle)
                self.fingerprint = randomness.derive(*shape)

    def _schedule(self, rows: int) -> tuple[list[int], list[int], list[int]]:
        replica, batching = self._replica, self._given.batch_sampler
        shares = sharding.shares(rows, replica.world_size, batching.batch_size)
        plan = sharding.schedule(shares, replica.rank, batching.batch_size, batching.drop_last)
        return shares, *plan

    def _draw(self, sampler: Any, round_: int, shuffle: bool) -> Any:
        """Return what a sampler gives in one pass, the same on every rank."""
        seed = randomness.derive(self._replica.seed, randomness.ORDER, round_)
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
                drawn = list(sampler) if self._replica.rank == 0 else None
            return self._replica.collective.broadcast(drawn)
        order = np.arange(self._count)
        return np.random.default_rng(seed).permutation(order) if shuffled and shuffle else order

    def _fetch(self, batches: list[Any], round_: int) -> Iterator[Any]:
        replica, self._indices.batches = self._replica, batches
        seed = randomness.derive(replica.seed, randomness.LOADER, round_, replica.rank)
        self._generator.manual_seed(seed)
        return iter(self._loader)

    def _whole_batches(self, round_: int, shuffle: bool) -> list[Any]:
        """Return every so-manyth of the loader's own batches."""
        given, replica = self._given, self._replica
        if self._by_rows:
            batching = given.batch_sampler
            order, size = self._draw(batching.sampler, round_, shuffle), batching.batch_size
            drawn = [order[start : start + size] for start in range(0, len(order), size)]
            if batching.drop_last and len(order) % size:
                drawn.pop()
        else:
            sampler = given.sampler if given.batch_sampler is None else given.batch_sampler
            drawn = list(self._draw(sampler, round_, shuffle))
        return drawn[replica.rank :: replica.world_size]

    def steps(self, round_: int, start: int = 0) -> Iterator[Step]:
        """Yield the steps of one pass. Together the ranks take the sampler's rows in its order."""
        replica = self._replica
        if not self._by_rows:
            batches = counted(self._fetch(self._whole_batches(round_, self._may_shuffle), round_))
            steps = in_step(replica.collective, batches, replica.settings.accumulate_steps > 1)
            yield from itertools.islice(steps, start, None)
            return
        order = self._draw(self._given.batch_sampler.sampler, round_, self._may_shuffle)
        shares, sizes, totals = self._schedule(len(order))
        if not sizes:
            raise no_rows("Its dataset is empty, or smaller than a batch with drop_last.")
        own = order[replica.rank :: sum(map(bool, shares))]
        ends = list(itertools.accumulate(sizes))
        wanted = [own[e - n : e] if n else order[:2] for e, n in zip(ends, sizes, strict=True)]
        for index, batch in enumerate(self._fetch(wanted[start:], round_), start):
            yield Step(batch, None, sizes[index], totals[index], index == len(sizes) - 1)

    def batches(self) -> Iterator[Counted]:
        """Yield this rank's batches. Taken in turn by rank, they are in the loader's order."""
        return counted(self._fetch(self._whole_batches(0, False), 0))

    def count_batches(self) -> int:
        """Return how many ``batches`` yields."""
        count = len(self._given)
        if self._by_rows and isinstance(self._given.batch_sampler.sampler, data.DistributedSampler):
            batching = self._given.batch_sampler
            count = len(
                data.BatchSampler(range(self._count), batching.batch_size, batching.drop_last)
            )
        return len(range(self._replica.rank, count, self._replica.world_size))
