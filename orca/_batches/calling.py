"""Inspects a model's ``forward``, and calls it with the features of a batch."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from orca._arrow import nested
from orca._runtime.log import warn
from orca.errors import DataError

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
        """Inspect a function. One without a readable signature is taken to accept anything."""
        if isinstance(function, torch.ScriptMethod):
            arguments = function.schema.arguments[1:]
            names = tuple(each.name for each in arguments)
            required = tuple(each.name for each in arguments if not each.has_default_value())
            return cls(names, required, names, takes_args=False, takes_kwargs=False)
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
    # Whether the signature is that of a module inside the model.
    wrapped: bool
    # Whether a layer takes all that an encoder gives as one argument.
    has_table_input: bool

    @classmethod
    def of(cls, models: list[nn.Module]) -> "Traits":
        """Inspect unwrapped models. The first one takes the features."""
        layers = [layer for model in models for layer in model.modules()]
        floats = (p.dtype for model in models for p in model.parameters() if p.is_floating_point())
        first = next((each for each in layers if list(each.parameters(recurse=False))), None)
        inner = _innermost(models[0]) if models else None
        kinds = {getattr(layer, "original_name", None) for layer in layers}  # TorchScript's
        return cls(
            Signature() if inner is None else Signature.of(inner.forward),
            next(floats, torch.get_default_dtype()),
            any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers)
            or bool(kinds & {"Embedding", "EmbeddingBag"}),
            # A lazy layer would take the rows of a scalar column for its features.
            isinstance(first, nn.Linear) and first.in_features <= 1,
            inner is not None
            and (inner is not models[0] or isinstance(inner, torch.jit.ScriptModule)),
            any(kind.__name__ == "TableInput" for each in layers for kind in type(each).__mro__),
        )


def _innermost(model: nn.Module) -> nn.Module:
    """Return the module inside ``torch.compile`` and ``DataParallel``, which hide its forward."""
    if isinstance(model, nn.DataParallel):
        return _innermost(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else _innermost(compiled)


def split_batch(batch: Any) -> tuple[Any, Any]:
    """Return a batch's features, as a sequence, and its target or None."""
    if not nested.is_sequence(batch):
        return (batch,), batch.get("labels") if isinstance(batch, Mapping) else None
    if len(batch) == 1:
        return split_batch(batch[0]) if isinstance(batch[0], Mapping) else (batch, None)
    if len(batch) == 2 and nested.is_sequence(batch[0]):
        return batch[0], batch[1]
    return batch[:-1], batch[-1]


def features_of(batch: Any, signature: Signature, trained_with: int | None) -> Sequence[Any]:
    """Return what a model needs of a creator's batch, which may or may not end in labels.

    ``trained_with`` is the number of inputs that ``fit`` gave the model.
    """
    if not nested.is_sequence(batch):
        return (batch,)
    count = len(batch)
    least = max(len(signature.required), 1)
    if nested.is_sequence(batch[0]) and (count <= 2 or not signature.accepts(count - 1)):
        return batch[0]
    if isinstance(batch[0], Mapping) and signature.is_named_by(batch[0]):
        return (batch[0],)
    if signature.takes_args and not signature.required and count > 1:
        if trained_with is None:
            warn(
                f"The model's forward takes any number of inputs, so predict gives it all {count} "
                "items of each batch. If the last is the label, leave it out of the batches."
            )
        return tuple(batch[:trained_with])
    most = count if signature.takes_args else len(signature.positional)
    passed = max(least, min(count - 1, most))
    if passed < count == trained_with:
        raise DataError(
            f"The model was trained with {count} inputs and can do with fewer, so the last of a "
            f"batch's {count} items may be an input or the label. Give batches as ([inputs], None)."
        )
    return tuple(batch[:passed])


def bound(model: Callable[..., Any], signature: Signature, features: Any) -> Callable[[], Any]:
    """Return a function without arguments that calls the model on a batch's features."""
    if len(features) != 1:
        if len(signature.positional) == 1 and not signature.takes_args and features:
            return functools.partial(model, features)  # It can only mean the sequence itself.
        if features and isinstance(features[-1], Keywords):
            return functools.partial(model, *features[:-1], **features[-1])
    elif not isinstance(only := features[0], torch.Tensor):
        if isinstance(only, Keywords) or (
            isinstance(only, Mapping) and signature.is_named_by(only)
        ):
            return functools.partial(model, **only)
    return functools.partial(model, *features)


def count_rows(batch: Any, fetched: int | None = None) -> int:
    """Return how many rows a batch has, going by its target if it has one.

    ``fetched`` is how many items a loader made it of, if that is known.
    """
    last = batch[-1] if nested.is_sequence(batch) and batch else None
    for leaf in nested.leaves([last, batch]):
        if isinstance(leaf, PackedSequence):
            return int(leaf.batch_sizes[0])
        if shape := list(getattr(leaf, "shape", ())):
            if fetched and shape[1:2] == [fetched] and _all_have(batch, fetched):
                return fetched  # Time comes first, as torch's recurrent layers want it.
            return int(shape[0])
    return len(last) if isinstance(last, list | tuple) else fetched or 1


def _all_have(batch: Any, rows: int) -> bool:
    """Whether every tensor could have that many rows, on its first axis or its second."""
    shapes = (getattr(leaf, "shape", ()) for leaf in nested.leaves(batch))
    return all(rows in shape[:2] for shape in shapes if len(shape))
