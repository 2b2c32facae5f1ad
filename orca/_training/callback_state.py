"""Saves and restores the callbacks' attributes, including their references into the replica."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from orca._arrow import nested
from orca._model import checkpoint_file
from orca._model.replica import Replica
from orca._model.replica_state import on_cpu
from orca._model.untracked_state import checksum
from orca._runtime.log import warn
from orca._runtime.tensors import has_values
from orca.learn.pytorch.callbacks._base import Callback

# For each callback: the name of its class, and some of its attributes.
Saved = list[tuple[str, dict[str, Any]]]
# Tags of the tuples that replace a reference to one of the replica's objects, and any other
# object that has a state dict.
_LIVE = "orca.live"
_STATE = "orca.state_dict"


class CallbackState:
    """Tracks the callbacks' attributes for snapshots.

    Only attributes that have changed are saved, so a resumed run keeps new constructor arguments.
    """

    def __init__(self, replica: Replica, callbacks: list[Callback]) -> None:
        """Record the callbacks' attributes before any hook has run."""
        self._replica = replica
        self._callbacks = callbacks
        self._initial = self._attributes()
        self._given = [_checksums(each) for each in self._initial]

    def note_start(self) -> None:
        """Record the attributes again after ``before_run``, which also runs on resuming."""
        self._initial = [
            {key: copy.deepcopy(each) for key, each in own.items() if not _has_arrays(each)}
            for own in self._attributes()
        ]

    def _live(self) -> dict[str, Any]:
        """Return, by name, the replica's objects that a callback may refer to."""
        replica = self._replica
        parts = self._replica.parts()
        live: dict[str, Any] = {**parts.layers, **parts.parameters, **parts.buffers}
        for index, optimizer in enumerate(replica.optimizers):
            name = f"optimizer{index}"
            groups = optimizer.param_groups
            live |= {name: optimizer, f"{name}.groups": groups}
            live |= {f"{name}.groups.{number}": group for number, group in enumerate(groups)}
        live |= {f"scheduler{index}": each for index, each in enumerate(replica.schedulers)}
        others = {"operator": replica.operator, "criterion": replica.criterion}
        return live | {name: each for name, each in others.items() if each is not None}

    def _attributes(self) -> list[dict[str, Any]]:
        live = self._live() if self._callbacks else {}
        names = {id(each): name for name, each in live.items()}
        by_storage = {_storage_key(each): name for name, each in live.items() if has_values(each)}

        def mark(value: Any) -> Any:
            if id(value) in names:
                return _LIVE, names[id(value)]
            if has_values(value) and value.numel() and _storage_key(value) in by_storage:
                name = by_storage[_storage_key(value)]
                return _LIVE, name, tuple(value.shape), value.stride(), value.storage_offset()
            return None

        def saved(value: Any) -> Any:
            stateful = hasattr(type(value), "state_dict") and hasattr(value, "load_state_dict")
            if stateful and id(value) not in names:
                return _STATE, _replaced(value.state_dict(), mark)
            return _replaced(value, mark)

        attributes = []
        for callback in self._callbacks:
            own = {key: saved(each) for key, each in vars(callback).items()}
            attributes.append({k: v for k, v in own.items() if checkpoint_file.can_hold(v)})
        return attributes

    def state_dict(self) -> Saved:
        """Return what has changed in each callback."""
        state = []
        rows = zip(self._callbacks, self._attributes(), self._initial, self._given, strict=True)
        for callback, now, initial, given in rows:
            sums = _checksums({key: each for key, each in now.items() if key in given})
            same = {key for key in sums if sums[key] == given[key]}
            for key, each in now.items():
                if key in initial and not _has_arrays(each) and each == initial[key]:
                    same.add(key)
            changed = {key: each for key, each in now.items() if key not in same}
            state.append((type(callback).__name__, on_cpu({"values": changed})["values"]))
        return state

    def load_state_dict(self, state: Saved) -> None:
        """Restore each callback from the next saved state with the same class name."""
        saved = list(state)
        live = self._live()

        def unmark(value: Any) -> Any:
            if not _is_marked(value, _LIVE) or value[1] not in live:
                return None
            _, name, *view = value
            return live[name].detach().as_strided(*view) if view else live[name]

        for callback in self._callbacks:
            names = [each for each, _ in saved]
            name = type(callback).__name__
            if name not in names:
                continue
            _, attributes = saved.pop(names.index(name))
            for key, value in attributes.items():
                own = vars(callback).get(key)
                value = _replaced(value, unmark)
                if not _is_marked(value, _STATE):
                    vars(callback)[key] = value
                elif hasattr(own, "load_state_dict"):
                    own.load_state_dict(value[1])  # type: ignore[union-attr]
                else:
                    warn(f"{name}.{key} starts afresh. To have it restored, make it in before_run.")


def _storage_key(tensor: torch.Tensor) -> tuple[int, torch.dtype]:
    """Return a key that all views of a tensor's storage with the same dtype share."""
    return tensor.untyped_storage().data_ptr(), tensor.dtype


def _is_marked(value: Any, mark: str) -> bool:
    return type(value) is tuple and len(value) > 1 and type(value[0]) is str and value[0] == mark


def _has_arrays(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor | np.ndarray) for leaf in nested.leaves(value))


def _checksums(attributes: dict[str, Any]) -> dict[str, list[object]]:
    """Return checksums that detect a change in each state dict, which may be a whole model's."""
    return {
        key: [checksum(leaf) if has_values(leaf) else repr(leaf) for leaf in nested.leaves(each)]
        for key, each in attributes.items()
        if _is_marked(each, _STATE)
    }


def _replaced(value: Any, replace: Callable[[Any], Any], within: tuple[int, ...] = ()) -> Any:
    """Apply ``replace`` to a nested value, keys included. Where it gives None, keep the part."""
    replacement = replace(value)
    if replacement is not None:
        return replacement
    if id(value) in within or not isinstance(value, dict | list | tuple | set):
        return value
    inside = (*within, id(value))
    before = [x for pair in value.items() for x in pair] if isinstance(value, dict) else list(value)
    after = [_replaced(each, replace, inside) for each in before]
    if all(new is old for new, old in zip(after, before, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(after[::2], after[1::2], strict=True))
    return type(value)(*after) if hasattr(value, "_fields") else type(value)(after)
