"""RaySGD's two trainers. They turn their arguments into a Recipe and Settings for the Driver."""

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
    if use_gpu == "auto" and backend != "nccl":
        device = "auto"
    elif use_gpu:
        device = "cuda"
    else:
        device = "cpu"
    precision = "bf16" if use_fp16 else "32"
    return Settings(device=device, precision=precision, nccl=backend != "gloo", **others)


def _share(name: str, total: int, workers: int) -> int:
    """Return one worker's part of a total batch size. Warn if a remainder is dropped."""
    check_count(name, total, workers)
    if total % workers:
        used = total // workers * workers
        warnings.warn(f"{name} {total} is not a multiple of {workers}; using {used}.", stacklevel=3)
    return total // workers


class BaseTrainer:
    """The methods that ``TorchTrainer`` and ``PyTorchTrainer`` have in common."""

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
        """Step each learning rate scheduler on every worker.

        Args:
            metric: The value that is passed to a ``ReduceLROnPlateau``. Other schedulers ignore it.
        """

        def step(operator: pytorch.TrainingOperator) -> int:
            for scheduler in operator.schedulers:
                if isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.step(metric)
                else:
                    scheduler.step()
            return len(operator.schedulers)

        if not self._driver.apply(step)[0]:
            raise ValueError("There is no scheduler to update. Pass scheduler_creator.")

    def get_model(self) -> Any:
        """Return a copy of the model, or a list of copies of the models."""
        models = self._driver.state.get_model()
        return list(models) if isinstance(models, tuple) else models

    def save(self, checkpoint: Any) -> Any:
        """Write a checkpoint, and return its path.

        Args:
            checkpoint: The path or URL of the file.
        """
        checkpoint_file.write(checkpoint, self._driver.state.contents())
        return checkpoint

    def _load(self, checkpoint: Any) -> None:
        self._driver.load(checkpoint_file.read(checkpoint), str(checkpoint))

    def shutdown(self, force: bool = False) -> None:
        """Release the workers.

        Args:
            force: Whether to end them at once, rather than let them close.
        """
        self._driver.supervisor.release(force)


class TorchTrainer(BaseTrainer):
    """RaySGD's ``TorchTrainer`` (Ray 0.8.4 to 1.x), which trains on Ray workers.

    Pass either the creators, or an operator class whose ``setup`` registers everything.

    Args:
        training_operator_cls: A subclass of ``TrainingOperator``.
        model_creator: ``f(config)`` that returns the model.
        data_creator: ``f(config)`` that returns the training data, or a (train, validation) pair.
        optimizer_creator: ``f(model, config)`` that returns the optimizer.
        loss_creator: A loss class, or ``f(config)`` that returns the loss.
        scheduler_creator: ``f(optimizer, config)`` that returns a learning rate scheduler.
        initialization_hook: A function without arguments that each worker calls when it starts.
        config: A dict that is passed to the creators. ``config[BATCH_SIZE]`` is the total batch
            size, and each worker sees its own share there.
        num_workers: The number of workers. None means one for each Ray node.
        num_cpus_per_worker: The number of CPUs that each worker reserves.
        use_gpu: True, False, or ``"auto"`` to use GPUs if there are any.
        backend: The backend of ``torch.distributed``: ``"auto"``, ``"gloo"`` or ``"nccl"``.
        wrap_ddp: Whether to synchronise the workers' gradients. If False, that is up to you.
        add_dist_sampler: Whether to divide the data among the workers.
        timeout_s: As ``timeout`` of ``Estimator.from_torch``, in seconds.
        use_fp16: Whether to use mixed precision: bf16 on a CPU, and fp16 on a GPU.
        use_tqdm: Whether to show a progress bar.
        scheduler_step_freq: When the scheduler steps: ``"batch"``, ``"epoch"`` or ``"manual"``.

    Examples:
        >>> from torch import nn, optim
        >>> from orca import OrcaContext
        >>> from orca.compat.raysgd import LinearDataset, TorchTrainer
        >>> spark = OrcaContext.get_spark_session()  # Optional: the trainer needs only Ray.
        >>> trainer = TorchTrainer(
        ...     model_creator=lambda config: nn.Linear(1, 1),
        ...     data_creator=lambda config: LinearDataset(2, 5, size=32),
        ...     optimizer_creator=lambda model, config: optim.SGD(model.parameters(), lr=0.01),
        ...     loss_creator=nn.MSELoss,
        ... )
        >>> trainer.train()["num_samples"]
        32
        >>> trainer.shutdown()
    """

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
        """Train for one epoch.

        Args:
            num_steps: Train on this many batches instead, continuing from the last such call.
            profile: Whether to add timings to the statistics.
            reduce_results: Whether to combine the workers' statistics, rather than list them.
            max_retries: How often to restart the workers after one is lost.
            info: A dict that is passed to the training operator.

        Returns:
            A dict of statistics, such as ``train_loss`` and ``num_samples``.
        """
        plan = RunPlan([], dict(info or {}), profile, reduce_results, num_steps)
        return self._train(plan, max_retries)[0]

    def validate(
        self,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: bool = True,
        info: dict[str, Any] | None = None,
    ) -> Any:
        """Evaluate the model on the validation data.

        Args:
            num_steps: The largest number of batches for each worker. By default, all.
            profile: Whether to add timings to the statistics.
            reduce_results: Whether to combine the workers' statistics, rather than list them.
            info: A dict that is passed to the training operator.

        Returns:
            A dict with ``val_loss``, ``num_samples`` and, for class scores, ``val_accuracy``.
        """
        return self._validate(RunPlan([], dict(info or {}), profile, reduce_results, num_steps))

    def load(self, checkpoint: Any) -> None:
        """Restore the training state from a checkpoint.

        Args:
            checkpoint: The path or URL that was given to ``save``.
        """
        self._load(checkpoint)

    def state_dict(self) -> dict[str, Any]:
        """Return the training state that ``save`` would write, as a dict."""
        return self._driver.state.contents()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the training state from a dict.

        Args:
            state_dict: A result of ``state_dict()``.
        """
        self._driver.load(checkpoint_file.normalise(state_dict, "state_dict"), "state_dict")

    def apply_all_workers(self, fn: Callable[[], Any]) -> list[Any]:
        """Call a function on every worker, and return a list of the results.

        Args:
            fn: A function without arguments.
        """
        return self._driver.apply(lambda operator: fn(), keep=False)

    def apply_all_operators(self, fn: Callable[[Any], Any]) -> list[Any]:
        """Call a function with every worker's operator, and return a list of the results.

        Args:
            fn: A function that takes the ``TrainingOperator``.
        """
        return self._driver.apply(fn)


class PyTorchTrainer(BaseTrainer):
    """RaySGD's ``PyTorchTrainer`` (Ray 0.8.2), which trains on Ray workers.

    Args:
        model_creator: ``f(config)`` that returns the model, or several.
        data_creator: ``f(config)`` that returns the training data, or a (train, validation) pair.
        optimizer_creator: ``f(model, config)`` that returns the optimizer, or several.
        loss_creator: A loss class, or ``f(config)`` that returns the loss.
        scheduler_creator: ``f(optimizer, config)`` that returns a learning rate scheduler.
        train_function: Runs one epoch, with the arguments of ``orca.compat.raysgd.train``. It is
            required for several models.
        validation_function: Evaluates, with the arguments of ``orca.compat.raysgd.validate``.
        initialization_hook: Each worker calls it when it starts, with an object that has ``rank``
            and ``local_rank``.
        config: A dict that is passed to the creators and to those two functions.
        dataloader_config: Keywords for the ``DataLoader`` that is built around a ``Dataset``.
        num_replicas: The number of workers.
        use_gpu: Whether to train on GPUs.
        batch_size: The total batch size, which is divided among the workers.
        backend: The backend of ``torch.distributed``: ``"auto"``, ``"gloo"`` or ``"nccl"``.
        use_fp16: Whether to use mixed precision: bf16 on a CPU, and fp16 on a GPU.
        scheduler_step_freq: When the scheduler steps: ``"batch"``, ``"epoch"`` or ``"manual"``.

    Examples:
        >>> from torch import nn, optim
        >>> from orca.compat.raysgd import LinearDataset, PyTorchTrainer
        >>> trainer = PyTorchTrainer(
        ...     model_creator=lambda config: nn.Linear(1, 1),
        ...     data_creator=lambda config: LinearDataset(2, 5, size=32),
        ...     optimizer_creator=lambda model, config: optim.SGD(model.parameters(), lr=0.01),
        ...     loss_creator=nn.MSELoss,
        ... )
        >>> trainer.train()["batch_processed"]
        32
        >>> trainer.shutdown()
    """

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
        """Train for one epoch, and return the statistics of ``train_function``.

        Args:
            max_retries: How often to restart the workers after one is lost.
        """
        return self._run(lambda: self._train(RunPlan(), max_retries)[0])

    def validate(self) -> dict[str, Any]:
        """Evaluate on the validation data, and return the results of ``validation_function``."""
        return self._run(lambda: self._validate(RunPlan()))

    def restore(self, checkpoint: Any) -> None:
        """Restore the training state from a checkpoint.

        Args:
            checkpoint: The path or URL that was given to ``save``.
        """
        self._load(checkpoint)
