"""One rank, as a plain object. Each public method is a job that the driver runs on all ranks."""

import contextlib
import inspect
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch

from orca._columnar import batches
from orca._distributed.collective import Collective
from orca._distributed.placement import Placement
from orca._distributed.replica import TrainingReplica
from orca._feeds import loaders as loader_feed
from orca._feeds.dataset import take_in
from orca._feeds.feed import Feed, NoData
from orca._model import randomness
from orca._model.replica import CPU
from orca._model.settings import Recipe, Settings
from orca._model.snapshot import Snapshot
from orca._protocol import Emit, FitPlan, Intake, Notice, Reader, RunPlan
from orca._serving.predictor import Predictor
from orca._training.hooks import Runner
from orca._training.loop import Loop, add_profile
from orca._training.prediction import Prediction
from orca._training.validation import Validation
from orca._transport.routes import Inbox
from orca._transport.store import Origin, RowStore, trim_memory
from orca.errors import ClusterError
from orca.learn.pytorch._operator import overrides


class Worker:
    """Holds a replica, and the data of the current call."""

    def __init__(self, emit: Emit, listener: socket.socket | None = None) -> None:
        self._emit, self._listener = emit, listener
        self.collective: Collective | None = None
        self.finished = threading.Event()
        self._feeds: dict[str, Feed] = {}
        self._registered: dict[str, Feed] = {}
        self._inbox: Inbox | None = None
        self._port: Any = None
        self._opened = 0.0

    def start(
        self, place: Placement, recipe: Recipe, settings: Settings, snapshot: Snapshot | None
    ) -> Snapshot | None:
        """Join the group and build the replica. Rank 0 returns its state, if none was given."""
        self._place = place
        if place.cores is not None:
            torch.set_num_threads(max(place.cores // place.local_size, 1))
        device = self._choose_device(settings)
        if recipe.initialization_hook is not None:
            hook: Any = recipe.initialization_hook
            hook(place) if settings.hook_takes_place else hook()
        self.collective = collective = Collective(place)
        nccl = device != CPU and settings.collective_backend != "gloo"
        collective.join("cpu:gloo,cuda:nccl" if nccl else "gloo", settings.timeout, self._listener)
        self.replica = TrainingReplica(recipe, settings, device, collective, place.local_rank)
        if settings.seed is None and collective.size > 1:  # A random split in setup must agree.
            randomness.restore({**collective.broadcast(randomness.capture()), "cuda": None})
        self.replica.build()
        self.replica.seed = collective.broadcast(self.replica.seed)
        if snapshot is not None:
            self.restore(snapshot)
        return None if snapshot is not None else self.snapshot()

    def _choose_device(self, settings: Settings) -> torch.device:
        gpu = self._place.gpu
        if gpu is not None and torch.cuda.is_available():
            torch.cuda.set_device(gpu)
            return torch.device("cuda", gpu)
        if settings.device == "cuda":
            raise ClusterError(
                f'device="cuda", but torch {torch.__version__} finds no GPU on '
                f'{socket.gethostname()}. Install a CUDA build of torch, or pass device="cpu".'
            )
        if gpu is not None and self._place.rank == 0:
            self._emit(Notice("Ray assigned GPUs that torch cannot use, so the CPU trains."))
        return CPU

    def snapshot(self) -> Snapshot | None:
        """Return the state of rank 0."""
        return Snapshot.of(self.replica.state()) if self._place.rank == 0 else None

    def restore(self, snapshot: Snapshot) -> None:
        """Take over a state."""
        self.replica.load_state(snapshot.open())

    def apply(self, function: Callable[[Any], Any]) -> Any:
        """Return ``function(operator)``."""
        return function(self.replica.operator)

    def _new_store(self, intake: Intake) -> RowStore:
        budget = self.replica.settings.worker_memory or _memory() // 2 // self._place.local_size
        self._opened = time.perf_counter()
        return RowStore(int(budget * intake.memory_share))

    def open_inbox(
        self, intake: Intake, token: str = "", folder: str | None = None, host: str | None = None
    ) -> str | None:
        """Expect Spark's tasks: at a port, whose address is returned, or in a staging folder."""
        self._close_inbox()
        self.finished.clear()
        store = self._new_store(intake)
        if folder is not None:
            from orca._transport.staging import StagedInbox

            self._inbox = StagedInbox(folder, self._place.rank, store)
            return None
        if self._port is None:
            from orca._transport.flight import DataPort

            self._port = DataPort(host or self._place.address)
        self._inbox = self._port.open(token, store)
        return str(self._port.address)

    def _close_inbox(self) -> None:
        inbox, self._inbox = self._inbox, None
        if inbox is not None:
            inbox.close()

    def received(self) -> int:
        """Return how many rows have arrived. May be called from any thread."""
        return inbox.store.received if (inbox := self._inbox) else 0

    def load_sent(self, intake: Intake, winners: list[Origin]) -> int:
        """Take the rows that these attempts of Spark's tasks sent, and return their number."""
        inbox = self._inbox
        assert inbox is not None
        inbox.collect(winners)
        self._close_inbox()
        return self._load(intake, inbox.store, winners)

    def load_pieces(self, pieces: Any, intake: Intake, read: Reader) -> None:
        """Take the rows that ``read`` makes of this rank's pieces."""
        store = self._new_store(intake)
        for batch in batches.even_out(read(pieces)):
            store.add((0, 0), batch)
        self._load(intake, store, [(0, 0)])

    def _load(self, intake: Intake, store: RowStore, origins: list[Origin]) -> int:
        chunks = store.seal(origins)
        trim_memory()
        feed = take_in(self.replica, store, chunks, intake, self._emit)
        feed.moving_seconds = time.perf_counter() - self._opened
        self._feeds[intake.role] = feed
        return sum(chunk.rows for chunk in chunks)

    def load_created(self, intake: Intake, creator: Callable[..., Any]) -> None:
        """Take what a data creator gives."""
        start = time.perf_counter()
        feed = self._feeds[intake.role] = loader_feed.from_creator(self.replica, creator, intake)
        feed.moving_seconds = time.perf_counter() - start

    def load_registered(self, intake: Intake) -> bool:
        """Take the data that the operator registered, and return whether there is any."""
        role, loaders = intake.role, self.replica.loaders
        if role in loaders:  # A feed lasts from call to call, and with it its place in the data.
            given = loaders.pop(role)
            make = (
                loader_feed.from_creator if inspect.isfunction(given) else loader_feed.from_loader
            )
            with contextlib.suppress(loader_feed.NothingCreatedError):
                self._registered[role] = make(self.replica, given, intake)
        if role in self._registered:
            self._feeds[role] = self._registered[role]
        elif role == "train" and overrides(self.replica.operator, "train_epoch"):
            self._feeds[role] = NoData()  # It may make up its own.
        return role in self._feeds

    def _drop_data(self) -> None:
        self._close_inbox()
        while self._feeds:
            self._feeds.popitem()[1].close()
        trim_memory()

    def fit(self, plan: FitPlan, resume: Snapshot | None = None) -> None:
        """Train. The results go to the driver as events."""
        feeds = self._feeds
        loop = Loop(self.replica, feeds["train"], feeds.get("validation"), plan, self._emit)
        loop.run(None if resume is None else resume.open())
        self._drop_data()

    def evaluate(self, plan: RunPlan) -> Any:
        """Return the statistics, on rank 0."""
        replica, feed = self.replica, self._feeds["validation"]
        runner = Runner(replica, plan.callbacks, self._emit)
        replica.timers._drain()
        runner._fire("before_run")
        stats, by_rank = Validation(replica, feed, runner, plan).run()
        if plan.profile:
            add_profile(replica, feed.moving_seconds, stats, by_rank)
        runner._fire("after_run")
        self._drop_data()
        return None if replica.rank else stats if plan.reduce_results else by_rank

    def probe(self, sample: Any, intake: Intake) -> Any:
        """Return the type of the predictions for a sample of rows, if this rank has one."""
        if sample is None:
            return None
        self.replica.set_training(False)
        return Predictor(self.replica, intake.selection, intake.batch_size).predict(sample).type

    def predict(self, pieces: Any, intake: Intake, plan: RunPlan) -> tuple[Any, Any]:
        """Predict Arrow batches if given any, else a creator's batches or what tasks ask for."""
        prediction = Prediction(self.replica, intake, plan, self._emit)
        result: Any = None
        with prediction.running():
            if pieces is not None:
                result = [prediction.predictor.predict(batches.from_bytes(p)) for p in pieces]
            elif self._inbox is not None:
                prediction.serve(self._inbox, self.finished)
            else:
                feed = self._feeds[intake.role]
                result = isinstance(feed, loader_feed.SplitDataset), prediction.shards_of(feed)
        self._drop_data()
        return result, self.replica.timers._drain()

    def interrupt(self) -> None:
        """Stop waiting for anyone. May be called from any thread."""
        self.finished.set()
        if self.collective is not None:
            self.collective.interrupt()

    def close(self) -> None:
        """Give up the data, the port and the group."""
        self._drop_data()
        self._registered.clear()
        if self._port is not None:  # It waits for callers that are still there, so not here.
            closing = threading.Thread(target=self._port.shutdown, daemon=True)
            closing.start()
            closing.join(1)
            self._port = None
        vars(self).pop("replica", None)
        if self.collective is not None:
            self.collective.close()


def _memory() -> int:
    """Return the memory of this machine, or of its container if that is less."""
    total = int(psutil.virtual_memory().total)
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError), open(path) as file:
            total = min(total, int(file.read()))
    return total
