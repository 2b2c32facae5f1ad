"""Turns the probabilities that a module predicts into the logits that a classification reads.

Such a module computes its own loss, so nothing else tells which of the two it gives.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from orca._arrow import nested

_SQUASHING = {"sigmoid", "sigmoid_", "hardsigmoid", "special_expit", "softmax", "special_softmax"}
_LOGARITHMS = {"log", "log1p", "logit", "special_logit"}
# Keeps the logit of a probability of 0 or 1 finite.
_TINY = 1e-12


class Tracer(TorchFunctionMode):
    """Notes which tensors are computed from the results of sigmoids and softmaxes alone."""

    def __init__(self) -> None:
        super().__init__()
        self.squashed = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor | np.ndarray):
            return result
        name = getattr(func, "__name__", "")
        inputs = [each for each in nested.leaves(args) if torch.is_tensor(each)]
        inherited = bool(inputs) and all(each in self.squashed for each in inputs)
        if name in _SQUASHING or (inherited and name not in _LOGARITHMS):
            self.squashed[result] = True
        return result

    def gave_probabilities(self, output: Any) -> bool:
        """Whether a traced prediction holds probabilities. Raise if it holds class ids."""
        if not isinstance(output, torch.Tensor | np.ndarray):
            return False
        scores = torch.as_tensor(output)
        if not scores.is_floating_point():
            raise ValueError(
                f'The module predicts values of {scores.dtype}, and task="classification" needs '
                "a score for each class. Return logits or probabilities, or leave the task out."
            )
        if bool((scores < 0).any()):
            return False
        if output in self.squashed:
            return True
        if scores.ndim != 2 or scores.shape[1] == 1:
            return False
        return bool(((scores.float().sum(1) - 1).abs() < 1e-4).all())


def as_logits(output: torch.Tensor | np.ndarray) -> torch.Tensor:
    """Return the logits of one probability a row, or of one for each class."""
    probabilities = torch.as_tensor(output)
    logits = (probabilities + _TINY).log()
    if probabilities.ndim < 2 or probabilities.shape[1] == 1:
        return logits - (1 - probabilities + _TINY).log()
    return logits
