"""The curves that a notebook shows while they grow."""

import importlib.util
import io
import sys
import time
from typing import Any

from orca._training.protocol import Stats
from orca.learn.pytorch._history import History, draw

# After each drawing, at least this many times as long passes before the next.
_WORK_PER_DRAWING = 10


def in_notebook() -> bool:
    """Whether this process is a notebook's kernel."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


class Curves:
    """One picture, replaced in its place. Without a notebook or matplotlib it does nothing."""

    def __init__(self) -> None:
        self._possible = in_notebook() and importlib.util.find_spec("matplotlib") is not None
        self._epochs = History()
        self._drawn = 0
        self._due = 0.0
        self._picture: Any = None

    def add(self, stats: Stats) -> None:
        """Take in an epoch."""
        if self._possible:
            self._epochs.append(stats)
            if time.monotonic() >= self._due:
                self.draw()

    def draw(self) -> None:
        """Show all epochs so far."""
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
