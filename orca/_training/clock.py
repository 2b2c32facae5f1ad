"""Keeps a ``fit`` within its time limit."""

import math
import time

from orca._parallel.collective import Collective

# At least this share of the time is kept for closing the last epoch, which may be the first.
_RESERVED_SHARE = 0.05


class Clock:
    """Measures the epochs of a fit, and says how much fits before its deadline."""

    def __init__(self, deadline: float) -> None:
        """``deadline`` is by this process's ``time.monotonic``. It is infinite without a limit."""
        self._deadline = deadline
        self._epoch_began = time.monotonic()
        self._closing_began = self._epoch_began
        # How long the last epoch took after its last step, with its validation and its snapshot.
        self._closing_seconds = 0.0
        self._reserve = 0.0
        if deadline < math.inf:
            self._reserve = _RESERVED_SHARE * (deadline - self._epoch_began)

    def begin_epoch(self) -> None:
        """Note that an epoch begins."""
        self._epoch_began = time.monotonic()

    def begin_closing(self) -> None:
        """Note that an epoch has taken its last step."""
        self._closing_began = time.monotonic()

    def end_closing(self) -> None:
        """Note that an epoch is over."""
        self._closing_seconds = time.monotonic() - self._closing_began

    @property
    def seconds_left(self) -> float:
        """The time that is left for steps, on this rank."""
        return self._deadline - time.monotonic() - max(self._closing_seconds, self._reserve)

    def epochs_left(self, collective: Collective) -> float:
        """Return how many more epochs fit, while one is closing. Rank 0's clock decides."""
        if self._deadline == math.inf:
            return math.inf
        seconds = self._closing_began - self._epoch_began + self._closing_seconds
        return collective.broadcast(max(self.seconds_left, 0) / max(seconds, 1e-6))
