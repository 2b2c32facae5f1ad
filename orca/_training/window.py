"""What spans more or less than one ordinary step: an accumulation window, a borrowed batch."""

import torch

from orca._feeds.feed import Step
from orca._model.objective import Mass
from orca.learn.pytorch._meters import discarding


class Window:
    """The batches whose gradients make up one update."""

    def __init__(self, length: int) -> None:
        self.length = length
        # Its batches so far, and whether the current one ends it.
        self.batches, self.closes = 0, False
        # The denominator of the current batch's loss over all ranks.
        self.batch_mass: Mass = 0
        # The denominators so far, and a scale that keeps the shares near 1.
        self._mass: float | torch.Tensor = 0
        self._unit = 1

    def begin(self, step: Step) -> None:
        """Take in the next batch."""
        self.batch_mass = step.total
        self.closes = step.last or self.batches + 1 == self.length

    def end(self) -> None:
        """Finish with a batch."""
        self.batches = 0 if self.closes else self.batches + 1

    def share(self, step: Step) -> float | torch.Tensor:
        """Return a batch's part of the window, but for a last factor that ``rescale`` applies."""
        if not self.batches:
            self._mass, self._unit = 0, step.total
        if self.batch_mass is None:
            self._mass = self._unit
            return step.rows / step.total
        self._mass = self._mass + self.batch_mass
        return step.rows / step.total * self.batch_mass / self._unit

    def rescale(self, optimizer: torch.optim.Optimizer) -> None:
        """Make the summed gradients those of the window's mean."""
        factor = self._unit / (self._mass + (self._mass == 0))
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)


class Borrowed:
    """A batch that a rank without rows runs to keep step. It must leave no trace."""

    def __init__(self, buffers: list[torch.Tensor]) -> None:
        self._buffers = [buffer.clone() for buffer in buffers]
        discarding.set(True)

    def undo(self, buffers: list[torch.Tensor]) -> None:
        """Put the buffers back."""
        with torch.no_grad():
            for buffer, kept in zip(buffers, self._buffers, strict=False):
                buffer.copy_(kept)
