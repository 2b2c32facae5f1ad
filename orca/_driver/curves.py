"""Live training curves for notebooks."""

import importlib.util
import io
import sys
import time
from typing import Any

from orca._training.protocol import Stats
from orca.learn.pytorch._history import History, draw

# The pause after a drawing is at least this many times as long as the drawing took.
_WORK_PER_DRAWING = 10


def in_notebook() -> bool:
    """Whether this process is a notebook's kernel."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


class Curves:
    """Plots the training curves in one image, which is updated in place.

    Without a notebook or matplotlib it does nothing.
    """

    def __init__(self) -> None:
        self._possible = in_notebook() and importlib.util.find_spec("matplotlib") is not None
        self._epochs = History()
        self._drawn = 0
        self._due = 0.0
        self._picture: Any = None

    def add(self, stats: Stats) -> None:
        """Add an epoch's statistics, and redraw if enough time has passed."""
        if self._possible:
            self._epochs.append(stats)
            if time.monotonic() >= self._due:
                self.draw()

    def draw(self) -> None:
        """Plot all epochs so far, unless the image is up to date."""
        if len(self._epochs) == self._drawn:
            return
        from IPython import display
        from matplotlib.figure import Figure

        start = time.monotonic()
        content = io.BytesIO()
        draw(self._epochs, Figure(layout="constrained")).savefig(content, format="png", dpi=72)
        image = display.Image(content.getvalue())
        if self._picture is None:
            self._picture = display.display(image, display_id=True)
        else:
            self._picture.update(image)
        self._drawn = len(self._epochs)
        now = time.monotonic()
        self._due = now + _WORK_PER_DRAWING * (now - start)
