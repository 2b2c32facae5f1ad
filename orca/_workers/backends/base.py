"""The interface of a back end, which launches workers, sends them jobs, polls and ends them."""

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
    """A worker died or stopped responding. Unlike an error in its code, this is worth a retry."""

    def __init__(self, rank: int, reason: str) -> None:
        super().__init__(f"The worker of rank {rank} {reason}")
        self.rank = rank


class GroupSize(NamedTuple):
    """The size of a group, and whether its workers have GPUs."""

    workers: int
    gpu: bool


class Backend(abc.ABC):
    """Launches the workers of one group, and communicates with them.

    Creating a back end starts nothing. Monitoring the workers is left to ``Group``.
    """

    # The kind of workers. The default back end may resolve to any of the three.
    kind: Literal["ray", "spark", "local"] = "local"
    # A private folder for the ranks to meet in, if they all run on this machine.
    folder: str | None = None
    # Whether the workers listen only on this machine's loopback interface.
    on_loopback = True
    # Whether the workers occupy Spark's task slots.
    holds_slots = False
    # A setting of the cluster that may be why a worker fails. Errors name it.
    caveat = ""
    # Whether the workers stay between calls even if other groups need their resources.
    pinned = False
    # The size of the group that this one replaces, if any.
    earlier: GroupSize | None = None
    # The size that was wanted, set at launch. With min_workers, fewer workers may run.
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
        """Resolve ``workers_per_node="auto"``, given the GPU count of each node that has GPUs."""
        if (settings := self.settings).per_gpu and gpus and settings.device != "cpu":
            alike = len(set(gpus)) == 1
            counts: Any = {"workers_per_node": gpus[0]} if alike else {"num_workers": sum(gpus)}
            self.settings = dataclasses.replace(settings, per_gpu=False, **counts)

    def warn_of_idle(self, gpus: int, workers: int) -> None:
        """Warn if the default count of workers leaves GPUs unused."""
        settings = self.settings
        is_default = isinstance(settings.workers_per_node, DefaultInt) and not settings.num_workers
        if is_default and gpus > workers and not (self.earlier or settings.threads):
            warn(
                f"There are {gpus} GPUs, and {gpus - workers} of them stay idle. Pass "
                'workers_per_node="auto" to use them all, or a number to silence this.'
            )

    def is_lost(self) -> bool:
        """Whether the workers are gone, because they or their cluster were shut down."""
        return self.ended

    def settles_for(self, workers: int, lack: str, lacks_gpus: bool = False) -> bool:
        """Return whether to go on with fewer workers than ``full``, and warn if so.

        ``lack`` is a sentence that says which resources are missing.
        """
        assert self.full is not None
        wanted = self.full.workers
        least = self.settings.min_workers
        if least is None and self.earlier and not self.settings.num_workers:
            least = 1  # The count followed from the nodes, and some of those were lost.
        # Fewer GPUs beat more CPUs, but a sharded model may need the memory of all workers.
        prefers_gpus = self.settings.device == "auto" and not self.settings.sharding
        if least is None and lacks_gpus and prefers_gpus:
            least = 1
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
        """Return how many workers would fit: one for each GPU, or else one per ``cpus`` cores."""
        gpus = 0 if self.settings.device == "cpu" else torch.cuda.device_count()
        return GroupSize(gpus or (RUNTIME.options.cores or usable_cpus()) // cpus, bool(gpus))

    def cache_workers(self, session: "SparkSession") -> int:
        """Return how many processes would hold a WorkerCache, or 0 if the driver would hold it."""
        return 0

    def new_meeting(self) -> str | None:
        """Return the path of a new single-use rendezvous file, or None if there is no folder."""
        return self.folder and f"{self.folder}/ranks-{uuid.uuid4().hex}"

    def require_sendable(self, named: Mapping[str, object]) -> None:
        """Raise for any of the user's values that could not reach the workers."""
        unpicklable.require_picklable(named)

    def require_room_for(self, session: "SparkSession") -> None:  # noqa: B027
        """Raise if the workers leave Spark no slot for the tasks that feed them."""

    @abc.abstractmethod
    def launch(self, session: "SparkSession | None", emit: Emit) -> list[Placement]:
        """Start the workers, and return each rank's placement.

        ``emit`` receives only the events that cannot wait for a poll.
        """

    @abc.abstractmethod
    def send(self, job: Job[RankArgument, Result], rank_arguments: Sequence[RankArgument]) -> None:
        """Start a job on all ranks. Each rank reports its end with a Done or a Failed event."""

    @abc.abstractmethod
    def poll(self, ranks: Collection[int], seconds: float) -> dict[int, Report]:
        """Wait briefly and return the reports that have arrived, by rank, or raise WorkerLost.

        A rank reports at its next event, or ``seconds`` after it was first asked.
        """

    @abc.abstractmethod
    def finish(self) -> None:
        """Tell the workers that Spark's tasks are done. Any thread may call this."""

    @abc.abstractmethod
    def answer(self, stop: bool) -> None:
        """Tell rank 0 whether to stop training. It waits for this answer after an epoch."""

    @abc.abstractmethod
    def end(self, force: bool = False) -> None:
        """Release the workers. This must not block, as the garbage collector may call it."""


def later(seconds: float, action: Callable[[], None]) -> None:
    """Call ``action`` on a timer thread after ``seconds``, unless the program ends first."""
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # Python is exiting, and the workers go with it.
        timer.start()
