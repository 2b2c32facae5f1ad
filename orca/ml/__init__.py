"""PyTorch models as stages of Spark ML pipelines."""

from orca.ml._stages import TorchEstimator, TorchModel

__all__ = ["TorchEstimator", "TorchModel"]

for _stage in (TorchEstimator, TorchModel):  # Saved pipelines must record the public path.
    _stage.__module__ = __name__
