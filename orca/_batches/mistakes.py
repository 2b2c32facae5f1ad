"""Explains a failure in the model's ``forward`` in terms of the user's columns and layers."""

import contextlib
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from orca._arrow import nested
from orca._batches.schema import Field, Schema

# A tensor that the model was given, and the columns that it is made of, if that is known.
_Input = tuple[torch.Tensor, Field | None]


def explain(error: Exception, model: nn.Module, features: Any, schema: Schema | None) -> None:
    """Add notes to an error that the model's ``forward`` raised."""
    inputs = _inputs(features, schema)
    text = str(error)
    if not inputs:
        return
    name, layer, given = _failed_layer(error, model)
    error.add_note(f"The model was given {'; '.join(_describe(*each) for each in inputs[:8])}.")
    if layer is not None and not list(layer.children()):
        shape = f" on shape {tuple(given.shape)}" if given is not None else ""
        error.add_note(f"It failed in its layer {name or 'itself'!r}, {layer}{shape}.")
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and given is not None:
        for note in _of_embedding(layer, given, inputs):
            error.add_note(note)
    elif "dtype" in text or "scalar type" in text.lower():
        wanted = "int64" if "indices" in text or "index" in text else "float32"
        error.add_note(_casting("column", wanted))


def guard_embeddings(model: nn.Module) -> None:
    """Have a model's embeddings check their ids, as they do on a CPU.

    On a GPU an id out of range breaks CUDA for the rest of the process, and no error names it.
    """
    for layer in model.modules():
        if type(layer).forward in (nn.Embedding.forward, nn.EmbeddingBag.forward):
            layer.register_forward_pre_hook(_require_ids)


def _require_ids(self: Any, arguments: tuple[Any, ...]) -> None:
    if not arguments or torch.compiler.is_compiling():
        return
    input = arguments[0]  # ``_failed_layer`` reads the names that a forward has.
    with contextlib.suppress(RuntimeError):  # There are no ids, or vmap hides their values.
        lowest, highest = torch.stack(input.aminmax()).tolist()
        if lowest < 0 or highest >= self.num_embeddings:
            raise IndexError("index out of range in self")


def _casting(column: str, dtype: str) -> str:
    return (
        f'To change the type of a column, pass dtypes={{"{column}": torch.{dtype}}} to the '
        "estimator."
    )


def _inputs(features: Any, schema: Schema | None) -> list[_Input]:
    side = schema.features if schema else None
    if side and isinstance(side.tree, Mapping) and isinstance(features[0], Mapping):
        features = [features[0].get(key) for key in side.tree]
    tensors = [leaf for leaf in nested.leaves(features) if torch.is_tensor(leaf)]
    fields = [field for field in nested.leaves(side.tree) if field.dtype] if side else []
    known = fields if len(fields) == len(tensors) else [None] * len(tensors)
    return list(zip(tensors, known, strict=True))


def _describe(tensor: torch.Tensor, field: Field | None) -> str:
    names = [repr(column.name) for column in field.columns] if field else []
    listed = ", ".join(names[:6]) + f" and {len(names) - 6} more" * (len(names) > 6)
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}" + f" from {listed}" * bool(names)


def _failed_layer(
    error: Exception, model: nn.Module
) -> tuple[str, nn.Module | None, torch.Tensor | None]:
    """Return the innermost of the model's layers in the traceback, and its input."""
    names = {id(layer): name for name, layer in model.named_modules()}
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        layer = frame.f_locals.get("self")
        given = frame.f_locals.get("input")
        if frame.f_code.co_name in ("forward", "_require_ids") and id(layer) in names:
            return names[id(layer)], layer, given if torch.is_tensor(given) else None
    return "", None, None


def _of_embedding(
    layer: nn.Embedding | nn.EmbeddingBag, ids: torch.Tensor, inputs: list[_Input]
) -> Iterator[str]:
    if ids.dtype not in (torch.int32, torch.int64):
        fields = [field for tensor, field in inputs if field and tensor is ids]
        column = fields[0].columns[0].name if fields else "column"
        yield f"An embedding needs whole numbers. {_casting(column, 'int64')}"
    elif len(wrong := ids[(ids < 0) | (ids >= layer.num_embeddings)]):
        value = int(wrong[0])
        # If the layer got one of the inputs itself, blame that. Otherwise name any with the value.
        sources = [each for each in inputs if each[0] is ids] or inputs
        names = [name for each in sources for name in _holding(value, *each)]
        where = f"Column {' or '.join(map(repr, names[:4]))} holds" if names else "It was given"
        yield (
            f"{where} the id {value}, but the embedding has the ids 0 to "
            f"{layer.num_embeddings - 1}. Number the ids from 0, or enlarge the embedding."
        )


def _holding(value: int, tensor: torch.Tensor, field: Field | None) -> Iterator[str]:
    if field is not None:
        widths = [torch.Size(column.shape or ()).numel() for column in field.columns]
        if tensor.numel() == len(tensor) * sum(widths):
            parts = tensor.reshape(len(tensor), -1).split(widths, 1)
            pairs = zip(field.columns, parts, strict=True)
            yield from (column.name for column, part in pairs if (part == value).any())
