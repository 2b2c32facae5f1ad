"""Serialises training state, to send it between the driver and its own workers."""

import dataclasses
import io
import pickle
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, SupportsIndex

import cloudpickle
import numpy as np
import torch

from orca._model.stored_tensors import StoredTensor
from orca._runtime import pickling
from orca._runtime.tensors import as_bytes, has_values

# The bytes of large tensors, by name. A frozen tensor's name is its digest, and its value is None
# if it was sent before.
Pieces = dict[str, np.ndarray | None]
# NumPy copies a tensor this large several times as fast as torch.save, as it asks for huge pages.
_APART_BYTES = 1 << 20


def is_plain(value: Any) -> bool:
    """Whether a value is a tensor that its bytes, dtype and shape describe completely."""
    dense = type(value) is torch.Tensor and has_values(value) and value.is_contiguous()
    return dense and not (value.is_conj() or value.is_neg() or value.requires_grad or vars(value))


def content_of(tensor: torch.Tensor) -> np.ndarray:
    """Return the bytes of a plain tensor, uncopied if it is on the CPU."""
    return as_bytes(tensor.cpu()).numpy()


@dataclass(frozen=True)
class Snapshot:
    """The state of training at one moment. Unlike a checkpoint file, it is trusted."""

    epoch: int
    global_step: int
    content: bytes
    pieces: Pieces = field(default_factory=dict)
    # The folders of its stored tensors.
    folders: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls,
        state: dict[str, Any],
        digests: Mapping[int, str] | None = None,
        pieces: Pieces | None = None,
    ) -> "Snapshot":
        """Serialise a replica's state.

        ``digests`` maps the ids of the tensors that are already in ``pieces`` to their names.
        """
        own = dict(pieces or {})
        prefix = uuid.uuid4().hex

        def piece_of(value: Any) -> str | None:
            if digests and id(value) in digests:
                return digests[id(value)]
            if not is_plain(value) or not value.is_cpu or value.nbytes < _APART_BYTES:
                return None
            if (name := f"{prefix} {value.data_ptr()} {value.nbytes}") not in own:
                own[name] = content_of(value).copy()
                seen.append(value)  # Keep it alive, so that no other tensor reuses its address.
            return name

        def reduce(value: Any, usual: pickling.Reducer) -> Any:
            if isinstance(value, StoredTensor):
                folders.add(value.folder)
            if (name := piece_of(value)) is None:
                return usual(value)
            return _piece, (name, value.data_ptr(), value.dtype, value.shape)

        seen: list[torch.Tensor] = []
        folders: set[str] = set()
        buffer = io.BytesIO()
        torch.save(state, buffer, pickling.as_module(reduce))
        progress = state["epoch"], state["global_step"]
        made = cls(*progress, buffer.getvalue(), dict(own), frozenset(folders))
        # The function outlives this call in a reference cycle, and must not keep the weights alive.
        own.clear()
        seen.clear()
        return made

    def completed(self, earlier: Pieces) -> "Snapshot":
        """Return the snapshot with its omitted pieces filled in from ``earlier``."""
        pieces = {
            name: earlier[name] if each is None else each for name, each in self.pieces.items()
        }
        return dataclasses.replace(self, pieces=pieces)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        # Ray sends a buffer as it is, where it would first copy bytes while holding the GIL.
        wrap: Any = pickle.PickleBuffer if int(protocol) >= 5 else bytes
        pieces = {name: each if each is None else wrap(each) for name, each in self.pieces.items()}
        return _received, (self.epoch, self.global_step, wrap(self.content), pieces, self.folders)

    def open(self) -> dict[str, Any]:
        """Return a copy of the state."""
        pieces = self.pieces
        opened = dict[tuple[str, int], torch.Tensor]()

        def piece(digest: str, home: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
            if (digest, home) not in opened:  # Tied weights stay tied, and equal ones apart.
                opened[digest, home] = torch.from_numpy(np.array(pieces[digest])).view(dtype)
            return opened[digest, home].view(shape)

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                ours = (module, name) == (__name__, _piece.__name__)
                return piece if ours else super().find_class(module, name)

        module = SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
        try:
            return dict(torch.load(io.BytesIO(self.content), "cpu", module, weights_only=False))
        finally:  # The classes are in a reference cycle, which must not keep the weights alive.
            pieces = {}
            opened = {}

    def for_inference(self) -> "Snapshot":
        """Return a snapshot of only what prediction needs, with no separate pieces."""
        state: dict[str, Any] = {**self.open(), "optimizers": [], "schedulers": [], "resume": None}
        torch.save(state, buffer := io.BytesIO(), cloudpickle)  # Equal states give equal bytes.
        return Snapshot(self.epoch, self.global_step, buffer.getvalue())


def _piece(*place: object) -> None:
    """A placeholder in a snapshot's pickle for a tensor that only ``open`` can look up."""
    raise pickle.UnpicklingError(f"Only Snapshot.open can find the piece {place}.")


def _received(
    epoch: int, step: int, content: memoryview, pieces: dict[str, Any], folders: frozenset[str]
) -> Snapshot:
    def own(piece: Any) -> Any:
        """Copy a piece out of Ray's memory, which is freed when Ray stops."""
        kept = piece is None or isinstance(piece, np.ndarray)
        return piece if kept else np.frombuffer(piece, np.uint8).copy()

    copies = {name: own(each) for name, each in pieces.items()}
    return Snapshot(epoch, step, bytes(content), copies, folders)
