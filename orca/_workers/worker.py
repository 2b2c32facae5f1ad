"""The state of one rank: its place in a group, its rows, and its replica of the model."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pyarrow as pa
import torch
from lightning_utilities.core.rank_zero import rank_zero_only

from orca._arrow.transport.routes import Inbox
from orca._arrow.transport.store import Origin, RowStore, trim_memory
from orca._batches.feeds.cached import CachedDataset
from orca._batches.feeds.dataset import Dataset
from orca._batches.feeds.feed import BatchOptions, Feed
from orca._model.replica import CPU
from orca._model.settings import Recipe, Settings
from orca._model.switches import Switches
from orca._parallel.collective import Collective
from orca._runtime.cluster import memory
from orca._runtime.log import warn, warnings_to
from orca._runtime.placement import Placement
from orca._training.protocol import Emit, Notice
from orca._training.replica import TrainingReplica
from orca.errors import ClusterError

if TYPE_CHECKING:
    from orca._arrow.transport.flight import DataPort


class Worker:
    """The state that jobs act on. Its rows survive a change of replica, and a failed job."""

    replica: TrainingReplica

    def __init__(self, emit: Emit) -> None:
        self.emit = emit
        self.collective = Collective(Placement())
        self.device = CPU
        # The socket that the other ranks connect to, if this rank hosts the rendezvous.
        self.listener: socket.socket | None = None
        self.datasets: dict[int, Dataset] = {}
        # For a dataset that arrives in several jobs: its store, and the rows not yet added.
        self.arriving: tuple[RowStore, list[pa.RecordBatch]] | None = None
        # The feeds of the current job, and by role those of the operator's own data.
        self.feeds: list[Feed] = []
        self.registered: dict[str, tuple[object, BatchOptions, Feed]] = {}
        self.inbox: Inbox | None = None
        # Set once Spark's tasks will send no more prediction requests.
        self.finished = threading.Event()
        # The driver's answers on whether to stop. None means that it abandoned the job.
        self.answers: queue.SimpleQueue[bool | None] = queue.SimpleQueue()
        self.switches: Switches | None = None
        # Prepared datasets that successive fits reuse, by key.
        self.cached: dict[str, CachedDataset] = {}
        self._port: DataPort | None = None
        self._opened = 0.0
        self._initialised = False
        # This rank's share of the memory of its machine or its container.
        self.memory = 0
        # The same of only those limits that the system enforces, or the memory of its GPU.
        self.room = 0

    def join(self, place: Placement, recipe: Recipe, settings: Settings) -> None:
        """Leave any earlier group, choose a device, and connect to the other ranks."""
        self.leave()
        if place.cores is not None:
            torch.set_num_threads(settings.threads or max(place.cores // place.local_size, 1))
        self.device = self._choose_device(place, settings)
        # @rank_zero_only requires its users to set this. Creators and callbacks may use it too.
        rank_zero_only.rank = place.rank  # type: ignore[attr-defined]
        if not self._initialised:
            recipe.initialise(place)
            self._initialised = True
        self.collective = Collective(place)
        backend = "cpu:gloo,cuda:nccl" if self.device != CPU and settings.nccl else "gloo"
        self.collective.join(backend, settings.timeout, self.listener)
        enforced = memory.limits()
        limits = enforced | dict([place.container] if place.container else ())
        ranks = self.collective.combine((limits, enforced), list)
        self.memory, self.room = (
            memory.shares(list(each))[place.rank] for each in zip(*ranks, strict=True)
        )
        if self.device.type == "cuda":
            self.room = torch.cuda.get_device_properties(self.device).total_memory

    def _choose_device(self, place: Placement, settings: Settings) -> torch.device:
        if place.gpu is not None and torch.cuda.is_available():
            torch.cuda.set_device(place.gpu)
            return torch.device("cuda", place.gpu)
        if settings.device == "cuda":
            raise ClusterError(
                f'device="cuda", but torch {torch.__version__} finds no GPU on '
                f'{socket.gethostname()}. Install a CUDA build of torch, or pass device="cpu".'
            )
        if place.gpu is not None and place.rank == 0:
            warn("The workers were given GPUs that torch cannot use. The CPU trains.")
        return CPU

    def new_store(self, budget: int | None, share: float) -> RowStore:
        """Return a store for rows that are about to arrive, with a share of a worker's memory."""
        self._opened = time.perf_counter()
        return RowStore(int((budget or self.memory // 2) * share))

    def keep(self, number: int, store: RowStore, origins: list[Origin]) -> int:
        """Register the rows from these origins as dataset ``number``, and return their count."""
        self.datasets[number] = Dataset(
            store, store.seal(origins), time.perf_counter() - self._opened
        )
        trim_memory()
        return self.datasets[number].rows

    def data_port(self, host: str | None) -> "DataPort":
        """Return the port that Spark's tasks send rows to."""
        if self._port is None:
            from orca._arrow.transport.flight import DataPort

            self._port = DataPort(host or self.collective.place.address)
        return self._port

    def close_inbox(self) -> None:
        """Close the inbox, so that anything more from Spark's tasks is refused."""
        inbox = self.inbox
        self.inbox = None
        if inbox is not None:
            inbox.close()

    @property
    def received(self) -> int:
        """How many rows are in the inbox. It may be read from any thread."""
        return inbox.store.received if (inbox := self.inbox) else 0

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        """Wrap one job: send its warnings to the driver, and close its feeds when it succeeds.

        If the job fails, the caller must report the error first and then call ``give_up``.
        """
        with warnings_to(lambda text: self.emit(Notice(text))):
            yield
        self._close_feeds()

    def give_up(self) -> None:
        """Leave the group after a failed job, so that no other rank goes on waiting for this one.

        It may never return: to destroy a group, NCCL waits for the other ranks.
        """
        self.interrupt()
        with contextlib.suppress(Exception):  # The job's own error is the one that counts.
            self.leave()
        with contextlib.suppress(Exception):
            self._close_feeds()

    def _close_feeds(self) -> None:
        while self.feeds:
            self.feeds.pop().close()
            trim_memory()

    def is_told_to_stop(self) -> bool:
        """Wait for the driver to say, after an epoch, whether training should stop."""
        if (answer := self.answers.get()) is None:
            raise InterruptedError("The driver has given up on this call.")
        return answer

    def interrupt(self) -> None:
        """Stop waiting for Spark's tasks, the driver and other ranks. Any thread may call this."""
        self.finished.set()
        self.answers.put(None)
        self.collective.interrupt()

    def drop_replica(self) -> None:
        """Forget the model, and the data that its operator registered."""
        self.registered.clear()
        if replica := vars(self).pop("replica", None):
            replica.close()

    def leave(self) -> None:
        """Drop the replica and leave the group, but keep the rows."""
        self.arriving = None
        self.answers = queue.SimpleQueue()
        self.close_inbox()
        self.drop_replica()
        self.collective.close()

    def close(self) -> None:
        """Leave the group, free all rows, and shut down the data port."""
        self.leave()
        while self.cached:
            self.cached.popitem()[1].close()
        while self.datasets:
            self.datasets.popitem()[1].store.close()
        # Shutdown waits for connected clients, so it runs on another thread.
        if self._port is not None:
            closing = threading.Thread(target=self._port.shutdown, daemon=True)
            closing.start()
            closing.join(1)
            self._port = None
