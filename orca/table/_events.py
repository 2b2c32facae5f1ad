"""The layer that turns a row's events into one vector, for one network or for several members."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.kinds import sequence
from orca.table._id_layout import IdLayout, add_buffers

# The number of features that are computed for each event.
_SIZE = 12
# Events are pooled with weights that fall by a factor of e over so many positions, and over these
# ages, in upper quartiles of the training ages. The first weighs only the newest event.
_POSITION_SCALES = (0.05, 3.0, 12.0, math.inf)
_AGE_SCALES = (0.02, 0.05, 0.125, 0.3, 0.8, 2.0)
# Weights fall no further than this exponent, as a CPU is slow on denormal numbers.
_LEAST_EXPONENT = -20.0
# This is added to each sum of weights, so that a mean over hardly any events is near 0.
_PRIOR_WEIGHT = 0.1
# Ages and gaps far below this are all alike.
_SHORT_TIME = 0.005
# Events are taken in blocks of this many, so that blocks of padding can be skipped.
_BLOCK = 16
_BIAS_DEVIATION = 0.3
_ID_DEVIATION = 0.5
# An id with far fewer events than this starts near 0, and learns slowly.
_MANY_EVENTS = 300


@dataclass(frozen=True)
class EventLayout:
    """The sizes of what the encoder gives for a ``Sequence`` column."""

    length: int
    # The number of floats for each event.
    inputs: int
    has_age: bool
    ids: IdLayout | None

    @classmethod
    def of(cls, encoding: Encoding, name: str) -> "EventLayout":
        """Describe a column of a fitted encoding."""
        fields = encoding.sequences[name]
        length, inputs = encoding.event_shapes[name]
        has_age = sequence.age_of(encoding.by_name[name]) is not None
        return cls(length, inputs, has_age, IdLayout.of(fields, []) if fields.categories else None)

    @property
    def width(self) -> int:
        """The size of the vector that the events become."""
        scales = len(_POSITION_SCALES) + self.has_age * len(_AGE_SCALES)
        return scales * (_SIZE + 1) + self.inputs

    @property
    def table_weights(self) -> int:
        """The number of weights that embed the ids for one member."""
        return 0 if self.ids is None else len(self.ids.rows) * _SIZE


class _Events(nn.Module):
    """Computes features of each event, and pools them with weights that fall with time.

    For each scale of time it gives the features' weighted mean and the logarithm of the sum of the
    weights. The newest event's numbers follow.
    """

    position_weights: torch.Tensor
    age_rates: torch.Tensor
    offsets: torch.Tensor
    homes: torch.Tensor
    rate_factors: torch.Tensor

    def __init__(self, name: str, layout: EventLayout, members: int) -> None:
        super().__init__()
        self._name = name
        self._has_age = layout.has_age
        self._padding = -layout.length % _BLOCK
        exponents = -np.arange(layout.length + self._padding)[:, None] / _POSITION_SCALES
        add_buffers(
            self,
            position_weights=np.exp(exponents.clip(_LEAST_EXPONENT)).reshape(
                -1, _BLOCK, len(_POSITION_SCALES)
            ),
            age_rates=-1 / np.array(_AGE_SCALES),
        )
        self.weight = nn.Parameter(torch.empty(1, members, _SIZE, layout.inputs))
        self.bias = nn.Parameter(torch.empty(1, members, _SIZE))
        self.table: nn.Parameter | None = None
        if layout.ids is not None:
            self._add_table(layout.ids)
        self.reset_parameters()

    def _add_table(self, ids: IdLayout) -> None:
        seen = ids.rows[:, None, None]
        rate_factors = (seen + 1) / (seen + _MANY_EVENTS)
        add_buffers(self, offsets=ids.offsets, homes=ids.homes, rate_factors=rate_factors)
        self.table = nn.Parameter(self.weight.new_zeros(len(seen), self.weight.shape[1], _SIZE))

    def resize(self, old: Encoding, new: Encoding) -> None:
        """Take a table for the ids of ``new``, if this layer was built for ``old``."""
        if self.table is None or self._name not in old.sequences:
            return
        before, after = (EventLayout.of(each, self._name).ids for each in (old, new))
        if before is not None and after is not None and len(self.table) == len(before.rows):
            is_trained = self.table.requires_grad
            self._add_table(after)
            self.table.requires_grad_(is_trained)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=1 / math.sqrt(self.weight.shape[-1]))
        nn.init.normal_(self.bias, std=_BIAS_DEVIATION)
        if self.table is not None:
            self.table.normal_(std=_ID_DEVIATION).mul_(self.rate_factors)

    def forward(self, others: dict[str, torch.Tensor]) -> torch.Tensor:
        """Return ``(members, features, rows)``, given the model's inputs by name."""
        events = others[self._name].to(self.weight.dtype)
        numbers = self._in_blocks(events)
        ids = None
        if self.table is not None:
            ids = self._in_blocks(others[sequence.ids_name(self._name)])
        # A graph needs fixed shapes, and a GPU would have to wait for the number of blocks.
        if events.device.type != "cpu" or torch.compiler.is_compiling() or torch.jit.is_tracing():
            totals, counts = self._sums(numbers, ids, self.position_weights)
            totals = totals.sum(1)
            counts = counts.sum(1)
        else:
            totals, counts = self._sums_without_padding(numbers, ids)

        means = totals / (counts[..., None] + _PRIOR_WEIGHT)
        members = self.weight.shape[1]
        means = means.unflatten(2, (members, -1)).permute(2, 1, 3, 0).flatten(1, 2)
        shared = torch.cat([(counts + _PRIOR_WEIGHT).log() / 2, self._inputs(events[:, 0])], 1)
        return torch.cat([means, shared.T.expand(members, -1, -1)], 1)

    def _in_blocks(self, events: torch.Tensor) -> torch.Tensor:
        """Return ``(rows, length, width)`` as ``(rows, blocks, events, width)``."""
        if self._padding:
            events = functional.pad(events, (0, 0, 0, self._padding))
        return events.unflatten(1, (len(self.position_weights), -1))

    def _inputs(self, numbers: torch.Tensor) -> torch.Tensor:
        """Return events' numbers, with the age and the gap as logarithms."""
        if not self._has_age:
            return numbers
        times = (numbers[..., -3:-1] + _SHORT_TIME).log() / 2 + 1
        return torch.cat([numbers[..., :-3], times, numbers[..., -1:]], -1)

    def _sums_without_padding(
        self, numbers: torch.Tensor, ids: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each row's sums, from only those blocks that have an event."""
        rows, blocks = numbers[:, :, 0, -1].nonzero(as_tuple=True)
        if ids is not None:
            ids = ids[rows, blocks]
        sums = self._sums(numbers[rows, blocks], ids, self.position_weights[blocks])
        totals, counts = (
            each.new_zeros(len(numbers), *each.shape[1:]).index_add_(0, rows, each) for each in sums
        )
        return totals, counts

    def _sums(
        self, numbers: torch.Tensor, ids: torch.Tensor | None, position_weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return for each block and scale the weighted sum of the features, and that of 1."""
        weight = self.weight.flatten(0, 2)
        hidden = functional.linear(self._inputs(numbers), weight, self.bias.flatten())
        if ids is not None and self.table is not None:
            for homes in self.homes[ids + self.offsets].unbind(-1):
                embedded = self.table.index_select(0, homes.flatten())
                hidden = hidden + embedded.view_as(hidden)
        present = numbers[..., -1:]
        weights = position_weights * present
        if self._has_age:
            exponents = (numbers[..., -3:-2] * self.age_rates).clamp_min(_LEAST_EXPONENT)
            weights = torch.cat([weights, exponents.exp() * present], -1)
        return weights.transpose(-1, -2) @ hidden.relu(), weights.sum(-2)
