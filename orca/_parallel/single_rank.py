"""Runs the user's code as a single rank in a process that is not a worker, such as the driver."""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterator

import torch
import torch.distributed as dist

from orca._runtime.cluster.environment import variables
from orca._runtime.randomness import RNG_LOCK

_counting = threading.Lock()
# One entry for each running block that uses the process group that orca created.
_users: list[None] = []


@contextlib.contextmanager
def as_only_rank() -> Iterator[None]:
    """Run a block under the RNG lock, in a process group of one rank if none exists."""
    with RNG_LOCK.take():
        with _counting:
            if ours := bool(_users) or not dist.is_initialized():
                if not dist.is_initialized():
                    _start_group()
                _users.append(None)
        try:
            yield
        finally:
            with _counting:
                del _users[:ours]
                if ours and not _users and dist.is_initialized():
                    end_groups()


@contextlib.contextmanager
def without_greeting() -> Iterator[None]:
    """Silence the line that gloo prints for each new group in torch 2.8 to 2.11."""
    with contextlib.ExitStack() as stack:
        if (2, 8) <= torch.__version__ < (2, 12):  # type: ignore[operator]
            stack.callback(os.close, original := os.dup(1))
            stack.callback(os.dup2, original, 1)
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), 1)
        yield


def end_groups() -> None:
    """Destroy the default process group and all others."""
    backends = []
    if torch.__version__ < "2.8":
        # Here a group holds the GIL while it waits for gloo's threads, which may need the GIL.
        # A backend that outlives its group does the waiting itself, and lets go of the GIL.
        groups, cpu = dist.distributed_c10d._world.pg_map, torch.device("cpu")  # noqa: SLF001
        backends = [g._get_backend(cpu) for g in groups if cpu in g._device_types]  # noqa: SLF001
    dist.destroy_process_group()
    backends.clear()


def _start_group() -> None:
    hook = sys.excepthook  # torch would put the rank before each line of the user's tracebacks.
    with variables({"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}), without_greeting():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    sys.excepthook = hook
