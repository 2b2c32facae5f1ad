"""The map that turns a classifier's logits into calibrated ones."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Calibration:
    """A strictly increasing map, which is linear between its knots and beyond the outer ones.

    For two classes it maps the log-odds of the second. For more it is one straight line that maps
    each class's logit, and so a temperature.
    """

    knots: list[float]
    values: list[float]

    @classmethod
    def of_temperature(cls, temperature: float) -> "Calibration":
        """Return the map that divides by a temperature."""
        return cls([0.0, temperature], [0.0, 1.0])

    def apply(self, logits: np.ndarray) -> np.ndarray:
        """Return calibrated logits, for an array with a column for each class."""
        if logits.shape[1] > 2:
            return self._mapped(logits)
        log_odds = self._mapped(logits[:, 1] - logits[:, 0])
        return np.column_stack([np.zeros_like(log_odds), log_odds])

    def _mapped(self, numbers: np.ndarray) -> np.ndarray:
        slopes = np.diff(self.values) / np.diff(self.knots)
        below = np.minimum(numbers - self.knots[0], 0)
        above = np.maximum(numbers - self.knots[-1], 0)
        return np.interp(numbers, self.knots, self.values) + slopes[0] * below + slopes[-1] * above
