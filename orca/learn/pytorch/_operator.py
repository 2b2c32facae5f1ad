"""The TrainingOperator: what one worker computes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch

from orca._inputs import calling
from orca._model.objective import Objective
from orca._model.settings import Settings
from orca.learn.pytorch._meters import AverageMeterCollection, Timers

Info = dict[str, Any]


class Pass(Protocol):
    """The engine's side of one run through the data."""

    def batch_info(self, info: Info) -> Info:
        """Return ``info`` with ``batch_idx`` and ``global_step``."""

    def open_meters(self) -> AverageMeterCollection:
        """Return the meters of this pass, which snapshots include."""

    def record(self, meters: AverageMeterCollection, stats: Mapping[str, Any]) -> None:
        """Count the statistics of the current batch."""

    def forward(self, forward_batch: Callable[..., Any], batch: Any, info: Info) -> Info:
        """Run ``forward_batch``, follow it up as the pass requires, and return the statistics."""

    def step_schedulers(self, frequency: str) -> None:
        """Step the schedulers if this is their ``scheduler_step_freq``."""


class Services(Protocol):
    """What the engine gives an operator."""

    settings: Settings
    device: torch.device
    rank: int
    local_rank: int
    world_size: int
    global_step: int
    timers: Timers
    models: list[Any]
    optimizers: list[Any]
    schedulers: list[Any]
    objective: Objective
    traits: calling.Traits
    loaders: dict[str, Any]
    container: type | None
    current: Pass

    def adopt(self, kind: str, parts: Any) -> Any:
        """Take over models, optimizers, schedulers or a criterion, and return them prepared."""


class _Parts:
    """An assignable attribute for the models, optimizers or schedulers, or for the first one."""

    def __init__(self, kind: str, single: bool = False) -> None:
        self._kind, self._single = kind, single
        self.__doc__ = f"The first of the {kind}, or None." if single else f"All the {kind}."

    def __get__(self, operator: "TrainingOperator | None", owner: type) -> Any:
        if operator is None:
            return self
        parts = getattr(operator._services, self._kind)
        return (parts[0] if parts else None) if self._single else parts

    def __set__(self, operator: "TrainingOperator", value: Any) -> None:
        operator._services.adopt(self._kind, value)


class TrainingOperator:
    """One instance a worker. Subclass it to change the computation.

    Custom code must run the same backward passes on every rank. A rank that has no rows left is
    handed a borrowed batch, whose gradients, buffer updates and meter updates are discarded.
    """

    model, models = _Parts("models", single=True), _Parts("models")
    optimizer, optimizers = _Parts("optimizers", single=True), _Parts("optimizers")
    scheduler, schedulers = _Parts("schedulers", single=True), _Parts("schedulers")

    def __init__(self, config: dict[str, Any], services: Services) -> None:
        """Called by orca. Put your own initialisation in ``setup``."""
        self._services = services
        self.config = config
        self.world_rank = services.rank
        self.local_rank = services.local_rank
        self.world_size = services.world_size
        self.device = services.device
        self.use_gpu = services.device.type == "cuda"
        self.use_fp16 = services.settings.precision != "32"
        self.use_tqdm = bool(services.settings.use_tqdm)
        self.timers = services.timers

    @property
    def global_step(self) -> int:
        """How many optimizer steps training has taken, over all calls."""
        return self._services.global_step

    @property
    def criterion(self) -> Any:
        """The loss, or None."""
        return self._services.objective.criterion

    @criterion.setter
    def criterion(self, value: Any) -> None:
        self._services.adopt("criterion", value)

    def setup(self, config: dict[str, Any]) -> None:
        """Run once. Components from creators exist already; or build them and ``register``."""

    def register(
        self, *, models: Any, optimizers: Any, criterion: Any = None, schedulers: Any = None
    ) -> tuple[Any, ...]:
        """Place and wrap the components, and return those given, each single or a sequence."""
        given = {"models": models, "optimizers": optimizers}
        optional = {"criterion": criterion, "schedulers": schedulers}
        given |= {kind: parts for kind, parts in optional.items() if parts is not None}
        return tuple(self._services.adopt(kind, parts) for kind, parts in given.items())

    def register_data(self, *, train_loader: Any = None, validation_loader: Any = None) -> None:
        """Give the data that ``fit`` and ``evaluate`` use when their ``data`` is None."""
        for role, loader in (("train", train_loader), ("validation", validation_loader)):
            if loader is not None:
                self._services.loaders[role] = loader

    def train_epoch(self, iterator: Iterable[Any], info: Info) -> Info:
        """Call ``train_batch`` on each batch, step the schedulers, and return a meter summary."""
        current = self._services.current
        meters = current.open_meters()
        for batch in iterator:
            current.record(meters, self.train_batch(batch, current.batch_info(info)))
            current.step_schedulers("batch")
        current.step_schedulers("epoch")
        return meters.summary()

    def train_batch(self, batch: Any, batch_info: Info) -> Info:
        """Take one step, and return at least ``train_loss`` and ``num_samples``."""
        return self._services.current.forward(self.forward_batch, batch, batch_info)

    def validate(self, val_iterator: Iterable[Any], info: Info, metrics: Any = None) -> Info:
        """Call ``validate_batch`` on each batch, and return ``val_loss`` and the like.

        ``metrics`` are by name. An override may call each as ``metric(output, target)``; orca
        then adds their values over all workers to the result.
        """
        current = self._services.current
        meters = current.open_meters()
        for batch in val_iterator:
            current.record(meters, self.validate_batch(batch, current.batch_info(info)))
        summary = meters.summary()
        unwanted = {"batch_count", *(f"last_{key}" for key in summary)}
        return {key: value for key, value in summary.items() if key not in unwanted}

    def validate_batch(self, batch: Any, batch_info: Info) -> Info:
        """Return at least ``val_loss`` and ``num_samples`` for one batch."""
        return self._services.current.forward(self.forward_batch, batch, batch_info)

    def forward_batch(self, batch: Any, batch_info: Info) -> tuple[Any, Any, Any]:
        """Return ``(output, target, loss)`` for one batch."""
        features, target = calling.split_batch(batch)
        output = self._call_model(features, "forward_batch or validate_batch")
        return output, target, self._services.objective(output, target)

    def predict_batch(self, batch: Sequence[Any]) -> Any:
        """Return the output for one batch, which is a tuple of the model's inputs."""
        return self._call_model(batch, "predict_batch")

    def state_dict(self) -> dict[str, Any]:
        """Return extra state to keep in checkpoints: tensors, arrays and plain values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what ``state_dict`` returned."""

    def _call_model(self, features: Any, method: str) -> Any:
        models = self._services.models
        if len(models) != 1:
            raise ValueError(
                f"The default TrainingOperator handles one model, and there are {len(models)}. "
                f"Subclass it, override train_batch and {method}, and pass training_operator_cls."
            )
        return calling.call(models[0], self._services.traits.signature, features)


def overrides(operator: Any, method: str) -> bool:
    """Whether an operator has its own version of a method."""
    own = getattr(operator, method)
    return getattr(own, "__func__", own) is not getattr(TrainingOperator, method)
