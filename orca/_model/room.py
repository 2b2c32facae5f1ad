"""Refuses a model that a worker has no room for, before it takes that memory."""

import contextlib
import re
import weakref
from collections.abc import Iterator

import torch
from torch import nn

from orca._model.hollow import watching_parameters
from orca._model.parts import Parts
from orca._runtime.tensors import has_values, local_part
from orca.errors import ClusterError

# The settings that show how many tensors an optimizer keeps for each weight.
_STATE_TENSORS = {"betas": 2, "rho": 2, "lr_decay": 1, "alpha": 1, "momentum": 1}


def _no_room(what: str, size: int, room: int, sharding: str | None) -> ClusterError:
    remedy = "Use more machines, or larger ones"
    if sharding is None:
        remedy = (
            'Split it over workers on several machines: pass sharding="embeddings" for large '
            'tables, or else sharding="full", with a model_dir'
        )
    return ClusterError(
        f"The model does not fit. {what} at least {size / 2**30:,.1f} GiB, and there is room for "
        f"{room / 2**30:,.1f} GiB. {remedy}."
    )


@contextlib.contextmanager
def limiting_weights(room: int, sharding: str | None) -> Iterator[None]:
    """Raise as soon as the parameters that the block creates exceed ``room`` bytes.

    A layer registers a parameter before it gives it values, which is what takes the memory.
    """
    sizes: dict[int, int] = {}

    def count(parameter: nn.Parameter) -> None:
        sizes[id(parameter)] = parameter.nbytes
        weakref.finalize(parameter, sizes.pop, id(parameter), None).atexit = False
        size = sum(list(sizes.values()))
        if size > room:
            raise _no_room("Its weights take", size, room, sharding)

    try:
        with watching_parameters(count):
            yield
    except RuntimeError as error:
        refused = re.search(r"CPUAllocator.* tried to allocate (\d+) bytes", str(error))
        if refused is None:
            raise
        raise _no_room("One of its tensors takes", int(refused[1]), room, sharding) from None


def require_for_training(parts: Parts, room: int, sharding: str | None) -> None:
    """Raise unless a rank's weights fit ``room``, with their gradients and optimizer state."""
    sparse = set(map(id, parts.sparse_tables))
    size = sum(map(_bytes, parts.parameters.values()))
    for optimizer in parts.optimizers:
        for group in optimizer.param_groups:
            kept = max(count * bool(group.get(key)) for key, count in _STATE_TENSORS.items())
            for each in group["params"]:
                if each.requires_grad:
                    size += _bytes(each) * (kept + (id(each) not in sparse))
    if size > room:
        what = "On each worker, its weights, their gradients and the optimizer's state take"
        raise _no_room(what, size, room, sharding)


def _bytes(parameter: torch.Tensor) -> int:
    own = local_part(parameter)
    return own.nbytes if has_values(own) else 0
