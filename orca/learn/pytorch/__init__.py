"""The PyTorch estimator, and what users extend."""

from typing import TYPE_CHECKING

from orca._runtime import lazy

if TYPE_CHECKING:
    from orca._driver.estimator import Estimator, PyTorchRayEstimator
    from orca.learn.pytorch._meters import NUM_SAMPLES, AverageMeter, AverageMeterCollection
    from orca.learn.pytorch._operator import TrainingOperator

__all__ = [
    "NUM_SAMPLES",
    "AverageMeter",
    "AverageMeterCollection",
    "Estimator",
    "PyTorchRayEstimator",
    "TrainingOperator",
]
__getattr__, __dir__ = lazy.exports(
    __name__,
    {
        **dict.fromkeys(["NUM_SAMPLES", "AverageMeter", "AverageMeterCollection"], "._meters"),
        **dict.fromkeys(["Estimator", "PyTorchRayEstimator"], "orca._driver.estimator"),
        "TrainingOperator": "._operator",
    },
)
