"""RaySGD's TrainingOperator, and the code that registers a data creator with an operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from orca._model.creators import make_loss
from orca.learn import pytorch

BATCH_SIZE = "*batch_size"


class LinearDataset(TensorDataset):
    """A toy dataset of pairs ``(x, a * x + b)``, with x evenly spaced from 0 up to 10.

    Args:
        a: The slope.
        b: The intercept.
        size: The number of pairs.

    Examples:
        >>> from orca.compat.raysgd import LinearDataset
        >>> LinearDataset(2, 5, size=10)[1]
        (tensor([1.]), tensor([7.]))
    """

    def __init__(self, a: float, b: float, size: int = 1000) -> None:
        self.x = torch.arange(size, dtype=torch.float32)[:, None] * (10 / size)
        self.y = a * self.x + b
        super().__init__(self.x, self.y)


class TrainingOperator(pytorch.TrainingOperator):
    """orca's ``TrainingOperator``, with RaySGD's ``from_creators`` added.

    Examples:
        >>> from torch import nn, optim
        >>> from orca.compat.raysgd import LinearDataset, TrainingOperator
        >>> from orca.learn.pytorch import Estimator
        >>> class Operator(TrainingOperator):
        ...     def setup(self, config):
        ...         model = nn.Linear(1, 1)
        ...         optimizer = optim.SGD(model.parameters(), lr=0.01)
        ...         self.register(models=model, optimizers=optimizer, criterion=nn.MSELoss())
        ...         self.register_data(train_loader=LinearDataset(2, 5, size=32))
        >>> with Estimator.from_torch(training_operator_cls=Operator, backend="local") as est:
        ...     est.fit(None)[0]["num_samples"]
        32
    """

    @classmethod
    def from_creators(
        cls,
        model_creator: Callable[..., Any],
        optimizer_creator: Callable[..., Any],
        data_creator: Callable[..., Any] | None = None,
        loss_creator: Callable[..., Any] | None = None,
        scheduler_creator: Callable[..., Any] | None = None,
    ) -> type["TrainingOperator"]:
        """Build an operator class from creator functions.

        Args:
            model_creator: ``f(config)`` that returns the model.
            optimizer_creator: ``f(model, config)`` that returns the optimizer.
            data_creator: ``f(config)`` that returns the training data, or a (train, validation)
                pair.
            loss_creator: A loss class, or ``f(config)`` that returns the loss.
            scheduler_creator: ``f(optimizer, config)`` that returns a learning rate scheduler.

        Returns:
            A subclass whose ``setup`` calls the creators and registers their results. Pass it as
                ``training_operator_cls``.

        Examples:
            >>> from torch import nn, optim
            >>> from orca.compat.raysgd import TrainingOperator
            >>> operator_cls = TrainingOperator.from_creators(
            ...     lambda config: nn.Linear(1, 1),
            ...     lambda model, config: optim.SGD(model.parameters(), lr=0.01),
            ... )
            >>> issubclass(operator_cls, TrainingOperator)
            True
        """

        def setup(self: TrainingOperator, config: dict[str, Any]) -> None:
            models = model_creator(config)
            optimizers = optimizer_creator(models, config)
            self.register(
                models=models,
                optimizers=optimizers,
                criterion=make_loss(loss_creator, config),
                schedulers=scheduler_creator(optimizers, config) if scheduler_creator else None,
            )
            cls.setup(self, config)

        return with_data(type(cls.__name__, (cls,), {"setup": setup}), data_creator)


def with_data(
    operator: Any, data_creator: Any, loader_options: dict[str, Any] | None = None
) -> Any:
    """Return a subclass of ``operator`` that calls ``data_creator`` when it first needs data."""
    if data_creator is None:
        return operator

    def setup(self: Any, config: dict[str, Any]) -> None:
        unused: dict[str, Any] = {}

        def creator_of(role: str) -> Callable[..., Any]:
            def create(config: dict[str, Any], batch_size: int) -> Any:
                if role not in unused:
                    unused.update(_by_role(data_creator(config)))
                made = unused.pop(role)
                if loader_options and isinstance(made, Dataset):
                    own_order = isinstance(made, IterableDataset) or "sampler" in loader_options
                    options: dict[str, Any] = {"batch_size": batch_size, "shuffle": not own_order}
                    return DataLoader(made, **(options | loader_options))
                return made

            return create

        self.register_data(train_loader=creator_of("train"), validation_loader=creator_of("val"))
        operator.setup(self, config)

    return type(operator.__name__, (operator,), {"setup": setup})


def _by_role(made: Any) -> dict[str, Any]:
    # A list of two batches is not a (train, validation) pair.
    two = isinstance(made, list | tuple) and len(made) == 2
    if two and (isinstance(made, tuple) or isinstance(made[0], Dataset | DataLoader)):
        return {"train": made[0], "val": made[1]}
    return {"train": made, "val": None}
