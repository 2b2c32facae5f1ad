"""The jobs for rows that outlast a call: those of a WorkerCache, and those of a search."""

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
    """What one keeper holds, and where it hands that out."""

    address: str
    rows: int
    digests: dict[int, int]


@dataclass(frozen=True)
class Keep(Job[None, Kept]):
    """Holds the partitions that these attempts of Spark's tasks sent, for workers to fetch."""

    runs_users_code = False
    winners: list[Origin]
    token: str = field(repr=False)

    def run(self, worker: Worker, argument: None) -> Kept:
        """Open the port for that."""
        inbox = worker.inbox
        assert inbox is not None
        inbox.collect(self.winners)
        worker.close_inbox()
        partitions = {each[0]: own for each in self.winners if (own := inbox.store.of(each))}
        rows = worker.keep(0, inbox.store, self.winners)
        digests = {}
        for number, chunks in partitions.items():
            digest = Digest()
            for chunk in chunks:
                digest.update(chunk.read())
            digests[number] = digest.value()
        port = worker.data_port(None)
        port.open(self.token, RowStore(0)).offer = functools.partial(_dealt, partitions)
        return Kept(port.address, rows, digests)


def _dealt(
    partitions: dict[int, list[Chunk]], ticket: bytes
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield the rows that a rank would have got from Spark's tasks themselves."""
    rank, size, wanted = json.loads(ticket)
    for number, chunks in partitions.items():
        if rank in (ranks := routes.ranks_for(number, size)):
            dealt = 0
            rows = (shards.part(each.read(), Selection(**wanted)) for each in chunks)
            for batch in batches.even_out(rows):
                if len(argument := batches.deal(batch, len(ranks), dealt)[ranks.index(rank)]):
                    yield number, argument
                dealt += batch.num_rows


@dataclass(frozen=True)
class Fetch(Job[None, int]):
    """Makes a dataset of some columns of what keepers hold."""

    runs_users_code = False
    number: int
    memory: int | None
    share: float
    addresses: list[str]
    selection: Selection
    token: str = field(repr=False)

    def run(self, worker: Worker, argument: None) -> int:
        """Return how many rows it has."""
        from orca._arrow.transport.flight import FlightRoute

        store = worker.new_store(self.memory, self.share)
        own = worker.collective
        ticket = json.dumps([own.rank, own.size, dataclasses.asdict(self.selection)]).encode()
        route = FlightRoute(self.addresses, self.token)
        origins = set()
        for keeper in range(route.workers):
            for partition, batch in route.fetch((own.rank + keeper) % route.workers, ticket):
                store.add((partition, 0), batch)
                origins.add((partition, 0))
        return worker.keep(self.number, store, sorted(origins))


def _own_key(key: str, worker: Worker) -> str:
    return f"{key} {worker.collective.rank} of {worker.collective.size}"


@dataclass(frozen=True)
class FindCached(Job[None, bool]):
    """Takes up rows that another group on the same hosts has made ready."""

    runs_users_code = False
    keys: list[str]

    def run(self, worker: Worker, argument: None) -> bool:
        """Return whether this rank has them all."""
        for key in set(self.keys) - set(worker.ready):
            if found := sharing.find(_own_key(key, worker)):
                worker.ready[key] = CachedDataset(_own_key(key, worker), found)
        return set(self.keys) <= set(worker.ready)


@dataclass(frozen=True)
class MakeCached(Job[None, None]):
    """Prepares a dataset, and keeps it under a key."""

    runs_users_code = False
    key: str
    number: int
    preparation: Preparation
    batching: BatchOptions

    def run(self, worker: Worker, argument: None) -> None:
        """Use the dataset up."""
        dataset = worker.datasets.pop(self.number)
        prepared = Prepared.of(dataset, self.preparation, self.batching, worker.collective)
        if self.key in worker.ready:
            dataset.store.close()
        else:
            worker.ready[self.key] = CachedDataset.of(_own_key(self.key, worker), dataset, prepared)
        trim_memory()


class Refresh(Job[None, None]):
    """Undoes what an earlier model's code may have done to its process."""

    def run(self, worker: Worker, argument: None) -> None:
        """Go back to the switches that the process had when it first came here."""
        worker.drop_replica()
        worker.switches = worker.switches or Switches.now()
        worker.switches.restore()
