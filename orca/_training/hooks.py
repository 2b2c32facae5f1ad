"""Calls the callbacks' hooks."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn

from orca._model.checkpoint_file import can_hold
from orca._model.replica import Replica
from orca._model.sharded_state import loaded_weights
from orca._model.weights import load_weights
from orca._training.protocol import Emit, Post
from orca.learn._metric_base import higher_is_better
from orca.learn.pytorch.callbacks._base import Callback, listens_to
from orca.learn.pytorch.callbacks._runner import Runner


class Hooks:
    """Calls the callbacks' hooks on one rank, during one ``fit``, ``evaluate`` or ``predict``.

    The callbacks' ``Runner`` also reaches the replica and the driver through this object.
    """

    def __init__(
        self, replica: Replica, callbacks: list[Callback], emit: Emit, num_epochs: int = 0
    ) -> None:
        self._replica = replica
        self._callbacks = callbacks
        self._emit = emit
        # The framework's hooks, then the user's callbacks. Only the latter have a DriverHandler
        # and saved attributes.
        self.listeners: list[Callback] = [*filter(None, [replica.framework]), *callbacks]
        self.runner = Runner(replica.operator, self, num_epochs)
        # The messages that wait for the next snapshot.
        self.held_posts: list[Post] = []

    def each_batch(self, name: str) -> Callable[[], None] | None:
        """Return a function that calls a per-batch hook, or None if no callback defines it."""
        methods = [getattr(each, name) for each in self.listeners if listens_to(each, name)]

        def call() -> None:
            for method in methods:
                method(self.runner)

        return call if methods else None

    def fire(self, name: str) -> None:
        """Call a hook of every callback."""
        for callback in self.listeners:
            getattr(callback, name)(self.runner)

    @property
    def modules(self) -> list[nn.Module]:
        """The models without their wrappers."""
        return self._replica.modules

    @property
    def epoch(self) -> int:
        """How many epochs are finished."""
        return self._replica.epoch

    def post(self, callback: object, message: object, with_snapshot: bool = False) -> None:
        """Send a message to a callback's ``DriverHandler``.

        With ``with_snapshot`` the message is held, and all ranks then take a snapshot that carries
        it. Otherwise rank 0 sends it at once.
        """
        index = next(i for i, each in enumerate(self._callbacks) if each is callback)
        post = Post(index, message)
        if with_snapshot:
            self.held_posts.append(post)
        elif self._replica.rank == 0:
            self._emit(post)

    def higher_is_better(self, key: str) -> bool | None:
        """Return which way a statistic improves, if that is known."""
        return higher_is_better(self._replica.recipe.metrics, key)

    def copy_weights(self) -> dict[str, Any]:
        """Copy this rank's attributes and, on rank 0, the weights of the models and the loss."""
        replica = self._replica
        own: dict[str, Any] = {"attributes": replica.untracked_state.attributes()}
        if replica.framework:
            extras = replica.framework.extras()
            if can_hold(extras):
                own["extras"] = copy.deepcopy(extras)
        models = replica.stored({"models": [each.state_dict() for each in self.modules]})
        if replica.rank:
            return own
        weights = models | {
            "others": replica.untracked_state.state_dict()["tensors"],
            "spares": replica.untracked_state.spares(),
        }
        return own | replica.frozen_weights.copy(weights)

    def restore_weights(self, weights: dict[str, Any] | None) -> None:
        """Give all ranks the weights that rank 0 copied, and each its own attributes."""
        replica = self._replica
        own = weights or {}
        shared = replica.from_first(replica.frozen_weights.changed(own) if "models" in own else {})
        for module, saved in zip(self.modules, shared["models"], strict=True):
            whole = module.state_dict()
            whole.update(saved)
            load_weights(module, loaded_weights(module, whole, replica.rows_of))
        replica.untracked_state.put_back(shared["others"], shared["spares"])
        if "attributes" in own:  # A rank need not have a copy of its own.
            replica.untracked_state.set_attributes(own["attributes"])
        if replica.framework:
            first = replica.from_first(own.get("extras"))
            if first is not None:  # A hook that saves them may run on rank 0 alone.
                replica.framework.restore_extras(copy.deepcopy(first | own.get("extras", {})))
