"""Notices a ``fit`` that runs, but cannot learn what its user thinks it does."""

import collections
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from orca._inputs.calling import Signature
from orca._log import warn
from orca._model.replica import Replica
from orca._serving import operators

# Below this share of its first value, a learning rate is as good as 0.
_DEAD_RATE = 2e-5


class Checks:
    """The checks of one ``fit`` on one rank."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._kinds = self._component_kinds()
        # The steps so far, and how many of the latest were taken without a learning rate.
        self._steps = self._dead_steps = 0
        self._unsaved = self._unsaved_state()
        self._check_schedulers()
        if replica.world_size > 1:
            self._check_embeddings()

    def _component_kinds(self) -> dict[str, list[type]]:
        replica = self._replica
        parts = {"optimizer": replica.optimizers, "scheduler": replica.schedulers}
        return {
            k: list(map(type, v)) for k, v in {**parts, "loss": [replica.objective.loss]}.items()
        }

    def _unsaved_state(self) -> dict[str, object]:
        replica = self._replica
        if replica.rank or not replica.overrides.output:
            return {}
        parts = replica.parts()
        saved = set(map(id, [*parts.parameters.values(), *parts.buffers.values()]))
        return operators.unsaved_state(replica.operator, saved)

    def _check_schedulers(self) -> None:
        replica = self._replica
        stepped = set(map(id, replica.parts().stepped()))
        for scheduler in replica.schedulers:
            groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
            if groups and not any(id(p) in stepped for group in groups for p in group["params"]):
                warn(
                    f"The {type(scheduler).__name__} belongs to another optimizer than the one "
                    "that orca steps, and so has no effect. Build it on the optimizer that "
                    "scheduler_creator is given."
                )

    def _check_embeddings(self) -> None:
        for name, layer in self._replica.parts().layers.items():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                for option in filter(vars(layer).get, ("max_norm", "scale_grad_by_freq")):
                    warn(
                        f"{name} has {option}, which each worker applies to its own rows alone, so "
                        "the result is not that of one process. Use one worker, or do without."
                    )

    def check_optimizers(self) -> None:
        """Make sure that the default step can take them all, one after the other."""
        replica = self._replica
        if len(replica.models) > 1 or not replica.optimizers:
            raise ValueError(
                "The default TrainingOperator handles one optimizer, or several for one model, "
                f"and there are {len(replica.optimizers)} for {len(replica.models)}. Subclass it, "
                "override train_batch, and pass training_operator_cls."
            )
        for each in filter(takes_closure, replica.optimizers):
            raise ValueError(
                f"{type(each).__name__} searches by itself, so it must be the only one."
            )
        parts = replica.parts()
        counts = collections.Counter(map(parts.name_of, parts.stepped()))
        for name in (name for name, count in counts.items() if count > 1):
            raise ValueError(
                f"{name} is in several optimizers, so each step would change it twice. Give each "
                "optimizer its own parameters."
            )

    def check_graph(self, loss: torch.Tensor) -> None:
        """Make sure that the default step's optimizer and the loss are about the same weights."""
        parts = self._replica.parts()
        reached, stepped = list(_parameters_of(loss)), list(parts.stepped())
        own = (name for name in map(parts.name_of, stepped) if not str(name).startswith("loose."))
        if not any(own) and not set(map(id, stepped)) & set(map(id, reached)):
            raise ValueError(
                "The optimizer holds none of the parameters that orca trains, so nothing would be "
                "learnt. orca trains its own copy of the model: build the optimizer on the model "
                "that its creator is given, as in lambda model, config: SGD(model.parameters())."
            )
        if foreign := [each for each in reached if parts.name_of(each) is None]:
            warn(
                f"The loss depends on a parameter of shape {tuple(foreign[0].shape)} that is in "
                "neither the model that orca trains nor an optimizer. orca trains its own copy of "
                "the model, so reach that through forward_batch; or else freeze the parameter."
            )

    def check_gradients(self) -> None:
        """After a step, warn of parameters that have a gradient and that nothing steps."""
        parts = self._replica.parts()
        stepped = set(map(id, parts.stepped()))
        named = parts.parameters.items() if stepped else ()
        if stray := [name for name, p in named if p.grad is not None and id(p) not in stepped]:
            more = f" and {len(stray) - 3} more" * (len(stray) > 3)
            warn(
                f"These parameters have a gradient but are in no optimizer, so they do not train: "
                f"{', '.join(stray[:3])}{more}. Freeze them with requires_grad_(False), or add "
                "them, as with self.optimizer.add_param_group(...) in an operator's setup."
            )

    def _has_no_rate(self) -> bool:
        groups = [group for each in self._replica.optimizers for group in each.param_groups]
        rates = [(group.get("lr"), group.get("initial_lr", 0)) for group in groups]
        return bool(rates) and all(
            lr is not None and lr <= _DEAD_RATE * first for lr, first in rates
        )

    def note_rate(self) -> None:
        """Count an optimizer step that a scheduler has a say in."""
        self._steps += 1
        self._dead_steps = self._dead_steps + 1 if self._has_no_rate() else 0

    def end_epoch(self) -> None:
        """Warn of a schedule that has run out, and of components that no snapshot can restore."""
        if self._dead_steps >= max(2, self._steps / 10) and self._has_no_rate():
            frequency = self._replica.settings.scheduler_step_freq
            hint = ' If it counts epochs, pass scheduler_step_freq="epoch".' * (
                frequency == "batch"
            )
            warn(
                "The scheduler has brought the learning rate to about 0, so the model has stopped "
                f"learning. Make its schedule as long as all calls of fit together.{hint}"
            )
        for name, mark in self._unsaved_state().items():
            if mark != self._unsaved.get(name):
                warn(
                    f"Training changes the operator's {name!r}, which predict_batch uses. "
                    "transform, exports, checkpoints and new workers would have it as setup makes "
                    "it. Give the operator a state_dict and a load_state_dict that keep it."
                )
        for name, kinds in self._component_kinds().items():
            if kinds != self._kinds[name]:
                warn(
                    f"The {name} was replaced by one of another kind during fit. New workers, and "
                    "an estimator that loads this run, would have the first kind again. Change it "
                    "in place, or go on with a second estimator."
                )


def takes_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it computes the loss again within a step, as LBFGS does."""
    return "closure" in Signature.of(type(optimizer).step).required


def _parameters_of(loss: torch.Tensor) -> Iterator[nn.Parameter]:
    """Yield the parameters that a backward pass would reach."""
    seen: set[Any] = {None}
    nodes: list[Any] = [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
                yield leaf
