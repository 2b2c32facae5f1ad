"""Adapts outputs and labels to the arguments of torch's losses, or raises if they cannot fit."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from orca._arrow import nested
from orca._batches.calling import Signature
from orca._model.defaults import DefaultCrossEntropyLoss
from orca.errors import DataError
from orca.learn import _losses
from orca.learn._losses import aligned

# The name of a column of class labels, and its least and greatest value.
LabelRange = tuple[str, int, int]
_HALVES = (torch.bfloat16, torch.float16)


def in_order(loss: nn.Module, names: tuple[str, ...], output: Any, target: Any) -> list[Any]:
    """Arrange the outputs and the labels as the loss's arguments, whose names are ``names``."""
    name = type(loss).__name__
    if nested.is_sequence(target):
        targets = list(target)
    elif target is None:
        targets = []
    else:
        targets = [target]
    if len(names) == 2 and torch.is_tensor(output):
        if not targets:
            raise DataError(
                f"{name} needs labels, and the data has none. "
                "Pass label_cols, or give the shards a 'y'."
            )
        return [output, target]
    outputs = list(output) if nested.is_sequence(output) else [output]
    pair = len(outputs) + len(targets) == 2 and (
        nested.is_sequence(target) or not _losses.label_kind(loss)
    )
    if isinstance(output, Mapping) or (len(names) == 2 and not pair):
        raise TypeError(
            f"{name} takes one tensor, but the model returned a "
            f"{type(output).__name__}. Pass loss=lambda output, target: ... to pick from it."
        )
    if len(outputs) + len(targets) != len(names):
        raise DataError(
            f"{name} takes ({', '.join(names)}), but there are {len(outputs)} output(s) and "
            f"{len(targets)} label(s). Change either, or pass a function as the loss."
        )
    # These two losses take the labels between the model's two outputs.
    if isinstance(loss, nn.GaussianNLLLoss | nn.CTCLoss) and len(outputs) == 2:
        return [outputs[0], targets[0], outputs[1], *targets[1:]]
    return [*outputs, *targets]


def names_of(loss: nn.Module) -> tuple[str, ...]:
    """Return the names of a loss's positional parameters."""
    return Signature.of(loss.forward).positional


def fitted(loss: nn.Module, arguments: list[Any], labels: LabelRange | None) -> list[Any]:
    """Reshape and cast a loss's arguments, so that it compares them row by row."""
    first, second, *more = arguments
    if not more:
        first = _losses.scores_of(first)
        second = _losses.side_by_side(second)
        if not (torch.is_tensor(first) and torch.is_tensor(second)):
            raise TypeError(
                f"{type(loss).__name__} takes two tensors, not a {type(first).__name__} and a "
                f"{type(second).__name__}. Pass loss=lambda output, target: ... to pick from them."
            )
        if isinstance(loss, _losses.ELEMENTWISE):
            return _elements(loss, first, second)
        first = _losses.with_batch_axis(first, second)
        if isinstance(loss, nn.MultiLabelMarginLoss):
            return [first, _class_lists(loss, first, second)]
        if _losses.label_kind(loss):
            return _classes(loss, first, second, labels)
        return [first, second]
    if isinstance(loss, nn.GaussianNLLLoss):
        return [first, _within(loss, first, second), aligned(first, more[0])]
    if isinstance(loss, nn.MarginRankingLoss):
        return [first, _within(loss, first, second), _within(loss, first, more[0])]
    if isinstance(loss, nn.CosineEmbeddingLoss) and first.ndim == 2:
        return [first, second, aligned(first[:, 0], more[0])]
    if isinstance(loss, nn.CTCLoss):
        lengths = (_whole(loss, n).reshape(-1) if torch.is_tensor(n) else n for n in more)
        return [first, _whole(loss, second), *lengths]
    return arguments


def _mismatch(loss: nn.Module, output: torch.Tensor, target: torch.Tensor) -> DataError:
    return DataError(
        f"The model's output has shape {tuple(output.shape)} and the labels have shape "
        f"{tuple(target.shape)}, which {type(loss).__name__} cannot compare row by "
        "row. Change the last layer, the label columns or the loss."
    )


def _in_one_dtype(output: torch.Tensor, target: torch.Tensor) -> list[torch.Tensor]:
    if target.dtype == output.dtype:
        return [output, target]
    output = output.float() if output.dtype in _HALVES else output  # It would round the labels.
    return [output, target.to(output.dtype)]


def _elements(loss: nn.Module, output: torch.Tensor, target: torch.Tensor) -> list[torch.Tensor]:
    if target.shape != output.shape:
        output = _losses.with_batch_axis(output, target)
        if (target := aligned(output, target)).shape != output.shape:
            raise _mismatch(loss, output, target)
    return _in_one_dtype(output, target)


def _within(loss: nn.Module, output: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Return ``other`` aligned with the output, or raise unless it broadcasts to that shape."""
    other = aligned(output, other)
    sizes = zip(other.shape, output.shape, strict=False)
    if other.ndim not in (0, output.ndim) or any(own not in (1, size) for own, size in sizes):
        raise _mismatch(loss, output, other)
    return other


def _classes(
    loss: nn.Module, output: torch.Tensor, target: torch.Tensor, labels: LabelRange | None
) -> list[torch.Tensor]:
    if isinstance(loss, DefaultCrossEntropyLoss) and output.shape[1:] in ((), (1,)):
        output = nn.functional.pad(output.reshape(-1, 1), (1, 0))
    scores = tuple(output.shape)
    if headed := isinstance(loss, _losses.WITH_HEAD):
        scores = (*scores[:-1], vars(loss)["num_classes"], *vars(loss)["out_features"])
    if len(scores) < 2 or scores[1] == 1:
        raise DataError(
            f"{type(loss).__name__} needs a score for each class, but the output has "
            f"shape {tuple(output.shape)}. For one score a row use nn.BCEWithLogitsLoss."
        )
    if target.shape == scores and (headed or isinstance(loss, nn.CrossEntropyLoss)):
        return _in_one_dtype(output, target)
    wanted = scores[:1] + scores[2:]
    if target.shape != wanted:
        if _losses.without_unit_axes(target.shape) != _losses.without_unit_axes(wanted):
            raise _mismatch(loss, output, target)
        target = target.reshape(wanted)
    if labels is not None:
        name, low, high = labels
        if low < 0 or high >= scores[1]:
            raise DataError(
                f"Column {name!r} holds the label {low if low < 0 else high}, but the model "
                f"gives {scores[1]} scores, for the classes 0 to {scores[1] - 1}. "
                "Number the labels from 0, or widen the last layer."
            )
    return [output, _whole(loss, target).long()]


def _class_lists(loss: nn.Module, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    if (target := aligned(output, target)).shape != output.shape:
        raise _mismatch(loss, output, target)
    if target.is_cpu and target.shape[-1] > 2 and ((target == 0) | (target == 1)).all():
        raise DataError(
            "MultiLabelMarginLoss takes each row's class numbers, filled up with -1, but the "
            "labels are all 0 or 1. For those use nn.MultiLabelSoftMarginLoss."
        )
    return _whole(loss, target).long()


def _whole(loss: nn.Module, target: torch.Tensor) -> torch.Tensor:
    if not target.is_floating_point():
        return target
    if len(wrong := target[target != target.round()]):
        raise DataError(
            f"{type(loss).__name__} needs whole class numbers as labels, but got "
            f"{wrong[0].item()}. For regression use nn.MSELoss."
        )
    return target.long()
