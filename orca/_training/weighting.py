"""Weights a loss, so that several ranks and batches give the gradient of one large batch."""

import torch

from orca._batches.feeds.feed import FeedBatch
from orca._model.losses import BatchContext, Loss, LossDenominator, LossTerm
from orca._parallel.collective import Collective
from orca._runtime.log import warn


class BatchLosses:
    """Records the losses that are computed for one batch, for its statistics."""

    def __init__(self, context: BatchContext) -> None:
        self.context = context
        # The denominator of each loss that is not a plain mean over rows.
        self.denominators: list[LossDenominator] = []
        # The parts of the last loss that are reported separately, such as its heads.
        self.parts: dict[str, LossTerm] = {}

    def note(self, loss: Loss) -> list[LossTerm]:
        """Record a loss, and return its terms."""
        terms = [term.on_host() for term in loss.terms]
        self.denominators += [term.denominator for term in terms]
        self.parts = {name: term.on_host() for name, term in loss.parts.items()}
        return terms

    def weigh_gradient(self, loss: Loss) -> None:
        """Record a loss that a user's code has computed. In training, ``RankShare`` weights it."""
        self.note(loss)


class RankShare(BatchLosses):
    """One rank's part of a training batch.

    The strategy weights each rank's gradient by its share of the rows. That is exact for a mean
    over rows, and this class corrects it for any other denominator.
    """

    def __init__(self, context: BatchContext, item: FeedBatch, collective: Collective) -> None:
        super().__init__(context)
        self.rows = item.rows
        self.all_rows = item.total
        self.is_last_batch = item.last
        self._collective = collective
        # The denominator of each term over all ranks, and what the last term was multiplied by.
        self.totals: list[LossDenominator] = []
        self._factor: float | torch.Tensor = 1.0
        # Callbacks may call the criterion too, and not on all ranks.
        self.is_stepping = False

    @property
    def terms(self) -> int:
        """How many terms were weighted."""
        return len(self.totals)

    def reset(self) -> None:
        """Forget the losses so far, before the batch is computed again."""
        self.denominators = []
        self.totals = []
        self._factor = 1.0

    def weighted(self, loss: Loss) -> torch.Tensor:
        """Return the loss to run the backward pass on. All ranks call this together."""
        weighted = None
        for term in self.note(loss):
            factor = self._factor_for(term.denominator)
            value = term.value if _is_one(factor) else term.value * factor
            weighted = value if weighted is None else weighted + value
        return loss.value if weighted is None else weighted

    def weigh_gradient(self, loss: Loss) -> None:
        """Weight a loss with gradient hooks, as the user's code must see its value unchanged."""
        for term in self.note(loss):
            if self.is_stepping and term.value.requires_grad:
                factor = self._factor_for(term.denominator)
                if not _is_one(factor):
                    term.value.register_hook(lambda gradient, factor=factor: gradient * factor)

    def weigh_after_backward(self, loss: Loss, parameters: list[torch.Tensor]) -> None:
        """Weight the gradients of a loss of at most one term, after its backward pass."""
        for term in self.note(loss):
            factor = self._factor_for(term.denominator)
            for parameter in parameters:
                if parameter.grad is not None and not _is_one(factor):
                    parameter.grad.mul_(factor)

    def _factor_for(self, denominator: LossDenominator) -> float | torch.Tensor:
        share: float | torch.Tensor = 1.0
        total = None
        if denominator is not None:
            total = self._collective.sum_value(denominator if self.rows else denominator * 0)
            share = denominator / _or_one(total)
        self.totals.append(total)
        self._factor = 1.0
        if self.rows:  # Otherwise the strategy gives this rank no weight at all.
            self._factor = share * self.all_rows / self.rows
        return self._factor

    def loss_of_all_ranks(self, loss: torch.Tensor) -> torch.Tensor:
        """Return the loss that one process would have. All ranks call this together."""
        own = 0.0
        if self.rows:
            own = float(loss.detach() * self._factor) * self.rows / self.all_rows
        (total,) = self._collective.sum_numbers([own])
        return torch.tensor(total, dtype=torch.float64)


class Accumulation:
    """Tracks the batches whose gradients are accumulated into one optimizer update."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._batches = 0
        # Whether the current batch is followed by the update.
        self.is_last = False
        # The sum of the batches' denominators, and a scale that keeps each batch's factor near 1.
        self._denominator: float | torch.Tensor = 0
        self._unit = 1

    @property
    def is_first(self) -> bool:
        """Whether the current batch follows an update."""
        return self._batches == 0

    def begin(self, item: FeedBatch) -> None:
        """Start a batch, and decide whether it is the last before an update."""
        self.is_last = item.last or self._batches + 1 == self.length

    def end(self) -> None:
        """Count the current batch, or start over if it ended with an update."""
        self._batches = 0 if self.is_last else self._batches + 1

    def scaled(self, loss: torch.Tensor, share: RankShare) -> torch.Tensor:
        """Scale a batch's loss by its share of the update. ``rescale`` applies the last factor."""
        if self.length == 1:
            return loss
        if self.is_first:
            self._denominator = 0
            self._unit = share.all_rows
        of_rows = share.rows / share.all_rows
        denominator = _one_denominator(share)
        if denominator is None:  # Sums add up as they are.
            self._denominator = self._unit
            return loss * of_rows
        self._denominator = self._denominator + denominator
        return loss * (of_rows * denominator / self._unit)

    def rescale(self, optimizer: torch.optim.Optimizer) -> None:
        """Scale the accumulated gradients to those of the mean loss over all the batches."""
        if self.length == 1:
            return
        factor = self._unit / _or_one(self._denominator)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)


def _one_denominator(share: RankShare) -> LossDenominator:
    """Return the weight of a batch among the batches of an update, or None for a summed loss."""
    if not share.totals:
        return share.all_rows
    if share.terms == 1:
        return share.totals[0]
    distinct = {None if each is None else float(each) for each in share.totals}
    if len(distinct) > 1:
        warn(
            "The heads' losses are means over different things, such as weighted classes. With "
            "accumulate_steps each is then a mean within its batch, and the batches count by "
            "their rows, which is not quite what one large batch would give."
        )
        return share.all_rows
    return share.totals[0]


def _or_one(count: float | torch.Tensor) -> float | torch.Tensor:
    """Return 1 in place of 0. It does not branch, as that would wait for the GPU."""
    return count + (count == 0)


def _is_one(factor: float | torch.Tensor) -> bool:
    """Whether a factor is 1. A tensor is not compared, as that would wait for the GPU."""
    return not torch.is_tensor(factor) and abs(factor - 1) <= 1e-12
