"""What the strategies that split a model share: ranks that keep in step, and clipping."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from orca._arrow import nested
from orca._parallel.collective import Collective
from orca._parallel.strategies import Rows, SummingStrategy, parameters_of
from orca._runtime.tensors import gradient_values, scale_down

# The positional and the keyword arguments of a model's forward pass.
_Inputs = tuple[Sequence[Any], dict[str, Any]]


class Sharded(SummingStrategy):
    """The base class of the strategies in which a forward pass needs all ranks.

    In evaluation and prediction the ranks have different numbers of batches. So they vote before
    each pass without gradients, and those that have no batch run the model on a spare one.
    """

    splits_model = True

    def __init__(self, collective: Collective, device: torch.device) -> None:
        super().__init__(collective)
        self._device = device
        self._spare: _Inputs | None = None
        self._is_idle = False
        self.is_in_forward = False

    def _own_rows(self, shape: Sequence[int]) -> Rows:
        """Return where this rank's rows of a tensor begin, if it is cut as ``torch.chunk`` cuts."""
        size = math.ceil(shape[0] / self._collective.size)
        return Rows(min(self._collective.rank * size, shape[0]), tuple(shape))

    def wrap(self, model: nn.Module) -> nn.Module:
        """Have the model vote before each forward pass without gradients."""
        self._model = model
        model.register_forward_pre_hook(self._before_forward, prepend=True, with_kwargs=True)
        model.register_forward_hook(self._after_forward, always_call=True)
        return model

    def _before_forward(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if not (torch.is_grad_enabled() or self._is_idle):
            if self._spare is None and self._collective.size > 1:
                self._spare = _moved((args, kwargs), self._device)
            self._vote(is_busy=True, may_go_on=True)
        self.is_in_forward = True

    def _after_forward(self, *arguments: object) -> None:
        self.is_in_forward = False

    def _require_vote(self, name: str, *arguments: object) -> None:
        """Raise for a call of a split layer that the other ranks have not agreed to."""
        if not (self.is_in_forward or torch.is_grad_enabled()):
            raise RuntimeError(
                f"{name} was called outside the model's forward. With sharding it needs all "
                "workers, and in evaluation and prediction they only join a call of the whole "
                "model. Call the layer in forward, or on the copy that get_model() returns."
            )

    def _vote(self, is_busy: bool, may_go_on: bool) -> tuple[bool, bool]:
        """Return whether any rank runs the model now, and whether any may do so later."""
        group = self._collective
        own = [float(is_busy and rank == group.rank) for rank in range(group.size)]
        *busy, lacking, going_on = group.sum_numbers([*own, self._spare is None, may_go_on])
        if any(busy) and lacking and group.size > 1:
            lent = group.broadcast(_moved(self._spare, torch.device("cpu")), busy.index(1))
            self._spare = self._spare or _moved(lent, self._device)
        return any(busy), bool(going_on)

    def _idle(self, may_go_on: bool) -> tuple[bool, bool]:
        any_is_busy, any_may_go_on = self._vote(False, may_go_on)
        if any_is_busy:
            assert self._spare is not None
            self._is_idle = True
            try:
                with torch.no_grad():
                    args, kwargs = _moved(self._spare, self._device)
                    self._model(*args, **kwargs)
            finally:
                self._is_idle = False
        return any_is_busy, any_may_go_on

    def help_forward(self) -> bool:
        """Take part in a forward pass that another rank is about to run, if there is one."""
        return self._idle(may_go_on=True)[0]

    def finish_forwards(self) -> None:
        """Take part in the other ranks' forward passes, until they have all called this."""
        while self._idle(may_go_on=False)[1]:
            pass
        self._spare = None

    def backward(self, loss: torch.Tensor, optimizers: list[Optimizer]) -> None:
        """Run a backward pass, which exchanges the split gradients, and then sum the others."""
        self.accumulate(loss)
        self._finish_backward(optimizers)

    def clip(self, optimizers: list[Optimizer], max_norm: float) -> None:
        """Clip the gradients by their joint norm over all ranks."""
        trained = [p for each in optimizers for p in parameters_of(each) if p.grad is not None]
        split = [gradient_values(each) for each in trained if self.rows_of(each)]
        whole = [gradient_values(each) for each in trained if not self.rows_of(each)]
        own, shared = (nn.utils.get_total_norm(each).to(self._device) for each in (split, whole))
        norm = (self._collective.sum_value(own.square()) + shared.square()).sqrt()
        scale_down([*split, *whole], norm, max_norm)


def _moved(inputs: Any, device: torch.device) -> Any:
    """Return a copy of the inputs, as a model may change them, or a cache among them."""
    # A batch may be a view of many more rows, which deepcopy alone would all take.
    own = nested.apply(lambda x: x.to(device, copy=True) if torch.is_tensor(x) else x, inputs)
    return copy.deepcopy(own)
