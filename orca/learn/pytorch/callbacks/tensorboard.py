"""BigDL's import path for ``TensorBoardCallback``."""

from orca.learn.pytorch.callbacks import TensorBoardCallback

__all__ = ["TensorBoardCallback"]
