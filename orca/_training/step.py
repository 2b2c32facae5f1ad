"""The default training step: forward, loss, backward, clip and update."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from orca._batches import calling
from orca._model import ensemble
from orca._model.framework_hooks import FrameworkHooks
from orca._model.losses import BatchContext, Loss
from orca._training.checks import Checks, takes_closure
from orca._training.replica import TrainingReplica
from orca._training.statistics import Stopwatch
from orca._training.weighting import Accumulation, RankShare

_EXCHANGING = contextlib.nullcontext()


class StepResult(NamedTuple):
    """The output, target and loss of a step. The loss is this rank's own, before weighting."""

    output: Any
    target: Any
    loss: torch.Tensor


class Step:
    """Trains on one batch, so that all ranks together compute what one process would."""

    def __init__(self, replica: TrainingReplica, checks: Checks, profile: bool) -> None:
        self._replica = replica
        self._checks = checks
        self._is_ensemble = replica.recipe.trains_ensemble
        self._hooks = replica.framework or FrameworkHooks()
        self._timed = Stopwatch(replica.timers, replica.on_gpu, profile)

    def __call__(
        self, batch: Any, info: dict[str, Any], share: RankShare, accumulation: Accumulation
    ) -> StepResult:
        """Run the forward and the backward pass, and update if the batch ends an accumulation."""
        replica = self._replica
        self._checks.before_step()
        if accumulation.is_first:
            clear_gradients(replica.optimizers)

        # The ranks sum their gradients only in the last backward pass before an update.
        exchange = _EXCHANGING if accumulation.is_last else replica.strategy.accumulating()
        with exchange:
            result = self._compute_gradients(batch, info, share, accumulation)

        if accumulation.is_last:
            with self._timed("apply"):
                if takes_closure(replica.optimizers[0]):
                    self._line_search(batch, info, share, result.loss)
                else:
                    self._update(accumulation)
        return result

    def _compute_gradients(
        self, batch: Any, info: dict[str, Any], share: RankShare, accumulation: Accumulation
    ) -> StepResult:
        with self._timed("fwd"):
            result, weighted_loss = self._forward(batch, info, share)
        with self._timed("grad"):
            self._backward(result.loss, weighted_loss, share, accumulation)
        return result

    def forward_and_loss(self, batch: Any, context: BatchContext) -> tuple[Any, Any, Loss | None]:
        """Return the output, the target and the loss. It compiles into one graph."""
        features, target = calling.split_batch(batch)
        output = self._replica.forward(features, "forward_batch or validate_batch")
        if self._is_ensemble:  # Each member learns from its own loss.
            loss = self._replica.compute_loss(*ensemble.as_rows(output, target, context))
            return output.mean(0), target, loss
        loss = self._replica.compute_loss(output, target, context)
        return output, target, loss

    def _forward(
        self, batch: Any, info: dict[str, Any], share: RankShare
    ) -> tuple[StepResult, torch.Tensor]:
        """Return the result, and the loss weighted by its denominator over all ranks."""
        share.reset()
        if self._replica.overrides.forward:
            # The user may add to the criterion's loss, so that is weighted by a gradient hook.
            result = StepResult(*self._replica.operator.forward_batch(batch, info))
            return result, result.loss
        output, target, loss = self.forward_and_loss(batch, share.context)
        assert loss is not None
        return StepResult(output, target, loss.value), share.weighted(loss)

    def _backward(
        self,
        loss: torch.Tensor,
        weighted_loss: torch.Tensor,
        share: RankShare,
        accumulation: Accumulation,
    ) -> None:
        replica = self._replica
        if accumulation.is_last:
            self._checks.before_backward(loss)
        scaled_loss = accumulation.scaled(weighted_loss, share)
        if replica.scaler is not None:
            scaled_loss = replica.scaler.scale(scaled_loss)

        self._hooks.before_backward(loss, accumulation.is_first)
        if accumulation.is_last:
            replica.strategy.backward(scaled_loss, replica.optimizers)
        else:
            replica.strategy.accumulate(scaled_loss)
        self._hooks.after_backward()

    def _update(self, accumulation: Accumulation) -> None:
        replica = self._replica
        scaler = replica.scaler
        # Unless something looks at the gradients, a fused kernel can unscale them itself.
        are_seen = replica.settings.max_grad_norm is not None or replica.framework is not None
        for optimizer in replica.optimizers:
            accumulation.rescale(optimizer)
            if scaler is not None and are_seen:
                scaler.unscale_(optimizer)
            self._hooks.before_update(optimizer)

        replica.clip(replica.optimizers)

        for optimizer in replica.optimizers:
            if scaler is None:
                optimizer.step()
            else:
                scaler.step(optimizer)
        if scaler is not None:
            scaler.update()

    def _line_search(
        self, batch: Any, info: dict[str, Any], share: RankShare, first_loss: torch.Tensor
    ) -> None:
        """Step an optimizer such as LBFGS, whose closure recomputes the loss over all ranks."""
        replica = self._replica
        self._checks.before_line_search(share.terms)
        known = [first_loss]

        def closure() -> Any:
            if known:
                loss = known.pop()
            else:
                clear_gradients(replica.optimizers)
                result, weighted_loss = self._forward(batch, info, share)
                replica.strategy.backward(weighted_loss, replica.optimizers)
                replica.clip(replica.optimizers)
                loss = result.loss
            return share.loss_of_all_ranks(loss)

        replica.clip(replica.optimizers)
        replica.optimizers[0].step(closure)


def clear_gradients(optimizers: list[Optimizer]) -> None:
    """Drop the gradients of these optimizers' parameters."""
    for optimizer in optimizers:
        if type(optimizer).zero_grad is not Optimizer.zero_grad:
            optimizer.zero_grad()
            continue
        for group in optimizer.param_groups:  # What zero_grad does, without its profiler scope.
            for parameter in group["params"]:
                parameter.grad = None
