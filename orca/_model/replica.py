"""Builds one copy of the user's components from a recipe. ``orca._training`` extends it."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from orca._arrow.encoding.encoding import Encoding
from orca._batches import calling, mistakes
from orca._batches.binding import Rules
from orca._batches.calling import Traits
from orca._batches.device import Uploads
from orca._batches.schema import Schema
from orca._model import creators, optimizer_settings, scores, structure, tuning
from orca._model.catching_up import CatchingUp
from orca._model.defaults import DefaultCrossEntropyLoss, DefaultLoss, adamw
from orca._model.framework_hooks import ForwardRedirect, FrameworkHooks
from orca._model.frozen_weight_cache import FrozenWeightCache
from orca._model.instances import as_list, copy_together
from orca._model.losses import BatchContext, Loss
from orca._model.objective import Objective
from orca._model.parts import Parts
from orca._model.replica_state import Entry, Optimization, Progress, Stateful, Weights, on_cpu
from orca._model.settings import Recipe, Settings
from orca._model.untracked_state import UntrackedState
from orca._parallel.single_rank import as_only_rank
from orca._parallel.split_tables import large_tables
from orca._parallel.strategies import Rows
from orca._runtime import randomness
from orca.learn import _losses
from orca.learn._heads import Heads
from orca.learn.pytorch._meters import Timers
from orca.learn.pytorch._operator import Overrides, Pass, TrainingOperator

CPU = torch.device("cpu")
T = TypeVar("T")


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
        self.progress = Progress()
        self.weights = Weights(self.parts, self.rows_of)
        self.optimization = Optimization(self.parts, self.rows_of)
        self._catching_up = CatchingUp(self.parts, self.progress)
        if recipe.schedules_by_steps:
            self.optimization.defer("schedulers")
        # Whether a classifier gives probabilities, once a training batch has shown that.
        self._probabilities: bool | None = None
        self.framework: FrameworkHooks | None = None
        self.frozen_weights = FrozenWeightCache(self.parts)
        self.loaders: dict[str, Any] = {}
        self.criterion: Any = None
        self.objective = Objective(None, self._in_batch)
        self._running: RunningPass | None = None
        self._has_checked_scores = False
        # The schema that the current batch follows.
        self.applied: Schema | None = None
        self.traits = Traits.of([])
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
        self.progress.creation = {**randomness.capture(), "cuda": None} if start is None else start
        with randomness.seeded(start):
            given = {"model": recipe.model}
            if trainable:
                given |= {"optimizer": recipe.optimizer, "loss": recipe.loss}
            given |= copy_together(given)
            optimizer = given.get("optimizer")
            loss = given.get("loss")
            with self._creating_model():
                model = creators.make_model(given["model"], config)
            framework_for = getattr(recipe.operator, "_framework_for", None)
            if framework_for is not None:
                self.framework = framework_for(model, self)
            if self.framework:
                self.optimization.defer("optimizers", "schedulers")
            unsplit = {}
            if self.settings.sharding:  # Once split, its layers depend on the number of workers.
                unsplit = {"model": structure.describe(as_list(model), [], [], None)["model"]}
            self.adopt("models", model)
            if optimizer is not None:
                optimizer = creators.make_optimizer(optimizer, model, config)
                self.adopt("optimizers", optimizer)
                if recipe.optimizer is adamw:
                    self._catching_up.act_on(optimizer)
                self._scheduled = optimizer, config
                if recipe.scheduler is not None and not recipe.schedules_by_steps:
                    self.schedule()
            if trainable:
                if not isinstance(loss, nn.Module):  # An instance was copied above.
                    loss = creators.make_loss(loss, config)
                self.adopt("criterion", loss)
            self.operator = recipe.operator(config, self)
            self.operator.setup(config)
            self.overrides = Overrides.of(self.operator)
            # Without a seed, a torch.manual_seed in the user's own code fixes the run.
            seed = self.settings.seed
            self.progress.seed = int(torch.randint(2**62, ())) if seed is None else seed
        if not self.models:
            raise ValueError(
                "There is no model. Pass model=, or call self.register in the operator's setup."
            )
        self.untracked_state = UntrackedState(self.parts, self.device)
        if trainable:
            self.weights.find_pretrained()
        if self.optimizers:
            self.optimization.record_settings()
        if recipe.schedules_by_steps:
            self.first_groups = [list(map(_rates, each.param_groups)) for each in self.optimizers]
        # What the creators made, before any checkpoint or training changes it.
        self.structure = structure.describe(
            self.modules, self.optimizers, self.schedulers, self.objective.loss
        )
        self.structure |= unsplit
        return self

    def _creating_model(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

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

    def close(self) -> None:
        """Free the operator. Under the cycle collector, its open files would lose buffered data."""
        del self.operator

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """The optimizers that are built."""
        return self.optimization.optimizers

    @property
    def schedulers(self) -> list[Any]:
        """The schedulers that are built."""
        return self.optimization.schedulers

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return self.progress.epoch

    @property
    def global_step(self) -> int:
        """The number of optimizer steps so far."""
        return self.progress.global_step

    @property
    def seed(self) -> int:
        """The seed from which the run's random streams follow."""
        return self.progress.seed

    @property
    def schema(self) -> Schema:
        """The settled schema."""
        return self.progress.schema

    def register_loader(self, role: str, loader: Any) -> None:
        """Keep the data that the operator registered for training or for validation."""
        self.loaders[role] = loader

    def set_progress(self, epoch: int, global_step: int) -> None:
        """Set how many epochs and optimizer steps the weights have been trained for."""
        self.progress.epoch = epoch
        self.progress.global_step = global_step

    def count_step(self) -> None:
        """Count an optimizer step."""
        self.progress.global_step += 1

    def count_epoch(self) -> None:
        """Count a finished epoch."""
        self.progress.epoch += 1

    def settle(self, schema: Schema) -> None:
        """Set the schema that later calls and snapshots use."""
        self.progress.schema = schema

    def encode_with(self, encoding: Encoding) -> None:
        """Have raw rows encoded by this encoding, whichever one the models were built for."""
        self.recipe = dataclasses.replace(self.recipe, encoding=encoding)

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
        creators.require(schedulers, object, "scheduler creator", "step")
        self.adopt("schedulers", schedulers)

    def rate(self) -> Any:
        """Return the learning rate of the first optimizer's first group, if there is one."""
        rate = self.optimizers[0].param_groups[0].get("lr") if self.optimizers else None
        return rate.clone() if isinstance(rate, torch.Tensor) else rate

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
        container = type(parts) if isinstance(parts, list | tuple) else None
        if kind == "models":
            items = [each if each in self.models else self._prepare(each) for each in items]
            self.models = items
            self.container = container
            self.traits = Traits.of(list(map(unwrap, items)))
        else:
            self.optimization.replace(kind, items)
        if kind == "optimizers":
            for optimizer in items:
                if self.settings.fuse_optimizer:
                    tuning.fuse(optimizer)
                # The state of an optimizer instance was made on the CPU.
                if self.on_gpu and optimizer.state:
                    tuning.load_optimizer(optimizer, optimizer.state_dict())
        if container is not None:
            return container(items)
        return items[0] if items else None

    def _prepare(self, model: nn.Module) -> nn.Module:
        creators.require(model, nn.Module, "operator's model")
        if isinstance(model, DistributedDataParallel):
            return self.distribute(model)
        for parent in list(model.modules()):  # It may be built around one that is wrapped already.
            for name, child in parent.named_children():
                if unwrap(child) is not child:
                    parent.register_module(name, unwrap(child))
        self.split(model)
        model.to(self.device)
        if self.on_gpu:
            mistakes.guard_embeddings(model)
        if self._mixed and self.overrides.anything:
            self._mixed.hook_into(model)
        if self.settings.compile:
            model.compile()  # In place, so the names in its state dict stay the same.
        return self.distribute(model)

    def split(self, model: nn.Module) -> None:
        """Drop the parts of a model that other ranks hold. A single process keeps all."""
        if self.settings.sharding == "embeddings":  # The optimizer's kind depends on this.
            for table in large_tables(model).values():
                table.sparse = True

    def rows_of(self, parameter: torch.Tensor) -> Rows | None:
        """Return which rows of a parameter this rank holds, or None if it is not split."""
        return None

    def stored(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return a state with stored tensors for its split ones. All ranks call this together."""
        return state

    def finish_forwards(self) -> None:
        """End a pass of evaluation or prediction. All ranks call this before they communicate."""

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
        if self.settings.compile and not torch.compiler.is_compiling():
            if self._awaits_scores():  # Compiling hides the last operation.
                call = torch.compiler.set_stance("force_eager")(call)
            call = tuning.noticing_changes(call)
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
        use_models_loss = False
        if self.recipe.task is not None:
            self._inspect_scores(output, target)
            labels = self.applied.labels if self.applied else None
            model_gets_labels = bool(labels and labels.basis and labels.basis.keywords)
            use_models_loss = model_gets_labels and isinstance(objective.loss, DefaultLoss)
            is_default = isinstance(objective.loss, DefaultCrossEntropyLoss)
            if is_default and self.gives_probabilities and not use_models_loss:
                output = scores.as_logits(output, target)
        return objective.compute(output, target, context, self.from_all, use_models_loss)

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
        if torch.compiler.is_compiling():  # The step is compiled only after its first batch.
            return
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

    def _stateful(self) -> list[Stateful]:
        """Return the parts that hold state, in the order in which they must be loaded."""
        return [
            self.progress,
            self.weights,
            Entry("drift", self.untracked_state),  # It may regroup the optimizers.
            self.optimization,
            self._catching_up,
            Entry("operator", self.operator),
        ]

    def state(self) -> dict[str, Any]:
        """Return the state that all ranks share, on the CPU. It may share the models' memory."""
        state: dict[str, Any] = {}
        for part in self._stateful():
            state |= part.state_dict()
        state = self.stored(state)
        return state if self.device == CPU else on_cpu(state)

    def load_state(self, state: dict[str, Any]) -> None:
        """Restore what ``state`` returned. Parts that either side lacks are left as they are."""
        if state.get("adapt"):  # The state comes from another run, and this replica is new.
            state = optimizer_settings.adapt(state, self.optimizers, self.schedulers)
        for part in self._stateful():
            part.load_state_dict(state)
        self.objective.load_state_dict(self.schema.loss)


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


def _rates(group: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a parameter group that schedulers change."""
    return {key: copy.copy(group[key]) for key in ("lr", "momentum", "betas") if key in group}
