"""The plans that the driver gives the workers, and what they tell it. It is light to import."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from orca._arrow.transport.output_files import OutputFile
    from orca._model.snapshot import Snapshot
    from orca.learn.pytorch.callbacks._base import Callback

Stats = dict[str, Any]


@dataclass(frozen=True)
class RunPlan:
    """What ``fit``, ``evaluate`` and ``predict`` have in common."""

    callbacks: list["Callback"] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)
    profile: bool = False
    reduce_results: bool = True
    # How many batches a worker evaluates at most.
    num_steps: int | None = None


class Ends(NamedTuple):
    """Where a ``fit`` ends. It counts from the estimator's first step, to hold after a restart."""

    epoch: int
    step: int | None = None

    def reached(self, epoch: int, step: int) -> bool:
        """Whether nothing is left to do after so many epochs and steps."""
        return epoch >= self.epoch or step >= (self.step or math.inf)

    def exceed(self, other: "Ends") -> bool:
        """Whether either is later than the other's."""
        return self.epoch > other.epoch or (self.step or math.inf) > (other.step or math.inf)


@dataclass(frozen=True)
class FitPlan(RunPlan):
    """What ``fit`` adds."""

    ends: Ends = Ends(1)  # noqa: RUF009
    snapshot_seconds: float = 60.0
    # Whether the driver answers each epoch's snapshot with whether to stop; and if it has said so.
    asks_driver: bool = False
    stopped: bool = False


class Event:
    """Something that a worker tells the driver."""


Emit = Callable[[Event], None]


@dataclass(frozen=True)
class Progress(Event):
    """How far the current epoch has come, over all ranks."""

    epoch: int
    rows: int
    epoch_rows: int | None
    loss: float | None


@dataclass(frozen=True)
class Post(Event):
    """A message from the callback with this index to its desk on the driver."""

    callback: int
    message: object


@dataclass(frozen=True)
class Saved(Event):
    """A snapshot, with what must be recorded together with it."""

    snapshot: "Snapshot"
    # Whether training can go on from it as if nothing had happened.
    exact: bool
    posts: list[Post]
    # The statistics of the epoch that it ends: as fit returns them, and over all ranks.
    entry: Stats | list[Stats] | None = None
    stats: Stats | None = None


@dataclass(frozen=True)
class Notice(Event):
    """A warning for the user."""

    text: str


@dataclass(frozen=True)
class Waiting(Event):
    """What a call cannot go on without, such as "2 more workers", if that takes a while."""

    awaited: str


@dataclass(frozen=True)
class Stage(Event):
    """What a call is busy with before its first batch, such as "starting the workers"."""

    doing: str


@dataclass(frozen=True)
class Printed(Event):
    """A line that a worker wrote."""

    rank: int
    text: str
    stderr: bool


@dataclass(frozen=True)
class Received(Event):
    """How many rows have reached the workers so far."""

    rows: int


@dataclass(frozen=True)
class Written(Event):
    """The predictions of the piece of data at this place are whole, in these files."""

    place: int
    parts: list["OutputFile"]


@dataclass(frozen=True)
class Done(Event):
    """A job's result."""

    result: Any


@dataclass(frozen=True)
class Failed(Event):
    """A job's exception."""

    summary: str
    # Its notes and the user's own frames; and the whole traceback.
    brief: str
    traceback: str
    pickled: bytes | None
    # It only follows from the loss of another rank.
    secondary: bool


@dataclass(frozen=True)
class Report:
    """A worker's answer to a poll, which is also its heartbeat."""

    events: list[Event]
    # While it waits for other ranks: a number that differs from wait to wait.
    waiting_on: int | None = None
    received: int = 0
