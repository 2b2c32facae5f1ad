"""What a back end is: it launches workers, sends them jobs, polls them and ends them."""

import abc
import contextlib
import dataclasses
import threading
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch

from orca._model.settings import Recipe, Settings
from orca._runtime.arguments import DefaultInt
from orca._runtime.cluster import unpicklable
from orca._runtime.cluster.environment import usable_cpus
from orca._runtime.cluster.runtime import RUNTIME
from orca._runtime.log import warn
from orca._runtime.placement import Placement
from orca._training.protocol import Emit, Report
from orca._workers.jobs.base import Job, RankArgument, Result
from orca.errors import ClusterError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class WorkerLost(Exception):  # noqa: N818
    """A worker died or fell silent. Unlike an error in its code, that is worth another try."""

    def __init__(self, rank: int, reason: str) -> None:
        super().__init__(f"The worker of rank {rank} {reason}")
        self.rank = rank


class GroupSize(NamedTuple):
    """The size of a group, and whether its workers have GPUs."""

    workers: int
    gpu: bool


class Backend(abc.ABC):
    """The workers of one group. Making it starts nothing. Watching them is the Group's job."""

    # What its workers are. The default back end may be any of the three.
    kind: Literal["ray", "spark", "local"] = "local"
    # A private folder for the ranks to meet in, if they all run on this machine.
    folder: str | None = None
    # Whether they listen on this machine's loopback only.
    on_loopback = True
    # Whether they take slots that Spark's tasks would have.
    holds_slots = False
    # A setting of the cluster that may be why a worker fails. Errors name it.
    caveat = ""
    # Whether they stay between calls, however short others are of resources.
    pinned = False
    # The group that this one is to replace; and, once launched, that which it stands for.
    earlier: GroupSize | None = None
    full: GroupSize | None = None

    def __init__(self, recipe: Recipe, settings: Settings) -> None:
        self.recipe = recipe
        self.settings = settings
        # Held during a call. Between calls the workers may be ended, to make way for others.
        self.in_use = threading.Lock()
        self.ended = False

    def count(self) -> int:
        """Return how many workers it would launch."""
        return self.settings.num_workers or self.settings.workers_per_node

    def fit_to(self, gpus: list[int]) -> None:
        """Settle ``workers_per_node="auto"``, given how many GPUs each node has that has any."""
        if (settings := self.settings).per_gpu and gpus and settings.device != "cpu":
            alike = len(set(gpus)) == 1
            counts: Any = {"workers_per_node": gpus[0]} if alike else {"num_workers": sum(gpus)}
            self.settings = dataclasses.replace(settings, per_gpu=False, **counts)

    def warn_of_idle(self, gpus: int, workers: int) -> None:
        """Warn if the default count of workers leaves GPUs unused."""
        settings = self.settings
        unsaid = isinstance(settings.workers_per_node, DefaultInt) and not settings.num_workers
        if unsaid and gpus > workers and not (self.earlier or settings.threads):
            warn(
                f"There are {gpus} GPUs, and {gpus - workers} of them stay idle. Pass "
                'workers_per_node="auto" to use them all, or a number to silence this.'
            )

    def is_lost(self) -> bool:
        """Whether a call would not find the workers, as they or their cluster were ended."""
        return self.ended

    def settles_for(self, workers: int, lack: str) -> bool:
        """Return whether to go on with fewer workers than ``full``, and warn if so."""
        assert self.full is not None
        wanted = self.full.workers
        least = self.settings.min_workers
        if least is None and self.earlier and not self.settings.num_workers:
            least = 1  # The count followed from the nodes, and some of those were lost.
        if least is None or not least <= workers < wanted:
            return False
        warn(f"{lack} Going on with {workers}. Each step keeps the rows of all {wanted}.")
        return True

    def give_up_gpus(self, lack: str) -> None:
        """Warn that the CPUs will train, or raise if GPUs were asked for."""
        if self.settings.device == "cuda":
            raise ClusterError(f'{lack} Use fewer workers, or pass device="cpu".')
        warn(f'{lack} The CPUs train instead. Use fewer workers, or pass device="cpu".')
        self.full = self.full and self.full._replace(gpu=False)

    def capacity(self, cpus: int) -> GroupSize:
        """Return how many workers it could hold: one a GPU, or else one for so many cores."""
        gpus = 0 if self.settings.device == "cpu" else torch.cuda.device_count()
        return GroupSize(gpus or (RUNTIME.options.cores or usable_cpus()) // cpus, bool(gpus))

    def cache_workers(self, session: "SparkSession") -> int:
        """Return how many processes would hold a WorkerCache, or 0 for the driver's own."""
        return 0

    def new_meeting(self) -> str | None:
        """Return a file that ranks can meet at once, if they have a folder."""
        return self.folder and f"{self.folder}/ranks-{uuid.uuid4().hex}"

    def require_sendable(self, named: Mapping[str, object]) -> None:
        """Raise for any of the user's values that could not reach the workers."""
        unpicklable.require_picklable(named)

    def require_room_for(self, session: "SparkSession") -> None:  # noqa: B027
        """Raise if the workers leave Spark no slot for the tasks that feed them."""

    @abc.abstractmethod
    def launch(self, session: "SparkSession | None", emit: Emit) -> list[Placement]:
        """Start the workers. Only events that no poll could wait for go to ``emit``."""

    @abc.abstractmethod
    def send(self, job: Job[RankArgument, Result], rank_arguments: Sequence[RankArgument]) -> None:
        """Start a job on all ranks. It ends with a Done or a Failed among each one's events."""

    @abc.abstractmethod
    def poll(self, ranks: Collection[int], seconds: float) -> dict[int, Report]:
        """Return those reports that come within a moment, or raise WorkerLost.

        A rank reports at its next event, or ``seconds`` after it was first asked.
        """

    @abc.abstractmethod
    def finish(self) -> None:
        """Tell the workers that Spark's tasks are done. Any thread may call this."""

    @abc.abstractmethod
    def answer(self, stop: bool) -> None:
        """Tell rank 0, which waits for that after an epoch, whether to stop."""

    @abc.abstractmethod
    def end(self, force: bool = False) -> None:
        """Release the workers. It waits for nothing, as the garbage collector may call it."""


def later(seconds: float, action: Callable[[], None]) -> None:
    """Do something after a while, unless the program ends first."""
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # Python is exiting, and the workers go with it.
        timer.start()
