"""A replica that trains in step with those of the other ranks."""

import contextlib
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import DistributedDataParallel

from orca._model import tuning
from orca._model.framework_hooks import ForwardRedirect
from orca._model.instances import as_list
from orca._model.replica import Replica
from orca._model.settings import Recipe, Settings
from orca._parallel.collective import Collective
from orca._parallel.exchange import Exchange
from orca._runtime import randomness
from orca._runtime.tensors import has_values

T = TypeVar("T")


class TrainingReplica(Replica):
    """Adds the exchange of gradients, clipping and loss scaling."""

    # Whether it is orca that keeps the ranks' weights equal.
    kept_equal = True

    def __init__(
        self,
        recipe: Recipe,
        settings: Settings,
        device: torch.device,
        collective: Collective,
    ) -> None:
        super().__init__(recipe, settings, device)
        self.collective = collective
        self.rank, self.world_size = collective.rank, collective.size
        self.local_rank = collective.place.local_rank
        self.exchange = Exchange(collective, self.kept_equal)
        self.scaler = torch.amp.GradScaler(device.type) if settings.precision == "16" else None
        # The pass through the data, and the step in it, at which a fixed-length epoch begins.
        self.cursor = (0, 0)

    def distribute(self, model: nn.Module) -> nn.Module:
        """Have a model's gradients exchanged, if there are other ranks and it has any."""
        if isinstance(model, DistributedDataParallel):  # The user wrapped it.
            return self.exchange.hook_into(model)
        lazy = [each for each in model.modules() if isinstance(each, LazyModuleMixin)]
        for index, layer in enumerate(lazy):
            self._seed_when_called(layer, index)
        if self.world_size == 1 or not self.kept_equal:
            return model
        if any(layer.has_uninitialized_params() for layer in lazy):
            # DDP needs the shapes now. The exchange sums whatever the optimizer has beside DDP's.
            self.collective.broadcast_(list(filter(has_values, model.state_dict().values())))
            return model
        # Only an operator or ddp_options could tell that DDP is missing.
        unseen = not ((self.overrides.anything and not self.framework) or self.settings.ddp_options)
        if unseen and self.exchange.take_directly(model):
            return model
        if not any(parameter.requires_grad for parameter in model.parameters()):
            self.collective.broadcast_([*model.parameters(), *model.buffers()])
            return model
        return self.exchange.wrap(
            ForwardRedirect(model) if self.framework else model, self.settings.ddp_options
        )

    def _seed_when_called(self, layer: Any, index: int) -> None:
        """Have a lazy layer draw the same weights on every rank."""

        def initialise(module: Any, args: Any, kwargs: Any) -> None:
            handle.remove()
            with randomness.seeded(randomness.derive(self.seed, randomness.LAZY, index)):
                module.initialize_parameters(*args, **kwargs)

        handle = layer.register_forward_pre_hook(initialise, prepend=True, with_kwargs=True)

    def adopt(self, kind: str, parts: Any) -> Any:
        """Take over components. Optimizers sum and clip before each step, whoever takes it."""
        given = as_list(parts) if kind == "optimizers" else []
        for optimizer in (each for each in given if each not in self.optimizers):
            if self.overrides.step and self.kept_equal and self.world_size > 1:
                with contextlib.suppress(AttributeError):  # One that wraps another has no hooks.
                    optimizer.register_step_pre_hook(self.exchange.before_step)
            if self.settings.max_grad_norm is not None:
                optimizer.register_step_pre_hook(self.clip)
        return super().adopt(kind, parts)

    def clip(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Apply ``max_grad_norm``, if there is one."""
        self.clip_together([optimizer])

    def clip_together(self, optimizers: list[torch.optim.Optimizer]) -> None:
        """Apply it to the norm of all these optimizers' gradients."""
        if (limit := self.settings.max_grad_norm) is not None:
            groups = (group for each in optimizers for group in each.param_groups)
            tuning.clip([each for group in groups for each in group["params"]], limit)

    def from_first(self, value: T) -> T:
        """Return rank 0's value on every rank."""
        return self.collective.broadcast(value)

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0, and keep DDP from doing so in ``forward``."""
        if self.kept_equal and self.world_size > 1:
            buffers = self.parts().buffers
            forms = {(name, each.shape, each.dtype) for name, each in buffers.items()}
            # A cache may have grown on some ranks only.
            common = self.collective.combine(forms, lambda ranks: set.intersection(*ranks))
            self.collective.broadcast_([buffers[name] for name in sorted(f[0] for f in common)])
        for model in self.models:
            if isinstance(model, DistributedDataParallel):
                model.require_forward_param_sync = False

    def state(self) -> dict[str, Any]:
        """Return what all ranks have in common."""
        scaler = None if self.scaler is None else self.scaler.state_dict()
        return {**super().state(), "scaler": scaler, "cursor": self.cursor}

    def load_state(self, state: dict[str, Any]) -> None:
        """Take over a state, with this rank's own part of it if the group is of the same size."""
        ranks = (state.get("resume") or {}).get("ranks", ())
        if self.rank and len(ranks) == self.world_size:
            state = {**state, "operator": ranks[self.rank]["operator"]}
            if state["drift"] and "values" in ranks[self.rank]:
                state["drift"] = {**state["drift"], "values": ranks[self.rank]["values"]}
        super().load_state(state)
        self.cursor = state.get("cursor", (0, 0))
        if self.scaler is not None and state.get("scaler"):
            self.scaler.load_state_dict(state["scaler"])
