"""RaySGD's operator, and the registering of its data creators."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from orca._model.replica import make_loss
from orca.learn import pytorch

BATCH_SIZE = "*batch_size"


class LinearDataset(TensorDataset):
    """Pairs ``(x, a * x + b)`` of shape ``(1,)``, with x from 0 to 10."""

    def __init__(self, a: float, b: float, size: int = 1000) -> None:
        self.x = torch.arange(size, dtype=torch.float32)[:, None] * (10 / size)
        self.y = a * self.x + b
        super().__init__(self.x, self.y)


class TrainingOperator(pytorch.TrainingOperator):
    """orca's TrainingOperator, with ``from_creators``."""

    @classmethod
    def from_creators(
        cls,
        model_creator: Callable[..., Any],
        optimizer_creator: Callable[..., Any],
        data_creator: Callable[..., Any] | None = None,
        loss_creator: Callable[..., Any] | None = None,
        scheduler_creator: Callable[..., Any] | None = None,
    ) -> type["TrainingOperator"]:
        """Return a subclass whose ``setup`` calls these creators and registers what they give."""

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
    """Return a subclass that registers a creator's data, which is made only when it is needed."""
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
    # A list of two batches is no pair.
    two = isinstance(made, list | tuple) and len(made) == 2
    pair = two and (isinstance(made, tuple) or isinstance(made[0], Dataset | DataLoader))
    train, validation = made if pair else (made, None)
    return {"train": train, "val": validation}
