"""BigDL's import path for ``TrainingOperator``."""

from orca.learn.pytorch import TrainingOperator

__all__ = ["TrainingOperator"]
