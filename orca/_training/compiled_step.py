"""The default step with forward, loss and backward in one compiled graph, for ``compile=True``."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import _dynamo

from orca._model import tuning
from orca._model.losses import BatchContext, Loss
from orca._parallel.strategies import parameters_of
from orca._runtime.log import logger
from orca._runtime.tensors import has_tensor_hooks
from orca._training.checks import Checks, takes_closure
from orca._training.replica import TrainingReplica
from orca._training.step import Step, StepResult, clear_gradients
from orca._training.weighting import Accumulation, RankShare


class CompiledStep(Step):
    """Spares a small model the autograd engine, which costs more than compiling its layers gains.

    The sum over the ranks follows the graph, and the update is the optimizer's own kernel. Where
    one graph will not do, this is the usual step around a compiled model.
    """

    def __init__(self, replica: TrainingReplica, checks: Checks, profile: bool) -> None:
        super().__init__(replica, checks, profile)
        # After a break in the graph, a traced backward pass would miss the earlier parameters.
        compiled = torch.compile(self._forward_and_backward, fullgraph=True)
        self._graph = tuning.noticing_changes(compiled, trace_autograd_ops=True)
        self._has_one_graph = True
        self._script_globals = _script_globals(replica)

    @staticmethod
    def suits(replica: TrainingReplica) -> bool:
        """Whether nothing must happen between the loss and the end of the backward pass."""
        if not hasattr(_dynamo.config, "trace_autograd_ops") or replica.on_gpu:
            return False
        if _dynamo.config.disable:  # By TORCH_COMPILE_DISABLE.
            return False
        if replica.overrides.anything or replica.framework or replica.scaler:
            return False
        if replica.settings.accumulate_steps > 1 or any(map(takes_closure, replica.optimizers)):
            return False
        return replica.strategy.sums_after_backward

    def _compute_gradients(
        self, batch: Any, info: dict[str, Any], share: RankShare, accumulation: Accumulation
    ) -> StepResult:
        usual = super()._compute_gradients
        # The checks read the first batch's autograd graph, and the last batch has another size.
        # Generating code for either would take longer than it saves.
        if info["batch_idx"] == 0 or share.is_last_batch:
            with torch.compiler.set_stance(force_backend="eager"):
                return usual(batch, info, share, accumulation)
        if not self._has_one_graph or self._replica.objective.heads:
            return usual(batch, info, share, accumulation)
        parameters = [
            each for optimizer in self._replica.optimizers for each in parameters_of(optimizer)
        ]
        if any(map(has_tensor_hooks, parameters)):  # A traced backward pass would skip them.
            return usual(batch, info, share, accumulation)

        with self._timed("grad"):
            result = self._run_graph(batch, share, parameters)
        return result or usual(batch, info, share, accumulation)

    def _run_graph(
        self, batch: Any, share: RankShare, parameters: list[torch.Tensor]
    ) -> StepResult | None:
        """Compute and sum the gradients, or return None if torch cannot make one graph."""
        try:
            with _unnamed(self._script_globals):
                output, target, loss = self._graph(batch, share.context)
        except Exception as error:
            # The compiler raises errors of any type. If the fault is the model's, the usual step
            # raises it again, and explains it.
            logger.debug("Only the model is compiled, as the step is not one graph: %s", error)
            self._has_one_graph = False
            clear_gradients(self._replica.optimizers)
            return None
        _separate_gradients(parameters)
        share.weigh_after_backward(loss, parameters)
        self._replica.strategy.sum_gradients(self._replica.optimizers)
        return StepResult(output, target, loss.value)

    def _forward_and_backward(self, batch: Any, context: BatchContext) -> tuple[Any, Any, Loss]:
        output, target, loss = self.forward_and_loss(batch, context)
        assert loss is not None
        loss.value.backward()
        if isinstance(output, torch.Tensor):  # No result of the graph may need a gradient.
            output = output.detach()
        return output, target, loss.detached()


def _script_globals(replica: TrainingReplica) -> list[dict[str, Any]]:
    """Return the globals of the model's and the loss's code, if that was pickled from a script."""
    layers = [layer for model in replica.models for layer in model.modules()]
    own = vars(sys.modules["__main__"])
    found = {}
    for part in (*layers, replica.objective.loss, replica.recipe.model):
        function = inspect.unwrap(getattr(part, "forward", part))
        scope = getattr(function, "__globals__", {})
        if scope.get("__name__") == "__main__" and scope is not own:
            found[id(scope)] = scope
    return list(found.values())


@contextlib.contextmanager
def _unnamed(scopes: list[dict[str, Any]]) -> Iterator[None]:
    """Hide the name of a script's globals, or torch would seek them in the worker's own script."""
    for scope in scopes:
        scope.pop("__name__", None)
    try:
        yield
    finally:
        for scope in scopes:
            scope["__name__"] = "__main__"


def _separate_gradients(parameters: list[torch.Tensor]) -> None:
    """Give each gradient its own memory, as weighting and clipping change them in place.

    Generated code returns one tensor for equal gradients, such as those of two added biases.
    """
    seen = set()
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None or gradient.is_sparse:
            continue
        address = gradient.untyped_storage().data_ptr()
        if address in seen:
            parameter.grad = gradient.clone()
        seen.add(address)
