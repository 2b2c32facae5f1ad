"""Connections that carry messages between the driver and a process that it has launched."""

import abc
import contextlib
import hmac
import itertools
import pickle
import secrets
import socket
import struct
import threading
from typing import Any

import cloudpickle

_LENGTH = struct.Struct("<Q")
_DIGEST = 32


class Connection(abc.ABC):
    """One end of a socket that carries messages.

    If the socket has a timeout, a silent peer raises TimeoutError.
    """

    def __init__(self, end: socket.socket) -> None:
        self.end = end
        self._reader = end.makefile("rb")
        self._writer = end.makefile("wb")
        self._sending = threading.Lock()

    def fileno(self) -> int:
        """Return the socket's file descriptor, for use with a selector."""
        return self.end.fileno()

    @abc.abstractmethod
    def send(self, *message: object) -> None:
        """Send some values. Any thread may call this."""

    @abc.abstractmethod
    def receive(self) -> tuple[Any, ...]:
        """Return the values of the next message, or raise OSError."""

    def close(self) -> None:
        """Close the connection. The peer sees that even if a forked process inherited this end."""
        with contextlib.suppress(OSError):
            self.end.shutdown(socket.SHUT_RDWR)
        for each in (self._reader, self._writer, self.end):
            with contextlib.suppress(OSError):
                each.close()


class SignedLink(Connection):
    """One end of a TCP connection whose messages are signed with an HMAC.

    A message is unpickled only if the other end signed it for this position in the stream.
    """

    def __init__(self, end: socket.socket, token: bytes, is_driver: bool) -> None:
        """Raise OSError unless the other end proves that it has the token, which is never sent."""
        super().__init__(end)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # So that no rank is orphaned.
        for name, seconds in (("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 30)):
            if hasattr(socket, name):
                end.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), seconds)
        end.sendall(own := secrets.token_bytes(_DIGEST))
        other = self._read(_DIGEST)
        self._own_key = hmac.digest(token, bytes([is_driver]) + own + other, "sha256")
        self._other_key = hmac.digest(token, bytes([not is_driver]) + other + own, "sha256")
        self._sent = itertools.count()
        self._received = itertools.count()
        self.send()
        self.receive()

    def _read(self, size: int) -> bytes:
        if len(content := self._reader.read(size)) < size:
            raise ConnectionResetError
        return content

    def _signature(self, key: bytes, turn: int, content: bytes) -> bytes:
        signature = hmac.new(key, _LENGTH.pack(turn), "sha256")
        signature.update(content)
        return signature.digest()

    def _read_signed(self, size: int) -> bytes:
        content = self._read(size)
        expected = self._signature(self._other_key, next(self._received), content)
        if not hmac.compare_digest(self._read(_DIGEST), expected):
            raise ConnectionRefusedError("A message does not carry the group's signature.")
        return content

    def send(self, *message: object) -> None:
        """Send some values. Any thread may call this."""
        content = cloudpickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending:
            for part in _LENGTH.pack(len(content)), content:
                self._writer.write(part)
                self._writer.write(self._signature(self._own_key, next(self._sent), part))
            self._writer.flush()

    def receive(self) -> tuple[Any, ...]:
        """Return the values of the next message, or raise OSError."""
        return pickle.loads(self._read_signed(*_LENGTH.unpack(self._read_signed(_LENGTH.size))))
