"""Lists a process's resources and package versions for ``check_cluster``.

It finds the versions without importing the packages.
"""

import contextlib
import glob
import importlib.metadata
import json
import platform
import socket
import sys
from collections.abc import Iterator
from typing import Any

from orca._runtime.cluster import environment, memory

_PACKAGES = ("torch", "ray", "pyspark", "pyarrow", "numpy", "pandas")


def _version(name: str) -> str | None:
    if loaded := getattr(sys.modules.get(name), "__version__", None):  # pip may not see it.
        return str(loaded)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)
    return None


def of_this_process() -> dict[str, Any]:
    """Return the host, its resources as far as this process may use them, and the versions."""
    return {
        "host": socket.gethostname(),
        "cores": environment.usable_cpus(),
        "memory": min(memory.limits().values()),
        "gpus": len(glob.glob("/dev/nvidia[0-9]*")),
        "python": platform.python_version(),
        **{name: _version(name) for name in _PACKAGES},
    }


def of_a_worker(operator: Any) -> dict[str, Any]:
    """Return ``of_this_process()`` with a worker's rank and device added."""
    return {"rank": operator.world_rank, "device": str(operator.device), **of_this_process()}


def in_task(_: object) -> Iterator[Any]:
    """Yield ``of_this_process()`` as one row of JSON, from a Spark task."""
    import pyarrow as pa

    yield pa.RecordBatch.from_pylist([{"facts": json.dumps(of_this_process())}])
