"""TableInput, the layer that embeds an encoder's outputs and concatenates them."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import nn

from orca._arrow.encoding import counts
from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.kinds.base import FittedColumn
from orca._arrow.encoding.places import MOST_PLACES
from orca._runtime.log import warn
from orca.errors import DataError
from orca.table._encoder import TableEncoder, encoding_of
from orca.table._events import EventLayout, _Events
from orca.table._id_layout import IdLayout, add_buffers

# The size of each column's embedding.
_SIZE = 8
# A value with far more rows than this gets a random initial embedding. A rarer one starts near 0.
_MANY_ROWS = 3000
# Adam takes steps of one size for all weights, so these factors set how fast each kind of
# embedding learns, relative to the later layers.
_ID_GAIN = 2.0
_SLOPE_GAIN = 8.0
_KNOT_GAIN = 0.5
# A word or a pair gets an embedding if this many training rows had it.
_LEAST_TEXTS = 2
# Up to this many places of a vector are embedded as numbers are.
NARROW = 64
# A network learns poorly from unscaled inputs that are greater than this.
_GREATEST_INPUT = 20


class TableInput(nn.Module):
    """A layer that embeds an encoder's outputs, and concatenates them into one tensor.

    Use it as the first layer of your own model, or of an ``nn.Sequential``.

    It embeds each kind of column in its own way:

    - A number or a category gets 8 features. A number's embedding is a line that bends at up to 128
      of the column's values.
    - A ``Vector`` of up to 64 places is embedded as so many numbers. A longer one is joined as it
      is, times ``8 / sqrt(length)``.
    - A ``Text`` is a bag of ids with TF-IDF weights. Only the ``max_categories`` commonest ids that
      two or more rows of the first ``fit`` had are embedded.
    - A ``Sequence`` gets 12 features for each event. The output has their counts and weighted means
      at four scales of position and six of ``age``, and the newest event's numbers.
    - A ``Passthrough`` is joined unscaled. If the column got that kind by default and has values
      beyond 20 in size, the layer warns.

    Attributes:
        out_features: The width of the output.

    Examples:
        >>> import pandas as pd
        >>> import torch
        >>> from orca.table import TableEncoder, TableInput
        >>> rows = pd.DataFrame({"age": [20, 30, 40], "city": ["Oslo", "Rome", "Rome"]})
        >>> layer = TableInput(TableEncoder(min_count=1).fit(rows))
        >>> layer.out_features
        16
        >>> layer(torch.zeros(3, 2), torch.tensor([[3], [2], [2]])).shape
        torch.Size([3, 16])
    """

    # A layer that 0.2 pickled lacks these.
    _texts: tuple[str, ...] = ()
    _scaled: tuple[str, ...] = ()
    _sequences: tuple[str, ...] = ()

    def __init__(self, encoder: TableEncoder) -> None:
        """Build the embeddings.

        Args:
            encoder: A fitted encoder. In a model creator, that is ``config["encoder"]``.
        """
        super().__init__()
        encoding = encoding_of(encoder)
        self._lists = category_lists(encoding)
        self._texts = tuple(encoding.texts)
        # The widths of the columns that are joined as they come.
        self._passed = {name: width_of(encoding.by_name[name]) for name in encoding.passed}
        scaled = [column for column in encoding.fitted if column.places is not None]
        self._scaled = tuple(column.name for column in scaled)
        self._passed |= {
            name: width for name, width in encoding.vectors.items() if name not in self._scaled
        }
        id_columns = len(encoding.categories) + len(self._lists)
        self.numbers = _Numbers(encoding.numeric) if encoding.numeric else None
        self.ids = _Ids(encoding, self._lists) if id_columns else None
        self.out_features = _SIZE * (len(encoding.numeric) + id_columns) + sum(
            self._passed.values()
        )
        if self._texts:
            self.bags = nn.ModuleList(_Bag(encoding, name) for name in self._texts)
            self.out_features += _SIZE * len(self._texts)
        if scaled:
            layers = [_Places(column) for column in scaled]
            self.places = nn.ModuleList(layers)
            self.out_features += sum(layer.out_features for layer in layers)
        if encoding.sequences:
            layouts = {name: EventLayout.of(encoding, name) for name in encoding.sequences}
            self._sequences = tuple(layouts)
            self.events = nn.ModuleList(_Events(name, each, 1) for name, each in layouts.items())
            self.out_features += sum(each.width for each in layouts.values())
        warn_of_unscaled(encoding)

    def forward(self, numbers: Any, categories: Any = None, /, **others: Any) -> torch.Tensor:
        """Embed one batch.

        Args:
            numbers: The encoder's matrix of scaled numbers and null flags.
            categories: The encoder's matrix of ids.
            **others: The id lists, the vectors, the events and the passed columns, by name.

        Returns:
            A tensor of shape ``(rows, out_features)``.
        """
        if categories is None:  # An nn.Sequential passes all inputs as one tuple.
            numbers, categories, others = (*numbers, {})[:3]
        parts = [] if self.numbers is None else [self.numbers(numbers)]
        if self.ids is not None:
            parts += self.ids(categories, [others[name] for name in self._lists])
        for place, name in enumerate(self._texts):
            parts.append(self.bags[place](others[name]))
        for name, width in self._passed.items():
            parts.append(others[name].reshape(-1, width).to(numbers.dtype))
        for place, name in enumerate(self._scaled):
            parts.append(self.places[place](others[name].to(numbers.dtype)))
        if self._sequences:
            parts += [layer(others)[0].T for layer in self.events]
        return torch.cat(parts, 1)


def resize_inputs(model: nn.Module, old: Encoding, new: Encoding) -> None:
    """Give each ``TableInput`` that was built for ``old`` a table for the ids of ``new``.

    The table's weights are then to be loaded.
    """
    for layer in model.modules():
        if isinstance(layer, _Events) and _has_grown(old.all_vocabularies, new.all_vocabularies):
            layer.resize(old, new)
    if not _has_grown(old.vocabularies, new.vocabularies):
        return
    old_shape = _Ids(old, category_lists(old)).table.weight.shape
    for layer in model.modules():
        if isinstance(layer, _Ids) and layer.table.weight.shape == old_shape:
            larger = _Ids(new, category_lists(new))
            weight = layer.table.weight
            layer.table.weight = nn.Parameter(larger.table.weight.to(weight), weight.requires_grad)
            layer.table.num_embeddings = larger.table.num_embeddings
            for name, buffer in larger.named_buffers(recurse=False):
                layer.register_buffer(name, buffer, persistent=False)


def _has_grown(old: dict[str, counts.Vocabulary], new: dict[str, counts.Vocabulary]) -> bool:
    return any(each.size != old[name].size for name, each in new.items())


def category_lists(encoding: Encoding) -> list[str]:
    """Return the names of the lists whose ids come from a vocabulary."""
    return [name for name in encoding.lists if name not in encoding.texts]


def width_of(column: FittedColumn) -> int:
    """Return the number of values in each row of a column that is passed through."""
    if column.shape is None:
        raise DataError(
            f"Column {column.name!r} is passed through, but does not hold numbers in rows of one "
            "shape, so TableInput cannot join it. Give it another kind, or use your own model."
        )
    return math.prod(column.shape)


def warn_of_unscaled(encoding: Encoding) -> None:
    """Warn of each column whose large values reach the model as they are."""
    for column in encoding.fitted:
        if column.magnitude <= _GREATEST_INPUT or column.shape is None:
            continue
        remedy = f"Fit an encoder with columns={{{column.name!r}: Vector()}} to scale it"
        if math.prod(column.shape) > MOST_PLACES:
            remedy = "It is too long for Vector(), so scale it yourself"
        warn(
            f"Column {column.name!r} has values as large as {column.magnitude:,.0f}, and reaches "
            f"the model unscaled, so it may learn poorly. {remedy}. If that is meant, name it as a "
            "Passthrough()."
        )


class _Numbers(nn.Module):
    """Embeds each number with a piecewise linear function, which bends at its column's knots."""

    starts: torch.Tensor
    steepness: torch.Tensor
    gains: torch.Tensor

    def __init__(self, codes: list[FittedColumn]) -> None:
        super().__init__()
        spreads = [column.spread for column in codes if column.spread is not None]
        knots = [np.unique(s.scaled(np.array(s.knots or [0.0])).astype("f4")) for s in spreads]
        count = len(codes)
        pieces = max(max(map(len, knots)) - 1, 1)
        starts, steepness, gains = np.zeros((3, count, pieces))
        apart = torch.zeros(count, 1, 1)
        for place, (column, spread, own) in enumerate(zip(codes, spreads, knots, strict=True)):
            used = slice(len(own) - 1)
            starts[place, used] = own[:-1]
            steepness[place, used] = 1 / np.diff(own).clip(1e-30)
            gains[place, used] = _SLOPE_GAIN / math.sqrt(max(len(own) - 1, 1))
            rows = (column.rows - column.nulls) / len(own)
            apart[place] = spread.discrete * rows / (rows + _MANY_ROWS) / _KNOT_GAIN
        add_buffers(self, starts=starts, steepness=steepness, gains=gains[..., None])
        # A slope shifts the embeddings of all greater values. A knot shifts only those near it.
        self.slopes = nn.Parameter(torch.zeros(count, pieces, _SIZE))
        self.knots = nn.Parameter(torch.randn(count, pieces + 1, _SIZE) * apart)
        self.line = nn.Parameter(torch.randn(count, _SIZE) * 0.15)
        # Zeros: if training never sees a null, a null later scores as the median.
        self.flags = nn.Parameter(torch.zeros(count, _SIZE))

    def forward(self, numbers: torch.Tensor) -> torch.Tensor:
        values, flags = numbers[..., None].chunk(2, 1)
        passed = ((values - self.starts) * self.steepness).clamp(0, 1)
        knots = self.knots[:, 1:] - self.knots[:, :-1]
        steps = self.slopes * self.gains + _KNOT_GAIN * knots * (self.gains > 0)
        bent = torch.einsum("bnk,nkd->bnd", passed, steps) - steps.sum(1) / 2
        return (bent + values * self.line + flags * self.flags).flatten(1)


class _Places(nn.Module):
    """Embeds each place of a narrow ``Vector`` as a number, and scales a wide one down."""

    def __init__(self, column: FittedColumn) -> None:
        super().__init__()
        assert column.places is not None
        spreads = column.places.spreads
        self.numbers = None
        self.out_features = len(spreads)
        # However long it is, a wide vector must not drown out the other columns.
        self._gain = math.sqrt(NARROW / len(spreads))
        if len(spreads) <= NARROW:
            self.numbers = _Numbers([dataclasses.replace(column, spread=s) for s in spreads])
            self.out_features *= _SIZE

    def forward(self, vector: torch.Tensor) -> torch.Tensor:
        if self.numbers is None:
            return self._gain * vector
        # Its flags are among the categories.
        return self.numbers(torch.cat([vector, torch.zeros_like(vector)], 1))


class _Ids(nn.Module):
    """Embeds all ids with one table. Columns that share a vocabulary share its embeddings."""

    offsets: torch.Tensor
    homes: torch.Tensor

    def __init__(self, encoding: Encoding, lists: list[str]) -> None:
        super().__init__()
        layout = IdLayout.of(encoding, lists)
        add_buffers(self, offsets=layout.offsets, homes=layout.homes)
        seen = layout.rows
        apart = torch.tensor(seen / (seen + _MANY_ROWS), dtype=torch.get_default_dtype())
        self.table = nn.Embedding(len(seen), _SIZE)
        self.table.weight.data.mul_(apart[:, None])  # In place, as a sharded table is never held.

    def _embedded(self, ids: torch.Tensor) -> torch.Tensor:
        return _ID_GAIN * self.table(self.homes[ids])

    def forward(self, categories: torch.Tensor, lists: list[torch.Tensor]) -> list[torch.Tensor]:
        scalars = len(self.offsets) - len(lists)
        parts = [self._embedded(categories + self.offsets[:scalars]).flatten(1)]
        for place, ids in enumerate(lists, scalars):
            present = (ids != counts.NULL)[..., None]
            total = (self._embedded(ids + self.offsets[place]) * present).sum(1)
            parts.append(total / present.sum(1).clamp_min(1))
        return parts


def word_layout(encoding: Encoding, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the embedding's row for each id of a text, and each row's inverse document frequency.

    Only the ids that several training rows had get a row. The others share row 0, of weight 0.
    """
    column = encoding.by_name[name]
    rows = encoding.rows_by_id(column, encoding.list_sizes[name])
    known = np.flatnonzero(rows >= _LEAST_TEXTS)
    known = known[np.argsort(-rows[known], kind="stable")][: encoding.limits.max_categories]
    homes = np.zeros(len(rows), np.int32)
    homes[known] = np.arange(len(known)) + 1
    weights = 1 + np.log((column.rows - column.nulls) / rows[known])
    return homes, np.append(0.0, weights)


def unit_length(weights: torch.Tensor) -> torch.Tensor:
    """Scale each text's weights to length 1."""
    # Each weight is 0 or at least 1, so the bound concerns only a text without known ids.
    return weights / weights.square().sum(1, keepdim=True).clamp_min(1).sqrt()


class _Bag(nn.Module):
    """Embeds a text as the sum of its ids' embeddings, with TF-IDF weights of length 1."""

    homes: torch.Tensor
    weights: torch.Tensor

    def __init__(self, encoding: Encoding, name: str) -> None:
        super().__init__()
        homes, weights = word_layout(encoding, name)
        add_buffers(self, homes=homes, weights=weights)
        first = torch.zeros(len(weights), _SIZE)
        self.table = nn.Embedding.from_pretrained(first, freeze=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        homes = self.homes[ids].long()
        weights = unit_length(self.weights[homes])
        return (self.table(homes) * weights[..., None]).sum(1)
