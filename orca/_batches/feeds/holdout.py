"""Holds out a share of the rows for validation, chosen by a hash of their content."""

import collections
import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, batches, hashing, row_hashes
from orca._arrow.selection import Selection, names_in
from orca._arrow.transport.store import RowStore
from orca._batches.feeds import identity
from orca._batches.feeds.dataset import Dataset
from orca._batches.feeds.identity import RowSample
from orca._parallel.collective import Collective
from orca._runtime.log import warn
from orca.errors import DataError

# Rows of a new table may equal rows of an old one by chance. This much beyond that is a leak.
_TOLERATED_LEAK = 0.02
_CHANCE_MARGIN = 1.5
_COUNTED_ROWS = 10_000
# Distinct rows are counted among those with the smallest hashes.
COUNTED_HASHES = 1024
T = TypeVar("T")


@dataclass(frozen=True)
class Split:
    """How an estimator holds rows out, and which rows it has trained on. Checkpoints keep it."""

    # None until a fit first holds rows out.
    seed: int | None = None
    # Which hash decides: "coarse" or "detailed" of ``row_hashes``, or "exact" of ``hashing``.
    hash: str | None = None
    # The zone in which times are read, so that a session in another zone changes nothing.
    zone: str | None = None
    trained: RowSample = field(default_factory=RowSample)

    def having_trained(self, rows: RowSample) -> "Split":
        """Return the split with ``rows`` added to the rows that were trained on."""
        return dataclasses.replace(self, trained=self.trained.merged(rows))

    def to_state(self) -> dict[str, Any]:
        """Return the split as plain data for a checkpoint."""
        return {**vars(self), "trained": self.trained.to_state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Split":
        """Read what ``to_state`` returned."""
        trained = state.get("trained")
        return cls(
            **{**state, "trained": RowSample.from_state(trained) if trained else RowSample()}
        )


@dataclass(frozen=True)
class Holdout:
    """Selects a share of the rows for validation.

    The selection depends on neither partitions nor order, and equal rows stay together.
    """

    share: float
    rule: Split

    def takes(self, batch: pa.RecordBatch, selection: Selection) -> np.ndarray:
        """Return for each row whether it is held out."""
        rule = self.rule
        assert rule.seed is not None
        columns = _deciding_columns(batch, selection)
        if rule.hash == "exact":
            hashes = hashing.of_rows(columns, rule.seed)
        else:
            both = row_hashes.of_rows(columns, rule.zone)
            unseeded = both.detailed if rule.hash == "detailed" else both.coarse
            hashes = hashing.mix(unseeded ^ np.uint64(rule.seed % 2**64))
        return hashes < np.uint64(int(self.share * 2.0**64))

    def split(
        self, dataset: Dataset, selection: Selection, group: Collective
    ) -> tuple[Dataset, Dataset]:
        """Consume a dataset, and return the training rows and the held-out rows."""
        budget = dataset.store.budget
        training = Dataset(RowStore(int(budget * (1 - self.share))), [], dataset.moving_seconds)
        held_out = Dataset(RowStore(int(budget * self.share)), [], dataset.moving_seconds)
        for batch in batches.gathered(dataset.consume(), dataset.working_memory // 2):
            is_held = self.takes(batch, selection)
            training.add(batch.filter(pa.array(~is_held)))
            held_out.add(batch.filter(pa.array(is_held)))
        dataset.store.close()
        held, rows = map(int, group.sum_numbers([held_out.rows, held_out.rows + training.rows]))
        alike = "equal rows" if selection.group is None else "the rows of a group"
        self._check_share(held, rows, group.rank, alike)
        self._refuse_trained_rows(held_out, selection, group)
        return training, held_out

    def _check_share(self, held: int, rows: int, rank: int, alike: str) -> None:
        found = f"validation_data={self.share} holds out {held:,} of {rows:,} rows"
        if held in (0, rows):
            raise DataError(
                f"{found}: there are too few distinct ones, and {alike} stay together. "
                "Pass validation_data as data of its own, or leave it out."
            )
        chance = 4 * math.sqrt(self.share * (1 - self.share) / rows)
        margin = max(chance, min(self.share, 1 - self.share) / 10)
        if rank == 0 and abs(held / rows - self.share) > margin:
            warn(
                f"{found} ({held / rows:.0%}), because {alike} stay together and there are few "
                "distinct ones. For an exact share, split the data yourself and pass both parts."
            )

    def _refuse_trained_rows(
        self, held_out: Dataset, selection: Selection, group: Collective
    ) -> None:
        # Without groups, the held-out rows include every row of the table that equals one of them.
        share = self.share if selection.group is None else 1.0
        if leak := leaked_share(self.rule, held_out, selection, group, share):
            raise DataError(
                f"validation_data={self.share} would hold out rows that this model has trained on "
                f"(about {leak:.0%} of them), so its scores would be too good. Hold out "
                "no more than each earlier fit on these rows did, pass other rows as "
                "validation_data, or start with a new estimator."
            )


def leaked_share(
    split: Split,
    held_out: Dataset,
    selection: Selection,
    group: Collective,
    share: float = 1.0,
    training: Dataset | None = None,
) -> float:
    """Estimate which share of the held-out rows was trained on. It is 0 if chance explains it.

    The held-out rows are the fraction ``share`` of those among which their repeats were found. A
    row that is in ``training`` too is taken to be one that repeats.
    """
    trained = split.trained
    if not trained.rows_by_hash:
        return 0.0
    held = group.combine(held_out.rows, sum)
    sampled = trained.hashes()
    found: set[int] = set()
    # How often some of the held-out rows occur shows how many rows are equal by chance.
    counted: collections.Counter[int] = collections.Counter()
    limit = np.uint64(min(_COUNTED_ROWS / held * 2**64, 2**64 - 1))
    for batch in identity.in_large_batches(held_out):
        hashes = _row_identities(batch, selection, split)
        found.update(sampled[np.isin(sampled, hashes)].tolist())
        counted.update(hashes[hashes <= limit].tolist())
    found = group.combine(found, _union)
    if found and training is not None:
        repeated: set[int] = set()
        for batch in identity.in_large_batches(training):
            hashes = _row_identities(batch, selection, split)
            repeated.update(sampled[np.isin(sampled, hashes)].tolist())
        found -= group.combine(repeated, _union)
    leak = sum(trained.rows_by_hash[key] for key in found) / held
    counts = group.combine(counted, _added).values()
    repeating = sum(count for count in counts if count > 1) / max(sum(counts), 1)
    by_chance = repeating * sum(trained.rows_by_hash.values()) / (held / share)
    return min(leak, 1.0) if leak > _TOLERATED_LEAK + _CHANCE_MARGIN * by_chance else 0.0


def with_zone(split: Split, dataset: Dataset, group: Collective) -> Split:
    """Return a split that reads times in the zone of its first rows that have one."""
    if split.zone is not None or split.trained.rows_by_hash:
        return split
    kinds = dataset.chunks[0].read().schema.types if dataset.chunks else []
    own = set(filter(None, map(arrays.zone_of, kinds)))
    zone = min(group.combine(own, _union), default=None)
    return dataclasses.replace(split, zone=zone)


def with_hash(split: Split, dataset: Dataset, selection: Selection, group: Collective) -> Split:
    """Return a split that uses the coarse hash, unless that would tell too few rows apart."""
    if split.hash is not None:
        return split
    coarse = np.empty(0, np.uint64)
    detailed = np.empty(0, np.uint64)
    for batch in identity.in_large_batches(dataset):
        hashes = row_hashes.of_rows(_deciding_columns(batch, selection), split.zone)
        coarse = smallest_hashes([coarse, hashes.coarse])
        detailed = smallest_hashes([detailed, hashes.detailed])
    coarse_rows = _count_distinct(group.combine(coarse, smallest_hashes))
    detailed_rows = _count_distinct(group.combine(detailed, smallest_hashes))
    return dataclasses.replace(
        split, hash="detailed" if detailed_rows > 2 * coarse_rows else "coarse"
    )


def sample_training_rows(
    split: Split, share: float | None, dataset: Dataset, selection: Selection, group: Collective
) -> RowSample:
    """Return a sample of the rows that are not held out. All ranks call this together."""
    pieces, stands_for = identity.sample_rows(dataset, group)
    rows_by_hash: collections.Counter[int] = collections.Counter()
    for batch in pieces:
        hashes = _row_identities(batch, selection, split)
        if share is not None:
            hashes = hashes[~Holdout(share, split).takes(batch, selection)]
        rows_by_hash.update(hashes.tolist())
    own = collections.Counter({key: count * stands_for for key, count in rows_by_hash.items()})
    return RowSample(dict(group.combine(own, _added)))


def _deciding_columns(batch: pa.RecordBatch, selection: Selection) -> dict[str, pa.Array]:
    if selection.group is not None:
        return {"group": batch.column(selection.group)}
    return identity.features_and_labels(batch, selection)


def _row_identities(batch: pa.RecordBatch, selection: Selection, split: Split) -> np.ndarray:
    """Return a hash of each row. It takes columns by position, so renaming one changes nothing."""
    columns = identity.features_and_labels(batch, selection)
    labels = [name for name in names_in(selection.labels) if name in columns]
    features = [name for name in names_in(selection.features) if name in columns]
    # An encoder's first fit has yet to name its features, which are all the other columns.
    others = [name for name in columns if name not in (*features, *labels)]
    names = [*features, *others, *labels]
    by_place = {str(place): columns[name] for place, name in enumerate(names)}
    return row_hashes.of_rows(by_place, split.zone).detailed


def _added(counters: list[collections.Counter[int]]) -> collections.Counter[int]:
    return sum(counters, collections.Counter())


def _union(sets: list[set[T]]) -> set[T]:
    return set[T]().union(*sets)


def smallest_hashes(hashes: list[np.ndarray]) -> np.ndarray:
    """Return the smallest distinct hashes of several arrays, in order."""
    return np.unique(np.concatenate(hashes))[:COUNTED_HASHES]


def _count_distinct(smallest: np.ndarray) -> float:
    """Estimate the number of distinct hashes from the smallest ones, as hashes are uniform."""
    if len(smallest) < COUNTED_HASHES:
        return len(smallest)
    return COUNTED_HASHES * 2.0**64 / float(smallest[-1])
