"""Summing the ranks' gradients: through DDP, or directly where no user's code could see DDP."""

import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from orca._parallel.collective import Collective
from orca._parallel.lookups import Lookups

_UNUSED_PARAMETERS = (
    "Some parameters got no gradient in this step, so the workers cannot exchange theirs. If the "
    'model skips a branch, pass ddp_options={"find_unused_parameters": True} to the estimator.'
)
_BYPASSED = (
    "This step did not call the wrapped model, so the workers cannot exchange their gradients. "
    "Call self.model(...) itself, and not self.model.module or one of its layers."
)
# A gradient this large is summed by itself. Smaller ones are copied together first.
_ALONE_BYTES = 256 << 10


class Exchange:
    """Each rank's gradients count by its share of the rows. Both ways give the same bits."""

    def __init__(self, collective: Collective, kept_equal: bool = True) -> None:
        self._collective, self._in_step = collective, kept_equal and collective.size > 1
        self.weight = 1 / collective.size
        self._direct: list[_DirectSum] = []
        # Whether any model is inside DDP, and whether a backward pass has summed all of one.
        self._hooked = self._summed = self._called = False
        # The parameters that DDP or a direct sum sees to, and those that DDP lets go unused.
        self._covered: dict[int, torch.Tensor] = {}
        self._optional: set[int] = set()
        # The optimizers whose others were summed for the update that comes next.
        self._others_summed: set[int] = set()

    def wrap(self, model: nn.Module, options: dict[str, Any]) -> DistributedDataParallel:
        """Return a model inside DDP."""
        options = {"gradient_as_bucket_view": True, **options}
        # Buffers are made equal once an epoch, which spares each forward pass a collective.
        if not {"broadcast_buffers", "forward_sync_buffers"} & set(options):
            new = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
            options["forward_sync_buffers" if new else "broadcast_buffers"] = False
        with self._collective.waiting():
            return self.hook_into(DistributedDataParallel(model, **options))

    def hook_into(self, model: DistributedDataParallel) -> DistributedDataParallel:
        """Have DDP sum through this exchange."""
        model.register_comm_hook(None, self._hook)
        model.register_forward_pre_hook(self._note_call)
        self._hooked = True
        trained = {id(each): each for each in model.parameters() if each.requires_grad}
        self._covered |= trained
        self._optional.update(trained if model.find_unused_parameters else ())
        return model

    def _note_call(self, model: nn.Module, args: object) -> None:
        self._called = True

    def may_lack_gradient(self, parameter: torch.Tensor) -> bool:
        """Whether a rank may leave a parameter without a gradient."""
        return id(parameter) in self._optional or id(parameter) not in self._covered

    def _hook(self, state, bucket):  # type: ignore[no-untyped-def]  # DDP checks annotations.
        self._summed |= bucket.is_last()
        return self._collective.start_sum(bucket.buffer(), self.weight)

    def take_directly(self, model: nn.Module) -> bool:
        """Have ``backward`` sum a model's gradients itself, and return whether it can.

        In shared memory nothing overlaps the backward pass, so DDP would only add its own work.
        """
        collective, parameters = self._collective, list(model.parameters())
        plain = (
            all(type(p) is nn.Parameter and p.is_cpu and not p.is_sparse for p in parameters)
            and not any(getattr(layer, "sparse", False) is True for layer in model.modules())
            and not hasattr(model, "_ddp_params_and_buffers_to_ignore")
        )
        if not collective.on_one_host:
            return False
        tensors = [*parameters, *model.buffers()]
        form = tuple((each.shape, each.dtype) for each in tensors) if plain else None
        # DDP says what is wrong if the ranks' models differ.
        if not collective.combine(form, lambda forms: None not in forms and len(set(forms)) == 1):
            return False
        collective.broadcast_(tensors)
        self._direct.append(_DirectSum(collective, model))
        self._covered |= {id(each): each for each in parameters}
        return True

    def backward(self, loss: torch.Tensor, optimizers: list[torch.optim.Optimizer]) -> None:
        """Run the backward pass that an update follows, and leave the summed gradients."""
        self._summed = False
        for each in self._direct:
            each.look(loss)
        loss.backward()
        if self._hooked and not self._summed:
            raise RuntimeError(_UNUSED_PARAMETERS if self._called else _BYPASSED)
        self._called = False
        for each in self._direct:
            each.run(self.weight)
        if self._in_step:
            for optimizer in optimizers:
                self._sum_others(optimizer)
            self._others_summed = set(map(id, optimizers))

    def before_step(self, optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
        """Finish the exchange, for a step that ran its backward pass itself."""
        if id(optimizer) not in self._others_summed:
            self._sum_others(optimizer)
        self._others_summed.discard(id(optimizer))

    def _sum_others(self, optimizer: torch.optim.Optimizer) -> None:
        """Sum the gradients that DDP cannot know: a loss's, a lazy layer's, a thawed one's."""
        others = [
            each
            for group in optimizer.param_groups
            for each in group["params"]
            if id(each) not in self._covered and each.requires_grad
        ]
        if not others:
            return
        own = [each.grad if self.weight else None for each in others]
        marks = [[each is not None for each in own], [getattr(g, "is_sparse", False) for g in own]]
        counts = self._collective.sum_numbers([*marks[0], *marks[1]])
        for index, (parameter, gradient) in enumerate(zip(others, own, strict=True)):
            parameter.grad = None
            if counts[index]:
                dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
                flat = self._collective.start_sum(dense.flatten(), self.weight).wait()
                total = torch.empty_like(parameter).copy_(flat.view(parameter.shape))
                parameter.grad = total.to_sparse(1) if counts[len(others) + index] else total


class _DirectSum:
    """Sums one model's gradients. A callback may freeze, thaw or convert parameters meanwhile."""

    def __init__(self, collective: Collective, model: nn.Module) -> None:
        self._collective, self._parameters = collective, list(model.parameters())
        tables = {each.weight: 0 for each in model.modules() if type(each) is nn.Embedding}
        large = [t for t in tables if isinstance(t, nn.Parameter) and _is_large(t)]
        self._lookups = Lookups(collective, large) if large else None
        self._forms: list[tuple[bool, torch.dtype, tuple[int, ...]]] = []
        # Where each parameter's sum goes, and the buffers that the small ones share.
        self._large: list[tuple[nn.Parameter, torch.Tensor]] = []
        self._small: list[tuple[nn.Parameter, torch.Tensor]] = []
        self._buffers: list[torch.Tensor] = []

    def look(self, loss: torch.Tensor) -> None:
        """See what the backward pass is about to do."""
        if self._lookups:
            self._lookups.look(loss)

    def _lay_out(self) -> None:
        self._large, self._small, self._buffers = [], [], []
        by_dtype = defaultdict(list)
        for parameter in filter(lambda each: each.requires_grad, self._parameters):
            if _is_large(parameter):
                self._large.append((parameter, torch.empty_like(parameter)))
            else:
                by_dtype[parameter.dtype].append(parameter)
        for dtype, members in by_dtype.items():
            sizes = [each.numel() for each in members]
            self._buffers.append(buffer := torch.empty(sum(sizes), dtype=dtype))
            for parameter, part in zip(members, buffer.split(sizes), strict=True):
                # Fused optimizers take a gradient to be laid out as its parameter is.
                strides = torch.empty_like(parameter).stride()
                self._small.append((parameter, part.as_strided(parameter.shape, strides)))

    def run(self, weight: float) -> None:
        """Replace each gradient by the weighted sum of all ranks'."""
        forms = [(each.requires_grad, each.dtype, each.stride()) for each in self._parameters]
        if forms != self._forms:
            self._forms = forms
            self._lay_out()
        sum_ = self._collective.sum_on_host
        done = self._lookups.run(weight) if self._lookups else ()
        for parameter, place in self._small:
            parameter.grad = place.copy_(_gradient(parameter))
        for buffer in self._buffers:
            sum_(buffer, weight)
        for parameter, place in self._large:
            if id(parameter) not in done:
                sum_(_gradient(parameter).reshape(-1), weight, place.view(-1))
                parameter.grad = place


def _is_large(parameter: nn.Parameter) -> bool:
    return parameter.nbytes >= _ALONE_BYTES and parameter.is_contiguous()


def _gradient(parameter: nn.Parameter) -> torch.Tensor:
    if (gradient := parameter.grad) is None:
        raise RuntimeError(_UNUSED_PARAMETERS)
    if gradient.is_sparse:
        raise RuntimeError(
            f"A parameter of shape {tuple(parameter.shape)} has a sparse gradient, which several "
            "workers can sum only for a layer that declares it. Use nn.Embedding(..., sparse=True) "
            "or nn.EmbeddingBag(..., sparse=True), or leave sparse=True out of the call."
        )
    return gradient
