"""The parts of a replica that hold state.

A replica's state is one flat dict. Each part gives its own entries, and is given the whole dict.
"""

import collections
import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch

from orca._arrow import nested
from orca._batches.schema import Schema
from orca._model import optimizer_settings, pretrained, sharded_state, tuning
from orca._model.parts import Parts
from orca._model.sharded_state import RowsOf
from orca._model.weights import load_weights
from orca._runtime import randomness


class Stateful(Protocol):
    """Something whose state a snapshot keeps."""

    def state_dict(self) -> Any:
        """Return the state."""

    def load_state_dict(self, state: Any, /) -> object:
        """Restore what ``state_dict`` returned."""


@dataclass(frozen=True)
class Entry:
    """Keeps an object's state under one key. Without an object, the entry is None."""

    key: str
    owner: Stateful | None

    def state_dict(self) -> dict[str, Any]:
        """Return the one entry."""
        return {self.key: None if self.owner is None else self.owner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the entry, unless it is missing or empty."""
        if self.owner is not None and state.get(self.key):
            self.owner.load_state_dict(state[self.key])


@dataclass
class Progress:
    """How far a run has come, and the seeds and the schema that it has settled on."""

    epoch: int = 0
    global_step: int = 0
    seed: int = 0
    # The random state in which the creators ran. ``build`` replays it, so it is never loaded.
    creation: randomness.Start | None = None
    schema: Schema = field(default_factory=Schema)

    def state_dict(self) -> dict[str, Any]:
        """Return an entry for each field."""
        return {
            "epoch": self.epoch,
            "global_step": self.global_step,
            "seed": self.seed,
            "creation": self.creation,
            "schema": self.schema.to_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the counts and the schema, and the seed if the state has one."""
        self.epoch = state["epoch"]
        self.global_step = state["global_step"]
        if state["seed"] is not None:
            self.seed = state["seed"]
        self.schema = Schema.from_state(state["schema"])
        if state.get("adapt"):  # The other run may have had another loss.
            self.schema = replace(self.schema, loss=None)


class Weights:
    """The models' state dicts, and which of their weights were pretrained when the run began."""

    def __init__(self, parts: Callable[[], Parts], rows_of: RowsOf) -> None:
        self._parts = parts
        self._rows_of = rows_of
        self._pretrained: set[str] = set()

    def find_pretrained(self) -> None:
        """Record the weights that look pretrained now."""
        self._pretrained |= pretrained.find(self._parts())

    def pretrained(self) -> list[torch.Tensor]:
        """Return the recorded weights, frozen or not."""
        parameters = self._parts().parameters
        return [each for name, each in parameters.items() if name in self._pretrained]

    def state_dict(self) -> dict[str, Any]:
        """Return the models' state dicts, which share their memory, and the recorded names."""
        return {
            "models": [model.state_dict() for model in self._parts().models],
            "pretrained": sorted(self._pretrained),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load each model's weights."""
        for model, saved in zip(self._parts().models, state["models"], strict=True):
            load_weights(model, sharded_state.loaded_weights(model, saved, self._rows_of))
        if "pretrained" in state:
            self._pretrained |= set(state["pretrained"])
        else:  # These weights were trained elsewhere.
            self.find_pretrained()


class Optimization:
    """The optimizers and the schedulers, and loaded states of those that are not yet built."""

    def __init__(self, parts: Callable[[], Parts], rows_of: RowsOf) -> None:
        self._parts = parts
        self._rows_of = rows_of
        self.optimizers: list[torch.optim.Optimizer] = []
        self.schedulers: list[Any] = []
        # The settings that the run's optimizers and schedulers had before their first step.
        self.built_with: dict[str, Any] | None = None
        # The kinds that each fit builds anew, each with the loaded states that wait for that.
        self._waiting: dict[str, list[Any]] = {}

    def defer(self, *kinds: str) -> None:
        """Declare that "optimizers" or "schedulers" are built by each fit, and not before."""
        for kind in kinds:
            self._waiting[kind] = []

    def replace(self, kind: str, items: list[Any]) -> None:
        """Replace the "optimizers" or the "schedulers", and drop the states that waited."""
        if kind == "optimizers":
            self.optimizers = items
        else:
            self.schedulers = items
        if kind in self._waiting:
            self._waiting[kind] = []

    def record_settings(self) -> None:
        """Note the settings of optimizers and schedulers that have not yet stepped."""
        self.built_with = optimizer_settings.record(self.optimizers, self.schedulers)

    def state_dict(self) -> dict[str, Any]:
        """Return the states of the optimizers and the schedulers, also of those not yet built."""
        optimizers = [each.state_dict() for each in self.optimizers]
        schedulers = [each.state_dict() for each in self.schedulers]
        if "optimizers" in self._waiting:  # The next fit's may be built with other groups.
            layouts = map(self._parts().layout, self.optimizers)
            pairs = zip(optimizers, layouts, strict=True)
            optimizers = [{**state, "layout": layout} for state, layout in pairs]
        return {
            "optimizers": optimizers or self._waiting.get("optimizers", []),
            "schedulers": schedulers or self._waiting.get("schedulers", []),
            "built_with": self.built_with,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the optimizers and the schedulers, or keep the states until those are built."""
        if state["optimizers"] and state.get("built_with"):
            self.built_with = state["built_with"]
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=False):
            own = sharded_state.loaded_optimizer(optimizer, saved, self._rows_of)
            tuning.load_optimizer(optimizer, own)
        for scheduler, saved in zip(self.schedulers, state["schedulers"], strict=False):
            scheduler.load_state_dict(copy.deepcopy(saved))  # CyclicLR takes entries out of it.
        for kind in self._waiting:
            self._waiting[kind] = [] if getattr(self, kind) else state[kind]


def on_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """Return nested state with its tensors on the CPU."""
    moved = nested.apply(lambda leaf: leaf.cpu() if torch.is_tensor(leaf) else leaf, state)
    for new, old in zip(moved.get("models", ()), state.get("models", ()), strict=True):
        if isinstance(old, collections.OrderedDict):
            vars(new).update(vars(old))  # The versions of the layers.
    return moved
