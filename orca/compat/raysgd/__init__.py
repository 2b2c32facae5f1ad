"""RaySGD's ``TorchTrainer`` (Ray 0.8.4 to 1.x) and ``PyTorchTrainer`` (Ray 0.8.2)."""

from orca.compat.raysgd._functions import train, validate
from orca.compat.raysgd._operator import BATCH_SIZE, LinearDataset, TrainingOperator
from orca.compat.raysgd._trainers import PyTorchTrainer, TorchTrainer
from orca.learn.pytorch import NUM_SAMPLES, AverageMeter, AverageMeterCollection

__all__ = [
    "BATCH_SIZE",
    "NUM_SAMPLES",
    "AverageMeter",
    "AverageMeterCollection",
    "LinearDataset",
    "PyTorchTrainer",
    "TorchTrainer",
    "TrainingOperator",
    "train",
    "validate",
]
