"""Describes models and configs in a way that is the same in any process, to compare runs."""

import argparse
import contextlib
import dataclasses
import functools
import hashlib
import numbers
import os
import re
import types
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from orca._runtime.tensors import as_bytes, has_values

# These choose an optimizer's kernel, which depends on the device and changes no result.
_KERNEL_KEYS = ("params", "param_names", "fused", "foreach", "capturable")
_DEPTH = 3
_LONGEST_BYTES = 1 << 20


def outline(value: object, depth: int = _DEPTH) -> str:
    """Describe a value as text that has no memory address and depends on no accidental order.

    Objects and functions are described by their contents, down to ``depth`` levels.
    """
    if isinstance(value, Mapping):
        items = (f"{outline(key, depth)}: {outline(each, depth)}" for key, each in value.items())
        return "{" + ", ".join(sorted(items)) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(outline(each, depth) for each in value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(outline(each, depth) for each in value) + "]"
    if isinstance(value, np.generic):
        return outline(value.item())
    if isinstance(value, np.ndarray | torch.Tensor):
        return _outline_array(value)
    if isinstance(value, bytes) and len(value) > _LONGEST_BYTES:
        return _outline_array(np.frombuffer(value, np.uint8))
    contents = _contents(value)
    if contents is not None:
        return f"{type(value).__name__} {outline(contents, depth - 1) if depth else ''}"
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    return re.sub(r" at 0x\w+", "", repr(value))


def _contents(value: object) -> object:
    """Return the contents that describe an object better than its ``repr``, or None."""
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType):
        return _function_contents(value)
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if type(value).__repr__ is object.__repr__ and hasattr(value, "__dict__"):
        return {name: each for name, each in vars(value).items() if not name.startswith("_")}
    return None


def _function_contents(function: types.FunctionType) -> list[object]:
    """Return the names and the constants in a function, with those that it has closed over."""
    code = function.__code__
    constants = [each for each in code.co_consts if each is not function.__doc__]
    constants += function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is empty.
            constants.append(cell.cell_contents)
    return [code.co_names, list(filter(_is_setting, constants))]


def _is_setting(value: object) -> bool:
    """Whether a value is a number, a string that is not a path, or a tuple of those.

    Paths do not count, because they may differ from launch to launch.
    """
    if type(value) is tuple:
        return all(map(_is_setting, value))
    return isinstance(value, numbers.Real) or (isinstance(value, str) and os.sep not in value)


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
        "scheduler": digest(list(map(_scheduler_settings, schedulers))),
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
    """Return a layer's plain values, such as a dropout rate, also those in a dict."""
    settings: dict[str, object] = {"": layer.extra_repr()}
    for name, value in vars(layer).items():
        if isinstance(value, Mapping):
            # dict.items, so that a search which watches its config does not take this for a read.
            items = dict.items(value) if isinstance(value, dict) else value.items()
            held = {
                key: each
                for key, each in items
                if isinstance(key, str) and _is_setting(each)  # Hooks have integer keys.
            }
            if held:
                settings[name] = held
        elif _is_setting(value) and name != "training" and not name.startswith("_"):
            settings[name] = value
    return settings


def _shapes(layer: nn.Module) -> dict[str, object]:
    return {
        name: [parameter.requires_grad, *parameter.shape]
        for name, parameter in layer.named_parameters(recurse=False)
        if not nn.parameter.is_lazy(parameter)
    }


def _scheduler_settings(scheduler: object) -> list[object]:
    """Return a scheduler's type and state, and the functions that LambdaLR omits from its state."""
    state = scheduler.state_dict() if hasattr(scheduler, "state_dict") else None
    return [type(scheduler), state, getattr(scheduler, "lr_lambdas", None)]


def _optimizer_settings(optimizer: torch.optim.Optimizer) -> list[Any]:
    ignored = set(_KERNEL_KEYS)
    if isinstance(optimizer, torch.optim.AdamW):  # Only from torch 2.7 on does it say so.
        ignored.add("decoupled_weight_decay")
    groups = [
        {key: value for key, value in group.items() if key not in ignored}
        for group in optimizer.param_groups
    ]
    return [type(optimizer), groups]
