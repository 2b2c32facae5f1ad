"""Pickles the modules of torch's that refuse it. It imports torch only to load one."""

import copyreg
import io
import sys
from typing import Any


def saved_script(module: Any) -> bytes:
    """Return a TorchScript module as bytes."""
    sys.modules["torch"].jit.save(module, buffer := io.BytesIO())
    return buffer.getvalue()


def loaded_script(content: bytes) -> Any:
    """Take back what ``saved_script`` returned."""
    import torch

    return torch.jit.load(io.BytesIO(content))


def _parameter(module: Any, name: str) -> Any:
    return dict(module.named_parameters())[name]


class Reducer:
    """Serves one pickle."""

    def __init__(self) -> None:
        # A script's parameters come back with it, and an optimizer must be given those.
        self._owners: dict[int, tuple[Any, str, object]] = {}

    def __call__(self, value: Any) -> tuple[Any, ...] | None:
        """Return how to rebuild a value, if it needs help."""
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
