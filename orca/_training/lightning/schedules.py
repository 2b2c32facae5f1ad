"""Parses the result of ``configure_optimizers``, in any of its forms."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from orca._model.instances import as_list
from orca._runtime.arguments import check_choice, check_count


@dataclass
class SchedulerConfig:
    """A scheduler, and when it steps. The names are those of Lightning's dict."""

    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True

    @classmethod
    def of(cls, given: Any, monitor: str | None) -> "SchedulerConfig":
        """Build a validated config from a scheduler, or from Lightning's scheduler dict."""
        options = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
        for key in options:
            check_choice("A key of a scheduler's dict", key, [each.name for each in fields(cls)])
        if not hasattr(scheduler := options.get("scheduler"), "state_dict"):
            raise TypeError(f"configure_optimizers gave {given!r:.80} in the place of a scheduler.")
        usual: dict[str, Any] = {
            "reduce_on_plateau": isinstance(scheduler, ReduceLROnPlateau),
            "monitor": monitor,
        }
        made = cls(**usual | options)
        check_choice("A scheduler's interval", made.interval, ("step", "epoch"))
        check_count("A scheduler's frequency", made.frequency)
        if made.reduce_on_plateau and made.monitor is None:
            raise ValueError(
                f"The {type(scheduler).__name__} needs a monitor. Give it as "
                "{'scheduler': scheduler, 'monitor': 'val_loss'}."
            )
        return made


def parse(made: Any) -> tuple[list[Any], list[SchedulerConfig]]:
    """Return the optimizers and the schedules."""
    items = as_list(made)
    if len(items) == 2 and isinstance(items[0], list | tuple):
        optimizers = list(items[0])
        schedules = [SchedulerConfig.of(s, None) for s in as_list(items[1])]
    elif items and all(isinstance(each, Mapping) for each in items):
        for key in (key for each in items for key in each):
            check_choice(
                "A key from configure_optimizers", key, ("optimizer", "lr_scheduler", "monitor")
            )
        optimizers = [each.get("optimizer") for each in items]
        schedules = [
            SchedulerConfig.of(each["lr_scheduler"], each.get("monitor"))
            for each in items
            if each.get("lr_scheduler") is not None
        ]
    else:
        optimizers = items
        schedules = []
    if not optimizers or not all(hasattr(each, "param_groups") for each in optimizers):
        raise TypeError(
            f"configure_optimizers gave {made!r:.80}. It must return an optimizer, a list of them, "
            "([optimizers], [schedulers]), or dicts with 'optimizer' and 'lr_scheduler'."
        )
    return optimizers, schedules
