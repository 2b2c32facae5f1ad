"""BigDL's import path for the meters."""

from orca.learn.pytorch import NUM_SAMPLES, AverageMeter, AverageMeterCollection

__all__ = ["NUM_SAMPLES", "AverageMeter", "AverageMeterCollection"]
