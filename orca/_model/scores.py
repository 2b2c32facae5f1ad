"""Checks a classifier's scores, and detects whether they are logits or probabilities."""

from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

from orca._arrow.encoding.task import Task
from orca._model.defaults import DefaultCrossEntropyLoss
from orca.learn import _losses

# The operations that only pick, move, join or average the values that they are given.
_PASSING = {
    "Alias",
    "BackwardHookFunction",
    "Cat",
    "Clamp",
    "ClampMax",
    "ClampMin",
    "Clone",
    "Index",
    "Mean",
    "Permute",
    "ReshapeAlias",
    "Select",
    "Slice",
    "Split",
    "Squeeze",
    "Stack",
    "T",
    "ToCopy",
    "Transpose",
    "Unbind",
    "UnsafeView",
    "Unsqueeze",
    "View",
    "_DDPSink",
}
_SQUASHING = {"Sigmoid", "Hardsigmoid", "Softmax"}
# The results of these never change sign, so as a single logit they always mean the same class.
_ONE_SIDED = {"Exp", "LogSigmoid", "LogSoftmax", "Softplus"}
_LINEAR = {"Addmm", "Mm"}
# With these a model builds one probability from others, or writes a sigmoid out.
_COMBINING = {"Add", "Mul", "Div", "Sum", "Prod", "Reciprocal", "Rsub", "Pow"}
# Keeps the logarithm of a probability of 0, and its gradient, finite.
_TINY = 1e-12


def are_probabilities(loss: Any) -> bool:
    """Whether a loss is known to take probabilities."""
    return _losses.takes_logits(loss) is False


def loss_for_metrics(loss: Any, probabilities: bool) -> Any:
    """Return a loss from which metrics learn how the scores are read."""
    if probabilities and not are_probabilities(loss):
        return nn.BCELoss()
    return DefaultCrossEntropyLoss() if _losses.takes_logits(loss) is None else loss


def check(task: Task, output: Any, target: Any, loss: Any) -> None:
    """Raise unless the output has the shape that the task needs, and the loss takes its labels."""
    scores = _losses.with_batch_axis(_losses.scores_of(output), target)
    task.require_scores(tuple(scores.shape[1:]) if torch.is_tensor(scores) else None)
    if isinstance(loss, nn.SoftMarginLoss | nn.HingeEmbeddingLoss):
        raise ValueError(
            f"{type(loss).__name__} takes labels of -1 and 1, and the task gives it 0 and 1. "
            "Use nn.BCEWithLogitsLoss, or leave the loss out."
        )


def gives_probabilities(output: Any, target: Any, loss: Any, gave_them: bool) -> bool:
    """Tell from a training batch whether a model gives probabilities, or raise if nothing fits.

    ``gave_them`` is the answer of the model's last fit.
    """
    scores = _losses.with_batch_axis(_losses.scores_of(output), target)
    if are_probabilities(loss) or not torch.is_tensor(scores) or scores.ndim not in (1, 2):
        return are_probabilities(loss)
    endings = _endings(scores.grad_fn)
    values = scores.detach().float().reshape(len(scores), -1)
    single = values.shape[1] == 1
    # The margin allows for 16-bit floats.
    add_up = not single and bool(((values.sum(1) - 1).abs() < 0.01).all() and (values >= 0).all())
    combined = single and _is_combined(scores.grad_fn, values)
    if not (endings <= _SQUASHING or combined or (add_up and not endings & _LINEAR)):
        _require_logits(endings, single, loss, gave_them)
        return False
    if _losses.takes_logits(loss) and not isinstance(loss, DefaultCrossEntropyLoss):
        raise ValueError(
            f"The model ends in a sigmoid or a softmax, and {type(loss).__name__} takes logits. "
            "Remove that layer, or leave the loss out."
        )
    if single and endings == {"Softmax"} and not _is_picked(scores.grad_fn):
        raise ValueError(
            "The model ends in a softmax of a single score a row, which tells nothing of its "
            "class. Remove that layer, or use a sigmoid."
        )
    if not (single or add_up) and ("Softmax" in endings or _losses.takes_logits(loss)):
        raise ValueError(
            "The model ends in a sigmoid or a softmax, but a row's scores do not add up to 1, so "
            "they are neither logits nor the probabilities of its classes. Remove that layer, or "
            "use softmax(dim=1)."
        )
    return True


def _require_logits(endings: set[str], single: bool, loss: Any, gave_probabilities: bool) -> None:
    if gave_probabilities and isinstance(loss, DefaultCrossEntropyLoss):
        raise ValueError(
            "This model was trained with a loss that takes probabilities, and the task's default "
            "loss takes logits. Pass the same loss to this estimator."
        )
    if single and endings <= _ONE_SIDED:
        raise ValueError(
            f"The model's single score comes from {min(endings)}, so it never changes its sign, "
            "and every row would get the same class. Return a logit, or a sigmoid of one."
        )


def as_logits(output: Any, target: Any) -> torch.Tensor:
    """Return logits that stand for the probabilities that a model gave."""
    chances: torch.Tensor = _losses.with_batch_axis(_losses.scores_of(output), target)
    chances = chances.to(torch.promote_types(chances.dtype, torch.float32))
    logits = (chances + _TINY).log()
    if chances.numel() == len(chances):
        return logits - (1 - chances + _TINY).log()
    return logits


def _is_combined(node: Node | None, values: torch.Tensor) -> bool:
    """Whether single scores are a mean or a product of probabilities, or ``1 / (1 + exp(-x))``."""
    if _endings(node) <= _ONE_SIDED or not ((values >= 0) & (values <= 1)).all():
        return False
    return _endings(node, _PASSING | _COMBINING) <= {"Exp", *_SQUASHING}


def _endings(node: Node | None, passing: set[str] = _PASSING) -> set[str]:
    """Return the names of the last operations that computed a tensor's values."""
    name = _name(node)
    if name in passing:
        return {ending for each in _inputs(node) for ending in _endings(each, passing)}
    if name == "Exp":
        earlier = _endings(_inputs(node)[0])
        if earlier in ({"LogSoftmax"}, {"LogSigmoid"}):
            return {earlier.pop().removeprefix("Log")}
    return {name}


def _is_picked(node: Node | None) -> bool:
    """Whether a tensor is only a part of what its last operation gave, as ``p[:, 1]`` is."""
    name = _name(node)
    if name in ("Index", "Select", "Slice", "Split", "Unbind"):
        return True
    return name in {"Exp", *_PASSING} and any(map(_is_picked, _inputs(node)))


def _inputs(node: Node | None) -> list[Node]:
    assert node is not None
    return [each for each, _ in node.next_functions if each is not None]


def _name(node: Node | None) -> str:
    """Return "Sigmoid" for the node SigmoidBackward0."""
    return "" if node is None else node.name().rpartition("Backward")[0]
