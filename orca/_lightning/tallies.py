"""What a module counts from batch to batch: its torchmetrics objects, and its lists of outputs."""

import itertools
from typing import Any

import torch
from torch import nn

from orca._columnar import nested
from orca._distributed.collective import Collective
from orca._lightning import inspection
from orca._log import warn
from orca._model.checkpoint_file import can_hold
from orca.learn import _torchmetrics


def _on(device: torch.device | str, value: Any) -> Any:
    return nested.apply(lambda t: t.detach().to(device) if torch.is_tensor(t) else t, value)


class Tallies:
    """Each rank has counted its own rows. The hooks that end an epoch are shown those of all."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module, self._device = module, device
        self.metrics = _torchmetrics.within(module)
        self._built = self._before = self._lengths()
        self._shares_lists = not inspection.gathers_itself(module)

    def _lists(self) -> dict[str, list[Any]]:
        return {name: each for name, each in vars(self._module).items() if type(each) is list}

    def _lengths(self) -> dict[str, int]:
        return {name: len(each) for name, each in self._lists().items()}

    def _states(self) -> dict[str, Any]:
        used = {path: each for path, each in self.metrics.items() if _torchmetrics.is_used(each)}
        return {path: _torchmetrics.state_of(each) for path, each in used.items()}

    def _take(self, ranks: list[dict[str, Any]]) -> None:
        for path, metric in self.metrics.items():
            if states := [_on(self._device, each[path]) for each in ranks if path in each]:
                _torchmetrics.merge(metric, states)
            else:
                _torchmetrics.clear(metric)

    def begin(self) -> None:
        """Note how long the lists are before a pass."""
        self._before = self._lengths()

    def merge(self, collective: Collective) -> bool:
        """Give each rank what all have counted. Return whether a list has grown by that."""
        if collective.size == 1:
            return True
        lists = self._lists() if self._shares_lists else {}
        tails = {name: each[self._before.get(name, 0) :] for name, each in lists.items()}
        ranks = collective.combine(_on("cpu", (self._states(), tails)), list)
        self._take([states for states, _ in ranks])
        grown = {name for _, tails in ranks for name, each in tails.items() if each}
        for name in grown:
            turns = itertools.zip_longest(
                *(tails.get(name, ()) for _, tails in ranks), fillvalue=self
            )
            items = [_on(self._device, each) for turn in turns for each in turn if each is not self]
            vars(self._module).setdefault(name, [])[self._before.get(name, 0) :] = items
        return bool(grown) or not self._shares_lists

    def part(self, rank: int) -> None:
        """Leave with rank 0 alone what was not reset, so that the next merge counts it once."""
        for metric in self.metrics.values() if rank else ():
            _torchmetrics.clear(metric)

    def mark(self) -> Any:
        """Return what ``undo`` needs to take a batch back."""
        numbers = {k: v for k, v in vars(self._module).items() if type(v) in (int, float)}
        return self._states(), self._lengths(), numbers

    def undo(self, mark: Any) -> None:
        """Go back to a mark."""
        states, lengths, numbers = mark
        self._take([states])
        vars(self._module).update(numbers)
        for name, each in self._lists().items():
            del each[lengths.get(name, 0) :]

    def state(self) -> dict[str, Any]:
        """Return this rank's part of a snapshot."""
        lists = {n: _on("cpu", x) for n, x in self._lists().items() if len(x) != self._built.get(n)}
        for name in [name for name, each in lists.items() if not can_hold(each)]:
            del lists[name]
            warn(
                f"A snapshot cannot hold the module's list {name!r}, so new workers lack its items."
            )
        return {"metrics": self._states(), "lists": lists, "before": self._before}

    def restore(self, state: dict[str, Any]) -> None:
        """Take back what ``state`` returned."""
        self._take([state["metrics"]])
        self._before = dict(state["before"])
        vars(self._module).update(_on(self._device, state["lists"]))
