"""Validates and encodes a rank's rows, and caches them for the trials of a search.

Nothing here depends on the model.
"""

import copy
import dataclasses
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orca._arrow.encoding.labels import LabelSample
from orca._arrow.encoding.preparation import Preparation
from orca._arrow.encoding.unseen import Unseen
from orca._arrow.selection import Selection
from orca._arrow.table_stats import HandleInvalid, TableStats
from orca._arrow.transport import sharing
from orca._arrow.transport.sharing import Shared
from orca._arrow.transport.store import Chunk, RowStore
from orca._batches.feeds import encoder_fitting, groups, sharding
from orca._batches.feeds.dataset import Dataset
from orca._batches.feeds.feed import BatchOptions, no_rows
from orca._parallel.collective import Collective
from orca._runtime.log import warn

# How many differently converted copies of its rows a search keeps at a time.
_CONVERSIONS = 2


def admit(
    dataset: Dataset, own: TableStats, collective: Collective
) -> tuple[TableStats, list[int]]:
    """Drop the rows to be skipped, and raise for invalid ones.

    Return the statistics of all ranks' rows, and each rank's number of rows.
    """
    table_stats, held = dataset.admit(own, collective)
    table_stats.check()
    if not table_stats.rows:
        skipped = f"All {table_stats.skipped:,} hold a null or NaN and were skipped."
        raise no_rows(skipped) if table_stats.skipped else no_rows()
    if table_stats.skipped and collective.rank == 0:
        total = table_stats.skipped + table_stats.rows
        warn(f"Skipped {table_stats.skipped:,} of {total:,} rows that hold a null or NaN.")
    return table_stats, held


@dataclass(frozen=True)
class Prepared:
    """Describes all ranks' rows after they have been validated, encoded and evened out."""

    selection: Selection
    handle_invalid: HandleInvalid
    table_stats: TableStats
    shares: list[int]
    fingerprint: int
    # Empty unless these are encoded training rows with numeric labels.
    labels: tuple[LabelSample, ...]

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        preparation: Preparation,
        batching: BatchOptions,
        collective: Collective,
    ) -> "Prepared":
        """Prepare a dataset in place. For invalid data, all ranks raise the same error."""
        table_stats, held = admit(dataset, preparation.table_stats(), collective)
        selection = preparation.selection
        policy = preparation.handle_invalid
        if preparation.acts:
            dataset.change(preparation.apply, preparation.added_bytes)
            preparation.warn(Unseen.merged(collective.gather(preparation.unseen)))
            table_stats, held = admit(dataset, TableStats(selection, policy), collective)
        if selection.group is not None and batching.role != "train":
            groups.number(dataset, selection.group, table_stats, collective)
        fingerprint = dataset.fingerprint(collective) if batching.role == "train" else 0
        labels: tuple[LabelSample, ...] = ()
        if batching.role == "train" and preparation.scaled_labels:
            labels = encoder_fitting.labels(dataset, preparation.scaled_labels, collective)
        shares = sharding.shares(table_stats.rows, collective.size, batching.batch_size)
        dataset.exchange(collective, sharding.transfers(held, shares))
        return cls(selection, policy, table_stats, shares, fingerprint, labels)


class CachedDataset:
    """One rank's prepared rows, which successive fits reuse. A host stores them only once."""

    def __init__(self, key: str, shared: Shared) -> None:
        self._key = key
        self._shared = shared
        self._converted: dict[str, Shared] = {}

    @classmethod
    def of(cls, key: str, dataset: Dataset, prepared: Prepared) -> "CachedDataset":
        """Move a dataset's rows to a file, which the system caches as far as there is room.

        The dataset cannot be used afterwards.
        """

        def contents() -> Any:
            chunks = [(pickle.PickleBuffer(each.buffer()), each.rows) for each in dataset.chunks]
            return prepared, dataset.store.budget, chunks

        shared = sharing.share(key, contents, on_disk=True)
        dataset.store.close()
        return cls(key, shared)

    def lend(self) -> tuple[Dataset, Prepared]:
        """Return a view of the rows that a feed may consume, and their description."""
        prepared, budget, chunks = self._shared.value
        store = RowStore(budget)
        dataset = Dataset(store, [Chunk(store, *each) for each in chunks], 0.0)
        return dataset, dataclasses.replace(
            prepared, table_stats=copy.deepcopy(prepared.table_stats)
        )

    def converted(self, way: str, convert: Callable[[], Any]) -> Any:
        """Return the rows as tensors, cached under the key ``way``.

        ``convert`` is called only if no process on this host has that conversion yet.
        """
        known = self._converted.pop(way, None)
        self._converted[way] = known or sharing.share(f"{self._key} {way}", convert, on_disk=False)
        if len(self._converted) > _CONVERSIONS:
            self._converted.pop(next(iter(self._converted))).close()
        return self._converted[way].value

    def close(self) -> None:
        """Free the rows."""
        for each in (self._shared, *self._converted.values()):
            each.close()
