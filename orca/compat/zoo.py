"""Analytics Zoo's ``PyTorchTrainer`` and ``PyTorchRayEstimatorWrapper``."""

from typing import Any

from orca._driver.estimator import PyTorchRayEstimator
from orca._runtime.arguments import DefaultInt, check_count
from orca._training.protocol import RunPlan
from orca.compat._accuracy import AccuracyIfClasses
from orca.compat.raysgd import TorchTrainer
from orca.learn._metric_base import by_name

__all__ = ["PyTorchRayEstimatorWrapper", "PyTorchTrainer"]


class _Trainer(TorchTrainer):
    def train_for(self, epochs: int) -> list[dict[str, Any]]:
        return self._train(RunPlan(), None, epochs)


class PyTorchTrainer:
    """Analytics Zoo's trainer: RaySGD's ``TorchTrainer``, with one worker on each Ray node.

    It also has the ``validate``, ``get_model`` and ``shutdown`` of
    ``orca.compat.raysgd.TorchTrainer``.

    Args:
        model_creator: ``f(config)`` that returns the model.
        data_creator: ``f(config)`` that returns the training data, or a (train, validation) pair.
        optimizer_creator: ``f(model, config)`` that returns the optimizer.
        loss_creator: A loss class, or ``f(config)`` that returns the loss.
        scheduler_creator: ``f(optimizer, config)`` that returns a learning rate scheduler.
        training_operator_cls: A subclass of ``TrainingOperator`` with custom steps.
        initialization_hook: A function without arguments that each worker calls when it starts.
        config: A dict that is passed to the creators.
        num_workers: The number of workers. By default, one for each Ray node.
        use_fp16: Whether to use mixed precision: bf16 on a CPU, and fp16 on a GPU.
        use_tqdm: Whether to show a progress bar.
        scheduler_step_freq: When the scheduler steps: ``"batch"``, ``"epoch"`` or ``"manual"``.

    Examples:
        >>> from torch import nn, optim
        >>> from orca import OrcaContext
        >>> from orca.compat.raysgd import LinearDataset
        >>> from orca.compat.zoo import PyTorchTrainer
        >>> spark = OrcaContext.get_spark_session()  # Optional: the trainer needs only Ray.
        >>> trainer = PyTorchTrainer(
        ...     model_creator=lambda config: nn.Linear(1, 1),
        ...     data_creator=lambda config: LinearDataset(2, 5, size=32),
        ...     optimizer_creator=lambda model, config: optim.SGD(model.parameters(), lr=0.01),
        ...     loss_creator=nn.MSELoss,
        ... )
        >>> [stats["num_samples"] for stats in trainer.train(nb_epoch=2)]
        [32, 32]
        >>> trainer.shutdown()
    """

    def __init__(
        self,
        model_creator: Any = None,
        data_creator: Any = None,
        optimizer_creator: Any = None,
        loss_creator: Any = None,
        scheduler_creator: Any = None,
        training_operator_cls: type | None = None,
        initialization_hook: Any = None,
        config: dict[str, Any] | None = None,
        num_workers: int | None = None,
        use_fp16: bool = False,
        use_tqdm: bool = False,
        scheduler_step_freq: str = "batch",
    ) -> None:
        self._trainer = _Trainer(
            model_creator=model_creator,
            data_creator=data_creator,
            optimizer_creator=optimizer_creator,
            loss_creator=loss_creator,
            scheduler_creator=scheduler_creator,
            training_operator_cls=training_operator_cls,
            initialization_hook=initialization_hook,
            config=config,
            num_workers=num_workers,
            use_fp16=use_fp16,
            use_tqdm=use_tqdm,
            scheduler_step_freq=scheduler_step_freq,
        )
        self.validate = self._trainer.validate
        self.get_model = self._trainer.get_model
        self.shutdown = self._trainer.shutdown

    def train(self, nb_epoch: int = 1) -> list[dict[str, Any]]:
        """Train the model, and return a list with a dict of statistics for each epoch.

        Args:
            nb_epoch: The number of epochs.
        """
        check_count("nb_epoch", nb_epoch)
        return self._trainer.train_for(nb_epoch)


class _Estimator(PyTorchRayEstimator):
    def _check_config(self, config: dict[str, Any]) -> None:
        """Accept ``batch_size`` in the config, which is where Analytics Zoo keeps it."""


class PyTorchRayEstimatorWrapper:
    """Analytics Zoo's estimator, whose data creators take only the config.

    The batch size for each worker is ``config["batch_size"]``, or 32. It also has the estimator's
    ``get_model``, ``save``, ``load`` and ``shutdown``.

    Args:
        backend: Where the workers run, as for ``PyTorchRayEstimator``.
        metrics: The metrics to report in addition to ``val_accuracy``.
        **keywords: The other keywords of ``PyTorchRayEstimator``, such as ``model_creator``.

    Examples:
        >>> from torch import nn, optim
        >>> from orca.compat.raysgd import LinearDataset
        >>> from orca.compat.zoo import PyTorchRayEstimatorWrapper
        >>> estimator = PyTorchRayEstimatorWrapper(
        ...     model_creator=lambda config: nn.Linear(1, 1),
        ...     optimizer_creator=lambda model, config: optim.SGD(model.parameters(), lr=0.01),
        ...     loss_creator=nn.MSELoss,
        ...     config={"batch_size": 8},
        ...     backend="local",
        ... )
        >>> estimator.fit(lambda config: LinearDataset(2, 5, size=32))[0]["num_samples"]
        32
        >>> estimator.shutdown()
    """

    def __init__(self, *, backend: str = "pytorch", metrics: Any = None, **keywords: Any) -> None:
        metrics = {"val_accuracy": AccuracyIfClasses(), **by_name(metrics)}
        estimator = _Estimator(backend=backend, metrics=metrics, **keywords)
        self._estimator = estimator
        size = (keywords.get("config") or {}).get("batch_size", 32)
        check_count("batch_size", size)
        self._batch_size = DefaultInt(size)  # The creators have it in their config, if at all.
        self.get_model = estimator.get_model
        self.save = estimator.save
        self.load = estimator.load
        self.shutdown = estimator.shutdown

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        profile: bool = False,
        reduce_results: bool = True,
        info: dict[str, Any] | None = None,
    ) -> list[Any]:
        """Train the model.

        Args:
            data: A data creator ``f(config)``, or data such as XShards.
            epochs: The number of epochs.
            profile: Whether to add timings to the statistics.
            reduce_results: Whether to combine the workers' statistics, rather than list them.
            info: A dict that is passed to the training operator.

        Returns:
            A list with the statistics of each epoch.
        """
        source = _with_config_only(data)
        return self._estimator.fit(source, epochs, self._batch_size, profile, reduce_results, info)

    def evaluate(
        self,
        data: Any,
        num_steps: int | None = None,
        profile: bool = False,
        info: dict[str, Any] | None = None,
    ) -> Any:
        """Evaluate the model.

        Args:
            data: A data creator ``f(config)``, or data such as XShards.
            num_steps: The largest number of batches for each worker. By default, all.
            profile: Whether to add timings to the statistics.
            info: A dict that is passed to the training operator.

        Returns:
            A dict with ``val_loss``, ``num_samples`` and, for class scores, ``val_accuracy``.
        """
        source = _with_config_only(data)
        return self._estimator.evaluate(source, self._batch_size, num_steps, profile, info)

    def predict(self, data: Any, **kwargs: Any) -> Any:
        """Return XShards with the model's predictions.

        Args:
            data: The data, as for the estimator's ``predict``. A creator takes only the config.
            **kwargs: The keywords of the estimator's ``predict``.
        """
        options = {"batch_size": self._batch_size, **kwargs}
        return self._estimator.predict(_with_config_only(data), **options)


def _with_config_only(data: Any) -> Any:
    """Wrap a creator so that it is given only the config, even if it has a second parameter."""
    if not callable(data):
        return data
    return lambda config: data(config)
