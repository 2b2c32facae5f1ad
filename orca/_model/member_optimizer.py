"""The optimizer of an ensemble, in which each member has its own rates and weight decay."""

import math
from typing import Any

import torch
from torch import nn

from orca._model.defaults import LEARNING_RATE
from orca._model.ensemble import MEMBER_AXIS, Ensemble, Members

_MOMENTUM = 0.9
_SQUARES_MOMENTUM = 0.99
_EPSILON = 1e-12
# Adam would enlarge a gradient that is only rounding to a whole step. So those that are far below
# this share of a parameter's usual gradient stay small.
_NOISE = 1e-3
_WARM_UP_STEPS = 10
_TINY = 1e-15
_STEPS_BETWEEN_DROPS = 50
# The average covers about the last fifth of the steps so far, and at most this many.
_AVERAGED_PARTS = 5
_MOST_AVERAGED_STEPS = 500
# Muon's Newton-Schulz iteration: the coefficients of its odd polynomial, and how often it runs.
_POLYNOMIAL = (3.4445, -4.775, 2.0315)
_ITERATIONS = 4
# The columns' gains learn this much faster than the embeddings.
_GAIN_FACTOR = 2.0


def member_optimizer(model: Ensemble, config: dict[str, Any]) -> "MemberOptimizer":
    """Return the optimizer for an ensemble."""
    return MemberOptimizer(model.members, config.get("lr", LEARNING_RATE))


class MemberOptimizer(torch.optim.Optimizer):
    """Steps each member by AdamW, or its matrices by Muon, and averages its recent weights.

    A group's ``lr`` multiplies the members' own rates, by 1 if it is the default rate.
    """

    def __init__(self, members: Members, rate: float) -> None:
        roles = members.parameters_by_role()
        groups = [{"params": each, "role": role} for role, each in roles.items() if each]
        super().__init__(groups, {"lr": rate, "earlier_steps": 0})
        self._members = members

    def restart(self, earlier_steps: int) -> None:
        """Forget all gradients, and take the weights as the average over so many steps."""
        self.state.clear()
        for group in self.param_groups:
            group["earlier_steps"] = earlier_steps

    def averages(self) -> dict[str, torch.Tensor]:
        """Return the averaged weights, by the names of the members' parameters."""
        return {
            name: self.state.get(each, {}).get("average", each.detach())
            for name, each in self._members.named_parameters()
        }

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Update all members."""
        for group in self.param_groups:
            rates, decays = self._rates_and_decays(group["role"])
            rates = rates * (group["lr"] / LEARNING_RATE)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, rates, decays, group["role"] == "matrices")
                    self._average(parameter, group["earlier_steps"])
                    self._drop_tiny_values(parameter)

    def _rates_and_decays(self, role: str) -> tuple[torch.Tensor, torch.Tensor]:
        own = self._members.settings
        return {
            "matrices": (torch.where(own.muon_rate > 0, own.muon_rate, own.rate), own.decay),
            "head": (own.rate, own.decay),
            "biases": (own.rate, 0 * own.decay),
            "embeddings": (own.embedding_rate, own.embedding_decay),
            "knots": (own.embedding_rate * own.knot_share, own.embedding_decay),
            "gains": (own.embedding_rate * _GAIN_FACTOR, own.embedding_decay),
        }[role]

    def _update(
        self, parameter: nn.Parameter, rates: torch.Tensor, decays: torch.Tensor, is_matrix: bool
    ) -> None:
        state = self.state[parameter]
        if not state:
            state["step"] = 0
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
            state["average"] = parameter.detach().clone()
        state["step"] += 1
        step = state["step"]
        gradient = parameter.grad
        assert gradient is not None

        momentum = state["exp_avg"].lerp_(gradient, 1 - _MOMENTUM)
        squares = state["exp_avg_sq"].mul_(_SQUARES_MOMENTUM)
        squares.addcmul_(gradient, gradient, value=1 - _SQUARES_MOMENTUM)
        floor = squares.mean() * _NOISE**2 + _EPSILON**2
        direction = squares.add(floor).rsqrt_().mul_(momentum)
        correction = math.sqrt(1 - _SQUARES_MOMENTUM**step) / (1 - _MOMENTUM**step)
        if is_matrix:
            by_muon = self._members.settings.muon_rate.nonzero().flatten()
            ahead = gradient[0, by_muon].lerp_(momentum[0, by_muon], _MOMENTUM)
            direction[0, by_muon] = _orthogonalised(ahead) / correction
        if (factors := self._members.rate_factors(parameter)) is not None:
            direction *= factors

        rates = rates * min(step / _WARM_UP_STEPS, 1)
        shape = [1] * parameter.ndim
        shape[MEMBER_AXIS] = -1
        parameter.mul_((1 - rates * decays).view(shape))
        parameter.addcmul_(direction, rates.view(shape), value=-correction)

    def _average(self, parameter: nn.Parameter, earlier_steps: int) -> None:
        state = self.state[parameter]
        share = _AVERAGED_PARTS / (earlier_steps + state["step"] + _AVERAGED_PARTS - 1)
        state["average"].lerp_(parameter, max(share, 1 / _MOST_AVERAGED_STEPS))

    def _drop_tiny_values(self, parameter: nn.Parameter) -> None:
        """Zero what has decayed to almost nothing, as a CPU is slow on denormal numbers."""
        state = self.state[parameter]
        if state["step"] % _STEPS_BETWEEN_DROPS == 0:
            for tensor in (parameter, state["exp_avg"], state["average"]):
                tensor.masked_fill_(tensor.abs() < _TINY, 0)
            state["exp_avg_sq"].masked_fill_(state["exp_avg_sq"] < _TINY**2, 0)


def _orthogonalised(matrices: torch.Tensor) -> torch.Tensor:
    """Return matrices whose singular values are all near 1, scaled as Muon scales them."""
    _, rows, columns = matrices.shape
    if rows > columns:
        return _orthogonalised(matrices.mT).mT * math.sqrt(rows / columns)
    linear, cubic, quintic = _POLYNOMIAL
    result = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + _EPSILON)
    for _ in range(_ITERATIONS):
        gram = result @ result.mT
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        result = torch.baddbmm(result, factor, result, beta=linear)
    return result
