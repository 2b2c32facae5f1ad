"""Holds a share of the rows out, by a hash of what they hold."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._columnar import arrays, batches, hashing
from orca._columnar.selection import Selection, names_in
from orca._distributed.collective import Collective
from orca._feeds.dataset import Dataset
from orca._log import warn
from orca._transport.store import RowStore
from orca.errors import DataError


@dataclass(frozen=True)
class Holdout:
    """Neither partitions nor order change which rows it takes, and equal rows stay together."""

    share: float
    seed: int

    def split(
        self, dataset: Dataset, selection: Selection, group: Collective
    ) -> tuple[Dataset, Dataset]:
        """Use a dataset up, and return the rows for training and those that are held out."""
        budget, seconds = dataset.store.budget, dataset.moving_seconds
        sides = [
            Dataset(RowStore(int(budget * share)), [], seconds)
            for share in (1 - self.share, self.share)
        ]
        for batch in batches.gathered(dataset.consume(), dataset.working_memory // 2):
            hashes = hashing.of_rows(_compared(batch, selection), self.seed)
            held = hashes < np.uint64(int(self.share * 2.0**64))
            for side, mask in zip(sides, (~held, held), strict=True):
                side.add(batch.filter(pa.array(mask)))
        dataset.store.close()
        training, held_out = map(int, group.sum_numbers([side.rows for side in sides]))
        alike = "equal rows" if selection.group is None else "the rows of a group"
        self._check(held_out, training + held_out, group.rank, alike)
        return sides[0], sides[1]

    def _check(self, held: int, rows: int, rank: int, alike: str) -> None:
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


def _compared(batch: pa.RecordBatch, selection: Selection) -> dict[str, pa.Array]:
    """Return the group, or else the features and the labels, each by its own name."""
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    if selection.group is not None:
        return {"group": columns[selection.group]}
    weight = selection.weight
    if weight is not None and weight not in names_in([selection.features, selection.labels]):
        del columns[weight]
    for name, members in selection.packed.items():
        items, rows = columns.pop(name).flatten(), np.arange(batch.num_rows) * len(members)
        columns |= {each: items.take(arrays.from_numpy(rows + i)) for i, each in enumerate(members)}
    return columns
