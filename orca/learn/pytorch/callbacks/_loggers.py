"""The callbacks that report to TensorBoard and MLflow, from the driver."""

import contextlib
import importlib
import os
import tempfile
import time
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from orca._runtime import files
from orca._runtime.arguments import check_choice, check_count
from orca.learn.pytorch._meters import is_number
from orca.learn.pytorch.callbacks._base import Callback, DriverHandler, Save, is_idle, open_handler
from orca.learn.pytorch.callbacks._mlflow import MLflowHandler
from orca.learn.pytorch.callbacks._runner import Runner, link_of


def numbers_in(stats: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Return the numbers among an epoch's statistics, with nested names joined by slashes."""
    flat: dict[str, float] = {}
    for key, value in stats.items():
        if isinstance(value, Mapping):
            flat |= numbers_in(value, f"{prefix}{key}/")
        elif is_number(value) and key != "epoch":
            flat[f"{prefix}{key}"] = float(value)
    return flat


def _need(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(
            f"This callback needs the extra {package}: pip install {package}"
        ) from None


class _Logger(Callback):
    def after_train_epoch(self, runner: Runner) -> None:
        """Report the epoch's statistics."""
        link_of(runner).post(self, (runner.epochs, numbers_in(runner.epoch_stats)))

    def after_val_epoch(self, runner: Runner) -> None:
        """Report the result of ``evaluate``. In ``fit``, validation is part of the epoch's."""
        if not runner.num_epochs:
            link_of(runner).post(self, (runner.epochs, numbers_in(runner.epoch_stats, "evaluate/")))


class TensorBoardCallback(_Logger):
    """Writes each epoch's statistics for TensorBoard, from the driver.

    Args:
        log_dir: The folder for the event files, as a path or URL.
        freq: ``"epoch"``, ``"batch"`` or a number of steps. The last two also write rank 0's
            loss that often, as ``batch_loss``.

    Examples:
        >>> from orca.learn.pytorch.callbacks import TensorBoardCallback
        >>> callbacks = [TensorBoardCallback("logs", freq=100)]  # Pass these to fit.
    """

    def __init__(self, log_dir: str | os.PathLike[str], freq: str | int = "epoch") -> None:
        if isinstance(freq, str):
            check_choice("freq", freq, ("epoch", "batch"))
        else:
            check_count("freq", freq)
        self.log_dir = files.normalise(log_dir)
        self.freq = freq

    def after_train_iter(self, runner: Runner) -> None:
        """Report the batch's loss, if one is due."""
        every = 1 if isinstance(self.freq, str) else self.freq
        if self.freq != "epoch" and runner.loss is not None and runner.global_step % every == 0:
            link_of(runner).post(self, (runner.global_step, {"batch_loss": runner.loss.item()}))


class _TensorBoardHandler(DriverHandler):
    def __init__(self, log_dir: str) -> None:
        board = _need("torch.utils.tensorboard", "tensorboard")
        filesystem, path = files.locate(log_dir)
        self._log_dir = log_dir
        # Event files are appended to, which object stores and their mounts do not allow.
        direct = files.is_local(filesystem) and not path.startswith(("/dbfs/", "/Volumes/"))
        self._draft = None if direct else tempfile.TemporaryDirectory(prefix="orca-")
        self._writer = board.SummaryWriter(self._draft.name if self._draft else path)
        self._published = time.monotonic()

    def receive(self, message: tuple[int, dict[str, float]], save: Save) -> None:
        step, values = message
        for key, value in values.items():
            self._writer.add_scalar(key, value, step)
        if time.monotonic() - self._published > 10:
            with contextlib.suppress(OSError):  # The next time, all is written again.
                self._publish()

    def _publish(self) -> None:
        self._writer.flush()
        self._published = time.monotonic()
        if self._draft is None:
            return
        for entry in os.scandir(self._draft.name):
            with open(entry, "rb") as file:
                files.write_whole(files.join(self._log_dir, entry.name), file.read())

    def close(self, succeeded: bool) -> None:
        self._writer.close()
        self._publish()
        if self._draft:
            self._draft.cleanup()


class MLflowCallback(_Logger):
    """Logs the parameters and each epoch's statistics to MLflow, from the driver.

    It uses the active run, or starts a new one. Parameters that the run already has are left
    unchanged. If MLflow fails, orca logs a warning and training continues.

    The parameters are the config and the settings of the fit. Secrets are hidden, and values that
    are not plain show only their type. What could not be sent is tried again later.

    Examples:
        >>> from orca.learn.pytorch.callbacks import MLflowCallback
        >>> callbacks = [MLflowCallback()]  # Pass these to fit.
    """

    # The arguments of ``mlflow.start_run``. A search sets them for each trial.
    _new_run: dict[str, Any] | None = None


open_handler.register(TensorBoardCallback, lambda each: _TensorBoardHandler(each.log_dir))
open_handler.register(
    MLflowCallback,
    lambda each: MLflowHandler(_need("mlflow", "mlflow"), each._new_run),  # noqa: SLF001
)
is_idle.register(
    TensorBoardCallback, lambda c: type(c) is TensorBoardCallback and c.freq == "epoch"
)
