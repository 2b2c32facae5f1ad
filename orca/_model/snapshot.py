"""Training state as bytes, on its way between the driver and its own workers."""

import io
import pickle
from dataclasses import dataclass
from typing import Any, SupportsIndex

import cloudpickle
import torch


@dataclass(frozen=True)
class Snapshot:
    """The state of training at one moment. Unlike a checkpoint file, it is trusted."""

    epoch: int
    global_step: int
    content: bytes

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Snapshot":
        """Freeze a replica's state."""
        buffer = io.BytesIO()
        torch.save(state, buffer, pickle_module=cloudpickle)
        return cls(state["epoch"], state["global_step"], buffer.getvalue())

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        # Ray sends a buffer as it is, where it would first copy bytes while holding the GIL.
        content = pickle.PickleBuffer(self.content) if int(protocol) >= 5 else self.content
        return _received, (self.epoch, self.global_step, content)

    def open(self) -> dict[str, Any]:
        """Return a copy of the state."""
        state: dict[str, Any] = torch.load(io.BytesIO(self.content), "cpu", weights_only=False)
        return state

    def for_inference(self) -> "Snapshot":
        """Return only what prediction needs."""
        return Snapshot.of({**self.open(), "optimizers": [], "schedulers": [], "resume": None})


def _received(epoch: int, global_step: int, content: memoryview) -> Snapshot:
    return Snapshot(epoch, global_step, bytes(content))  # Ray's own memory goes when Ray does.
