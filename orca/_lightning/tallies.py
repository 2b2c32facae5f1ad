"""What a module counts from batch to batch: its torchmetrics objects, and its lists of outputs."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from orca._columnar import nested
from orca._distributed.collective import Collective
from orca._lightning import inspection
from orca._log import warn
from orca._model.checkpoint_file import can_hold
from orca._model.drift import TORCHS_OWN, checksum
from orca._model.parts import has_values
from orca.learn import _torchmetrics

# A layer's path, the name of its attribute, and the keys of the dicts within that.
Place = tuple[Any, ...]


def _on(device: torch.device | str, value: Any) -> Any:
    return nested.apply(lambda t: t.detach().to(device) if torch.is_tensor(t) else t, value)


def _within(place: Place, holder: dict[Any, Any], key: Any) -> Iterator[tuple[Place, Any, Any]]:
    if isinstance(inner := holder[key], dict) and len(place) < 4 and len(inner) < 100:
        for each in (each for each in inner if type(each) in (str, int)):
            yield from _within((*place, each), inner, each)
    else:
        yield place, holder, key


def _are_copies(ranks: list[list[Any]]) -> bool:
    """Whether all ranks have the very same floats, which then are weights, and no rows' outputs."""

    def sums(items: list[Any]) -> list[int | None]:
        fit = (has_values(t) and t.is_floating_point() and t.ndim > 0 for t in items)
        return [checksum(each) if ok else None for each, ok in zip(items, fit, strict=True)]

    first = sums(ranks[0])
    return None not in first and all(sums(each) == first for each in ranks[1:])


class Tallies:
    """Each rank has counted its own rows. The hooks that end an epoch are shown those of all."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module, self._device = module, device
        self.metrics = _torchmetrics.within(module)
        self._reached = functools.cache(functools.partial(inspection.names_reached, module))
        self._built = self._lengths()
        self._before = self._marks()

    def _slots(self) -> Iterator[tuple[Place, Any, Any]]:
        """Yield the place of each of the layers' own values, with its dict and its key in that."""
        for path, layer in self._module.named_modules():
            if path not in self.metrics:
                for name in [name for name in vars(layer) if name not in TORCHS_OWN]:
                    yield from _within((path, name), vars(layer), name)

    def _lists(self) -> dict[Place, list[Any]]:
        return {place: own[key] for place, own, key in self._slots() if type(own[key]) is list}

    def _lengths(self) -> dict[Place, int]:
        return {place: len(each) for place, each in self._lists().items()}

    def _marks(self) -> dict[Place, float]:
        """Return the length of each list, and the value of each counter."""
        found = {place: own[key] for place, own, key in self._slots()}
        for path, layer in self._module.named_modules():
            found |= {(path, name): each for name, each in layer.named_buffers(recurse=False)}
        small = {p: each for p, each in found.items() if has_values(each) and each.numel() < 10_000}
        numbers = {
            p: each for p, each in found.items() if type(each) in (int, float) and each == each
        }
        return numbers | {p: checksum(each) for p, each in small.items()} | self._lengths()

    def begin(self) -> None:
        """Note how things stand before a pass."""
        self._before = self._marks()

    def changed(self) -> set[Place]:
        """Return the lists and the counters that the pass has changed."""
        return {
            place for place, each in self._marks().items() if each != self._before.get(place, 0)
        }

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
        """Merge the torchmetrics objects for a block. What it does not reset stays with rank 0."""
        if collective.size > 1 and self.metrics:
            self._take(collective.combine(_on("cpu", self._states()), list))
        yield
        for metric in self.metrics.values() if collective.rank else ():
            _torchmetrics.clear(metric)

    @contextlib.contextmanager
    def lists_of_all(
        self, collective: Collective, hook: str, changed: set[Place]
    ) -> Iterator[bool]:
        """Join, rank after rank, the lists that have grown and that a hook reads, while it runs.

        It gives whether the hook sees all ranks' rows, in this way or by asking for them itself.
        """
        names = self._reached(hook) if collective.size > 1 else {"all_gather"}
        if any(name.startswith(("all_gather", "all_reduce")) for name in names):
            yield True
            return
        read = collective.combine(
            {p for p in changed if p[1] in names}, lambda each: set().union(*each)
        )
        lists = self._lists()
        own = {p: lists[p][self._built.get(p, 0) :] for p in read if p in lists}
        ranks, joined = collective.combine(_on("cpu", own), list), {}
        for place in read:
            if not any(place in each for each in ranks):
                name = ".".join(filter(None, map(str, place)))
                warn(
                    f"{hook} reads {name}, which each worker has "
                    "counted from its own rows alone. For the value of one process, log it in the "
                    "step, use a torchmetrics object, or keep the steps' outputs in a list."
                )
            elif not _are_copies(tails := [each.get(place, []) for each in ranks]):
                joined[place] = _on(self._device, [each for tail in tails for each in tail])
                self._list_at(place)[self._built.get(place, 0) :] = joined[place]
        yield bool(joined)
        for place, each in self._lists().items():
            start = self._built.get(place, 0)
            if joined.get(place) and len(each) >= (end := start + len(joined[place])):
                each[start:end] = own.get(place, [])

    def _list_at(self, place: Place) -> list[Any]:
        holder = vars(self._module.get_submodule(place[0]))
        for key in place[1:-1]:
            holder = holder.setdefault(key, {})
        if type(holder.get(place[-1])) is not list:
            holder[place[-1]] = []
        return holder[place[-1]]

    def mark(self) -> Any:
        """Return what ``undo`` needs to take a batch back."""
        numbers = [
            (own, key, own[key]) for _, own, key in self._slots() if type(own[key]) in (int, float)
        ]
        return self._states(), self._lengths(), numbers

    def undo(self, mark: Any) -> None:
        """Go back to a mark."""
        states, lengths, numbers = mark
        self._take([states])
        for own, key, value in numbers:
            own[key] = value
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
        """Take back what ``state`` returned."""
        self._take([state["metrics"]])
        self._before = dict(state["before"])
        for place, items in state["lists"].items():
            with contextlib.suppress(AttributeError):  # A layer that a hook has yet to make.
                self._list_at(place)[:] = _on(self._device, items)
