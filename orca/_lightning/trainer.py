"""What a LightningModule sees as ``self.trainer``."""

import math
from typing import Any

import torch

from orca._lightning.schedules import Schedule
from orca._model import tuning
from orca._model.escort import Span
from orca._model.replica import Replica


class Trainer:
    """The values that modules ask Lightning's Trainer for. It stands for its parts too."""

    sanity_checking = fast_dev_run = barebones = False
    logger = progress_bar_callback = gradient_clip_algorithm = None
    loggers = callbacks = ()

    def __init__(self, replica: Replica, module: Any, latest: dict[str, float]) -> None:
        self._replica, self._latest, self.strategy = replica, latest, self
        self.model = self.lightning_module = module
        self.precision_plugin = self
        self.global_rank, self.local_rank = replica.rank, replica.local_rank
        self.world_size = self.num_devices = replica.world_size
        self.num_nodes, self.is_global_zero = 1, not replica.rank
        self.accumulate_grad_batches = replica.settings.accumulate_steps
        self.gradient_clip_val = replica.settings.max_grad_norm
        self.lr_scheduler_configs: list[Schedule] = []
        self.should_stop = self.is_last_batch = False
        # "train", "validation", "test" or "predict", while one of those runs.
        self.stage = ""
        self.span: Span | None = None
        # While the optimizers are made, the lengths are this fit's alone; and whether one was read.
        self.planning = self.was_asked = False

    def __getattr__(self, name: str) -> Any:
        stages = {"training": "train", "validating": "validation"}
        if stage := {**stages, "testing": "test", "predicting": "predict"}.get(name):
            return self.stage == stage
        raise AttributeError(
            f"The module uses self.trainer.{name}, which orca's stand-in for Lightning's Trainer "
            "lacks. Do without it, or give the module what it needs as an argument."
        )

    def __deepcopy__(self, memo: object) -> "Trainer":
        return self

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

    _lightning_optimizers = optimizers

    def clip_gradients(self, optimizer: Any, limit: float, algorithm: str) -> None:
        """Serve the module's own ``clip_gradients``."""
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if limit > 0:
            clip = torch.nn.utils.clip_grad_value_ if algorithm == "value" else tuning.clip
            clip(parameters, limit)

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        """The latest of each logged value."""
        return {name: torch.as_tensor(each) for name, each in self._latest.items()}

    logged_metrics = callback_metrics

    def _asked(self, name: str) -> Span:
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
