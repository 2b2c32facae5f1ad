"""BigDL's import path for the estimator."""

from orca.learn.pytorch import Estimator, PyTorchRayEstimator

__all__ = ["Estimator", "PyTorchRayEstimator"]
