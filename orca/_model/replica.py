"""Builds one copy of the user's components from a recipe. ``orca._training`` extends it."""

import collections
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from orca._arrow import nested
from orca._batches import calling, mistakes
from orca._batches.binding import Rules
from orca._batches.calling import Signature, Traits
from orca._batches.device import Uploads
from orca._batches.schema import Schema
from orca._model import optimizer_settings, pretrained, scores, structure, tuning
from orca._model.defaults import DefaultCrossEntropyLoss, DefaultLoss
from orca._model.framework_hooks import ForwardRedirect, FrameworkHooks
from orca._model.frozen_weight_cache import FrozenWeightCache
from orca._model.instances import as_list, copy_together, is_instance
from orca._model.losses import BatchContext, Loss
from orca._model.objective import Objective
from orca._model.parts import Parts
from orca._model.settings import Recipe, Settings
from orca._model.untracked_state import UntrackedState
from orca._model.weights import load_weights
from orca._parallel.single_rank import as_only_rank
from orca._runtime import randomness
from orca.learn import _losses
from orca.learn._heads import Heads
from orca.learn.pytorch._meters import Timers
from orca.learn.pytorch._operator import Overrides, Pass, TrainingOperator

CPU = torch.device("cpu")
T = TypeVar("T")
_CONFIG_NAMES = ("config", "cfg", "conf", "_")
_TARGET_NAMES = ("target", "targets", "y", "y_true", "label", "labels")


def unwrap(model: nn.Module) -> nn.Module:
    """Return a model without DDP around it."""
    if isinstance(model, DistributedDataParallel | ForwardRedirect):
        return unwrap(model.module)
    return model


class _BatchLosses(Protocol):
    context: BatchContext

    def weigh_gradient(self, loss: Loss) -> None: ...


class RunningPass(Pass, Protocol):
    """The interface that a replica needs of a running pass of training or validation."""

    @property
    def losses(self) -> _BatchLosses:
        """The object that receives the losses of the current batch."""


class Replica:
    """The models, optimizers, schedulers, loss and operator of one process."""

    rank = 0
    local_rank = 0
    world_size = 1

    def __init__(self, recipe: Recipe, settings: Settings, device: torch.device = CPU) -> None:
        self.recipe = recipe
        self.settings = settings
        self.device = device
        self.precision = settings.precision
        self.use_tqdm = bool(settings.use_tqdm)
        self.overrides = recipe.overrides
        self._mixed = None
        if self.precision != "32":
            self._mixed = tuning.MixedPrecision(device, self.precision)
        self.upload = Uploads(device)
        self.timers = Timers()
        self.models: list[nn.Module] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.schedulers: list[Any] = []
        # Loaded states of optimizers and schedulers that only the next fit will build.
        self._unbuilt: dict[str, list[Any]] = {"optimizers": [], "schedulers": []}
        # The settings that the run's optimizers and schedulers had before their first step.
        self.built_with: dict[str, Any] | None = None
        # The names of the weights that were pretrained when the run began.
        self.pretrained: set[str] = set()
        # Whether a classifier gives probabilities, once a training batch has shown that.
        self._probabilities: bool | None = None
        self.framework: FrameworkHooks | None = None
        self.frozen_weights = FrozenWeightCache(self.parts)
        self.loaders: dict[str, Any] = {}
        self.criterion: Any = None
        self.objective = Objective(None, self._in_batch)
        self._running: RunningPass | None = None
        self._has_checked_scores = False
        # The settled schema, and the one that the current batch follows.
        self.schema = Schema()
        self.applied: Schema | None = None
        self.traits = Traits.of([])
        self.epoch = self.global_step = 0
        # The list or tuple type in which get_model returns the models, or None for one module.
        self.container: type | None = None

    def build(self, *, trainable: bool = True, creation: randomness.Start | None = None) -> Self:
        """Run the creators and the operator's ``setup``.

        ``creation`` replays the random numbers of an earlier build.
        """
        recipe = self.recipe
        config = recipe.creators_config()
        trainable = trainable or self.overrides.anything
        start = self.settings.seed if creation is None else creation
        self.creation = {**randomness.capture(), "cuda": None} if start is None else start
        with randomness.seeded(start):
            given = {"model": recipe.model}
            given |= {"optimizer": recipe.optimizer, "loss": recipe.loss} if trainable else {}
            given |= copy_together(given)
            model, optimizer, loss = map(given.get, ("model", "optimizer", "loss"))
            if model is not None and not is_instance(model, nn.Module):
                model = model(config)
                _require(model, nn.Module, "model creator")
            if takes_over := getattr(recipe.operator, "_framework_for", None):
                self.framework = takes_over(model, self)
            self.adopt("models", model)
            if optimizer is not None:
                if not is_instance(optimizer, torch.optim.Optimizer):
                    optimizer = optimizer(model, config)
                    _require(optimizer, object, "optimizer creator", "param_groups")
                self.adopt("optimizers", optimizer)
                self._scheduled = optimizer, config
                if recipe.scheduler is not None and not recipe.schedules_by_steps:
                    self.schedule()
            if trainable:
                own = isinstance(loss, nn.Module)
                self.adopt("criterion", loss if own else make_loss(loss, config))
            self.operator = recipe.operator(config, self)
            self.operator.setup(config)
            self.overrides = Overrides.of(self.operator)
            # Without a seed, a torch.manual_seed in the user's own code fixes the run.
            seed = self.settings.seed
            self.seed = int(torch.randint(2**62, ())) if seed is None else seed
        if not self.models:
            raise ValueError(
                "There is no model. Pass model=, or call self.register in the operator's setup."
            )
        self.untracked_state = UntrackedState(self.parts)
        if trainable:
            self.pretrained = pretrained.find(self.parts())
        if self.optimizers:
            self.record_optimizer_settings()
        if recipe.schedules_by_steps:
            self.first_groups = [list(map(_rates, each.param_groups)) for each in self.optimizers]
        # What the creators made, before any checkpoint or training changes it.
        self.structure = structure.describe(
            self.modules, self.optimizers, self.schedulers, self.objective.loss
        )
        return self

    @classmethod
    def of_exported(
        cls, recipe: Recipe, settings: Settings, device: torch.device, parts: dict[str, Any]
    ) -> Self:
        """Return a replica that wraps the already built parts of an exported model."""
        replica = cls(recipe, settings, device)
        replica.adopt("models", parts["model"])
        replica.adopt("criterion", parts.get("loss"))
        replica.operator = parts.get("operator") or object.__new__(recipe.operator)
        TrainingOperator.__init__(replica.operator, parts.get("operator_config", {}), replica)
        return replica

    def record_optimizer_settings(self) -> None:
        """Note the settings of optimizers and schedulers that have not yet stepped."""
        self.built_with = optimizer_settings.record(self.optimizers, self.schedulers)

    def set_progress(self, epoch: int, global_step: int) -> None:
        """Set how many epochs and optimizer steps the weights have been trained for."""
        self.epoch = epoch
        self.global_step = global_step

    def count_step(self) -> None:
        """Count an optimizer step."""
        self.global_step += 1

    def count_epoch(self) -> None:
        """Count a finished epoch."""
        self.epoch += 1

    def settle(self, schema: Schema) -> None:
        """Set the schema that later calls and snapshots use."""
        self.schema = schema

    def follow(self, schema: Schema | None) -> None:
        """Set the schema of the coming batches. Batches from a data creator have none."""
        self.applied = schema

    @contextlib.contextmanager
    def running(self, batches: RunningPass) -> Iterator[None]:
        """Make a pass the current one, to which the operator and the criterion report."""
        self._running = batches
        self._has_checked_scores = False
        try:
            yield
        finally:
            self._running = None

    @property
    def current(self) -> RunningPass:
        """The pass that is running."""
        if self._running is None:
            raise RuntimeError("An operator can take batches only within fit or evaluate.")
        return self._running

    def schedule(self, *total: int, **named: int) -> None:
        """Call the scheduler creator, and replace the schedulers with its result."""
        schedulers = self.recipe.scheduler(*self._scheduled, *total, **named)
        _require(schedulers, object, "scheduler creator", "step")
        self.adopt("schedulers", schedulers)

    def rate(self) -> Any:
        """Return the learning rate of the first optimizer's first group, if there is one."""
        rate = self.optimizers[0].param_groups[0].get("lr") if self.optimizers else None
        return rate.clone() if isinstance(rate, torch.Tensor) else rate

    def pretrained_weights(self) -> list[torch.Tensor]:
        """Return the weights that were pretrained when the run began, frozen or not."""
        return [each for name, each in self.parts().parameters.items() if name in self.pretrained]

    def parts(self) -> Parts:
        """Return the layers and the tensors as they are now."""
        return Parts(self.modules, self.objective.loss, self.optimizers)

    @property
    def modules(self) -> list[nn.Module]:
        """The models without their wrappers."""
        return [unwrap(model) for model in self.models]

    def adopt(self, kind: str, parts: Any) -> Any:
        """Register models, optimizers, schedulers or a criterion, and return them prepared."""
        if kind == "criterion":
            criterion = _losses.as_module(parts)
            if isinstance(parts, Mapping | nn.ModuleDict):
                criterion = Heads({key: _losses.as_module(each) for key, each in parts.items()})
            if isinstance(criterion, nn.Module):
                criterion.to(self.device)
            splits_batches = self.world_size * self.settings.accumulate_steps > 1
            self.objective = Objective(criterion, self._in_batch, splits_batches)
            self.criterion = self.objective.criterion
            return self.criterion
        items = as_list(parts)
        several = type(parts) if isinstance(parts, list | tuple) else None
        if kind == "models":
            items = [each if each in self.models else self._prepare(each) for each in items]
            self.container = several
            self.traits = Traits.of(list(map(unwrap, items)))
        elif kind == "optimizers":
            for optimizer in items:
                if self.settings.fuse_optimizer:
                    tuning.fuse(optimizer)
                # The state of an optimizer instance was made on the CPU.
                if self.on_gpu and optimizer.state:
                    tuning.load_optimizer(optimizer, optimizer.state_dict())
        setattr(self, kind, items)
        if kind in self._unbuilt:
            self._unbuilt[kind] = []
        return several(items) if several else next(iter(items), None)

    def _prepare(self, model: nn.Module) -> nn.Module:
        _require(model, nn.Module, "operator's model")
        if isinstance(model, DistributedDataParallel):
            return self.distribute(model)
        for parent in list(model.modules()):  # It may be built around one that is wrapped already.
            for name, child in parent.named_children():
                setattr(parent, name, unwrap(child))
        model.to(self.device)
        if self._mixed and self.overrides.anything:
            self._mixed.hook_into(model)
        if self.settings.compile:
            model.compile()  # In place, so the names in its state dict stay the same.
        return self.distribute(model)

    def distribute(self, model: nn.Module) -> nn.Module:
        """Wrap a model for training with other ranks. A single process needs no wrapper."""
        return model

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0."""

    def from_all(self, value: T) -> list[T]:
        """Return all ranks' values on every rank."""
        return [value]

    def from_first(self, value: T) -> T:
        """Return rank 0's value on every rank."""
        return value

    @property
    def rules(self) -> Rules:
        """The rules by which columns are converted for this replica."""
        recipe = self.recipe
        settings = self.settings
        ignored = _losses.ignored_class(self.criterion)
        return Rules(
            self.traits,
            self.objective.label_kind,
            -100 if ignored is None else ignored,
            settings.dtypes,
            settings.handle_invalid,
            recipe.preprocess,
            recipe.preprocess_labels,
            strict=not self.overrides.anything,
            has_metrics=bool(recipe.metrics),
            encoding=recipe.encoding,
            task=recipe.task,
            by_length=settings.group_by_length,
            by_heads=bool(self.objective.heads),
        )

    def forward(self, features: Any, method: str) -> Any:
        """Return the only model's output for a batch's features, or explain its failure."""
        if len(self.models) != 1:
            raise ValueError(
                f"The default TrainingOperator handles one model, and there are {len(self.models)}"
                f". Subclass it, override train_batch and {method}, and pass training_operator_cls."
            )
        call = calling.bound(self.models[0], self.traits.signature, features)
        if self.settings.compile and self._awaits_scores():  # Compiling hides the last operation.
            call = torch.compiler.set_stance("force_eager")(call)
        try:
            return self.widened(self.in_precision(call)())
        except Exception as error:
            with contextlib.suppress(Exception):  # The model's own error is the one to report.
                mistakes.explain(error, self.modules[0], features, self.applied)
            raise

    def in_precision(self, forward: Callable[[], Any]) -> Callable[[], Any]:
        """Return ``forward`` wrapped to run in the estimator's precision."""
        return self._mixed.around(forward) if self._mixed else forward

    def widened(self, output: Any) -> Any:
        """Return a model's output with its mixed-precision tensors cast to float32."""
        return self._mixed.widened(output) if self._mixed else output

    def compute_loss(self, output: Any, target: Any, context: BatchContext) -> Loss | None:
        """Return the loss of a batch, with its denominators on this rank."""
        objective = self.objective
        own = False
        if self.recipe.task is not None:
            self._inspect_scores(output, target)
            labels = self.applied.labels if self.applied else None
            model_gets_labels = bool(labels and labels.basis and labels.basis.keywords)
            own = model_gets_labels and isinstance(objective.loss, DefaultLoss)
            is_default = isinstance(objective.loss, DefaultCrossEntropyLoss)
            if is_default and self.gives_probabilities and not own:
                output = scores.as_logits(output, target)
        return objective.compute(output, target, context, self.from_all, own)

    def loss(self, output: Any, target: Any) -> torch.Tensor | None:
        """Return the scalar loss of a batch to an operator, weighted as ``criterion`` does."""
        return self._in_batch(functools.partial(self.compute_loss, output, target))

    def _in_batch(self, compute: Callable[[BatchContext], Loss | None]) -> torch.Tensor | None:
        losses = None if self._running is None else self._running.losses
        loss = compute(BatchContext() if losses is None else losses.context)
        if loss is None:
            return None
        if losses is not None:
            losses.weigh_gradient(loss)
        return loss.value

    def _inspect_scores(self, output: Any, target: Any) -> None:
        """Check a classifier's scores on its first batch, and detect if they are probabilities."""
        if not self._has_checked_scores:
            task = self.recipe.task
            if task is not None and task.classifies and not self.overrides.output:
                scores.check(task, output, target, self.objective.loss)
            self._has_checked_scores = True
        if self._awaits_scores():
            loss = self.objective.loss
            before = self.schema.probabilities
            self._probabilities = scores.gives_probabilities(output, target, loss, before)

    def _awaits_scores(self) -> bool:
        """Whether this is a classifier's first training batch."""
        return self._probabilities is None and self.recipe.classifies and torch.is_grad_enabled()

    @property
    def gives_probabilities(self) -> bool:
        """Whether a classifier's scores are probabilities, and not logits."""
        if not self.recipe.classifies:
            return False
        if self._probabilities is not None:
            return self._probabilities
        if isinstance(self.objective.loss, DefaultCrossEntropyLoss):
            return self.schema.probabilities
        takes_logits = _losses.takes_logits(self.objective.loss)
        return self.schema.probabilities if takes_logits is None else not takes_logits

    def set_training(self, training: bool) -> None:
        """Put the models in training or evaluation mode."""
        self.untracked_state.set_training(self.models, training)

    @property
    def on_gpu(self) -> bool:
        """Whether the replica is on a GPU, where reading a value means waiting for the device."""
        return self.device != CPU

    def state(self) -> dict[str, Any]:
        """Return the state that all ranks share, on the CPU. It may share the models' memory."""
        state = {
            "epoch": self.epoch,
            "global_step": self.global_step,
            "seed": self.seed,
            "creation": self.creation,
            "drift": self.untracked_state.state(),
            "schema": self.schema.to_state(),
            "models": [module.state_dict() for module in self.modules],
            **self.optimization_state(),
            "built_with": self.built_with,
            "pretrained": sorted(self.pretrained),
            "operator": self.operator.state_dict(),
        }
        return state if self.device == CPU else on_cpu(state)

    def optimization_state(self) -> dict[str, list[Any]]:
        """Return the states of the optimizers and the schedulers, also of those not yet built."""
        states = {
            kind: [each.state_dict() for each in getattr(self, kind)] for kind in self._unbuilt
        }
        if self.framework and self.optimizers:  # The next fit's may be built with other groups.
            pairs = zip(
                states["optimizers"], map(self.parts().layout, self.optimizers), strict=True
            )
            states["optimizers"] = [{**state, "layout": layout} for state, layout in pairs]
        return {kind: states[kind] or waiting for kind, waiting in self._unbuilt.items()}

    def load_state(self, state: dict[str, Any]) -> None:
        """Restore what ``state`` returned. Parts that either side lacks are left as they are."""
        if state.get("adapt"):  # The state comes from another run, and this replica is new.
            state = optimizer_settings.adapt(state, self.optimizers, self.schedulers)
        self.epoch = state["epoch"]
        self.global_step = state["global_step"]
        self.seed = self.seed if state["seed"] is None else state["seed"]
        self.schema = Schema.from_state(state["schema"])
        if state.get("adapt"):  # The other run may have had another loss.
            self.schema = dataclasses.replace(self.schema, loss=None)
        self.objective.load_state_dict(self.schema.loss)
        for module, saved in zip(self.modules, state["models"], strict=True):
            load_weights(module, saved)
        if "pretrained" in state:
            self.pretrained |= set(state["pretrained"])
        else:  # These weights were trained elsewhere.
            self.pretrained |= pretrained.find(self.parts())
        if state["optimizers"] and state.get("built_with"):
            self.built_with = state["built_with"]
        if state["drift"]:
            self.untracked_state.load(state["drift"], self.device)
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=False):
            tuning.load_optimizer(optimizer, saved)
        for scheduler, saved in zip(self.schedulers, state["schedulers"], strict=False):
            scheduler.load_state_dict(copy.deepcopy(saved))  # CyclicLR takes entries out of it.
        for kind in self._unbuilt:
            later = self.framework or (kind == "schedulers" and self.recipe.schedules_by_steps)
            self._unbuilt[kind] = state[kind] if later and not getattr(self, kind) else []
        if state["operator"]:
            self.operator.load_state_dict(state["operator"])


def build_alone(
    recipe: Recipe,
    settings: Settings,
    device: torch.device,
    trainable: bool,
    state: dict[str, Any] | None = None,
) -> Replica:
    """Build a replica outside any process group, replaying the build that ``state`` records."""
    with as_only_rank():
        creation = state["creation"] if state else None
        return Replica(recipe, settings, device).build(trainable=trainable, creation=creation)


def on_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """Return nested state with its tensors on the CPU."""
    moved = nested.apply(lambda leaf: leaf.cpu() if torch.is_tensor(leaf) else leaf, state)
    for new, old in zip(moved.get("models", ()), state.get("models", ()), strict=True):
        if isinstance(old, collections.OrderedDict):
            vars(new).update(vars(old))  # The versions of the layers.
    return moved


def _rates(group: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a parameter group that schedulers change."""
    return {key: copy.copy(group[key]) for key in ("lr", "momentum", "betas") if key in group}


def _require(made: Any, kind: type, source: str, attribute: str = "forward") -> None:
    parts = as_list(made)
    if not parts or not all(isinstance(p, kind) and hasattr(p, attribute) for p in parts):
        raise TypeError(
            f"The {source} gave {made!r:.80}. It must return one, or a list or tuple of several."
        )


def make_loss(loss: Any, config: dict[str, Any]) -> Any:
    """Return the criterion for an instance, a class, ``f(config)`` or ``f(output, target)``."""
    if isinstance(loss, nn.Module):
        return copy_together({"loss": loss})["loss"]
    if isinstance(loss, Mapping):
        return {head: make_loss(each, config) for head, each in loss.items()}
    if loss is None or _losses.as_module(loss) is not loss:
        return loss
    signature = Signature.of(loss)
    if isinstance(loss.func if isinstance(loss, functools.partial) else loss, type):
        return loss(config) if len(signature.required) == 1 else loss()
    if len(signature.required) != 1 and not (signature.accepts(1) and not signature.accepts(2)):
        return loss
    if len(signature.positional) < 2 or signature.positional[0] in _CONFIG_NAMES:
        return loss(config)
    # The second parameter has a default, so this may be a loss or a creator. Call it to see: only a
    # creator returns a callable.
    if signature.positional[1] not in _TARGET_NAMES:
        with contextlib.suppress(AttributeError, KeyError, TypeError):
            if callable(made := loss(config)):
                return made
    return loss
