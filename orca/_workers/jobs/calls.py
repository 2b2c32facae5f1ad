"""The jobs of ``fit``, ``evaluate`` and ``predict``."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic

import pyarrow as pa

from orca._arrow import batches
from orca._arrow.selection import Selection, select
from orca._batches.feeds.feed import BatchOptions, Feed
from orca._batches.feeds.loaders import SplitDataset
from orca._batches.schema import Schema
from orca._model import room
from orca._model.snapshot import Snapshot
from orca._runtime.arguments import concerning
from orca._serving.predictor import Predictor
from orca._training.clock import Clock
from orca._training.hooks import Hooks
from orca._training.loop import Loop, add_profile
from orca._training.prediction import Prediction
from orca._training.protocol import FitPlan, RunPlan, Stats, Written
from orca._training.validation import Validation
from orca._workers.jobs.base import Job, RankArgument, Result
from orca._workers.jobs.rows import FeedSpec
from orca._workers.worker import Worker

if TYPE_CHECKING:
    from orca._arrow.transport.output_files import Output

Timings = dict[str, float]


def _open(worker: Worker, feed_spec: FeedSpec, batching: BatchOptions, schema: Schema) -> Feed:
    """Open a feed, and count the time that takes as time spent moving data."""
    start = time.perf_counter()
    feed = feed_spec.open(worker, batching, schema)
    feed.moving_seconds += time.perf_counter() - start
    return feed


@dataclass(frozen=True)
class Fit(Job[None, None]):
    """Runs the training loop. The results go to the driver as events."""

    plan: FitPlan
    data: FeedSpec
    batching: BatchOptions
    validation: FeedSpec | None = None
    # A snapshot of this same fit, to resume from.
    resume: Snapshot | None = None

    def start(self, worker: Worker, argument: None) -> Callable[[], None]:
        """Open the feeds, and return the loop's ``run`` method.

        The training rows determine the schema, which the validation rows then use too.
        """
        replica = worker.replica
        room.require_for_training(replica.parts(), worker.room, replica.settings.sharding)
        clock = Clock(time.monotonic() + self.plan.seconds_left)
        validation = None
        feed = _open(worker, self.data, self.batching, replica.schema)
        if self.validation is not None:
            batching = BatchOptions(
                "validation", self.batching.batch_size, size_given=self.batching.size_given
            )
            with concerning("validation_data"):
                validation = _open(worker, self.validation, batching, feed.schema or replica.schema)
        resumed = self.resume.open() if self.resume else None
        loop = Loop(
            replica,
            feed,
            validation,
            self.plan,
            clock,
            worker.emit,
            resumed,
            worker.is_told_to_stop,
        )
        return loop.run


@dataclass(frozen=True)
class Evaluate(Job[None, Stats | list[Stats]]):
    """Computes the loss and the metrics."""

    plan: RunPlan
    data: FeedSpec
    batch_size: int

    def run(self, worker: Worker, argument: None) -> Stats | list[Stats]:
        """Return the statistics, on rank 0."""
        replica = worker.replica
        plan = self.plan
        feed = _open(
            worker, self.data, BatchOptions.of("validation", self.batch_size), replica.schema
        )
        stats, by_rank = evaluate(worker, feed, plan)
        if replica.rank:
            return []
        return stats if plan.reduce_results else by_rank


def evaluate(worker: Worker, feed: Feed, plan: RunPlan) -> tuple[Stats, list[Stats]]:
    """Run one pass of evaluation between the hooks. Return all ranks' statistics, and each's."""
    replica = worker.replica
    hooks = Hooks(replica, plan.callbacks, worker.emit)
    if replica.framework:
        replica.framework.expect(plan.info, True)
    replica.timers.drain()
    hooks.fire("before_run")
    stats, by_rank = Validation(replica, feed, hooks, plan).run()
    if plan.profile:
        add_profile(replica, feed.moving_seconds, stats, by_rank)
    hooks.fire("after_run")
    return stats, by_rank


@dataclass(frozen=True)
class Probe(Job[pa.RecordBatch | None, pa.DataType | None]):
    """Infers the Arrow type of the predictions from a few rows, without running any callback."""

    selection: Selection

    def run(self, worker: Worker, argument: pa.RecordBatch | None) -> pa.DataType | None:
        """Return the type, if it can be known."""
        # Otherwise DDP might broadcast the buffers in rank 0's forward, and block there.
        worker.replica.share_buffers()
        worker.replica.set_training(False)
        kind = Predictor(worker.replica, self.selection, 2).type_for(argument)
        worker.replica.finish_forwards()
        return kind


@dataclass(frozen=True)
class Predicted(Generic[Result]):
    """One rank's result of a prediction job, with its timings."""

    values: Result
    timings: Timings


@dataclass(frozen=True)
class Predict(Job[RankArgument, Predicted[Result]], Generic[RankArgument, Result]):
    """Runs the model on Arrow rows, between the callbacks' hooks."""

    plan: RunPlan
    selection: Selection
    batch_size: int
    # Gets the rows and passes on their predictions: predict_batches, write_splits or serve.
    score: Callable[[Worker, Predictor, RankArgument], Result]

    def run(self, worker: Worker, argument: RankArgument) -> Predicted[Result]:
        """Return the result of ``score``."""
        replica = worker.replica
        prediction = Prediction(replica, self.selection, self.batch_size, self.plan, worker.emit)
        with prediction.running() as predictor:
            values = self.score(worker, predictor, argument)
        return Predicted(values, replica.timers.drain())


def predict_batches(worker: Worker, predictor: Predictor, given: list[pa.Buffer]) -> list[pa.Array]:
    """Return one column of predictions for each serialised batch."""
    return [predictor.predict(batches.from_bytes(each)) for each in given]


def write_splits(
    read: Callable[[Any], Iterable[pa.RecordBatch]],
    output: "Output",
    worker: Worker,
    predictor: Predictor,
    splits: dict[int, Any],
) -> None:
    """Write the rows of splits with their predictions. The keys are their places in the input.

    Each split is reported at once, so that it is not done again if a worker is lost.
    """
    for place, split in splits.items():
        scored = (
            output.beside(rows, predictor.predict(select(rows, predictor.selection)))
            for batch in read(split)
            for rows in batches.split(batch, predictor.batch_size)
        )
        worker.emit(Written(place, output.write(scored)))


def serve(worker: Worker, predictor: Predictor, argument: None) -> int:
    """Answer Spark's tasks until the driver says their job is over. Return the number of rows."""
    rows = 0
    inbox = worker.inbox
    assert inbox is not None
    others_are_busy = False
    while not worker.finished.is_set():
        request = inbox.next_request(0 if others_are_busy else 0.02)
        if request is None:
            others_are_busy = worker.replica.strategy.help_forward()
        else:
            rows += request.batch.num_rows
            request.reply(pa.record_batch([predictor.predict(request.batch)], ["answer"]))
    worker.close_inbox()
    return rows


@dataclass(frozen=True)
class Shards:
    """One rank's predictions, as one shard for each batch."""

    shards: list[dict[str, Any]]
    # Whether the ranks took a loader's batches in turn.
    in_turn: bool


@dataclass(frozen=True)
class PredictCreated(Job[None, Predicted[Shards]]):
    """Runs the model on the batches of a data creator.

    ``Predict`` cannot: these are tensors and not Arrow rows, and the creator must run before the
    first hook, as it does in ``fit`` and ``evaluate``.
    """

    plan: RunPlan
    selection: Selection
    batch_size: int
    data: FeedSpec

    def run(self, worker: Worker, argument: None) -> Predicted[Shards]:
        """Return the batches with their predictions, as shards."""
        replica = worker.replica
        batching = BatchOptions.of("validation", self.batch_size)
        feed = self.data.open(worker, batching, replica.schema)
        prediction = Prediction(replica, self.selection, self.batch_size, self.plan, worker.emit)
        with prediction.running():
            shards = Shards(prediction.shards_of(feed), isinstance(feed, SplitDataset))
        return Predicted(shards, replica.timers.drain())
