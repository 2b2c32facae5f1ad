"""BigDL's import path for ``Callback``."""

from orca.learn.pytorch.callbacks import Callback

__all__ = ["Callback"]
