"""The jobs that bring rows to a worker, and the feed specs that say where batches come from."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic

import pyarrow as pa

from orca._arrow import batches
from orca._arrow.encoding.preparation import Preparation
from orca._arrow.selection import Selection
from orca._arrow.transport.store import Origin
from orca._batches.feeds import loaders, stored
from orca._batches.feeds.cached import Prepared
from orca._batches.feeds.feed import BatchOptions, Feed, NoData, Rank
from orca._batches.schema import Schema
from orca._workers.jobs.base import Job, RankArgument, Result
from orca._workers.worker import Worker
from orca.errors import DataError


class _OnRows(Job[RankArgument, Result]):
    """A job that only handles rows, and so runs no model, creator or callback."""

    runs_users_code = False


@dataclass(frozen=True)
class OpenInbox(_OnRows[None, str]):
    """Opens an inbox for rows from Spark's tasks: a port with a token, or a staging folder."""

    memory: int | None
    share: float
    token: str = ""
    host: str | None = None
    folder: str | None = None

    def run(self, worker: Worker, argument: None) -> str:
        """Return the port's address, or the folder."""
        worker.close_inbox()
        worker.finished.clear()
        store = worker.new_store(self.memory, self.share)
        if self.folder is not None:
            from orca._arrow.transport.staging import StagedInbox

            worker.inbox = StagedInbox(self.folder, worker.collective.rank, store)
            return self.folder
        port = worker.data_port(self.host)
        worker.inbox = port.open(self.token, store)
        return port.address


@dataclass(frozen=True)
class Collect(_OnRows[None, int]):
    """Builds a dataset from the rows that the successful attempts of Spark's tasks sent."""

    number: int
    winners: list[Origin]

    def run(self, worker: Worker, argument: None) -> int:
        """Return the number of rows in this rank's dataset."""
        inbox = worker.inbox
        assert inbox is not None
        inbox.collect(self.winners)
        worker.close_inbox()
        return worker.keep(self.number, inbox.store, self.winners)


@dataclass(frozen=True)
class Read(_OnRows[RankArgument, int], Generic[RankArgument]):
    """Builds a dataset by reading each rank's argument: files, blocks or batches."""

    number: int
    memory: int | None
    share: float
    read: Callable[[RankArgument], Iterable[pa.RecordBatch]]
    # False if a later Read job adds more rows to the same dataset.
    last: bool = True

    def run(self, worker: Worker, argument: RankArgument) -> int:
        """Return the number of rows that this rank has stored so far."""
        store, earlier = worker.arriving or (worker.new_store(self.memory, self.share), [])
        # The rows that do not fill a batch wait for the next job, if there is one.
        left_over: list[pa.RecordBatch] | None = None if self.last else []
        worker.arriving = None if left_over is None else (store, left_over)
        pieces = itertools.chain(earlier, self.read(argument))
        for batch in batches.even_out(pieces, left_over):
            store.add((0, 0), batch)
        return worker.keep(self.number, store, [(0, 0)]) if self.last else store.received


class DropDatasets(_OnRows[None, None]):
    """Frees the datasets that a failed call has left. Cached rows stay."""

    def run(self, worker: Worker, argument: None) -> None:
        """Close the datasets' stores."""
        while worker.datasets:
            worker.datasets.popitem()[1].store.close()


class FeedSpec:
    """Describes where a job's batches come from. A worker opens it to get a Feed."""

    def open(self, worker: Worker, batching: BatchOptions, schema: Schema) -> Feed:
        """Return this rank's feed. All ranks call this together."""
        raise NotImplementedError


@dataclass(frozen=True)
class Rows(FeedSpec):
    """Feeds the selected columns of a dataset. The feed consumes the dataset."""

    number: int
    selection: Selection

    def open(self, worker: Worker, batching: BatchOptions, schema: Schema) -> Feed:
        """Return a feed that applies the schema, where the rows fit it."""
        rules = worker.replica.rules
        dataset = worker.datasets.pop(self.number)
        preparation = Preparation(rules.encoding, rules.task, self.selection, rules.handle_invalid)
        prepared = Prepared.of(dataset, preparation, batching, worker.collective)
        feed = stored.feed_of(dataset, prepared, rules, schema, _rank(worker), batching)
        worker.feeds.append(feed)
        return feed


@dataclass(frozen=True)
class CachedRows(FeedSpec):
    """Feeds the rows that ``MakeCached`` has prepared under a key."""

    key: str

    def open(self, worker: Worker, batching: BatchOptions, schema: Schema) -> Feed:
        """Return a feed that borrows the cached rows and leaves them unchanged."""
        cached = worker.cached[self.key]
        rules = worker.replica.rules
        feed = stored.feed_of(*cached.lend(), rules, schema, _rank(worker), batching, cached)
        worker.feeds.append(feed)
        return feed


@dataclass(frozen=True)
class Created(FeedSpec):
    """Feeds what a data creator returns or, without a creator, the operator's registered data."""

    creator: Callable[..., Any] | None

    def open(self, worker: Worker, batching: BatchOptions, schema: Schema) -> Feed:
        """Call the creator, or reuse the registered data's feed so that it keeps its position."""
        rank = _rank(worker)
        replica = worker.replica
        role = batching.role
        config = replica.operator.config
        if self.creator is not None:
            return self.feed_of(
                loaders.CreatorResult.by(self.creator, config, rank, batching), rank, batching
            )
        given = replica.loaders.get(role)
        known, earlier, feed = worker.registered.get(role, (None, None, None))
        if feed is not None and known is given and earlier == batching:
            return feed
        with contextlib.suppress(loaders.NothingCreatedError):
            if inspect.isfunction(given):
                made = loaders.CreatorResult.by(given, config, rank, batching)
            else:
                made = loaders.CreatorResult(given, batching).checked(batching, "The registered")
            feed = self.feed_of(made, rank, batching)
            worker.registered[role] = given, batching, feed
            return feed
        if role == "train" and replica.overrides.epoch:
            return NoData()  # The operator's own epoch method may produce its data itself.
        raise DataError(
            f"There is no {role} data. Pass data, or call register_data({role}_loader=...) in the "
            "operator's setup."
        )

    def feed_of(self, made: loaders.CreatorResult, rank: Rank, batching: BatchOptions) -> Feed:
        """Return the feed for a creator's result."""
        if made.can_be_split:
            return loaders.SplitDataset(made.batches, rank, batching)
        return loaders.OwnBatches(made, rank)


def _rank(worker: Worker) -> Rank:
    replica = worker.replica
    settings = replica.settings
    upload = replica.upload if replica.on_gpu else None
    needs_last = settings.accumulate_steps > 1
    return Rank(worker.collective, replica.seed, needs_last, upload, settings.preprocess_workers)
