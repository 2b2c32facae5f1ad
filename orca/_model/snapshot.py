"""Training state as bytes, on its way between the driver and its own workers."""

import dataclasses
import io
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, SupportsIndex

import cloudpickle
import torch

# The bytes of frozen weights by their digests. None stands for a piece that was sent before.
Pieces = dict[str, bytes | None]


@dataclass(frozen=True)
class Snapshot:
    """The state of training at one moment. Unlike a checkpoint file, it is trusted."""

    epoch: int
    global_step: int
    content: bytes
    pieces: Pieces = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        state: dict[str, Any],
        digests: Mapping[int, str] | None = None,
        pieces: Pieces | None = None,
    ) -> "Snapshot":
        """Freeze a replica's state. The tensors with these ids are among the pieces."""

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, value: Any) -> Any:
                if digests and id(value) in digests:
                    return _piece, (digests[id(value)], value.data_ptr(), value.dtype, value.shape)
                return super().reducer_override(value)

        module: Any = SimpleNamespace(__name__="pickle", Pickler=Pickler)
        torch.save(state, buffer := io.BytesIO(), module)
        return cls(state["epoch"], state["global_step"], buffer.getvalue(), pieces or {})

    def completed(self, earlier: Pieces) -> "Snapshot":
        """Return it with the pieces that were sent before."""
        pieces = {digest: each or earlier[digest] for digest, each in self.pieces.items()}
        return dataclasses.replace(self, pieces=pieces)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        # Ray sends a buffer as it is, where it would first copy bytes while holding the GIL.
        wrap = pickle.PickleBuffer if int(protocol) >= 5 else bytes
        pieces = {digest: each and wrap(each) for digest, each in self.pieces.items()}
        return _received, (self.epoch, self.global_step, wrap(self.content), pieces)

    def open(self) -> dict[str, Any]:
        """Return a copy of the state."""
        pieces, opened = self.pieces, dict[tuple[str, int], torch.Tensor]()

        def piece(digest: str, home: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
            if (digest, home) not in opened:  # Tied weights stay tied, and equal ones apart.
                content = bytearray(pieces[digest] or b"")
                opened[digest, home] = torch.frombuffer(content, dtype=dtype)
            return opened[digest, home].view(shape)

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                ours = (module, name) == (__name__, _piece.__name__)
                return piece if ours else super().find_class(module, name)

        module = SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
        try:
            return dict(torch.load(io.BytesIO(self.content), "cpu", module, weights_only=False))
        finally:  # The classes are in a cycle, and must not keep the weights until it is collected.
            pieces, opened = {}, {}

    def for_inference(self) -> "Snapshot":
        """Return only what prediction needs."""
        return Snapshot.of({**self.open(), "optimizers": [], "schedulers": [], "resume": None})


def _piece(*place: object) -> None:
    """Stands in a snapshot's pickle for what only ``open`` can look up."""
    raise pickle.UnpicklingError(f"Only Snapshot.open can find the piece {place}.")


def _received(epoch: int, step: int, content: memoryview, pieces: dict[str, Any]) -> Snapshot:
    # Copies, as Ray's own memory goes when Ray does.
    own = {digest: each if each is None else bytes(each) for digest, each in pieces.items()}
    return Snapshot(epoch, step, bytes(content), own)
