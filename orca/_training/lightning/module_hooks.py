"""Calls a LightningModule's hooks from orca's loop, in Lightning's order."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import torch

from orca._model.framework_hooks import FitExtent, FrameworkHooks
from orca._model.replica import Replica
from orca._parallel.collective import Collective
from orca._runtime.arguments import check_choice, suggest
from orca._runtime.log import warn
from orca._runtime.placement import Placement
from orca._training.lightning import hooks, inspection, schedules
from orca._training.lightning.accumulators import Accumulators, Changes
from orca._training.lightning.results import ResultCollection
from orca._training.lightning.trainer import STAGE_NAMES, Trainer
from orca.learn._metric_base import free_key
from orca.learn.pytorch._meters import BATCH_COUNT, NUM_SAMPLES, discarding
from orca.learn.pytorch.callbacks._runner import Runner

if TYPE_CHECKING:
    from orca._training.epoch import Epoch

# The standard keys of a Lightning checkpoint. Any other key was added by the module.
_USUAL = (
    "state_dict",
    "epoch",
    "global_step",
    "hyper_parameters",
    "optimizer_states",
    "lr_schedulers",
)


def _with_free_keys(logged: dict[str, float]) -> dict[str, float]:
    """Rename the logged values whose keys clash with orca's own statistics."""
    return {
        free_key(key, ("epoch", NUM_SAMPLES, BATCH_COUNT)): each for key, each in logged.items()
    }


class LightningHooks(FrameworkHooks):
    """Translates the events of orca's loop into calls of a LightningModule's hooks.

    The module is given its trainer and its ``log`` only on workers, so all other copies of it stay
    plain modules.
    """

    def __init__(self, module: Any, replica: Replica) -> None:
        inspection.check(module)
        self.module = module
        self._replica = replica
        self._collective: Collective = vars(replica).get("collective") or Collective(Placement())
        self.results = ResultCollection({})
        self.trainer = module.trainer = Trainer(replica, module, self.results.latest)
        hooks.call(module, "setup", "fit")
        hooks.call(module, "configure_model")
        module.trainer = None
        self.accumulators = Accumulators(module, replica.device, replica.world_size)
        self.results.metrics = self.accumulators.metrics
        self._stages = inspection.stages_named(module)
        self._set_up_for = "fit"
        # Lightning trains each layer in the mode that it finds it in.
        self._modes = self._modes_now()
        self.evaluation = "validation"
        self.outputs: Any = None
        self._fitting = False
        self._mark = None
        self._used = list[Any]()
        self._logged: dict[str, float] = {}
        # The plateau schedulers of an epoch's last step wait for its validation.
        self._postponed = False
        self._batches_done = 0
        # The current batch; this rank's rows of the epoch, and what they changed in the module.
        self.batch: Any = None
        self._rows = 0
        self._changed: Changes = {}

    @property
    def _epoch(self) -> "Epoch":
        return cast("Epoch", self._replica.current)

    def _modes_now(self) -> dict[str, bool]:
        return {name: each.training for name, each in self.module.named_modules()}

    def _resume_modes(self) -> None:
        for name, layer in self.module.named_modules():
            layer.training = self._modes.get(name, True)

    @contextlib.contextmanager
    def _in_training(self) -> Iterator[None]:
        self._resume_modes()
        self.trainer.stage = "train"
        self.results.batch = -1
        yield
        self._modes = self._modes_now()

    def set_up(self, stage: str) -> None:
        """Call ``setup`` again if it has code for this stage, or on returning to "fit"."""
        if stage in self._stages or (stage == "fit" and self._set_up_for != "fit"):
            hooks.set_up_again(self.module, stage)
            self.module.to(self._replica.device)
            self.accumulators.find_metrics()
            self._set_up_for = stage

    def expect(self, info: dict[str, Any], validates: bool) -> None:
        """Attach the trainer and ``log``, and choose ``validation_step`` or ``test_step``."""
        module = self.module
        module.trainer = self.trainer
        for each in module.modules():
            if inspection.base_of(type(each)):
                vars(each)["log"] = self.results.log
        has = {
            each: inspection.overrides(module, f"{each}_step") for each in ("validation", "test")
        }
        only_test = has["test"] and not has["validation"]
        self.evaluation = info.get("stage", "test" if only_test else "validation")
        check_choice('info["stage"]', self.evaluation, has)
        if validates and not (has[self.evaluation] or self._replica.recipe.metrics):
            raise ValueError(
                f"{type(module).__name__} has no {self.evaluation}_step, so there is nothing to "
                "evaluate. Add one, or pass metrics to the estimator."
            )

    def plan(self, span: FitExtent) -> bool:
        """Call ``configure_optimizers``, and return whether it read the length of the fit."""
        trainer = self.trainer
        module = self.module
        for name in ("training_step", "configure_optimizers"):
            if not inspection.overrides(module, name):
                raise ValueError(f"{type(module).__name__} has no {name}, so it cannot be trained.")
        trainer.span = span
        trainer.planning = True
        trainer.was_asked = False
        trainer.fitting = True
        self.set_up("fit")
        made = hooks.call(module, "configure_optimizers")
        optimizers, trainer.lr_scheduler_configs = schedules.parse(made)
        trainer.planning = False
        self._replica.adopt("optimizers", optimizers)
        self._replica.adopt("schedulers", [each.scheduler for each in trainer.lr_scheduler_configs])
        return trainer.was_asked

    def scheduler_interval(self, scheduler: Any) -> int | None:
        """Return the optimizer steps per scheduler step, or None if it steps by epoch."""
        own = next(c for c in self.trainer.lr_scheduler_configs if c.scheduler is scheduler)
        return own.frequency if own.interval == "step" else None

    def before_run(self, runner: Runner) -> None:
        """Call ``on_fit_start`` and ``on_train_start``, if this run is a fit."""
        self._runner = runner
        self._fitting = bool(runner.num_epochs)
        self.trainer.fitting = self._fitting
        if self._fitting:
            self.trainer.should_stop = False
            with self._in_training():
                hooks.call(self.module, "on_fit_start")
                hooks.call(self.module, "on_train_start")

    def after_run(self, runner: Runner) -> None:
        """Call ``on_train_end`` and ``on_fit_end``, if this run is a fit."""
        if self._fitting:
            with self._in_training():
                hooks.call(self.module, "on_train_end")
                hooks.call(self.module, "on_fit_end")
        self.trainer.stage = ""

    def before_train_epoch(self, runner: Runner) -> None:
        """Drop the logs of an unfinished epoch, and call ``on_train_epoch_start``."""
        self.results.drop_batches()
        self._postponed = False
        with self._in_training():
            hooks.call(self.module, "on_train_epoch_start")
        self.accumulators.begin()

    def _begin_batch(self, runner: Runner, training: bool) -> None:
        results = self.results
        results.batch = runner.batch_idx
        results.rows = self._replica.current.losses.context.rows
        results.training = training
        batch = self._replica.operator.as_given(runner.batch)  # type: ignore[attr-defined]
        self.batch = hooks.call(self.module, "on_after_batch_transfer", batch, 0)

    def before_train_iter(self, runner: Runner) -> None:
        """Note whether this is the last batch, and prepare to undo it if it is borrowed."""
        self._mark = self.accumulators.mark() if discarding.get() else None
        self.trainer.is_last_batch = self._epoch.item.last

    def begin_step(self) -> None:
        """Run the hooks before ``training_step``, once the user's callbacks have seen the batch."""
        self._begin_batch(self._runner, training=True)
        answer = hooks.call(self.module, "on_train_batch_start", self.batch, self._runner.batch_idx)
        if answer == -1:
            raise ValueError(
                "on_train_batch_start returned -1, and orca does not skip the rest of an epoch. To "
                "end the fit, set self.trainer.should_stop."
            )

    def before_backward(self, loss: torch.Tensor, first: bool) -> None:
        """Call ``on_before_zero_grad`` in an update's first batch, then ``on_before_backward``."""
        for optimizer in self._replica.optimizers if first else ():
            hooks.call(self.module, "on_before_zero_grad", optimizer)
        hooks.call(self.module, "on_before_backward", loss)

    def after_backward(self) -> None:
        """Call ``on_after_backward``."""
        hooks.call(self.module, "on_after_backward")

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Call ``on_before_optimizer_step``."""
        hooks.call(self.module, "on_before_optimizer_step", optimizer)

    def after_train_iter(self, runner: Runner) -> None:
        """Call ``on_train_batch_end``, and undo what a borrowed batch has accumulated."""
        hooks.call(self.module, "on_train_batch_end", self.outputs, self.batch, runner.batch_idx)
        if self._mark is not None:
            self.accumulators.undo(self._mark)
        runner.stop |= self.trainer.should_stop

    def step_schedulers(self, frequency: str, last: bool) -> None:
        """Step the schedulers that are due. At the end of an epoch, also merge the ranks' logs."""
        if frequency == "batch":
            self._batches_done = self._runner.batch_idx + 1
            self._step("step", self._batches_done, plateau=False)
            self._postponed = last
            if not last:
                self._step("step", self._batches_done, plateau=True)
            return
        self._step("epoch", self._replica.epoch + 1, plateau=False)
        self._modes = self._modes_now()
        self._rows = self._epoch.counts.rows
        self._changed = self.accumulators.changed(self._rows)
        with self.accumulators.metrics_of_all(self._collective):
            self._logged = self.results.collect(self._collective)
        self._used = self.results.take_used()

    def _step(self, interval: str, count: int, plateau: bool) -> None:
        for each in self.trainer.lr_scheduler_configs:
            due = each.interval == interval and count % each.frequency == 0
            if not due or each.reduce_on_plateau != plateau:
                continue
            value = None
            if plateau:
                value = self.results.of_this_step(str(each.monitor), self._collective)
            if value is not None or not plateau:
                hooks.call(self.module, "lr_scheduler_step", each.scheduler, value)
                continue
            lack = f"A scheduler watches {each.monitor!r}, which was not logged."
            if each.strict:
                raise ValueError(
                    f"{lack} {suggest(str(each.monitor), self.results.latest)} What "
                    "validation_step logs needs validation_data."
                )
            warn(f"{lack} It does not step.")

    def before_val_epoch(self, runner: Runner) -> None:
        """Call the hooks that begin a validation or test pass."""
        self.trainer.stage = self.evaluation
        self.results.batch = -1
        if not self._fitting:
            self.set_up(STAGE_NAMES[self.evaluation])
        self._hook("start")
        self._hook("epoch_start")
        self.accumulators.begin()

    def _hook(self, name: str, *arguments: Any) -> None:
        hooks.call(self.module, f"on_{self.evaluation}_{name}", *arguments)

    def begin_evaluating(self) -> None:
        """Run the hooks before ``validation_step``."""
        self._begin_batch(self._runner, training=False)
        self._hook("batch_start", self.batch, self._runner.batch_idx)

    def after_val_iter(self, runner: Runner) -> None:
        """Call ``on_validation_batch_end`` or ``on_test_batch_end``."""
        self._hook("batch_end", self.outputs, self.batch, runner.batch_idx)

    def end_evaluation(self, rows: int) -> dict[str, float]:
        """Call the hooks that end a validation or test pass, and return what was logged.

        Within a fit the result is empty, and ``close_epoch`` returns the logged values instead.
        """
        results = self.results
        collective = self._collective
        results.batch = -1
        results.rows = rows
        with self.accumulators.metrics_of_all(collective):
            logged = results.collect(collective)
            logged |= self._end(
                f"on_{self.evaluation}_epoch_end", self.accumulators.changed(rows), []
            )
            self._hook("end")
        self._logged |= logged
        return {} if self._fitting else _with_free_keys(logged)

    def _end(self, hook: str, changed: Changes, used: list[Any]) -> dict[str, float]:
        """Call a hook that ends a pass, and return what it logs."""
        with self.accumulators.rows_of_all(self._collective, hook, changed) as coverage:
            hooks.call(self.module, hook)
        logged = self.results.collect(self._collective, coverage.whole, coverage.partial)
        for name in coverage.partial:
            warn(
                f"{hook} reads {name}, which each worker has from its own rows alone. If it is to "
                "cover all rows, use a torchmetrics object, or keep the steps' outputs in a list."
            )
        for metric in (*used, *self.results.take_used()):
            metric.reset()
        return logged

    def close_epoch(self, stats: dict[str, Any]) -> dict[str, Any]:
        """Call ``on_train_epoch_end``, step the plateau schedulers, and return the epoch's logs."""
        results = self.results
        own = {key: each for key, each in stats.items() if key.startswith("val_")}
        results.latest |= {k: v for k, v in own.items() if isinstance(v, float)} | self._logged
        with self._in_training():
            if self._postponed:
                self._step("step", self._batches_done, plateau=True)
            results.rows = self._rows
            with self.accumulators.metrics_of_all(self._collective):
                logged = self._logged | self._end("on_train_epoch_end", self._changed, self._used)
            self._step("epoch", self._replica.epoch + 1, plateau=True)
        self._runner.stop |= self.trainer.should_stop
        return _with_free_keys(logged)

    def before_pred_epoch(self, runner: Runner) -> None:
        """Make the operator call the prediction start hooks before its next batch."""
        vars(self._replica.operator)["predicted"] = 0

    def after_pred_epoch(self, runner: Runner) -> None:
        """Call the prediction end hooks, if any batch was predicted."""
        if vars(self._replica.operator).get("predicted"):
            hooks.call(self.module, "on_predict_epoch_end")
            hooks.call(self.module, "on_predict_end")

    def _checkpoint(self) -> dict[str, Any]:
        replica = self._replica
        usual = self.module.state_dict(), replica.epoch, replica.global_step
        return dict(zip(_USUAL, (*usual, dict(self.module.hparams), [], []), strict=True))

    def extras(self) -> dict[str, Any]:
        """Return what ``on_save_checkpoint`` adds."""
        added: dict[str, Any] = {}
        if inspection.overrides(self.module, "on_save_checkpoint"):
            hooks.call(self.module, "on_save_checkpoint", added := self._checkpoint())
        return {key: each for key, each in added.items() if key not in _USUAL}

    def restore_extras(self, extras: dict[str, Any]) -> None:
        """Call ``on_load_checkpoint``."""
        if inspection.overrides(self.module, "on_load_checkpoint"):
            hooks.call(self.module, "on_load_checkpoint", self._checkpoint() | extras)

    def state(self) -> dict[str, Any]:
        """Return this rank's part of a snapshot."""
        added = self.extras()
        return {
            "logs": self.results.state(),
            "tallies": self.accumulators.state(),
            "modes": self._modes,
            "added": added,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Restore what ``state`` returned."""
        self.results.restore(state["logs"])
        self.accumulators.restore(state["tallies"])
        self._modes = state["modes"]
        # A hook that adds them may run on rank 0 alone.
        self.restore_extras(self._replica.from_first(state["added"]) | state["added"])

    def adapted(self, checkpoint: dict[str, Any]) -> Any:
        """Pass a Lightning checkpoint to ``on_load_checkpoint``, and return its weights."""
        hooks.call(self.module, "on_load_checkpoint", checkpoint)
        return checkpoint["state_dict"]
