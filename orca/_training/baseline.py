"""Scores a constant guess with the estimator's own loss and metrics."""

import math
from typing import Any

import torch
from torch import nn

from orca._batches.calling import split_batch
from orca._batches.feeds.feed import Feed
from orca._batches.feeds.label_means import LabelMeans
from orca._training.hooks import Hooks
from orca._training.protocol import Emit, RunPlan, Stats
from orca._training.replica import TrainingReplica
from orca._training.validation import Validation
from orca.learn import _losses
from orca.learn.pytorch._operator import TrainingOperator, is_overridden

# Keeps the logarithm of a share of 0 finite.
_TINY = 1e-12


def scores(
    replica: TrainingReplica, feed: Feed, labels: LabelMeans, plan: RunPlan, emit: Emit
) -> Stats:
    """Return the statistics of guessing the mean label for each row. All ranks call this together.

    There are none if it is unknown which output would stand for that guess.
    """
    operator = replica.operator
    own_steps = ("validate", "validate_batch")
    if replica.framework or any(is_overridden(operator, TrainingOperator, n) for n in own_steps):
        return {}
    if labels.means is None or not (replica.recipe.task or replica.objective.label_kind):
        return {}
    hooks = Hooks(replica, [], emit)
    Validation(replica, feed, hooks, plan).try_one_batch()
    like = replica.collective.combine(_one_output(hooks), _first)
    guess = None if like is None else _guess(replica, labels, like)
    if guess is None:
        return {}
    return _ConstantValidation(guess, replica, feed, hooks, plan).run()[0]


def _one_output(hooks: Hooks) -> torch.Tensor | None:
    """Return a row of the last batch's output, if that was a tensor for the labels as given."""
    runner = hooks.runner
    if runner.batch is None or runner.target is not split_batch(runner.batch)[1]:
        return None
    output = _losses.with_batch_axis(_losses.scores_of(runner.output), runner.target)
    return output[0].cpu().clone() if torch.is_tensor(output) else None


def _first(outputs: list[torch.Tensor | None]) -> torch.Tensor | None:
    return next((each for each in outputs if each is not None), None)


def _guess(replica: TrainingReplica, labels: LabelMeans, like: torch.Tensor) -> torch.Tensor | None:
    """Return the output for one row that the loss reads as the mean label."""
    means = torch.tensor(labels.means)
    width = like.numel()
    if labels.are_shares and width == 1:
        means = means[1:]
    if labels.are_shares and len(means) < width:
        means = nn.functional.pad(means, (0, width - len(means)))
    if len(means) != width:
        return None
    return _as_output(replica, means).reshape(like.shape).to(replica.device, like.dtype)


def _as_output(replica: TrainingReplica, means: torch.Tensor) -> torch.Tensor:
    loss = replica.objective.loss
    if replica.gives_probabilities:
        return means
    if isinstance(loss, nn.SoftMarginLoss):  # Its labels are -1 and 1.
        means = (means + 1) / 2
    if replica.recipe.classifies or _losses.takes_logits(loss):
        if len(means) == 1 or isinstance(loss, _losses.INDEPENDENT):
            return means.logit(_TINY)
        return means.clamp(_TINY, math.inf).log()
    if _losses.link_of(loss) == "log":
        return means.clamp(_TINY, math.inf).log()
    return means


class _ConstantValidation(Validation):
    """A pass of evaluation in which one guess takes the place of the model's output."""

    def __init__(
        self, guess: torch.Tensor, replica: TrainingReplica, feed: Feed, hooks: Hooks, plan: RunPlan
    ) -> None:
        super().__init__(replica, feed, hooks, plan)
        self._guess = guess

    def _forward(self, batch: Any, info: dict[str, Any]) -> tuple[Any, Any, Any]:
        _, target = split_batch(batch)
        output = self._guess.expand(self.losses.context.rows, *self._guess.shape).contiguous()
        return output, target, self._replica.loss(output, target)
