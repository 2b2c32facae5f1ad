"""What the callbacks' ``Runner`` asks of the replica and the driver."""

import copy
from typing import Any

from torch import nn

from orca._model.checkpoint_file import can_hold
from orca._model.replica import Replica
from orca._model.sharded_state import loaded_weights
from orca._model.weights import load_weights
from orca._training.protocol import Emit, Post
from orca.learn._metric_base import higher_is_better
from orca.learn.pytorch.callbacks._base import Callback


class ReplicaBackend:
    """Serves a Runner from one rank's replica.

    It must not refer to the Runner: a cycle would keep the last batch in memory after the call.
    """

    def __init__(self, replica: Replica, callbacks: list[Callback], emit: Emit) -> None:
        self._replica = replica
        self._callbacks = callbacks
        self._emit = emit
        # The messages that wait for the next snapshot.
        self.held_posts: list[Post] = []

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
