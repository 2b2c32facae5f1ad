"""Saves and loads a module's weights, also where its own ``state_dict`` leaves some out."""

from collections.abc import Mapping
from typing import Any

from torch import nn


def saved_tensors(module: nn.Module) -> list[Any]:
    """Return the parameters and buffers that a module's state dict holds, and not their copies."""
    # A module's own state_dict need not take keep_vars.
    names = module.state_dict().keys()
    everything = nn.Module.state_dict(module, keep_vars=True)
    return [tensor for name, tensor in everything.items() if name in names]


def load_weights(module: nn.Module, saved: Mapping[str, Any]) -> None:
    """Load a state dict. It may lack what the module's own state dict lacks.

    If the module has ``strict_loading = False``, it may lack more, and have other keys besides.
    """
    own = module.state_dict().keys()
    if getattr(module, "strict_loading", True) is False:
        if own and own.isdisjoint(saved):
            raise RuntimeError(
                f"None of the saved weights, such as {list(saved)[:3]}, is one of the model's, "
                f"such as {list(own)[:3]}."
            )
        module.load_state_dict(saved, strict=False)
        return
    has_own_loader = type(module).load_state_dict is not nn.Module.load_state_dict
    if has_own_loader or not own <= saved.keys():
        module.load_state_dict(saved)
    elif module.load_state_dict(saved, strict=False).unexpected_keys:
        module.load_state_dict(saved)  # It raises torch's own error.
