"""Holds out a share of the rows for validation, chosen by a hash of their content."""

import collections
import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, batches, hashing, row_hashes
from orca._arrow.selection import Selection, names_in
from orca._arrow.table_stats import STRUCTURE_KEY
from orca._arrow.transport.store import RowStore
from orca._batches.feeds import copies, identity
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
_COUNTED_HASHES = 1 << 16
# Two such counts differ if one is this many times the other. Chance gives a fifth of the margin.
_MORE_ROWS = 1.03
_MORE_LABELS = 1.1
T = TypeVar("T")


@dataclass(frozen=True)
class Split:
    """How an estimator holds rows out, and which rows it has trained on. Checkpoints keep it."""

    # None until a fit first holds rows out.
    seed: int | None = None
    # Which hash decides: "coarse" or "detailed" of ``row_hashes``, or "exact" of ``hashing``.
    # "numbered" is the detailed one, with each row's number among those that equal it.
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

    The selection depends on neither partitions nor order. Equal rows stay together, unless the
    rule numbers them.
    """

    share: float
    rule: Split

    def takes(self, batch: pa.RecordBatch, selection: Selection) -> np.ndarray:
        """Return for each row whether it is held out, if it is the first that equals it."""
        rule = self.rule
        assert rule.seed is not None
        columns = _deciding_columns(batch, selection)
        if rule.hash == "exact":
            return self._are_low(hashing.of_rows(columns, rule.seed))
        both = row_hashes.of_rows(columns, rule.zone)
        return self._are_low(self._seeded(both.coarse if rule.hash == "coarse" else both.detailed))

    def _seeded(self, hashes: np.ndarray) -> np.ndarray:
        assert self.rule.seed is not None
        return hashing.mix(hashes ^ np.uint64(self.rule.seed % 2**64))

    def _are_low(self, hashes: np.ndarray) -> np.ndarray:
        return hashes < np.uint64(int(self.share * 2.0**64))

    def _takes_numbered(
        self, dataset: Dataset, selection: Selection, group: Collective
    ) -> np.ndarray:
        """Return for each of this rank's rows whether it is held out, with equal rows apart."""
        pieces = [np.empty((0, 2), np.uint64)]
        for batch in identity.in_large_batches(dataset):
            own = row_hashes.of_rows(_deciding_columns(batch, selection), self.rule.zone)
            # Equal rows may differ in their weights, which then decide their order.
            whole = hashing.of_rows(identity.columns_of(batch, selection), 0)
            pieces.append(np.column_stack([own.detailed, whole]))
        return self._are_low(self._seeded(copies.numbered(np.concatenate(pieces), 1, group)))

    def split(
        self, dataset: Dataset, selection: Selection, group: Collective
    ) -> tuple[Dataset, Dataset]:
        """Consume a dataset, and return the training rows and the held-out rows."""
        budget = dataset.store.budget
        training = Dataset(RowStore(int(budget * (1 - self.share))), [], dataset.moving_seconds)
        held_out = Dataset(RowStore(int(budget * self.share)), [], dataset.moving_seconds)
        numbered = None
        if self.rule.hash == "numbered" and selection.group is None:
            numbered = self._takes_numbered(dataset, selection, group)
        for batch in batches.gathered(dataset.consume(), dataset.working_memory // 2):
            if numbered is None:
                is_held = self.takes(batch, selection)
            else:
                is_held = numbered[training.rows + held_out.rows :][: len(batch)]
            training.add(batch.filter(pa.array(~is_held)))
            held_out.add(batch.filter(pa.array(is_held)))
        dataset.store.close()
        held, rows = map(int, group.sum_numbers([held_out.rows, held_out.rows + training.rows]))
        alike = "equal rows" if selection.group is None else "the rows of a group"
        self._check_share(held, rows, group.rank, alike)
        self._refuse_trained_rows(
            held_out, None if numbered is None else training, selection, group
        )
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
        self, held_out: Dataset, training: Dataset | None, selection: Selection, group: Collective
    ) -> None:
        # Without groups, the table has no other rows that equal a held-out one than those counted.
        share = self.share if selection.group is None else 1.0
        counts_training = training is not None
        leak = leaked_share(self.rule, held_out, selection, group, share, training, counts_training)
        if leak:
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
    counts_training: bool = False,
) -> float:
    """Estimate which share of the held-out rows was trained on. It is 0 if chance explains it.

    The held-out rows are the fraction ``share`` of those among which their repeats were found. A
    row that is in ``training`` too is taken to be one that repeats. With ``counts_training``, the
    repeats in ``training`` also show how many rows are equal by chance.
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
            if counts_training:
                counted.update(hashes[hashes <= limit].tolist())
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
    """Return a split with the coarsest hash that lets rows with one input fall on either side.

    A hash includes the label. If it joined many rows, an input's rows of one class would be held
    out while those of another train, and a model would score worse the more it learns.
    """
    if split.hash is not None:
        return split

    def both_hashes(batch: pa.RecordBatch) -> row_hashes.RowHashes:
        return row_hashes.of_rows(_deciding_columns(batch, selection), split.zone)

    def of_features(batch: pa.RecordBatch) -> list[np.ndarray]:
        columns = identity.features_and_labels(batch, selection)
        structure = json.loads((batch.schema.metadata or {}).get(STRUCTURE_KEY, b"{}"))
        for name in names_in([selection.labels, structure.get("y")]):
            columns.pop(name, None)
        return [row_hashes.of_rows(columns or {"": pa.nulls(len(batch))}, split.zone).detailed]

    coarse, detailed = _count_distinct(dataset, both_hashes, 2, group)
    has_copies = group.combine(dataset.rows, sum) > _MORE_ROWS * detailed
    if has_copies and selection.group is None:
        # Where equal features have several labels, equal rows are repeats and not copies.
        (inputs,) = _count_distinct(dataset, of_features, 1, group)
        if detailed > _MORE_LABELS * inputs:
            return dataclasses.replace(split, hash="numbered")
    return dataclasses.replace(
        split, hash="detailed" if detailed > _MORE_ROWS * coarse else "coarse"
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


def smallest_hashes(hashes: list[np.ndarray], count: int = _COUNTED_HASHES) -> np.ndarray:
    """Return the smallest distinct hashes of several arrays, in order."""
    return np.unique(np.concatenate(hashes))[:count]


def _count_distinct(
    dataset: Dataset,
    hashes_of: Callable[[pa.RecordBatch], Sequence[np.ndarray]],
    kinds: int,
    group: Collective,
) -> list[float]:
    """Estimate how many distinct hashes of each kind the rows have, from the smallest ones."""
    smallest = [np.empty(0, np.uint64)] * kinds
    for batch in identity.in_large_batches(dataset):
        pairs = zip(smallest, hashes_of(batch), strict=True)
        smallest = [smallest_hashes([kept, new]) for kept, new in pairs]
    estimates = []
    for own in smallest:
        found = group.combine(own, smallest_hashes)
        is_exact = len(found) < _COUNTED_HASHES
        estimates.append(len(found) if is_exact else len(found) * 2.0**64 / float(found[-1]))
    return estimates
