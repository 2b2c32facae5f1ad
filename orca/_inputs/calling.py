"""What a model's ``forward`` takes, and calling it with a batch."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from orca._columnar import nested

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Keywords(dict[str, Any]):
    """Features that the user asked to pass by keyword."""


@dataclass(frozen=True)
class Signature:
    """The parameters of a function."""

    positional: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    takes_args: bool = True
    takes_kwargs: bool = True

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Signature":
        """Read a function. One that cannot be read is taken to accept anything."""
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            return cls()
        kinds = [each.kind for each in parameters]
        named = [p for p in parameters if p.kind in (*_POSITIONAL, p.KEYWORD_ONLY)]
        return cls(
            positional=tuple(p.name for p in named if p.kind in _POSITIONAL),
            required=tuple(p.name for p in named if p.default is p.empty),
            names=tuple(p.name for p in named),
            takes_args=inspect.Parameter.VAR_POSITIONAL in kinds,
            takes_kwargs=inspect.Parameter.VAR_KEYWORD in kinds,
        )

    def accepts(self, count: int) -> bool:
        """Whether that many positional arguments fit."""
        return len(self.required) <= count and (self.takes_args or count <= len(self.positional))

    def is_named_by(self, keys: Collection[str]) -> bool:
        """Whether a dict's keys can be passed as keywords."""
        known = self.takes_kwargs or all(key in self.names for key in keys)
        return known and all(name in keys for name in self.required)


@dataclass(frozen=True)
class Traits:
    """What column conversion needs to know of a model."""

    signature: Signature
    float_dtype: torch.dtype
    has_embedding: bool
    starts_with_one_feature: bool

    @classmethod
    def of(cls, models: list[nn.Module]) -> "Traits":
        """Look at unwrapped models. The first one takes the features."""
        layers = [layer for model in models for layer in model.modules()]
        floats = (p.dtype for model in models for p in model.parameters() if p.is_floating_point())
        first = next((each for each in layers if list(each.parameters(recurse=False))), None)
        return cls(
            Signature.of(models[0].forward) if models else Signature(),
            next(floats, torch.get_default_dtype()),
            any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers),
            isinstance(first, nn.Linear) and first.in_features == 1,
        )


def split_batch(batch: Any) -> tuple[Any, Any]:
    """Return a batch's features, as a sequence, and its target or None."""
    if not isinstance(batch, list | tuple):
        return (batch,), batch.get("labels") if isinstance(batch, Mapping) else None
    if len(batch) == 1:
        return split_batch(batch[0]) if isinstance(batch[0], Mapping) else (batch, None)
    if len(batch) == 2 and isinstance(batch[0], list | tuple):
        return batch[0], batch[1]
    return batch[:-1], batch[-1]


def features_of(batch: Any, signature: Signature) -> tuple[Any, ...]:
    """Return what a model needs of a creator's batch, which may or may not have labels."""
    if not isinstance(batch, list | tuple):
        return (batch,)
    if isinstance(batch[0], list | tuple):
        return tuple(batch[0])
    if isinstance(batch[0], Mapping):
        return (batch[0],)
    open_ended = signature.takes_args and not signature.required
    return tuple(batch if open_ended else batch[: max(len(signature.required), 1)])


def bound(model: Callable[..., Any], signature: Signature, features: Any) -> Callable[[], Any]:
    """Return a model with a batch's features as its arguments."""
    if len(features) == 1 and not isinstance(only := features[0], torch.Tensor):
        if isinstance(only, Keywords) or (
            isinstance(only, Mapping) and signature.is_named_by(only)
        ):
            return functools.partial(model, **only)
    return functools.partial(model, *features)


def explain(error: RuntimeError, features: Any) -> None:
    """Add to a model's error what it was given, where that may be the cause."""
    if "dtype" in str(error) or "scalar type" in str(error).lower():
        given = [str(leaf.dtype) for leaf in nested.leaves(features) if torch.is_tensor(leaf)]
        error.add_note(
            f"The model was given {', '.join(given)}. To change the type of a column, "
            'pass dtypes={"column": torch.float32} to the estimator.'
        )


def count_rows(batch: Any) -> int:
    """Return how many rows a batch has, going by its target if it has one."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.ndim else 1
    parts = [batch[-1], batch] if isinstance(batch, list | tuple) and batch else batch
    for leaf in nested.leaves(parts):
        if len(getattr(leaf, "shape", ())):
            return int(leaf.shape[0])
    last = batch[-1] if isinstance(batch, list | tuple) and batch else None
    return len(last) if isinstance(last, list | tuple) else 1
