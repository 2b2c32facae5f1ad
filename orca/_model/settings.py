"""The estimator's arguments: a Recipe holds the user's code, and Settings the plain values."""

import copy
import dataclasses
import inspect
import logging
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.preparation import Preparation
from orca._arrow.encoding.task import Task, UnknownClasses
from orca._arrow.selection import Selection
from orca._arrow.table_stats import POLICIES, HandleInvalid
from orca._batches.calling import Signature
from orca._model.ensemble import Ensemble
from orca._model.instances import copy_together, is_instance
from orca._runtime.arguments import DefaultStr, check_choice, check_count, check_positive
from orca._runtime.placement import Placement
from orca.learn._metric_base import Metric
from orca.learn.pytorch._operator import Overrides, TrainingOperator

# The key of the config under which a front end records what its fit has found of the data, such as
# a season. Checkpoints keep that, as they keep the encoder.
FOUND = "orca_found"


@dataclass(frozen=True)
class Recipe:
    """The creators, and every other argument that holds the user's code."""

    operator: type[TrainingOperator]
    # Each is a creator or an instance.
    model: Any = None
    optimizer: Any = None
    loss: Any = None
    scheduler: Any = None
    metrics: dict[str, Metric] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    initialization_hook: Callable[..., Any] | None = None
    preprocess: Callable[[dict[str, Any]], Any] | None = None
    preprocess_labels: Callable[[dict[str, Any]], Any] | None = None
    # The first fit, or a checkpoint, replaces these two by fitted ones.
    task: Task | None = None
    encoding: Encoding | None = None
    # Wraps an encoding in the public encoder class.
    as_encoder: Callable[[Encoding], object] | None = None

    @property
    def classifies(self) -> bool:
        """Whether the task is a classification."""
        return self.task is not None and self.task.classifies

    @property
    def trains_ensemble(self) -> bool:
        """Whether the model is an ensemble, whose fit chooses among its members."""
        return isinstance(self.model, type) and issubclass(self.model, Ensemble)

    @property
    def schedules_by_steps(self) -> bool:
        """Whether the scheduler creator takes the length of each ``fit`` as a third argument."""
        return self.scheduler is not None and len(Signature.of(self.scheduler).required) == 3

    @property
    def is_fitted(self) -> bool:
        """Whether the classes and the encoding, where the recipe has them, are fitted."""
        unfitted = self.encoding is not None and self.encoding.codes is None
        return not (unfitted or (self.task is not None and self.task.lacks_classes))

    def creators_config(self) -> dict[str, Any]:
        """Return a copy of the config, with the classes and the encoder."""
        config = copy.copy(self.config)
        if (task := self.task) is not None and task.classifies:
            config["classes"] = UnknownClasses() if task.lacks_classes else task.classes.to_pylist()
        if self.encoding is not None and self.as_encoder is not None:
            config["encoder"] = self.as_encoder(self.encoding)
        return config

    def preparation(self, selection: Selection, settings: "Settings") -> Preparation:
        """Return the ``Preparation`` that fills and encodes a call's raw rows."""
        return Preparation(self.encoding, self.task, selection, settings.handle_invalid)

    @property
    def overrides(self) -> Overrides:
        """Which methods the operator's class overrides."""
        return Overrides.of(self.operator)

    def only_hook(self) -> Self:
        """Return a recipe with only the hook, which must run before other code is unpickled."""
        return type(self)(TrainingOperator, initialization_hook=self.initialization_hook)

    def hollow(self) -> Self:
        """Return a recipe to send with a snapshot, without the weights that the snapshot holds."""
        if self.overrides.anything or not is_instance(self.model, torch.nn.Module):
            return self  # An operator's setup may read them.
        return dataclasses.replace(self, **copy_together(vars(self), hollow=True))

    def initialise(self, place: Placement) -> None:
        """Prepare a process, before any creator runs in it."""
        if self.initialization_hook is not None:
            self.initialization_hook()


@dataclass(frozen=True)
class Settings:
    """The plain values that configure a worker. ``Estimator.from_torch`` explains them."""

    scheduler_step_freq: str = "batch"
    seed: int | None = None
    device: str = "auto"
    precision: str = "32"
    accumulate_steps: int = 1
    max_grad_norm: float | None = None
    compile: bool = False
    ddp_options: dict[str, Any] = field(default_factory=dict)
    fuse_optimizer: bool = True
    sharding: str | None = None
    # With sharding, the folder in model_dir where snapshots keep their large tensors.
    weights_dir: str | None = None
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    handle_invalid: HandleInvalid = DefaultStr("error")  # noqa: RUF009
    group_by_length: str | None = None
    preprocess_workers: int = 0
    use_tqdm: bool | None = None
    log_level: int | str = logging.WARNING
    log_to_driver: bool = True
    timeout: float = 300
    max_retries: int = 3
    worker_memory: int | None = None
    # The seconds that each fit may take.
    time_limit: float | None = None
    # Where the workers run: "ray", "spark" or "local".
    backend: str = "ray"
    # Whether the user wrote backend="ray". The default starts no Ray that lacks a token.
    ray_by_name: bool = False
    workers_per_node: int = 1
    # Whether workers_per_node becomes a node's number of GPUs, once a back end knows that.
    per_gpu: bool = False
    num_workers: int | None = None
    min_workers: int | None = None
    cpus_per_worker: float = 1
    # For a group that shares its hosts with others: each worker's torch threads, and the group's
    # first local GPU.
    threads: int | None = None
    first_gpu: int = 0
    # Whether GPUs exchange their gradients through NCCL, rather than gloo.
    nccl: bool = True

    def __post_init__(self) -> None:
        check_choice("scheduler_step_freq", self.scheduler_step_freq, ("batch", "epoch", "manual"))
        check_choice("device", self.device, ("auto", "cpu", "cuda"))
        check_choice("precision", self.precision, ("32", "bf16", "16"))
        check_choice("sharding", self.sharding, (None, "embeddings", "full"))
        check_count("seed", self.seed, 0, optional=True)
        check_count("accumulate_steps", self.accumulate_steps)
        check_count("preprocess_workers", self.preprocess_workers, 0)
        check_count("max_retries", self.max_retries, 0)
        check_count("workers_per_node", self.workers_per_node)
        check_count("num_workers", self.num_workers, optional=True)
        check_count("min_workers", self.min_workers, optional=True)
        asked = self.num_workers or (
            self.backend == "local" and not self.per_gpu and self.workers_per_node
        )
        if self.min_workers and asked and self.min_workers > asked:
            raise ValueError(f"min_workers is {self.min_workers}, but only {asked} are asked for.")
        check_positive("max_grad_norm", self.max_grad_norm, optional=True)
        check_positive("timeout", self.timeout)
        check_positive("time_limit", self.time_limit, optional=True)
        if not isinstance(self.log_level, int):
            check_choice("log_level", self.log_level, logging.getLevelNamesMapping())
        taken = set(inspect.signature(torch.nn.parallel.DistributedDataParallel).parameters)
        for key in self.ddp_options:
            check_choice("A key of ddp_options", key, sorted(taken - {"module", "process_group"}))
        for name, dtype in self.dtypes.items():
            if not isinstance(dtype, torch.dtype):
                raise TypeError(f"dtypes[{name!r}] must be like torch.float32, not {dtype!r}.")
        if not isinstance(self.handle_invalid, Mapping):
            check_choice("handle_invalid", self.handle_invalid, POLICIES)
        elif not all(
            isinstance(each, str | bytes | numbers.Real) for each in self.handle_invalid.values()
        ):
            raise TypeError(
                f"handle_invalid gives each column one of {POLICIES} or a value to fill in, "
                f"not {self.handle_invalid!r}."
            )
