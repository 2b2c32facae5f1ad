"""Small helpers for tensors."""

from typing import Any, TypeGuard

import torch
from torch import nn


def has_values(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether a value is a dense tensor that holds data: not lazy, meta or quantized."""
    dense = (
        torch.is_tensor(value) and not nn.parameter.is_lazy(value) and value.layout == torch.strided
    )
    return dense and not (value.is_meta or value.is_quantized)


def as_bytes(contiguous: torch.Tensor) -> torch.Tensor:
    """Return a flat view of a contiguous tensor's bytes.

    The stride is set explicitly, as a tensor of one element counts as contiguous at any stride.
    """
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def has_tensor_hooks(tensor: torch.Tensor) -> bool:
    """Whether a hook may change a tensor's gradient."""
    return any(
        getattr(tensor, f"_{each}_hooks", True) for each in ("backward", "post_accumulate_grad")
    )


def clip_gradients(parameters: list[torch.Tensor], limit: float) -> None:
    """Scale gradients, including sparse ones, so that their total norm is at most ``limit``."""
    if not any(each.grad is not None and each.grad.is_sparse for each in parameters):
        nn.utils.clip_grad_norm_(parameters, limit)
        return
    values = []
    for each in parameters:
        if each.grad is not None:  # A sparse one may hold a row several times.
            each.grad = each.grad.coalesce() if each.grad.is_sparse else each.grad
            values.append(each.grad.values() if each.grad.is_sparse else each.grad)
    factor = (limit / (nn.utils.get_total_norm(values) + 1e-6)).clamp(max=1.0)
    for each in values:
        each.mul_(factor)
