"""The ``val_accuracy`` that the older trainers report by default."""

from typing import Any

import torch

from orca.learn.metrics import Accuracy


def are_class_scores(output: Any, target: Any) -> bool:
    """Whether an output has several scores for each of the target's class indices."""
    if not (torch.is_tensor(output) and torch.is_tensor(target)) or target.is_floating_point():
        return False
    return output.ndim == 2 and output.shape[1] > 1 and target.numel() == len(output)


class AccuracyIfClasses(Accuracy):
    """An accuracy metric that ignores any output that is not class scores."""

    def _needs_every_batch(self) -> bool:
        return False

    def __call__(self, output: Any, target: Any) -> None:
        """Count a batch, if its output is class scores."""
        if are_class_scores(output, target):
            super().__call__(output, target)
