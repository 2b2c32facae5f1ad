"""The Runner, which gives a callback's hooks the state of the current call."""

import warnings
from typing import Any, Protocol

from torch import nn

from orca.learn.pytorch._operator import TrainingOperator


def _of_operator(name: str) -> Any:
    def get(self: "Runner") -> Any:
        return getattr(self._operator, name)

    def assign(self: "Runner", value: Any) -> None:
        setattr(self._operator, name, value)

    return property(get, assign, doc=f"The operator's ``{name}``.")


class RunnerBackend(Protocol):
    """The training loop's services behind a Runner. Only the built-in callbacks call them."""

    @property
    def modules(self) -> list[nn.Module]:
        """The models without their wrappers."""

    @property
    def epoch(self) -> int:
        """How many epochs are finished."""

    def post(self, callback: object, message: object, with_snapshot: bool = False) -> None:
        """Send a message to a callback's DriverHandler.

        With ``with_snapshot``, all ranks take a snapshot, and the message is sent with it.
        """

    def higher_is_better(self, key: str) -> bool | None:
        """Return which way a statistic improves, if that is known."""

    def copy_weights(self) -> dict[str, Any]:
        """Return the models' weights on rank 0, and each rank's attributes."""

    def restore_weights(self, weights: dict[str, Any] | None) -> None:
        """Give all ranks the weights that rank 0 copied."""


class Runner:
    """The state of one call on one worker. Every hook of a Callback receives it.

    It also has the ``optimizers``, the ``schedulers`` and the ``criterion``. A hook may change an
    optimizer or a scheduler, but may not replace it with one of another kind.

    Attributes:
        config: The estimator's config.
        rank: This worker's number, from 0.
        size: How many workers there are.
        num_epochs: The epoch that this ``fit`` ends with. It is 0 in the other calls.
        batch: The current batch.
        batch_idx: The number of that batch in the current pass, from 0.
        output: The model's output for the batch.
        target: The batch's labels.
        loss: The batch's loss.
        epoch_stats: The statistics of the pass that has just ended, over all workers.
        stop: Set it to True on any worker to end ``fit`` on all.

    Examples:
        >>> import numpy as np
        >>> from torch import nn
        >>> from orca.learn.pytorch import Estimator
        >>> from orca.learn.pytorch.callbacks import Callback
        >>> class Report(Callback):
        ...     def after_train_epoch(self, runner):
        ...         print(f"epoch {runner.epochs} ends at step {runner.global_step}")
        >>> data = {"x": np.ones((4, 2), "float32"), "y": np.ones((4, 1), "float32")}
        >>> model = nn.Linear(2, 1)
        >>> with Estimator.from_torch(model=model, task="regression", backend="local") as est:
        ...     history = est.fit(data, epochs=2, batch_size=2, callbacks=[Report()])
        epoch 1 ends at step 2
        epoch 2 ends at step 4
    """

    optimizer = _of_operator("optimizer")
    optimizers = _of_operator("optimizers")
    scheduler = _of_operator("scheduler")
    schedulers = _of_operator("schedulers")
    criterion = _of_operator("criterion")

    def __init__(self, operator: TrainingOperator, link: RunnerBackend, num_epochs: int) -> None:
        """Called by orca."""
        self._operator = operator
        self._link = link
        self.config = operator.config
        self.rank = operator.world_rank
        self.size = operator.world_size
        self.num_epochs = num_epochs
        self.batch: Any = None
        self.batch_idx = 0
        self.output: Any = None
        self.target: Any = None
        self.loss: Any = None
        self.epoch_stats: dict[str, Any] = {}
        self.stop = False

    @property
    def models(self) -> list[nn.Module]:
        """All the models, without DistributedDataParallel around them."""
        return self._link.modules

    @models.setter
    def models(self, value: list[nn.Module]) -> None:
        if list(value) != self.models:
            warnings.warn("A callback cannot replace a model. Change it in place.", stacklevel=2)

    @property
    def model(self) -> Any:
        """The first of the models."""
        return self.models[0]

    @model.setter
    def model(self, value: nn.Module) -> None:
        self.models = [value, *self.models[1:]]

    @property
    def epochs(self) -> int:
        """How many epochs are finished, over all calls."""
        return self._link.epoch

    @property
    def global_step(self) -> int:
        """How many optimizer steps were taken, over all calls."""
        return self._operator.global_step


def link_of(runner: Runner) -> RunnerBackend:
    """Return a runner's backend, which the built-in callbacks need and users do not see."""
    return runner._link  # noqa: SLF001
