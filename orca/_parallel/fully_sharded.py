"""The strategy of ``sharding="full"``: torch's FSDP2 splits every parameter by its first axis."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed, nn, optim

from orca._parallel.sharded import Sharded
from orca._parallel.strategies import Rows
from orca._runtime import allocator
from orca._runtime.tensors import is_split

_NAME = 'sharding="full"'
# A smaller layer is gathered with the one that holds it.
_LEAST_BYTES = 1 << 20
# Those of torch's optimizers whose step for a weight depends on other weights.
_COUPLING = ("Adafactor", "LBFGS", "Muon")


class FullySharded(Sharded):
    """Gathers each block of the model only while it computes."""

    trains_parameters_themselves = False
    _loss_factor = 1.0

    def split(self, model: nn.Module) -> None:
        """Leave each parameter only this rank's rows. A single rank keeps the model as it is."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        _require_dense(model)
        if self._collective.size > 1:
            _require_mean_of_ranks(self._collective.size, self._device)
            allocator.keep_freed_memory(False)  # It would keep each block that was gathered.
            mesh = init_device_mesh(self._device.type, (self._collective.size,))
            uses = collections.Counter(map(id, _all_parameters(model)))
            names = {layer: name for name, layer in model.named_modules(prefix="model")}
            for block in list(_blocks(model, uses)):
                fully_shard(block, mesh=mesh, reshard_after_forward=True)
                check = functools.partial(self._require_vote, names[block])
                block.register_forward_pre_hook(check, prepend=True)
            fully_shard(model, mesh=mesh, reshard_after_forward=True)
            for layer in model.modules():
                # With this mark, transformers' generate waits for ranks that may have no batch.
                vars(layer).pop("_is_fsdp_managed_module", None)
        self._covered = {id(each): each for each in model.parameters()}

    def rows_of(self, parameter: torch.Tensor) -> Rows | None:
        """Return this rank's rows of one of the model's parameters."""
        is_own = is_split(parameter) or id(parameter) in self._covered
        return self._own_rows(parameter.shape) if is_own else None

    def check_optimizer(self, optimizer: optim.Optimizer) -> None:
        """Raise for an optimizer that needs whole parameters."""
        for kind in type(optimizer).__mro__:
            if kind.__name__ in _COUPLING:
                raise ValueError(
                    f"{kind.__name__} needs whole parameters, so it cannot go with {_NAME}. Use "
                    "an optimizer that treats each weight by itself, such as AdamW or SGD."
                )

    def set_weight(self, weight: float, is_borrowed: bool = False) -> None:
        """Weight the loss, as FSDP takes the plain mean of the ranks' gradients."""
        size = self._collective.size
        self._loss_factor = weight * size
        super().set_weight(1 / size if weight else 0.0, is_borrowed)

    def accumulate(self, loss: torch.Tensor) -> None:
        """Run a backward pass. Each rank adds only to its own rows of the gradients."""
        (loss * self._loss_factor).backward()

    def finish_forwards(self) -> None:
        """Take part in the other ranks' forward passes, and then free what was gathered."""
        super().finish_forwards()
        if self._collective.size > 1:
            model: Any = self._model
            model.reshard()

    def close(self) -> None:
        """Let the worker keep freed memory again, for the next model that it trains."""
        if self._collective.size > 1:
            allocator.keep_freed_memory(True)


def _all_parameters(module: nn.Module) -> list[nn.Parameter]:
    return [each for _, each in module.named_parameters(remove_duplicate=False)]


def _blocks(module: nn.Module, uses: collections.Counter[int]) -> Iterator[nn.Module]:
    """Yield the layers below a module that are gathered one at a time, the innermost first.

    Those are the members of lists and the linear layers outside them. A parent calls these, where
    it might read the weight of another layer, which would not be gathered then.
    """
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        has_forward = type(child).forward is not nn.Module.forward
        is_block = has_forward and (is_list or type(child) is nn.Linear)
        own = collections.Counter(map(id, _all_parameters(child)))
        is_tied = any(count < uses[key] for key, count in own.items())
        is_large = sum(each.nbytes for each in child.parameters()) >= _LEAST_BYTES
        has_lists = any(isinstance(x, nn.ModuleList | nn.Sequential) for x in child.modules())
        if has_lists or not is_block:
            yield from _blocks(child, uses)
        if is_block and is_large and not is_tied:
            yield child


def _require_mean_of_ranks(ranks: int, device: torch.device) -> None:
    """Raise if FSDP2 would sum the gradients where it asks for their mean, as older gloos do."""
    scatter = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)
    mean = torch.zeros(1, device=device)
    scatter(mean, torch.ones(ranks, device=device), distributed.ReduceOp.AVG)
    if round(mean.item()) != 1:
        raise ValueError(
            f"Without NCCL, torch {torch.__version__} gives {_NAME} wrong gradients. Upgrade "
            'torch, or use sharding="embeddings".'
        )


def _require_dense(model: nn.Module) -> None:
    for name, layer in model.named_modules(prefix="model"):
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            raise ValueError(
                f"{name} has sparse=True, and {_NAME} needs dense gradients. Leave that out, or "
                'use sharding="embeddings".'
            )
    for name, parameter in model.named_parameters(prefix="model"):
        if not parameter.ndim:
            raise ValueError(
                f"{name} is a single number, and {_NAME} splits each parameter by its first axis. "
                "Give it the shape (1,)."
            )
