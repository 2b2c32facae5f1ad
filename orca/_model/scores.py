"""How a model's scores are read, when the task is a classification."""

from typing import Any

import torch
from torch import nn

from orca._encoding.task import Task
from orca._log import warn
from orca._model.defaults import DefaultCrossEntropyLoss
from orca.learn import _losses

_SQUASHING = ("SigmoidBackward", "SoftmaxBackward")
_RESHAPING = ("Squeeze", "Unsqueeze", "View", "Select", "Reshape")


def are_probabilities(loss: Any) -> bool:
    """Scores are logits unless the loss takes probabilities."""
    return _losses.takes_logits(loss) is False


def loss_for_metrics(loss: Any) -> Any:
    """Return a loss from which metrics learn the same."""
    return DefaultCrossEntropyLoss() if _losses.takes_logits(loss) is None else loss


def check(task: Task, output: Any, target: Any, loss: Any, were_probabilities: bool) -> None:
    """Raise or warn unless a model's output is the scores that the task and the loss expect."""
    scores = _losses.with_batch_axis(_losses.scores_of(output), target)
    task.require_scores(tuple(scores.shape[1:]) if torch.is_tensor(scores) else None)
    if were_probabilities and isinstance(loss, DefaultCrossEntropyLoss):
        raise ValueError(
            "This model was trained with a loss that takes probabilities, and the task's default "
            "loss takes logits. Pass the same loss to this estimator."
        )
    if isinstance(loss, nn.SoftMarginLoss | nn.HingeEmbeddingLoss):
        raise ValueError(
            f"{type(loss).__name__} takes labels of -1 and 1, and the task gives it 0 and 1. "
            "Use nn.BCEWithLogitsLoss, or leave the loss out."
        )
    step = scores.grad_fn
    while step is not None and step.name().startswith(_RESHAPING):
        step = step.next_functions[0][0]
    if step is not None and step.name().startswith(_SQUASHING) and not are_probabilities(loss):
        warn(
            "The model ends in a sigmoid or a softmax, but the task reads its scores as logits, so "
            "the probabilities will be wrong. Remove that layer, or pass loss=nn.BCELoss()."
        )
