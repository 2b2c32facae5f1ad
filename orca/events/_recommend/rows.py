"""Cuts each entity's items into the blocks that the recommender trains on.

A block is one row, and each event is in one block. The network is causal, so one pass over a block
predicts each of its items from those before it.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, hashing
from orca._arrow.encoding import values
from orca.events import _ticks
from orca.events._chunks import Chunk, lists_of, share_of

ITEMS = "items"
# The label of a place in a block whose item is not to be predicted.
NO_TARGET = -1


def event_hashes(chunk: Chunk, item: str, scale: pa.DataType) -> np.ndarray:
    """Return a hash of each event's entity, time and item."""
    ticks = chunk.ticks
    if pa.types.is_timestamp(scale):
        ticks = ticks // (1000 // _ticks.nanoseconds_a_tick(scale))
    parts = {"time": pa.array(ticks), "item": chunk.columns[item]}
    return hashing.mix(hashing.of_rows(parts, 0) ^ chunk.id_hashes[chunk.owners])


@dataclass(frozen=True)
class Census:
    """Counts some training events, and keeps a sample of their hashes."""

    events: int
    blocks: int
    targets: int
    hashes: np.ndarray

    @classmethod
    def merged(cls, parts: list["Census"]) -> "Census":
        """Add up the chunks."""
        return cls(
            sum(each.events for each in parts),
            sum(each.blocks for each in parts),
            sum(each.targets for each in parts),
            np.concatenate([np.zeros(0, np.uint64), *(each.hashes for each in parts)]),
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
        has_item = values.plain(chunk.columns[self.item]).is_valid()
        events = np.flatnonzero(has_item.to_numpy(zero_copy_only=False))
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

    def census(self, sampled_share: float, chunk: Chunk) -> Census:
        """Count a chunk, and keep the hashes that lie below a share of all possible ones."""
        events, sizes, labels = self._cut(chunk)
        hashes = event_hashes(chunk, self.item, self.scale)[events]
        sample = hashes[share_of(hashes) <= sampled_share]
        return Census(len(events), len(sizes), int((labels != NO_TARGET).sum()), sample)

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
            lists_of(chunk.columns[self.item].take(events), sizes),
            arrays.from_numpy(padded),
        ]
        if not for_validation:  # Training counts the items of blocks without a target too.
            return columns
        has_target = pa.array((padded != NO_TARGET).any(1))
        return [each.filter(has_target) for each in columns]
