"""The statistics of numeric label columns."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Label:
    """A label column as an encoder stores it. A new model is built with this width and scale."""

    name: str
    # How many numbers a row has.
    width: int
    mean: float
    deviation: float


@dataclass(frozen=True)
class LabelSample:
    """A label column's statistics and sample values, from the training rows of one ``fit``."""

    label: Label
    # How many values it has.
    count: int
    # Some of its values at even ranks, from the least to the greatest.
    values: np.ndarray
