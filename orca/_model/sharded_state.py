"""Moves split parameters and their optimizer state between a replica and stored tensors.

Where nothing is split and nothing is stored, each function returns what it was given.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from orca._model.parts import Parts
from orca._model.stored_tensors import Shard, StoredTensor, TensorWriter, replaced
from orca._parallel.strategies import Rows
from orca._runtime.tensors import local_part

# Says which rows of a parameter this rank holds, or None if it holds all.
RowsOf = Callable[[torch.Tensor], Rows | None]


def stored(
    state: dict[str, Any], parts: Parts, rows_of: RowsOf, writer: TensorWriter
) -> dict[str, Any]:
    """Write a state's shards, and return it with stored tensors. All ranks call this together."""
    if not any(map(rows_of, parts.parameters.values())):
        return state
    state = state | {"models": list(map(copy.copy, state["models"]))}
    shards = {}
    # The entry of the state that each key's result goes to. Tied parameters have several.
    entries = []
    for module, saved in zip(parts.models, state["models"], strict=True):
        for name, weight in module.named_parameters(remove_duplicate=False):
            if (rows := rows_of(weight)) and name in saved:
                key = str(parts.name_of(weight))
                shards[key] = Shard(local_part(weight), rows)
                entries.append((saved, name, key))
    if "optimizers" in state:
        state["optimizers"] = list(map(_with_own_dicts, state["optimizers"]))
        for optimizer, saved in zip(parts.optimizers, state["optimizers"], strict=True):
            for parameter, values in _states_of(optimizer, saved):
                for name, value in values.items():
                    if (rows := rows_of(parameter)) and _has_shape(value, parameter.shape):
                        key = f"optimizer.{parts.name_of(parameter)}.{name}"
                        shards[key] = Shard(local_part(value), rows)
                        entries.append((values, name, key))
    written = writer.write(shards)
    for owner, name, key in entries:
        owner[name] = written[key]
    return state


def loaded_weights(module: nn.Module, saved: Mapping[str, Any], rows_of: RowsOf) -> Any:
    """Fill the split and the stored parameters, and return a state dict that holds them."""
    filled: dict[int, torch.Tensor] = {}
    result: Any = copy.copy(saved)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name in saved and (rows_of(parameter) or isinstance(saved[name], StoredTensor)):
            if id(parameter) not in filled:
                filled[id(parameter)] = _filled(parameter, saved[name], rows_of(parameter), name)
            result[name] = filled[id(parameter)]
    return replaced(result, StoredTensor, StoredTensor.read)


def loaded_optimizer(
    optimizer: torch.optim.Optimizer, saved: dict[str, Any], rows_of: RowsOf
) -> dict[str, Any]:
    """Return an optimizer's saved state with this rank's rows, in the tensors that it has."""
    if not isinstance(saved.get("state"), dict):
        return saved
    saved = _with_own_dicts(saved)
    for parameter, values in _states_of(optimizer, saved):
        rows = rows_of(parameter)
        for name, value in values.items():
            if rows and _has_shape(value, rows.shape):
                target = optimizer.state.get(parameter, {}).get(name)
                if target is None:
                    target = torch.empty_like(parameter)
                values[name] = _filled(target, value, rows, name)
            elif isinstance(value, StoredTensor):
                values[name] = value.read()
    return saved


def _with_own_dicts(saved: dict[str, Any]) -> dict[str, Any]:
    """Copy an optimizer's state dict, whose inner dicts are the optimizer's own."""
    return saved | {"state": {index: copy.copy(each) for index, each in saved["state"].items()}}


def _states_of(
    optimizer: torch.optim.Optimizer, saved: dict[str, Any]
) -> Iterator[tuple[torch.Tensor, dict[str, Any]]]:
    for own, group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for parameter, index in zip(own["params"], group["params"], strict=False):
            if isinstance(saved["state"].get(index), dict):
                yield parameter, saved["state"][index]


def _has_shape(value: object, shape: tuple[int, ...]) -> bool:
    return isinstance(value, torch.Tensor | StoredTensor) and tuple(value.shape) == tuple(shape)


@torch.no_grad()
def _filled(target: torch.Tensor, value: Any, rows: Rows | None, name: str) -> torch.Tensor:
    start, shape = rows or Rows(0, tuple(target.shape))
    if not _has_shape(value, shape):
        raise RuntimeError(f"{name} has the shape {shape}, but was saved with {value.shape}.")
    own = local_part(target)
    if isinstance(value, StoredTensor):
        value.read_into(own, start)
    else:
        own.copy_(value[start : start + len(own)])
    return target.detach()
