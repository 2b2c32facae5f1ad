"""Collects the values of ``self.log``, and reduces them as Lightning does, over all ranks."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from orca._arrow.nested import plain
from orca._parallel.collective import Collective
from orca._runtime.log import warn
from orca.learn import _torchmetrics
from orca.learn.pytorch._meters import discarding

_FOLDS = {"max": torch.maximum, "min": torch.minimum}


@dataclass
class _Entry:
    """The values that one rank has logged under one name."""

    how: str
    on_step: bool
    on_epoch: bool
    # Whether it comes from a hook outside the batches, and whether that asked for the ranks' mean.
    alone: bool
    synced: bool
    # The path of the torchmetrics object, if it is one.
    metric: str | None
    total: Any = None
    weight: float = 0
    # The value of the latest batch that gave one, its weight, and that batch's number.
    last: Any = None
    last_weight: float = 0
    last_at: int = -1


class ResultCollection:
    """Holds the values logged since the last ``collect``.

    ``latest`` keeps the most recent value of every name that was ever logged.
    """

    def __init__(self, metrics: dict[str, Any]) -> None:
        self.metrics = metrics
        self.latest: dict[str, Any] = {}
        self._entries: dict[str, _Entry] = {}
        # The torchmetrics objects that were logged, and are to be reset with the pass.
        self._used: set[str] = set()
        # The current batch's number (-1 outside batches) and rows, and whether it trains.
        self.batch = -1
        self.rows = 0
        self.training = False

    def __deepcopy__(self, memo: object) -> "ResultCollection":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ({},)

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Stand in for ``LightningModule.log``. Every value is shown, and covers all ranks."""
        if discarding.get():
            return
        stepwise = self.training and self.batch >= 0
        if (entry := self._entries.get(name)) is None:
            on_step = stepwise if on_step is None else on_step
            on_epoch = not stepwise if on_epoch is None else on_epoch
            path = self._path(name, value) if _torchmetrics.is_metric(value) else None
            entry = _Entry(
                _reduction(reduce_fx), on_step, on_epoch, self.batch < 0, sync_dist, path
            )
            self._entries[name] = entry
        weight = (self.rows if self.batch >= 0 else 1) if batch_size is None else batch_size
        if entry.metric is not None:
            self._used.add(entry.metric)
            if not (entry.on_step and stepwise):
                return
            value = _torchmetrics.of_last_batch(value)
        if value is not None or entry.metric is None:
            self._add(name, entry, _number(name, value), float(weight), stepwise)

    def _path(self, name: str, metric: Any) -> str:
        for path in (path for path, each in self.metrics.items() if each is metric):
            return path
        raise ValueError(
            f"The metric that is logged as {name!r} must be an attribute of the module."
        )

    def _add(
        self, name: str, entry: _Entry, value: torch.Tensor, weight: float, step: bool
    ) -> None:
        if entry.on_step and step:
            entry.last = value
            entry.last_weight = weight
            entry.last_at = self.batch
            self.latest |= dict.fromkeys([name, *[f"{name}_step"] * entry.on_epoch], value)
        part = value * weight if entry.how == "mean" else value
        fold = _FOLDS.get(entry.how, torch.add)
        earlier = None if entry.total is None else torch.as_tensor(entry.total, dtype=part.dtype)
        entry.total = part if earlier is None else fold(earlier, part)
        entry.weight += weight

    def of_this_step(self, name: str, collective: Collective) -> float | None:
        """Return a name's mean over all ranks' current batches, or else its latest value."""
        entry = self._entries.get(name) or self._entries.get(name.removesuffix("_step"))
        own = [0.0, 0.0]
        if entry is not None and entry.last_at == self.batch >= 0:
            own = [float(entry.last) * entry.last_weight, entry.last_weight]
        total, weight = collective.sum_numbers(own)
        if weight:
            return total / weight
        return collective.broadcast(plain(self.latest.get(name)))

    def collect(
        self, collective: Collective, whole: bool = False, partial: Sequence[str] = ()
    ) -> dict[str, float]:
        """Return all ranks' values, and start afresh. The torchmetrics objects are merged already.

        With ``whole``, hooks outside the batches have seen the outputs of all ranks. ``partial``
        names what they have read that covers one rank's rows alone.
        """
        own = self._plain()
        self._entries = {}
        values: dict[str, float] = {}
        ranks = collective.combine((own, self.rows), list)
        for name in dict.fromkeys(name for entries, _ in ranks for name in entries):
            found = [(_Entry(**entries[name]), rows) for entries, rows in ranks if name in entries]
            first = found[0][0]
            newest = max(each.last_at for each, _ in found)
            if steps := [(e.last, e.last_weight) for e, _ in found if e.last_at == newest >= 0]:
                values[f"{name}_step" if first.on_epoch else name] = _reduced(first.how, steps)
            if first.on_epoch:
                if first.metric is None:
                    value = _of_epoch(name, found, whole, partial)
                else:
                    self._used.add(first.metric)
                    value = float(_number(name, self.metrics[first.metric].compute()))
                values |= dict.fromkeys([name, *[f"{name}_epoch"] * first.on_step], value)
        self.latest |= values
        return values

    def take_used(self) -> list[Any]:
        """Return the torchmetrics objects that were logged since this was last called."""
        used = self._used
        self._used = set()
        return [self.metrics[path] for path in sorted(used)]

    def drop_batches(self) -> None:
        """Forget what the batches of an unfinished epoch have logged, as it starts again."""
        self._entries = {name: each for name, each in self._entries.items() if each.alone}
        for metric in self.take_used():
            metric.reset()

    def _plain(self) -> dict[str, dict[str, Any]]:
        return {name: plain(vars(each)) for name, each in self._entries.items()}

    def state(self) -> dict[str, Any]:
        """Return what a snapshot keeps."""
        return {"entries": self._plain(), "latest": plain(self.latest), "used": sorted(self._used)}

    def restore(self, state: dict[str, Any]) -> None:
        """Restore what ``state`` returned."""
        self._entries = {name: _Entry(**each) for name, each in state["entries"].items()}
        self._used = set(state["used"]) & set(self.metrics)
        self.latest.clear()
        self.latest |= state["latest"]


def _reduction(given: Any) -> str:
    name = str(getattr(given, "__name__", given)).lower().replace("avg", "mean")
    if name not in ("mean", "sum", "min", "max"):
        raise ValueError(f"self.log's reduce_fx is mean, sum, min or max, not {given!r}.")
    return name


def _number(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, numbers.Real):
        return torch.tensor(float(value), dtype=torch.float64)
    if not torch.is_tensor(value) or value.numel() != 1:
        raise ValueError(f"self.log takes one number, and got {value!r:.80} for {name!r}.")
    return value.detach().reshape(()).to(torch.float64, copy=True)


def _reduced(how: str, pairs: list[tuple[float, float]]) -> float:
    values = [value for value, _ in pairs]
    if how != "mean":
        return float({"sum": sum, "min": min, "max": max}[how](values))  # type: ignore[operator]
    weight = sum(weight for _, weight in pairs)
    return sum(value * own for value, own in pairs if own) / weight if weight else math.nan


def _of_epoch(
    name: str, found: list[tuple[_Entry, int]], whole: bool, partial: Sequence[str]
) -> float:
    """Reduce the ranks' entries for one name to the value of the epoch."""
    first = found[0][0]
    means = [e.total / e.weight if first.how == "mean" and e.weight else e.total for e, _ in found]
    if not first.alone:
        return _reduced(first.how, [(m, e.weight) for m, (e, _) in zip(means, found, strict=True)])
    alike = all(math.isclose(each, means[0], rel_tol=1e-9) for each in means)
    if alike and (whole or not first.synced):
        return float(means[0])
    # With sync_dist or a reduce_fx, the user has said how the ranks' values are to be joined.
    unexpected = not (alike or first.synced or first.how != "mean" or all(map(math.isnan, means)))
    if unexpected and partial:
        raise ValueError(
            f"The workers log different values as {name!r} at the end of an epoch, as each has "
            f"{partial[0]} from its own rows alone. Use a torchmetrics object, or keep the steps' "
            "outputs in a list on the module. For the workers' mean, log it with sync_dist=True."
        )
    if unexpected:  # It may be a time, or an amount of memory.
        warn(
            f"The workers log different values as {name!r} at the end of an epoch, so the result "
            "is their mean. If that is what you want, log it with sync_dist=True. If not, use a "
            "torchmetrics object, or keep the steps' outputs in a list on the module."
        )
    return _reduced(
        first.how, [(m, rows or 1e-9) for m, (_, rows) in zip(means, found, strict=True)]
    )
