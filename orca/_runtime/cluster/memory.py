"""Finds this process's memory limits: of its machine, its control groups and its address space."""

import contextlib
import os
import resource
import socket
from collections import Counter
from pathlib import Path

import psutil


def machine() -> str:
    """Return a name that all containers on this machine share."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def free_addresses() -> int | None:
    """Return how many more bytes this process may map, or None if there is no limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return None
    return max(limit - int(psutil.Process().memory_info().vms), 0)


def limits(root: Path = Path("/")) -> dict[str, int]:
    """Return each memory limit in bytes, under a key shared by all processes under that limit."""
    name = machine()
    found = {name: int(psutil.virtual_memory().total)}
    if (free := free_addresses()) is not None:
        found[f"{name}/{socket.gethostname()}/{os.getpid()}"] = free
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            # In a container the path may be the host's, and the mount its own group.
            for group in (own := Path(path.lstrip("/")), *own.parents):
                file = mount / group / ("memory.limit_in_bytes" if controllers else "memory.max")
                with contextlib.suppress(OSError, ValueError):
                    found[f"{name}/{file.stat().st_ino}"] = int(file.read_text())
    return found


def shares(workers: list[dict[str, int]]) -> list[int]:
    """Return each worker's bytes, given its ``limits()``, if every limit is shared evenly."""
    sharing = Counter(name for each in workers for name in each)
    return [min(size // sharing[name] for name, size in each.items()) for each in workers]
