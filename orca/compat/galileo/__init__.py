"""The PyTorch ``Trainer`` of JD's Galileo. Galileo's graph engine is not included."""

from orca.compat.galileo._parts import BaseHook, BaseInputs, Module
from orca.compat.galileo._trainer import Trainer

__all__ = ["BaseHook", "BaseInputs", "Module", "Trainer"]
