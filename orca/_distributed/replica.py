"""A replica that trains in step with those of the other ranks."""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from orca._distributed.collective import Collective
from orca._distributed.exchange import Exchange
from orca._model.replica import Replica, as_list
from orca._model.settings import Recipe, Settings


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
        self.exchange = Exchange(collective)
        self.scaler = torch.amp.GradScaler(device.type) if settings.precision == "16" else None
        # The pass through the data, and the step in it, at which a fixed-length epoch begins.
        self.cursor = (0, 0)

    def distribute(self, model: nn.Module) -> nn.Module:
        """Have a model's gradients exchanged, if there are other ranks and it has any."""
        if isinstance(model, DistributedDataParallel):  # The user wrapped it.
            return self.exchange.hook_into(model)
        if self.world_size == 1 or not self.kept_equal:
            return model
        # Only an operator or ddp_options could tell that DDP is missing.
        unseen = not (self.overrides.anything or self.settings.ddp_options)
        if unseen and self.exchange.take_directly(model):
            return model
        if not any(parameter.requires_grad for parameter in model.parameters()):
            self.collective.broadcast_([*model.parameters(), *model.buffers()])
            return model
        return self.exchange.wrap(model, self.settings.ddp_options)

    def adopt(self, kind: str, parts: Any) -> Any:
        """Take over components. Optimizers clip before each step, whoever takes it."""
        if kind == "optimizers" and self.settings.max_grad_norm is not None:
            for optimizer in as_list(parts):
                if optimizer not in self.optimizers:
                    optimizer.register_step_pre_hook(self._clip)
        return super().adopt(kind, parts)

    def _clip(self, optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        nn.utils.clip_grad_norm_(parameters, self.settings.max_grad_norm or 0.0)

    def buffers(self) -> list[torch.Tensor]:
        """Return the buffers of all models."""
        return [buffer for module in self.modules for buffer in module.buffers()]

    def parameters(self) -> list[nn.Parameter]:
        """Return the parameters of all models."""
        return [parameter for module in self.modules for parameter in module.parameters()]

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0, and keep DDP from doing so in ``forward``."""
        if self.kept_equal:
            self.collective.broadcast_(self.buffers())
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
        super().load_state(state)
        self.cursor = state.get("cursor", (0, 0))
        if self.scaler is not None and state.get("scaler"):
            self.scaler.load_state_dict(state["scaler"])
