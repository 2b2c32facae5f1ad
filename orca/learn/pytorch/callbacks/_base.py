"""The Callback base class, and the handlers that do the built-in callbacks' driver work."""

import difflib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from orca.learn.pytorch._operator import is_overridden
from orca.learn.pytorch.callbacks._runner import Runner


class SaveRequest(NamedTuple):
    """A message that asks the driver to write the accompanying snapshot as a checkpoint."""

    location: str
    weights_only: bool
    # Earlier files that are no longer wanted.
    dropped: tuple[str, ...] = ()
    # The monitored statistic's name, and its value signed so that lower is better.
    score: tuple[str, float] | None = None


Save = Callable[[SaveRequest], None]
_STAGES = ("run", "train_epoch", "train_iter", "val_epoch", "val_iter", "pred_epoch", "pred_iter")
HOOKS = [f"{when}_{stage}" for when in ("before", "after") for stage in _STAGES]


class Callback:
    """The base class for code that runs at set points of ``fit``, ``evaluate`` and ``predict``.

    Override any of the hooks. Each runs on every worker, and gets a ``Runner`` with the state of
    the call. Attributes that hold plain values and change during ``fit`` are kept in its
    snapshots.

    After a recovery, ``before_run`` runs again, and then the callback gets those attributes back.
    That includes attributes that have a ``state_dict``, or that are parts of the model or the
    optimizer.

    Examples:
        >>> import numpy as np
        >>> from torch import nn
        >>> from orca.learn.pytorch import Estimator
        >>> from orca.learn.pytorch.callbacks import Callback
        >>> class StopAfterTwo(Callback):
        ...     def after_train_epoch(self, runner):
        ...         runner.stop = runner.epochs >= 2
        >>> data = {"x": np.ones((4, 2), "float32"), "y": np.ones((4, 1), "float32")}
        >>> model = nn.Linear(2, 1)
        >>> with Estimator.from_torch(model=model, task="regression", backend="local") as est:
        ...     len(est.fit(data, epochs=10, callbacks=[StopAfterTwo()]))
        2
    """

    def before_run(self, runner: Runner) -> None:
        """Run at the start of ``fit``, ``evaluate`` or ``predict``.

        Args:
            runner: The state of the call on this worker.
        """

    def after_run(self, runner: Runner) -> None:
        """Run at the end of ``fit``, ``evaluate`` or ``predict``.

        Args:
            runner: The state of the call on this worker.
        """

    def before_epoch(self, runner: Runner) -> None:
        """Run before any pass over the data, unless its specific hook is overridden.

        Args:
            runner: The state of the call on this worker.
        """

    def after_epoch(self, runner: Runner) -> None:
        """Run after any pass over the data, unless its specific hook is overridden.

        Args:
            runner: The state of the call on this worker.
        """

    def before_iter(self, runner: Runner) -> None:
        """Run before any batch, unless its specific hook is overridden.

        Args:
            runner: The state of the call on this worker.
        """

    def after_iter(self, runner: Runner) -> None:
        """Run after any batch, unless its specific hook is overridden.

        Args:
            runner: The state of the call on this worker.
        """

    def before_train_epoch(self, runner: Runner) -> None:
        """Run before an epoch of training.

        Args:
            runner: The state of the call on this worker.
        """
        self.before_epoch(runner)

    def after_train_epoch(self, runner: Runner) -> None:
        """Run after an epoch of training and its validation.

        Args:
            runner: The state of the call on this worker.
        """
        self.after_epoch(runner)

    def before_train_iter(self, runner: Runner) -> None:
        """Run before a batch is trained on. ``runner.batch`` may be replaced.

        Args:
            runner: The state of the call on this worker.
        """
        self.before_iter(runner)

    def after_train_iter(self, runner: Runner) -> None:
        """Run after a batch was trained on.

        Args:
            runner: The state of the call on this worker.
        """
        self.after_iter(runner)

    def before_val_epoch(self, runner: Runner) -> None:
        """Run before validation or evaluation.

        Args:
            runner: The state of the call on this worker.
        """
        self.before_epoch(runner)

    def after_val_epoch(self, runner: Runner) -> None:
        """Run after validation or evaluation.

        Args:
            runner: The state of the call on this worker.
        """
        self.after_epoch(runner)

    def before_val_iter(self, runner: Runner) -> None:
        """Run before a batch is evaluated.

        Args:
            runner: The state of the call on this worker.
        """
        self.before_iter(runner)

    def after_val_iter(self, runner: Runner) -> None:
        """Run after a batch was evaluated.

        Args:
            runner: The state of the call on this worker.
        """
        self.after_iter(runner)

    def before_pred_epoch(self, runner: Runner) -> None:
        """Run before prediction.

        Args:
            runner: The state of the call on this worker.
        """
        self.before_epoch(runner)

    def after_pred_epoch(self, runner: Runner) -> None:
        """Run after prediction.

        Args:
            runner: The state of the call on this worker.
        """
        self.after_epoch(runner)

    def before_pred_iter(self, runner: Runner) -> None:
        """Run before a batch is predicted.

        Args:
            runner: The state of the call on this worker.
        """
        self.before_iter(runner)

    def after_pred_iter(self, runner: Runner) -> None:
        """Run after a batch was predicted. ``runner.output`` may be replaced.

        Args:
            runner: The state of the call on this worker.
        """
        self.after_iter(runner)


class DriverHandler:
    """Does a callback's work on the driver, whose disk and credentials the workers may lack."""

    # Where it is going to write checkpoints.
    folder: str | None = None

    def begin(self, config: dict[str, Any], arguments: dict[str, Any]) -> None:
        """Handle the start of a ``fit``, given its config and its arguments."""

    def receive(self, message: Any, save: Save) -> None:
        """Handle a message that the callback posted from a worker."""

    def close(self, succeeded: bool) -> None:
        """Finish up after the call."""


@functools.singledispatch
def open_handler(callback: Callback) -> DriverHandler:
    """Create the handler that receives a callback's messages on the driver, for one call."""
    return DriverHandler()


@functools.singledispatch
def is_idle(callback: Callback) -> bool:
    """Whether a built-in callback's settings make its per-batch hooks do nothing."""
    return False


def listens_to(callback: Callback, hook: str) -> bool:
    """Whether a callback uses a per-batch hook. The loop skips those that are unused."""
    if hook == "after_train_iter" and is_idle(callback):
        return False
    when = hook.partition("_")[0]
    return any(is_overridden(callback, Callback, name) for name in (hook, f"{when}_iter"))


def check_callbacks(callbacks: Any) -> list[Callback]:
    """Return ``callbacks`` as a list. Raise for a hook whose name means it would never run."""
    if callbacks is None:
        return []
    listed = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    for callback in listed:
        if not isinstance(callback, Callback):
            raise TypeError(
                f"callbacks takes instances of orca.learn.pytorch.callbacks.Callback, "
                f"not {callback!r}."
            )
        for name in dir(type(callback)):
            if name.startswith("on_") and callable(getattr(callback, name)):
                raise TypeError(
                    f"{type(callback).__name__}.{name} would never be called. "
                    f"Name it {_right_hook(name)}."
                )
    return listed


def _right_hook(name: str) -> str:
    words = set(name.split("_"))
    when = "after" if words & {"end", "after"} else "before"
    if words & {"pred", "predict"}:
        mode = "pred"
    elif words & {"val", "validation", "test", "eval", "evaluate"}:
        mode = "val"
    else:
        mode = "train"
    if words & {"batch", "step", "iter"}:
        return f"{when}_{mode}_iter"
    if "epoch" in words or mode != "train":
        return f"{when}_{mode}_epoch"
    if words & {"train", "fit", "run"}:
        return f"{when}_run"
    return difflib.get_close_matches(name, HOOKS, n=1, cutoff=0)[0]
