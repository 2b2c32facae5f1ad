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
_HOMES = {
    "NUM_SAMPLES": "._meters",
    "AverageMeter": "._meters",
    "AverageMeterCollection": "._meters",
    "Estimator": "orca._driver.estimator",
    "PyTorchRayEstimator": "orca._driver.estimator",
    "TrainingOperator": "._operator",
}
__getattr__, __dir__ = lazy.exports(__name__, _HOMES)
