"""The operator whose steps are a LightningModule's."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from orca._batches import calling
from orca._batches.calling import Keywords, Signature
from orca._model.framework_hooks import RedirectedCall
from orca._model.replica import Replica, unwrap
from orca._training.lightning import hooks, inspection, probabilities
from orca._training.lightning.module_hooks import LightningHooks
from orca._training.lightning.trainer import Trainer
from orca.learn import _broadcasts
from orca.learn.pytorch._meters import NUM_SAMPLES
from orca.learn.pytorch._operator import Info, TrainingOperator

_OF_THE_MODULE = {
    "model": "the first argument",
    "loss": "training_step",
    "optimizer": "configure_optimizers",
    "scheduler_creator": "configure_optimizers",
    "scheduler_step_freq": "configure_optimizers",
    "training_operator_cls": "the module's steps and hooks",
}


def keywords_for(module: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Translate the arguments of ``from_lightning`` into keywords for ``from_torch``.

    A module or a class is checked here. A creator's module is checked once it has been built.
    """
    for key in set(keywords) & set(_OF_THE_MODULE):
        raise TypeError(f"from_lightning takes no {key}, as that comes from {_OF_THE_MODULE[key]}.")
    if isinstance(module, torch.nn.Module | type) or not callable(module):
        inspection.check(module)
    own = {"model": module, "training_operator_cls": LightningOperator}
    return {**keywords, **own, "scheduler_step_freq": "manual"}


@functools.cache
def _takes_index(step: Callable[..., Any]) -> bool:
    signature = Signature.of(step)
    return signature.takes_args or len(signature.positional) > 2


def _call(module: Any, name: str, batch: Any, index: int) -> Any:
    step = getattr(module, name)
    if _takes_index(getattr(step, "__func__", step)):
        return hooks.call(module, name, batch, index)
    return hooks.call(module, name, batch)


class LightningOperator(TrainingOperator):
    """A ``TrainingOperator`` that runs the steps of a LightningModule.

    Exports include this operator, so ``predict_batch`` must work with the model alone.
    """

    _framework_for = LightningHooks
    _services: Replica
    # How many batches this call has predicted, and whether a step was watched for broadcasting.
    predicted = 0
    _watched = False
    # How many epochs the weights were trained for. An export has no other record of it.
    epochs = 0
    # Whether the module's setup has code for predicting.
    _sets_up_prediction = False
    # Whether a classifier predicts probabilities, or None until its first prediction shows it.
    _gives_probabilities: bool | None = False

    @property
    def _framework(self) -> LightningHooks:
        framework = self._services.framework
        assert isinstance(framework, LightningHooks)
        return framework

    def setup(self, config: dict[str, Any]) -> None:
        """Note whether prediction needs the module's ``setup``, or a check for probabilities."""
        self._sets_up_prediction = "predict" in inspection.stages_named(self._framework.module)
        if self._services.recipe.classifies:
            self._gives_probabilities = None

    def as_given(self, batch: Any) -> Any:
        """Return a batch in the form that a step expects: one dict if labels go by keyword."""
        labels = self._services.applied and self._services.applied.labels
        return dict(batch[0]) if labels and labels.basis and labels.basis.keywords else batch

    def forward_batch(self, batch: Any, batch_info: Info) -> tuple[Any, Any, Any]:
        """Run ``training_step``. In validation, give orca's metrics the predictions."""
        if not torch.is_grad_enabled():
            features, target = calling.split_batch(batch)
            return self._output(features, batch_info["batch_idx"]), target, None
        framework = self._framework
        services = self._services
        framework.begin_step()
        step = functools.partial(
            _call, framework.module, "training_step", index=batch_info["batch_idx"]
        )
        if not self._watched and (rows := services.current.losses.context.rows) > 1:
            self._watched = True
            action = functools.partial(
                _broadcasts.watched, "training_step", step, [framework.batch], rows
            )
        else:
            action = functools.partial(step, framework.batch)
        action = services.in_precision(action)  # type: ignore[assignment]
        if isinstance(self.model, DistributedDataParallel):
            result = self.model(RedirectedCall(action))
        else:
            result = action()
        outputs = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if not torch.is_tensor(loss := outputs.get("loss")) or loss.numel() != 1:
            raise TypeError(
                f"training_step must return one loss, or a dict with 'loss', not {result!r:.80}. "
                "To pass over a batch, return its loss times 0."
            )
        framework.outputs = outputs | {"loss": loss.detach() / services.settings.accumulate_steps}
        return framework.outputs, None, loss.reshape(())

    def validate(self, val_iterator: Iterable[Any], info: Info) -> Info:  # type: ignore[override]
        """Run the batches, and the hooks that end them."""
        stats = super().validate(val_iterator, info)
        return self._framework.end_evaluation(stats[NUM_SAMPLES]) | stats

    def validate_batch(self, batch: Any, batch_info: Info) -> Info:
        """Run ``validation_step`` or ``test_step``. What it logs is the result."""
        framework = self._framework
        framework.begin_evaluating()
        step = f"{framework.evaluation}_step"
        action = functools.partial(
            _call, framework.module, step, framework.batch, batch_info["batch_idx"]
        )
        framework.outputs = self._services.in_precision(action)()
        return {}

    @property
    def predicts_by_forward(self) -> bool:
        """Whether the module has no code of its own that runs for a prediction."""
        moments = "start", "epoch_start", "batch_start", "batch_end"
        names = ["predict_step", "on_after_batch_transfer"] + [f"on_predict_{m}" for m in moments]
        has_hooks = any(inspection.overrides(unwrap(self.model), each) for each in names)
        return not (has_hooks or self._sets_up_prediction)

    def predict_batch(self, batch: Sequence[Any]) -> Any:
        """Run ``predict_step`` with its hooks, or else ``forward``."""
        module: Any = unwrap(self.model)
        index = self.predicted
        self.predicted = self.predicted + 1
        if not index:
            if self._services.framework is None:
                self._services.set_progress(self.epochs, self._services.global_step)
            own = self._services.framework and self._framework.trainer
            module.trainer = own or Trainer(self._services, module, {})
            module.trainer.stage = "predict"
            module.trainer.fitting = False
            if own:
                self._framework.set_up("predict")
            elif self._sets_up_prediction:
                hooks.set_up_again(module, "predict")
            hooks.call(module, "on_predict_start")
            hooks.call(module, "on_predict_epoch_start")
        return self._output(batch, index, hooked=True)

    def _output(self, features: Sequence[Any], index: int, hooked: bool = False) -> Any:
        module: Any = unwrap(self.model)
        own = inspection.overrides(module, "predict_step")
        if inspection.overrides(module, "on_after_batch_transfer"):
            items = _items(type(module), "on_after_batch_transfer")
            made = hooks.call(
                module, "on_after_batch_transfer", _for_prediction(features, items), 0
            )
            features = made[: len(features)] if isinstance(made, list | tuple) else (made,)
        batch = _for_prediction(features, _items(type(module), "predict_step") if own else None)
        if hooked:
            hooks.call(module, "on_predict_batch_start", batch, index)
        if self._gives_probabilities is None:
            with self._uncompiled(), probabilities.Tracer() as tracer:
                output = self._predict(features, batch, index)
            self._gives_probabilities = tracer.gave_probabilities(output)
        else:
            output = self._predict(features, batch, index)
        if hooked:
            hooks.call(module, "on_predict_batch_end", output, batch, index)
        if self._gives_probabilities:
            return probabilities.as_logits(output)
        return output

    def _uncompiled(self) -> contextlib.AbstractContextManager[object]:
        if self._services.settings.compile:
            return torch.compiler.set_stance("force_eager")
        return contextlib.nullcontext()

    def _predict(self, features: Sequence[Any], batch: Any, index: int) -> Any:
        module = unwrap(self.model)
        if not inspection.overrides(module, "predict_step"):
            return super().predict_batch(features)
        with _explained(batch):
            step = functools.partial(_call, module, "predict_step", batch, index)
            return self._services.widened(self._services.in_precision(step)())

    def state_dict(self) -> dict[str, Any]:
        """Return what was logged and counted, and what the module adds to a checkpoint."""
        return {"lightning": self._framework.state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore ``state_dict``'s result, unless it comes from another kind of estimator."""
        self.epochs = self._services.epoch
        if "lightning" in state:
            self._framework.restore(state["lightning"])


_items: Callable[..., int | None] = functools.cache(inspection.items_expected)


def _for_prediction(features: Sequence[Any], items: int | None) -> Any:
    """Return the features alone, with None for the label where the step unpacks one."""
    if items == len(features) + 1:
        return (*features, None)
    if len(features) == 1 and items is None:
        return dict(features[0]) if isinstance(features[0], Keywords) else features[0]
    return tuple(features)


@contextlib.contextmanager
def _explained(batch: Any) -> Any:
    try:
        yield
    except Exception as error:
        error.add_note(
            f"predict_step was given the features as a {type(batch).__name__}, and no labels. If "
            "it begins with x, y = batch, then y is None."
        )
        raise
