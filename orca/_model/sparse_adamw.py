"""AdamW for a model whose embedding tables have sparse gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.adamw import adamw


class SparseAdamW(torch.optim.Optimizer):
    """AdamW that, given a sparse gradient, updates and decays only the rows that were looked up.

    Its state has the layout of AdamW's. Without decay, a table moves as under ``SparseAdam``.
    """

    updates_rows = True

    def __init__(self, params: Any, lr: float, weight_decay: float = 0.0) -> None:
        settings = {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": weight_decay}
        super().__init__(params, settings | {"amsgrad": False})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient."""
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                trained = [each for each in group["params"] if each.grad is not None]
                dense = [each for each in trained if not each.grad.is_sparse]
                _update(group, [[each, each.grad, *self._state_of(each)] for each in dense])
                for table in trained:
                    if table.grad.is_sparse:
                        self._update_rows(group, table)
        return loss

    def _state_of(self, parameter: torch.Tensor) -> list[torch.Tensor]:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32)
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        state["step"] = state["step"].to(parameter.device)  # Loading leaves it on the CPU.
        return [state["exp_avg"], state["exp_avg_sq"], state["step"]]

    def _update_rows(self, group: dict[str, Any], table: torch.Tensor) -> None:
        assert table.grad is not None
        gradient = table.grad.coalesce()
        rows = gradient.indices()[0]
        *moments, step = self._state_of(table)
        wholes = [table, *moments]
        parts = [whole.index_select(0, rows) for whole in wholes]
        _update(group, [[parts[0], gradient.values().contiguous(), *parts[1:], step]])
        for whole, part in zip(wholes, parts, strict=True):
            whole.index_copy_(0, rows, part)


def _update(group: dict[str, Any], entries: list[list[torch.Tensor]]) -> None:
    """Take AdamW's step. Each entry has a weight, its gradient, its two moments and its step."""
    if not entries:
        return
    weights, gradients, means, squares, steps = map(list, zip(*entries, strict=True))
    adamw(
        weights,
        gradients,
        means,
        squares,
        [],
        steps,
        fused=all(each.is_contiguous() for each in weights),
        amsgrad=False,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        lr=group["lr"],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        maximize=False,
    )
