"""Converts checkpoint contents to snapshots, and checks that they suit the estimator."""

import dataclasses
from typing import Any

import torch

from orca._arrow.encoding.task import Task
from orca._batches.feeds import times
from orca._driver import sharded_model
from orca._model import checkpoint_file, hollow, optimizer_settings, tuning
from orca._model.replica import Replica
from orca._model.settings import FOUND, Recipe
from orca._model.snapshot import Snapshot
from orca._model.stored_tensors import StoredTensor, replaced
from orca._training.protocol import Ends
from orca.errors import CheckpointError
from orca.table._encoder import encoding_from_state


def storable_entry(entry: Any) -> Any:
    """Return an epoch's statistics without the values that a checkpoint cannot store."""
    if isinstance(entry, list):
        return list(map(storable_entry, entry))
    if "cutoff" in entry:
        entry = {**entry, "cutoff": times.to_state(entry["cutoff"])}
    return {key: value for key, value in entry.items() if checkpoint_file.can_hold(value)}


def weights_only(state: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint without the state that only further training needs."""
    return {**state, "optimizers": [], "schedulers": [], "scaler": None, "resume": None}


def continued(state: dict[str, Any], ends: Ends) -> dict[str, Any]:
    """Return the state from which a run with the limits ``ends`` continues a checkpoint.

    A shorter run has closed the epoch that it cut short, and has run its callbacks' final hooks.
    Both are undone if there is more to train.
    """
    if not (resume := state["resume"]):
        return state
    # The state from just before the run ended, if ending changed it.
    before_end = resume["onward"] or state
    if ends.reached(before_end["epoch"], before_end["global_step"]):
        return state
    if resume["stopped"] and not ends.exceed(Ends(*resume["ends"])):
        return state
    if before_end is not state:
        pairs = zip(state["optimizers"], before_end["groups"], strict=True)
        optimizers = [{**saved, "param_groups": groups} for saved, groups in pairs]
        history = state["history"][: len(state["history"]) - state["epoch"] + before_end["epoch"]]
        models = before_end["models"] or state["models"]
        state = {
            **state,
            **before_end,
            "models": models,
            "optimizers": optimizers,
            "history": history,
        }
    return {**state, "resume": {**state["resume"], "stopped": False, "onward": None}}


def is_finished(state: dict[str, Any], ends: Ends) -> bool:
    """Whether a run with these limits would train nothing. ``state`` comes from ``continued``."""
    stopped = bool(state["resume"] and state["resume"]["stopped"])
    return stopped or ends.reached(state["epoch"], state["global_step"])


def require_functions(state: dict[str, Any], recipe: Recipe, name: str) -> None:
    """Raise if a checkpoint was trained with a preprocessing function that the recipe lacks."""
    columns = state["columns"] or {}
    for function in ("preprocess", "preprocess_labels"):
        needed = function == "preprocess" or recipe.optimizer is not None
        if needed and columns.get(function) and getattr(recipe, function) is None:
            raise CheckpointError(
                f"{name} was trained with {function}, which a checkpoint cannot hold. "
                f"Pass the same {function} to this estimator."
            )


def with_fitted_parts(state: dict[str, Any], recipe: Recipe, name: str) -> Recipe:
    """Return the recipe with what a checkpoint's fits have found, or raise on a mismatch."""
    task = state["task"] and Task.from_state(state["task"])
    encoding = state["encoder"] and encoding_from_state(state["encoder"])
    theirs, own = (
        f"task={each and each.kind!r} and {'an' if encoder else 'no'} encoder"
        for each, encoder in ((task, encoding), (recipe.task, recipe.encoding))
    )
    if theirs != own:
        raise CheckpointError(
            f"{name} was saved with {theirs}, and this estimator has {own}. Build it alike. To "
            "start from the weights alone, save get_model().state_dict() and load that."
        )
    task = recipe.task if task and task.lacks_classes else task
    encoding = recipe.encoding if encoding and encoding.codes is None else encoding
    config = recipe.config
    if state.get("found"):
        config = config | {FOUND: state["found"]}
    return dataclasses.replace(recipe, task=task, encoding=encoding, config=config)


def to_snapshot(state: dict[str, Any], replica: Replica, name: str) -> Snapshot:
    """Load a checkpoint into a spare replica, and return that replica's snapshot.

    Using a spare means that a bad checkpoint changes nothing.
    """
    for kind in ("models", "optimizers", "schedulers"):
        saved = len(state[kind])
        own = len(getattr(replica, kind))
        if saved != own and (kind == "models" or (saved and own)):
            raise CheckpointError(f"{name} holds {saved} {kind}, and this estimator has {own}.")
    if replica.framework and state.get("foreign"):
        state = {**state, "models": [replica.framework.adapted(state["foreign"])]}
    models = [
        _without_wrapper(*pair) for pair in zip(state["models"], replica.modules, strict=True)
    ]
    state = {**state, "models": models}
    tried = replaced(state, StoredTensor, lambda each: hollow.untouched(each.shape, each.dtype))
    try:
        # Lazy layers' shapes and added parameter groups must exist before optimizers are checked.
        replica.load_state({**weights_only(tried), "operator": None})
        for optimizer, saved in zip(replica.optimizers, tried["optimizers"], strict=False):
            tuning.check_optimizer(optimizer, saved)
        replica.load_state(tried)
    except Exception as error:
        raise CheckpointError(
            f"{name} does not suit this estimator: {error}\n"
            "Build the estimator with the model and the kind of optimizer that it was saved from. "
            "To start from the weights alone, save get_model().state_dict() and load that."
        ) from error
    kept = {key: state[key] for key in ("scaler", "cursor", "resume") if state.get(key)}
    kept |= optimizer_settings.left_to_workers(state, replica.optimizers)
    if replica.settings.sharding:  # The spare is hollow.
        sharded_model.require_whole(replica.modules, models, name)
        kept |= {"models": models, "optimizers": state["optimizers"], "drift": state["drift"]}
    return replica.frozen_weights.snapshot({**replica.state(), **kept})


def _without_wrapper(saved: Any, module: torch.nn.Module) -> Any:
    """Drop the prefix of a state dict that was taken from DDP or ``torch.compile``."""
    for prefix in ("module.", "_orig_mod."):
        wrapped = (
            isinstance(saved, dict) and saved and all(str(k).startswith(prefix) for k in saved)
        )
        if wrapped and set(saved) != set(module.state_dict()):
            saved = {key.removeprefix(prefix): value for key, value in saved.items()}
    return saved
