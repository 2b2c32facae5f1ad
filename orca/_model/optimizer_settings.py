"""Adapts a loaded checkpoint to the optimizer settings of the estimator that continues it.

A saved learning rate may be the one that the run was built with, or one that a scheduler or a
callback has changed since. So a checkpoint also records the settings that its run was built with.
Where the new estimator is built with the same setting, the saved value continues. Where it is built
with a different one, the new setting wins.
"""

import collections
import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from orca._arrow import nested
from orca._model.sparse_adamw import SparseAdamW

State = dict[str, Any]
# Setting names and their values, as plain data.
Values = dict[str, Any]

_NOT_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
# What torch's schedulers add to a parameter group, and what they move in it.
_SCHEDULE_BOUNDS = ("initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum")
_SCHEDULED = ("lr", "momentum", "betas")
# Turning one of these on or off changes which tensors an optimizer keeps.
_SWITCHES = ("amsgrad", "centered", "momentum")
# The arguments of torch's schedulers that stepping leaves alone.
_SCHEDULER_ARGUMENTS = (
    "T_0",
    "T_max",
    "T_mult",
    "end_factor",
    "eta_min",
    "factor",
    "gamma",
    "milestones",
    "patience",
    "power",
    "start_factor",
    "step_size",
    "total_iters",
    "total_steps",
)


def record(optimizers: list[Optimizer], schedulers: list[Any]) -> State:
    """Return the kinds and settings of optimizers and schedulers that have not yet stepped."""
    return {
        "optimizers": [
            {"kind": _kind(each), "groups": [_values(group) for group in each.param_groups]}
            for each in optimizers
        ],
        "schedulers": [_scheduler_values(each) for each in schedulers],
    }


def require_same_kinds(built: State | None, optimizers: list[Optimizer]) -> None:
    """Raise ValueError if a run was built with optimizers of other kinds than these."""
    if built is None:
        return
    for saved, optimizer in zip(built["optimizers"], optimizers, strict=False):
        if saved["kind"] != _kind(optimizer):
            raise ValueError(f"its optimizer is not a {_kind(optimizer)}, but a {saved['kind']}")


def left_to_workers(state: State, optimizers: list[Optimizer]) -> State:
    """Return the snapshot entries that let each worker adapt this checkpoint when it loads it.

    The driver cannot adapt it once for all, because the learning rate that a creator chooses may
    depend on the number of workers.
    """
    entries: State = {"adapt": state["adapt"]}
    if state["adapt"] and state["optimizers"] and optimizers:
        entries["optimizers"] = state["optimizers"]
        entries["schedulers"] = state["schedulers"]
        entries["built_with"] = state.get("built_with")
    return entries


def adapt(state: State, optimizers: list[Optimizer], schedulers: list[Any]) -> State:
    """Return a saved state, updated with the settings that differ from those of its run.

    Another learning rate or another scheduler also starts the schedule anew. The optimizers keep
    their moments.
    """
    if not optimizers or not state["optimizers"]:
        return state
    own = record(optimizers, schedulers)
    require_same_kinds(state.get("built_with"), optimizers)
    built = state.get("built_with") or _inferred_record(state, own)
    restart = not _same_schedule(built, own)
    adapted = []
    for index, optimizer in enumerate(optimizers):
        built_groups = built["optimizers"][index]["groups"]
        adapted.append(_adapt_one(state["optimizers"][index], built_groups, optimizer, restart))
    state = {**state, "optimizers": adapted, "built_with": own}
    if restart:
        state["schedulers"] = [copy.deepcopy(each.state_dict()) for each in schedulers]
    return state


def _adapt_one(saved: State, built: list[Values], optimizer: Optimizer, restart: bool) -> State:
    groups = [dict(group) for group in saved["param_groups"]]
    moments = saved["state"]
    for group, built_group, own in zip(groups, built, optimizer.param_groups, strict=False):
        for name in _differences(built_group, _values(own)):
            if name in _SWITCHES and own[name] and not group.get(name):
                moments = {}
            group[name] = copy.deepcopy(own[name])
        if restart:
            _restart(group, own)
    for group in groups[len(built) :]:
        _follow_first_group(group, built[0], optimizer.param_groups[0], restart)
    return {**saved, "state": moments, "param_groups": groups}


def _restart(group: State, own: State) -> None:
    for name in _SCHEDULED:
        if name in group and name in own:
            group[name] = copy.deepcopy(own[name])
    for name in _SCHEDULE_BOUNDS:
        group.pop(name, None)
        if name in own:
            group[name] = copy.deepcopy(own[name])


def _follow_first_group(added: State, built: Values, own: State, restart: bool) -> None:
    """Change a group that was added during training as the first group has changed."""
    for name in _differences(built, _values(own)) - {"lr", *_SCHEDULE_BOUNDS}:
        if _values(added).get(name) == built[name]:
            added[name] = copy.deepcopy(own[name])
    if restart and _first_rate(built):
        share = _first_rate(added) / _first_rate(built)
        added["lr"] = share * own["lr"]
        added.pop("initial_lr", None)


def _same_schedule(built: State, own: State) -> bool:
    if len(built["schedulers"]) != len(own["schedulers"]):
        return False
    if any(map(_differences, built["schedulers"], own["schedulers"])):
        return False
    for saved, new in zip(built["optimizers"], own["optimizers"], strict=True):
        for changed in map(_differences, saved["groups"], new["groups"]):
            if changed & {"lr", *_SCHEDULE_BOUNDS}:
                return False
    return True


def _differences(first: Values, second: Values) -> set[str]:
    """Return the names of the settings that differ.

    A setting that only one side has is ignored, as a version of torch added or removed it.
    """
    return {name for name in first.keys() & second.keys() if _differ(first[name], second[name])}


def _differ(first: object, second: object) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return bool(_differences(first, second))
    if isinstance(first, list) and isinstance(second, list):
        return len(first) != len(second) or any(map(_differ, first, second))
    return first != second


def _first_rate(group: Values) -> float:
    return float(group.get("initial_lr", group.get("lr")) or 0)


def _kind(optimizer: Optimizer) -> str:
    """Return the name of the torch optimizer that this one is or extends, or else its own."""
    if isinstance(optimizer, SparseAdamW):  # Each continues from the other's state.
        return "AdamW"
    for kind in type(optimizer).__mro__:
        if kind is not Optimizer and kind.__module__.startswith("torch.optim"):
            return kind.__name__
    return type(optimizer).__name__


def _values(settings: Mapping[str, Any]) -> Values:
    return {name: _plain(each) for name, each in settings.items() if name not in _NOT_SETTINGS}


def _plain(value: object) -> object:
    """Convert a value to lists, dicts and scalars. Any other object becomes None."""
    if isinstance(value, collections.Counter):  # MultiStepLR's milestones.
        return _plain(sorted(value.elements()))
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    value = nested.plain(value)
    return value if type(value) in (bool, int, float, str) else None


def _scheduler_values(scheduler: Any) -> Values:
    values: Values = {"kind": type(scheduler).__name__}
    if hasattr(scheduler, "state_dict"):
        values |= _values(scheduler.state_dict())
    return values


def _inferred_record(state: State, own: State) -> State:
    """Infer the record for a checkpoint without one, such as another library's."""
    # Prefer the groups as the last fit found them, before any callback changed them.
    resume = state.get("resume")
    at_start = resume["groups"].get("run") if resume else None
    optimizers = []
    for index, saved in enumerate(state["optimizers"]):
        groups = at_start[index] if at_start else saved["param_groups"]
        pairs = zip(groups, own["optimizers"][index]["groups"], strict=False)
        inferred = [_inferred_group(group, new, state["schedulers"]) for group, new in pairs]
        optimizers.append({"groups": inferred})
    schedulers = []
    for index, saved in enumerate(state["schedulers"]):
        values = _values(saved)
        arguments = {name: values[name] for name in _SCHEDULER_ARGUMENTS if name in values}
        for new in own["schedulers"][index : index + 1]:
            if arguments.keys() != new.keys() & set(_SCHEDULER_ARGUMENTS):
                arguments["kind"] = "another"
        schedulers.append(arguments)
    return {"optimizers": optimizers, "schedulers": schedulers}


def _inferred_group(group: State, own: Values, schedulers: list[State]) -> Values:
    """Return a saved group's settings, without those that its schedulers may have moved."""
    values = _values(group)
    if "max_momentum" in values:
        values.pop("momentum", None)
        values.pop("betas", None)
    reduced = any(_may_have_reduced(each, own, values) for each in schedulers)
    if reduced or (schedulers and "initial_lr" in values):
        del values["lr"]
    return values


def _may_have_reduced(scheduler: State, built: Values, saved: Values) -> bool:
    """Whether a scheduler is a ReduceLROnPlateau that could have led to the saved rate."""
    if "min_lrs" not in scheduler or not 0 < saved["lr"] < built["lr"]:
        return False
    reductions = math.log(saved["lr"] / built["lr"], scheduler["factor"])
    return saved["lr"] in scheduler["min_lrs"] or math.isclose(reductions, round(reductions))
