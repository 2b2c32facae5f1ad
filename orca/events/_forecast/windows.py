"""Scales each window of a series by itself, and splits it into the classical parts of a forecast.

The network only weighs those parts and corrects their sum, so it needs few series to learn from.
Nothing here has weights, and nothing sees a value after the window's cut.
"""

from typing import NamedTuple

import torch

from orca.events._forecast import level_shifts

# The weight of the season's two profiles, of the two levels, of the trend, of one season's trend
# and of the known columns' effect, before any training.
FIRST_WEIGHTS = (0.45, 0.45, 0.5, 0.5, 0.4, 0.1, 1.0)
SUMMARIES = 6
# Each of the two levels weighs a value by this factor times the next one's.
_LEVEL_DECAYS = (0.4, 0.8)
# The same for the seasons of the recent profile.
_PROFILE_DECAY = 0.5
# Weights fall no further, as a CPU is slow on denormal numbers.
_LEAST_WEIGHT = 1e-12
# A season counts towards the profile if it has this share of the fullest season's values.
_WHOLE_SEASON = 0.7
# The residuals show the noise only if so many of their changes do.
_LEAST_CHANGES = 3
_LEAST_RECENT = 3
_GREATEST_INPUT = 8.0
_LEAST_NOISE = 0.02
_RIDGE = 2.0
# A constant window of one value has this share of it as its scale, and a longer one far less.
_LONE_SCALE = 0.1
# This share of a window's mean is added before taking logarithms, so that 0 has one.
_SHIFT = 0.05
# With a greater share of zeros, logarithms seem less noisy, and give far too high upper quantiles.
_MOST_ZEROS = 0.1
# A forecast on logarithms stays below this many times the window's mean.
_GREATEST_GROWTH = 1000


class Parts(NamedTuple):
    """What the network gets of some windows. Values are in units of ``scale`` from ``center``."""

    # Above 0 if the window is read as the logarithms of its values plus this.
    shift: torch.Tensor
    center: torch.Tensor
    scale: torch.Tensor
    # The context without its season and the known columns' effect, and 1 where it has a value.
    residuals: torch.Tensor
    mask: torch.Tensor
    summaries: torch.Tensor
    # The mean change from one period to the next.
    noise: torch.Tensor
    # For each period of the horizon, the parts that ``FIRST_WEIGHTS`` lists.
    bases: torch.Tensor

    def scaled(self, values: torch.Tensor) -> torch.Tensor:
        """Return ``(windows, periods)`` of a series' values in the windows' units."""
        logs = (values + self.shift).clamp_min(0).log()
        return (torch.where(self.shift > 0, logs, values) - self.center) / self.scale

    def unscaled(self, scaled: torch.Tensor) -> torch.Tensor:
        """Undo ``scaled``. It keeps the order of values, and so their quantiles."""
        values = self.center + self.scale * scaled
        grown = values.exp().minimum(self.shift * (_GREATEST_GROWTH / _SHIFT))
        return torch.where(self.shift > 0, grown - self.shift, values)


def mean(values: torch.Tensor, weights: torch.Tensor, axis: int = -1) -> torch.Tensor:
    """Return a weighted mean along an axis, which is kept. Without any weight it is 0."""
    total = weights.sum(axis, keepdim=True).clamp_min(_LEAST_WEIGHT**2)
    return (values * weights).sum(axis, keepdim=True) / total


def split(
    context: torch.Tensor, known: torch.Tensor, season: int, horizon: int, tries_logs: bool
) -> Parts:
    """Split float64 contexts of whole seasons, with NaN where a value is missing.

    ``known`` has the centered known columns, for the periods of the context and of the horizon.
    With ``tries_logs``, a window is read as logarithms if that leaves less noise, as it does where
    the season grows with the level.
    """
    context = level_shifts.removed(context, known[:, : context.shape[1]], season)
    shift = _SHIFT * context.nanmean(1, keepdim=True).nan_to_num()
    plain = _split(context, torch.zeros_like(shift), known, season, horizon)
    if not tries_logs:
        return plain
    zeros = mean((context == 0).float(), plain.mask)
    has_logs = (shift > 0) & (zeros <= _MOST_ZEROS) & ~(context < 0).any(1, keepdim=True)
    logs = torch.where(has_logs, (context + shift).log(), 0)
    logged = _split(logs, shift, known, season, horizon)
    # The geometric mean takes the logarithms' noise to the series' units, as in Box and Cox's test.
    noise = logged.noise * logged.scale * logs.nanmean(1, keepdim=True).exp()
    is_better = has_logs & (noise < plain.noise * plain.scale)
    chosen = [
        torch.where(is_better.view(-1, *[1] * (own.ndim - 1)), other, own)
        for own, other in zip(plain, logged, strict=True)
    ]
    return Parts(*chosen)


def _split(
    context: torch.Tensor, shift: torch.Tensor, known: torch.Tensor, season: int, horizon: int
) -> Parts:
    mask = (~context.isnan()).float()
    # The number of values that follow each one, so that a gap does not make the last ones old.
    ranks = mask.sum(1, keepdim=True) - mask.cumsum(1)
    center, scale, variation = _scale(context.nan_to_num(), mask, ranks, season)
    scaled = ((context - center) / scale).nan_to_num(0, 0, 0).float()

    length = context.shape[1]
    seasons = length // season
    counted = _counted(mask.unflatten(1, (seasons, season)))
    profile, recent_profile, trend = _seasonal(scaled, mask, counted)
    effect = scaled.new_zeros(len(scaled), length + horizon)
    if known.shape[2]:
        effect = _effect(scaled - profile.repeat(1, seasons), mask, known)
        scaled = (scaled - effect[:, :length]) * mask
        profile, recent_profile, trend = _seasonal(scaled, mask, counted)
    residuals = (scaled - profile.repeat(1, seasons)) * mask

    steps = torch.arange(horizon, device=context.device)
    levels = [
        mean(residuals, mask * (decay**ranks).clamp_min(_LEAST_WEIGHT)) for decay in _LEVEL_DECAYS
    ]
    profiles = [each[:, steps % season] for each in (profile, recent_profile)]
    bases = [*profiles, *levels, trend * (steps + 1), trend * season, effect[:, length:]]
    noise = _noise(scaled, residuals, mask, counted)
    summaries = [
        (shift > 0).float(),
        (torch.where(shift > 0, scale, variation).float() + 1e-3).log() / 2,
        noise.log(),
        profile.abs().mean(1, keepdim=True),
        (profile - recent_profile).abs().mean(1, keepdim=True),
        trend * season,
    ]
    return Parts(
        shift,
        center,
        scale,
        residuals.clamp(-_GREATEST_INPUT, _GREATEST_INPUT),
        mask,
        torch.cat(summaries, 1).clamp(-_GREATEST_INPUT, _GREATEST_INPUT),
        noise,
        torch.stack(torch.broadcast_tensors(*bases), -1),
    )


def _scale(
    values: torch.Tensor, mask: torch.Tensor, ranks: torch.Tensor, season: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the last season's mean, the mean deviation, and its ratio to the mean size."""
    weights = mask.double()
    last = (values * weights * (ranks == 0)).sum(1, keepdim=True)
    changes = values - last  # These are exactly 0 in a constant window.
    center = last + mean(changes, weights * (ranks < max(season, _LEAST_RECENT)))
    deviation = mean((changes - mean(changes, weights)).abs(), weights)
    size = mean(values.abs(), weights)
    count = weights.sum(1, keepdim=True).clamp_min(1)
    scale = torch.where(deviation > 0, deviation, _LONE_SCALE * size / count**3)
    return center, scale, (scale / size).nan_to_num()


def _counted(mask: torch.Tensor) -> torch.Tensor:
    """Return which values count towards the profile. Both are ``(windows, seasons, places)``."""
    sizes = mask.sum(2, keepdim=True)
    fullest = sizes.amax(1, keepdim=True)
    # A part of one season cannot be told from a trend.
    repeats = mask.sum(1, keepdim=True).amax(2, keepdim=True) > 1
    shows_season = repeats | (fullest == mask.shape[2])
    return mask * (shows_season & (sizes / fullest > _WHOLE_SEASON))


def _seasonal(
    values: torch.Tensor, mask: torch.Tensor, counted: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the season's mean profile, that of the recent seasons, and the trend a period."""
    season = counted.shape[2]
    values = values.unflatten(1, (-1, season))
    mask = mask.unflatten(1, (-1, season))
    pairs = mask[:, 1:] * mask[:, :-1]
    trend = mean(values.diff(dim=1).flatten(1), pairs.flatten(1)) / season
    places = torch.arange(season, device=values.device) - (season - 1) / 2
    deviations = values - mean(values, mask) - trend[..., None] * places
    ages = torch.arange(values.shape[1], device=values.device).flip(0)[:, None]
    recent = counted * (_PROFILE_DECAY**ages).clamp_min(_LEAST_WEIGHT)
    return mean(deviations, counted, 1)[:, 0], mean(deviations, recent, 1)[:, 0], trend


def _noise(
    values: torch.Tensor, residuals: torch.Tensor, mask: torch.Tensor, counted: torch.Tensor
) -> torch.Tensor:
    """Return the residuals' mean change, or the values' if the profile has absorbed the noise."""
    # A value that alone makes its place of the profile has no residual.
    shown = mask - (counted * (counted.sum(1, keepdim=True) == 1)).flatten(1)
    shown_pairs = shown[:, 1:] * shown[:, :-1]
    pairs = mask[:, 1:] * mask[:, :-1]
    of_values = mean(values.diff().abs(), pairs) + (pairs.sum(1, keepdim=True) == 0)
    has_enough = shown_pairs.sum(1, keepdim=True) >= _LEAST_CHANGES
    noise = torch.where(has_enough, mean(residuals.diff().abs(), shown_pairs), of_values)
    return noise + _LEAST_NOISE


def _effect(residuals: torch.Tensor, mask: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
    """Return the known columns' effect in each period, by a ridge regression in each window.

    It regresses changes on changes, so that a trend is not taken for an effect.
    """
    pairs = (mask[:, 1:] * mask[:, :-1])[..., None]
    causes = known[:, : mask.shape[1]].diff(dim=1) * pairs
    ridge = _RIDGE * torch.eye(known.shape[2], device=known.device)
    slopes = torch.linalg.solve(causes.mT @ causes + ridge, causes.mT @ residuals.diff()[..., None])
    effect: torch.Tensor = (known @ slopes)[..., 0]
    return effect
