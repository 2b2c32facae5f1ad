"""Describes a model and a config in a way that a later process would repeat, to compare runs."""

import argparse
import dataclasses
import functools
import hashlib
import numbers
import re
import types
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from orca._model.parts import as_bytes, has_values

# These choose an optimizer's kernel, which depends on the device and changes no result.
_KERNEL_KEYS = ("params", "param_names", "fused", "foreach", "capturable")


def outline(value: object) -> str:
    """Return a text for a value that holds no address, and that follows no accidental order."""
    if isinstance(value, argparse.Namespace):
        return outline(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return outline({each.name: getattr(value, each.name) for each in dataclasses.fields(value)})
    if isinstance(value, Mapping):
        items = sorted(f"{outline(key)}: {outline(each)}" for key, each in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(outline, value))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(outline, value)) + "]"
    if isinstance(value, np.generic):
        return outline(value.item())
    if isinstance(value, np.ndarray | torch.Tensor):
        return _outline_array(value)
    if isinstance(value, functools.partial):
        return outline([value.func, value.args, value.keywords])
    if isinstance(value, types.FunctionType) and value.__name__ == "<lambda>":
        code = value.__code__
        constants = [each for each in code.co_consts if isinstance(each, str | int | float)]
        return outline([code.co_names, constants])
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    return re.sub(r" at 0x\w+", "", repr(value))


def digest(value: object) -> str:
    """Return a short checksum of a value's outline."""
    return hashlib.sha256(outline(value).encode(errors="replace")).hexdigest()[:16]


def describe(
    models: Sequence[nn.Module],
    optimizers: Sequence[torch.optim.Optimizer],
    schedulers: Sequence[object],
    loss: object,
) -> dict[str, str]:
    """Return a checksum of each part's kind, shapes and settings. Weights do not count."""
    if isinstance(loss, nn.Module):
        loss = [_layers(loss), list(loss.buffers())]
    return {
        "model": digest(list(map(_layers, models))),
        "optimizer": digest(list(map(_optimizer_settings, optimizers))),
        "scheduler": digest([type(each) for each in schedulers]),
        "loss": digest(loss),
    }


def _outline_array(array: np.ndarray | torch.Tensor) -> str:
    if isinstance(array, np.ndarray):
        if array.dtype.hasobject:
            return outline(array.tolist())
        content = array.tobytes()
    elif has_values(array):
        content = as_bytes(array.detach().cpu().contiguous()).numpy().tobytes()
    else:
        return type(array).__name__
    return f"array{tuple(array.shape)} {zlib.crc32(content)}"


def _layers(model: nn.Module) -> list[object]:
    return [
        [name, type(layer), _layer_settings(layer), _shapes(layer)]
        for name, layer in model.named_modules()
    ]


def _layer_settings(layer: nn.Module) -> dict[str, object]:
    """Return a layer's numbers, such as a dropout rate, also from a dict of hyperparameters."""
    settings: dict[str, object] = {"": layer.extra_repr()}
    for name, value in vars(layer).items():
        if isinstance(value, Mapping):
            # dict.items, so that a search which watches its config does not take this for a read.
            items = dict.items(value) if isinstance(value, dict) else value.items()
            held = {
                key: each
                for key, each in items
                if isinstance(key, str) and isinstance(each, numbers.Real)  # Hooks go by numbers.
            }
            if held:
                settings[name] = held
        elif isinstance(value, numbers.Real) and name != "training" and not name.startswith("_"):
            settings[name] = value
    return settings


def _shapes(layer: nn.Module) -> dict[str, object]:
    return {
        name: [parameter.requires_grad, *parameter.shape]
        for name, parameter in layer.named_parameters(recurse=False)
        if not nn.parameter.is_lazy(parameter)
    }


def _optimizer_settings(optimizer: torch.optim.Optimizer) -> list[Any]:
    groups = [
        {key: value for key, value in group.items() if key not in _KERNEL_KEYS}
        for group in optimizer.param_groups
    ]
    return [type(optimizer), groups]
