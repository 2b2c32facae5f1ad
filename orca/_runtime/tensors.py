"""Small questions about tensors."""

from typing import Any, TypeGuard

import torch
from torch import nn


def has_values(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether this is a dense tensor, and not one that still waits to learn its shape."""
    dense = (
        torch.is_tensor(value) and not nn.parameter.is_lazy(value) and value.layout == torch.strided
    )
    return dense and not (value.is_meta or value.is_quantized)


def as_bytes(contiguous: torch.Tensor) -> torch.Tensor:
    """Return a view of a tensor's bytes. One of a single value is contiguous at any stride."""
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def has_tensor_hooks(tensor: torch.Tensor) -> bool:
    """Whether a hook may change a tensor's gradient."""
    return any(
        getattr(tensor, f"_{each}_hooks", True) for each in ("backward", "post_accumulate_grad")
    )
