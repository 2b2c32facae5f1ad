"""The TrainingOperator: what one worker computes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from orca._batches import calling
from orca.learn.pytorch._meters import AverageMeterCollection, Timers

Info = dict[str, Any]


class Pass(Protocol):
    """The engine's side of one run through the data."""

    def batch_info(self, info: Info) -> Info:
        """Return ``info`` with ``batch_idx`` and ``global_step``."""

    def open_meters(self) -> AverageMeterCollection:
        """Start the meters of this pass, which snapshots include."""

    def record(self, stats: Mapping[str, Any]) -> None:
        """Count the statistics of the current batch."""

    def run_batch(self, batch: Any, info: Info) -> Info:
        """Take the default step of training or of validation, and return its statistics."""

    def step_schedulers(self, frequency: str) -> None:
        """Step the schedulers if this is their ``scheduler_step_freq``."""


class Services(Protocol):
    """What the engine gives an operator."""

    device: torch.device
    precision: str
    use_tqdm: bool
    rank: int
    local_rank: int
    world_size: int
    global_step: int
    timers: Timers
    criterion: Any
    loaders: dict[str, Any]
    container: type | None

    @property
    def current(self) -> Pass:
        """The pass that is running."""

    def adopt(self, kind: str, parts: Any) -> Any:
        """Take over models, optimizers, schedulers or a criterion, and return them prepared."""

    def forward(self, features: Any, method: str) -> Any:
        """Return the only model's output for a batch's features."""

    def loss(self, output: Any, target: Any) -> torch.Tensor | None:
        """Return the scalar loss of a batch."""


def _parts(kind: str, single: bool = False) -> Any:
    def get(self: "TrainingOperator") -> Any:
        parts = getattr(self._services, kind)
        return (parts[0] if parts else None) if single else parts

    def assign(self: "TrainingOperator", value: Any) -> None:
        self._services.adopt(kind, value)

    meaning = f"The first of the {kind}, or None." if single else f"All the {kind}."
    return property(get, assign, doc=meaning)


class TrainingOperator:
    """One instance a worker. Subclass it to change the computation.

    Custom code must run the same backward passes on every rank. A rank that has no rows left is
    handed a borrowed batch, whose gradients, buffer updates and meter updates are discarded.
    """

    model = _parts("models", single=True)
    models = _parts("models")
    optimizer = _parts("optimizers", single=True)
    optimizers = _parts("optimizers")
    scheduler = _parts("schedulers", single=True)
    schedulers = _parts("schedulers")

    def __init__(self, config: dict[str, Any], services: Services) -> None:
        """Called by orca. Put your own initialisation in ``setup``."""
        self._services = services
        self.config = config
        self.world_rank = services.rank
        self.local_rank = services.local_rank
        self.world_size = services.world_size
        self.device = services.device
        self.use_gpu = services.device.type == "cuda"
        self.use_fp16 = services.precision != "32"
        self.use_tqdm = services.use_tqdm
        self.timers = services.timers

    @property
    def global_step(self) -> int:
        """How many optimizer steps training has taken, over all calls."""
        return self._services.global_step

    @property
    def criterion(self) -> Any:
        """The loss, or None."""
        return self._services.criterion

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
            current.record(self.train_batch(batch, current.batch_info(info)))
            current.step_schedulers("batch")
        current.step_schedulers("epoch")
        return meters.summary()

    def train_batch(self, batch: Any, batch_info: Info) -> Info:
        """Take one step, and return at least ``train_loss`` and ``num_samples``."""
        return self._services.current.run_batch(batch, batch_info)

    def validate(self, val_iterator: Iterable[Any], info: Info, metrics: Any = None) -> Info:
        """Call ``validate_batch`` on each batch, and return ``val_loss`` and the like.

        ``metrics`` are by name. An override may call each as ``metric(output, target)``; orca
        then adds their values over all workers to the result.
        """
        current = self._services.current
        meters = current.open_meters()
        for batch in val_iterator:
            current.record(self.validate_batch(batch, current.batch_info(info)))
        summary = meters.summary()
        unwanted = {"batch_count", *(f"last_{key}" for key in summary)}
        return {key: value for key, value in summary.items() if key not in unwanted}

    def validate_batch(self, batch: Any, batch_info: Info) -> Info:
        """Return at least ``val_loss`` and ``num_samples`` for one batch."""
        return self._services.current.run_batch(batch, batch_info)

    def forward_batch(self, batch: Any, batch_info: Info) -> tuple[Any, Any, Any]:
        """Return ``(output, target, loss)`` for one batch."""
        features, target = calling.split_batch(batch)
        output = self._services.forward(features, "forward_batch or validate_batch")
        return output, target, self._services.loss(output, target)

    def predict_batch(self, batch: Sequence[Any]) -> Any:
        """Return the output for one batch, which is a tuple of the model's inputs."""
        return self._services.forward(batch, "predict_batch")

    def state_dict(self) -> dict[str, Any]:
        """Return extra state to keep in checkpoints: tensors, arrays and plain values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what ``state_dict`` returned."""


@dataclass(frozen=True)
class Overrides:
    """What an operator does in its own way."""

    # Any subclass may use the models and the other components as it likes.
    anything: bool
    setup: bool
    # It runs the loop of an epoch; it, or that loop, steps the optimizer.
    epoch: bool
    step: bool
    # It computes the output and the loss.
    forward: bool
    # Its predictions need not be what training shows of the model's output.
    output: bool

    @classmethod
    def of(cls, operator: TrainingOperator | type[TrainingOperator]) -> "Overrides":
        """Look at an operator or at its class."""

        def own(*names: str) -> bool:
            methods = ((getattr(operator, n), getattr(TrainingOperator, n)) for n in names)
            return any(getattr(method, "__func__", method) is not base for method, base in methods)

        return cls(
            anything=TrainingOperator not in (operator, type(operator)),
            setup=own("setup"),
            epoch=own("train_epoch"),
            step=own("train_epoch", "train_batch"),
            forward=own("forward_batch"),
            output=own("forward_batch", "predict_batch"),
        )
