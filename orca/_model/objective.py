"""Calls the loss: fits the labels to it, and notes what its mean divides by."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from orca.errors import DataError
from orca.learn import _losses
from orca.learn._losses import aligned
from orca.learn._metric_base import side_by_side

# What a loss's mean divides by. A GPU's stays a tensor, and a sum has None.
Mass = float | torch.Tensor | None


class _View:
    """One of torch's losses, seen with another ``forward``. All else is the loss's own."""

    original: nn.Module

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return copy.copy, (self.original,)

    @staticmethod
    def of(loss: nn.Module, forward: Callable[..., torch.Tensor]) -> "_View":
        members = {"original": loss, "forward": staticmethod(forward)}
        view: _View = object.__new__(type(type(loss).__name__, (_View, type(loss)), members))
        object.__setattr__(view, "__dict__", vars(loss))
        return view


class Objective:
    """Stands between the operator and its loss.

    A custom step that calls ``criterion`` gets the same fitting and the same exact weighting as
    the default step, if the loss is one of torch's.
    """

    def __init__(self, loss: Any, weigh: Callable[[torch.Tensor, Mass], None]) -> None:
        """``weigh`` hears of each loss that is no plain mean over rows."""
        self._weigh = weigh
        self.loss: Any = loss.original if isinstance(loss, _View) else loss
        # The current batch's weight_col, and the name and range of the class labels.
        self.row_weights: torch.Tensor | None = None
        self.label_range: tuple[str, int, int] | None = None
        # Evaluation by metrics alone needs no loss.
        self.optional = False
        self.kind = _losses.label_kind(self.loss)
        self._is_torch = _losses.is_torch_loss(self.loss)
        self.criterion: Any = _View.of(self.loss, self._torch_loss) if self._is_torch else loss

    def __call__(self, output: Any, target: Any) -> torch.Tensor | None:
        """Return the scalar loss of a batch."""
        if self.criterion is None:
            if (loss := _own_loss(output, self.optional)) is None:
                return None
        elif self._is_torch:
            loss = self.criterion(*self._arguments(_losses.scores_of(output), target))
        else:
            loss = self.criterion(*self._arguments(output, target))
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"The loss must be a tensor, not a {type(loss).__name__}.")
        if self.row_weights is not None and not self._is_torch:
            return self._weighted(loss, None)
        return loss.mean() if loss.ndim else loss

    def _arguments(self, output: Any, target: Any) -> tuple[Any, ...]:
        if isinstance(output, torch.Tensor):
            if target is None and self._is_torch:
                raise DataError(
                    f"{type(self.criterion).__name__} needs labels, and the data has none. "
                    "Pass label_cols, or give the shards a 'y'."
                )
            target = side_by_side(target)
            return output, target if self._is_torch else aligned(output, target)
        several = isinstance(target, list | tuple)
        if isinstance(output, list | tuple) and (several or (self._is_torch and not self.kind)):
            targets = target if several else [] if target is None else [target]
            if len(targets) == len(output):
                targets = list(map(aligned, output, targets))
            return (*output, *targets)
        if self._is_torch:
            raise TypeError(
                f"{type(self.criterion).__name__} takes one tensor, but the model returned a "
                f"{type(output).__name__}. Pass loss=lambda output, target: ... to pick from it."
            )
        return output, target

    def _torch_loss(self, output: Any, target: Any, *more: Any) -> torch.Tensor:
        if self.kind:
            output, target = _losses.scores_of(output), side_by_side(target)
            fit = self._fit_classes if self.kind == "index" else self._fit_elements
            target = fit(output, target)
        masses = self._class_masses(target)
        if self.row_weights is not None:
            return self._weighted(self._reduced("none", output, target, *more), masses)
        if masses is not None and self.loss.reduction == "mean":
            return self._mean(self._reduced("sum", output, target), masses.sum())
        loss: torch.Tensor = self.loss.forward(output, target, *more)
        if self.loss.reduction == "sum":
            self._weigh(loss, None)
        return loss

    def _reduced(self, reduction: str, *arguments: Any) -> torch.Tensor:
        other = object.__new__(type(self.loss))
        vars(other).update(vars(self.loss), reduction=reduction)
        return other.forward(*arguments)

    def _class_masses(self, target: torch.Tensor) -> torch.Tensor | None:
        """Return what each label adds to the denominator, where that need not be 1."""
        ignored = getattr(self.criterion, "ignore_index", None)
        if ignored is None or target.is_floating_point():
            return None
        counted = target != ignored
        weight = self.criterion.weight
        return counted if weight is None else weight[target * counted] * counted

    def _weighted(self, losses: torch.Tensor, masses: torch.Tensor | None) -> torch.Tensor:
        weights = self.row_weights
        assert weights is not None
        if losses.shape[:1] != weights.shape:
            raise ValueError(
                "weight_col needs one of torch's losses, or a loss that returns one value a row, "
                f"but for {len(weights)} rows this one returned shape {tuple(losses.shape)}."
            )
        losses = losses.reshape(len(weights), -1)
        if masses is None:
            summed = self._is_torch and self.loss.reduction == "batchmean"
            by_row = losses.sum(1) if summed else losses.mean(1)
            return self._mean((by_row * weights).sum(), weights.sum())
        mass = (masses.reshape(len(weights), -1).sum(1) * weights).sum()
        return self._mean((losses.sum(1) * weights).sum(), mass)

    def _mean(self, total: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
        # A batch with nothing to count gives 0 instead of 0 / 0. A GPU is not waited for.
        mass = counted.item() if counted.is_cpu else counted.detach()
        loss: torch.Tensor = total / (mass + (mass == 0))
        self._weigh(loss, mass)
        return loss

    def _fit_elements(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        target = aligned(output, target)
        if target.shape != output.shape:
            raise self._mismatch(output, target)
        return target if target.dtype == output.dtype else target.to(output.dtype)

    def _fit_classes(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        if output.ndim < 2 or output.shape[1] == 1:
            raise DataError(
                f"{type(self.criterion).__name__} needs a score for each class, but the output has "
                f"shape {tuple(output.shape)}. For one score a row use nn.BCEWithLogitsLoss."
            )
        if target.shape == output.shape and isinstance(self.criterion, nn.CrossEntropyLoss):
            return target.to(output.dtype)
        wanted = output.shape[:1] + output.shape[2:]
        if target.shape != wanted:
            if _losses.without_unit_axes(target.shape) != _losses.without_unit_axes(wanted):
                raise self._mismatch(output, target)
            target = target.reshape(wanted)
        if self.label_range is not None:
            name, low, high = self.label_range
            if low < 0 or high >= output.shape[1]:
                raise DataError(
                    f"Column {name!r} holds the label {low if low < 0 else high}, but the model "
                    f"gives {output.shape[1]} scores, for the classes 0 to {output.shape[1] - 1}. "
                    "Number the labels from 0, or widen the last layer."
                )
        if target.is_floating_point() and not bool((target == target.round()).all()):
            raise DataError(
                f"{type(self.criterion).__name__} needs whole class numbers as labels, but got "
                f"{target[target != target.round()][0].item()}. For regression use nn.MSELoss."
            )
        return target if target.dtype == torch.int64 else target.long()

    def _mismatch(self, output: torch.Tensor, target: torch.Tensor) -> DataError:
        return DataError(
            f"The model's output has shape {tuple(output.shape)} and the labels have shape "
            f"{tuple(target.shape)}, which {type(self.criterion).__name__} cannot compare row by "
            "row. Change the last layer, the label columns or the loss."
        )


def _own_loss(output: Any, optional: bool) -> Any:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if not isinstance(loss, torch.Tensor) or (loss is output and loss.ndim):
        if optional:
            return None
        raise ValueError(
            "The estimator has no loss, so the model must return its own: a scalar, or a mapping "
            "with a 'loss' entry. Otherwise pass loss=, such as nn.MSELoss()."
        )
    return loss
