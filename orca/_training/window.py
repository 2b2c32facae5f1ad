"""What spans more or less than one ordinary step: an accumulation window, a borrowed batch."""

import torch
from torch.utils.hooks import RemovableHandle

from orca._batches.feeds.feed import FeedBatch
from orca._model.objective import LossDenominator
from orca._runtime.tensors import has_values
from orca._training.replica import TrainingReplica
from orca.learn.pytorch._meters import discarding


class Window:
    """The batches whose gradients make up one update."""

    def __init__(self, length: int) -> None:
        self.length = length
        # Its batches so far, and whether the current one ends it.
        self.batches, self.closes = 0, False
        # The denominator of the current batch's loss over all ranks.
        self.batch_denominator: LossDenominator = 0
        # The denominators so far, and a scale that keeps the shares near 1.
        self._denominator: float | torch.Tensor = 0
        self._unit = 1

    def begin(self, step: FeedBatch) -> None:
        """Take in the next batch."""
        self.batch_denominator = step.total
        self.closes = step.last or self.batches + 1 == self.length

    def end(self) -> None:
        """Finish with a batch."""
        self.batches = 0 if self.closes else self.batches + 1

    def share(self, step: FeedBatch) -> float | torch.Tensor:
        """Return a batch's part of the window, but for a last factor that ``rescale`` applies."""
        if not self.batches:
            self._denominator, self._unit = 0, step.total
        if self.batch_denominator is None:
            self._denominator = self._unit
            return step.rows / step.total
        self._denominator = self._denominator + self.batch_denominator
        return step.rows / step.total * self.batch_denominator / self._unit

    def rescale(self, optimizer: torch.optim.Optimizer) -> None:
        """Make the summed gradients those of the window's mean."""
        factor = self._unit / (self._denominator + (self._denominator == 0))
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)


class BorrowedBatch:
    """A batch that a rank without rows runs to keep step. It must leave no trace."""

    def __init__(self, replica: TrainingReplica) -> None:
        self._replica, parts = replica, replica.parts()
        self._buffers = {name: buffer.clone() for name, buffer in parts.buffers.items()}
        self._hooks: list[RemovableHandle] = []
        for each in filter(replica.exchange.may_lack_gradient, parts.parameters.values()):
            if has_values(each) and each.requires_grad and each.is_leaf:
                self._leave_unused(each)
        discarding.set(True)

    def _leave_unused(self, parameter: torch.Tensor) -> None:
        """Even a gradient of zero would have Adam step a branch that no real row took."""
        unused = False

        def before(_: torch.Tensor) -> None:
            nonlocal unused
            unused = parameter.grad is None

        def after(_: torch.Tensor) -> None:
            if unused:
                parameter.grad = None

        self._hooks.append(parameter.register_hook(before))
        self._hooks.append(parameter.register_post_accumulate_grad_hook(after))

    def undo(self) -> None:
        """Put the buffers back."""
        for hook in self._hooks:
            hook.remove()
        for name, buffer in self._replica.parts().buffers.items():
            if name in self._buffers and self._buffers[name].shape == buffer.shape:
                buffer.data.copy_(self._buffers[name])
