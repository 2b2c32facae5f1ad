"""BigDL's import path for ``PyTorchRayEstimator``."""

from orca.learn.pytorch import PyTorchRayEstimator

__all__ = ["PyTorchRayEstimator"]
