"""Subclasses that adapt the engine to RaySGD's options."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from orca._batches.feeds.feed import BatchOptions, Feed, FeedBatch, Rank
from orca._batches.feeds.loaders import CreatorResult, OwnBatches
from orca._batches.schema import Schema
from orca._driver.sources.sources import CreatorSource
from orca._model.settings import Recipe, Settings
from orca._parallel.collective import Collective
from orca._runtime.placement import Placement
from orca._training.replica import TrainingReplica
from orca._workers.jobs.rows import Created, FeedSpec
from orca._workers.worker import Worker


class RecipeWithPlace(Recipe):
    """A Recipe whose initialization hook receives the worker's Placement, as in Ray 0.8.2."""

    def initialise(self, place: Placement) -> None:
        """Call the hook."""
        if self.initialization_hook is not None:
            self.initialization_hook(place)


class Replica(TrainingReplica):
    """A training replica for which ``use_fp16`` means bf16 on a CPU, and fp16 on a GPU."""

    def __init__(
        self, recipe: Recipe, settings: Settings, device: torch.device, collective: Collective
    ) -> None:
        if settings.precision == "bf16" and device.type == "cuda":
            settings = dataclasses.replace(settings, precision="16")
        super().__init__(recipe, settings, device, collective)


class UnwrappedReplica(Replica):
    """The replica for ``wrap_ddp=False``. Synchronising the ranks is left to the user."""

    kept_equal = False


@dataclass(frozen=True)
class Registered(Created):
    """The data that the operator registered.

    With ``split`` it is divided among the ranks. With ``steps`` an epoch has that many batches.
    """

    split: bool
    steps: int | None

    def open(self, worker: Worker, batching: BatchOptions, schema: Schema) -> Feed:
        """Return the feed, whose epochs have ``steps`` batches if that is set."""
        feed = super().open(worker, batching, schema)
        return feed if self.steps is None else _Cycled(feed, self.steps, worker.replica)

    def feed_of(self, made: CreatorResult, rank: Rank, batching: BatchOptions) -> Feed:
        """Return the feed for a creator's result."""
        return super().feed_of(made, rank, batching) if self.split else OwnBatches(made, rank)


class RegisteredSource(CreatorSource):
    """A source whose data is a ``Registered``, which the workers create themselves."""

    def deliver(self, group: object, share: float = 1.0) -> FeedSpec:
        """Return the feed's spec. There are no rows to send."""
        return self.data


class _Cycled(Feed):
    """A feed with epochs of a fixed length. Each continues from the last, and wraps around."""

    def __init__(self, feed: Feed, length: int, replica: TrainingReplica) -> None:
        self._feed = feed
        self.length = length
        self._replica = replica

    def steps(self, round_: int, start: int = 0) -> Iterator[FeedBatch]:
        """Yield one epoch's batches. The open iterator is kept on the feed for the next call."""
        replica = self._replica
        kept = vars(self._feed)
        for left in reversed(range(self.length or 0)):
            number, offset = replica.cursor.position
            cursor, steps = kept.get("open_pass", (None, None))
            if cursor != replica.cursor.position:
                steps = self._feed.steps(number, offset)
            step = next(steps, None)
            if step is None:  # The data is used up, so its next pass begins.
                number = number + 1
                offset = 0
                steps = self._feed.steps(number)
                step = next(steps)
            replica.cursor.move_to((number, offset + 1))
            kept["open_pass"] = (replica.cursor.position, steps)
            yield step._replace(last=not left)
