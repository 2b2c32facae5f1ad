"""Lets the user's code run in a process that is no worker's own, such as the driver."""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterator

import torch
import torch.distributed as dist

from orca._cluster.environment import variables
from orca._model.randomness import TURNS

_counting = threading.Lock()
# A mark for each block that uses the group which orca made.
_users: list[None] = []


@contextlib.contextmanager
def as_only_rank() -> Iterator[None]:
    """Give a block the random streams to itself and, if there is none, a process group of one."""
    with TURNS.take():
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
                    dist.destroy_process_group()


@contextlib.contextmanager
def without_greeting() -> Iterator[None]:
    """Drop the line that gloo prints for each new group, in the versions of torch that have it."""
    with contextlib.ExitStack() as stack:
        if (2, 8) <= torch.__version__ < (2, 12):  # type: ignore[operator]
            stack.callback(os.close, original := os.dup(1))
            stack.callback(os.dup2, original, 1)
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), 1)
        yield


def _start_group() -> None:
    hook = sys.excepthook  # torch would put the rank before each line of the user's tracebacks.
    with variables({"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}), without_greeting():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    sys.excepthook = hook
