"""The batch that a rank without rows trains on, only to take part in the collectives."""

import torch
from torch.utils.hooks import RemovableHandle

from orca._runtime.tensors import has_values
from orca._training.replica import TrainingReplica
from orca.learn.pytorch._meters import discarding


class BorrowedBatch:
    """Keeps a batch that a rank without rows runs from affecting the model or the statistics."""

    def __init__(self, replica: TrainingReplica) -> None:
        self._replica = replica
        parts = replica.parts()
        self._buffers = {name: buffer.clone() for name, buffer in parts.buffers.items()}
        self._hooks: list[RemovableHandle] = []
        for each in filter(replica.strategy.may_lack_gradient, parts.parameters.values()):
            if has_values(each) and each.requires_grad and each.is_leaf:
                self._leave_unused(each)
        discarding.set(True)

    def _leave_unused(self, parameter: torch.Tensor) -> None:
        """Keep this batch from giving a gradient to a parameter that has none.

        Even a gradient of zero would make Adam update a branch that no real row took.
        """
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
        """Remove the gradient hooks, and restore the buffers."""
        for hook in self._hooks:
            hook.remove()
        for name, buffer in self._replica.parts().buffers.items():
            if name in self._buffers and self._buffers[name].shape == buffer.shape:
                buffer.data.copy_(self._buffers[name])
