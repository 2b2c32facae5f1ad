"""A replica that trains in step with those of the other ranks."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from orca._columnar import nested
from orca.learn.pytorch._engine.collective import Collective
from orca.learn.pytorch._replica import CPU, Replica, as_list
from orca.learn.pytorch._settings import Recipe, Settings

UNUSED_PARAMETERS = (
    "Some parameters got no gradient in this step, so the workers cannot exchange theirs. If the "
    'model skips a branch, pass ddp_options={"find_unused_parameters": True} to the estimator.'
)


class Exchange:
    """DDP's communication hook: sums gradients, each rank's weighted by its share of the rows."""

    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        self.weight = 1 / collective.size
        # How many backward passes have exchanged all their gradients.
        self.completed = 0

    def hook(self, state, bucket):  # type: ignore[no-untyped-def]  # DDP checks annotations.
        """Start on one bucket of gradients."""
        self.completed += bucket.is_last()
        return self._collective.start_sum(bucket.buffer(), self.weight)


class TrainingReplica(Replica):
    """Adds DDP, gradient clipping, loss scaling and uploads to a GPU."""

    def __init__(
        self,
        recipe: Recipe,
        settings: Settings,
        device: torch.device,
        collective: Collective,
        local_rank: int,
    ) -> None:
        super().__init__(recipe, settings, device)
        self.collective = collective
        self.rank, self.world_size, self.local_rank = collective.rank, collective.size, local_rank
        self.exchange = Exchange(collective)
        self.scaler = torch.amp.GradScaler(device.type) if settings.precision == "16" else None
        # The pass through the data, and the step in it, at which a fixed-length epoch begins.
        self.cursor = (0, 0)
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None

    def distribute(self, model: nn.Module) -> nn.Module:
        """Wrap a model in DDP, if there are other ranks and it has anything to train."""
        if isinstance(model, DistributedDataParallel):  # The user wrapped it.
            return self._hooked(model)
        if self.world_size == 1 or not self.settings.wrap_ddp:
            return model
        if not any(parameter.requires_grad for parameter in model.parameters()):
            self.collective.broadcast_([*model.parameters(), *model.buffers()])
            return model
        options = {"gradient_as_bucket_view": True, **self.settings.ddp_options}
        # Buffers are made equal once an epoch, which spares each forward pass a collective.
        if not {"broadcast_buffers", "forward_sync_buffers"} & set(options):
            new = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
            options["forward_sync_buffers" if new else "broadcast_buffers"] = False
        with self.collective.waiting():
            return self._hooked(DistributedDataParallel(model, **options))

    def _hooked(self, model: DistributedDataParallel) -> nn.Module:
        model.register_comm_hook(None, self.exchange.hook)
        return model

    def adopt(self, kind: str, parts: Any) -> Any:
        """Take over components. Optimizers clip before each step, whoever takes it."""
        if kind == "optimizers" and self.settings.max_grad_norm is not None:
            for optimizer in as_list(parts):
                if optimizer not in self.optimizers:
                    optimizer.register_step_pre_hook(self._clip)
        return super().adopt(kind, parts)

    def _clip(self, optimizer: Any, args: Any, kwargs: Any) -> None:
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
        if self.settings.wrap_ddp:
            self.collective.broadcast_(self.buffers())
        for model in self.models:
            if isinstance(model, DistributedDataParallel):
                model.require_forward_param_sync = False

    def set_training(self, training: bool) -> None:
        """Put the models in training or evaluation mode."""
        for model in self.models:
            model.train(training)

    def upload(self, batch: Any) -> Any:
        """Return a batch on this device. The copy runs beside the GPU's work on the last one."""
        if self._copies is None:
            return batch
        working = torch.cuda.current_stream(self.device)

        def copy(leaf: Any) -> Any:
            if not torch.is_tensor(leaf) or not leaf.is_cpu:
                return leaf
            moved = (leaf if leaf.is_sparse else leaf.pin_memory()).to(
                self.device, non_blocking=True
            )
            if not moved.is_sparse:
                moved.record_stream(working)
            return moved

        with torch.cuda.stream(self._copies):
            batch = nested.apply(copy, batch)
        working.wait_stream(self._copies)
        return batch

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

    @property
    def on_gpu(self) -> bool:
        """Whether reading a value means waiting for a device."""
        return self.device != CPU
