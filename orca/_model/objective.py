"""Calls the loss: fits the labels to it, and notes what its mean divides by."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from orca._arrow import nested
from orca._model import loss_inputs, loss_probe
from orca._model.loss_inputs import LabelRange
from orca._runtime.log import warn
from orca.learn import _broadcasts, _heads, _losses
from orca.learn._heads import Heads

# What a loss's mean divides by. A GPU's stays a tensor, and a sum has None.
LossDenominator = float | torch.Tensor | None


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

    def __init__(self, loss: Any, weigh: Callable[[torch.Tensor, LossDenominator], None]) -> None:
        """``weigh`` hears of each loss that is no plain mean over rows."""
        self._weigh = weigh
        self.loss: Any = loss.original if isinstance(loss, _View) else loss
        # The current batch's rows and weight_col, and the name and range of the class labels.
        self.rows = 0
        self.row_weights: torch.Tensor | None = None
        self.label_range: LabelRange | None = None
        self.label_names: tuple[str, ...] = ()
        # What the last loss is reported in: each part's value, and what that is a mean over.
        self.parts: dict[str, tuple[torch.Tensor, LossDenominator]] = {}
        # Whether rows may differ in their number of labels, so that a mean is one over those.
        self.ragged = False
        # Evaluation by metrics alone needs no loss.
        self.optional = False
        # What a custom loss has still to be checked for, on the first batch that can show it.
        self._unwatched, self.untried = True, False
        self.kind = _losses.label_kind(self.loss)
        self._is_torch = _losses.is_torch_loss(self.loss)
        self._names = loss_inputs.names_of(self.loss) if self._is_torch else ()
        self.criterion: Any = _View.of(self.loss, self._for_user) if self._is_torch else loss
        self.heads: dict[str, Objective] = {}
        if isinstance(self.loss, Heads):
            for name, each in self.loss.losses.items():
                self.heads[name] = Objective(each, functools.partial(self._note_head, name))
            self.criterion = _View.of(self.loss, self._of_heads)

    def __call__(self, output: Any, target: Any, own: bool = False) -> torch.Tensor | None:
        """Return the scalar loss of a batch: with ``own``, the one that the model gave."""
        if self.criterion is None or own:
            if (loss := _own_loss(output, self.optional)) is None:
                return None
        elif self.heads:
            return self._of_heads(output, target)
        elif self._is_torch:
            scores = _losses.scores_of(output)
            arguments = loss_inputs.in_order(self.loss, self._names, scores, target)
            loss = self.criterion(*arguments, by_labels=self.ragged)
        else:
            loss = self._without_parts(self._custom(_custom_arguments(output, target)))
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"The loss must be a tensor, not a {type(loss).__name__}.")
        if self.row_weights is not None and (own or not self._is_torch):
            return self._weighted(loss, None)
        return loss.mean() if loss.ndim else loss

    def _note_head(self, name: str, loss: torch.Tensor, denominator: LossDenominator) -> None:
        self.parts[f"{name}_loss"] = loss, denominator

    def _of_heads(self, output: Any, target: Any) -> torch.Tensor:
        """Each head is weighted by its own denominator."""
        self.parts, untried, total = {}, self.untried, []
        self.untried = False
        for name, head in self.heads.items():
            head.rows, head.row_weights, head.ragged = self.rows, self.row_weights, self.ragged
            head.untried |= untried
            named = len(self.heads) > 1 or bool(self.label_names)
            picked = _heads.pick("The loss", name, output, target, self.label_names, named)
            if len(self.heads) > 1 and torch.is_tensor(target):
                raise ValueError("A loss for each head needs the labels as a dict by their names.")
            loss = head(*picked)
            assert loss is not None
            total.append(loss)
            self._weigh(*self.parts.setdefault(f"{name}_loss", (loss, self.rows)))
            self.parts |= {f"{name}_{key}": each for key, each in head.parts.items()}
        return functools.reduce(torch.add, total)

    def _without_parts(self, loss: Any) -> Any:
        if not isinstance(loss, Mapping):
            return loss
        if "loss" not in loss:
            raise TypeError(
                f"The loss returned a dict of {list(loss)}. Add what is to be trained as 'loss'."
            )
        self.parts, weights = {}, self.row_weights
        for key, each in loss.items():
            value = torch.as_tensor(each).detach().double()
            if key != "loss" and weights is not None and value.shape[:1] == weights.shape:
                denominator = weights.sum()
                mean = (value.reshape(len(weights), -1).mean(1) * weights).sum() / (
                    denominator + (denominator == 0)
                )
                self.parts[str(key)] = mean, denominator
            elif key != "loss":
                self.parts[str(key)] = value.mean(), self.rows
        return loss["loss"]

    def _custom(self, arguments: tuple[Any, ...]) -> Any:
        if self.untried and self.rows:
            self.untried = False
            if loss_probe.is_no_mean(self.criterion, arguments, self.rows):
                warn(
                    "The loss is not a mean over rows: that of a batch differs from the mean over "
                    "its parts. It sees one batch at a time, so the result depends on the number "
                    "of workers and on accumulate_steps. Unless it couples rows on purpose, return "
                    "a mean, or pass one of torch's losses, which may be summed or weighted."
                )
        if self._unwatched and self.rows > 1:
            self._unwatched = False
            loss = _broadcasts.watched("The loss", self.criterion, arguments, self.rows)
        else:
            loss = self.criterion(*arguments)
        return loss.loss if isinstance(self.loss, nn.AdaptiveLogSoftmaxWithLoss) else loss

    def _for_user(self, *arguments: Any, by_labels: bool = False, **keywords: Any) -> torch.Tensor:
        if keywords or len(arguments) != len(self._names):
            arguments = inspect.signature(self.loss.forward).bind(*arguments, **keywords).args
        given = loss_inputs.fitted(self.loss, list(arguments), self.label_range)
        denominators = self._class_denominators(given[1])
        if self.row_weights is not None:
            losses = self._reduced("none", *given)
            if isinstance(self.loss, nn.CTCLoss) and self.loss.reduction == "mean":
                losses = losses / torch.as_tensor(given[3], device=losses.device).clamp_min(1)
            return self._weighted(losses, denominators)
        if denominators is not None and self.loss.reduction == "mean":
            return self._mean(self._reduced("sum", *given), denominators.sum())
        loss: torch.Tensor = self.loss.forward(*given)
        if self.loss.reduction == "sum":
            self._weigh(loss, None)
        elif by_labels and self.kind:
            batches = self.loss.reduction == "batchmean"
            self._weigh(loss, len(given[0]) if batches else given[1].numel())
        return loss

    def _reduced(self, reduction: str, *arguments: Any) -> torch.Tensor:
        other = object.__new__(type(self.loss))
        vars(other).update(vars(self.loss), reduction=reduction)
        return other.forward(*arguments)

    def _class_denominators(self, target: torch.Tensor) -> torch.Tensor | None:
        """Return what each label adds to the denominator, where that need not be 1."""
        ignored = _losses.ignored_class(self.loss) if self.kind == "index" else None
        if ignored is None or target.is_floating_point():
            return None
        counted = target != ignored
        weight = self.criterion.weight
        return counted if weight is None else weight[target * counted] * counted

    def _weighted(self, losses: torch.Tensor, denominators: torch.Tensor | None) -> torch.Tensor:
        weights = self.row_weights
        assert weights is not None
        if losses.shape[:1] != weights.shape:
            raise ValueError(
                "weight_col needs one of torch's losses, or a loss that returns one value a row, "
                f"but for {len(weights)} rows this one returned shape {tuple(losses.shape)}."
            )
        losses = losses.reshape(len(weights), -1)
        if denominators is None:
            summed = self._is_torch and self.loss.reduction == "batchmean"
            by_row = losses.sum(1) if summed else losses.mean(1)
            return self._mean((by_row * weights).sum(), weights.sum())
        denominator = (denominators.reshape(len(weights), -1).sum(1) * weights).sum()
        return self._mean((losses.sum(1) * weights).sum(), denominator)

    def _mean(self, total: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
        # A batch with nothing to count gives 0 instead of 0 / 0. A GPU is not waited for.
        denominator = counted.item() if counted.is_cpu else counted.detach()
        loss: torch.Tensor = total / (denominator + (denominator == 0))
        self._weigh(loss, denominator)
        return loss


def _custom_arguments(output: Any, target: Any) -> tuple[Any, ...]:
    if isinstance(output, torch.Tensor):
        return output, _losses.aligned(output, _losses.side_by_side(target))
    if nested.is_sequence(output) and nested.is_sequence(target):
        pairs = len(target) == len(output)
        return (*output, *(map(_losses.aligned, output, target) if pairs else target))
    return output, target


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
