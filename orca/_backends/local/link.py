"""Messages between the driver and one of its processes, over a socket that no one else has."""

import contextlib
import pickle
import socket
import threading
from typing import Any

import cloudpickle


class Link:
    """One end. With a timeout on the socket, a peer that has stopped is a TimeoutError."""

    def __init__(self, end: socket.socket) -> None:
        self.end = end
        self._reader, self._writer = end.makefile("rb"), end.makefile("wb")
        self._sending = threading.Lock()

    def fileno(self) -> int:
        """Return the descriptor, to wait for."""
        return self.end.fileno()

    def send(self, *message: object) -> None:
        """Send some values. Any thread may call this."""
        with self._sending:
            cloudpickle.dump(message, self._writer, pickle.HIGHEST_PROTOCOL)
            self._writer.flush()

    def receive(self) -> tuple[Any, ...]:
        """Return the values of the next message, or raise OSError."""
        try:
            return pickle.load(self._reader)
        except (EOFError, pickle.UnpicklingError) as error:
            raise ConnectionResetError from error

    def close(self) -> None:
        """Hang up. The peer sees that even if a forked process has inherited this end."""
        with contextlib.suppress(OSError):
            self.end.shutdown(socket.SHUT_RDWR)
        for each in (self._reader, self._writer, self.end):
            with contextlib.suppress(OSError):
                each.close()
