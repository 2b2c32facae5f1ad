"""Finds a window's one lasting jump, which would else be taken for a trend and a season."""

import torch

# A jump is this many times any other unusual change. A spike has two such changes, and so is none.
_LEAST_RATIO = 3.0
# It takes so many changes to tell, so many seasons to know the usual one, and so many values from
# the jump on to see that it lasts.
_LEAST_CHANGES = 16
_LEAST_SEASONS = 3
_LEAST_SINCE = 3


def removed(context: torch.Tensor, known: torch.Tensor, season: int) -> torch.Tensor:
    """Return the contexts, with the values before a jump moved to the level after it."""
    changes = _unusual_changes(context, season)
    sizes, places = changes.nan_to_num().abs().topk(2)
    place = places[:, :1]
    is_before = torch.arange(context.shape[1], device=context.device) < place
    moved = context + changes.gather(1, place) * is_before

    is_jump = sizes[:, :1] > _LEAST_RATIO * sizes[:, 1:]
    is_jump &= (~changes.isnan()).sum(1, keepdim=True) >= _LEAST_CHANGES
    is_jump &= (~context.isnan() & ~is_before).sum(1, keepdim=True) >= _LEAST_SINCE
    # A gap may hide the other side of a spike.
    is_jump &= _deviation(moved) < _deviation(context)
    # If the known columns change most just then, it is their effect, which ends when they do.
    causes = known.diff(dim=1, prepend=known[:, :1]).abs().sum(2)
    cause = causes.gather(1, place)
    is_jump &= (cause == 0) | (cause < causes.amax(1, keepdim=True))
    return torch.where(is_jump, moved, context)


def _unusual_changes(context: torch.Tensor, season: int) -> torch.Tensor:
    """Return the change up to each value, less the median change at its place in the season."""
    changes = context.diff(prepend=torch.full_like(context[:, :1], torch.nan))
    changes = changes.unflatten(1, (-1, season))
    counts = (~changes.isnan()).sum(1, keepdim=True)
    # NaN sorts last. nanmedian has no deterministic form on a GPU.
    usual = changes.sort(1).values.gather(1, counts // 2)
    return torch.where(counts >= _LEAST_SEASONS, changes - usual, torch.nan).flatten(1)


def _deviation(context: torch.Tensor) -> torch.Tensor:
    return (context - context.nanmean(1, keepdim=True)).abs().nanmean(1, keepdim=True)
