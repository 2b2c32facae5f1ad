"""The driver's listening port, which the processes of long tasks connect to."""

import contextlib
import secrets
import socket
import threading

from orca._runtime.cluster.connections import SignedLink
from orca._runtime.cluster.long_task import Arrival

_GREETING_SECONDS = 30


class RankListener:
    """Accepts authenticated connections from the tasks' processes, up to the group's size.

    It stays open while the tasks run, so that a late process is turned away without an error.
    """

    def __init__(self, host: str, group_size: int) -> None:
        self.token = secrets.token_bytes(32)
        self._expected = group_size
        self.arrived: list[tuple[Arrival, SignedLink]] = []
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host.strip("[]"), 0), family=family, backlog=4096)
        self.port: int = self._listener.getsockname()[1]
        self._lock = threading.RLock()
        threading.Thread(target=self._accept, name="orca-rank-listener", daemon=True).start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                end = self._listener.accept()[0]
                threading.Thread(target=self._greet, args=(end,), daemon=True).start()

    def _greet(self, end: socket.socket) -> None:
        with contextlib.suppress(OSError):
            end.settimeout(_GREETING_SECONDS)
            link = SignedLink(end, self.token, is_driver=True)
            (arrival,) = link.receive()
            with self._lock:
                link.send(welcome := len(self.arrived) < self._expected)
                if welcome:
                    self.arrived.append((arrival, link))
                    return
        with contextlib.suppress(OSError), end:
            end.shutdown(socket.SHUT_RDWR)

    def keep(self, count: int) -> list[tuple[Arrival, SignedLink]]:
        """Return the first ``count`` connections, and turn away all others, now and later."""
        with self._lock:
            self._expected = 0
            others = self.arrived[count:]
            self.arrived = self.arrived[:count]
        for _, link in others:
            link.close()
        return self.arrived

    def close(self) -> None:
        """Stop listening, and close all connections."""
        with contextlib.suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)  # That ends the wait in accept.
        self.keep(0)
