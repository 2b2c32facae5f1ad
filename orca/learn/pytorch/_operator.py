"""The TrainingOperator: what one worker computes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from orca._batches import calling
from orca.learn.pytorch._meters import AverageMeterCollection, Timers

Info = dict[str, Any]


class Pass(Protocol):
    """One pass over the data, as the training loop exposes it to an operator."""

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
    """The components and the state that the training loop exposes to an operator."""

    device: torch.device
    precision: str
    use_tqdm: bool
    rank: int
    local_rank: int
    world_size: int
    timers: Timers
    criterion: Any
    container: type | None

    @property
    def current(self) -> Pass:
        """The pass that is running."""

    @property
    def global_step(self) -> int:
        """The number of optimizer steps so far."""

    def register_loader(self, role: str, loader: Any) -> None:
        """Keep the data that the operator registered for a role."""

    def adopt(self, kind: str, parts: Any) -> Any:
        """Take over models, optimizers, schedulers or a criterion, and return them prepared."""

    def forward(self, features: Any, method: str) -> Any:
        """Return the only model's output for a batch's features."""

    def loss(self, output: Any, target: Any) -> torch.Tensor | None:
        """Return the scalar loss of a batch."""


def _parts(kind: str, single: bool = False) -> Any:
    def get(self: "TrainingOperator") -> Any:
        parts = getattr(self._services, kind)
        if not single:
            return parts
        return parts[0] if parts else None

    def assign(self: "TrainingOperator", value: Any) -> None:
        self._services.adopt(kind, value)

    meaning = f"The first of the {kind}, or None." if single else f"All the {kind}."
    return property(get, assign, doc=meaning)


class TrainingOperator:
    """Defines what each worker computes. Subclass it to change a step or a whole epoch.

    Pass the subclass as ``training_operator_cls``, and each worker creates one instance.
    Override the narrowest method that does the job, which is often ``forward_batch``.

    Custom code must run the same backward passes on every rank. A rank that has no rows left is
    given a borrowed batch, whose gradients, buffer updates and meter updates are discarded. So take
    batches from the iterator one at a time.

    Parameters that DDP does not know, such as a loss's, a lazy layer's or those thawed later, have
    their gradients summed when the optimizer steps. ``max_grad_norm`` clips each optimizer's
    gradients before it steps.

    Without labels, a batch is the bare tensor or mapping, or ``(*features, None)``. Several labels
    come as a tuple. The numbers that a step returns are averaged over the workers, by
    ``num_samples`` if it is given, and other values come from rank 0.

    An operator has ``config``, ``world_rank``, ``local_rank``, ``world_size``, ``device``,
    ``use_gpu``, ``use_fp16``, ``use_tqdm`` and ``timers.record(name)``. You can read and assign
    ``model``, ``optimizer``, ``scheduler`` and their plurals. With several workers the models are
    inside DDP. Workers can be replaced between calls, so of your own attributes only what
    ``state_dict`` returns is sure to last.

    Examples:
        >>> import numpy as np
        >>> from torch import nn
        >>> from orca.learn.pytorch import Estimator, TrainingOperator
        >>> class WithPenalty(TrainingOperator):
        ...     def forward_batch(self, batch, batch_info):
        ...         output, target, loss = super().forward_batch(batch, batch_info)
        ...         return output, target, loss + 0.01 * output.square().mean()
        >>> data = {"x": np.ones((4, 2), "float32"), "y": np.ones((4, 1), "float32")}
        >>> with Estimator.from_torch(
        ...     model=nn.Linear(2, 1),
        ...     task="regression",
        ...     training_operator_cls=WithPenalty,
        ...     backend="local",
        ... ) as est:
        ...     est.fit(data)[0]["num_samples"]
        4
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
        """Override this to initialise the operator. It runs once on each worker.

        The components from the estimator's creators already exist. Without creators, build the
        components here and pass them to ``register``.

        It also runs on the driver for ``get_model``, ``load`` and ``transform``, and in Spark's
        tasks for ``transform``, so load data lazily.

        Args:
            config: The estimator's config.
        """

    def register(
        self, *, models: Any, optimizers: Any, criterion: Any = None, schedulers: Any = None
    ) -> tuple[Any, ...]:
        """Move the components that ``setup`` built to the device, and prepare them for training.

        Args:
            models: A module, or a sequence of modules.
            optimizers: An optimizer, or a sequence of optimizers.
            criterion: The loss.
            schedulers: A scheduler, or a sequence of schedulers.

        Returns:
            The prepared components in this order, without a criterion or schedulers left as None.
        """
        given = {"models": models, "optimizers": optimizers}
        if criterion is not None:
            given["criterion"] = criterion
        if schedulers is not None:
            given["schedulers"] = schedulers
        return tuple(self._services.adopt(kind, parts) for kind, parts in given.items())

    def register_data(self, *, train_loader: Any = None, validation_loader: Any = None) -> None:
        """Set the data that ``fit`` and ``evaluate`` use when their ``data`` is None.

        Args:
            train_loader: The batches for ``fit``, such as a DataLoader.
            validation_loader: The batches for ``evaluate``.
        """
        for role, loader in (("train", train_loader), ("validation", validation_loader)):
            if loader is not None:
                self._services.register_loader(role, loader)

    def train_epoch(self, iterator: Iterable[Any], info: Info) -> Info:
        """Train for one epoch: call ``train_batch`` on each batch, and step the schedulers.

        An override must step the schedulers itself, and cannot be resumed within an epoch.

        Args:
            iterator: This worker's batches.
            info: The ``info`` dict that was passed to ``fit``.

        Returns:
            The epoch's statistics, as ``AverageMeterCollection.summary`` gives them.
        """
        current = self._services.current
        meters = current.open_meters()
        for batch in iterator:
            current.record(self.train_batch(batch, current.batch_info(info)))
            current.step_schedulers("batch")
        current.step_schedulers("epoch")
        return meters.summary()

    def train_batch(self, batch: Any, batch_info: Info) -> Info:
        """Train on one batch: run the forward pass, the backward pass and the optimizer.

        An override gives up ``accumulate_steps`` and fp16 loss scaling, unless it calls
        ``super()``.

        Args:
            batch: One batch, usually the features followed by the labels.
            batch_info: The ``info`` dict, with ``batch_idx`` and ``global_step`` added.

        Returns:
            The batch's statistics, with at least ``train_loss`` and ``num_samples``.
        """
        return self._services.current.run_batch(batch, batch_info)

    def validate(self, val_iterator: Iterable[Any], info: Info, metrics: Any = None) -> Info:
        """Evaluate the model by calling ``validate_batch`` on each batch.

        Args:
            val_iterator: This worker's batches.
            info: The ``info`` dict that was passed to ``fit`` or ``evaluate``.
            metrics: The metrics by name. An override may call each as ``metric(output, target)``,
                and orca then adds their values over all workers to the result.

        Returns:
            ``num_samples``, and the means of the batches' statistics, such as ``val_loss``.
        """
        current = self._services.current
        meters = current.open_meters()
        for batch in val_iterator:
            current.record(self.validate_batch(batch, current.batch_info(info)))
        summary = meters.summary()
        unwanted = {"batch_count", *(f"last_{key}" for key in summary)}
        return {key: value for key, value in summary.items() if key not in unwanted}

    def validate_batch(self, batch: Any, batch_info: Info) -> Info:
        """Evaluate one batch.

        With an override, the metrics cost a second forward pass.

        Args:
            batch: One batch, usually the features followed by the labels.
            batch_info: The ``info`` dict, with ``batch_idx`` and ``global_step`` added.

        Returns:
            The batch's statistics, with at least ``val_loss`` and ``num_samples``.
        """
        return self._services.current.run_batch(batch, batch_info)

    def forward_batch(self, batch: Any, batch_info: Info) -> tuple[Any, Any, Any]:
        """Run the model and the loss on one batch, in both training and validation.

        Args:
            batch: One batch, usually the features followed by the labels.
            batch_info: The ``info`` dict, with ``batch_idx`` and ``global_step`` added.

        Returns:
            ``(output, target, loss)``. The metrics are computed from the first two.
        """
        features, target = calling.split_batch(batch)
        output = self._services.forward(features, "forward_batch or validate_batch")
        return output, target, self._services.loss(output, target)

    def predict_batch(self, batch: Sequence[Any]) -> Any:
        """Predict one batch.

        Args:
            batch: A tuple of the model's inputs.

        Returns:
            The model's output.
        """
        return self._services.forward(batch, "predict_batch")

    def state_dict(self) -> dict[str, Any]:
        """Return extra state to keep in checkpoints: tensors, arrays and plain values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the extra state from a checkpoint.

        Args:
            state: What ``state_dict`` returned.
        """


def is_overridden(instance: object, base: type, name: str) -> bool:
    """Whether an object or a class has another method than ``base`` has under a name."""
    method = getattr(instance, name)
    return getattr(method, "__func__", method) is not getattr(base, name)


@dataclass(frozen=True)
class Overrides:
    """Records which parts of TrainingOperator a subclass overrides."""

    # It is a subclass at all, so it may use the models and the other components in any way.
    anything: bool
    setup: bool
    # It runs its own loop over an epoch.
    epoch: bool
    # It steps the optimizer itself, in train_batch or in that loop.
    step: bool
    # It computes the output and the loss.
    forward: bool
    # Its predictions need not be what training shows of the model's output.
    output: bool

    @classmethod
    def of(cls, operator: TrainingOperator | type[TrainingOperator]) -> "Overrides":
        """Find the overrides of an operator or of an operator class."""

        def own(*names: str) -> bool:
            return any(is_overridden(operator, TrainingOperator, name) for name in names)

        return cls(
            anything=TrainingOperator not in (operator, type(operator)),
            setup=own("setup"),
            epoch=own("train_epoch"),
            step=own("train_epoch", "train_batch"),
            forward=own("forward_batch"),
            output=own("forward_batch", "predict_batch"),
        )
