"""The two trainers. They turn their arguments into a Recipe and Settings, and calls into plans."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from orca._arrow.selection import Selection
from orca._driver.construction import make_recipe
from orca._driver.driver import Driver
from orca._model import checkpoint_file
from orca._model.settings import Recipe, Settings
from orca._runtime.arguments import DefaultInt, check_choice, check_count, check_positive
from orca._training.protocol import RunPlan
from orca._workers.backends.choice import backend_for
from orca.compat._accuracy import AccuracyIfClasses
from orca.compat.raysgd import _engine, _functions
from orca.compat.raysgd._operator import BATCH_SIZE, TrainingOperator, with_data
from orca.errors import WorkerError
from orca.learn import pytorch


def _settings(use_gpu: Any, backend: str, use_fp16: bool, **others: Any) -> Settings:
    check_choice("use_gpu", use_gpu, ("auto", True, False))
    check_choice("backend", backend, ("auto", "gloo", "nccl"))
    if backend == "nccl" and not use_gpu:
        raise ValueError('backend="nccl" needs use_gpu=True.')
    device = "auto" if use_gpu == "auto" and backend != "nccl" else "cuda" if use_gpu else "cpu"
    precision = "bf16" if use_fp16 else "32"
    return Settings(device=device, precision=precision, nccl=backend != "gloo", **others)


def _share(name: str, total: int, workers: int) -> int:
    check_count(name, total, workers)
    if total % workers:
        used = total // workers * workers
        warnings.warn(f"{name} {total} is not a multiple of {workers}; using {used}.", stacklevel=3)
    return total // workers


class BaseTrainer:
    """What the trainers on Ray share."""

    _driver: Driver
    _batch_size: int
    _split = True

    def _data(self, steps: int | None = None) -> _engine.RegisteredSource:
        state = self._driver.state
        data = _engine.Registered(None, self._split, steps)
        return _engine.RegisteredSource(data, Selection(), state.recipe, state.settings)

    def _train(self, plan: RunPlan, retries: int | None, epochs: int = 1) -> list[Any]:
        check_count("num_steps", plan.num_steps, optional=True)
        check_count("max_retries", retries, 0, optional=True)
        data = self._data(plan.num_steps)
        size = DefaultInt(self._batch_size)
        return self._driver.fit(data, None, plan, epochs=epochs, batch_size=size, retries=retries)

    def _validate(self, plan: RunPlan) -> Any:
        check_count("num_steps", plan.num_steps, optional=True)
        return self._driver.evaluate(self._data(), plan, DefaultInt(self._batch_size))

    def update_scheduler(self, metric: float) -> None:
        """Step each scheduler on every worker: ``ReduceLROnPlateau`` with ``metric``."""

        def step(operator: pytorch.TrainingOperator) -> int:
            for scheduler in operator.schedulers:
                scheduler.step(*[metric] * isinstance(scheduler, ReduceLROnPlateau))
            return len(operator.schedulers)

        if not self._driver.apply(step)[0]:
            raise ValueError("There is no scheduler to update. Pass scheduler_creator.")

    def get_model(self) -> Any:
        """Return a copy of the model, or a list of copies of the models."""
        models = self._driver.state.get_model()
        return list(models) if isinstance(models, tuple) else models

    def save(self, checkpoint: Any) -> Any:
        """Write a checkpoint, and return its path."""
        checkpoint_file.write(checkpoint, self._driver.state.contents())
        return checkpoint

    def _load(self, checkpoint: Any) -> None:
        self._driver.load(checkpoint_file.read(checkpoint), str(checkpoint))

    def shutdown(self, force: bool = False) -> None:
        """Release the workers."""
        self._driver.supervisor.release(force)


class TorchTrainer(BaseTrainer):
    """Trains from creators, or from an operator whose ``setup`` registers everything."""

    def __init__(
        self,
        *,
        training_operator_cls: type | None = None,
        model_creator: Any = None,
        data_creator: Any = None,
        optimizer_creator: Any = None,
        loss_creator: Any = None,
        scheduler_creator: Any = None,
        initialization_hook: Any = None,
        config: dict[str, Any] | None = None,
        num_workers: int | None = 1,
        num_cpus_per_worker: float = 1,
        use_gpu: bool | str = "auto",
        backend: str = "auto",
        wrap_ddp: bool = True,
        add_dist_sampler: bool = True,
        timeout_s: float | None = None,
        use_fp16: bool = False,
        use_tqdm: bool = False,
        scheduler_step_freq: str | None = "batch",
    ) -> None:
        """``config[BATCH_SIZE]`` is a total. ``num_workers=None`` is one worker a Ray node."""
        check_positive("num_cpus_per_worker", num_cpus_per_worker)
        settings = _settings(
            use_gpu,
            backend,
            use_fp16,
            num_workers=num_workers,
            cpus_per_worker=num_cpus_per_worker,
            timeout=Settings.timeout if timeout_s is None else timeout_s,
            use_tqdm=use_tqdm,
            scheduler_step_freq=scheduler_step_freq or "batch",
        )
        config = dict(config or {})
        if BATCH_SIZE in config:
            workers = num_workers or backend_for(Recipe(TrainingOperator), settings).count()
            config[BATCH_SIZE] = _share("config[BATCH_SIZE]", config[BATCH_SIZE], workers)
        self._batch_size = config.get(BATCH_SIZE, config.get("batch_size", 16))
        parts = {
            "model": model_creator,
            "optimizer": optimizer_creator,
            "loss": loss_creator,
            "scheduler": scheduler_creator,
            "initialization_hook": initialization_hook,
        }
        metrics = {"val_accuracy": AccuracyIfClasses()}
        operator = training_operator_cls or TrainingOperator
        recipe = make_recipe(operator=operator, metrics=metrics, config=config, **parts)
        recipe = dataclasses.replace(recipe, operator=with_data(operator, data_creator))
        replica = _engine.Replica if wrap_ddp else _engine.UnwrappedReplica
        self._split = add_dist_sampler
        self._driver = Driver(recipe, settings, replica=replica)

    def train(
        self,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: bool = True,
        max_retries: int = 3,
        info: dict[str, Any] | None = None,
    ) -> Any:
        """Run one epoch, or ``num_steps`` batches on from where the last such call stopped."""
        plan = RunPlan([], dict(info or {}), profile, reduce_results, num_steps)
        return self._train(plan, max_retries)[0]

    def validate(
        self,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: bool = True,
        info: dict[str, Any] | None = None,
    ) -> Any:
        """Return ``val_loss``, ``num_samples`` and, for class scores, ``val_accuracy``."""
        return self._validate(RunPlan([], dict(info or {}), profile, reduce_results, num_steps))

    def load(self, checkpoint: Any) -> None:
        """Read a checkpoint."""
        self._load(checkpoint)

    def state_dict(self) -> dict[str, Any]:
        """Return what ``save`` would write."""
        return self._driver.state.contents()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what ``state_dict`` returned."""
        self._driver.load(checkpoint_file.normalise(state_dict, "state_dict"), "state_dict")

    def apply_all_workers(self, fn: Callable[[], Any]) -> list[Any]:
        """Return ``fn()`` from each worker."""
        return self._driver.apply(lambda operator: fn(), keep=False)

    def apply_all_operators(self, fn: Callable[[Any], Any]) -> list[Any]:
        """Return ``fn(operator)`` from each worker."""
        return self._driver.apply(fn)


class PyTorchTrainer(BaseTrainer):
    """Trains from creators and, optionally, a function for an epoch."""

    def __init__(
        self,
        model_creator: Any,
        data_creator: Any,
        optimizer_creator: Any,
        loss_creator: Any,
        scheduler_creator: Any = None,
        train_function: Any = None,
        validation_function: Any = None,
        initialization_hook: Any = None,
        config: dict[str, Any] | None = None,
        dataloader_config: dict[str, Any] | None = None,
        num_replicas: int = 1,
        use_gpu: bool = False,
        batch_size: int = 16,
        backend: str = "auto",
        use_fp16: bool = False,
        scheduler_step_freq: str = "batch",
    ) -> None:
        """``batch_size`` is a total. The hook gets an object with ``rank`` and ``local_rank``."""
        check_count("num_replicas", num_replicas)
        check_choice("scheduler_step_freq", scheduler_step_freq, ("batch", "epoch", "manual"))
        settings = _settings(
            use_gpu,
            backend,
            use_fp16,
            num_workers=num_replicas,
            use_tqdm=False,
            scheduler_step_freq="manual",  # The train function steps them.
        )
        self._batch_size = _share("batch_size", batch_size, num_replicas)
        operator = _functions.operator_for(train_function, validation_function)
        recipe = make_recipe(
            operator=with_data(operator, data_creator, dataloader_config),
            model=model_creator,
            optimizer=optimizer_creator,
            loss=loss_creator,
            scheduler=scheduler_creator,
            initialization_hook=initialization_hook,
            config={**(config or {}), _functions.SCHEDULER_STEP: scheduler_step_freq},
        )
        self._driver = Driver(
            _engine.RecipeWithPlace(**vars(recipe)), settings, replica=_engine.Replica
        )

    def _run(self, action: Callable[[], Any]) -> dict[str, Any]:
        try:
            stats: dict[str, Any] = action()
        except WorkerError as error:
            if isinstance(error.__cause__, _functions.SeveralModelsError):
                raise ValueError(str(error.__cause__)) from None
            raise
        if "batch_processed" in stats:  # The engine has averaged it.
            stats["batch_processed"] = stats["num_samples"]
        return stats

    def train(self, max_retries: int = 0) -> dict[str, Any]:
        """Run one epoch."""
        return self._run(lambda: self._train(RunPlan(), max_retries)[0])

    def validate(self) -> dict[str, Any]:
        """Evaluate on the validation data."""
        return self._run(lambda: self._validate(RunPlan()))

    def restore(self, checkpoint: Any) -> None:
        """Read a checkpoint."""
        self._load(checkpoint)
