"""Shares one copy of a large value among a user's processes on a host.

The value's arrays are in an unnamed file that each process maps. The process that made the value
passes the file descriptor over an abstract Unix socket, so nothing is left on disk when the
processes end. On systems other than Linux, each process makes its own copy.
"""

import contextlib
import hashlib
import mmap
import os
import pickle
import socket
import struct
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any

from orca.errors import ClusterError

_LENGTH = struct.Struct("<Q")


class Shared:
    """A handle to a shared value. Until its maker closes it, other processes can map it by key."""

    def __init__(self, value: Any, cleanup: contextlib.ExitStack | None = None) -> None:
        self.value = value
        self._cleanup = cleanup or contextlib.ExitStack()

    def close(self) -> None:
        """Stop offering the value. Its memory is freed when the last view of it is gone."""
        self.value = None
        self._cleanup.close()


def _address(key: str) -> str:
    return f"\0orca-{os.getuid()}-{hashlib.sha256(key.encode()).hexdigest()}"


def _is_own(peer: socket.socket) -> bool:
    """Whether the process at the other end of a socket belongs to the same user."""
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("3i", credentials)[1] == os.getuid())


def find(key: str) -> Shared | None:
    """Return the value that a process on this host has made, or is making just now."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as maker:
        maker.connect(_address(key))
        for descriptor in socket.recv_fds(maker, 1, 1)[1] if _is_own(maker) else ():
            with open(descriptor, "rb") as file:
                return Shared(_mapped(file))
    return None


def share(key: str, make: Callable[[], Any], on_disk: bool) -> Shared:
    """Return the value for ``key``, calling ``make`` only if no process on this host has it."""
    # Try several times, as the process that makes the value may fail, or not be listening yet.
    attempts = 3 if sys.platform == "linux" else 0
    for _ in range(attempts):
        if found := find(key):
            return found
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            try:
                listener.bind(_address(key))
                listener.listen(4096)
            except OSError:
                continue
            file = stack.enter_context(_written(make(), on_disk))
            stack.callback(listener.shutdown, socket.SHUT_RDWR)
            threading.Thread(target=_hand_out, args=(listener, file), daemon=True).start()
            return Shared(_mapped(file), stack.pop_all())
    return Shared(make())


def _hand_out(listener: socket.socket, file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):
        while True:
            with listener.accept()[0] as peer, contextlib.suppress(OSError, ValueError):
                if _is_own(peer):
                    socket.send_fds(peer, [b"f"], [file.fileno()])


def _written(value: Any, on_disk: bool) -> IO[bytes]:
    buffers: list[pickle.PickleBuffer] = []
    outline = pickle.dumps(value, 5, buffer_callback=buffers.append)
    spans = []
    in_memory = not on_disk and hasattr(os, "memfd_create")
    file = open(os.memfd_create("orca-rows"), "w+b") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
    try:
        for buffer in buffers:
            spans.append((file.tell(), file.write(buffer.raw())))
            file.write(bytes(-file.tell() % 64))
        file.write(_LENGTH.pack(file.write(pickle.dumps((outline, spans)))))
        file.flush()
    except OSError as error:
        with contextlib.suppress(OSError):
            file.close()
        raise ClusterError(
            f"The rows cannot be written to {tempfile.gettempdir()}: {error.strerror}. Free space "
            "there, or set TMPDIR on the workers to a larger disk."
        ) from None
    return file


def _mapped(file: IO[bytes]) -> Any:
    # pyarrow.memory_map takes only a path, and this file has none.
    view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    (size,) = _LENGTH.unpack(view[-_LENGTH.size :])
    outline, spans = pickle.loads(view[-_LENGTH.size - size : -_LENGTH.size])
    return pickle.loads(outline, buffers=[view[start : start + length] for start, length in spans])
