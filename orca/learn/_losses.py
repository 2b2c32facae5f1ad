"""What orca knows about torch's own losses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

_FUNCTIONS: dict[Any, type[nn.Module]] = {
    functional.cross_entropy: nn.CrossEntropyLoss,
    functional.nll_loss: nn.NLLLoss,
    functional.mse_loss: nn.MSELoss,
    functional.l1_loss: nn.L1Loss,
    functional.smooth_l1_loss: nn.SmoothL1Loss,
    functional.huber_loss: nn.HuberLoss,
    functional.binary_cross_entropy: nn.BCELoss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    functional.poisson_nll_loss: nn.PoissonNLLLoss,
    functional.kl_div: nn.KLDivLoss,
    functional.soft_margin_loss: nn.SoftMarginLoss,
    functional.multi_margin_loss: nn.MultiMarginLoss,
    functional.multilabel_soft_margin_loss: nn.MultiLabelSoftMarginLoss,
}
CLASS_INDEX = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)
ELEMENTWISE = (
    nn.MSELoss,
    nn.L1Loss,
    nn.SmoothL1Loss,
    nn.HuberLoss,
    nn.BCELoss,
    nn.BCEWithLogitsLoss,
    nn.PoissonNLLLoss,
    nn.KLDivLoss,
    nn.SoftMarginLoss,
    nn.HingeEmbeddingLoss,
    nn.MultiLabelSoftMarginLoss,
)
# Log-probabilities count as logits: their softmax is the probabilities.
_ON_LOGITS = (
    *CLASS_INDEX,
    nn.BCEWithLogitsLoss,
    nn.KLDivLoss,
    nn.SoftMarginLoss,
    nn.MultiLabelSoftMarginLoss,
)


def as_module(loss: Any) -> Any:
    """Return the module for one of ``torch.nn.functional``'s losses, and anything else as it is."""
    return next((kind() for function, kind in _FUNCTIONS.items() if loss is function), loss)


def is_torch_loss(loss: Any) -> bool:
    """Whether this is one of torch's losses. A subclass with its own ``forward`` is not."""
    return isinstance(loss, nn.Module) and type(loss).forward.__module__ == nn.MSELoss.__module__


def label_kind(loss: Any) -> str | None:
    """Return ``"index"`` or ``"float"`` for what a loss wants as labels, or None if unknown."""
    if is_torch_loss(loss) and isinstance(loss, CLASS_INDEX + ELEMENTWISE):
        return "index" if isinstance(loss, CLASS_INDEX) else "float"
    return None


def takes_logits(loss: Any) -> bool | None:
    """Whether a loss means that the model gives logits. None if it does not tell."""
    return isinstance(loss, _ON_LOGITS) if is_torch_loss(loss) else None


def scores_of(output: Any) -> Any:
    """Return the ``logits`` of a Hugging Face style output, and any other output as it is."""
    if not isinstance(output, torch.Tensor) and hasattr(output, "keys") and "logits" in output:
        return output["logits"]
    return output


def without_unit_axes(shape: Sequence[int]) -> list[int]:
    """Return the axes of a shape that are not of size 1."""
    return [size for size in shape if size != 1]


def aligned(output: Any, target: Any) -> Any:
    """Reshape a target that differs from the output only by axes of size 1."""
    if isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor):
        shapes = output.shape, target.shape
        if shapes[0] != shapes[1] and without_unit_axes(shapes[0]) == without_unit_axes(shapes[1]):
            return target.reshape(output.shape)
    return target
