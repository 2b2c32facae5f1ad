"""Communication among ranks: shared memory within a host, and gloo or NCCL between hosts."""

import contextlib
import datetime
import functools
import hmac
import itertools
import os
import pickle
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from orca._parallel import shared_memory
from orca._parallel.shared_memory import HostGroup, Invitation
from orca._parallel.single_rank import end_groups, without_greeting
from orca._runtime.placement import Placement
from orca._runtime.tensors import as_bytes
from orca.errors import ClusterError

T = TypeVar("T")
V = TypeVar("V")


@dataclass
class _Hosts:
    """How this rank communicates within its host and between hosts."""

    local: HostGroup | None = None
    # The first ranks of all hosts, where there are several.
    leaders: dist.ProcessGroup | None = None
    several: bool = False
    shared: bool = False


class Collective:
    """Runs collective operations for one rank. In a group of one, they return at once."""

    def __init__(self, place: Placement) -> None:
        self.rank = place.rank
        self.size = len(place.hosts)
        self.place = place
        self._hosts = _Hosts()
        self._joined = False
        self._waiting: int | None = None
        self._waits = itertools.count()
        # Started sums, with their wait numbers. On a GPU, a done future means only "enqueued".
        self._begun: list[tuple[int, dist.Work]] = []

    @property
    def waiting_on(self) -> int | None:
        """A number that identifies this rank's current wait for others, or None."""
        unfinished = (number for number, work in self._begun if not work.is_completed())
        return next(unfinished, None) if self._waiting is None else self._waiting

    def _begin_sum(self, tensor: torch.Tensor) -> dist.Work:
        work: dist.Work = dist.all_reduce(tensor, async_op=True)
        left = itertools.dropwhile(lambda each: each[1].is_completed(), self._begun)
        self._begun = [*left, (next(self._waits), work)]
        return work

    def join(self, backend: str, timeout: float, listener: socket.socket | None) -> None:
        """Join the process group. Rank 0 may pass a listening socket for the rendezvous."""
        place = self.place
        if place.meeting is None:
            return
        if interface := _interface_of(place.address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        patience = datetime.timedelta(seconds=place.patience)
        with self.waiting(), without_greeting():
            store: dist.Store
            if isinstance(place.meeting, str):  # It opens no port and asks no name server.
                store = dist.FileStore(place.meeting, self.size)
            else:
                store = self._open_store(place.meeting, max(timeout, 60), listener)
            store.set_timeout(patience)
            dist.init_process_group(
                backend, store=store, rank=self.rank, world_size=self.size, timeout=patience
            )
        self._joined = True
        if len(set(place.hosts)) < self.size:
            self._share_memory(patience)

    def _open_store(
        self, meeting: tuple[str, int], timeout: float, listener: socket.socket | None
    ) -> dist.Store:
        deadline = time.monotonic() + timeout
        while True:
            try:
                # Without a socket of ours, it would listen on every interface.
                store = dist.TCPStore(
                    *meeting,
                    world_size=self.size,
                    is_master=self.rank == 0,
                    timeout=datetime.timedelta(seconds=timeout),
                    wait_for_workers=False,
                    master_listen_fd=listener.detach() if listener else None,
                    use_libuv=torch.__version__ >= "2.8",  # Before that, it takes no socket.
                )
                # On a port that the user fixed, the previous group's store may still be open.
                if self.rank == 0 or store.add("orca/guests", 1) < self.size:
                    return store
            except dist.DistError:
                if self.rank == 0 or time.monotonic() > deadline:
                    raise
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"Another group meets at {meeting[0]}:{meeting[1]}. Use another port."
                )
            time.sleep(0.05)

    def _share_memory(self, patience: datetime.timedelta) -> None:
        """Set up shared memory among each host's ranks. If any cannot connect, none uses it."""
        place = self.place
        index = place.local_rank
        size = place.local_size
        firsts: dict[str, int] = {}
        for rank, host in enumerate(place.hosts):
            firsts.setdefault(host, rank)
        with contextlib.ExitStack() as stack:
            invitation = None
            links = []
            failed = False
            if index == 0 and size > 1:
                with contextlib.suppress(OSError):
                    invitation = Invitation(size)
                    stack.push(invitation.cleanup)
            paths = self.combine(invitation.path if invitation else "", list)
            if index:
                links = [socket.socket(socket.AF_UNIX)]
                try:
                    links[0].connect(paths[firsts[place.hosts[self.rank]]])
                except OSError:
                    failed = True
            if self.combine(failed, any):  # All ranks fall back on torch's collectives.
                for link in links:
                    link.close()
                return
            if invitation is not None:
                links = [invitation.listener.accept()[0] for _ in range(size - 1)]
                memory = invitation.memory
                for link in links:
                    socket.send_fds(link, [b"m"], [memory])
            elif index:
                (memory,) = socket.recv_fds(links[0], 1, 1)[1]
                stack.callback(os.close, memory)
            hosts = _Hosts(several=len(firsts) > 1, shared=True)
            if size > 1:
                hosts.local = HostGroup(index, size, links, memory, place.spin, self.waiting)
        if hosts.several:
            with self.waiting(), without_greeting():
                hosts.leaders = dist.new_group(list(firsts.values()), patience, backend="gloo")
        self._hosts = hosts

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark the block as a wait for other ranks, so that the driver can detect a deadlock."""
        self._waiting = next(self._waits)
        try:
            yield
        finally:
            self._waiting = None

    def _meet(self) -> None:
        """Check that this host's ranks are all about to exchange objects, if they share memory."""
        if self._hosts.local is not None:
            self._hosts.local.barrier(shared_memory.OBJECTS)

    def gather(self, value: T) -> list[T]:
        """Return all ranks' values on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [value]
        self._meet()
        content = self._signed(value)
        sizes = [torch.zeros(1, dtype=torch.int64) for _ in range(0 if self.rank else self.size)]
        with self.waiting():
            dist.gather(torch.tensor([len(content)]), sizes or None)
            if self.rank:
                dist.send(content, 0)
                return []
            contents = [content, *(torch.empty(int(n), dtype=torch.uint8) for n in sizes[1:])]
            for each in [dist.irecv(contents[rank], rank) for rank in range(1, self.size)]:
                assert each is not None
                each.wait()
        return list(map(self._opened, contents))

    def broadcast(self, value: T, source: int = 0) -> T:
        """Return the value of rank ``source`` on all ranks."""
        if self.size == 1:
            return value
        self._meet()
        content = self._signed(value if self.rank == source else None)
        size = torch.tensor([len(content)])
        with self.waiting():
            dist.broadcast(size, source)
            dist.broadcast(content := content.resize_(int(size)), source)
        return value if self.rank == source else self._opened(content)

    def exchange(self, values: list[T]) -> list[T]:
        """Send each rank its own value, and return what each rank has sent this one."""
        if self.size == 1:
            return values
        self._meet()
        contents = list(map(self._signed, values))
        sent = torch.tensor(list(map(len, contents)))
        with self.waiting():
            dist.all_to_all_single(sizes := torch.empty_like(sent), sent)
            received = torch.empty(int(sizes.sum()), dtype=torch.uint8)
            dist.all_to_all_single(received, torch.cat(contents), sizes.tolist(), sent.tolist())
        return list(map(self._opened, received.split(sizes.tolist())))

    def all_to_all(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """Send each rank so many of a tensor's rows, and return those that the ranks have sent."""
        if self.size == 1:
            return rows
        result = rows.new_empty(sum(received), *rows.shape[1:])
        with self.waiting():
            dist.all_to_all_single(result, rows.contiguous(), received, sent)
        return result

    def _signed(self, value: object) -> torch.Tensor:
        """Pickle a value, and prefix it with an HMAC under the group's secret."""
        content = pickle.dumps(value)
        signed = bytearray(hmac.digest(self.place.secret, content, "sha256") + content)
        return torch.frombuffer(signed, dtype=torch.uint8).clone()

    def _opened(self, signed: torch.Tensor) -> Any:
        """Verify a message's signature, and unpickle it.

        gloo accepts anyone who can reach its port, so unsigned bytes must never be unpickled.
        """
        view = signed.numpy().data
        if not hmac.compare_digest(view[:32], hmac.digest(self.place.secret, view[32:], "sha256")):
            raise RuntimeError(
                "A message between the workers does not carry the group's signature. Either they "
                "are out of step, as when only some call a collective, or a stranger sent it."
            )
        return pickle.loads(view[32:])

    def combine(self, value: V, merge: Callable[[list[V]], T]) -> T:
        """Apply ``merge`` to all ranks' values on rank 0, and return the result on all ranks."""
        values = self.gather(value)
        return self.broadcast([merge(values)] if values else [])[0]

    def broadcast_(self, tensors: list[torch.Tensor]) -> None:
        """Overwrite tensors in place with those of rank 0."""
        if self.size > 1 and tensors:
            self._meet()
            with self.waiting(), torch.no_grad():
                for tensor in tensors:
                    flat = tensor.contiguous()
                    dist.broadcast(as_bytes(flat), 0)
                    tensor.copy_(flat)

    def sum_numbers(self, numbers: list[float]) -> list[float]:
        """Return the sums over all ranks of a few numbers."""
        if self.size == 1:
            return numbers
        if self._hosts.local is not None and not self._hosts.several:
            return self._hosts.local.sum_numbers(numbers)
        tensor = torch.tensor(numbers, dtype=torch.float64)
        with self.waiting():
            return self.start_sum(tensor, 1.0).wait().tolist()

    def sum_value(self, value: float | torch.Tensor) -> float | torch.Tensor:
        """Return the sum over all ranks of a number or a tensor. It does not wait for a GPU."""
        if not isinstance(value, torch.Tensor):
            return self.sum_numbers([value])[0]
        total = value.float().clone()
        if self.size > 1:
            self._begin_sum(total).wait()
        return total

    @property
    def on_one_host(self) -> bool:
        """Whether all ranks share memory."""
        return self._hosts.local is not None and not self._hosts.several

    def sum_on_host(
        self, tensor: torch.Tensor, weight: float, out: torch.Tensor | None = None
    ) -> None:
        """Sum a flat ``weight * tensor`` over this host's ranks, in place or into ``out``."""
        assert self._hosts.local is not None
        self._hosts.local.sum_(tensor, weight, out)

    def gather_on_host(self, tensor: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
        """Return every rank's flat tensor, given their sizes. All ranks must be on one host."""
        assert self._hosts.local is not None
        return self._hosts.local.gather(tensor, sizes)

    def start_sum(
        self, tensor: torch.Tensor, weight: float
    ) -> "torch.futures.Future[torch.Tensor]":
        """Start summing a flat ``weight * tensor`` over all ranks, and return a future of it.

        ``tensor`` is overwritten.
        """
        hosts = self._hosts
        through_memory = hosts.shared and tensor.is_cpu and not tensor.is_sparse
        if through_memory and hosts.local is not None:
            hosts.local.sum_(tensor, weight)
        elif not weight:  # A sparse gradient keeps its indices, which the collective needs.
            (tensor._values() if tensor.is_sparse else tensor).zero_()  # noqa: SLF001
        elif weight != 1:
            tensor.mul_(weight)
        if tensor.is_sparse and tensor.is_cpu and self.on_one_host:
            tensor = self._sum_sparse(tensor.coalesce())
        elif tensor.is_sparse and not tensor.is_cpu:  # NCCL cannot sum these, but gloo can.
            with self.waiting():
                dist.all_reduce(total := tensor.cpu())
            tensor = total.to(tensor.device)
        elif not through_memory:
            return self._begin_sum(tensor).get_future().then(lambda done: done.value()[0])
        elif hosts.several:
            if self.place.local_rank == 0:
                with self.waiting():
                    dist.all_reduce(tensor, group=hosts.leaders)
            if hosts.local is not None:
                hosts.local.share_first_(tensor)
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        done.set_result(tensor)
        return done

    def _sum_sparse(self, own: torch.Tensor) -> torch.Tensor:
        """Sum sparse tensors in rank order, as gloo does, but several times faster."""
        indices = own.indices()
        values = own.values()
        marks = [len(values) * (rank == self.rank) for rank in range(self.size)]
        counts = list(map(int, self.sum_numbers(list(map(float, marks)))))
        row = values.shape[1:]
        axes = len(indices)
        all_indices = self.gather_on_host(indices.flatten(), [n * axes for n in counts])
        all_values = self.gather_on_host(values.flatten(), [n * row.numel() for n in counts])
        options: dict[str, Any] = {"is_coalesced": True, "check_invariants": False}
        parts = (
            torch.sparse_coo_tensor(i.view(axes, n), v.view(n, *row), own.shape, **options)
            for i, v, n in zip(all_indices, all_values, counts, strict=True)
        )
        return functools.reduce(torch.add, parts).coalesce()

    def send(self, content: memoryview, rank: int) -> None:
        """Send bytes to one rank."""
        with self.waiting():
            dist.send(torch.tensor([len(content)]), rank)
            dist.send(torch.frombuffer(bytearray(content), dtype=torch.uint8), rank)

    def receive(self, rank: int) -> memoryview:
        """Return the bytes that one rank sends."""
        size = torch.zeros(1, dtype=torch.int64)
        with self.waiting():
            dist.recv(size, rank)
            content = torch.empty(int(size), dtype=torch.uint8)
            dist.recv(content, rank)
        return content.numpy().data

    def interrupt(self) -> None:
        """Make the waits on shared memory fail, in this rank and in its peers on the host."""
        if self._hosts.local is not None:
            self._hosts.local.interrupt()

    def close(self) -> None:
        """Leave the process group."""
        if self._hosts.local is not None:
            self._hosts.local.close()
        self._hosts = _Hosts()
        self._begun = []
        if self._joined and dist.is_initialized():
            with self.waiting():  # NCCL waits here for the other ranks.
                end_groups()
        self._joined = False


def _interface_of(address: str) -> str | None:
    """Return the name of the network interface that has ``address``, if any.

    Without it, gloo binds to whatever the host's name resolves to.
    """
    import psutil  # An export may import this file where psutil is not installed.

    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            return name
    if address.startswith("127."):
        return socket.if_indextoname(1)  # Loopback is "lo" on Linux, and "lo0" on macOS.
    return None
