"""Cuts each entity's items into the blocks that the recommender trains on.

A block is one row, and each event is in one block. The network is causal, so one pass over a block
predicts each of its items from those before it.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.encoding import values
from orca.errors import DataError
from orca.events._chunks import Chunk, share_of
from orca.events._recommend.leaks import Sample, Sampler, event_hashes

ITEMS = "items"
# The label of a place in a block whose item is not to be predicted.
NO_TARGET = -1


def has_item(item: str, chunk: Chunk) -> np.ndarray:
    """Return whether each event has an item. Raise for items that no vocabulary tells apart."""
    column = chunk.columns[item]
    has_fractions = pa.types.is_decimal(column.type) and column.type.scale > 0
    if has_fractions and (np.abs(arrays.to_dense(column, ())) >= 2**53).any():
        raise DataError(
            f"Column {item!r} is of type {column.type}, which is read as floats, and those would "
            "round its long ids. Cast it to integers or to text."
        )
    is_valid: np.ndarray = values.plain(column).is_valid().to_numpy(zero_copy_only=False)
    return is_valid


@dataclass(frozen=True)
class Census:
    """Counts some training events, and keeps a sample of their hashes."""

    events: int
    blocks: int
    targets: int
    samples: list[Sample]

    @classmethod
    def merged(cls, parts: list["Census"]) -> "Census":
        """Add up the chunks."""
        return cls(
            sum(each.events for each in parts),
            sum(each.blocks for each in parts),
            sum(each.targets for each in parts),
            [sample for each in parts for sample in each.samples],
        )


@dataclass(frozen=True)
class Blocks:
    """Makes the blocks of a chunk, with at most ``size`` events each."""

    item: str
    size: int
    scale: pa.DataType

    def _cut(self, chunk: Chunk) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the events that have an item, each block's size, and each event's label.

        The label is the place in the block of the last event that is strictly earlier. So the
        items of one basket are not predicted from each other.
        """
        events = np.flatnonzero(has_item(self.item, chunk))
        owners = chunk.owners[events]
        positions = np.arange(len(events))
        # Counted from an entity's end, so that its latest block is a whole one.
        from_end = np.searchsorted(owners, owners, "right") - positions
        starts_block = (from_end % self.size == 0) | (np.diff(owners, prepend=-1) != 0)
        ticks = chunk.ticks[events]
        starts_moment = starts_block | (ticks != np.roll(ticks, 1))
        block_start = np.maximum.accumulate(positions * starts_block)
        moment_start = np.maximum.accumulate(positions * starts_moment)
        sizes = np.diff(np.flatnonzero(starts_block), append=len(events))
        return events, sizes, moment_start - block_start - 1

    def census(self, sampler: Sampler, chunk: Chunk) -> Census:
        """Count a chunk, and sample its events."""
        events, sizes, labels = self._cut(chunk)
        targets = int((labels != NO_TARGET).sum())
        return Census(len(events), len(sizes), targets, [sampler.of_training(chunk)])

    def rows(self, held_share: float, for_validation: bool, chunk: Chunk) -> list[pa.Array]:
        """Return the items and the labels, for training or for the held-out share of the targets.

        With no share held out, both have all targets.
        """
        events, sizes, labels = self._cut(chunk)
        if held_share:
            is_held = share_of(event_hashes(chunk, self.item, self.scale)[events]) < held_share
            labels = np.where(is_held == for_validation, labels, NO_TARGET)
        padded = np.full((len(sizes), self.size), NO_TARGET, np.int32)
        padded[np.arange(self.size) < sizes[:, None]] = labels
        columns = [
            arrays.lists_of(chunk.columns[self.item].take(events), sizes),
            arrays.from_numpy(padded),
        ]
        if not for_validation:  # Training counts the items of blocks without a target too.
            return columns
        has_target = pa.array((padded != NO_TARGET).any(1))
        return [each.filter(has_target) for each in columns]
