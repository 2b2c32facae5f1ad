"""Hooks through which the front end of another framework extends the training loop.

They serve models that define their own steps and hooks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from orca.learn.pytorch.callbacks._base import Callback


class FitExtent(NamedTuple):
    """Where one ``fit`` starts, and how long it runs."""

    # How many epochs and optimizer steps came before it. Resuming may shift the steps.
    first_epoch: int
    first_step: int
    # The limits that were passed to fit.
    epochs: int
    max_steps: int | None
    # The batches and the optimizer steps of an epoch, if they are known.
    batches: int | None
    epoch_steps: int | None

    def steps(self, asker: str) -> int:
        """Return the fit's number of optimizer steps, or raise an error that names ``asker``."""
        known = [self.max_steps, self.epoch_steps and self.epoch_steps * self.epochs]
        if not any(known):
            raise ValueError(
                f"{asker} needs the number of steps, and this data's length is not known in "
                "advance. Pass max_steps to fit."
            )
        return min(filter(None, known))


class FrameworkHooks(Callback):
    """The callback through which a front end takes part in the training loop.

    Its hooks run before the user's callbacks. The operator saves its state.
    """

    def plan(self, span: FitExtent) -> bool:
        """Give the replica new optimizers and schedulers. Return whether they use ``span``."""
        raise NotImplementedError

    def scheduler_interval(self, scheduler: Any) -> int | None:
        """Return a scheduler's interval in optimizer steps, or None if it steps by epochs."""
        raise NotImplementedError

    def extras(self) -> dict[str, Any]:
        """Return the state that the model saves in addition to its weights."""
        raise NotImplementedError

    def restore_extras(self, extras: dict[str, Any]) -> None:
        """Give the model back the state that ``extras`` returned."""
        raise NotImplementedError

    def expect(self, info: dict[str, Any], validates: bool) -> None:
        """Prepare for the call that is about to begin, and raise if the model cannot serve it."""

    def before_backward(self, loss: torch.Tensor, first: bool) -> None:
        """Run before each backward pass, which may be the ``first`` of an update."""

    def after_backward(self) -> None:
        """Run after each backward pass."""

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Run once an update's gradients are complete, before they are clipped."""

    def step_schedulers(self, frequency: str, last: bool) -> None:
        """Run after each update, which may be an epoch's ``last``, and after each epoch."""

    def close_epoch(self, stats: dict[str, Any]) -> dict[str, Any]:
        """Return extra statistics for a trained and validated epoch, the same on all ranks."""
        raise NotImplementedError

    def adapted(self, checkpoint: dict[str, Any]) -> Any:
        """Return the weights from a checkpoint that the front end's own library wrote."""
        raise NotImplementedError


@dataclass(frozen=True)
class RedirectedCall:
    """A function for ``ForwardRedirect`` to run, passed in place of the model's inputs."""

    action: Callable[[], Any]


class ForwardRedirect(nn.Module):
    """Runs any method of a model inside ``forward``, because DDP sees only what runs there."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Any, **named: Any) -> Any:
        """Run the action of a ``RedirectedCall``, or pass any other inputs to the model."""
        if inputs and isinstance(inputs[0], RedirectedCall):
            return inputs[0].action()
        return self.module(*inputs, **named)
