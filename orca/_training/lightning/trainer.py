"""What a LightningModule sees as ``self.trainer``."""

import math
from collections.abc import Callable
from typing import Any

import torch

from orca._model.framework_hooks import FitExtent
from orca._model.replica import Replica
from orca._runtime.arguments import check_choice
from orca._runtime.tensors import clip_gradients
from orca._training.lightning import hooks, inspection
from orca._training.lightning.schedules import SchedulerConfig

_PRECISIONS = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}
# Lightning's names for the stages.
STAGE_NAMES = {"train": "train", "validation": "validate", "test": "test", "predict": "predict"}
# The stages in which each of the Trainer's flags is set.
_FLAGS = {
    "training": ("train",),
    "validating": ("validation",),
    "testing": ("test",),
    "evaluating": ("validation", "test"),
    "predicting": ("predict",),
}
_REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "mean": torch.mean,
    "avg": torch.mean,
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
}


class _NoLoggers(list[Any]):
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return []
        raise IndexError(hooks.NO_LOGGER)


class Trainer:
    """A stand-in for Lightning's Trainer, with the attributes that modules commonly read.

    It also serves as its own ``strategy`` and ``precision_plugin``.
    """

    sanity_checking = fast_dev_run = barebones = interrupted = False
    logger = datamodule = progress_bar_callback = gradient_clip_algorithm = None
    min_epochs = min_steps = None
    loggers = _NoLoggers()
    callbacks = ()
    num_sanity_val_steps = node_rank = 0
    check_val_every_n_epoch = 1
    val_check_interval = limit_train_batches = limit_val_batches = 1.0
    # Lightning's default, by which modules pace what they log.
    log_every_n_steps = 50

    def __init__(self, replica: Replica, module: Any, latest: dict[str, float]) -> None:
        self._replica = replica
        self._latest = latest
        self.strategy = self
        self.model = self.lightning_module = module
        self.precision_plugin = self
        self.precision = _PRECISIONS[replica.settings.precision]
        self.root_device = replica.device
        self.global_rank = replica.rank
        self.local_rank = replica.local_rank
        self.world_size = self.num_devices = replica.world_size
        self.num_nodes = 1
        self.is_global_zero = not replica.rank
        self.accumulate_grad_batches = replica.settings.accumulate_steps
        self.gradient_clip_val = replica.settings.max_grad_norm
        self.lr_scheduler_configs: list[SchedulerConfig] = []
        self.should_stop = self.is_last_batch = False
        # "train", "validation", "test" or "predict", while one of those runs.
        self.stage = ""
        self.fitting = True
        self.span: FitExtent | None = None
        # While ``planning`` (in configure_optimizers), lengths such as max_epochs count this fit
        # alone. ``was_asked`` records whether the module has read one.
        self.planning = self.was_asked = False

    def __getattr__(self, name: str) -> Any:
        if name in _FLAGS:
            return self.stage in _FLAGS[name]
        raise AttributeError(
            f"The module uses self.trainer.{name}, which orca's stand-in for Lightning's Trainer "
            "lacks. Do without it, or give the module what it needs as an argument."
        )

    def __deepcopy__(self, memo: object) -> "Trainer":
        return self

    @property
    def state(self) -> Any:
        """Lightning's own TrainerState, for the call and the stage that run."""
        states = inspection.library_of(self.lightning_module, "trainer.states")
        stage = STAGE_NAMES.get(self.stage)
        state = states.TrainerState(states.TrainerStatus.RUNNING, states.TrainerFn.FITTING)
        if stage is not None:
            state.stage = states.RunningStage(stage)
        if stage is not None and not self.fitting:
            state.fn = states.TrainerFn(stage)
        return state

    @property
    def current_epoch(self) -> int:
        """How many epochs are finished, over all fits."""
        return self._replica.epoch

    @property
    def global_step(self) -> int:
        """How many optimizer steps were taken, over all fits."""
        return self._replica.global_step

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """The optimizers, which are not wrapped."""
        return self._replica.optimizers

    @optimizers.setter
    def optimizers(self, value: object) -> None:
        raise ValueError("The optimizers cannot be replaced. Change their param_groups in place.")

    @property
    def _lightning_optimizers(self) -> list[Any]:
        """What the module's ``optimizers()`` gives: each one in Lightning's own wrapper."""
        wrapper = inspection.library_of(self.lightning_module, "core.optimizer").LightningOptimizer
        return [wrapper._to_lightning_optimizer(each, self) for each in self.optimizers]  # noqa: SLF001

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], **options: Any) -> Any:
        """Step an optimizer. Lightning's optimizer wrapper calls this from its ``step``."""
        return optimizer.step(closure, **options)

    def clip_gradients(self, optimizer: Any, limit: float, algorithm: str) -> None:
        """Clip by value or by norm. ``LightningModule.clip_gradients`` calls this."""
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if limit > 0:
            clip = torch.nn.utils.clip_grad_value_ if algorithm == "value" else clip_gradients
            clip(parameters, limit)

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        """The latest of each logged value."""
        return {name: torch.as_tensor(each) for name, each in self._latest.items()}

    logged_metrics = callback_metrics

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        """The latest of each logged value, as a float."""
        return {name: float(each) for name, each in self._latest.items()}

    def print(self, *values: Any, **options: Any) -> None:
        """Print on the first rank of each host, as Lightning does."""
        if self.local_rank == 0:
            print(*values, **options)

    def _asked(self, name: str) -> FitExtent:
        if self.span is None:
            raise ValueError(
                f"self.trainer.{name} is known only once fit has its data. Read it in "
                "configure_optimizers, or later."
            )
        self.was_asked = True
        return self.span._replace(first_epoch=0, first_step=0) if self.planning else self.span

    @property
    def estimated_stepping_batches(self) -> int:
        """The optimizer steps up to the end of this fit."""
        span = self._asked("estimated_stepping_batches")
        return span.first_step + span.steps("self.trainer.estimated_stepping_batches")

    @property
    def max_epochs(self) -> int:
        """The epoch that this fit ends with."""
        span = self._asked("max_epochs")
        return span.first_epoch + span.epochs

    @property
    def max_steps(self) -> int:
        """The step that this fit ends with at the latest, or -1."""
        span = self._asked("max_steps")
        return span.first_step + span.max_steps if span.max_steps else -1

    @property
    def num_training_batches(self) -> float:
        """The batches of an epoch, or infinity if that is not known."""
        return self._asked("num_training_batches").batches or math.inf

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        """Return all ranks' tensors, stacked. As in Lightning, one rank's stays as it is."""
        if self.world_size == 1:
            return tensor
        if sync_grads:
            from torch.distributed.nn.functional import all_gather

            return torch.stack(all_gather(tensor))
        collective = vars(self._replica)["collective"]
        return torch.stack(collective.combine(tensor.detach().cpu(), list)).to(tensor.device)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Return the mean, sum, maximum or minimum of all ranks' tensors."""
        if self.world_size == 1 or not torch.is_tensor(tensor):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        check_choice("reduce_op", name, _REDUCTIONS)
        return _REDUCTIONS[name](self.all_gather(tensor).double(), 0).to(tensor.dtype)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Return one rank's value on all."""
        if self.world_size == 1:
            return obj
        return vars(self._replica)["collective"].broadcast(obj, src)

    def barrier(self, name: str | None = None) -> None:
        """Wait for all ranks."""
        if self.world_size > 1:
            vars(self._replica)["collective"].combine(None, len)
