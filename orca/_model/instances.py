"""Copies and checks the components that the user passed as instances rather than creators."""

import copy
import functools
import inspect
from typing import Any

import torch
from torch import nn

from orca._model.weights import saved_tensors
from orca._runtime.cluster import torch_pickles, unpicklable
from orca._runtime.log import warn

# The arguments that may be instances. A model comes first, as the others may refer to it.
_KINDS = {"model": nn.Module, "loss": nn.Module, "optimizer": torch.optim.Optimizer}


def as_list(parts: Any) -> list[Any]:
    """Return none, one or several components as a list."""
    if parts is None:
        return []
    if isinstance(parts, list | tuple):
        return list(parts)
    return [parts]


def is_instance(parts: Any, kind: type) -> bool:
    """Whether an argument is one or several components, as opposed to their creator."""
    return parts is not None and all(isinstance(each, kind) for each in as_list(parts))


def copy_together(parts: dict[str, Any], hollow: bool = False) -> dict[str, Any]:
    """Copy the instances among these arguments together, keeping the references between them.

    With ``hollow``, the model's weight matrices become zeros that take no memory. Use it when a
    state dict will be loaded into the copy.
    """
    given = {name: parts[name] for name in _KINDS if is_instance(parts.get(name), _KINDS[name])}
    modules = [*as_list(given.get("model")), *as_list(given.get("loss"))]
    attempt = functools.partial(_copy, modules, as_list(given.get("model")) if hollow else [])
    try:
        copies: dict[str, Any] = attempt(given)
    except Exception:
        reason = "which has no copy. Pass a function that creates it instead."
        unpicklable.require(given, attempt, "copied", reason)
        raise
    return copies


def _copy(modules: list[nn.Module], hollow: list[nn.Module], value: Any) -> Any:
    memo: dict[int, Any] = {}
    for module in modules:
        _prepare(module, memo)
    for weight in (each for model in hollow for each in saved_tensors(model)):
        plain = type(weight) is nn.Parameter and not weight.is_sparse and weight.is_contiguous()
        # Biases and scales keep their values, which show whether a network is pretrained.
        if plain and weight.ndim > 1 and weight.numel() > 1:
            # Copying this view gives a full tensor again.
            zeros = weight.new_zeros(()).expand(weight.shape)
            memo.setdefault(id(weight), nn.Parameter(zeros, weight.requires_grad))
    return copy.deepcopy(value, memo)


def _prepare(module: nn.Module, memo: dict[int, Any]) -> None:
    """Put into ``memo`` copies of the parts that ``deepcopy`` would refuse or break."""
    if id(module) in memo:
        return
    if isinstance(module, torch.jit.ScriptModule):  # Its parameters would no longer be leaves.
        twin = memo[id(module)] = torch_pickles.loaded_script(torch_pickles.saved_script(module))
        memo.update(zip(map(id, module.parameters()), twin.parameters(), strict=True))
        return
    for each in (*vars(module).values(), *module.buffers(recurse=False)):
        if isinstance(each, nn.parameter.UninitializedBuffer):
            memo[id(each)] = type(each)(device=each.device, dtype=each.dtype)  # type: ignore[call-arg]
        elif torch.is_tensor(each) and not each.is_leaf:  # Such as the weight of weight_norm.
            memo[id(each)] = each.detach().clone()
    for child in module.children():
        _prepare(child, memo)


def warn_of_training_step(model: Any) -> None:
    """Warn if a module, or a module class, defines a ``training_step`` that orca will ignore."""
    kinds = (model if isinstance(model, type) else type(model)).__mro__
    home = next((kind for kind in kinds if "training_step" in vars(kind)), None)
    if home is not None and not _is_placeholder(vars(home)["training_step"]):
        warn(
            f"from_torch calls forward and the loss, and ignores {home.__name__}.training_step. "
            "To have it run, use Estimator.from_lightning."
        )


def _is_placeholder(step: object) -> bool:
    """Whether a step names no batch, like the one that a framework's base class declares."""
    if not inspect.isfunction(step):
        return False
    return list(inspect.signature(step).parameters) == ["self", "args", "kwargs"]
