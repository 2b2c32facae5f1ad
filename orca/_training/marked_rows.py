"""Scores an ensemble's members, and mixtures of them, on the rows that are marked for that."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from orca._arrow import nested
from orca._batches import calling
from orca._batches.converter import BatchExtras
from orca._batches.feeds import marking
from orca._batches.feeds.feed import Feed
from orca._model.ensemble import Ensemble
from orca._model.losses import BatchContext
from orca._training.replica import TrainingReplica
from orca.errors import DataError

_BATCH_ROWS = 512
# With many classes, fewer rows are scored, so that all members' scores stay within this number.
_MOST_SCORES = 1 << 24


def weights_and_marks(extras: BatchExtras | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weights of a batch's rows, which are 1 without ``weight_col``, and their marks."""
    assert extras is not None
    assert extras.marks is not None
    if extras.weights is None:
        return torch.ones_like(extras.marks), extras.marks
    return extras.weights, extras.marks


class MarkedRows:
    """This rank's marked rows, as tensors. All ranks call ``losses`` together."""

    def __init__(self, replica: TrainingReplica, model: Ensemble, feed: Feed) -> None:
        self._replica = replica
        self._model = model
        task = replica.recipe.task
        classes = len(task.classes) if task is not None and task.classifies else 1
        # The marks of a cut in time exceed the usual limit if the last time has many rows.
        limit = min(2 * marking.MOST_ROWS, _MOST_SCORES // (classes * len(model.shares)))
        rows = _gathered(feed, math.ceil(limit / replica.world_size))
        self._rows = replica.upload(rows) if replica.on_gpu else rows
        (self.count,) = replica.collective.sum_numbers([0 if rows is None else len(rows[1])])

    @torch.no_grad()
    def scores(self, weights: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
        """Return what the members would give with these weights, or None if there are no rows."""
        if self._rows is None:
            return None
        batch, row_weights = self._rows
        features, _ = calling.split_batch(batch)
        parts = []
        for start in range(0, len(row_weights), _BATCH_ROWS):
            numbers, categories, *others = _take(features, slice(start, start + _BATCH_ROWS))
            inputs = (numbers, categories, others[0] if others else {})
            parts.append(torch.func.functional_call(self._model.kept, dict(weights), inputs))
        return torch.cat(parts, 1)

    @torch.no_grad()
    def losses(self, scores: torch.Tensor | None, mixtures: torch.Tensor) -> list[float]:
        """Return the estimator's loss over all ranks, for each row of shares in ``mixtures``."""
        sums = [0.0] * len(mixtures)
        denominator = 0.0
        if self._rows is not None and scores is not None:
            batch, weights = self._rows
            _, target = calling.split_batch(batch)
            context = BatchContext(len(weights), weights)
            for place, shares in enumerate(mixtures):
                used = shares.nonzero().flatten()
                output = self._model.mix(scores[used], shares[used])
                loss = self._replica.compute_loss(output, target, context)
                assert loss is not None
                denominator = float(loss.terms[0].denominator or 0)
                sums[place] = float(loss.value) * denominator
        *sums, denominator = self._replica.collective.sum_numbers([*sums, denominator])
        if not denominator:
            raise DataError(
                "The rows on which the ensemble chooses its members were all skipped, or all have "
                "the weight 0. Pass more rows that count."
            )
        return [each / denominator for each in sums]


def _gathered(feed: Feed, limit: int) -> tuple[Any, torch.Tensor] | None:
    """Return up to about ``limit`` marked rows as one batch, and their weights."""
    pieces = []
    count = 0
    for batch, extras, _ in feed.batches():
        weights, marks = weights_and_marks(extras)
        marked = (marks == marking.SCORED).nonzero().flatten()
        pieces.append(_take((batch, weights), marked))
        count += len(marked)
        if count >= limit:
            break
    if not count:
        return None
    joined: tuple[Any, torch.Tensor] = nested.apply(lambda *parts: torch.cat(parts), *pieces)
    return joined


def _take(tree: Any, rows: slice | torch.Tensor) -> Any:
    return nested.apply(lambda tensor: tensor[rows], tree)
