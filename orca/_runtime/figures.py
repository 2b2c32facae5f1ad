"""Opens the matplotlib figures that users ask for."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure() -> "Figure":
    """Return an empty figure, which ``pyplot.show`` shows, or a notebook as a cell's result."""
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError("plot() needs the extra plot: pip install matplotlib") from None
    figure = pyplot.figure(layout="constrained")
    if "inline" in pyplot.get_backend():  # A notebook would show it twice.
        pyplot.close(figure)
    return figure
