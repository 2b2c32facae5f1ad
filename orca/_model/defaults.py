"""The loss, the optimizer and the schedule that a task brings, where the user gives none."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from orca._model import pretrained
from orca._model.instances import as_list
from orca._model.parts import Parts

LEARNING_RATE = 5e-3
# The rate while pretrained weights train. It is that of transformers' Trainer.
FINE_TUNING_RATE = 5e-5
WEIGHT_DECAY = 0.05
# The share of a fit in which the rate rises, and the steps that take if its length is unknown.
_WARM_UP = 0.05
_WARM_UP_STEPS = 100
_START = {"first_epoch": 0, "first_step": 0, "factor": 1.0}


class DefaultLoss:
    """Marks a loss that gives way to the model's own, if the labels go to the model."""


class DefaultCrossEntropyLoss(DefaultLoss, nn.CrossEntropyLoss):
    """Cross-entropy. A single score stands against 0, which makes it BCE with logits."""


class DefaultMSELoss(DefaultLoss, nn.MSELoss):
    """The mean squared error."""


def adamw(models: Any, config: dict[str, Any]) -> torch.optim.Optimizer:
    """Return the default optimizer."""
    parts = Parts(as_list(models), None, [])
    weights = [parts.parameters[name] for name in pretrained.find(parts)]
    rate = config.get("lr", default_rate(weights))
    parameters = nn.ModuleList(as_list(models)).parameters()
    return torch.optim.AdamW(parameters, rate, weight_decay=WEIGHT_DECAY)


def default_rate(pretrained_weights: Sequence[torch.Tensor]) -> float:
    """Return the rate for a model with these pretrained weights, which may all be frozen."""
    if any(weight.requires_grad for weight in pretrained_weights):
        return FINE_TUNING_RATE
    return LEARNING_RATE


class Schedule:
    """Over each ``fit`` the rate rises briefly to ``config["lr"]``, and falls evenly towards 0.

    The loop moves it, whatever the operator does. It multiplies, so a callback's change stays.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> None:
        self.optimizer = optimizer
        self._rate = config.get("lr", LEARNING_RATE)
        self._state = dict(_START)
        self._total = math.inf
        self._rate_is_given = "lr" in config
        self._pretrained: Sequence[torch.Tensor] = ()

    def begin(self, epoch: int, step: int, pretrained_weights: Sequence[torch.Tensor]) -> None:
        """Start anew, with a ``fit`` that follows so many epochs and steps."""
        if not self._rate_is_given:
            self._pretrained = pretrained_weights
        self._state = {"first_epoch": epoch, "first_step": step, "factor": self._peak()}
        for group in self.optimizer.param_groups:
            group["lr"] = self._rate * self._peak()

    def _peak(self) -> float:
        """Return the highest factor for now. A callback may thaw pretrained weights at any time."""
        return default_rate(self._pretrained) / LEARNING_RATE

    def end_at(self, epoch: int, step: int | None, steps_an_epoch: float) -> None:
        """Learn where this ``fit`` ends."""
        by_epochs = (epoch - self._state["first_epoch"]) * steps_an_epoch
        self._total = min(by_epochs, (step or math.inf) - self._state["first_step"])

    @staticmethod
    def skip(state: dict[str, Any], steps: int) -> None:
        """Move a saved place on by so many steps. The state may be another scheduler's."""
        if state.keys() == _START.keys():
            state["first_step"] -= steps

    def move_to(self, step: int) -> None:
        """Set the rate for the step that follows so many."""
        done = step - self._state["first_step"]
        total = self._total
        rising = max(_WARM_UP * total, 1) if math.isfinite(total) else _WARM_UP_STEPS
        # Afterwards it is whole again, as another optimizer may load this one's state.
        falling = (total - done) / max(total - rising + 1, 1) if done < total < math.inf else 1
        factor = min((done + 1) / rising, falling, 1) * self._peak()
        for group in self.optimizer.param_groups:
            group["lr"] *= factor / self._state["factor"]
        self._state["factor"] = factor

    def step(self) -> None:
        """Do nothing, for an operator that steps all schedulers."""

    def get_last_lr(self) -> list[float]:
        """Return each group's rate, as torch's schedulers do."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, float]:
        """Return its place."""
        return dict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back its place. The state may be another scheduler's."""
        self._state = dict(state if state.keys() == _START.keys() else _START)
