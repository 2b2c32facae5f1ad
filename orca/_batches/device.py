"""Getting batches onto a GPU beside its work, and not between its steps."""

import contextlib
import dataclasses
import queue
import threading
from collections.abc import Iterator
from contextvars import copy_context
from typing import Any, TypeVar

import torch

from orca._arrow import nested

T = TypeVar("T")
# How many batches are ready at most, and the share of a GPU's free memory that rows may take.
_AHEAD = 2
_SHARE = 1 / 8


def room_on(device: torch.device) -> int:
    """Return how many bytes of rows may stay on a device. The model has yet to grow."""
    return int(torch.cuda.mem_get_info(device)[0] * _SHARE) if device.type == "cuda" else 0


class Uploads:
    """Copies to one device, on a stream of their own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batch: T) -> T:
        """Return a batch on the device, ready for the work that is enqueued next."""
        return batch if self.device.type == "cpu" else self._arrived(*self._sent(batch))

    def _sent(self, batch: Any) -> tuple[Any, list[torch.Tensor], Any]:
        """Return the batch, its new tensors, and the event that follows their copies."""
        made: list[torch.Tensor] = []
        others = False

        def copy(leaf: Any) -> Any:
            nonlocal others
            if not torch.is_tensor(leaf) or leaf.layout != torch.strided:
                others = True
            elif leaf.is_cpu:
                leaf = (
                    leaf.contiguous() if 0 in leaf.stride() else leaf
                )  # Expanded ones do not pin.
                pinned = leaf.pin_memory() if self._stream else leaf
                made.append(leaf := pinned.to(self.device, non_blocking=True))
            return leaf

        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            batch = nested.apply(copy, batch)
            event = self._stream.record_event() if self._stream and made else None
        return (nested.apply(self._by_itself, batch) if others else batch), made, event

    def _by_itself(self, leaf: Any) -> Any:
        """Move what has its own way, as a PackedSequence or a graph has, on the usual stream."""
        if callable(getattr(leaf, "to", None)) and not isinstance(leaf, type):
            moved = leaf.to(self.device)
            return leaf if moved is None else moved
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            twin = object.__new__(type(leaf))
            for field in dataclasses.fields(leaf):
                part = nested.apply(self._by_itself, getattr(leaf, field.name))
                object.__setattr__(twin, field.name, part)
            return twin
        return leaf

    def _arrived(self, batch: Any, made: list[torch.Tensor], event: Any) -> Any:
        if event is not None:
            (working := torch.cuda.current_stream(self.device)).wait_event(event)
            for each in made:
                each.record_stream(working)
        return batch

    def ahead(self, batches: Iterator[T]) -> Iterator[T]:
        """Yield batches that another thread has cut, pinned and uploaded."""
        ready: queue.Queue[Any] = queue.Queue(_AHEAD)
        unwanted = threading.Event()

        def produce() -> None:
            try:
                if self._stream:
                    torch.cuda.set_device(self.device)
                for batch in batches:
                    ready.put(self._sent(batch))
                    if unwanted.is_set():
                        break
                last: BaseException = StopIteration()
            except BaseException as error:
                last = error
            ready.put(last)

        threading.Thread(target=copy_context().run, args=(produce,), daemon=True).start()
        item = None
        try:
            while not isinstance(item := ready.get(), BaseException):
                yield self._arrived(*item)
            if not isinstance(item, StopIteration):
                raise item
        finally:  # The thread must be done with the rows before they are freed.
            unwanted.set()
            with contextlib.suppress(queue.Empty):
                while not isinstance(item, BaseException):
                    item = ready.get(timeout=10)
