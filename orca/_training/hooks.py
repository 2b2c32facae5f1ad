"""Calls the callbacks' hooks."""

from collections.abc import Callable

from orca._model.replica import Replica
from orca._training.protocol import Emit
from orca._training.runner_backend import ReplicaBackend
from orca.learn.pytorch.callbacks._base import Callback, listens_to
from orca.learn.pytorch.callbacks._runner import Runner


class Hooks:
    """Calls the callbacks' hooks on one rank, during one ``fit``, ``evaluate`` or ``predict``."""

    def __init__(
        self, replica: Replica, callbacks: list[Callback], emit: Emit, num_epochs: int = 0
    ) -> None:
        # The framework's hooks, then the user's callbacks. Only the latter have a DriverHandler
        # and saved attributes.
        self.listeners: list[Callback] = [*filter(None, [replica.framework]), *callbacks]
        self.backend = ReplicaBackend(replica, callbacks, emit)
        self.runner = Runner(replica.operator, self.backend, num_epochs)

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
