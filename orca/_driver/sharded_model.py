"""The driver's part of sharding: the first weights, and the folder of the snapshots' tensors.

The driver builds the model once with its true first values, on disk, and stores those. All other
builds are hollow and load a snapshot, so the weights do not depend on the number of workers.
"""

import atexit
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from orca._arrow import nested
from orca._model import hollow, mapped_weights, stored_tensors
from orca._model.replica import CPU, Replica, build_alone
from orca._model.settings import Recipe, Settings
from orca._model.snapshot import Snapshot
from orca._model.stored_tensors import Shard, StoredTensor, TensorWriter
from orca._parallel.collective import Collective
from orca._parallel.strategies import Rows
from orca._runtime import files, leftovers
from orca._runtime.placement import Placement
from orca.errors import CheckpointError


def new_weights_dir(model_dir: str) -> str:
    """Return a folder in ``model_dir`` for one estimator's tensors, until this process ends."""
    folder = files.join(model_dir, f".weights/{leftovers.new_name()}")
    atexit.register(files.remove_folder, folder)
    return folder


def _writer(settings: Settings) -> TensorWriter:
    """Return a writer to the estimator's folder, after removing those of processes that ended."""
    assert settings.weights_dir is not None
    parent = settings.weights_dir.rpartition("/")[0]
    for name in files.folders_in(parent):
        maker = leftovers.NAME.fullmatch(name)
        if maker is not None and leftovers.has_ended(maker):
            files.remove_folder(files.join(parent, name))
    return TensorWriter(settings.weights_dir, Collective(Placement()))


def _without_large(state: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """Return a state with the large tensors of its models and its optimizers stored."""
    held = {key: state[key] for key in ("models", "optimizers")}
    shards = {}
    keys = {}
    for path, tensor in nested.paths(held):
        if hollow.is_large(tensor) and _identity(tensor) not in keys:
            keys[_identity(tensor)] = ".".join(map(str, path))
            shards[keys[_identity(tensor)]] = Shard(tensor, Rows(0, tuple(tensor.shape)))
    written = _writer(settings).write(shards)

    def stored(tensor: torch.Tensor) -> Any:
        return written[keys[_identity(tensor)]] if hollow.is_large(tensor) else tensor

    return state | stored_tensors.replaced(held, torch.Tensor, stored)


def _identity(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return what is equal for the entries of tied weights."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _build(recipe: Recipe, settings: Settings, state: dict[str, Any] | None) -> Replica:
    """Build the models and the loss, whose random first values follow the models' draws."""
    untrained = dataclasses.replace(recipe, optimizer=None, scheduler=None)
    return build_alone(untrained, dataclasses.replace(settings, precision="32"), CPU, True, state)


def _with_what_hollow_lacks(
    state: dict[str, Any], real: Replica, recipe: Recipe, settings: Settings
) -> dict[str, Any]:
    """Add the values outside the state dicts that a hollow build gets wrong.

    Such a build draws fewer random numbers, and anything computed from a large weight sees zeros.
    """
    with hollow.hollow():
        twin = _build(recipe, settings, real.state())
    drift = real.untracked_state.beyond(twin.untracked_state)
    if state["drift"]:
        drift = {key: each | state["drift"][key] for key, each in drift.items()}
    return state | {"drift": drift | {"sizes": {}}}


def first_snapshot(recipe: Recipe, settings: Settings) -> Snapshot:
    """Run the creators, and return a snapshot of what one process would have built."""
    with hollow.on_disk():
        real = _build(recipe, settings, None)
        state = real.state()
        require_whole(real.modules, state["models"], "Its state dict")
        state = _without_large(state, settings)
    return Snapshot.of(_with_what_hollow_lacks(state, real, recipe, settings))


def adopted(saved: dict[str, Any], recipe: Recipe, settings: Settings) -> dict[str, Any]:
    """Return a checkpoint's content as an estimator with these settings holds it."""
    if settings.weights_dir is None:
        return in_memory(saved)
    if not stored_tensors.stored_in(saved):  # A model that was not sharded wrote it.
        with hollow.on_disk():
            real = _build(recipe, settings, saved)
        saved = _with_what_hollow_lacks(saved, real, recipe, settings)
    try:
        saved = stored_tensors.copied(saved, settings.weights_dir)
    except OSError as error:
        raise CheckpointError(
            f"Cannot take the checkpoint's tensors ({error}). Keep its .shards folder beside it."
        ) from error
    return _without_large(saved, settings)


def in_memory(state: dict[str, Any]) -> dict[str, Any]:
    """Return a state with the values of its stored tensors."""
    return dict(stored_tensors.replaced(state, StoredTensor, functools.cache(StoredTensor.read)))


def require_whole(modules: list[nn.Module], saved: list[Any], source: str) -> None:
    """Raise unless each parameter is saved, as a hollow build gives it no value."""
    for module, weights in zip(modules, saved, strict=True):
        named = list(module.named_parameters(remove_duplicate=False))
        found = {id(each) for name, each in named if name in weights}
        for name, parameter in named:
            if nn.parameter.is_lazy(parameter):
                raise ValueError(f"sharding needs the shape of {name}. Use no lazy layers.")
            if id(parameter) not in found:
                raise ValueError(
                    f"With sharding, the workers load all of a model's weights. {source} lacks "
                    f"{name}. Let state_dict return every parameter."
                )


def remove_unused(
    earlier: Snapshot | None, kept: Iterable[Snapshot | None], lent: Iterable[str] = ()
) -> None:
    """Remove the folders that only an earlier snapshot needed, and that are not lent.

    Checkpoints and exports have their own links.
    """
    for folder in _folders(earlier).difference(lent, *map(_folders, kept)):
        files.remove_folder(folder)
        files.remove_folder(mapped_weights.joined_folder(folder))


def _folders(snapshot: Snapshot | None) -> frozenset[str]:
    return frozenset() if snapshot is None else snapshot.folders
