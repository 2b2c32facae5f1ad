"""The PyTorch estimator, and what users extend."""

from typing import TYPE_CHECKING

from orca import _lazy

if TYPE_CHECKING:
    from orca.learn.pytorch._meters import NUM_SAMPLES, AverageMeter, AverageMeterCollection
    from orca.learn.pytorch._operator import TrainingOperator
    from orca.learn.pytorch.estimator import Estimator, PyTorchRayEstimator

__all__ = [
    "NUM_SAMPLES",
    "AverageMeter",
    "AverageMeterCollection",
    "Estimator",
    "PyTorchRayEstimator",
    "TrainingOperator",
]
__getattr__, __dir__ = _lazy.exports(
    __name__,
    {
        **dict.fromkeys(["NUM_SAMPLES", "AverageMeter", "AverageMeterCollection"], "._meters"),
        **dict.fromkeys(["Estimator", "PyTorchRayEstimator"], ".estimator"),
        "TrainingOperator": "._operator",
    },
)
