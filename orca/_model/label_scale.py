"""Sets the output scale of models that have one, to suit the labels and the loss of a fit."""

import copy
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from orca._arrow.encoding.labels import Label, LabelSample
from orca._model.replica import Replica
from orca._runtime import randomness
from orca.learn import _losses

# Trained weights keep their scale for labels that are within this factor of it.
_NEAR = 10
# Fewer labels than these may lie close together by chance.
_ENOUGH_LABELS = 30
# The bisection for the best outputs covers +-sinh(_REACH), about 1e13, in _HALVINGS steps.
_REACH = 31.0
_HALVINGS = 48
_BOUNDED_LOSSES = (nn.BCELoss, nn.NLLLoss, nn.KLDivLoss)

# Takes the outputs and the labels of some rows, and returns a scalar.
_Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Scale:
    """The mean and the standard deviation that each of a model's outputs should have."""

    names: tuple[str, ...]
    means: list[float]
    deviations: list[float]
    # Whether the loss reads the output in the labels' units, and whether it must be above 0.
    in_units: bool = True
    positive: bool = False
    # Whether the labels were too few, or too alike, to show their deviation.
    rough: bool = False

    @classmethod
    def of_labels(cls, labels: Sequence[Label]) -> "Scale":
        """Return the scale of the labels themselves."""
        outputs = [label for label in labels for _ in range(label.width)]
        return cls(
            tuple(label.name for label in labels),
            [label.mean for label in outputs],
            [label.deviation or 1.0 for label in outputs],
        )

    @property
    def key(self) -> int:
        """A checksum of the labels' names, and of how the loss reads the output.

        State dicts hold it. It is small enough to survive being averaged as a float32.
        """
        return zlib.crc32(repr((self.names, self.in_units, self.positive)).encode()) % (1 << 16)

    def standard(self) -> "Scale":
        """Return the scale that leaves a model's scores as they are."""
        width = len(self.means)
        return replace(self, means=[0.0] * width, deviations=[1.0] * width, in_units=False)

    def is_near(self, means: list[float], deviations: list[float]) -> bool:
        """Whether a model with these means and deviations is close enough to keep them."""
        shifts = np.abs(np.array(self.means) - means) / deviations
        if (shifts >= _NEAR).any():
            return False
        ratios = np.array(self.deviations) / deviations
        return self.rough or bool(((ratios > 1 / _NEAR) & (ratios < _NEAR)).all())


class UnboundedOutput:
    """Marks a model whose output is neither probabilities nor their logarithms."""


class ScaledOutput:
    """Marks a layer that scales a model's output to its labels."""

    @property
    def width(self) -> int:
        """The number of outputs for each row."""
        raise NotImplementedError

    def fit_scale(self, scale: Scale) -> bool:
        """Take the scale that a ``fit`` needs. Return whether it replaced a trained scale."""
        raise NotImplementedError


def settle(replica: Replica, samples: Sequence[LabelSample]) -> None:
    """Fit a replica's scaling layers to the labels of a fit. All ranks get the same result."""
    _require_suitable_loss(replica)
    layers = [
        layer
        for module in replica.modules
        for layer in module.modules()
        if isinstance(layer, ScaledOutput)
    ]
    if not layers or not samples:
        return
    scale = _scale_for(replica, samples)
    replaced = [layer.fit_scale(scale) for layer in layers if layer.width == len(scale.means)]
    if any(replaced):
        for optimizer in replica.optimizers:
            _forget_gradients(optimizer)


def _forget_gradients(optimizer: torch.optim.Optimizer) -> None:
    """Reset an optimizer's running averages, as those of far larger gradients would stall it."""
    if isinstance(optimizer, torch.optim.Adagrad):  # It makes its state only when it is built.
        for state in optimizer.state.values():
            state["sum"].fill_(optimizer.defaults["initial_accumulator_value"])
    else:
        optimizer.state.clear()


def _require_suitable_loss(replica: Replica) -> None:
    model = replica.modules[0]
    loss = replica.objective.loss
    if not isinstance(model, UnboundedOutput) or replica.overrides.anything:
        return
    # A subclass with its own forward may add the missing layer.
    is_orcas = type(model).forward.__module__.startswith("orca.")
    if is_orcas and _losses.is_torch_loss(loss) and isinstance(loss, _BOUNDED_LOSSES):
        raise ValueError(
            f"{type(loss).__name__} takes probabilities or their logarithms, and "
            f"{type(model).__name__} gives logits. Use nn.CrossEntropyLoss or nn.BCEWithLogitsLoss."
        )


def _scale_for(replica: Replica, samples: Sequence[LabelSample]) -> Scale:
    rough = any(each.count < _ENOUGH_LABELS or not each.label.deviation for each in samples)
    scale = replace(Scale.of_labels([each.label for each in samples]), rough=rough)
    loss = replica.objective.loss
    if replica.recipe.preprocess_labels is not None or _losses.takes_logits(loss):
        return scale.standard()
    if loss is None:
        return scale
    columns = [each.values for each in samples for _ in range(each.label.width)]
    labels = torch.tensor(np.column_stack(columns), device=replica.device)
    try:
        # Probing must not change the loss's own state or the random streams.
        with randomness.seeded(0), torch.enable_grad():
            return _as_read_by(_scalar(copy.deepcopy(loss)), labels.float(), scale)
    except Exception:  # The loss does not take one output for each label, so it reveals nothing.
        return scale


def _scalar(loss: _Loss) -> _Loss:
    return lambda outputs, labels: loss(outputs, labels).sum()


def _as_read_by(loss: _Loss, labels: torch.Tensor, scale: Scale) -> Scale:
    """Return the scale of the outputs that minimise a loss for some rows of labels."""
    deviations = labels.new_tensor(scale.deviations)
    if _reads_units(loss, labels, deviations):
        negative = -deviations.expand_as(labels) - 1
        takes_logarithm = bool(loss(negative, labels).isnan())
        return replace(scale, positive=takes_logarithm and min(scale.means) > 0)
    centres = _best_outputs(loss, labels, labels.shape[1:])
    if (centres.asinh().abs() > _REACH - 1).any():  # No constant is best.
        return scale.standard()
    best = _best_outputs(loss, labels, labels.shape)
    spreads = [_spread(*column) for column in zip(best.T, labels.T, strict=True)]
    return replace(scale, means=centres.tolist(), deviations=spreads, in_units=False)


def _reads_units(loss: _Loss, labels: torch.Tensor, deviations: torch.Tensor) -> bool:
    """Whether a loss reads outputs in the labels' units: no other output tried beats the labels."""
    # A little above them, as a loss that takes the output's logarithm cannot have it at 0.
    exact = labels + deviations * 1e-3
    others = [labels + deviations, labels - deviations, labels * 2, labels / 2, labels * 0]
    own = loss(exact, labels).nan_to_num(nan=torch.inf, posinf=torch.inf)
    return not any(loss(each, labels) < own for each in others)


def _best_outputs(loss: _Loss, labels: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Return the outputs of a shape at which the loss is least, by bisection on its gradient."""
    low = torch.full(shape, -_REACH, device=labels.device)
    high = -low
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        outputs = middle.sinh().requires_grad_()
        (slope,) = torch.autograd.grad(loss(outputs.expand_as(labels), labels), outputs)
        # Where the loss overflows or is flat, search towards 0.
        is_known = slope.isfinite() & (slope != 0)
        is_too_high = torch.where(is_known, slope > 0, middle > 0)
        high = torch.where(is_too_high, middle, high)
        low = torch.where(is_too_high, low, middle)
    return ((low + high) / 2).sinh()


def _spread(best: torch.Tensor, labels: torch.Tensor) -> float:
    """Return the standard deviation of the best outputs, without those of the extreme labels.

    The extremes are left out because the best output for a count of 0 is -inf.
    """
    inner = (labels > labels.min()) & (labels < labels.max())
    if len(labels[inner].unique()) < 2:
        return 1.0
    return float(best[inner].std().nan_to_num(0)) or 1.0
