"""Detects mistakes that let a ``fit`` run without learning what its user expects."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from orca._batches.calling import Signature
from orca._model import defaults
from orca._runtime.log import warn
from orca._serving import operators
from orca._training.replica import TrainingReplica

# Below this share of its first value, a learning rate is as good as 0.
_DEAD_RATE = 2e-5


class Checks:
    """The checks of one ``fit`` on one rank."""

    def __init__(self, replica: TrainingReplica, optimizers: list[torch.optim.Optimizer]) -> None:
        """``optimizers`` are those that the replica had before any hook ran."""
        self._replica = replica
        self._optimizer_kinds = _kinds(optimizers or replica.optimizers)
        self._scheduler_kinds = _kinds(self._users_schedulers())
        self._loss_kind = type(replica.objective.loss)
        # The steps so far, and how many of the latest were taken without a learning rate.
        self._steps = 0
        self._dead_steps = 0
        self._unsaved = self._unsaved_state()
        # The per-step checks run only until the first update of each epoch.
        self._awaits_update = True
        # The unregistered optimizers that a custom step has stepped, and the hooks that detect it.
        self._stepped_others: set[torch.optim.Optimizer] = set()
        self._watches: list[RemovableHandle] = []
        if replica.world_size > 1:
            self._check_embeddings()

    def _users_schedulers(self) -> list[Any]:
        schedulers = self._replica.schedulers
        return [each for each in schedulers if not isinstance(each, defaults.Schedule)]

    def _unsaved_state(self) -> dict[str, object]:
        replica = self._replica
        if replica.rank or not replica.overrides.output:
            return {}
        parts = replica.parts()
        saved = set(map(id, [*parts.parameters.values(), *parts.buffers.values()]))
        return operators.unsaved_state(replica.operator, saved)

    def begin_epoch(self) -> None:
        """Raise if the before-epoch hooks have left the optimizers or schedulers unusable."""
        self._awaits_update = True
        self.check_components()
        self._check_default_rate()
        if self._replica.overrides.step:
            self._watch_other_optimizers()
        else:
            self._check_schedulers()

    def _watch_other_optimizers(self) -> None:
        """Watch the schedulers' unregistered optimizers, since a custom step may step them."""
        for scheduler in self._users_schedulers():
            optimizer = getattr(scheduler, "optimizer", None)
            if isinstance(optimizer, torch.optim.Optimizer) and not self._is_stepped(optimizer):
                self._watches.append(optimizer.register_step_post_hook(self._note_step))

    def _note_step(self, optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
        self._stepped_others.add(optimizer)

    def _is_stepped(self, optimizer: Any) -> bool:
        if optimizer in self._stepped_others:
            return True
        return any(_share_rates(optimizer, each) for each in self._replica.optimizers)

    def check_components(self) -> None:
        """Raise if a rebuilt replica could not load a snapshot of this one."""
        if _kinds(self._replica.optimizers) != self._optimizer_kinds:
            raise ValueError(
                "The optimizer was replaced by one of another kind during fit. New workers and "
                "checkpoints could not go on with its state. Change the optimizer in place, or "
                "give get_model() to a second estimator that has the other one."
            )
        if self._scheduler_kinds and _kinds(self._users_schedulers()) != self._scheduler_kinds:
            raise ValueError(
                "The scheduler was replaced by one of another kind during fit. New workers and "
                "checkpoints could not go on with its state. Join both in a SequentialLR."
            )

    def _check_default_rate(self) -> None:
        """Raise if a user's scheduler would train pretrained weights at the default rate.

        The task's own schedule adapts when weights are unfrozen or loaded. A user's scheduler
        cannot.
        """
        replica = self._replica
        recipe = replica.recipe
        if recipe.optimizer is not defaults.adamw or "lr" in recipe.config:
            return
        if not self._users_schedulers():
            return
        group = replica.optimizers[0].param_groups[0]
        wanted = defaults.default_rate(replica.weights.pretrained())
        has_default_rate = group.get("initial_lr", group["lr"]) == defaults.LEARNING_RATE
        if has_default_rate and wanted != defaults.LEARNING_RATE:
            raise ValueError(
                "Pretrained weights were loaded or thawed after the scheduler was built on the "
                f"default rate of {defaults.LEARNING_RATE}, which would destroy them. Choose a "
                f'rate, as with config={{"lr": {wanted}}}.'
            )

    def _check_schedulers(self) -> None:
        for scheduler in self._users_schedulers():
            optimizer = getattr(scheduler, "optimizer", None)
            if not hasattr(optimizer, "param_groups") or self._is_stepped(optimizer):
                continue
            raise ValueError(
                f"The scheduler {type(scheduler).__name__} belongs to another optimizer than the "
                "one that is stepped, and so has no effect. Build it on the optimizer that "
                "scheduler_creator is given, and anew if you replace that optimizer."
            )

    def _check_embeddings(self) -> None:
        for name, layer in self._replica.parts().layers.items():
            if not isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                continue
            if layer.max_norm and layer.weight.requires_grad and self._replica.kept_equal:
                raise ValueError(
                    f"{name} has max_norm, with which each worker rescales only the rows that it "
                    "looks up, so the workers' weights would drift apart. Use one worker, or "
                    "leave max_norm out and normalise the layer's output."
                )
            if layer.scale_grad_by_freq:
                warn(
                    f"{name} has scale_grad_by_freq, which counts the ids in each worker's own "
                    "batch, so the result depends on the number of workers."
                )

    def before_step(self) -> None:
        """Raise unless the default step can step all the optimizers, one after the other."""
        replica = self._replica
        if len(replica.optimizers) == 1 or not self._awaits_update:
            return
        if len(replica.models) > 1 or not replica.optimizers:
            raise ValueError(
                "The default TrainingOperator handles one optimizer, or several for one model, "
                f"and there are {len(replica.optimizers)} for {len(replica.models)}. Subclass it, "
                "override train_batch, and pass training_operator_cls."
            )
        for optimizer in replica.optimizers:
            if takes_closure(optimizer):
                raise ValueError(
                    f"{type(optimizer).__name__} searches by itself, so it must be the only one."
                )
        parts = replica.parts()
        counts = collections.Counter(map(parts.name_of, parts.stepped()))
        repeated = [name for name, count in counts.items() if count > 1]
        if repeated:
            raise ValueError(
                f"{repeated[0]} is in several optimizers, so each step would change it twice. "
                "Give each optimizer its own parameters."
            )

    def before_line_search(self, loss_terms: int) -> None:
        """Raise unless the loss of one batch can be recomputed, as a line search needs."""
        replica = self._replica
        name = type(replica.optimizers[0]).__name__
        if replica.settings.accumulate_steps > 1 or replica.scaler is not None:
            raise ValueError(
                f"{name} computes the loss of one batch several times, so it works neither with "
                'accumulate_steps nor with precision="16".'
            )
        if loss_terms > 1 and replica.world_size > 1:
            raise ValueError(f"{name} on several workers needs one loss, not one a head.")

    def before_backward(self, loss: torch.Tensor) -> None:
        """Check that the optimizers hold the parameters that the loss depends on."""
        if not self._awaits_update:
            return
        parts = self._replica.parts()
        reached = list(_parameters_of(loss))
        stepped = list(parts.stepped())
        own = (name for name in map(parts.name_of, stepped) if not str(name).startswith("loose."))
        if not any(own) and not set(map(id, stepped)) & set(map(id, reached)):
            raise ValueError(
                "The optimizer holds none of the parameters that orca trains, so nothing would be "
                "learnt. orca trains its own copy of the model: build the optimizer on the model "
                "that its creator is given, as in lambda model, config: SGD(model.parameters())."
            )
        foreign = [each for each in reached if parts.name_of(each) is None]
        if foreign and self._replica.strategy.trains_parameters_themselves:
            warn(
                f"The loss depends on a parameter of shape {tuple(foreign[0].shape)} that is in "
                "neither the model that orca trains nor an optimizer. orca trains its own copy of "
                "the model, so reach that through forward_batch; or else freeze the parameter."
            )

    def after_update(self) -> None:
        """Warn of parameters that have a gradient but are in no optimizer."""
        if not self._awaits_update:
            return
        self._awaits_update = False
        parts = self._replica.parts()
        stepped = set(map(id, parts.stepped()))
        named = parts.parameters.items() if stepped else ()
        stray = [name for name, each in named if each.grad is not None and id(each) not in stepped]
        if stray:
            more = f" and {len(stray) - 3} more" if len(stray) > 3 else ""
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
        """Count a step under a scheduler, and whether the learning rate has fallen to about 0."""
        self._steps += 1
        self._dead_steps = self._dead_steps + 1 if self._has_no_rate() else 0

    def end_epoch(self) -> None:
        """Raise if a scheduler has had no effect, and warn of what no snapshot can restore."""
        while self._watches:
            self._watches.pop().remove()
        self._check_schedulers()
        if self._dead_steps >= max(2, self._steps / 10) and self._has_no_rate():
            frequency = self._replica.settings.scheduler_step_freq
            hint = ""
            if frequency == "batch":
                hint = ' If it counts epochs, pass scheduler_step_freq="epoch".'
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
        if type(self._replica.objective.loss) is not self._loss_kind:
            warn(
                "The loss was replaced by one of another kind during fit. New workers, and an "
                "estimator that loads this run, would have the first kind again. Change it in "
                "place, or go on with a second estimator."
            )


def _kinds(components: list[Any]) -> list[type]:
    return [type(each) for each in components]


def _share_rates(first: Any, second: Any) -> bool:
    """Whether two optimizers are one, or one wraps the other, as Lookahead and SAM do."""
    if {id(group) for group in first.param_groups} & {id(group) for group in second.param_groups}:
        return True
    return any(each is first for each in vars(second).values())


def takes_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Whether an optimizer recomputes the loss within a step, as LBFGS does."""
    return _requires_closure(type(optimizer).step)


@functools.cache
def _requires_closure(step: Callable[..., Any]) -> bool:
    return "closure" in Signature.of(step).required


def _parameters_of(loss: torch.Tensor) -> Iterator[nn.Parameter]:
    """Yield the parameters that a backward pass would reach."""
    seen: set[Any] = {None}
    nodes: list[Any] = [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        if node in seen:
            continue
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter):
            yield leaf
