"""The forecaster's network: a few small members, which each forecast quantiles from a window.

Each stretch of time is held out of one member's loss. So all values are trained on, and yet the
members' errors on their own stretches show when to stop, and how wide the intervals must be.
"""

import statistics
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from orca._arrow.encoding import counts
from orca._arrow.encoding.encoding import Encoding, NotFittedError
from orca._model.settings import FOUND
from orca.events._forecast import windows
from orca.events._forecast.rows import CUT_LABELS, KNOWN, MEMBERS
from orca.events._forecast.windows import FIRST_WEIGHTS, SUMMARIES, Parts, mean
from orca.table._encoder import encoding_of

WINDOWS_A_ROW = 4
_WEIGHT_DECAY = 0.1
# So many of a known category's commonest values have an effect of their own.
_KNOWN_VALUES = 32
_KNOWN_WIDTH = 16
# Adam takes steps of one size for all weights, so these factors set how fast each output learns.
_OUTPUT_GAIN = 0.3
_LINEAR_GAIN = 0.1
_STRETCH_GAIN = 5.0
# At first the errors are taken as normal, with this deviation in units of the noise. Their variance
# grows by its first value every so many periods.
_FIRST_DEVIATION = 1.0
_DOUBLING_PERIODS = 6
# Targets are cut off here, in units of the window's scale. That leaves their quantiles as they are.
_FARTHEST = 100.0
# A window weighs less if a smaller share of its context has values. Those at a series' start have
# large errors, and are unlike the one that is forecast from.
_FULL_SHARE = 0.75


def optimizer(model: nn.Module, config: dict[str, Any]) -> torch.optim.Optimizer:
    """Return the optimizer."""
    return torch.optim.AdamW(model.parameters(), config["lr"], weight_decay=_WEIGHT_DECAY)


def levels_of(quantiles: list[float]) -> list[float]:
    """Return the quantiles that the network gives: those asked for and the median, ascending."""
    return sorted({*quantiles, 0.5})


def _zeros(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class _Member(nn.Module):
    """Gives a window's median, and the log of a factor on each gap between its quantiles."""

    first_weights: torch.Tensor

    def __init__(self, config: dict[str, Any], encoding: Encoding, known: int) -> None:
        super().__init__()
        width = config["width"]
        context = config[FOUND]["context"]
        horizon = config["horizon"]
        levels = len(levels_of(config["quantiles"]))
        self.first = nn.Linear(2 * context + SUMMARIES + 2 * len(encoding.numeric), width)
        self.static = nn.ModuleList(
            nn.Embedding.from_pretrained(torch.zeros(size, width), freeze=False)
            for _, size in encoding.categories
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, width),
                nn.ReLU(),
                nn.Dropout(config["dropout"]),
                nn.Linear(width, width),
            )
            for _ in range(config["layers"])
        )
        self.norm = nn.LayerNorm(width)
        self.by_step = _zeros(width, horizon * levels)
        self.overall = _zeros(width, levels)
        # The weight of each part, and how it changes towards the horizon's end.
        self.weights = _zeros(width, 2 * len(FIRST_WEIGHTS))
        self.step_weights = nn.Parameter(torch.zeros(horizon, len(FIRST_WEIGHTS)))
        self.register_buffer("first_weights", torch.tensor(FIRST_WEIGHTS), persistent=False)
        self.linear = _zeros(context, horizon)
        self.known = None
        if known:
            self.known = nn.Sequential(nn.Linear(known, _KNOWN_WIDTH), nn.GELU())
            self.known_weights = _zeros(width, _KNOWN_WIDTH * levels)

    def forward(
        self, parts: Parts, numbers: torch.Tensor, categories: torch.Tensor, known: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.first(torch.cat([parts.residuals, parts.mask, parts.summaries, numbers], 1))
        for table, ids in zip(self.static, categories.unbind(1), strict=True):
            hidden = hidden + table(ids)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        hidden = _OUTPUT_GAIN * self.norm(hidden)

        horizon = len(self.step_weights)
        outputs = self.by_step(hidden).unflatten(1, (horizon, -1)) + self.overall(hidden)[:, None]
        if self.known is not None:
            effects = self.known_weights(hidden).unflatten(1, (_KNOWN_WIDTH, -1))
            outputs = outputs + self.known(known) @ effects / _KNOWN_WIDTH**0.5
        constant, growing = self.weights(hidden)[:, None].chunk(2, -1)
        progress = torch.arange(1, horizon + 1, device=hidden.device)[:, None] / horizon
        weights = self.first_weights + self.step_weights + constant + growing * progress
        median = (parts.bases * weights).sum(-1) + outputs[..., 0]
        return median + _LINEAR_GAIN * self.linear(parts.residuals), outputs[..., 1:]


class _ForecastNetwork(nn.Module):
    """Forecasts the last places of each row, as ``(rows, horizon, quantiles)``."""

    served_by = "orca:forecaster"
    levels: torch.Tensor
    first_gaps: torch.Tensor

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        if FOUND not in config:
            raise NotFittedError("The network's size follows from the series. Call fit first.")
        encoding = encoding_of(config["encoder"])
        self._context = config[FOUND]["context"]
        self._season = config[FOUND]["season"]
        self._is_nonnegative = config[FOUND]["is_nonnegative"]
        self._horizon = config["horizon"]
        fields = encoding.sequences.get(KNOWN)
        self._known_numbers = len(fields.numeric) if fields else 0
        sizes = [size for _, size in fields.categories] if fields else []
        self._known_ids = [min(size, counts.FIRST + _KNOWN_VALUES) for size in sizes]
        known = self._known_numbers + sum(size - 1 for size in self._known_ids)
        self.members = nn.ModuleList(_Member(config, encoding, 2 * known) for _ in range(MEMBERS))

        levels = levels_of(config["quantiles"])
        self._median = levels.index(0.5)
        normal = statistics.NormalDist(0, _FIRST_DEVIATION)
        growth = np.sqrt(1 + np.arange(1, self._horizon + 1) / _DOUBLING_PERIODS)
        gaps = growth[:, None] * np.diff(list(map(normal.inv_cdf, levels)))
        self.register_buffer("levels", torch.tensor(levels), persistent=False)
        self.register_buffer("first_gaps", torch.tensor(gaps).float(), persistent=False)
        # The log of the factor that each gap needs on the held-out stretches.
        self.stretch = nn.Parameter(torch.zeros(len(levels) - 1))

    def forward(
        self,
        numbers: torch.Tensor,
        categories: torch.Tensor,
        values: torch.Tensor,
        known: torch.Tensor | None = None,
        known_ids: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return the forecasts. Given the labels, return the loss of windows drawn at random."""
        rows, places = self._draw(values, labels)
        context, future = values[rows[:, None], places].split([self._context, self._horizon], 1)
        with torch.autocast(values.device.type, enabled=False):
            plain, centered = self._known(known, known_ids, rows, places)
            parts = windows.split(
                context, centered, self._season, self._horizon, self._is_nonnegative
            )
        inputs = torch.cat([plain, centered], 2)[:, self._context :]
        outputs = [
            member(parts, numbers[rows], categories[rows], inputs) for member in self.members
        ]
        medians, log_factors = (torch.stack(each).float() for each in zip(*outputs, strict=True))
        gaps = parts.noise[..., None] * self.first_gaps * _positive(log_factors)
        stretch = (_STRETCH_GAIN * self.stretch).exp()
        if labels is None:
            return self._in_units(self._quantiles(medians, gaps * stretch).mean(0), parts, context)

        cuts, whole = labels[rows, 1:CUT_LABELS].unbind(1)
        weights = (~future.isnan() & (parts.scale > 0)) * (cuts / whole)[:, None]
        weights = weights * (parts.mask.mean(1, keepdim=True) / _FULL_SHARE).clamp_max(1)
        targets = parts.scaled(future).nan_to_num().clamp(-_FARTHEST, _FARTHEST)
        held_out_of = labels[rows[:, None], CUT_LABELS + places[:, self._context :]]
        is_held = held_out_of == torch.arange(MEMBERS, device=labels.device)[:, None, None]
        calibrated = self._quantiles(medians.detach(), gaps.detach() * stretch)
        held_loss = self._loss(calibrated, targets, weights * is_held)
        if not self.training:
            return held_loss
        loss = self._loss(self._quantiles(medians, gaps), targets, weights * ~is_held)
        return loss + held_loss - held_loss.detach()

    def _draw(
        self, values: torch.Tensor, labels: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each window's row, and its places in that row."""
        rows = torch.arange(len(values), device=values.device)
        cuts = torch.full_like(rows, values.shape[1] - self._horizon)
        if labels is not None:
            rows = rows.repeat_interleave(WINDOWS_A_ROW)
            random = torch.rand(len(rows), dtype=torch.float64, device=values.device)
            cuts = labels[rows, 0] + (random * labels[rows, 1]).long()
        return rows, cuts[:, None] + torch.arange(-self._context, self._horizon, device=rows.device)

    def _known(
        self,
        numbers: torch.Tensor | None,
        ids: torch.Tensor | None,
        rows: torch.Tensor,
        places: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the windows' known columns: as encoded, and relative to the window's own."""
        if numbers is None:
            return (torch.zeros(*places.shape, 0, device=places.device),) * 2
        index = rows[:, None], numbers.shape[1] - 1 - places  # The encoder puts the newest first.
        plain, flags = numbers[index][..., : 2 * self._known_numbers].tensor_split(2, 2)
        columns = [plain]
        present = [1 - flags]
        for place, size in enumerate(self._known_ids):
            assert ids is not None
            own = ids[index][..., place]
            own = torch.where(own < size, own, counts.UNSEEN)
            one_hot = functional.one_hot(own, size)[..., counts.UNSEEN :].float()
            columns.append(one_hot)
            present.append((own != counts.NULL)[..., None].expand_as(one_hot))
        plain = torch.cat(columns, 2)
        weights = torch.cat(present, 2)
        centered = (plain - mean(plain, weights, 1)) * weights
        # A column that is constant in a window stays at 0, whatever its rounding errors.
        deviations = mean(centered.square(), weights, 1).sqrt()
        return plain, centered / (deviations + 1e-4)

    def _quantiles(self, medians: torch.Tensor, gaps: torch.Tensor) -> torch.Tensor:
        """Return the quantiles, which cannot cross, as no gap is negative."""
        rising = functional.pad(gaps.cumsum(-1), (1, 0))
        return medians[..., None] + (rising - rising[..., self._median, None])

    def _loss(
        self, quantiles: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Return the mean pinball loss."""
        errors = targets.float()[..., None] - quantiles
        losses = (errors * (self.levels - (errors < 0).float())).mean(-1)
        return mean(losses.flatten(), weights.flatten())[0]

    def _in_units(self, scaled: torch.Tensor, parts: Parts, context: torch.Tensor) -> torch.Tensor:
        """Return forecasts in the series' units. Without any value in its context, one is NaN."""
        forecasts = parts.unscaled(scaled.flatten(1)).view_as(scaled)
        if self._is_nonnegative:
            has_negative = (context < 0).any(1)[:, None, None]
            forecasts = torch.where(has_negative, forecasts, forecasts.clamp_min(0))
        return forecasts.masked_fill(context.isnan().all(1)[:, None, None], torch.nan)


def _positive(outputs: torch.Tensor) -> torch.Tensor:
    """Map 0 to 1, like ``exp``, but grow only linearly."""
    return functional.softplus(outputs + np.log(np.e - 1))
