"""Tracks the per-epoch statistics of all of an estimator's fits, and the best epoch."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orca._batches.feeds import times
from orca._training.protocol import Stats
from orca.learn._metric_base import Metric, higher_is_better
from orca.learn.pytorch._history import History
from orca.learn.pytorch.callbacks._base import Callback
from orca.learn.pytorch.callbacks._best import EarlyStopping


class Best(NamedTuple):
    """The best epoch so far. ``badness`` is its statistic, signed so that lower is better."""

    key: str
    epoch: int
    badness: float


@dataclass(frozen=True)
class BestEpochRule:
    """Picks the best epoch: by EarlyStopping's criterion, or else the lowest ``val_loss``."""

    key: str = "val_loss"
    higher: bool = False
    margin: float = 0.0

    @classmethod
    def of(cls, callbacks: list[Callback], metrics: dict[str, Metric]) -> "BestEpochRule":
        """Return the rule of the first EarlyStopping among the callbacks, or the default."""
        for each in (each for each in callbacks if isinstance(each, EarlyStopping)):
            higher = each.mode == "max" if each.mode else higher_is_better(metrics, each.monitor)
            return cls(each.monitor, bool(higher), each.min_delta)
        return cls()

    def better(self, best: Best | None, stats: Stats) -> Best | None:
        """Return the better of ``best`` and the epoch that produced ``stats``."""
        best = best if best and best.key == self.key else None
        if not isinstance(value := stats.get(self.key), int | float):
            return best
        badness = -value if self.higher else value
        improves = badness < (best.badness if best else math.inf) - self.margin
        return Best(self.key, stats["epoch"], badness) if improves else best


@dataclass
class HistoryState:
    """Holds the epochs of the latest fit, which a checkpoint resumes, and those of earlier fits."""

    entries: list[Any] = field(default_factory=list)
    best: Best | None = None
    earlier: list[Any] = field(default_factory=list)
    earlier_best: Best | None = None

    def following(self) -> "HistoryState":
        """Return the state for the next fit, in which all epochs so far count as earlier."""
        return HistoryState([], None, self.earlier + self.entries, self._best_of_all())

    def _best_of_all(self) -> Best | None:
        before = self.earlier_best
        last = self.best
        if before and last and before.key == last.key and before.badness <= last.badness:
            return before
        return last or before

    def of_last_fit(self) -> History:
        """Return the latest fit's History, which is the result of ``fit``."""
        return _history(self.entries, self.best)

    def of_all(self) -> History:
        """Return a copy of the History of all fits."""
        return _history(copy.deepcopy(self.earlier + self.entries), self._best_of_all())

    def to_state(self, storable: Callable[[Any], Any]) -> dict[str, Any]:
        """Return what a checkpoint stores in addition to the last fit's epochs."""
        return {
            "best": self.best and tuple(self.best),
            "earlier": list(map(storable, self.earlier)),
            "earlier_best": self.earlier_best and tuple(self.earlier_best),
        }

    @classmethod
    def from_checkpoint(cls, saved: dict[str, Any]) -> "HistoryState":
        """Read the state from a checkpoint."""
        rest = saved["chronicle"]
        best = rest["best"] and Best(*rest["best"])
        earlier_best = rest["earlier_best"] and Best(*rest["earlier_best"])
        entries = list(map(_from_stored, saved["history"]))
        return cls(entries, best, list(map(_from_stored, rest["earlier"])), earlier_best)


def _from_stored(entry: Any) -> Any:
    if isinstance(entry, list):
        return list(map(_from_stored, entry))
    if "cutoff" in entry:
        return {**entry, "cutoff": times.from_state(entry["cutoff"])}
    return entry


def _history(entries: list[Any], best: Best | None) -> History:
    history = History(entries)
    history.best_epoch = best.epoch if best else None
    return history
