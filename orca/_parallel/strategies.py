"""Strategies that place a model on the ranks and sum their gradients.

To add a strategy, subclass ``Strategy``, and have ``TrainingReplica`` choose it.
"""

import collections
import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from orca._parallel.collective import Collective
from orca._parallel.direct_sum import UNUSED_PARAMETERS, DirectSum
from orca._runtime.tensors import clip_gradients, has_values

_BYPASSED = (
    "This step did not call the wrapped model, so the workers cannot exchange their gradients. "
    "Call self.model(...) itself, and not self.model.module or one of its layers."
)


class Rows(NamedTuple):
    """Where a rank's rows of a split parameter begin, and the shape of the whole."""

    start: int
    shape: tuple[int, ...]


class Strategy:
    """The base class of the strategies. By itself it trains on a single rank."""

    # Whether each rank holds a part of the state, so that all must help to store it.
    splits_model = False
    # Whether the loss depends on the parameters themselves, and not on gathered copies.
    trains_parameters_themselves = True
    # Whether ``sum_gradients`` does all that ``backward`` does beside the backward pass.
    sums_after_backward = True

    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        self._weight = 1 / collective.size
        self._is_borrowed = False

    def split(self, model: nn.Module) -> None:
        """Drop the rows that other ranks hold, before the model moves to its device."""

    def rows_of(self, parameter: torch.Tensor) -> Rows | None:
        """Return which rows of a parameter this rank holds, or None if it is not split."""
        return None

    def check_optimizer(self, optimizer: Optimizer) -> None:
        """Raise if an optimizer cannot step the parameters as this strategy holds them."""

    def wrap(self, model: nn.Module) -> nn.Module:
        """Prepare a model, and return the module that training calls in its place."""
        return model

    def set_weight(self, weight: float, is_borrowed: bool = False) -> None:
        """Set the factor on this rank's gradients in the next sum, and if its batch counts."""
        self._weight = weight
        self._is_borrowed = is_borrowed

    def accumulating(self) -> contextlib.AbstractContextManager[object]:
        """Return a context for a forward and backward pass that only accumulates gradients."""
        return contextlib.nullcontext()

    def accumulate(self, loss: torch.Tensor) -> None:
        """Run a backward pass that is not the last before an update."""
        loss.backward()

    def backward(self, loss: torch.Tensor, optimizers: list[Optimizer]) -> None:
        """Run the last backward pass before an update, and sum the gradients over all ranks."""
        loss.backward()

    def sum_gradients(self, optimizers: list[Optimizer]) -> None:
        """Sum the gradients of a backward pass that has run already."""

    def before_custom_update(self, optimizer: Optimizer) -> None:
        """Finish summing the gradients, for a user's step that ran its own backward pass."""

    def clip(self, optimizers: list[Optimizer], max_norm: float) -> None:
        """Clip the gradients of these optimizers' parameters by their joint norm."""
        parameters = [each for optimizer in optimizers for each in parameters_of(optimizer)]
        clip_gradients(parameters, max_norm)

    def may_lack_gradient(self, parameter: torch.Tensor) -> bool:
        """Whether a rank may leave a parameter without a gradient."""
        return True

    def help_forward(self) -> bool:
        """Take part in another rank's forward pass, if one needs that. Return whether one did."""
        return False

    def finish_forwards(self) -> None:
        """End a pass of evaluation or prediction. All ranks call this before they communicate."""

    def close(self) -> None:
        """Undo any change to the process."""


class SummingStrategy(Strategy):
    """The base class of the strategies for several ranks.

    Subclasses sum the model's gradients. This class sums those of any other optimized parameters.
    """

    sums_after_backward = False

    def __init__(self, collective: Collective) -> None:
        super().__init__(collective)
        # The parameters whose gradients the subclass sums, by their ids.
        self._covered: dict[int, torch.Tensor] = {}
        # The ids of the optimizers whose other gradients are summed for the next update.
        self._summed_optimizers: set[int] = set()

    def may_lack_gradient(self, parameter: torch.Tensor) -> bool:
        return id(parameter) not in self._covered

    def before_custom_update(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._summed_optimizers:
            self._sum_uncovered(optimizer)
        self._summed_optimizers.discard(id(optimizer))

    def _finish_backward(self, optimizers: list[Optimizer]) -> None:
        for optimizer in optimizers:
            self._sum_uncovered(optimizer)
        self._summed_optimizers = set(map(id, optimizers))

    def _sum_uncovered(self, optimizer: Optimizer) -> None:
        """Sum the gradients that the subclass does not.

        These belong to a loss's parameters, to lazy layers, to parameters unfrozen later, and to
        the layers beside split tables.
        """
        parameters = [
            each
            for each in parameters_of(optimizer)
            if id(each) not in self._covered and each.requires_grad
        ]
        if not parameters:
            return
        gradients = [each.grad if self._weight else None for each in parameters]
        is_present = [each is not None for each in gradients]
        is_sparse = [each is not None and each.is_sparse for each in gradients]
        votes = self._collective.sum_numbers([*is_present, *is_sparse])
        by_dtype = collections.defaultdict(list)
        for index, parameter in enumerate(parameters):
            parameter.grad = None
            if votes[index]:
                gradient = gradients[index]
                dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
                by_dtype[parameter.dtype, parameter.device].append((index, dense.flatten()))
        for members in by_dtype.values():
            indices, flats = zip(*members, strict=True)
            sums = self._collective.start_sum(torch.cat(flats), self._weight).wait()
            for index, flat in zip(indices, sums.split(list(map(len, flats))), strict=True):
                parameter = parameters[index]
                total = torch.empty_like(parameter).copy_(flat.view(parameter.shape))
                parameter.grad = total.to_sparse(1) if votes[len(parameters) + index] else total


class SharedMemory(SummingStrategy):
    """Sums gradients through shared memory after the backward pass, on one CPU host.

    There communication cannot overlap the backward pass, so DDP would only add overhead. The
    results are bit for bit the same as DDP's.
    """

    sums_after_backward = True

    @staticmethod
    def suits(model: nn.Module, collective: Collective) -> bool:
        """Whether this strategy can train ``model``. All ranks must call this together."""
        if not collective.on_one_host or _awaits_shapes(model):
            return False
        layout = None
        if _is_dense_on_cpu(model):
            layout = tuple((each.shape, each.dtype) for each in _tensors_of(model))
        # If the ranks' models differ, leave them to DDP, whose error says how.
        layouts = collective.combine(layout, set)
        return None not in layouts and len(layouts) == 1

    def wrap(self, model: nn.Module) -> nn.Module:
        """Give all ranks the weights of rank 0."""
        self._collective.broadcast_(_tensors_of(model))
        self._sum = DirectSum(self._collective, model)
        self._covered |= {id(each): each for each in model.parameters()}
        return model

    def backward(self, loss: torch.Tensor, optimizers: list[Optimizer]) -> None:
        """Run the backward pass, and then sum the gradients."""
        self._sum.look(loss)
        loss.backward()
        self.sum_gradients(optimizers)

    def sum_gradients(self, optimizers: list[Optimizer]) -> None:
        """Sum the gradients of a backward pass that has run already."""
        self._sum.run(self._weight)
        self._finish_backward(optimizers)


class DataParallel(SummingStrategy):
    """Uses torch's DistributedDataParallel, with a hook that weights each rank's gradients."""

    def __init__(
        self,
        collective: Collective,
        options: dict[str, Any],
        adapt: Callable[[nn.Module], nn.Module] | None = None,
    ) -> None:
        """``options`` are DDP's keywords, and ``adapt`` makes the module that DDP wraps."""
        super().__init__(collective)
        self._options = _with_defaults(options)
        self._adapt = adapt
        self._wrapped: list[DistributedDataParallel] = []
        # The ids of the parameters that DDP allows to be unused.
        self._optional: set[int] = set()
        self._was_called = False
        self._has_summed = False

    def wrap(self, model: nn.Module) -> nn.Module:
        """Wrap a model in DDP, unless it has nothing to train or has uninitialised lazy layers."""
        if isinstance(model, DistributedDataParallel):  # The user wrapped it.
            return self._hook_into(model)
        if _awaits_shapes(model):
            self._collective.broadcast_(list(filter(has_values, model.state_dict().values())))
            return model
        if not any(each.requires_grad for each in model.parameters()):
            self._collective.broadcast_(_tensors_of(model))
            return model
        if self._adapt is not None:
            model = self._adapt(model)
        with self._collective.waiting():
            return self._hook_into(DistributedDataParallel(model, **self._options))

    def _hook_into(self, model: DistributedDataParallel) -> DistributedDataParallel:
        model.register_comm_hook(None, self._sum_bucket)
        model.register_forward_pre_hook(self._note_call)
        self._wrapped.append(model)
        trained = {id(each): each for each in model.parameters() if each.requires_grad}
        self._covered |= trained
        if model.find_unused_parameters:
            self._optional.update(trained)
        return model

    def _note_call(self, model: nn.Module, arguments: object) -> None:
        self._was_called = True

    def _sum_bucket(self, state, bucket):  # type: ignore[no-untyped-def]  # DDP checks annotations.
        self._has_summed |= bucket.is_last()
        return self._collective.start_sum(bucket.buffer(), self._weight)

    def may_lack_gradient(self, parameter: torch.Tensor) -> bool:
        """Whether DDP does not manage a parameter, or allows it to be unused."""
        return id(parameter) in self._optional or super().may_lack_gradient(parameter)

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Turn off DDP's gradient sums within the block."""
        with contextlib.ExitStack() as stack:
            for model in self._wrapped:
                stack.enter_context(model.no_sync())
            yield

    def backward(self, loss: torch.Tensor, optimizers: list[Optimizer]) -> None:
        """Run the backward pass, during which DDP sums the gradients."""
        self._has_summed = False
        loss.backward()
        if self._wrapped and not self._has_summed:
            raise RuntimeError(UNUSED_PARAMETERS if self._was_called else _BYPASSED)
        self._was_called = False
        self._finish_backward(optimizers)


class Independent(DataParallel):
    """Sums only the gradients of models that the user has wrapped in DDP."""

    def wrap(self, model: nn.Module) -> nn.Module:
        """Add the hooks to a model that is in DDP, and return any other unchanged."""
        if isinstance(model, DistributedDataParallel):
            return self._hook_into(model)
        return model

    def _sum_uncovered(self, optimizer: Optimizer) -> None:
        pass


def _with_defaults(options: dict[str, Any]) -> dict[str, Any]:
    options = {"gradient_as_bucket_view": True, **options}
    # Buffers are made equal once an epoch, which spares each forward pass a collective.
    if not {"broadcast_buffers", "forward_sync_buffers"} & set(options):
        if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters:
            options["forward_sync_buffers"] = False
        else:
            options["broadcast_buffers"] = False
    return options


def parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """Yield the parameters of all an optimizer's groups."""
    for group in optimizer.param_groups:
        yield from group["params"]


def _tensors_of(model: nn.Module) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()]


def _awaits_shapes(model: nn.Module) -> bool:
    return any(
        isinstance(layer, LazyModuleMixin) and layer.has_uninitialized_params()
        for layer in model.modules()
    )


def _is_dense_on_cpu(model: nn.Module) -> bool:
    if isinstance(model, DistributedDataParallel):
        return False
    if hasattr(model, "_ddp_params_and_buffers_to_ignore"):
        return False
    if any(getattr(layer, "sparse", False) is True for layer in model.modules()):
        return False
    return all(
        type(each) is nn.Parameter and each.is_cpu and not each.is_sparse
        for each in model.parameters()
    )
