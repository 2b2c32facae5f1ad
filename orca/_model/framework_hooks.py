"""What a front end adds to the loop, for a model that brings its own steps and hooks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from orca.learn.pytorch.callbacks._base import Callback


class FitExtent(NamedTuple):
    """The extent of one ``fit``."""

    # How many epochs and optimizer steps came before it. Resuming may shift the steps.
    first_epoch: int
    first_step: int
    # What it was asked for.
    epochs: int
    max_steps: int | None
    # The batches and the optimizer steps of an epoch, if they are known.
    batches: int | None
    epoch_steps: int | None

    def steps(self, asker: str) -> int:
        """Return how many optimizer steps it takes."""
        known = [self.max_steps, self.epoch_steps and self.epoch_steps * self.epochs]
        if not any(known):
            raise ValueError(
                f"{asker} needs the number of steps, and this data's length is not known in "
                "advance. Pass max_steps to fit."
            )
        return min(filter(None, known))


class FrameworkHooks(Callback):
    """Its hooks run before the user's callbacks. The operator keeps its state."""

    def plan(self, span: FitExtent) -> bool:
        """Give the replica new optimizers and schedulers. Return whether they go by the span."""
        raise NotImplementedError

    def steps_a_turn(self, scheduler: Any) -> int | None:
        """Return after how many optimizer steps a scheduler steps, or None if it goes by epochs."""
        raise NotImplementedError

    def extras(self) -> dict[str, Any]:
        """Return what the model itself keeps beside its weights."""
        raise NotImplementedError

    def restore_extras(self, extras: dict[str, Any]) -> None:
        """Give that back to it."""
        raise NotImplementedError

    def expect(self, info: dict[str, Any], validates: bool) -> None:
        """Hear of the call that is about to begin, and raise if the model is not fit for it."""

    def before_backward(self, loss: torch.Tensor, first: bool) -> None:
        """Run before each backward pass, which may be the ``first`` of an update."""

    def after_backward(self) -> None:
        """Run after it."""

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Run once the gradients are whole, before they are clipped."""

    def step_schedulers(self, frequency: str, last: bool) -> None:
        """Run after each update, which may be an epoch's ``last``, and after each epoch."""

    def close_epoch(self, stats: dict[str, Any]) -> dict[str, Any]:
        """Return more statistics for an epoch that is trained and validated, alike on all ranks."""
        raise NotImplementedError

    def adapted(self, checkpoint: dict[str, Any]) -> Any:
        """Return the weights in a file of the front end's own library."""
        raise NotImplementedError


@dataclass(frozen=True)
class RedirectedCall:
    """Given to a ForwardRedirect in the place of the model's inputs."""

    action: Callable[[], Any]


class ForwardRedirect(nn.Module):
    """DDP sees only what runs within a ``forward``. Through this, any method of a model can."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Any, **named: Any) -> Any:
        """Pay a visit, or else call the model."""
        visit = inputs[0] if inputs else None
        return (
            visit.action() if isinstance(visit, RedirectedCall) else self.module(*inputs, **named)
        )
