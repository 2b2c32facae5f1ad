"""A ready model for an encoded table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from orca._arguments import check_count
from orca._encoding.encoding import Label, NotFittedError
from orca.table._encoder import encoding_of
from orca.table._input import TableInput, add_buffers


class TableNet(nn.Module):
    """A gated, residual network on ``TableInput``. The class is its own model creator.

    With classes it gives a logit for each. Otherwise it gives each label, in the label's units.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        """Read ``encoder``, ``classes``, ``width`` (128), ``depth`` (2) and ``dropout`` (0.1)."""
        super().__init__()
        if "encoder" not in config:
            raise ValueError("TableNet needs an encoder. Pass encoder=TableEncoder() beside it.")
        width, depth = config.get("width", 128), config.get("depth", 2)
        check_count('config["width"]', width)
        check_count('config["depth"]', depth)
        self.input = TableInput(config["encoder"])
        self.units = None if "classes" in config else _Units(encoding_of(config["encoder"]).labels)
        sizes = [self.input.out_features, *[width] * (depth - 1)]
        self.layers = nn.ModuleList(nn.Linear(size, 2 * width) for size in sizes)
        self.dropout = nn.Dropout(config.get("dropout", 0.1))
        outputs = len(config["classes"]) if self.units is None else len(self.units.mean)
        self.head = nn.Linear(width, outputs)

    def forward(self, numbers: torch.Tensor, categories: torch.Tensor, **others: Any) -> Any:
        """Return a row of outputs for each row."""
        hidden = self.input(numbers, categories, **others)
        for place, layer in enumerate(self.layers):
            # Products let columns interact, and a bounded factor keeps them from blowing up.
            value, gate = layer(hidden).chunk(2, 1)
            update = self.dropout(functional.silu(value) * gate.tanh())
            hidden = hidden + update if place else update
        output = self.head(hidden)
        return output if self.units is None else self.units(output)


class _Units(nn.Module):
    """Turns standard scores into the labels' own units."""

    mean: torch.Tensor
    deviation: torch.Tensor

    def __init__(self, labels: tuple[Label, ...]) -> None:
        super().__init__()
        if not labels:
            raise NotFittedError(
                'TableNet needs classes, or labels that are numbers. Pass task="classification", '
                "or call fit with label_cols that hold numbers."
            )
        each = [label for label in labels for _ in range(label.width)]
        means, deviations = np.array([(one.mean, one.deviation or 1.0) for one in each]).T
        add_buffers(self, mean=means, deviation=deviations)
        if (np.abs(means) > 1e5 * deviations).any():  # float32 would have few values left for them.
            self.mean = torch.tensor(means.tolist(), dtype=torch.float64)

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        scores = scores.to(self.mean.dtype)
        values = self.mean + self.deviation * scores
        if not self.training:
            return values
        # The gradient of a squared error goes with the square of the unit. Adam would take a small
        # one for 0, a large one would overflow, and one label would drown another. So it is evened.
        weights = self.deviation.max().clamp_min(1) / self.deviation
        return values.detach() + (scores - scores.detach()) * weights
