"""The callback whose function stays on the driver."""

from collections.abc import Callable
from typing import Any

from orca.learn.pytorch.callbacks._base import Callback


class DriverCallback(Callback):
    """Calls a function on the driver after each epoch of ``fit``.

    The function is not copied, so it may change the driver's objects, such as an Optuna trial.

    Args:
        function: A function ``f(epoch_stats)``. If it returns True, the fit ends. If it raises,
            the fit ends and then raises that error.

    Examples:
        >>> import numpy as np
        >>> from torch import nn
        >>> from orca.learn.pytorch import Estimator
        >>> from orca.learn.pytorch.callbacks import DriverCallback
        >>> data = {"x": np.ones((4, 2), "float32"), "y": np.ones((4, 1), "float32")}
        >>> seen = []
        >>> model = nn.Linear(2, 1)
        >>> with Estimator.from_torch(model=model, task="regression", backend="local") as est:
        ...     history = est.fit(data, epochs=2, callbacks=[DriverCallback(seen.append)])
        >>> [stats["epoch"] for stats in seen]
        [1, 2]
    """

    def __init__(self, function: Callable[[dict[str, Any]], Any]) -> None:
        if not callable(function):
            raise TypeError(f"DriverCallback takes a function f(epoch_stats), not {function!r}.")
        hooks = [name for name in vars(Callback) if name.startswith(("before_", "after_"))]
        for name in hooks:
            if getattr(type(self), name) is not getattr(Callback, name):
                raise TypeError(f"A DriverCallback's {name} would never run. Put it in a Callback.")
        self.function = function
