"""Names temporary files after their process, so that the files of dead processes can be found."""

import hashlib
import os
import re
import socket
import time
import uuid

NAME = re.compile(r"orca-(?P<machine>[0-9a-f]{12})-(?P<pid>\d{1,9})-[0-9a-f]{16}")
# Another machine's process cannot be checked, so its files count as abandoned after this.
_IDLE_SECONDS = 24 * 3600


def new_name() -> str:
    """Return a name that is unique, and that tells which process made it."""
    return f"orca-{_machine()}-{os.getpid()}-{uuid.uuid4().hex[-16:]}"


def has_ended(name: re.Match[str]) -> bool:
    """Whether the process that made a name ran on this machine and has exited."""
    if name["machine"] != _machine():
        return False
    try:
        os.kill(int(name["pid"]), 0)  # Signal 0 only asks whether the process exists.
    except ProcessLookupError:
        return True
    except PermissionError:  # It is another user's.
        return False
    return False


def is_stale(modified: float) -> bool:
    """Whether a temporary file that was last written at this time can no longer be in use."""
    return time.time() - modified > _IDLE_SECONDS


def _machine() -> str:
    """Return an id for this host and its PID namespace.

    Containers may share a host name and yet not see each other's processes.
    """
    process_namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return hashlib.sha256(f"{socket.gethostname()} {process_namespace}".encode()).hexdigest()[:12]
