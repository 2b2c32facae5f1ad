"""Uploads batches to a GPU while it computes, so that steps do not wait for them."""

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
# The most batches to upload ahead, and the share of a GPU's free memory that rows may take.
_AHEAD = 2
_SHARE = 1 / 8


def room_on(device: torch.device) -> int:
    """Return how many bytes of rows may stay on a device, leaving room for the model to grow."""
    return int(torch.cuda.mem_get_info(device)[0] * _SHARE) if device.type == "cuda" else 0


class Uploads:
    """Copies batches to one device, on a separate CUDA stream."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batch: T) -> T:
        """Return a batch on the device, ready for the work that is enqueued next."""
        return batch if self.device.type == "cpu" else self._arrived(*self._sent(batch))

    def _sent(self, batch: Any) -> tuple[Any, list[torch.Tensor], Any]:
        """Start a batch's upload. Return the batch, its new tensors, and an event for the end."""
        made: list[torch.Tensor] = []
        others = False

        def copy(leaf: Any) -> Any:
            nonlocal others
            if not torch.is_tensor(leaf) or leaf.layout != torch.strided:
                others = True
            elif leaf.is_cpu:
                if 0 in leaf.stride():  # An expanded tensor cannot be pinned.
                    leaf = leaf.contiguous()
                pinned = leaf.pin_memory() if self._stream else leaf
                leaf = pinned.to(self.device, non_blocking=True)
                made.append(leaf)
            return leaf

        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            batch = nested.apply(copy, batch)
            event = self._stream.record_event() if self._stream and made else None
        return (nested.apply(self._by_itself, batch) if others else batch), made, event

    def _by_itself(self, leaf: Any) -> Any:
        """Move a dataclass, or an object with its own ``to``, on the default stream.

        A PackedSequence and a graph are such objects.
        """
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
            working = torch.cuda.current_stream(self.device)
            working.wait_event(event)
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
