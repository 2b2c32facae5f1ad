"""The PyTorch ``Trainer`` of JD's Galileo. Its graph engine is no part of this package."""

from orca.compat.galileo._parts import BaseHook, BaseInputs, Module
from orca.compat.galileo._trainer import Trainer

__all__ = ["BaseHook", "BaseInputs", "Module", "Trainer"]
