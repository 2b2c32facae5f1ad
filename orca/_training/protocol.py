"""The plans that the driver sends to the workers, and the events that they send back.

This module is kept cheap to import.
"""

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
    """The options that ``fit``, ``evaluate`` and ``predict`` have in common."""

    callbacks: list["Callback"] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)
    profile: bool = False
    reduce_results: bool = True
    # How many batches a worker evaluates at most.
    num_steps: int | None = None


class Ends(NamedTuple):
    """The epoch, and optionally the step, at which a ``fit`` ends.

    Both count from the estimator's first step, so they stay valid after a restart.
    """

    epoch: int
    step: int | None = None

    def reached(self, epoch: int, step: int) -> bool:
        """Whether nothing is left to do after so many epochs and steps."""
        return epoch >= self.epoch or step >= (self.step or math.inf)

    def exceed(self, other: "Ends") -> bool:
        """Whether this epoch limit or this step limit is later than that of ``other``."""
        return self.epoch > other.epoch or (self.step or math.inf) > (other.step or math.inf)


@dataclass(frozen=True)
class FitPlan(RunPlan):
    """The options of one ``fit`` call."""

    ends: Ends = Ends(1)  # noqa: RUF009
    snapshot_seconds: float = 60.0
    # Whether the driver replies to each epoch's snapshot with a decision to stop or continue.
    asks_driver: bool = False
    # Whether the driver has already decided to stop.
    stopped: bool = False
    # Whether the fit ends before ``ends`` once the model no longer improves.
    stops_itself: bool = False
    # What is left of the time limit when the job is sent.
    seconds_left: float = math.inf


class Event:
    """The base class of the messages that a worker sends to the driver."""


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
    """A message from the callback at this index to its ``DriverHandler``."""

    callback: int
    message: object


@dataclass(frozen=True)
class Saved(Event):
    """A snapshot, and the messages and statistics that must be recorded together with it."""

    snapshot: "Snapshot"
    # Whether training can resume from it exactly as if it had not been interrupted.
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
    """Names a resource that a call has been waiting for, such as "2 more workers"."""

    awaited: str


@dataclass(frozen=True)
class Stage(Event):
    """Names what a call is doing before its first batch, such as "starting the workers"."""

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
    """Reports that the predictions for the split at ``place`` are complete in ``parts``."""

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
    # The exception's notes and the user's own frames. ``traceback`` has all the frames.
    brief: str
    traceback: str
    pickled: bytes | None
    # Whether the error is only a consequence of losing another rank.
    secondary: bool


@dataclass(frozen=True)
class Report:
    """A worker's answer to a poll, which is also its heartbeat."""

    events: list[Event]
    # Set while the worker waits for other ranks. Each wait has a different number.
    waiting_on: int | None = None
    received: int = 0
