"""Hyperparameter search, with BigDL's names, on Optuna."""

from typing import TYPE_CHECKING

from orca._runtime import lazy
from orca.automl import hp

if TYPE_CHECKING:
    from orca.automl.auto_estimator import AutoEstimator

__all__ = ["AutoEstimator", "hp"]
__getattr__, __dir__ = lazy.exports(__name__, {"AutoEstimator": ".auto_estimator"})
