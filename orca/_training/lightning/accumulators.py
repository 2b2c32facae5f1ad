"""Merges what a module accumulates over batches: torchmetrics objects, output lists and sums."""

import contextlib
import copy
import functools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from orca._arrow import nested
from orca._model.checkpoint_file import can_hold
from orca._model.untracked_state import TORCHS_OWN, checksum
from orca._parallel.collective import Collective
from orca._runtime.log import warn
from orca._runtime.tensors import has_values
from orca._training.lightning import inspection
from orca.learn import _torchmetrics

# A layer's path, the name of its attribute, and the keys of the dicts within that.
AttributePath = tuple[Any, ...]
# The hooks that run for each batch.
_OF_BATCHES = [
    "training_step",
    "validation_step",
    "test_step",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_after_batch_transfer",
    *(f"on_{s}_batch_{m}" for s in ("train", "validation", "test") for m in ("start", "end")),
]
# Only values that are smaller than this are looked at as counters.
_COUNTER_SIZE = 10_000


class Change(NamedTuple):
    """How a pass has changed one list or counter on one rank."""

    # Its length, its value, or the checksum of its values.
    mark: float
    # Whether it grew by exactly the number of rows in the pass.
    counts_rows: bool


Changes = dict[AttributePath, Change]


class Coverage(NamedTuple):
    """Describes which rows lie behind the attributes that an epoch-end hook reads."""

    # Whether the hook sees values from all ranks.
    whole: bool
    # The names of the attributes that cover only this rank's rows.
    partial: list[str]


def _on(device: torch.device | str, value: Any) -> Any:
    return nested.apply(lambda t: t.detach().to(device) if torch.is_tensor(t) else t, value)


def _within(
    place: AttributePath, holder: dict[Any, Any], key: Any
) -> Iterator[tuple[AttributePath, Any, Any]]:
    if isinstance(inner := holder[key], dict) and len(place) < 4 and len(inner) < 100:
        for each in (each for each in inner if type(each) in (str, int)):
            yield from _within((*place, each), inner, each)
    else:
        yield place, holder, key


def _mark(value: Any) -> float | None:
    """Return a number that changes when a counter does, or None for any other value."""
    if has_values(value) and value.numel() < _COUNTER_SIZE:
        if value.numel() != 1 or value.is_complex() or value.isnan():
            return checksum(value)
        value = value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "iuf" and value.size < _COUNTER_SIZE:
        return zlib.crc32(value.tobytes())
    if isinstance(value, np.integer | np.floating):
        value = value.item()
    if type(value) in (int, float) and value == value:
        return float(value)
    return None


def _copied(value: Any) -> Any:
    if torch.is_tensor(value):
        return value.detach().clone()
    return copy.copy(value)


def _differs_by_rank(place: AttributePath, ranks: list[Changes]) -> bool:
    """Whether a counter depends on the rank's own rows.

    A count of steps is equal on all ranks. A count of rows may be equal too, but only by chance.
    """
    changes = [each.get(place) for each in ranks]
    return len(set(changes)) > 1 or any(each.counts_rows for each in changes if each)


def _are_copies(ranks: list[list[Any]]) -> bool:
    """Whether all ranks hold identical float tensors, which are then weights and not outputs."""

    def sums(items: list[Any]) -> list[int | None]:
        fit = (has_values(t) and t.is_floating_point() and t.ndim > 0 for t in items)
        return [checksum(each) if ok else None for each, ok in zip(items, fit, strict=True)]

    first = sums(ranks[0])
    return None not in first and all(sums(each) == first for each in ranks[1:])


class Accumulators:
    """Tracks the metrics, lists and counters that a module fills from this rank's rows.

    While an epoch-end hook runs, they are replaced with the values over all ranks.
    """

    def __init__(self, module: nn.Module, device: torch.device, ranks: int) -> None:
        self._module = module
        self._device = device
        self._ranks = ranks
        self.metrics: dict[str, Any] = {}
        self.find_metrics()
        self._reached = functools.cache(functools.partial(inspection.names_reached, module))
        self._added_to = inspection.only_added_to(module, _OF_BATCHES)
        self._built = self._lengths()
        self._built_sums = self._sums()
        self._before = self._marks()

    def find_metrics(self) -> None:
        """Take note of the torchmetrics objects that the module has now."""
        self.metrics.update(_torchmetrics.within(self._module))
        if self._ranks > 1:
            _torchmetrics.keep_apart(self.metrics.values())

    def _slots(self) -> Iterator[tuple[AttributePath, Any, Any]]:
        """Yield the place, the containing dict and the key of each custom attribute of a layer."""
        for path, layer in self._module.named_modules():
            if path not in self.metrics:
                for name in [name for name in vars(layer) if name not in TORCHS_OWN]:
                    yield from _within((path, name), vars(layer), name)

    def _lists(self) -> dict[AttributePath, list[Any]]:
        return {place: own[key] for place, own, key in self._slots() if type(own[key]) is list}

    def _lengths(self) -> dict[AttributePath, int]:
        return {place: len(each) for place, each in self._lists().items()}

    def _sums(self) -> dict[AttributePath, Any]:
        """Return copies of the counters that the batches only add to."""
        return {
            place: _copied(own[key])
            for place, own, key in self._slots()
            if len(place) == 2 and key in self._added_to and _mark(own[key]) is not None
        }

    def _attributes(self, place: AttributePath) -> dict[str, Any]:
        return vars(self._module.get_submodule(place[0]))

    def _marks(self) -> dict[AttributePath, float]:
        """Return the length of each list, and the value of each counter."""
        found = {place: own[key] for place, own, key in self._slots()}
        for path, layer in self._module.named_modules():
            found |= {(path, name): each for name, each in layer.named_buffers(recurse=False)}
        marks = {place: _mark(each) for place, each in found.items()}
        return {place: each for place, each in marks.items() if each is not None} | self._lengths()

    def begin(self) -> None:
        """Record the lists' lengths and the counters' values before a pass."""
        self._before = self._marks()

    def changed(self, rows: int) -> Changes:
        """Return the lists and the counters that a pass over so many rows has changed."""
        changes = {}
        for place, mark in self._marks().items():
            before = self._before.get(place, 0)
            if mark != before:
                changes[place] = Change(mark, counts_rows=mark - before == rows)
        return changes

    def _states(self) -> dict[str, Any]:
        used = {path: each for path, each in self.metrics.items() if _torchmetrics.is_used(each)}
        return {path: _torchmetrics.state_of(each) for path, each in used.items()}

    def _take(self, ranks: list[dict[str, Any]]) -> None:
        for path, metric in self.metrics.items():
            if states := [_on(self._device, each[path]) for each in ranks if path in each]:
                _torchmetrics.merge(metric, states)
            else:
                _torchmetrics.clear(metric)

    @contextlib.contextmanager
    def metrics_of_all(self, collective: Collective) -> Iterator[None]:
        """Merge the torchmetrics objects over all ranks within a ``with`` block.

        Afterwards, only rank 0 keeps the state that the block did not reset.
        """
        if collective.size > 1 and self.metrics:
            self._take(collective.combine(_on("cpu", self._states()), list))
        yield
        for metric in self.metrics.values() if collective.rank else ():
            _torchmetrics.clear(metric)

    @contextlib.contextmanager
    def rows_of_all(
        self, collective: Collective, hook: str, changed: Changes
    ) -> Iterator[Coverage]:
        """Merge the lists and sums that a hook reads over all ranks, within a ``with`` block."""
        if collective.size == 1 or self._asks_other_ranks(hook):
            yield Coverage(True, [])
            return
        names = self._reached(hook)
        read = {place: each for place, each in changed.items() if place[1] in names}
        ranks = collective.combine((read, set(self._lists()), set(self._sums())), list)
        changes = [each for each, _, _ in ranks]
        places = sorted(set().union(*changes), key=str)
        lists = [p for p in places if any(p in own_lists for _, own_lists, _ in ranks)]
        counters = [p for p in places if p not in lists]
        uneven = [p for p in counters if _differs_by_rank(p, changes)]
        sums = [p for p in counters if any(p in own_sums for _, _, own_sums in ranks)]
        # A hook that divides by the trainer's count of batches expects one rank's sum.
        if set(sums).isdisjoint(uneven) or "num_training_batches" in names:
            sums = []
        partial = [".".join(filter(None, map(str, p))) for p in uneven if p not in sums]
        with self._joined(collective, lists) as joined, self._added_up(collective, sums):
            yield Coverage(joined or bool(sums), partial)

    def _asks_other_ranks(self, hook: str) -> bool:
        names = self._reached(hook)
        by_strategy = {"strategy", "reduce"} <= names
        return by_strategy or any(name.startswith(("all_gather", "all_reduce")) for name in names)

    @contextlib.contextmanager
    def _joined(self, collective: Collective, places: list[AttributePath]) -> Iterator[bool]:
        """Concatenate lists in rank order within a block, and yield whether any was joined."""
        lists = self._lists()
        own = {p: lists[p][self._built.get(p, 0) :] for p in places if p in lists}
        ranks = collective.combine(_on("cpu", own), list)
        joined = {}
        for place in places:
            tails = [each.get(place, []) for each in ranks]
            if not _are_copies(tails):
                joined[place] = _on(self._device, [each for tail in tails for each in tail])
                self._list_at(place)[self._built.get(place, 0) :] = joined[place]
        yield bool(joined)
        lengths = self._lengths()
        spans = {}
        for place, items in joined.items():
            start = self._built.get(place, 0)
            if items and lengths.get(place, 0) >= start + len(items):
                spans[place] = slice(start, start + len(items))
        # The hook may run on rank 0 alone, so what it empties there is emptied everywhere.
        kept = collective.broadcast(set(spans))
        for place, span in spans.items():
            self._list_at(place)[span] = own.get(place, []) if place in kept else []

    @contextlib.contextmanager
    def _added_up(self, collective: Collective, places: list[AttributePath]) -> Iterator[None]:
        """Replace counters with their sums over all ranks, within a ``with`` block."""
        if not places:
            yield
            return
        own = {place: each for place, each in self._sums().items() if place in places}
        ranks = _on(self._device, collective.combine(_on("cpu", own), list))
        totals = {}
        for place in places:
            first, *others = (each[place] for each in ranks if place in each)
            start = _on(self._device, self._built_sums.get(place, 0))
            totals[place] = sum((each - start for each in others), first)
            self._attributes(place)[place[1]] = _copied(totals[place])
        yield
        now = {place: self._attributes(place).get(place[1]) for place in places}
        reset = {p: each for p, each in now.items() if _mark(each) != _mark(totals[p])}
        # A counter that rank 0 has reset is reset everywhere. The others get their own value back.
        reset = _on(self._device, collective.broadcast(_on("cpu", reset)))
        for place in places:
            self._attributes(place)[place[1]] = reset.get(place, own.get(place, 0))

    def _list_at(self, place: AttributePath) -> list[Any]:
        holder = self._attributes(place)
        for key in place[1:-1]:
            holder = holder.setdefault(key, {})
        if type(holder.get(place[-1])) is not list:
            holder[place[-1]] = []
        return holder[place[-1]]

    def mark(self) -> Any:
        """Return the current state, so that ``undo`` can revert a batch."""
        numbers = [
            (own, key, own[key]) for _, own, key in self._slots() if type(own[key]) in (int, float)
        ]
        return self._states(), self._lengths(), numbers, self._sums()

    def undo(self, mark: Any) -> None:
        """Revert to the state that ``mark`` returned."""
        states, lengths, numbers, sums = mark
        self._take([states])
        for own, key, value in numbers:
            own[key] = value
        for place, value in sums.items():
            self._attributes(place)[place[1]] = value
        for place, each in self._lists().items():
            del each[lengths.get(place, 0) :]

    def state(self) -> dict[str, Any]:
        """Return this rank's part of a snapshot."""
        lists = {p: _on("cpu", x) for p, x in self._lists().items() if len(x) != self._built.get(p)}
        for place in [place for place, each in lists.items() if not can_hold(each)]:
            del lists[place]
            warn(f"A snapshot cannot hold the module's list {place[1]!r}, so new workers lack it.")
        return {"metrics": self._states(), "lists": lists, "before": self._before}

    def restore(self, state: dict[str, Any]) -> None:
        """Restore what ``state`` returned."""
        self._take([state["metrics"]])
        self._before = dict(state["before"])
        for place, items in state["lists"].items():
            with contextlib.suppress(AttributeError):  # A layer that a hook has yet to make.
                self._list_at(place)[:] = _on(self._device, items)
