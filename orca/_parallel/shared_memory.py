"""Collectives among the ranks of one host, through shared memory.

The memory has no name, so nothing can be left behind or opened by another user, and the size of
/dev/shm does not matter. Ranks signal through sockets: a system call orders memory on any CPU, and
a closed socket shows at once that a peer has died.
"""

import contextlib
import mmap
import os
import select
import shutil
import socket
import struct
import tempfile
import time
from collections.abc import Callable

import torch

_SLOT_BYTES = 1 << 20
_SPIN_SECONDS = 0.003
# Above this many values in all, each rank sums a part instead of every rank summing the whole.
_SPLIT_ABOVE = 1 << 17
_TAG = struct.Struct("<qq")
GRADIENTS = 1
NUMBERS = 2
OBJECTS = 3


class PeerLostError(RuntimeError):
    """Raised when another rank has stopped. That rank's failure is the real cause."""


class Invitation:
    """The shared memory and the listening socket that a host's first rank offers the others."""

    def __init__(self, size: int) -> None:
        self.cleanup = contextlib.ExitStack()
        try:
            folder = tempfile.mkdtemp(prefix="orca-", dir="/tmp")  # Socket paths must be short.
            self.cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            if hasattr(os, "memfd_create"):
                self.memory = os.memfd_create("orca-gradients")
                self.cleanup.callback(os.close, self.memory)
                os.fchmod(self.memory, 0o600)
                # Reserved now, so that a shortage is an error here and no bus error later.
                os.posix_fallocate(self.memory, 0, 2 * size * _SLOT_BYTES)
            else:
                self.memory = self.cleanup.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
                os.write(self.memory, bytes(2 * size * _SLOT_BYTES))
            self.path = os.path.join(folder, "ranks")
            self.listener = self.cleanup.enter_context(socket.socket(socket.AF_UNIX))
            self.listener.bind(self.path)
            self.listener.listen(size)
        except OSError:
            self.cleanup.close()
            raise


class HostGroup:
    """Runs collectives among the ranks of one host.

    Sums are done in rank order, so the results are the same bit for bit in every run.
    """

    def __init__(
        self,
        index: int,
        size: int,
        links: list[socket.socket],
        memory: int,
        spin: bool,
        waiting: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self.index = index
        self.size = size
        self._links = links
        self._polls = {link: select.poll() for link in links}
        for link, poll in self._polls.items():
            poll.register(link, select.POLLIN)
        self._memory = mmap.mmap(memory, 2 * size * _SLOT_BYTES)
        # Two sets of slots alternate, so that one barrier per sum is enough.
        self._bytes = torch.frombuffer(self._memory, dtype=torch.uint8).view(2, size, _SLOT_BYTES)
        self._turn = 0
        self._views: dict[tuple[int, torch.dtype, int], tuple[torch.Tensor, ...]] = {}
        self._spin = _SPIN_SECONDS if spin else 0.0
        self._waiting = waiting

    def barrier(self, kind: int, count: int = 0) -> None:
        """Wait for all ranks, and raise unless they passed the same ``kind`` and ``count``."""
        tag = _TAG.pack(kind, count)
        links = self._links
        try:
            # The last peer need not arrive before it is told that all the others have.
            for link in links[:-1]:
                self._expect(link, tag)
            links[-1].send(tag)
            self._expect(links[-1], tag)
            for link in links[:-1]:
                link.send(tag)
        except OSError as error:
            raise PeerLostError("Another worker on this host has stopped.") from error

    def _expect(self, link: socket.socket, tag: bytes) -> None:
        ready = self._polls[link].poll
        if not ready(0):
            # Spin first: peers usually arrive in microseconds, and waking up takes far longer.
            deadline = time.perf_counter() + self._spin
            while not ready(0):
                if time.perf_counter() > deadline:
                    with self._waiting():
                        ready()
                    break
                os.sched_yield()
        received = link.recv(_TAG.size)
        if not received:
            raise ConnectionResetError
        if received != tag:
            raise RuntimeError(
                "The workers are out of step. Every rank must call the loss and run backward the "
                "same number of times. If some parameters get no gradient in some steps, pass "
                'ddp_options={"find_unused_parameters": True}.'
            )

    def _slots(self, like: torch.Tensor) -> tuple[torch.Tensor, ...]:
        self._turn ^= 1
        key = (self._turn, like.dtype, like.numel())
        if (slots := self._views.get(key)) is None:
            rows = self._bytes[self._turn].view(like.dtype)[:, : like.numel()]
            slots = self._views[key] = rows.unbind()
        return slots

    def _pieces(self, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if tensor.nbytes <= _SLOT_BYTES:
            return (tensor,)
        return tensor.split(_SLOT_BYTES // tensor.itemsize)

    def sum_(self, tensor: torch.Tensor, weight: float, out: torch.Tensor | None = None) -> None:
        """Sum a flat ``weight * tensor`` over the ranks, in place or into ``out``."""
        pieces = self._pieces(tensor)
        for piece, total in zip(pieces, pieces if out is None else self._pieces(out), strict=True):
            slots = self._slots(piece)
            count = piece.numel()
            if weight:
                torch.mul(piece, weight, out=slots[self.index])
            else:  # Multiplying by 0 would keep a NaN from a borrowed batch.
                slots[self.index].zero_()
            self.barrier(GRADIENTS, count)
            if self.size > 2 and count * self.size > _SPLIT_ABOVE:
                part = slice(count * self.index // self.size, count * (self.index + 1) // self.size)
                for slot in slots[1:]:
                    slots[0][part] += slot[part]
                self.barrier(GRADIENTS, count)
                total.copy_(slots[0])
            else:
                torch.add(slots[0], slots[1], out=total)
                for slot in slots[2:]:
                    total.add_(slot)

    def gather(self, tensor: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
        """Return each rank's flat tensor."""
        span = _SLOT_BYTES // tensor.itemsize
        parts = [tensor if r == self.index else tensor.new_empty(n) for r, n in enumerate(sizes)]
        for start in range(0, max(sizes), span):
            self._turn ^= 1
            slots = self._bytes[self._turn].view(tensor.dtype)
            pieces = [each[start : start + span] for each in parts]
            slots[self.index, : len(pieces[self.index])] = pieces[self.index]
            self.barrier(GRADIENTS, start)
            for rank, piece in enumerate(pieces):
                if rank != self.index:
                    piece.copy_(slots[rank, : len(piece)])
        return parts

    def share_first_(self, tensor: torch.Tensor) -> None:
        """Overwrite a flat tensor with that of the host's first rank."""
        for piece in self._pieces(tensor):
            slot = self._slots(piece)[0]
            if self.index == 0:
                slot.copy_(piece)
            self.barrier(GRADIENTS, piece.numel())
            if self.index:
                piece.copy_(slot)

    def sum_numbers(self, numbers: list[float]) -> list[float]:
        """Return the sums over ranks of a few numbers."""
        self._turn ^= 1
        layout = f"{len(numbers)}d"
        first = self._turn * self.size
        struct.pack_into(layout, self._memory, (first + self.index) * _SLOT_BYTES, *numbers)
        self.barrier(NUMBERS, len(numbers))
        starts = range(first * _SLOT_BYTES, (first + self.size) * _SLOT_BYTES, _SLOT_BYTES)
        rows = [struct.unpack_from(layout, self._memory, start) for start in starts]
        return [sum(column) for column in zip(*rows, strict=True)]

    def interrupt(self) -> None:
        """Make every wait on this rank's links fail, here and on its peers."""
        for link in self._links:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Close the sockets. The memory is freed with the last view of it."""
        for link in self._links:
            link.close()
