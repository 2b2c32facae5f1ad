"""The networks of a TableEnsemble, which run side by side in batched matrix products."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.histogram import Spread
from orca._model.ensemble import Members, MemberSettings
from orca.table import _input
from orca.table._events import EventLayout, _Events
from orca.table._id_layout import IdLayout
from orca.table._member_inputs import (
    _MemberIds,
    _MemberNumbers,
    _MemberWords,
    knots_of,
    number_groups,
)

# The size of a column's embedding. It is halved for a table with more columns or ids than these.
_SIZE = 8
_MANY_COLUMNS = 48
_MANY_IDS = 250_000
_BIAS_DEVIATION = 0.1
# The optimizer's role for each parameter's name. The other parameters are embeddings.
_ROLES = {
    "weight": "matrices",
    "bias": "biases",
    "head": "head",
    "knots": "knots",
    "gains": "gains",
}


@dataclass(frozen=True)
class Columns:
    """An encoder's outputs, sorted by how the members read them."""

    # The number of rows that the encoder was fitted on.
    rows: int
    # The scales of ``numbers``, and then those of the places of the narrow vectors.
    spreads: list[Spread]
    narrow_vectors: list[str]
    ids: IdLayout | None
    lists: list[str]
    # For each text, what ``word_layout`` returns.
    texts: dict[str, tuple[np.ndarray, np.ndarray]]
    # The width of each column that goes straight to the first layer, and the factor on it.
    plain: dict[str, tuple[int, float]]
    sequences: dict[str, EventLayout]

    @classmethod
    def of(cls, encoding: Encoding) -> "Columns":
        """Sort the columns of a fitted encoding."""
        spreads = [column.spread for column in encoding.numeric if column.spread is not None]
        narrow_vectors = []
        plain = {name: (_input.width_of(encoding.by_name[name]), 1.0) for name in encoding.passed}
        for name, width in encoding.vectors.items():
            places = encoding.by_name[name].places
            if places is not None and width <= _input.NARROW:
                narrow_vectors.append(name)
                spreads += places.spreads
            else:  # However long it is, a vector must not drown out the other columns.
                plain[name] = (width, min(math.sqrt(_input.NARROW / width), 1.0))
        lists = _input.category_lists(encoding)
        ids = IdLayout.of(encoding, lists) if encoding.categories or lists else None
        texts = {name: _input.word_layout(encoding, name) for name in encoding.texts}
        sequences = {name: EventLayout.of(encoding, name) for name in encoding.sequences}
        rows = encoding.fitted[0].rows
        return cls(rows, spreads, narrow_vectors, ids, lists, texts, plain, sequences)

    @property
    def embedded(self) -> int:
        """The number of columns that are embedded."""
        id_columns = 0 if self.ids is None else len(self.ids.offsets)
        return len(self.spreads) + id_columns + len(self.texts)

    @property
    def table_rows(self) -> int:
        """The number of ids and words that have an embedding."""
        words = sum(len(weights) for _, weights in self.texts.values())
        return words + (0 if self.ids is None else len(self.ids.rows))

    @property
    def size(self) -> int:
        """The size of each column's embedding."""
        is_large = self.embedded > _MANY_COLUMNS or self.table_rows > _MANY_IDS
        return _SIZE // 2 if is_large else _SIZE

    @property
    def width(self) -> int:
        """The number of inputs of the first layer."""
        plain = sum(width for width, _ in self.plain.values())
        events = sum(each.width for each in self.sequences.values())
        return self.embedded * self.size + plain + events

    @property
    def table_weights(self) -> int:
        """The number of weights that embed ids and words for one member."""
        in_events = sum(each.table_weights for each in self.sequences.values())
        return self.table_rows * self.size + in_events

    @property
    def number_weights(self) -> int:
        """About how many weights embed the numbers for one member."""
        return 2 * self.size * sum(len(knots_of(each)) for each in self.spreads)


class _MemberLinear(nn.Module):
    """A linear layer for each member, on inputs of the shape ``(members, features, rows)``."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1, members, outputs, inputs))
        self.bias = nn.Parameter(torch.empty(1, members, outputs, 1))

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=1 / math.sqrt(self.weight.shape[-1]))
        nn.init.normal_(self.bias, std=_BIAS_DEVIATION)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.baddbmm(self.bias.squeeze(0), self.weight.squeeze(0), inputs)


class _TableMembers(Members):
    """Multilayer perceptrons, each with its own embeddings and a learnt gain for each column."""

    def __init__(
        self, columns: Columns, settings: Sequence[MemberSettings], layer_sizes: list[int]
    ) -> None:
        """``layer_sizes`` has the widths of the hidden layers, and then that of the output."""
        super().__init__()
        count = len(settings)
        size = columns.size
        self.register_buffer("settings_table", torch.tensor(settings, dtype=torch.float32))
        self._narrow_vectors = columns.narrow_vectors
        self._lists = columns.lists
        self._texts = list(columns.texts)
        self._plain = columns.plain
        self.numbers = nn.ModuleList(
            _MemberNumbers(columns.spreads, positions, columns.rows, count, size)
            for positions in number_groups(columns.spreads)
        )
        self.ids = None
        if columns.ids is not None:
            self.ids = _MemberIds(columns.ids, columns.rows, count, size)
        self.words = nn.ModuleList(
            _MemberWords(*layout, count, size) for layout in columns.texts.values()
        )
        self.events = nn.ModuleList(
            _Events(name, layout, count) for name, layout in columns.sequences.items()
        )
        self.gains = None
        if columns.embedded:
            self.gains = nn.Parameter(torch.empty(columns.embedded, count))
        inputs = [columns.width, *layer_sizes[:-1]]
        self.layers = nn.ModuleList(
            _MemberLinear(count, *sizes) for sizes in itertools.pairwise(inputs)
        )
        self.head = nn.Parameter(torch.empty(1, count, layer_sizes[-1], inputs[-1]))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for layer in self.modules():
            if isinstance(
                layer, _MemberNumbers | _MemberIds | _MemberWords | _MemberLinear | _Events
            ):
                layer.reset_parameters()
            if isinstance(layer, _MemberNumbers):
                layer.knots.mul_(self.settings.knot_share[:, None, None])
        if self.gains is not None:
            nn.init.ones_(self.gains)
        nn.init.zeros_(self.head)

    def rate_factors(self, parameter: nn.Parameter) -> torch.Tensor | None:
        if self.ids is not None and parameter is self.ids.table:
            return self.ids.rate_factors
        for layer in self.events:
            if isinstance(layer, _Events) and parameter is layer.table:
                return layer.rate_factors
        return None

    def parameters_by_role(self) -> dict[str, list[nn.Parameter]]:
        found: dict[str, list[nn.Parameter]] = {}
        for name, parameter in self.named_parameters():
            role = _ROLES.get(name.rpartition(".")[2], "embeddings")
            found.setdefault(role, []).append(parameter)
        return found

    def forward(
        self, numbers: torch.Tensor, categories: torch.Tensor, others: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        parts = []
        if self.gains is not None:
            parts.append(self._embedded(numbers, categories, others, self.gains))
        for name, (width, gain) in self._plain.items():
            values = gain * others[name].reshape(-1, width).to(numbers.dtype)
            parts.append(values.T.expand(len(self.settings_table), -1, -1))
        parts += [layer(others) for layer in self.events]
        hidden = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        for layer in self.layers:
            hidden = layer(hidden).relu_()
            if self.training:
                hidden = hidden * _dropout_mask(hidden.shape[1:], self.settings.dropout)
        return (self.head.squeeze(0) @ hidden).mT

    def _embedded(
        self,
        numbers: torch.Tensor,
        categories: torch.Tensor,
        others: dict[str, torch.Tensor],
        gains: torch.Tensor,
    ) -> torch.Tensor:
        parts = []
        if self.numbers:
            values_and_flags = self._values_and_flags(numbers, others)
            parts += [layer(values_and_flags) for layer in self.numbers]
        if self.ids is not None:
            parts += self.ids(categories, [others[name] for name in self._lists])
        for name, layer in zip(self._texts, self.words, strict=True):
            parts.append(layer(others[name]))
        embedded = torch.cat(parts, 1)
        factors = gains.T[:, :, None]
        if self.training:
            shape = (len(gains), len(numbers))
            factors = factors * _dropout_mask(shape, self.settings.column_dropout)
        return (embedded * factors[:, :, None]).flatten(1, 2)

    def _values_and_flags(
        self, numbers: torch.Tensor, others: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        """Return the numbers and the places of narrow vectors, as ``(numbers, 2, rows)``."""
        parts = []
        if numbers.shape[1]:
            parts.append(torch.stack(numbers.T.chunk(2), 1))
        for name in self._narrow_vectors:  # Their flags are among the categories.
            places = others[name].T.to(numbers.dtype)
            parts.append(torch.stack([places, torch.zeros_like(places)], 1))
        return torch.cat(parts)


def _dropout_mask(shape: Sequence[int], chances: torch.Tensor) -> torch.Tensor:
    """Return each member's dropout factors. They share the random numbers, to save time."""
    kept = (1 - chances)[:, None, None]
    return (kept - torch.rand(shape, device=chances.device)).ceil_().div_(kept)
