"""Where a Trainer's processes stand, and spawning those of one machine."""

import os
import pickle
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import cloudpickle
import torch
import torch.multiprocessing

from orca._backends.group import as_error
from orca._backends.host import describe
from orca._cluster.environment import usable_cpus
from orca._distributed.placement import Placement
from orca.errors import WorkerError

# No driver watches these processes, so they give up on each other by themselves.
_PATIENCE_SECONDS = 1800


@dataclass
class Machines:
    """This machine among the others. Each runs the same number of processes."""

    rank: int
    count: int
    processes: int
    meeting: str | tuple[str, int] | None

    def place(self, local_rank: int) -> tuple[Placement, socket.socket | None]:
        """Return a process's placement and, for the very first, the socket where all meet."""
        rank = self.rank * self.processes + local_rank
        hosts = tuple(str(each // self.processes) for each in range(self.count * self.processes))
        gpus = torch.cuda.device_count()
        gpu = local_rank % gpus if gpus else None
        if len(hosts) == 1:
            return Placement(gpu=gpu), None
        address, listener = "127.0.0.1", None
        if isinstance(self.meeting, tuple):
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
                probe.connect(self.meeting)  # It sends nothing, and shows the way to the master.
                address = probe.getsockname()[0]
            listener = None if rank else socket.create_server(self.meeting, backlog=4096)
        cpus = usable_cpus()
        spin = self.processes <= cpus
        return Placement(
            rank, hosts, address, self.meeting, cpus, gpu, spin, _PATIENCE_SECONDS
        ), listener


def find_meeting(dist_url: str | None, machines: int) -> str | tuple[str, int] | None:
    """Return where the processes meet. The environment wins over ``dist_url``."""
    url = urlsplit(dist_url or "env://")
    if url.scheme not in ("tcp", "file", "env"):
        raise ValueError(
            f"dist_url must be tcp://host:port, file://path or env://, not {dist_url!r}."
        )
    host, port = (
        os.environ.get("MASTER_ADDR", url.hostname),
        os.environ.get("MASTER_PORT", url.port),
    )
    if host and port:
        return host, int(port)
    if url.scheme != "file" and machines > 1:
        raise ValueError("Several machines need dist_url, or MASTER_ADDR and MASTER_PORT.")
    return url.path if url.scheme == "file" else None


def spawn(trainer: Any, machines: Machines) -> Any:
    """Call ``run_worker`` in new processes. The model takes the first one's weights."""
    with tempfile.TemporaryDirectory(prefix="orca-") as folder:
        machines.meeting = machines.meeting or f"{folder}/ranks"
        Path(folder, "trainer").write_bytes(cloudpickle.dumps(trainer))
        try:
            torch.multiprocessing.spawn(_run, (folder,), machines.processes)
        except torch.multiprocessing.ProcessExitedException as error:
            failures = [pickle.loads(file.read_bytes()) for file in Path(folder).glob("failure-*")]
            if causes := [each for each in failures if not each[1].secondary] or failures:
                failure = as_error(*causes[0])
                raise failure from failure.__cause__
            rank = machines.rank * machines.processes + error.error_index
            raise WorkerError(f"The worker of rank {rank} died: {error}", rank) from None
        result, weights = pickle.loads(Path(folder, "result").read_bytes())
    trainer.model.load_state_dict(weights)
    return result


def _run(local_rank: int, folder: str) -> None:
    trainer = pickle.loads(Path(folder, "trainer").read_bytes())
    try:
        result = trainer.run_worker(local_rank)
    except Exception as error:
        failure = trainer.config.get("global_rank", local_rank), describe(error)
        Path(folder, f"draft-{local_rank}").write_bytes(pickle.dumps(failure))
        os.rename(f"{folder}/draft-{local_rank}", f"{folder}/failure-{local_rank}")
        raise SystemExit(1) from None
    if local_rank == 0:
        weights = trainer.model.cpu().state_dict()
        Path(folder, "result").write_bytes(cloudpickle.dumps((result, weights)))
