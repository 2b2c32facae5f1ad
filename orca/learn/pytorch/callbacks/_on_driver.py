"""The callback whose function stays on the driver."""

from collections.abc import Callable
from typing import Any

from orca.learn.pytorch.callbacks._base import Callback


class DriverCallback(Callback):
    """Call ``function(epoch_stats)`` on the driver after each epoch of ``fit``.

    The function is not copied, so it may change the driver's objects, such as an Optuna trial. If
    it returns True the fit ends. If it raises, the fit ends too, and then raises that error.
    """

    def __init__(self, function: Callable[[dict[str, Any]], Any]) -> None:
        if not callable(function):
            raise TypeError(f"DriverCallback takes a function f(epoch_stats), not {function!r}.")
        hooks = [name for name in vars(Callback) if name.startswith(("before_", "after_"))]
        for name in (n for n in hooks if getattr(type(self), n) is not getattr(Callback, n)):
            raise TypeError(f"A DriverCallback's {name} would never run. Put it in a Callback.")
        self.function = function
