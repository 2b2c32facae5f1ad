"""The embeddings of an ensemble's members. Each layer gives ``(members, columns, size, rows)``."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from orca._arrow.encoding import counts
from orca._arrow.encoding.histogram import Spread
from orca.table._id_layout import IdLayout, add_buffers
from orca.table._input import unit_length

# A number with many values bends at this many of its knots.
_PIECES = 48
# Numbers are embedded in groups with up to this many pieces, so that little is padding.
_GROUP_PIECES = (2, 12, _PIECES, math.inf)
# The standard deviations of the initial weights.
_SLOPE_DEVIATION = 0.12
_LINE_DEVIATION = 0.5
_ID_DEVIATION = 0.5
_KNOT_DEVIATION = 2.5
# An id, or a discrete number's value, starts near 0 if it has far fewer rows than this.
_MANY_ID_ROWS = 300
_MANY_KNOT_ROWS = 3000
# An id with fewer rows than this, and than this share of the table, learns slowly. Otherwise the
# members would learn its rows by heart before they have found how the other columns interact.
_RARE_ROWS = 200
_RARE_SHARE = 1 / 200
# Neighbouring knots of a continuous number differ less than the values of a discrete one.
_CONTINUOUS_KNOT_GAIN = 0.3


def knots_of(spread: Spread) -> np.ndarray:
    """Return the scaled values at which a number's embedding bends."""
    knots = np.unique(spread.scaled(np.array(spread.knots or [0.0])).astype("f4"))
    if spread.discrete:
        return knots
    return knots[np.unique(np.linspace(0, len(knots) - 1, _PIECES + 1).round().astype(int))]


def number_groups(spreads: list[Spread]) -> list[list[int]]:
    """Return the positions of the numbers, in groups with about equally many knots."""
    groups = np.searchsorted(_GROUP_PIECES, [len(knots_of(each)) - 1 for each in spreads])
    return [np.flatnonzero(groups == each).tolist() for each in np.unique(groups)]


class _MemberNumbers(nn.Module):
    """Embeds some of the numbers with piecewise linear functions."""

    positions: torch.Tensor
    starts: torch.Tensor
    steepness: torch.Tensor
    below_median: torch.Tensor
    slope_gains: torch.Tensor
    knot_gains: torch.Tensor
    knot_deviations: torch.Tensor

    def __init__(
        self, spreads: list[Spread], positions: list[int], rows: int, members: int, size: int
    ) -> None:
        super().__init__()
        all_knots = [knots_of(spreads[each]) for each in positions]
        count = len(positions)
        pieces = max(max(map(len, all_knots)) - 1, 1)
        starts, steepness, slope_gains, knot_gains = np.zeros((4, count, pieces))
        deviations = np.zeros(count)
        for row, (position, knots) in enumerate(zip(positions, all_knots, strict=True)):
            used = len(knots) - 1
            starts[row, :used] = knots[:-1]
            steepness[row, :used] = 1 / np.diff(knots).clip(1e-30)
            slope_gains[row, :used] = 1 / math.sqrt(max(used, 1))
            knot_gains[row, :used] = _CONTINUOUS_KNOT_GAIN
            if spreads[position].discrete:
                knot_gains[row, :used] = 1
                deviations[row] = _KNOT_DEVIATION * rows / (rows + _MANY_KNOT_ROWS * len(knots))
        add_buffers(
            self,
            positions=np.array(positions),
            starts=starts[..., None],
            steepness=steepness[..., None],
            below_median=(starts < 0)[..., None] * 1.0,
            slope_gains=slope_gains[:, None, None],
            knot_gains=knot_gains[:, None, None],
            knot_deviations=deviations[:, None, None, None],
        )
        # A slope shifts the embeddings of all values beyond it. A knot shifts only those near it.
        self.slopes = nn.Parameter(torch.empty(count, members, size, pieces))
        self.knots = nn.Parameter(torch.empty(count, members, size, pieces + 1))
        # The weights of the value itself, and of its null flag.
        self.lines = nn.Parameter(torch.empty(count, members, size, 2))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        nn.init.normal_(self.slopes, std=_SLOPE_DEVIATION)
        self.knots.normal_().mul_(self.knot_deviations)
        nn.init.normal_(self.lines[..., 0], std=_LINE_DEVIATION)
        # If training never sees a null, a null later scores as the median.
        nn.init.zeros_(self.lines[..., 1])

    def forward(self, numbers: torch.Tensor) -> torch.Tensor:
        """Embed values and flags of the shape ``(numbers, 2, rows)``."""
        own = numbers.index_select(0, self.positions)
        passed = (own[:, :1] - self.starts).mul_(self.steepness).clamp_(0, 1)
        passed -= self.below_median
        steps = self.slopes * self.slope_gains + self.knots.diff() * self.knot_gains
        embedded = torch.baddbmm(self.lines.flatten(1, 2) @ own, steps.flatten(1, 2), passed)
        return embedded.unflatten(1, self.slopes.shape[1:3]).transpose(0, 1)


class _MemberIds(nn.Module):
    """Embeds all ids with one table, and a list of them as the mean of their embeddings."""

    offsets: torch.Tensor
    homes: torch.Tensor
    deviations: torch.Tensor
    rate_factors: torch.Tensor

    def __init__(self, layout: IdLayout, rows: int, members: int, size: int) -> None:
        super().__init__()
        seen = layout.rows[:, None, None]
        rare_rows = min(_RARE_ROWS, _RARE_SHARE * rows)
        add_buffers(
            self,
            offsets=layout.offsets,
            homes=layout.homes,
            deviations=_ID_DEVIATION * seen / (seen + _MANY_ID_ROWS),
            # The ids for unseen values have no count, though many rows get them.
            rate_factors=np.where(seen > 0, seen / (seen + rare_rows), 1.0),
        )
        self.table = nn.Parameter(torch.empty(len(layout.rows), members, size))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.table.normal_().mul_(self.deviations)

    def _embedded(self, ids: torch.Tensor) -> torch.Tensor:
        return self.table.index_select(0, self.homes[ids].flatten()).unflatten(0, ids.shape)

    def forward(self, categories: torch.Tensor, lists: list[torch.Tensor]) -> list[torch.Tensor]:
        scalars = len(self.offsets) - len(lists)
        parts = []
        if scalars:
            parts.append(self._embedded(categories + self.offsets[:scalars]))
        for place, ids in enumerate(lists, scalars):
            present = (ids != counts.NULL)[..., None, None]
            total = (self._embedded(ids + self.offsets[place]) * present).sum(1, keepdim=True)
            parts.append(total / present.sum(1, keepdim=True).clamp_min(1))
        return [each.permute(2, 1, 3, 0) for each in parts]


class _MemberWords(nn.Module):
    """Embeds a text as the sum of its ids' embeddings, with TF-IDF weights of length 1."""

    homes: torch.Tensor
    weights: torch.Tensor

    def __init__(self, homes: np.ndarray, weights: np.ndarray, members: int, size: int) -> None:
        super().__init__()
        add_buffers(self, homes=homes, weights=weights)
        self.table = nn.Parameter(torch.empty(len(weights), members, size))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.table)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        homes = self.homes[ids].long()
        weights = unit_length(self.weights[homes])
        table = self.table.flatten(1)
        if torch.onnx.is_in_onnx_export():  # There an embedding_bag would loop over the rows.
            total = (table[homes] * weights[..., None]).sum(1)
        else:
            total = functional.embedding_bag(
                homes, table, mode="sum", per_sample_weights=weights, padding_idx=0
            )
        return total.T.unflatten(0, self.table.shape[1:])[:, None]
