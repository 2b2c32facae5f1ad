"""Directs the fit of an ensemble, in two stages.

In the *search*, the members train without the marked rows. Each is kept as it was in its best epoch
on those rows, and their best mixture is chosen there. In the *refit*, each part of that mixture
gets a member that trains on all rows: afresh and for as many epochs as that part had, or, if a
limit has cut the search short, on from that part's weights.
"""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from orca._batches import calling
from orca._batches.converter import BatchExtras
from orca._batches.feeds.feed import Feed, FeedBatch
from orca._model.ensemble import MEMBER_AXIS, Ensemble
from orca._model.member_optimizer import MemberOptimizer
from orca._runtime import randomness
from orca._runtime.log import logger, warn
from orca._training.marked_rows import MarkedRows, weights_and_marks
from orca._training.replica import TrainingReplica

# The search ends once so many epochs and steps have not lowered the mixture's loss by this share.
_PATIENCE_EPOCHS = 3
_PATIENCE_STEPS = 150
_LEAST_GAIN = 2.5e-3
# On few rows a member may win by luck. So the loss of a mixture is raised by a share: this number,
# times the sum of the squares of the members' shares, divided by the rows.
_CONCENTRATION_COST = 20
# Members begin afresh only if this share of their epochs is left. If they go on instead, they add
# the second share.
_LEAST_REFIT = 0.75
_CONTINUED_SHARE = 1 / 3
# A class that only the marked rows have begins with this share of an average class's probability.
_LEAST_CLASS_SHARE = 1e-4


@dataclass
class _Progress:
    """How far the fit has come. Checkpoints store these field names."""

    # "search", "refit" or "done".
    stage: str = "search"
    # The finished epochs of this stage.
    epochs: int = 0
    # Whether the fit began with trained members, which the refit must not start afresh.
    is_later_fit: bool = False
    # Each member's lowest loss on the marked rows, and the epoch in which it had that.
    losses: list[float] = field(default_factory=list)
    best_epochs: list[int] = field(default_factory=list)
    # The loss that the mixture has to beat, and the epoch in which it had that.
    mixture_loss: float = math.inf
    mixture_epoch: int = 0
    # The epoch of the refit after which each member is kept.
    refit_epochs: list[int] = field(default_factory=list)


def member_search(
    replica: TrainingReplica, feed: Feed, epoch_steps: float, stops_itself: bool
) -> "MemberSearch | None":
    """Return the search for a replica's ensemble, or None if its model is another."""
    model = replica.modules[0]
    if replica.recipe.trains_ensemble and isinstance(model, Ensemble):
        return MemberSearch(replica, model, feed, int(epoch_steps), stops_itself)
    layers = [layer for module in replica.modules for layer in module.modules()]
    if any(isinstance(layer, Ensemble) and layer.members.is_trainable for layer in layers):
        raise ValueError(
            "TableEnsemble has an optimizer and held-out rows of its own, so it cannot train as "
            "a module, from a creator or inside another model. Use Estimator.from_table."
        )
    return None


class MemberSearch:
    """Runs between the epochs of an ensemble's fit. All ranks make each call together."""

    def __init__(
        self,
        replica: TrainingReplica,
        model: Ensemble,
        feed: Feed,
        epoch_steps: int,
        stops_itself: bool,
    ) -> None:
        optimizer = replica.optimizers[0]
        assert isinstance(optimizer, MemberOptimizer)
        self._replica = replica
        self._model = model
        self._feed = feed
        self._optimizer = optimizer
        self._marked = MarkedRows(replica, model, feed)
        self._count = len(model.shares)
        self._stops_itself = stops_itself
        self._epoch_steps = epoch_steps
        self._patience = max(_PATIENCE_EPOCHS, math.ceil(_PATIENCE_STEPS / self._epoch_steps))
        self._progress: _Progress | None = None
        # The kept members' scores for the marked rows, once they are needed.
        self._kept_scores: torch.Tensor | None = None
        if model.notice and replica.rank == 0:
            warn(model.notice)

    def state_dict(self) -> dict[str, Any] | None:
        """Return the progress, or None before the first epoch."""
        return None if self._progress is None else dataclasses.asdict(self._progress)

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Continue from what ``state_dict`` returned."""
        self._progress = None if state is None else _Progress(**state)

    @property
    def is_done(self) -> bool:
        """Whether both stages have ended."""
        return self._progress is not None and self._progress.stage == "done"

    def begin_epoch(self) -> None:
        """Begin a search from the kept members, unless one is under way."""
        if self._progress is not None and not self.is_done:
            return
        model = self._model
        self._progress = _Progress(
            is_later_fit=bool(model.is_trained),
            losses=[math.inf] * self._count,
            best_epochs=[0] * self._count,
        )
        model.members.take(model.kept, torch.arange(self._count, device=model.shares.device))
        if not model.is_trained:
            self._start_from_class_shares()
        self._optimizer.restart(0)

    def _start_from_class_shares(self) -> None:
        """Have a classifier's members begin with the constant guess, which is slow to learn."""
        task = self._replica.recipe.task
        if task is None or not task.classifies:
            return
        own = torch.zeros(len(task.classes), dtype=torch.float64)
        for batch, extras, _ in self._feed.batches():
            _, labels = calling.split_batch(batch)
            weights = self._weights(extras)
            own.index_add_(0, labels.flatten().long().cpu(), weights.cpu().double())
        totals = self._replica.collective.combine(own, lambda ranks: torch.stack(ranks).sum(0))
        mean = totals.mean().clamp_min(torch.finfo(totals.dtype).tiny)
        self._model.prior.copy_((totals / mean + _LEAST_CLASS_SHARE).log())

    def weighted(self, item: FeedBatch) -> FeedBatch:
        """Return a batch whose marked rows have the weight 0 during the search."""
        assert item.extras is not None
        return item._replace(extras=item.extras._replace(weights=self._weights(item.extras)))

    def _weights(self, extras: BatchExtras | None) -> torch.Tensor:
        weights, marks = weights_and_marks(extras)
        assert self._progress is not None
        return weights * (marks == 0) if self._progress.stage == "search" else weights

    def end_epoch(self, epochs_left: int, is_whole: bool) -> None:
        """Keep the members that are due, and move to the next stage if it is time.

        ``epochs_left`` is how many more epochs the fit's limits allow.
        """
        progress = self._progress
        assert progress is not None
        progress.epochs += 1
        self._model.is_trained.fill_(True)
        if progress.stage == "search":
            self._keep_improved(progress)
            chosen = self._choose(progress)
            self._plan_refit(progress, chosen, epochs_left)
        elif is_whole:
            self._keep([each == progress.epochs for each in progress.refit_epochs])
            if progress.epochs == max(progress.refit_epochs):
                progress.stage = "done"

    def _keep(self, is_due: list[bool]) -> None:
        """Replace some kept members by the averaged weights of those that train."""
        due = self._model.shares.new_tensor(is_due).nonzero().flatten()
        averages = self._optimizer.averages()
        for name, kept in self._model.kept.named_parameters():
            kept.index_copy_(MEMBER_AXIS, due, averages[name].index_select(MEMBER_AXIS, due))

    def _keep_improved(self, progress: _Progress) -> None:
        self._replica.set_training(False)
        scores = self._marked.scores(self._optimizer.averages())
        losses = self._marked.losses(scores, self._each_alone())
        has_improved = [new < old for new, old in zip(losses, progress.losses, strict=True)]
        for member in range(self._count):
            if has_improved[member]:
                progress.losses[member] = losses[member]
                progress.best_epochs[member] = progress.epochs
        self._keep(has_improved)
        if all(has_improved):
            self._kept_scores = scores
        elif self._kept_scores is None or scores is None:
            self._kept_scores = self._marked.scores({})
        else:
            self._kept_scores[has_improved] = scores[has_improved]

    def _each_alone(self) -> torch.Tensor:
        return torch.diag(torch.ones_like(self._model.shares))

    def _choose(self, progress: _Progress) -> list[int]:
        """Mix the kept members in equal parts, by adding the one that helps most each time."""
        alone = self._each_alone()
        parts = torch.zeros_like(self._model.shares)
        chosen = []
        for size in range(1, self._count + 1):
            mixtures = (parts + alone) / size
            costs = mixtures.square().sum(1) * _CONCENTRATION_COST / self._marked.count
            found = self._marked.losses(self._kept_scores, mixtures)
            losses = [
                each + abs(each) * float(cost) for each, cost in zip(found, costs, strict=True)
            ]
            loss = min(losses)
            chosen.append(losses.index(loss))
            parts += alone[chosen[-1]]
        self._model.shares.copy_(parts / self._count)
        if loss + _LEAST_GAIN * abs(loss) < progress.mixture_loss:
            progress.mixture_loss = loss
            progress.mixture_epoch = progress.epochs
        return chosen

    def _plan_refit(self, progress: _Progress, chosen: list[int], epochs_left: int) -> None:
        """Begin the refit if the search is over, or if the refit needs all that is left.

        New members end up better than those that go on, but need as long as the search took.
        """
        best_epochs = [max(progress.best_epochs[member], 1) for member in chosen]
        has_stalled = progress.epochs - progress.mixture_epoch >= self._patience
        is_afresh = has_stalled and not progress.is_later_fit
        is_afresh = is_afresh and epochs_left >= _LEAST_REFIT * max(best_epochs)
        epochs = best_epochs
        if not is_afresh:
            epochs = [math.ceil(each * _CONTINUED_SHARE) for each in best_epochs]
        is_over = has_stalled and self._stops_itself
        if epochs_left and (is_over or epochs_left <= max(epochs)):
            progress.stage = "refit"
            progress.epochs = 0
            progress.refit_epochs = [min(each, epochs_left) for each in epochs]
            self._begin_refit(chosen, None if is_afresh else max(best_epochs))

    def _begin_refit(self, chosen: list[int], trained_epochs: int | None) -> None:
        """Let the chosen members go on after so many epochs, or with None begin afresh."""
        replica = self._replica
        model = self._model
        members = torch.tensor(chosen, device=model.shares.device)
        model.members.take(model.kept, members)
        # The model predicts as before, until each new member replaces the part that it stands for.
        model.kept.take(model.kept, members)
        model.shares.fill_(1 / self._count)
        self._kept_scores = None
        if trained_epochs is None:
            with randomness.seeded(randomness.derive(replica.seed, randomness.REFIT)):
                model.members.reset_parameters()
        self._optimizer.restart((trained_epochs or 0) * self._epoch_steps)
        if replica.rank == 0:
            logger.info("The members are chosen, and now train on all rows.")
