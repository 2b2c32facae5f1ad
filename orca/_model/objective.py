"""Wraps the estimator's loss, both for the default step and as an operator's ``criterion``."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from orca._model import losses
from orca._model.losses import BatchContext, Gather, HeadLosses, Loss, ModelsOwnLoss, TorchLoss
from orca.learn import _losses
from orca.learn._heads import Heads

# Computes a loss in the context of the current batch, weights its gradient, and returns its value.
InBatch = Callable[[Callable[[BatchContext], Loss | None]], Any]


class _Criterion:
    """Marks a view of a loss that has another ``forward``. A copy of it is the plain loss."""

    original: nn.Module

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return copy.copy, (self.original,)


class Objective:
    """Computes the estimator's loss, and provides the ``criterion`` that an operator calls.

    A custom step that calls ``criterion`` gets the same fitting of labels and the same exact
    weighting as the default step, if the loss is one of torch's.
    """

    def __init__(self, loss: Any, in_batch: InBatch, splits_batches: bool = False) -> None:
        self.loss: Any = loss.original if isinstance(loss, _Criterion) else loss
        self.label_kind = _losses.label_kind(self.loss)
        self.heads = list(self.loss.losses) if isinstance(self.loss, Heads) else []
        self._in_batch = in_batch
        self._given = losses.kind_of(self.loss, splits_batches)
        self._models_own = ModelsOwnLoss()
        # Whether a first batch has settled the loss, and whether all ranks agreed on the result.
        self._is_settled = False
        self._is_agreed = False

        self.criterion: Any = loss
        if isinstance(self._given, TorchLoss | HeadLosses):
            members = {"original": self.loss, "forward": staticmethod(self._as_criterion)}
            self.criterion = losses.view_of(self.loss, members, (_Criterion,))

    def compute(
        self,
        output: Any,
        target: Any,
        context: BatchContext,
        gather: Gather,
        use_models_loss: bool = False,
    ) -> Loss | None:
        """Return the loss of a batch, or with ``use_models_loss`` the one in the output.

        Only the first batch of training calls ``gather``. In evaluation the ranks need not take
        equally many batches, so each settles the loss by itself.
        """
        kind = self._models_own if use_models_loss else self._given
        if context.training and not self._is_agreed:
            kind.settle(output, target, context, gather)
            self._is_settled = True
            self._is_agreed = True
        elif not self._is_settled:
            kind.settle(output, target, context, lambda found: [found])
            self._is_settled = True
        return kind(output, target, context)

    def state_dict(self) -> dict[str, Any] | None:
        """Return what the first training batch has shown of the loss, or None before that batch."""
        if not self._is_agreed:
            return None
        return {
            "kind": type(self._given).__name__,
            "given": self._given.state_dict(),
            "own": self._models_own.state_dict(),
            # For the report of an export, which does not keep a loss of the user's own.
            "link": _losses.link_of(self.loss),
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Take what ``state_dict`` returned, so that no later batch is tried in its place."""
        # A callback may have replaced the criterion before the state was taken.
        if state is None or state["kind"] != type(self._given).__name__:
            return
        self._given.load_state_dict(state["given"])
        self._models_own.load_state_dict(state["own"])
        self._is_settled = True
        self._is_agreed = True

    def _as_criterion(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        given = self._given
        if isinstance(given, TorchLoss):
            return self._in_batch(
                lambda context: given.as_criterion(context, *arguments, **keywords)
            )
        output, target = (*arguments, *keywords.values())
        return self._in_batch(lambda context: given(output, target, context))
