"""TableNet, a ready-made model for an encoded table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from orca._arrow.encoding.encoding import NotFittedError
from orca._arrow.encoding.labels import Label
from orca._model.label_scale import Scale, ScaledOutput, UnboundedOutput
from orca._runtime.arguments import check_count
from orca._runtime.migrations.models import (
    UNRECORDED_SCALE,
    upgrade_pickled_scale,
    upgrade_saved_scale,
)
from orca.table._encoder import encoding_of
from orca.table._input import TableInput

# The key of a scale that no fit has set yet.
_UNTRAINED = -1


class TableNet(nn.Module, UnboundedOutput):
    """A gated residual network for tables, built on ``TableInput``.

    Pass the class itself as an estimator's ``model``, together with an ``encoder``.

    For a classification it outputs one logit per class. Otherwise it outputs each label in the
    form that the loss expects: in the label's own units for most losses, and as a logarithm for
    ``nn.PoissonNLLLoss``.

    To find that form, ``fit`` calls a copy of the loss on some labels before the first step. Under
    ``nn.BCEWithLogitsLoss`` the output is a logit, and under ``nn.PoissonNLLLoss(log_input=False)``
    it is in the label's units and above 0.

    The label's scale is in the state dict. A later ``fit`` keeps it, unless its label has another
    name or is over 10 times off that scale, or its loss reads the output in another way. In
    training mode the gradients of the labels' units are evened out, so call ``eval()`` before you
    study gradients.

    The embeddings are dense, so steps grow slow with vocabularies of millions. Lower
    ``max_categories`` for those, or use ``Hashed``.

    Examples:
        >>> import pandas as pd
        >>> from orca.learn.pytorch import Estimator
        >>> from orca.table import TableEncoder, TableNet
        >>> rows = pd.DataFrame({"rooms": [1, 2, 3, 4], "rent": [500.0, 800.0, 990.0, 1400.0]})
        >>> with Estimator.from_torch(
        ...     model=TableNet,
        ...     encoder=TableEncoder(),
        ...     task="regression",
        ...     config={"width": 16},
        ...     backend="local",
        ... ) as est:
        ...     history = est.fit(rows, label_cols="rent")
        >>> est.get_model().head
        Linear(in_features=16, out_features=1, bias=True)
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        """Build the layers.

        Args:
            config: The estimator's config. You may set ``width`` (default 128), ``depth`` (2) and
                ``dropout`` (0.1). The estimator adds ``encoder`` and any ``classes``.
        """
        super().__init__()
        if "encoder" not in config:
            raise ValueError("TableNet needs an encoder. Pass encoder=TableEncoder() beside it.")
        width = config.get("width", 128)
        depth = config.get("depth", 2)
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
        """Compute the outputs for one batch.

        Args:
            numbers: The encoder's matrix of scaled numbers and null flags.
            categories: The encoder's matrix of ids.
            **others: The id lists, the vectors and the passed-through columns, by name.

        Returns:
            A tensor of shape ``(rows, outputs)``.
        """
        hidden = self.input(numbers, categories, **others)
        for place, layer in enumerate(self.layers):
            # Products let columns interact, and a bounded factor keeps them from blowing up.
            value, gate = layer(hidden).chunk(2, 1)
            update = self.dropout(functional.silu(value) * gate.tanh())
            hidden = hidden + update if place else update
        output = self.head(hidden)
        return output if self.units is None else self.units(output)


class _Units(nn.Module, ScaledOutput):
    """Rescales standardised outputs to what the loss expects. The state dict holds the scale."""

    mean: torch.Tensor
    deviation: torch.Tensor
    positive: torch.Tensor
    # The key of the scale that a fit set, or else _UNTRAINED or UNRECORDED_SCALE.
    scale_key: torch.Tensor
    # Mirrors ``positive``, as a traced forward cannot branch on a tensor.
    _is_positive = False

    def __init__(self, labels: tuple[Label, ...]) -> None:
        super().__init__()
        if not labels:
            raise NotFittedError(
                'The model needs classes, or labels that are numbers. Pass task="classification", '
                "or call fit with label_cols that hold numbers."
            )
        scale = Scale.of_labels(labels)
        self.register_buffer("mean", torch.zeros(len(scale.means)))
        self.register_buffer("deviation", torch.ones(len(scale.means)))
        self.register_buffer("positive", torch.tensor(0))
        self.register_buffer("scale_key", torch.tensor(_UNTRAINED))
        self._set(scale.means, scale.deviations)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        upgrade_pickled_scale(self)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        upgrade_saved_scale(state_dict, prefix, self)
        if state_dict[f"{prefix}mean"].dtype == torch.float64:
            self.mean = self.mean.double()
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._set(self.mean.tolist(), self.deviation.tolist())
        self._is_positive = bool(self.positive)

    def _set(self, means: list[float], deviations: list[float]) -> None:
        self.deviation = self.deviation.new_tensor(deviations)
        dtype = self.deviation.dtype
        if (np.abs(means) > 1e5 * np.array(deviations)).any():
            dtype = torch.float64  # float32 would have few values left for such labels.
        self.mean = self.deviation.new_tensor(means, dtype=dtype)

    @property
    def width(self) -> int:
        """The number of outputs per row."""
        return len(self.mean)

    def fit_scale(self, scale: Scale) -> bool:
        """Adopt a fit's label scale, unless the current one is for these labels and is close.

        Return whether this changed the scale of weights that were already trained.
        """
        key = int(self.scale_key)
        same_labels = key in (scale.key, UNRECORDED_SCALE)
        if same_labels and scale.is_near(self.mean.tolist(), self.deviation.tolist()):
            return False
        self._set(scale.means, scale.deviations)
        self.scale_key.fill_(scale.key)
        self.positive.fill_(scale.positive)
        self._is_positive = scale.positive
        return key != _UNTRAINED

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        scores = scores.to(self.mean.dtype)
        values = self.mean + self.deviation * scores
        if self.training:
            # The gradient of a squared error grows with the square of the label's scale. Adam
            # would treat a small one as 0, a large one would overflow, and one label would drown
            # out another. So the gradient is rescaled, and the values are left as they are.
            weights = self.deviation.max().clamp_min(1) / self.deviation
            values = values.detach() + (scores - scores.detach()) * weights
        if self._is_positive:
            bend = torch.minimum(self.mean, self.deviation) / 2
            # Far below 0 a softplus rounds to 0, whose logarithm the loss may take.
            values = bend * (functional.softplus(values / bend) + 1e-6)
        return values
