"""Pickles the torch modules that refuse plain pickling. It imports torch only to load one."""

import copyreg
import io
import sys
from typing import Any


def saved_script(module: Any) -> bytes:
    """Return a TorchScript module as bytes."""
    sys.modules["torch"].jit.save(module, buffer := io.BytesIO())
    return buffer.getvalue()


def loaded_script(content: bytes) -> Any:
    """Load a TorchScript module from the bytes that ``saved_script`` returned."""
    import torch

    return torch.jit.load(io.BytesIO(content))


def _parameter(module: Any, name: str) -> Any:
    return dict(module.named_parameters())[name]


class Reducer:
    """Reduces TorchScript and parametrized modules for a pickler. Use one for each pickle."""

    def __init__(self) -> None:
        # Loading a scripted module recreates its parameters, and an optimizer must refer to those.
        self._owners: dict[int, tuple[Any, str, object]] = {}

    def __call__(self, value: Any) -> tuple[Any, ...] | None:
        """Return the reduce tuple for a value, or None if it needs no special handling."""
        torch = sys.modules.get("torch")
        if id(value) in self._owners:
            return _parameter, self._owners[id(value)][:2]
        if torch is None or not issubclass(type(value), torch.nn.Module):
            return None
        if isinstance(value, torch.jit.ScriptModule):
            self._owners |= {id(p): (value, name, p) for name, p in value.named_parameters()}
            return loaded_script, (saved_script(value),)
        if torch.nn.utils.parametrize.is_parametrized(value):
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        return None
