"""Small helpers for tensors."""

from typing import Any, TypeGuard

import torch
from torch import nn


def has_values(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether a value is a dense tensor that holds data: not lazy, meta, quantized or split."""
    dense = (
        torch.is_tensor(value) and not nn.parameter.is_lazy(value) and value.layout == torch.strided
    )
    return dense and not (value.is_meta or value.is_quantized or is_split(value))


def is_split(value: object) -> bool:
    """Whether a value is a DTensor, told without the second that importing those takes."""
    return hasattr(type(value), "to_local")


def local_part(tensor: Any) -> torch.Tensor:
    """Return the rows of a DTensor that this rank holds, and any other tensor as it is."""
    own: torch.Tensor = tensor.detach().to_local() if is_split(tensor) else tensor
    return own


def gradient_values(parameter: torch.Tensor) -> torch.Tensor:
    """Return the values of a gradient on this rank, to be read or scaled in place."""
    assert parameter.grad is not None
    if not parameter.grad.is_sparse:
        return local_part(parameter.grad)
    parameter.grad = parameter.grad.coalesce()  # It may hold a row several times.
    return parameter.grad.values()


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
    values = [gradient_values(each) for each in parameters if each.grad is not None]
    scale_down(values, nn.utils.get_total_norm(values), limit)


def scale_down(values: list[torch.Tensor], norm: torch.Tensor, limit: float) -> None:
    """Scale tensors whose total norm is ``norm`` in place, so that it is at most ``limit``."""
    factor = (limit / (norm + 1e-6)).clamp(max=1.0)
    for each in values:
        each.mul_(factor)
