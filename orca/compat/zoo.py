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
    """RaySGD's TorchTrainer on orca's context, by default with one worker a Ray node."""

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
        """Train, and return a dict an epoch."""
        check_count("nb_epoch", nb_epoch)
        return self._trainer.train_for(nb_epoch)


class _Estimator(PyTorchRayEstimator):
    def _check_config(self, config: dict[str, Any]) -> None:
        """Here the batch size belongs in the config."""


class PyTorchRayEstimatorWrapper:
    """The estimator with data creators ``f(config)`` and the batch size in the config."""

    def __init__(self, *, backend: str = "pytorch", metrics: Any = None, **keywords: Any) -> None:
        """Takes the keywords of ``PyTorchRayEstimator``."""
        metrics = {"val_accuracy": AccuracyIfClasses(), **by_name(metrics)}
        self._estimator = estimator = _Estimator(backend=backend, metrics=metrics, **keywords)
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
        """Train, and return a dict an epoch."""
        source = _with_config_only(data)
        return self._estimator.fit(source, epochs, self._batch_size, profile, reduce_results, info)

    def evaluate(
        self,
        data: Any,
        num_steps: int | None = None,
        profile: bool = False,
        info: dict[str, Any] | None = None,
    ) -> Any:
        """Return ``val_loss``, ``num_samples`` and, for class scores, ``val_accuracy``."""
        source = _with_config_only(data)
        return self._estimator.evaluate(source, self._batch_size, num_steps, profile, info)

    def predict(self, data: Any, **kwargs: Any) -> Any:
        """Return XShards with predictions. Keywords are those of the estimator's ``predict``."""
        options = {"batch_size": self._batch_size, **kwargs}
        return self._estimator.predict(_with_config_only(data), **options)


def _with_config_only(data: Any) -> Any:
    return (lambda config: data(config)) if callable(data) else data
