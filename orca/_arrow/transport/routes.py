"""Defines the two ends of a transport from Spark's tasks to the workers, and sends rows."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from orca._arrow import batches
from orca._arrow.transport.store import Origin, RowStore
from orca.errors import ClusterError

# How many workers one task feeds at most, so that connections grow with tasks, not their square.
FAN_OUT = 8


class UnreachableError(ClusterError):
    """Raised when a worker cannot be reached, or no longer expects this call."""


class Stream(Protocol):
    """Sends batches of one schema to one worker."""

    def write(self, batch: pa.RecordBatch) -> None:
        """Send a batch."""

    def close(self) -> None:
        """Return once the worker is sure to get all that was written."""


class Route(Protocol):
    """The sending end of a transport, which is pickled into Spark's tasks."""

    @property
    def workers(self) -> int:
        """How many workers there are."""

    def check(self, rank: int) -> None:
        """Raise UnreachableError unless a worker can be reached."""

    def stream(self, rank: int, origin: Origin, number: int, schema: pa.Schema) -> Stream:
        """Open an attempt's stream with the given serial ``number``."""

    def ask(self, rank: int, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Send a batch and wait for the worker's answer."""


@dataclass
class PredictRequest:
    """A batch that a Spark task wants predictions for, and the function that returns them."""

    batch: pa.RecordBatch
    reply: Callable[[pa.RecordBatch], None]


class Inbox(Protocol):
    """The receiving end of a transport, in one worker and for one call."""

    store: RowStore

    def collect(self, winners: list[Origin]) -> None:
        """Make sure that the store holds what these attempts sent."""

    def next_request(self, wait: float) -> PredictRequest | None:
        """Return the next prediction request, or None after about ``wait`` seconds without one."""

    def close(self) -> None:
        """Refuse any further rows and requests."""


def ranks_for(partition: int, workers: int) -> list[int]:
    """Return the ranks that a partition sends rows to, in round-robin order."""
    count = min(workers, FAN_OUT)
    ranks = [(partition * count + step) % workers for step in range(count)]
    turn = partition % count  # The odd rows of many small partitions then spread evenly.
    return ranks[turn:] + ranks[:turn]


def send(route: Route, ranks: list[int], origin: Origin, rows: Iterable[pa.RecordBatch]) -> int:
    """Send a partition's rows round-robin to ``ranks``, and return the number of rows."""
    sent = opened = 0
    schema = None
    streams: dict[int, Stream] = {}
    try:
        for batch in batches.even_out(rows):
            if schema is None or not batch.schema.equals(schema, check_metadata=True):
                while streams:
                    streams.popitem()[1].close()
                schema = batch.schema
                opened = opened + 1
            for rank, share in zip(ranks, batches.deal(batch, len(ranks), sent), strict=True):
                if share.num_rows:
                    if rank not in streams:
                        streams[rank] = route.stream(rank, origin, opened, schema)
                    streams[rank].write(share)
            sent += batch.num_rows
        while streams:
            streams.popitem()[1].close()
    finally:
        for stream in streams.values():  # Left open by an error, which is the one to report.
            with contextlib.suppress(Exception):
                stream.close()
    return sent
