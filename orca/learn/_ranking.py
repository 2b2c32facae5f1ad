"""The base of the ranking metrics. Tied scores count as the mean over all their orders."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from orca._runtime.arguments import check_count
from orca.errors import DataError
from orca.learn import _losses
from orca.learn._classifier import OnTensors
from orca.learn._heads import Head
from orca.learn._metric_base import Exchange

# About so many rows are sorted at a time, which keeps the time linear and the work in the cache.
_SORTED_ROWS = 1 << 15
# Three arrays: each row's group, its score and its relevance.
Rows = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Ranked:
    """Rows sorted by group, and within each group from the highest score down."""

    # For each row: its group's number from 0, its place in that from 0, and its relevance.
    group: np.ndarray
    place: np.ndarray
    gain: np.ndarray
    # The number of its run of equal scores, and the first row of each run.
    run: np.ndarray
    firsts: np.ndarray

    @classmethod
    def of(cls, groups: np.ndarray, scores: np.ndarray, gains: np.ndarray) -> "Ranked":
        """Sort some whole groups."""
        order = np.lexsort((-scores, groups))
        groups = groups[order]
        scores = scores[order]
        begins = np.r_[True, groups[1:] != groups[:-1]]
        steps = begins | np.r_[True, scores[1:] != scores[:-1]]
        group = begins.cumsum() - 1
        place = np.arange(len(order)) - np.flatnonzero(begins)[group]
        return cls(group, place, gains[order], steps.cumsum() - 1, np.flatnonzero(steps))

    def first_hits(self) -> np.ndarray:
        """Return the chance that each place holds its group's first relevant row."""
        sizes = np.bincount(self.run)
        hits = np.bincount(self.run, self.gain > 0)
        with_hits = np.flatnonzero(hits)
        earliest = with_hits[np.unique(self.group[self.firsts[with_hits]], return_index=True)[1]]
        size = sizes[self.run]
        count = hits[self.run]
        later = size - 1 - (np.arange(len(self.run)) - self.firsts[self.run])
        rows = np.isin(self.run, earliest) & (later >= count - 1)
        chances = np.zeros(len(rows))
        size = size[rows]
        count = count[rows]
        chances[rows] = np.exp(_log_choices(later[rows], count - 1) - _log_choices(size, count))
        return chances


def _log_choices(among: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    logs = torch.tensor(np.stack([among, chosen, among - chosen]) + 1.0).lgamma().numpy()
    return logs[0] - logs[1] - logs[2]


class Ranking(OnTensors):
    """A metric that is averaged over groups. A group without a relevant row counts as 0."""

    higher_is_better = True
    _takes_groups = True
    _ignored: int | None = None

    def __init__(self, k: int | None = None, *, output: Head | None = None) -> None:
        """Create the metric.

        With ``group_col``, the rows of each group are ranked, and a row's label is its relevance.
        Without it, each row holds a score for every item, and its label is the index of the
        relevant item, or the relevance of each item.

        Args:
            k: Count only the ``k`` highest scores of each group. None counts all.
            output: For a model with several outputs, the key or position of the one to measure.
                It is compared with the label of the same name or position.
        """
        check_count("k", k, optional=True)
        super().__init__(output=output)
        self.k = k

    def _follow(self, loss: Any) -> None:
        self._ignored = _losses.ignored_class(loss)

    def _worth(self, places: np.ndarray) -> np.ndarray:
        """Return what a relevant row is worth at each place, if that is within ``k``."""
        raise NotImplementedError

    def _cut(self, places: np.ndarray) -> np.ndarray:
        return self._worth(places) * (places < (self.k or math.inf))

    def _total(self, ranked: Ranked) -> float:
        """Return the sum of the metric over some groups."""
        return float((ranked.first_hits() * self._cut(ranked.place)).sum())

    def _measure(self, output: Any, target: Any) -> dict[str, Any]:
        scores, labels = self._tensors(output, target)
        scores = scores.cpu()
        labels = labels.cpu()
        groups = self._groups(scores.device)
        if groups is None:
            return self._of_items(scores, labels)
        if scores.shape[1:] == (2,):  # The second of two classes is the relevant one.
            scores = scores[:, 1] - scores[:, 0]
        if scores.numel() != len(groups) or labels.numel() != len(groups):
            raise DataError(
                f"With group_col, {self._name} needs one score and one label a row, and got the "
                f"shapes {tuple(scores.shape)} and {tuple(labels.shape)}."
            )
        rows = groups.numpy().copy(), scores.flatten().numpy().copy(), self._gains(labels)
        return {"rows": [rows], "nan": int(scores.isnan().sum())}

    def _gains(self, labels: torch.Tensor) -> np.ndarray:
        wrong = labels[~(labels.double() >= 0)]  # Also NaN.
        if len(wrong):
            raise DataError(
                f"{self._name} found the relevance {wrong[0].item()}. Use 0 for the rows that are "
                "not relevant, and more for the others."
            )
        return labels.flatten().double().numpy().copy()

    def _of_items(self, scores: torch.Tensor, labels: torch.Tensor) -> dict[str, Any]:
        """Measure rows that score all items. A label is the relevant item, or each item's gain."""
        if scores.ndim != 2 or scores.shape[1] == 1:
            raise DataError(
                f"{self._name} got an output of shape {tuple(scores.shape)}. Pass group_col to "
                "rank the rows of each group, or have the model score all items in each row."
            )
        rows, items = scores.shape
        totals = {"nan": int(scores.isnan().sum())}
        if labels.shape == scores.shape:
            flat = np.arange(rows).repeat(items), scores.flatten().numpy(), self._gains(labels)
            return {**totals, "sum": self._total(Ranked.of(*flat)), "count": rows}
        if labels.numel() != rows:
            raise self._mismatch(scores, labels)
        if self._ignored is not None:
            counted = labels.flatten() != self._ignored
            scores = scores[counted]
            labels = labels.flatten()[counted]
        wrong = labels[(labels < 0) | (labels >= items) | (labels != labels.long())]
        if len(wrong):
            raise DataError(
                f"{self._name} found the label {wrong[0].item()}, but the items are 0 to "
                f"{items - 1}. Number them from 0."
            )
        own = scores.gather(1, labels.long().reshape(-1, 1))
        above = (scores > own).sum(1).numpy()
        tied = (scores == own).sum(1).clamp_min(1).numpy()
        sums = np.r_[0, self._cut(np.arange(items)).cumsum()]
        total = float(((sums[above + tied] - sums[above]) / tied).sum())
        return {**totals, "sum": total, "count": len(own)}

    def _exchange_rows(self, exchange: Exchange, ranks: int) -> None:
        """Send each group's rows to one rank, and measure the groups that arrive here."""
        own = self._totals.pop("rows", [])
        outgoing: list[Any] = [None] * ranks
        if own:
            rows = _concatenate(own)
            outgoing = _split(rows, rows[0] % ranks, ranks)
        received = [each for each in exchange(outgoing) if each and len(each[0])]
        if not received:
            return
        rows = _concatenate(received)
        groups = rows[0] // ranks
        count = min(len(groups) // _SORTED_ROWS + 1, 1 << 16)
        for part in _split(rows, groups % count, count):
            if len(part[0]):
                ranked = Ranked.of(*part)
                self._add({"sum": self._total(ranked), "count": int(ranked.group[-1]) + 1})

    def compute(self) -> float:
        """Return the metric of the batches so far: NaN if they had no rows, or a NaN score."""
        return math.nan if self._totals.get("nan") else float(super().compute())


def _concatenate(pieces: list[Rows]) -> Rows:
    """Join pieces of rows. The list is emptied, which frees their memory."""
    rows = pieces[0]
    if len(pieces) > 1:
        rows = tuple(np.concatenate(column) for column in zip(*pieces, strict=True))
    pieces.clear()
    return rows


def _split(rows: Rows, parts: np.ndarray, count: int) -> list[Rows]:
    """Split rows into ``count`` parts. ``parts`` has the number of each row's part."""
    order = np.argsort(parts.astype(np.uint16), kind="stable")  # Narrow, for NumPy's radix sort.
    ends = np.bincount(parts, minlength=count).cumsum()[:-1]
    by_column = [np.split(column[order], ends) for column in rows]
    return list(zip(*by_column, strict=True))
