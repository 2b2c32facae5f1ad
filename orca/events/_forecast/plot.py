"""Draws forecasts with their intervals."""

import math
from typing import TYPE_CHECKING

from orca.events._forecast.forecasts import Drawing, quantile_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = 2


def draw(
    drawings: list[Drawing], target: str, quantiles: list[float], figure: "Figure"
) -> "Figure":
    """Fill an empty figure with a panel for each series, and return it."""
    columns = min(len(drawings), _COLUMNS)
    rows = math.ceil(len(drawings) / columns)
    figure.set_size_inches(5.6 * columns, 2.8 * rows)
    for place, drawing in enumerate(drawings, 1):
        axes = figure.add_subplot(rows, columns, place)
        axes.plot(drawing.times.to_pylist(), drawing.values, color="C0", label=_literal(target))
        times = drawing.future_times.to_pylist()
        median, *bounds = drawing.forecasts.T
        axes.plot(times, median, color="C1", marker=".", label="prediction")
        # Each band lies between two quantiles, from the outermost pair inwards.
        for low in range(len(quantiles) // 2):
            label = f"{quantile_name(quantiles[low])} to {quantile_name(quantiles[-1 - low])}"
            axes.fill_between(
                times, bounds[low], bounds[-1 - low], color="C1", alpha=0.2, label=label
            )
        axes.set_title(_literal(drawing.name))
        axes.tick_params("x", labelrotation=30)
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    return figure


def _literal(text: str) -> str:
    """Keep matplotlib from reading a user's text as a formula."""
    return text.replace("$", r"\$")
