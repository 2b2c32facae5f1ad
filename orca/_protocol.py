"""What the driver asks of the workers, and what they tell it. Light, so both sides import it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orca._columnar.selection import Selection
    from orca._model.snapshot import Snapshot

Emit = Callable[[Any], None]


@dataclass(frozen=True)
class Intake:
    """How a worker is to treat one call's data."""

    # "train" or "validation".
    role: str
    selection: "Selection"
    batch_size: int
    shuffle: bool = False
    # This data's part of the worker's memory.
    memory_share: float = 1.0
    # DataLoader keywords from the config, for training on shards.
    loader_options: dict[str, Any] = field(default_factory=dict)


# Turns what a worker was handed (files, blocks, batches) into Arrow batches.
Reader = Callable[[Any], Iterable[Any]]


@dataclass(frozen=True)
class RunPlan:
    """What ``fit``, ``evaluate`` and ``predict`` have in common."""

    callbacks: list[Any] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)
    profile: bool = False
    reduce_results: bool = True
    # Batches a worker. In fit, epochs of this length follow on from each other through the data.
    num_steps: int | None = None


@dataclass(frozen=True)
class FitPlan(RunPlan):
    """The ends count from the estimator's first step, so that they hold after a restart."""

    last_epoch: int = 1
    last_step: int | None = None
    snapshot_seconds: float = 60.0


@dataclass(frozen=True)
class Progress:
    """How far the current epoch has come, over all ranks."""

    epoch: int
    rows: int
    epoch_rows: int | None
    loss: float | None


@dataclass(frozen=True)
class Post:
    """A message from the callback with this index to its desk on the driver."""

    callback: int
    message: Any


@dataclass(frozen=True)
class Saved:
    """A snapshot, with what must be recorded together with it."""

    snapshot: "Snapshot"
    # Whether training can go on from it as if nothing had happened.
    exact: bool
    # The statistics of the epoch that it ends: as fit returns them, and over all ranks.
    entry: Any = None
    stats: dict[str, Any] | None = None
    posts: list[Post] = field(default_factory=list)


@dataclass(frozen=True)
class Notice:
    """A warning for the user."""

    text: str


@dataclass(frozen=True)
class Printed:
    """A line that a worker wrote."""

    rank: int
    text: str
    stderr: bool


@dataclass(frozen=True)
class Received:
    """How many rows have reached the workers so far."""

    rows: int


@dataclass(frozen=True)
class Done:
    """A job's result, pickled."""

    result: bytes


@dataclass(frozen=True)
class Failed:
    """A job's exception."""

    summary: str
    traceback: str
    pickled: bytes | None
    # It only follows from the loss of another rank.
    secondary: bool
