"""The ``train_function`` and ``validation_function`` of Ray 0.8.2, and their operator."""

import time
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from orca._batches.calling import count_rows, split_batch
from orca._model.instances import as_list
from orca.compat._accuracy import are_class_scores
from orca.compat.raysgd._operator import TrainingOperator
from orca.learn.pytorch._meters import NUM_SAMPLES, AverageMeter

SCHEDULER_STEP = "scheduler_step"


class SeveralModelsError(ValueError):
    """A default function was given more than one model."""


def _require_one(model: Any, function: str) -> None:
    if isinstance(model, list | tuple):
        raise SeveralModelsError(
            f"Several models need a {function}, which may call this one for each."
        )


def _step(scheduler: Any, config: dict[str, Any], frequency: str) -> None:
    if config.get(SCHEDULER_STEP, "batch") != frequency:
        return
    for each in as_list(scheduler):
        if not isinstance(each, ReduceLROnPlateau):
            each.step()


def train(
    config: dict[str, Any],
    model: Any,
    train_iterator: Iterable[Any],
    criterion: Any,
    optimizer: Any,
    scheduler: Any = None,
) -> dict[str, Any]:
    """Train one model for an epoch. It is ``PyTorchTrainer``'s default ``train_function``.

    Args:
        config: The trainer's config. ``config["scheduler_step"]`` says when the scheduler steps.
        model: The model.
        train_iterator: The batches, each with the features first and the target last.
        criterion: The loss function.
        optimizer: The optimizer.
        scheduler: A learning rate scheduler, or a list. ``ReduceLROnPlateau`` is not stepped.

    Returns:
        A dict with ``train_loss``, the mean ``batch_time`` and ``data_time`` in seconds, and the
            number of rows as both ``num_samples`` and ``batch_processed``.

    Examples:
        >>> import torch
        >>> from orca.compat.raysgd import train
        >>> model = torch.nn.Linear(1, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> batches = [(torch.ones(4, 1), torch.zeros(4, 1))]
        >>> train({}, model, batches, torch.nn.MSELoss(), optimizer)["num_samples"]
        4
    """
    _require_one(model, "train_function")
    losses = AverageMeter()
    batch_time = AverageMeter()
    data_time = AverageMeter()
    model.train()
    start = time.perf_counter()
    for batch in train_iterator:
        data_time.update(time.perf_counter() - start)
        features, target = split_batch(batch)
        optimizer.zero_grad()
        loss = criterion(model(*features), target)
        loss.backward()
        optimizer.step()
        _step(scheduler, config, "batch")
        losses.update(loss, count_rows(batch))
        batch_time.update(time.perf_counter() - start)
        start = time.perf_counter()
    _step(scheduler, config, "epoch")
    times = {"batch_time": batch_time.avg, "data_time": data_time.avg}
    return {"train_loss": float(losses.avg), **_counts(losses), **times}


def validate(
    config: dict[str, Any],
    model: Any,
    val_iterator: Iterable[Any],
    criterion: Any,
    scheduler: Any = None,
) -> dict[str, Any]:
    """Evaluate one model. It is ``PyTorchTrainer``'s default ``validation_function``.

    Args:
        config: The trainer's config. It is not used.
        model: The model.
        val_iterator: The batches, each with the features first and the target last.
        criterion: The loss function.
        scheduler: It is not used.

    Returns:
        A dict with the loss as ``validation_loss`` and ``mean_loss``, the number of rows as
            ``num_samples`` and ``batch_processed``, ``batch_time``, and ``mean_accuracy``, which is
            NaN unless the model gives class scores.

    Examples:
        >>> import torch
        >>> from orca.compat.raysgd import validate
        >>> batches = [(torch.ones(4, 1), torch.zeros(4, 1))]
        >>> validate({}, torch.nn.Identity(), batches, torch.nn.MSELoss())["mean_loss"]
        1.0
    """
    _require_one(model, "validation_function")
    losses = AverageMeter()
    accuracy = AverageMeter()
    batch_time = AverageMeter()
    model.eval()
    start = time.perf_counter()
    with torch.no_grad():
        for batch in val_iterator:
            features, target = split_batch(batch)
            output = model(*features)
            losses.update(criterion(output, target), count_rows(batch))
            if are_class_scores(output, target):
                accuracy.update((output.argmax(1) == target.flatten()).double().mean(), len(target))
            batch_time.update(time.perf_counter() - start)
            start = time.perf_counter()
    return {
        "validation_loss": float(losses.avg),
        "mean_loss": float(losses.avg),
        "mean_accuracy": float(accuracy.avg) if accuracy.count else float("nan"),
        **_counts(losses),
        "batch_time": batch_time.avg,
    }


def _counts(meter: AverageMeter) -> dict[str, int]:
    return {"batch_processed": meter.count, NUM_SAMPLES: meter.count}


def operator_for(train_function: Any, validation_function: Any) -> type[TrainingOperator]:
    """Return an operator class that runs each epoch by calling these functions."""

    class FunctionOperator(TrainingOperator):
        def _given(self, parts: list[Any]) -> Any:
            """Return components as the creators gave them: none, one or a list."""
            if not parts:
                return None
            several = self._services.container is not None or len(parts) > 1
            return parts if several else parts[0]

        def train_epoch(self, iterator: Any, info: Any) -> Any:
            models = self._given(self.models)
            optimizers = self._given(self.optimizers)
            schedulers = self._given(self.schedulers)
            arguments = (self.config, models, iterator, self.criterion, optimizers)
            function = train_function or train
            return function(*arguments, scheduler=schedulers)

        def validate(self, val_iterator: Any, info: Any, metrics: Any = None) -> Any:
            arguments = (self.config, self._given(self.models), val_iterator, self.criterion)
            scheduler = self._given(self.schedulers)
            function = validation_function or validate
            return function(*arguments, scheduler=scheduler)

    return FunctionOperator
