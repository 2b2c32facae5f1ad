"""Lets snapshots and copies of the state refer to frozen weights instead of repeating them.

A weight is identified by a hash of its content, because nothing else reveals a change that was made
through ``.data``.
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

# Smaller tensors are not worth tracking separately.
_LEAST_BYTES = 8 << 10


def _digest(tensor: torch.Tensor) -> str:
    return hashlib.sha256(content_of(tensor).data).hexdigest()


def _is_large(value: Any) -> bool:
    return is_plain(value) and value.nbytes >= _LEAST_BYTES


class FrozenWeightCache:
    """Tracks frozen weights by hash, so that each is sent to the driver once.

    It also keeps a single copy of each, in a mapped file, for the copies of the state that a worker
    holds.
    """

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
        """Record the hashes of the weights that the driver already has."""
        self.sent = set(digests)

    def snapshot(self, state: dict[str, Any]) -> Snapshot:
        """Return a snapshot that omits the bytes of the frozen weights that were already sent."""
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
        """Return a copy of the state on the CPU. Copies share their frozen weights, in a file."""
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
        """Return a saved state without the frozen weights that still equal those in the models."""
        now = [module.state_dict() for module in self._look().models]
        frozen = set(map(id, self._frozen(now)))
        models = [
            {
                name: each
                for name, each in saved.items()
                if id(own.get(name)) not in frozen
                or not (torch.is_tensor(each) and torch.equal(each, own[name].cpu()))
            }
            for saved, own in zip(state["models"], now, strict=True)
        ]
        return {**state, "models": models}


def _filed(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Write tensors to an unnamed temporary file, and return their bytes as mapped from it.

    The operating system is then free to drop them from memory.
    """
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
    # Each tensor gets its own storage, because pickling a view pickles all of its storage.
    return {
        digest: torch.frombuffer(
            mapped, dtype=torch.uint8, count=each.nbytes, offset=places[digest]
        )
        for digest, each in tensors.items()
    }
