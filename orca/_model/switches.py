"""Saves and restores the process-wide settings that a user's code commonly changes.

Such a change would otherwise affect whatever runs in the process next.
"""

import os
from dataclasses import dataclass
from typing import Any

import torch

_OF_TORCH = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (torch.get_num_threads, torch.set_num_threads),
]


@dataclass(frozen=True)
class Switches:
    """The environment variables and torch's global settings at one moment."""

    environment: dict[str, str]
    of_torch: list[Any]

    @classmethod
    def now(cls) -> "Switches":
        """Capture the current settings."""
        return cls(dict(os.environ), [get() for get, _ in _OF_TORCH])

    def restore(self) -> None:
        """Restore the settings that have changed since."""
        for name in set(os.environ) - set(self.environment):
            del os.environ[name]
        os.environ.update(self.environment)
        for (get, assign), value in zip(_OF_TORCH, self.of_torch, strict=True):
            if get() != value:
                assign(value)  # type: ignore[operator]
