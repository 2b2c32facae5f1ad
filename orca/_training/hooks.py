"""Calls the callbacks' hooks, and keeps their state for snapshots."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from orca._distributed.replica import TrainingReplica
from orca._model import checkpoint_file
from orca._model.replica import on_cpu
from orca._protocol import Emit, Post
from orca.learn.pytorch.callbacks._base import Callback, listens_to
from orca.learn.pytorch.callbacks._runner import Runner

# For each callback: the name of its class, and some of its attributes.
CallbackState = list[tuple[str, dict[str, Any]]]


class Hooks:
    """The callbacks of one call on one rank. It is also their runner's link to the engine."""

    def __init__(
        self, replica: TrainingReplica, callbacks: list[Callback], emit: Emit, num_epochs: int = 0
    ) -> None:
        self._replica, self._callbacks, self._emit = replica, callbacks, emit
        self._initial: list[dict[str, Any]] = []
        self.runner = Runner(replica.operator, self, num_epochs)
        # The messages that wait for the next snapshot.
        self.held_posts: list[Post] = []

    def each_batch(self, name: str) -> Callable[[], None] | None:
        """Return what calls a hook that runs each batch, or None if no callback has it."""
        methods = [getattr(each, name) for each in self._callbacks if listens_to(each, name)]

        def call() -> None:
            for method in methods:
                method(self.runner)

        return call if methods else None

    def fire(self, name: str) -> None:
        """Call a hook of every callback."""
        for callback in self._callbacks:
            getattr(callback, name)(self.runner)

    def note_initial_state(self) -> None:
        """Remember the callbacks' attributes, to tell later which of them have changed."""
        self._initial = [copy.deepcopy(_storable_attributes(each)) for each in self._callbacks]

    def state(self) -> CallbackState:
        """Return what changed in each callback, so that resuming keeps new constructor values."""
        state = []
        for callback, initial in zip(self._callbacks, self._initial, strict=True):
            now = _storable_attributes(callback)
            changed = {k: v for k, v in now.items() if k not in initial or _differ(v, initial[k])}
            state.append((type(callback).__name__, on_cpu({"values": changed})["values"]))
        return state

    def restore(self, state: CallbackState) -> None:
        """Give each callback what was saved of one of its class."""
        saved = list(state)
        for callback in self._callbacks:
            names = [name for name, _ in saved]
            if type(callback).__name__ in names:
                vars(callback).update(saved.pop(names.index(type(callback).__name__))[1])

    @property
    def modules(self) -> list[nn.Module]:
        """The models without their wrappers."""
        return self._replica.modules

    @property
    def epoch(self) -> int:
        """How many epochs are finished."""
        return self._replica.epoch

    def post(self, callback: object, message: object, with_snapshot: bool = False) -> None:
        """Send a message to a callback's desk: now, or with a snapshot that all ranks then take."""
        post = Post(next(i for i, each in enumerate(self._callbacks) if each is callback), message)
        if with_snapshot:
            self.held_posts.append(post)
        elif self._replica.rank == 0:
            self._emit(post)

    def higher_is_better(self, key: str) -> bool | None:
        """Return which way a statistic improves, if that is known."""
        metrics = self._replica.recipe.metrics
        known = {f"val_{name.lower()}": each.higher_is_better for name, each in metrics.items()}
        if known.get(key) is not None:
            return bool(known[key])
        return False if key.endswith("loss") else None

    def copy_weights(self) -> dict[str, Any] | None:
        """Return the models' weights on rank 0."""
        if self._replica.rank:
            return None
        return copy.deepcopy(on_cpu({"models": [each.state_dict() for each in self.modules]}))

    def restore_weights(self, weights: dict[str, Any] | None) -> None:
        """Give all ranks the weights that rank 0 copied."""
        shared = self._replica.collective.broadcast(weights or {})
        for module, saved in zip(self.modules, shared["models"], strict=True):
            module.load_state_dict(saved)


def _storable_attributes(callback: Callback) -> dict[str, Any]:
    return {key: each for key, each in vars(callback).items() if checkpoint_file.can_hold(each)}


def _differ(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor | np.ndarray):
        return True
    try:
        return bool(first != second)
    except (RuntimeError, ValueError):  # It holds tensors or arrays.
        return True
