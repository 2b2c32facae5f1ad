"""A replica that trains in step with those of the other ranks."""

import contextlib
from typing import Any, Self, TypeVar

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import DistributedDataParallel

from orca._model import hollow, sharded_state
from orca._model.framework_hooks import ForwardRedirect
from orca._model.instances import as_list
from orca._model.replica import Replica
from orca._model.replica_state import Entry, Stateful
from orca._model.settings import Recipe, Settings
from orca._model.stored_tensors import TensorWriter
from orca._parallel.collective import Collective
from orca._parallel.fully_sharded import FullySharded
from orca._parallel.sharded import Sharded
from orca._parallel.split_tables import SplitTables
from orca._parallel.strategies import DataParallel, Independent, Rows, SharedMemory, Strategy
from orca._runtime import randomness

T = TypeVar("T")
_SHARDED: dict[str, type[Sharded]] = {"embeddings": SplitTables, "full": FullySharded}


class Cursor:
    """The pass through the data, and the step in it, at which a fixed-length epoch begins."""

    def __init__(self) -> None:
        self.position = (0, 0)

    def move_to(self, position: tuple[int, int]) -> None:
        """Set where the next epoch begins."""
        self.position = position

    def state_dict(self) -> dict[str, Any]:
        """Return the position."""
        return {"cursor": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Move to the saved position, or else to the start."""
        self.position = state.get("cursor", (0, 0))


class TrainingReplica(Replica):
    """A replica with gradient exchange, gradient clipping and loss scaling."""

    # Whether orca is responsible for keeping the ranks' weights equal.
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
        self.rank = collective.rank
        self.world_size = collective.size
        self.local_rank = collective.place.local_rank
        self.strategy = self._first_strategy()
        self._writer = None
        if settings.weights_dir is not None:
            self._writer = TensorWriter(settings.weights_dir, collective)
        # The ids of the optimizers whose gradients are clipped for their next step.
        self._clipped: set[int] = set()
        self.scaler = torch.amp.GradScaler(device.type) if settings.precision == "16" else None
        self.cursor = Cursor()

    def build(self, *, trainable: bool = True, creation: randomness.Start | None = None) -> Self:
        """Run the creators. All ranks call this together, and take the seed of rank 0."""
        super().build(trainable=trainable, creation=creation)
        self.progress.seed = self.from_first(self.seed)
        return self

    def close(self) -> None:
        """Free the operator, and close the strategy."""
        super().close()
        self.strategy.close()

    def _first_strategy(self) -> Strategy:
        """Return the strategy that was asked for, or else the one that suits any model."""
        if self.settings.sharding is not None:
            return _SHARDED[self.settings.sharding](self.collective, self.device)
        if self.world_size == 1:
            return Strategy(self.collective)
        if not self.kept_equal:
            return Independent(self.collective, {})
        return DataParallel(self.collective, self.settings.ddp_options, self._for_ddp)

    def _for_ddp(self, model: nn.Module) -> nn.Module:
        return ForwardRedirect(model) if self.framework else model

    def _creating_model(self) -> contextlib.AbstractContextManager[None]:
        return hollow.hollow() if self.strategy.splits_model else contextlib.nullcontext()

    def split(self, model: nn.Module) -> None:
        """Have the strategy drop the parts of a model that other ranks hold."""
        super().split(model)
        self.strategy.split(model)

    def rows_of(self, parameter: torch.Tensor) -> Rows | None:
        """Return which rows of a parameter this rank holds, or None if it is not split."""
        return self.strategy.rows_of(parameter)

    def stored(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return a state with stored tensors for its split ones. All ranks call this together."""
        if self._writer is None:
            return state
        return sharded_state.stored(state, self.parts(), self.rows_of, self._writer)

    def state_on_first(self) -> dict[str, Any] | None:
        """Return the state on rank 0, and None on the others. All ranks call this together."""
        if self.rank and not self.strategy.splits_model:
            return None
        state = self.state()
        self._remember(state)
        return None if self.rank else state

    def _remember(self, state: dict[str, Any]) -> None:
        if self._writer is not None:
            self._writer.remember([state["models"], state["optimizers"]])

    def finish_forwards(self) -> None:
        """End a pass of evaluation or prediction. All ranks call this before they communicate."""
        self.strategy.finish_forwards()

    def distribute(self, model: nn.Module) -> nn.Module:
        """Choose the strategy for a model, and return the model as that strategy wraps it."""
        lazy_layers = [each for each in model.modules() if isinstance(each, LazyModuleMixin)]
        for index, layer in enumerate(lazy_layers):
            self._seed_when_called(layer, index)
        if self._may_do_without_ddp() and SharedMemory.suits(model, self.collective):
            self.strategy = SharedMemory(self.collective)
        return self.strategy.wrap(model)

    def _may_do_without_ddp(self) -> bool:
        """Whether DDP may be left out. A custom operator or ``ddp_options`` could notice that."""
        has_own_operator = self.overrides.anything and not self.framework
        if has_own_operator or self.settings.ddp_options:
            return False
        return self.world_size > 1 and self.kept_equal and not self.strategy.splits_model

    def _seed_when_called(self, layer: Any, index: int) -> None:
        """Make a lazy layer initialise to the same weights on every rank."""

        def initialise(module: Any, args: Any, kwargs: Any) -> None:
            handle.remove()
            with randomness.seeded(randomness.derive(self.seed, randomness.LAZY, index)):
                module.initialize_parameters(*args, **kwargs)

        handle = layer.register_forward_pre_hook(initialise, prepend=True, with_kwargs=True)

    def adopt(self, kind: str, parts: Any) -> Any:
        """Register components, such as the optimizers.

        Where needed, an optimizer gets hooks that sum and clip the gradients before its step, so
        that this also happens when a user's code calls ``step``.
        """
        given = as_list(parts) if kind == "optimizers" else []
        for optimizer in given:
            if optimizer in self.optimizers:
                continue
            self.strategy.check_optimizer(optimizer)
            if self.overrides.step and self.kept_equal and self.world_size > 1:
                with contextlib.suppress(AttributeError):  # One that wraps another has no hooks.
                    optimizer.register_step_pre_hook(self._sum_before_step)
            if self.settings.max_grad_norm is not None:
                optimizer.register_step_pre_hook(self._clip_before_step)
        return super().adopt(kind, parts)

    def _sum_before_step(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        self.strategy.before_custom_update(optimizer)

    def _clip_before_step(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        if id(optimizer) not in self._clipped:
            self.clip([optimizer])
        self._clipped.discard(id(optimizer))

    def clip(self, optimizers: list[torch.optim.Optimizer]) -> None:
        """Apply ``max_grad_norm``, if there is one, to these optimizers' gradients together."""
        if self.settings.max_grad_norm is not None:
            self.strategy.clip(optimizers, self.settings.max_grad_norm)
            self._clipped.update(map(id, optimizers))

    def from_all(self, value: T) -> list[T]:
        """Return all ranks' values on every rank."""
        return self.collective.combine(value, list)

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
            names = sorted(name for name, _, _ in common)
            self.collective.broadcast_([buffers[name] for name in names])
        for model in self.models:
            if isinstance(model, DistributedDataParallel):
                model.require_forward_param_sync = False

    def _stateful(self) -> list[Stateful]:
        return [*super()._stateful(), self.cursor, Entry("scaler", self.scaler)]

    def load_state(self, state: dict[str, Any]) -> None:
        """Load a state, including this rank's own part if the number of ranks is unchanged."""
        ranks = (state.get("resume") or {}).get("ranks", ())
        if self.rank and len(ranks) == self.world_size:
            state = {**state, "operator": ranks[self.rank]["operator"]}
            if state["drift"] and "values" in ranks[self.rank]:
                state["drift"] = {**state["drift"], "values": ranks[self.rank]["values"]}
        super().load_state(state)
        self._remember(state)
