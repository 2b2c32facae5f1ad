"""Helpers for this process's environment: its CPUs, its Java, its variables and its console."""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import TextIO

from orca.errors import ClusterError


def usable_cpus() -> int:
    """Return how many CPUs this process may use, within its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = file.read().split()
        count = min(count or 1, int(quota) // int(period))
    return max(count or 1, 1)


def require_java(minimum: int) -> None:
    """Raise ClusterError, with a one-line remedy, unless Spark will find a recent enough Java."""
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(os.path.join(home, "bin", "java") if home else "java")
    remedy = f"Install it (such as openjdk-{max(minimum, 17)}-jre-headless) or correct JAVA_HOME."
    answer = subprocess.run([java, "-version"], capture_output=True, text=True) if java else None
    match = answer and re.search(r'version "(?:1\.)?(\d+)', answer.stderr + answer.stdout)
    if not match:
        raise ClusterError(f"Spark needs Java {minimum} or later, and none was found. {remedy}")
    if int(match[1]) < minimum:
        raise ClusterError(f"Spark needs Java {minimum} or later, not {match[1]}. {remedy}")


@contextlib.contextmanager
def variables(values: dict[str, str]) -> Iterator[None]:
    """Set environment variables for a block, so that processes started in it inherit them."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class _Console(io.TextIOBase):
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(text)

    def flush(self) -> None:
        getattr(self._stream, "flush", bool)()


@contextlib.contextmanager
def whole_streams() -> Iterator[None]:
    """Wrap stdout and stderr if they lack file methods that Ray calls, as in some notebooks."""
    with contextlib.ExitStack() as stack:
        if not all(hasattr(sys.stdout, name) for name in ("fileno", "isatty")):
            stack.enter_context(contextlib.redirect_stdout(_Console(sys.stdout)))
        if not all(hasattr(sys.stderr, name) for name in ("fileno", "isatty")):
            stack.enter_context(contextlib.redirect_stderr(_Console(sys.stderr)))
        yield
