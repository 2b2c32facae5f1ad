"""Tracks the changes that training makes to a replica outside its state dicts.

That is ``requires_grad``, the optimizers' groups, the layers' plain attributes, and the tensors of
the loss or outside a model's state dict. Only changes are kept, so a file does not override what a
later estimator is built with.
"""

import copy
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from orca._model.parts import Parts
from orca._model.weights import saved_tensors
from orca._runtime.log import warn
from orca._runtime.tensors import as_bytes, has_values

_PLAIN = (type(None), bool, int, float, str)
# A larger list, dict or array is data, such as a vocabulary, and not worth a copy each snapshot.
_MOST_ITEMS = 1000
TORCHS_OWN = frozenset(vars(nn.Module()))
# Attributes that orca and lazy layers set temporarily.
_PASSING = ("log", "_trainer", "_initialize_hook", "_load_hook")
# A larger constant, such as an attention mask, is not worth a copy.
_SPARE_BYTES = 8 << 10


def checksum(tensor: torch.Tensor) -> int:
    """Return a number that changes whenever a tensor's values do."""
    return zlib.crc32(as_bytes(tensor.detach().resolve_conj().cpu().contiguous()).numpy().data)


class UntrackedState:
    """Records how a replica differs from when it was built. Keys are ``"owner:attribute"``."""

    def __init__(self, look: Callable[[], Parts], device: torch.device) -> None:
        self._look = look
        self._device = device
        parts = look()
        # The frozen normalisation layers that stay in evaluation mode while their model trains.
        self._held: set[nn.Module] = set()
        stored = (t for model in parts.models for t in saved_tensors(model))
        ids = set(map(id, stored))
        self._stored = {key for key, tensor in _registered(parts) if id(tensor) in ids}
        self._others = {path: _marks(layer) for path, layer in parts.layers.items()}
        self._built = self._values(parts)
        tensors = self._tensors(parts)
        self._checksums = {key: checksum(tensor) for key, tensor in tensors.items()}
        # The size and absolute sum of the model tensors that no state dict holds. They show whether
        # a rebuild has reproduced those tensors.
        self._sizes = {
            key: [tensor.numel(), float(tensor.detach().abs().double().nan_to_num(0, 0, 0).sum())]
            for key, tensor in tensors.items()
            if key.startswith("model") and tensor.is_floating_point()
        }
        # Once changed, a value is kept for good: a hook that runs again may change it again.
        self._touched: set[str] = set()

    def set_training(self, models: list[nn.Module], training: bool) -> None:
        """Set the models' mode. Frozen normalisation layers in evaluation mode stay in it."""
        self._note_held(self._look())
        for model in models:
            model.train(training)
        for layer in filter(_is_frozen_norm, self._held):
            layer.eval()

    def held_in(self, model: nn.Module) -> list[str]:
        """Return the names of a model's layers that stay in evaluation mode while it trains."""
        held = set(filter(_is_frozen_norm, self._held))
        return [name for name, layer in model.named_modules() if layer in held]

    def _note_held(self, parts: Parts) -> None:
        for model in parts.models:
            if model.training:  # Under a root in evaluation mode, a layer's mode says nothing.
                layers = set(model.modules())
                self._held -= layers
                self._held |= {
                    each for each in layers if not each.training and _is_frozen_norm(each)
                }

    def _values(self, parts: Parts) -> dict[str, Any]:
        self._note_held(parts)
        values: dict[str, Any] = {}
        for path, layer in parts.layers.items():
            values[f"{path}:held"] = layer in self._held
            # A number may describe a cache, so it must not be restored without that cache.
            if _marks(layer) == self._others.get(path):
                for name, value in _attributes(layer):
                    if _is_plain(value):
                        values[f"{path}:{name}"] = copy.deepcopy(value)
        for name, parameter in parts.parameters.items():
            values[f"{name}:requires_grad"] = parameter.requires_grad
        for index, optimizer in enumerate(parts.optimizers):
            values[f"optimizer{index}:groups"] = parts.layout(optimizer)
            values[f"optimizer{index}:fused"] = optimizer.param_groups[0].get("fused")
        return values

    def _tensors(self, parts: Parts) -> dict[str, torch.Tensor]:
        tensors = {key: tensor for key, tensor in _registered(parts) if key not in self._stored}
        for path, layer in parts.layers.items():
            if _marks(layer) == self._others.get(path):
                tensors |= {f"{path}:{n}": v for n, v in _attributes(layer) if _is_statistic(v)}
        loose = {f"{n}:": each for n, each in parts.parameters.items() if n.startswith("loose.")}
        return {key: tensor for key, tensor in (tensors | loose).items() if has_values(tensor)}

    def note(self) -> dict[str, Any]:
        """Return ``[value when built, value now]`` for each value that has changed so far."""
        now = self._values(self._look())
        self._touched |= {key for key, value in now.items() if _differ(value, self._built.get(key))}
        return {key: [self._built.get(key), now[key]] for key in now if key in self._touched}

    def state_dict(self) -> dict[str, Any]:
        """Return the changed values and tensors, for a snapshot."""
        tensors = self._tensors(self._look())
        for key, tensor in tensors.items():
            if key not in self._touched and checksum(tensor) != self._checksums.get(key):
                self._touched.add(key)
        changed = {key: tensor.detach() for key, tensor in tensors.items() if key in self._touched}
        sizes = {key: size for key, size in self._sizes.items() if key not in self._touched}
        return {"values": self.note(), "tensors": changed, "sizes": sizes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Apply saved changes. A value is skipped if this replica was built with another one."""
        parts = self._look()
        self._put_all(parts, state["tensors"])
        for key, (built, value) in state["values"].items():
            if not _differ(built, self._built.get(key)):
                self._set(parts, key, value)
                self._touched.add(key)
        for key, (count, size) in state["sizes"].items():
            own = self._sizes.get(key, (None, 0))
            if own[0] == count and not math.isclose(own[1], size, rel_tol=1e-4):
                warn(
                    f"{key.replace(':', '.')} is not what the model was trained with, and no state "
                    "dict holds it. If it is random, draw it from torch's own generator, or make "
                    "it a persistent buffer."
                )

    def beyond(self, other: "UntrackedState") -> dict[str, Any]:
        """Return the state that makes another build of the same creators what this one is."""
        tensors = self._tensors(self._look())
        built = other._built  # noqa: SLF001
        checksums = other._checksums  # noqa: SLF001
        return {
            "values": {
                key: [built.get(key), value]
                for key, value in self._built.items()
                if _differ(value, built.get(key))
            },
            "tensors": {
                key: tensor.detach()
                for key, tensor in tensors.items()
                if self._checksums[key] != checksums.get(key)
            },
        }

    def attributes(self) -> dict[str, Any]:
        """Return the layers' plain attributes that have changed."""
        layers = self._look().layers
        changed = self.note()
        places = {key: key.rsplit(":", 1) for key in changed}
        return {k: changed[k][1] for k, (at, n) in places.items() if at in layers and n != "held"}

    def set_attributes(self, earlier: dict[str, Any]) -> None:
        """Restore what ``attributes`` returned. Later changes revert to the values as built."""
        parts = self._look()
        wanted = self._built | earlier
        for key in self.attributes().keys() & wanted.keys():
            self._set(parts, key, wanted[key])

    def spares(self) -> dict[str, torch.Tensor]:
        """Return the small tensors that ``state_dict`` leaves out, in case they change later."""
        unchanged = (
            (k, t) for k, t in self._tensors(self._look()).items() if k not in self._touched
        )
        return {key: tensor.detach() for key, tensor in unchanged if tensor.nbytes <= _SPARE_BYTES}

    def put_back(self, tensors: dict[str, Any], spares: dict[str, Any]) -> None:
        """Restore the tensors that ``state_dict`` and ``spares`` returned."""
        later = (self.state_dict()["tensors"].keys() & self._checksums.keys()) - tensors.keys()
        for key in sorted(later - spares.keys()):
            warn(
                f"{key.replace(':', '.')} first changed after the best epoch, and no state dict "
                "holds it, so it keeps its last value. Make it a persistent buffer."
            )
        tensors = tensors | {key: spares[key] for key in later & spares.keys()}
        self._put_all(self._look(), tensors)

    def _put_all(self, parts: Parts, tensors: dict[str, Any]) -> None:
        for key, saved in tensors.items():
            if _put(parts, key, saved.to(self._device)):
                self._touched.add(key)

    def _set(self, parts: Parts, key: str, value: Any) -> None:
        owner, name = key.rsplit(":", 1)
        optimizers = {f"optimizer{index}": each for index, each in enumerate(parts.optimizers)}
        if owner in parts.parameters:
            parts.parameters[owner].requires_grad = value
        elif owner in optimizers and name == "groups":
            parts.regroup(optimizers[owner], value)
        elif owner in optimizers:
            for group in optimizers[owner].param_groups:
                group[name] = value
        elif (layer := parts.layers.get(owner)) is not None and name == "held":
            if value or layer in self._held:
                (self._held.add if value else self._held.discard)(layer)
                layer.train(not value)
        elif layer is not None:
            setattr(layer, name, copy.deepcopy(value))


def _is_plain(value: object, depth: int = 3) -> bool:
    """Whether a value is a number, a text, or a small array or container of those."""
    if type(value) in _PLAIN:
        return True
    if isinstance(value, np.generic | np.ndarray):
        return value.dtype.kind in "biuf" and value.size <= _MOST_ITEMS
    if isinstance(value, dict) and type(value) is dict:
        value = [*value, *value.values()]
    if not (isinstance(value, list | tuple) and type(value) in (list, tuple)):
        return False
    if depth == 0 or len(value) > _MOST_ITEMS:
        return False
    return all(_is_plain(each, depth - 1) for each in value)


def _differ(first: Any, second: Any) -> bool:
    """Whether two plain values differ. Two NaNs count as equal."""
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        both_arrays = type(first) is type(second)
        return not (both_arrays and np.array_equal(first, second, equal_nan=True))
    if isinstance(first, dict) and isinstance(second, dict):
        return _differ(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) != len(second) or any(map(_differ, first, second))
    if isinstance(first, list | tuple | dict) or isinstance(second, list | tuple | dict):
        return True
    return bool(first != second and (first == first or second == second))


def _is_frozen_norm(layer: nn.Module) -> bool:
    tracks = getattr(layer, "track_running_stats", False) is True
    return tracks and not any(each.requires_grad for each in layer.parameters())


def _is_statistic(value: Any) -> bool:
    return has_values(value) and not value.requires_grad


def _attributes(layer: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in vars(layer).items() if name not in TORCHS_OWN)


def _marks(layer: nn.Module) -> dict[str, object]:
    """Summarise a layer's attributes that cannot be saved, to notice when one appears or grows."""
    marks: dict[str, object] = {}
    for name, value in _attributes(layer):
        if _is_plain(value):
            continue
        if isinstance(value, dict | list | set):
            marks[name] = len(value)
        elif name not in _PASSING:
            marks[name] = value.shape if _is_statistic(value) else None
    return marks


def _registered(parts: Parts) -> Iterator[tuple[str, torch.Tensor]]:
    for path, layer in parts.layers.items():
        named = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
        yield from ((f"{path}:{name}", tensor) for name, tensor in named)


def _put(parts: Parts, key: str, saved: torch.Tensor) -> bool:
    """Give a tensor its saved value, and return whether there was a place for it."""
    owner, name = key.rsplit(":", 1)
    layer = parts.layers.get(owner)
    own = getattr(layer, name, None) if name else parts.parameters.get(owner)
    if has_values(own) and own.shape == saved.shape:
        own.data.copy_(saved)
    elif not name and own is None and parts.optimizers:  # A callback made it, and may again.
        parts.parameters[owner] = nn.Parameter(saved.clone())
    elif layer is None or isinstance(own, nn.Parameter):
        return False
    elif hasattr(layer, name):
        setattr(layer, name, saved.clone())
    else:
        layer.register_buffer(name, saved.clone(), persistent=False)
    return True
