"""The callbacks that watch a statistic: EarlyStopping and ModelCheckpoint."""

import math
import os
import re
from typing import Any

from orca._runtime import files
from orca._runtime.arguments import check_choice, check_count, suggest
from orca.learn.pytorch.callbacks._base import (
    Callback,
    DriverHandler,
    Save,
    SaveRequest,
    is_idle,
    open_handler,
)
from orca.learn.pytorch.callbacks._runner import Runner, link_of


def _badness(callback: "EarlyStopping | ModelCheckpoint", runner: Runner) -> float:
    """Return the watched statistic of this epoch, signed so that lower is better."""
    name = type(callback).__name__
    key = str(callback.monitor)
    stats = runner.epoch_stats
    if key not in stats:
        hint = ""
        if key.startswith("val_") and "val_loss" not in stats:
            hint = " Pass validation_data to fit."
        raise ValueError(f"{name} watches {key!r}, which fit lacks. {suggest(key, stats)}{hint}")
    higher = callback.mode == "max" if callback.mode else link_of(runner).higher_is_better(key)
    if higher is None:
        raise ValueError(
            f"{name} cannot tell which way {key!r} improves. Pass mode='min' or 'max'."
        )
    value = float(stats[key])
    if math.isnan(value):
        return math.inf
    return -value if higher else value


class EarlyStopping(Callback):
    """Ends ``fit`` when a statistic has stopped improving.

    Going back to the best epoch also restores the layers' attributes, such as a temperature. Its
    one copy of any frozen weights is kept in a temporary file.

    Args:
        monitor: The key of the epoch's statistic to watch.
        patience: Stop after this many epochs in a row without an improvement.
        mode: ``"min"`` or ``"max"``. None infers it from the metric.
        min_delta: A change counts as an improvement only if it is larger than this.
        restore_best: End with the weights of the best epoch, even if the epochs run out first.
            After an error or Ctrl-C, the estimator holds its last snapshot instead.

    Examples:
        >>> import numpy as np
        >>> from torch import nn
        >>> from orca.learn.pytorch import Estimator
        >>> from orca.learn.pytorch.callbacks import EarlyStopping
        >>> data = {"x": np.ones((4, 2), "float32"), "y": np.ones((4, 1), "float32")}
        >>> stopping = EarlyStopping(patience=2, min_delta=10.0)
        >>> model = nn.Linear(2, 1)
        >>> with Estimator.from_torch(model=model, task="regression", backend="local") as est:
        ...     len(est.fit(data, epochs=10, validation_data=data, callbacks=[stopping]))
        3
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        mode: str | None = None,
        min_delta: float = 0.0,
        restore_best: bool = True,
    ) -> None:
        check_count("patience", patience, 0)
        check_choice("mode", mode, (None, "min", "max"))
        if min_delta < 0:
            raise ValueError(f"min_delta must not be negative, not {min_delta}.")
        self.monitor = monitor
        self.patience = patience
        self.mode = mode
        self.min_delta = min_delta
        self.restore_best = restore_best

    def before_run(self, runner: Runner) -> None:
        """Forget the best epoch of any earlier call."""
        self._best = math.inf
        self._waited = 0
        self._weights: dict[str, Any] | None = None

    def after_train_epoch(self, runner: Runner) -> None:
        """Record an improvement, or stop once ``patience`` epochs have had none."""
        value = _badness(self, runner)
        if value < self._best - self.min_delta:
            self._best = value
            self._waited = 0
            self._weights = link_of(runner).copy_weights() if self.restore_best else None
        else:
            self._waited += 1
            runner.stop = runner.stop or self._waited >= self.patience

    def after_run(self, runner: Runner) -> None:
        """Restore the best weights, if ``restore_best`` is set."""
        if self.restore_best and self._best < math.inf:
            link_of(runner).restore_weights(self._weights)


class ModelCheckpoint(Callback):
    """Writes checkpoints during ``fit``, and ``last.ckpt`` beside them at its end.

    A later ``fit`` on the same validation rows replaces the best file only with a better one. If
    another run left a file under one of the names, it moves to an ``earlier-runs`` folder.

    Args:
        filepath: The path or URL to write, with optional ``{epoch}`` and ``{iter}`` (step)
            placeholders: ``d/m-{epoch}`` gives ``d/m-epoch=3.ckpt``. ``last.ckpt`` goes into
            the folder above any placeholder.
        save_weights_only: Leave out the optimizers, schedulers and all else that resuming needs.
        by_epoch: Count ``interval`` in epochs rather than steps.
        interval: The number of epochs or steps between checkpoints. -1 is the same as 1.
        monitor: The key of a statistic. An epoch is written only if it is among the best
            ``keep`` by that statistic or, without ``keep``, the best so far.
        mode: ``"min"`` or ``"max"``. None infers it from the metric.
        keep: How many files of this ``fit`` to keep: the best with ``monitor``, else the newest.

    Examples:
        >>> import os
        >>> import numpy as np
        >>> from torch import nn
        >>> from orca.learn.pytorch import Estimator
        >>> from orca.learn.pytorch.callbacks import ModelCheckpoint
        >>> data = {"x": np.ones((4, 2), "float32"), "y": np.ones((4, 1), "float32")}
        >>> saving = ModelCheckpoint("saved/m-{epoch}", keep=1)
        >>> model = nn.Linear(2, 1)
        >>> with Estimator.from_torch(model=model, task="regression", backend="local") as est:
        ...     history = est.fit(data, epochs=3, callbacks=[saving])
        >>> sorted(name for name in os.listdir("saved") if name.endswith(".ckpt"))
        ['last.ckpt', 'm-epoch=3.ckpt']
    """

    def __init__(
        self,
        filepath: str | os.PathLike[str],
        save_weights_only: bool = False,
        by_epoch: bool = True,
        interval: int = -1,
        *,
        monitor: str | None = None,
        mode: str | None = None,
        keep: int | None = None,
    ) -> None:
        if interval != -1:
            check_count("interval", interval)
        check_count("keep", keep, optional=True)
        check_choice("mode", mode, (None, "min", "max") if monitor else (None,))
        if monitor and not by_epoch:
            raise ValueError("monitor watches the statistics of an epoch, so it needs by_epoch.")
        self.filepath = files.normalise(filepath)
        self.save_weights_only = save_weights_only
        self.by_epoch = by_epoch
        self.interval = interval
        self.monitor = monitor
        self.mode = mode
        self.keep = keep

    def before_run(self, runner: Runner) -> None:
        """Forget the files of any earlier call."""
        self._kept: dict[str, float] = {}
        self._last_step = runner.global_step

    def after_train_iter(self, runner: Runner) -> None:
        """Write a checkpoint if steps are counted and one is due."""
        step = self._last_step
        self._last_step = runner.global_step
        due = step != runner.global_step and runner.global_step % abs(self.interval) == 0
        if due and not self.by_epoch:
            self._save(runner, runner.epochs + 1, -runner.global_step)

    def after_train_epoch(self, runner: Runner) -> None:
        """Write a checkpoint if epochs are counted and one is due."""
        if self.by_epoch and runner.epochs % abs(self.interval) == 0:
            # Without a monitor, the newest is the best.
            badness = _badness(self, runner) if self.monitor else -runner.global_step
            self._save(runner, runner.epochs, badness)

    def after_run(self, runner: Runner) -> None:
        """Write ``last.ckpt``."""
        if runner.num_epochs:
            last = files.join(_folder_of(self), "last.ckpt")
            link_of(runner).post(
                self, SaveRequest(last, self.save_weights_only), with_snapshot=True
            )

    def _save(self, runner: Runner, epoch: int, badness: float) -> None:
        location = self.filepath.replace("{epoch}", f"epoch={epoch}")
        location = location.replace("{iter}", f"iter={runner.global_step}")
        location = location.removesuffix(".ckpt") + ".ckpt"
        better = sum(other <= badness for other in self._kept.values())
        if better >= (self.keep or 1) or self._kept.get(location, math.inf) <= badness:
            return
        ordered = sorted({**self._kept, location: badness}.items(), key=lambda item: item[1])
        self._kept = dict(ordered[: self.keep or 1])
        dropped = [name for name, _ in ordered[self.keep :]] if self.keep else []
        score = (self.monitor, badness) if self.monitor else None
        request = SaveRequest(location, self.save_weights_only, tuple(dropped), score)
        link_of(runner).post(self, request, with_snapshot=True)


def _folder_of(callback: ModelCheckpoint) -> str:
    """Return the innermost folder that all of a callback's files lie under."""
    return re.split(r"\{epoch\}|\{iter\}", callback.filepath)[0].rpartition("/")[0]


class _CheckpointHandler(DriverHandler):
    def __init__(self, callback: ModelCheckpoint) -> None:
        self.folder = _folder_of(callback)

    def receive(self, message: SaveRequest, save: Save) -> None:
        save(message)


open_handler.register(ModelCheckpoint, _CheckpointHandler)
is_idle.register(ModelCheckpoint, lambda each: type(each) is ModelCheckpoint and each.by_epoch)
