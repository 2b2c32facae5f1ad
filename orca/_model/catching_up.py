"""Lets the rows of new ids learn faster for a while, under a task's default optimizer.

Adam moves a weight by about the learning rate in each step. A short later fit has too few steps to
take a new row as far as the first fit took the others.
"""

from collections.abc import Callable
from typing import Any

import torch

from orca._model.parts import Parts
from orca._model.replica_state import Progress

KEY = "new_rows"
# The factor on a new row's updates, which falls evenly to 1 over so many steps.
_FACTOR = 4
_STEPS = 1000


def entry(global_step: int, rows: list[tuple[str, int, torch.Tensor]]) -> dict[str, Any]:
    """Return the state for rows that are new at this step: each parameter's name, axis and rows."""
    return {"step": global_step, "rows": rows}


class CatchingUp:
    """Enlarges an optimizer's updates of the rows that the last growth of a vocabulary added."""

    def __init__(self, parts: Callable[[], Parts], progress: Progress) -> None:
        self._parts = parts
        self._progress = progress
        self._entry: dict[str, Any] | None = None
        self._rows: list[tuple[torch.Tensor, int, torch.Tensor]] = []
        self._before: list[torch.Tensor] = []
        self._unhooked: torch.optim.Optimizer | None = None

    def act_on(self, optimizer: torch.optim.Optimizer) -> None:
        """Name the optimizer to hook into, once there are new rows."""
        self._unhooked = optimizer

    @property
    def _extra(self) -> float:
        """How many times the optimizer's own update is added to it."""
        if self._entry is None:
            return 0.0
        steps = int(self._progress.global_step - self._entry["step"])
        return (_FACTOR - 1) * max(1 - steps / _STEPS, 0.0)

    def state_dict(self) -> dict[str, Any]:
        """Return the new rows, until they have caught up."""
        return {KEY: self._entry} if self._extra else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take a state's new rows, if it has any."""
        self._entry = state.get(KEY)
        if self._entry is None:
            return
        parameters = self._parts().parameters
        self._rows = [
            (parameters[name], axis, rows.to(parameters[name].device))
            for name, axis, rows in self._entry["rows"]
            if name in parameters
        ]
        if self._unhooked is not None:
            self._unhooked.register_step_pre_hook(self._remember)
            self._unhooked.register_step_post_hook(self._enlarge)
            self._unhooked = None

    def _remember(self, *arguments: object) -> None:
        if self._extra:
            self._before = [each.detach().index_select(axis, at) for each, axis, at in self._rows]

    def _enlarge(self, *arguments: object) -> None:
        for (parameter, axis, rows), before in zip(self._rows, self._before, strict=False):
            weights = parameter.detach()
            update = weights.index_select(axis, rows) - before
            weights.index_add_(axis, rows, update, alpha=self._extra)
        self._before = []
