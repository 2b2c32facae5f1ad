"""Turns what the user gave, an instance or a creator, into a model, an optimizer or a loss."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from orca._batches.calling import Signature
from orca._model.instances import as_list, copy_together, is_instance
from orca.learn import _losses

_CONFIG_NAMES = ("config", "cfg", "conf", "_")
_TARGET_NAMES = ("target", "targets", "y", "y_true", "label", "labels")


def make_model(model: Any, config: dict[str, Any]) -> Any:
    """Return the models for an instance or ``f(config)``, or None if there is neither."""
    if model is None or is_instance(model, nn.Module):
        return model
    made = model(config)
    require(made, nn.Module, "model creator")
    return made


def make_optimizer(optimizer: Any, model: Any, config: dict[str, Any]) -> Any:
    """Return the optimizers for an instance or ``f(model, config)``."""
    if is_instance(optimizer, torch.optim.Optimizer):
        return optimizer
    made = optimizer(model, config)
    require(made, object, "optimizer creator", "param_groups")
    return made


def require(made: Any, kind: type, source: str, attribute: str = "forward") -> None:
    """Raise TypeError unless ``made`` is one or several of ``kind``, each with ``attribute``."""
    parts = as_list(made)
    if not parts or not all(isinstance(p, kind) and hasattr(p, attribute) for p in parts):
        raise TypeError(
            f"The {source} gave {made!r:.80}. It must return one, or a list or tuple of several."
        )


def make_loss(loss: Any, config: dict[str, Any]) -> Any:
    """Return the criterion for an instance, a class, ``f(config)`` or ``f(output, target)``."""
    if isinstance(loss, nn.Module):
        return copy_together({"loss": loss})["loss"]
    if isinstance(loss, Mapping):
        return {head: make_loss(each, config) for head, each in loss.items()}
    if loss is None or _losses.as_module(loss) is not loss:
        return loss
    signature = Signature.of(loss)
    called = loss.func if isinstance(loss, functools.partial) else loss
    if isinstance(called, type):
        return loss(config) if len(signature.required) == 1 else loss()
    takes_only_one = signature.accepts(1) and not signature.accepts(2)
    may_be_creator = len(signature.required) == 1 or takes_only_one
    if not may_be_creator:
        return loss
    if len(signature.positional) < 2 or signature.positional[0] in _CONFIG_NAMES:
        return loss(config)
    # The second parameter has a default, so this may be a loss or a creator. Call it to see: only a
    # creator returns a callable.
    if signature.positional[1] not in _TARGET_NAMES:
        with contextlib.suppress(AttributeError, KeyError, TypeError):
            made = loss(config)
            if callable(made):
                return made
    return loss
