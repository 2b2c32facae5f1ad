"""BigDL's import path for ``ModelCheckpoint``."""

from orca.learn.pytorch.callbacks import ModelCheckpoint

__all__ = ["ModelCheckpoint"]
