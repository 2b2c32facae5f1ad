"""What orca knows about torch's own losses."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from orca._arrow import nested
from orca.errors import DataError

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
    functional.multilabel_margin_loss: nn.MultiLabelMarginLoss,
    functional.hinge_embedding_loss: nn.HingeEmbeddingLoss,
    functional.gaussian_nll_loss: nn.GaussianNLLLoss,
    functional.cosine_embedding_loss: nn.CosineEmbeddingLoss,
    functional.margin_ranking_loss: nn.MarginRankingLoss,
    functional.triplet_margin_loss: nn.TripletMarginLoss,
    functional.triplet_margin_with_distance_loss: nn.TripletMarginWithDistanceLoss,
    functional.ctc_loss: nn.CTCLoss,
}
CLASS_INDEX = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)
# This loss computes the scores from the model's features. Older versions of torch lack it.
WITH_HEAD: tuple[type, ...] = tuple(filter(None, [getattr(nn, "LinearCrossEntropyLoss", None)]))
# Each score is a yes or a no by itself, so a row may have several labels or none.
INDEPENDENT = (nn.BCELoss, nn.BCEWithLogitsLoss, nn.SoftMarginLoss, nn.MultiLabelSoftMarginLoss)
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
    function = loss
    keywords = {}
    if isinstance(loss, functools.partial) and not loss.args:
        function = loss.func
        keywords = loss.keywords
    for known, kind in _FUNCTIONS.items():
        if function is known:
            with contextlib.suppress(TypeError):  # A keyword that only the function has.
                return kind(**keywords)
    return loss


def is_torch_loss(loss: Any) -> bool:
    """Whether this is one of torch's losses. A subclass with its own ``forward`` is not."""
    return isinstance(loss, nn.Module) and type(loss).forward.__module__ == nn.MSELoss.__module__


def label_kind(loss: Any) -> str | None:
    """Return ``"index"`` or ``"float"`` for what a loss wants as labels, or None if unknown."""
    if is_torch_loss(loss) and isinstance(loss, CLASS_INDEX + WITH_HEAD + ELEMENTWISE):
        return "float" if isinstance(loss, ELEMENTWISE) else "index"
    return None


def ignored_class(loss: Any) -> int | None:
    """Return the label that a loss leaves out, if it has such a setting."""
    ignored = getattr(loss, "ignore_index", None)
    if ignored is None and isinstance(loss, WITH_HEAD):
        return -100
    return ignored


def takes_logits(loss: Any) -> bool | None:
    """Whether a loss means that the model gives logits. None if it does not tell."""
    return isinstance(loss, _ON_LOGITS) if is_torch_loss(loss) else None


def link_of(loss: Any) -> str:
    """Return the function of the mean label that a loss has a regression put out."""
    if isinstance(loss, nn.PoissonNLLLoss) and loss.log_input:
        return "log"
    if isinstance(loss, nn.BCEWithLogitsLoss):
        return "logit"
    return "identity"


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


def with_batch_axis(output: Any, target: Any) -> Any:
    """Restore the batch axis that ``squeeze()`` removed from the output for a single row."""
    if isinstance(target, torch.Tensor) and target.shape[:1] == (1,):
        if isinstance(output, torch.Tensor) and 1 not in output.shape:
            return output[None]
    return output


def side_by_side(target: Any, floats: torch.dtype | None = None) -> Any:
    """Return several labels as the columns of one tensor, and a single label as it is.

    Labels of different dtypes become ``floats``, by default the widest float among them.
    """
    if not (nested.is_sequence(target) and target and all(map(torch.is_tensor, target))):
        return target
    if len(target) == 1:
        return target[0]
    mixed = floats is not None and len({each.dtype for each in target}) > 1
    stacked = torch.column_stack([each.to(floats) if mixed else each for each in target])
    if not stacked.is_floating_point():
        return stacked
    for place, each in enumerate(target, 1):
        if not each.is_floating_point():
            wrong = each[each.to(stacked.dtype).to(each.dtype) != each]
            if len(wrong):
                raise DataError(
                    f"Label column number {place} holds {wrong[0].item()}, which {stacked.dtype} "
                    "would round, as the labels of one output go side by side in one tensor. Pass "
                    "dtypes={name: torch.float64} for a float label, or override forward_batch, "
                    "which finds the labels as a tuple."
                )
    return stacked
