"""A replica's frozen weights, which snapshots and copies refer to and do not repeat.

They are known by their content, as nothing shows a change that was made through ``.data``.
"""

import copy
import hashlib
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from orca._arrow import nested
from orca._model.parts import Parts
from orca._model.snapshot import Snapshot, content_of, is_plain
from orca._runtime.tensors import has_values

# A smaller tensor is not worth a piece of its own.
_LEAST_BYTES = 8 << 10


def _digest(tensor: torch.Tensor) -> str:
    return hashlib.sha256(content_of(tensor).data).hexdigest()


def _is_large(value: Any) -> bool:
    return is_plain(value) and value.nbytes >= _LEAST_BYTES


class FrozenWeightCache:
    """What the driver has of them already, and the one copy that a worker may have to keep."""

    def __init__(self, look: Callable[[], Parts]) -> None:
        self._look = look
        self.sent: set[str] = set()
        self._kept: dict[str, torch.Tensor] = {}

    def _frozen(self, models: list[Any]) -> Iterator[torch.Tensor]:
        """Yield the large tensors in the models' state dicts that no optimizer steps."""
        parts = self._look()
        stepped = set(map(id, parts.stepped()))
        for module, saved in zip(parts.models, models, strict=True):
            for name, own in module.named_parameters(remove_duplicate=False):
                trains = own.requires_grad and (id(own) in stepped or not stepped)
                if not trains and _is_large(saved.get(name)):
                    yield saved[name]

    def note_sent(self, digests: Iterable[str]) -> None:
        """Say which weights the driver has already."""
        self.sent = set(digests)

    def snapshot(self, state: dict[str, Any]) -> Snapshot:
        """Return a snapshot that lacks the pieces which the last one had."""
        frozen = list(self._frozen(state["models"]))
        digests = {id(each): _digest(each) for each in frozen}
        known = self.sent | set(digests.values())
        shapes = {each.shape for each in frozen}
        for leaf in nested.leaves(state.get("resume")) if known else ():  # Callbacks' copies.
            if _is_large(leaf) and leaf.shape in shapes and (digest := _digest(leaf)) in known:
                digests[id(leaf)] = digest
                frozen.append(leaf)
        by_digest = {digests[id(each)]: each for each in frozen}
        pieces = {
            digest: None if digest in self.sent else content_of(each).copy()
            for digest, each in by_digest.items()
        }
        self.sent = set(pieces)
        return Snapshot.of(state, digests, pieces)

    def copy(self, state: dict[str, Any], models: bool = True) -> dict[str, Any]:
        """Return a copy on the CPU. Frozen weights go to a file, once for all such copies."""
        frozen = {id(t): (_digest(t), t) for t in (self._frozen(state["models"]) if models else ())}
        wanted = dict(frozen.values())
        state = state if models else {**state, "models": None}
        filed = {each.data_ptr() for each in self._kept.values()}
        self._kept = {digest: each for digest, each in self._kept.items() if digest in wanted}
        self._kept |= _filed({d: each for d, each in wanted.items() if d not in self._kept})
        memo: dict[int, Any] = {
            key: self._kept[digest].view(each.dtype).view(each.shape)
            for key, (digest, each) in frozen.items()
        }
        for leaf in nested.leaves(state):
            if has_values(leaf) and id(leaf) not in memo:
                own = leaf.data_ptr() not in filed
                memo[id(leaf)] = leaf.detach().to("cpu", copy=True) if own else leaf
        return copy.deepcopy(state, memo)

    def changed(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return a copy's state without the frozen weights that the models have as they were."""
        now = [module.state_dict() for module in self._look().models]
        frozen = set(map(id, self._frozen(now)))
        models = [
            {
                name: each
                for name, each in saved.items()
                if id(own.get(name)) not in frozen or not torch.equal(each, own[name].cpu())
            }
            for saved, own in zip(state["models"], now, strict=True)
        ]
        return {**state, "models": models}


def _filed(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the bytes of tensors in a file without a name, which the system need not cache."""
    if not tensors:
        return {}
    places = {}
    with tempfile.TemporaryFile(prefix="orca-weights-") as file:
        for digest, each in tensors.items():
            places[digest] = file.tell()
            file.write(content_of(each).data)
            file.write(bytes(-each.nbytes % 64))
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    # A storage each, as the pickle of a view holds all of its storage.
    return {
        digest: torch.frombuffer(
            mapped, dtype=torch.uint8, count=each.nbytes, offset=places[digest]
        )
        for digest, each in tensors.items()
    }
