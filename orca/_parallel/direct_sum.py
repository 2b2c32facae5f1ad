"""Sums one model's gradients through the memory that the ranks of a host share."""

from collections import defaultdict

import torch
from torch import nn

from orca._parallel.collective import Collective
from orca._parallel.lookups import Lookups

UNUSED_PARAMETERS = (
    "Some parameters got no gradient in this step, so the workers cannot exchange theirs. If the "
    'model skips a branch, pass ddp_options={"find_unused_parameters": True} to the estimator.'
)
# A gradient this large is summed by itself. Smaller ones are copied together first.
_ALONE_BYTES = 256 << 10


class DirectSum:
    """Sums one model's gradients over the ranks of a host.

    A callback may freeze, unfreeze or convert parameters between steps.
    """

    def __init__(self, collective: Collective, model: nn.Module) -> None:
        self._collective = collective
        self._parameters = list(model.parameters())
        tables = {each.weight: 0 for each in model.modules() if type(each) is nn.Embedding}
        large = [t for t in tables if isinstance(t, nn.Parameter) and _is_large(t)]
        self._lookups = Lookups(collective, large) if large else None
        self._forms: list[tuple[bool, torch.dtype, tuple[int, ...]]] = []
        # Where each parameter's sum goes, and the buffers that the small ones share.
        self._large: list[tuple[nn.Parameter, torch.Tensor]] = []
        self._small: list[tuple[nn.Parameter, torch.Tensor]] = []
        self._buffers: list[torch.Tensor] = []

    def look(self, loss: torch.Tensor) -> None:
        """Before the backward pass, record which rows of large embedding tables were looked up."""
        if self._lookups:
            self._lookups.look(loss)

    def _lay_out(self) -> None:
        """Allocate the buffers that receive the summed gradients."""
        self._large = []
        self._small = []
        self._buffers = []
        by_dtype = defaultdict(list)
        for parameter in filter(lambda each: each.requires_grad, self._parameters):
            if _is_large(parameter):
                self._large.append((parameter, torch.empty_like(parameter)))
            else:
                by_dtype[parameter.dtype].append(parameter)
        for dtype, members in by_dtype.items():
            sizes = [each.numel() for each in members]
            buffer = torch.empty(sum(sizes), dtype=dtype)
            self._buffers.append(buffer)
            for parameter, part in zip(members, buffer.split(sizes), strict=True):
                # Fused optimizers assume that a gradient has its parameter's strides.
                strides = torch.empty_like(parameter).stride()
                self._small.append((parameter, part.as_strided(parameter.shape, strides)))

    def run(self, weight: float) -> None:
        """Replace each gradient by its weighted sum over all ranks."""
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
        raise RuntimeError(UNUSED_PARAMETERS)
    if gradient.is_sparse:
        raise RuntimeError(
            f"A parameter of shape {tuple(parameter.shape)} has a sparse gradient, which several "
            "workers can sum only for a layer that declares it. Use nn.Embedding(..., sparse=True) "
            "or nn.EmbeddingBag(..., sparse=True), or leave sparse=True out of the call."
        )
    return gradient
