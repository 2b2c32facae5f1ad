"""Assigns ranks to a Trainer's processes, and spawns the processes of one machine."""

import os
import socket
import threading
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import psutil
import torch

from orca._model.settings import Recipe, Settings
from orca._model.weights import load_weights
from orca._runtime.cluster.environment import usable_cpus
from orca._runtime.placement import Meeting, Placement
from orca._workers.backends.base import WorkerLost
from orca._workers.backends.group import Group
from orca._workers.backends.local.backend import LocalProcesses
from orca._workers.jobs.base import Job
from orca._workers.worker import Worker
from orca.errors import WorkerError
from orca.learn.pytorch._operator import TrainingOperator

# No driver watches all the machines, so each process needs its own timeout.
_TIMEOUT_SECONDS = 1800
_EXIT_SECONDS = 30
_CLOSE_SECONDS = 3


@dataclass
class Machines:
    """This machine's rank, the number of machines, and the number of processes on each."""

    rank: int
    count: int
    processes: int
    meeting: Meeting | None

    def place(self, local_rank: int) -> tuple[Placement, socket.socket | None]:
        """Return a process's placement and, for global rank 0, the rendezvous socket."""
        rank = self.rank * self.processes + local_rank
        hosts = tuple(str(each // self.processes) for each in range(self.count * self.processes))
        gpus = torch.cuda.device_count()
        gpu = local_rank % gpus if gpus else None
        if len(hosts) == 1:
            return Placement(gpu=gpu), None
        address = "127.0.0.1"
        listener = None
        if isinstance(self.meeting, tuple):
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
                probe.connect(self.meeting)  # Sends nothing, but finds the route to the master.
                address = probe.getsockname()[0]
            if rank == 0:
                listener = socket.create_server(self.meeting, backlog=4096)
        cpus = usable_cpus()
        placement = Placement(
            rank=rank,
            hosts=hosts,
            address=address,
            meeting=self.meeting,
            cores=cpus,
            gpu=gpu,
            spin=self.processes <= cpus,
            patience=_TIMEOUT_SECONDS,
        )
        return placement, listener


def find_meeting(dist_url: str | None, machines: int) -> Meeting | None:
    """Return the rendezvous address or file. Environment variables override ``dist_url``."""
    url = urlsplit(dist_url or "env://")
    if url.scheme not in ("tcp", "file", "env"):
        raise ValueError(
            f"dist_url must be tcp://host:port, file://path or env://, not {dist_url!r}."
        )
    host = os.environ.get("MASTER_ADDR", url.hostname)
    port = os.environ.get("MASTER_PORT", url.port)
    if host and port:
        return host, int(port)
    if url.scheme != "file" and machines > 1:
        raise ValueError("Several machines need dist_url, or MASTER_ADDR and MASTER_PORT.")
    return url.path if url.scheme == "file" else None


def close_after_failure(worker: Worker) -> None:
    """Close a failed worker, waiting only briefly, as NCCL blocks until the other ranks close."""
    closing = threading.Thread(target=worker.close, daemon=True)
    closing.start()
    closing.join(_CLOSE_SECONDS)


class _Processes(LocalProcesses):
    relays_output = False

    def end(self, force: bool = False) -> None:
        """End the processes and wait, as rank 0 may hold the port that the next call needs."""
        super().end(force)
        psutil.wait_procs(self._processes, _EXIT_SECONDS)


@dataclass(frozen=True)
class _RunWorker(Job[int, tuple[Any, dict[str, Any]] | None]):
    """Runs a Trainer at a local rank. The first process returns its result and its weights."""

    trainer: Any

    def run(self, worker: Worker, argument: int) -> tuple[Any, dict[str, Any]] | None:
        result = self.trainer.run_worker(argument)
        if argument != 0:
            return None
        return result, self.trainer.model.cpu().state_dict()


def spawn(trainer: Any, machines: Machines) -> Any:
    """Call ``run_worker`` in new processes, and load the first one's weights into the model."""
    settings = Settings(device="cpu", num_workers=machines.processes, timeout=_TIMEOUT_SECONDS)
    backend = _Processes(Recipe(TrainingOperator), settings)
    failed = True
    offset = machines.rank * machines.processes
    try:
        group = Group(backend)
        machines.meeting = machines.meeting or backend.new_meeting()
        first = group.run(_RunWorker(trainer), range(group.size))[0]
        failed = False
    except (WorkerLost, WorkerError) as error:  # Its rank counts within this machine.
        rank = offset + (error.rank or 0)
        text = str(error).replace(f"rank {error.rank}", f"rank {rank}", 1)
        failure = WorkerError(text, rank)
        failure.details = getattr(error, "details", "")
        raise failure from error.__cause__
    finally:
        backend.end(force=failed)
    assert first is not None
    result, weights = first
    load_weights(trainer.model, weights)
    return result
