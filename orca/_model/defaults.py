"""The default loss, optimizer and learning rate schedule of a task."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from orca._model import pretrained
from orca._model.instances import as_list
from orca._model.parts import Parts
from orca._model.sparse_adamw import SparseAdamW

LEARNING_RATE = 5e-3
# The rate while pretrained weights train. It is that of transformers' Trainer.
FINE_TUNING_RATE = 5e-5
WEIGHT_DECAY = 0.05
# The warm-up: its share of a fit, or its number of steps if the fit's length is unknown.
_WARM_UP = 0.05
_WARM_UP_STEPS = 100
_START = {"first_epoch": 0, "first_step": 0, "factor": 1.0}


class DefaultLoss:
    """Marks a default loss. If the model is given the labels, its own loss is used instead."""


class DefaultCrossEntropyLoss(DefaultLoss, nn.CrossEntropyLoss):
    """Cross-entropy. A single score is paired with a score of 0, which gives BCE with logits."""


class DefaultMSELoss(DefaultLoss, nn.MSELoss):
    """The mean squared error."""


def adamw(models: Any, config: dict[str, Any]) -> torch.optim.Optimizer:
    """Return the default optimizer."""
    parts = Parts(as_list(models), None, [])
    weights = [parts.parameters[name] for name in pretrained.find(parts)]
    rate = config.get("lr", default_rate(weights))
    parameters = nn.ModuleList(as_list(models)).parameters()
    kind = SparseAdamW if parts.sparse_tables else torch.optim.AdamW
    return kind(parameters, rate, weight_decay=WEIGHT_DECAY)


def default_rate(pretrained_weights: Sequence[torch.Tensor]) -> float:
    """Return the rate for a model with these pretrained weights, which may all be frozen."""
    if any(weight.requires_grad for weight in pretrained_weights):
        return FINE_TUNING_RATE
    return LEARNING_RATE


class Schedule:
    """The default learning rate schedule: a short warm-up, then a linear decay towards 0.

    It starts again with each ``fit``, and peaks at ``config["lr"]``. The training loop advances it,
    whatever the operator does. It multiplies the current rate, so a callback's change to the rate
    is kept.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> None:
        self.optimizer = optimizer
        self._rate = config.get("lr", LEARNING_RATE)
        self._state = dict(_START)
        self._total = math.inf
        self._rate_is_given = "lr" in config
        self._pretrained: Sequence[torch.Tensor] = ()

    def begin(self, epoch: int, step: int, pretrained_weights: Sequence[torch.Tensor]) -> None:
        """Restart the schedule for a ``fit`` that begins at this epoch and step."""
        if not self._rate_is_given:
            self._pretrained = pretrained_weights
        self._state = {"first_epoch": epoch, "first_step": step, "factor": self._peak()}
        for group in self.optimizer.param_groups:
            group["lr"] = self._rate * self._peak()

    def _peak(self) -> float:
        """Return the current peak factor. Callbacks may unfreeze pretrained weights at any time."""
        return default_rate(self._pretrained) / LEARNING_RATE

    def end_at(self, epoch: int, step: int | None, steps_an_epoch: float) -> None:
        """Set the epoch, and the step if there is a limit, at which this ``fit`` ends."""
        by_epochs = (epoch - self._state["first_epoch"]) * steps_an_epoch
        self._total = min(by_epochs, (step or math.inf) - self._state["first_step"])

    @staticmethod
    def skip(state: dict[str, Any], steps: int) -> None:
        """Advance a saved state by ``steps``. Another scheduler's state is left unchanged."""
        if state.keys() == _START.keys():
            state["first_step"] -= steps

    def move_to(self, step: int) -> None:
        """Set the learning rate for the next step, given that ``step`` steps have been taken."""
        done = step - self._state["first_step"]
        total = self._total
        rising = max(_WARM_UP * total, 1) if math.isfinite(total) else _WARM_UP_STEPS
        # After the last step the full rate returns, as another optimizer may load this one's state.
        falling = (total - done) / max(total - rising + 1, 1) if done < total < math.inf else 1
        factor = min((done + 1) / rising, falling, 1) * self._peak()
        for group in self.optimizer.param_groups:
            group["lr"] *= factor / self._state["factor"]
        self._state["factor"] = factor

    def step(self) -> None:
        """Do nothing. This exists for operators that call ``step`` on every scheduler."""

    def get_last_lr(self) -> list[float]:
        """Return each group's rate, as torch's schedulers do."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, float]:
        """Return the position in the schedule."""
        return dict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the position, or go to the start if the state is another scheduler's."""
        self._state = dict(state if state.keys() == _START.keys() else _START)
