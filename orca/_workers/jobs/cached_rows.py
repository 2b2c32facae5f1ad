"""The jobs for rows that outlast a call: those of a WorkerCache, and those of a search.

Two kinds are needed. A WorkerCache holds raw partitions, for any estimator and any number of
workers. A search holds one rank's encoded rows, so that a trial starts without any work on them.
"""

import dataclasses
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from orca._arrow import batches, shards
from orca._arrow.digest import Digest
from orca._arrow.encoding.preparation import Preparation
from orca._arrow.selection import Selection
from orca._arrow.transport import routes, sharing
from orca._arrow.transport.store import Chunk, Origin, RowStore, trim_memory
from orca._batches.feeds.cached import CachedDataset, Prepared
from orca._batches.feeds.feed import BatchOptions
from orca._model.switches import Switches
from orca._workers.jobs.base import Job
from orca._workers.worker import Worker


@dataclass(frozen=True)
class Kept:
    """The result of ``Keep``: a cache worker's address, row count and digest of each partition."""

    address: str
    rows: int
    digests: dict[int, int]


@dataclass(frozen=True)
class Keep(Job[None, Kept]):
    """Makes a worker hold cached partitions, and serve them to other workers.

    Only the rows from ``winners``, the attempts of Spark's tasks that succeeded, are kept.
    """

    runs_users_code = False
    winners: list[Origin]
    token: str = field(repr=False)

    def run(self, worker: Worker, argument: None) -> Kept:
        """Store the partitions, and open the port that serves them."""
        inbox = worker.inbox
        assert inbox is not None
        inbox.collect(self.winners)
        worker.close_inbox()
        partitions = {}
        for partition, attempt in self.winners:
            chunks = inbox.store.of((partition, attempt))
            if chunks:
                partitions[partition] = chunks
        rows = worker.keep(0, inbox.store, self.winners)
        digests = {}
        for number, chunks in partitions.items():
            digest = Digest()
            for chunk in chunks:
                digest.update(chunk.read())
            digests[number] = digest.value()
        port = worker.data_port(None)
        port.open(self.token, RowStore(0)).offer = functools.partial(_rows_for_rank, partitions)
        return Kept(port.address, rows, digests)


def _rows_for_rank(
    partitions: dict[int, list[Chunk]], ticket: bytes
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield the rows that a rank would have received directly from Spark's tasks.

    The ticket gives the rank, the group's size and the columns. Each batch is yielded with the
    number of its partition.
    """
    rank, size, wanted = json.loads(ticket)
    for number, chunks in partitions.items():
        ranks = routes.ranks_for(number, size)
        if rank not in ranks:
            continue
        rows_before = 0
        rows = (shards.part(each.read(), Selection(**wanted)) for each in chunks)
        for batch in batches.even_out(rows):
            own_rows = batches.deal(batch, len(ranks), rows_before)[ranks.index(rank)]
            if own_rows.num_rows:
                yield number, own_rows
            rows_before += batch.num_rows


@dataclass(frozen=True)
class Fetch(Job[None, int]):
    """Builds a dataset by fetching the selected columns from the workers of a WorkerCache."""

    runs_users_code = False
    number: int
    memory: int | None
    share: float
    addresses: list[str]
    selection: Selection
    token: str = field(repr=False)

    def run(self, worker: Worker, argument: None) -> int:
        """Return the number of rows that this rank fetched."""
        from orca._arrow.transport.flight import FlightRoute

        store = worker.new_store(self.memory, self.share)
        group = worker.collective
        ticket = json.dumps([group.rank, group.size, dataclasses.asdict(self.selection)]).encode()
        route = FlightRoute(self.addresses, self.token)
        origins = set()
        for offset in range(route.workers):
            for partition, batch in route.fetch((group.rank + offset) % route.workers, ticket):
                store.add((partition, 0), batch)
                origins.add((partition, 0))
        return worker.keep(self.number, store, sorted(origins))


def _own_key(key: str, worker: Worker) -> str:
    return f"{key} {worker.collective.rank} of {worker.collective.size}"


@dataclass(frozen=True)
class FindCached(Job[None, bool]):
    """Attaches to cached datasets that another group on the same hosts has prepared."""

    runs_users_code = False
    keys: list[str]

    def run(self, worker: Worker, argument: None) -> bool:
        """Return whether this rank now has a dataset for every key."""
        for key in set(self.keys) - set(worker.cached):
            found = sharing.find(_own_key(key, worker))
            if found:
                worker.cached[key] = CachedDataset(_own_key(key, worker), found)
        return set(self.keys) <= set(worker.cached)


@dataclass(frozen=True)
class MakeCached(Job[None, None]):
    """Validates and encodes a dataset, and caches it under a key."""

    runs_users_code = False
    key: str
    number: int
    preparation: Preparation
    batching: BatchOptions

    def run(self, worker: Worker, argument: None) -> None:
        """Consume the dataset. If the key is cached already, the earlier rows stay."""
        dataset = worker.datasets.pop(self.number)
        prepared = Prepared.of(dataset, self.preparation, self.batching, worker.collective)
        if self.key in worker.cached:
            dataset.store.close()
        else:
            worker.cached[self.key] = CachedDataset.of(
                _own_key(self.key, worker), dataset, prepared
            )
        trim_memory()


class Refresh(Job[None, None]):
    """Resets the process-wide switches that an earlier model's code may have changed."""

    def run(self, worker: Worker, argument: None) -> None:
        """Drop the replica, and restore the switches as they were at the first Refresh."""
        worker.drop_replica()
        worker.switches = worker.switches or Switches.now()
        worker.switches.restore()
