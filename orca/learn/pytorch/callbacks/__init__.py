"""Hooks into ``fit``, ``evaluate`` and ``predict``."""

from orca.learn.pytorch.callbacks._base import Callback
from orca.learn.pytorch.callbacks._best import EarlyStopping, ModelCheckpoint
from orca.learn.pytorch.callbacks._loggers import MLflowCallback, TensorBoardCallback
from orca.learn.pytorch.callbacks._on_driver import DriverCallback
from orca.learn.pytorch.callbacks._runner import Runner

__all__ = [
    "Callback",
    "DriverCallback",
    "EarlyStopping",
    "MLflowCallback",
    "ModelCheckpoint",
    "Runner",
    "TensorBoardCallback",
]
