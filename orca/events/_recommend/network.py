"""The recommender's network: causal self-attention over an entity's items, as in SASRec."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from orca._arrow.encoding import counts
from orca._model.sparse_adamw import SparseAdamW
from orca.events._recommend.rows import ITEMS, NO_TARGET
from orca.table._encoder import encoding_of

# An item's score is this factor times its cosine with the entity's vector.
_SHARPNESS = 10.0
_ITEM_DEVIATION = 0.05
# Each head starts with attention that falls with a power of the distance.
_DISTANCE_POWERS = (0.5, 1.5)
HEADS = len(_DISTANCE_POWERS)
# Rows attend in groups whose lengths differ by at most this factor, so that little is padding.
_GROUP_FACTOR = 3
# Negatives are drawn by this power of the items' counts.
_SAMPLING_POWER = 0.5
# Validation draws this many times as many.
_VALIDATION_FACTOR = 4
# The layers' learning rate, relative to that of the items.
_LAYER_RATE = 0.6


def optimizer(model: "_NextItemNetwork", config: dict[str, Any]) -> SparseAdamW:
    """Return the optimizer, whose step does not depend on the number of items."""
    table = model.items.weight
    layers = [each for each in model.parameters() if each is not table]
    groups = [{"params": [table]}, {"params": layers, "lr": _LAYER_RATE * config["lr"]}]
    return SparseAdamW(groups, config["lr"])


class _Group(NamedTuple):
    """Rows of similar length, and where their events lie once the rows are padded to one."""

    rows: int
    length: int
    places: torch.Tensor


def _groups(sizes: torch.Tensor) -> list[_Group]:
    """Group rows whose sizes are in ascending order."""
    levels = (sizes.clamp_min(2).log() / math.log(_GROUP_FACTOR)).ceil()
    groups = []
    for part in sizes.split(levels.unique_consecutive(return_counts=True)[1].tolist()):
        length = max(int(part[-1]), 1)
        is_event = torch.arange(length, device=sizes.device) < part[:, None]
        groups.append(_Group(len(part), length, is_event.flatten().nonzero()[:, 0]))
    return groups


def _dropout(hidden: torch.Tensor, chance: float, training: bool) -> torch.Tensor:
    """Do what torch's dropout does. On a CPU that takes several times as long."""
    if not training or not chance:
        return hidden
    return hidden * ((torch.rand_like(hidden) >= chance) / (1 - chance))


class _AttentionBlock(nn.Module):
    """A transformer's layer, on the events of all rows in one matrix."""

    def __init__(self, width: int, length: int, dropout: float) -> None:
        super().__init__()
        self._dropout = dropout
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.combine = nn.Linear(width, width)
        self.transform = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        powers = torch.tensor(_DISTANCE_POWERS)[:, None]
        self.by_distance = nn.Parameter(-powers * torch.arange(length).log1p())

    def forward(self, hidden: torch.Tensor, groups: list[_Group]) -> torch.Tensor:
        parts = self.attend(hidden).split([len(group.places) for group in groups])
        attended = torch.cat(list(map(self._attended, parts, groups)))
        hidden = hidden + _dropout(self.combine(attended), self._dropout, self.training)
        return hidden + _dropout(self.transform(hidden), self._dropout, self.training)

    def _attended(self, events: torch.Tensor, group: _Group) -> torch.Tensor:
        padded = events.new_zeros(group.rows * group.length, events.shape[1])
        padded = padded.index_copy(0, group.places, events)
        by_head = padded.view(group.rows, group.length, 3, HEADS, -1)
        queries, keys, values = by_head.permute(2, 0, 3, 1, 4)
        steps = torch.arange(group.length, device=events.device)
        distances = steps[:, None] - steps
        bias = self.by_distance[:, distances.clamp_min(0)].masked_fill(distances < 0, -math.inf)
        weights = (queries @ keys.mT / math.sqrt(keys.shape[-1]) + bias).softmax(-1)
        attended = (weights @ values).transpose(1, 2).flatten(2).flatten(0, 1)
        return attended.index_select(0, group.places)


class _NextItemNetwork(nn.Module):
    """Gives each row of items a vector, whose cosine with an item's is that item's score."""

    served_by = "orca:recommender"
    cumulative_chances: torch.Tensor

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        vocabulary = encoding_of(config["encoder"]).vocabularies[ITEMS]
        width = config["width"]
        self._dropout = config["dropout"]
        self._negatives = config["negatives"]
        self.items = nn.Embedding(vocabulary.size, width, sparse=True)
        nn.init.normal_(self.items.weight, std=_ITEM_DEVIATION)
        self.first_norm = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(
            _AttentionBlock(width, config["length"] + 1, self._dropout)
            for _ in range(config["layers"])
        )
        self.last_norm = nn.LayerNorm(width)
        cumulative = np.append(0, np.cumsum(vocabulary.counts**_SAMPLING_POWER))
        chances = torch.from_numpy(cumulative / cumulative[-1])
        self.register_buffer("cumulative_chances", chances, persistent=False)

    def forward(
        self, numbers: Any, categories: Any, items: torch.Tensor, labels: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return each row's vector after its last item. Given the labels, return the loss."""
        sizes, order = (items != counts.NULL).sum(1).sort(stable=True)
        is_event = items[order] != counts.NULL
        ids = items[order][is_event]
        ends = sizes.cumsum(0)
        if labels is None:
            vectors = self._vectors(self.items(ids), sizes)
            # A row without items gets zeros.
            padded = functional.pad(vectors, (0, 0, 1, 0))
            return padded[ends * (sizes > 0)][order.argsort()]

        places = labels[order][is_event].long()
        is_target = (places != NO_TARGET) & (ids >= counts.FIRST)
        before = places + (ends - sizes).repeat_interleave(sizes)
        negatives, corrections = self._draw()
        embedded, drawn = self.items(torch.cat([ids, negatives])).split([len(ids), len(negatives)])
        vectors = self._vectors(embedded, sizes).index_select(0, before[is_target])

        right = (vectors * functional.normalize(embedded[is_target])).sum(1)
        wrong = vectors @ functional.normalize(drawn).T
        is_drawn_target = ids[is_target, None] == negatives
        if self.training:
            # The log of a sum is not defined without terms, as for a single item.
            wrong = (wrong.float() + corrections).masked_fill(is_drawn_target, -10 * _SHARPNESS)
            losses = functional.softplus(wrong.logsumexp(1) - right)
        else:  # One minus the NDCG, with each rank estimated from the sample.
            ranks = ((wrong > right[:, None]) & ~is_drawn_target).float() @ corrections.exp()
            losses = 1 - 1 / (ranks + 2).log2()
        return losses.sum() / max(len(losses), 1)

    def _vectors(self, embedded: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        """Return a vector for each event, from it and those before it in its row."""
        groups = _groups(sizes)
        hidden = _dropout(self.first_norm(embedded), self._dropout, self.training)
        for block in self.blocks:
            hidden = block(hidden, groups)
        return _SHARPNESS * functional.normalize(self.last_norm(hidden))

    def _draw(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a batch's negatives, and the log of the number of items that each stands for."""
        cumulative = self.cumulative_chances
        device = cumulative.device
        count = self._negatives if self.training else self._negatives * _VALIDATION_FACTOR
        if len(cumulative) - 1 <= count:
            ids = torch.arange(len(cumulative) - 1, device=device)
            return ids + counts.FIRST, torch.zeros(len(ids), device=device)
        random = torch.rand(count, dtype=cumulative.dtype, device=device)
        ids = torch.searchsorted(cumulative, random, right=True) - 1
        chances = cumulative[ids + 1] - cumulative[ids]
        return ids + counts.FIRST, -(count * chances).log().float()

    def scores(self, vectors: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        """Return the scores of the items whose ids are from ``start`` up to ``stop``."""
        table = self.items.weight[start:stop]
        return (vectors @ table.T).div_(torch.linalg.vector_norm(table, dim=1).clamp_min(1e-12))
