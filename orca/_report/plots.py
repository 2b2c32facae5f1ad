"""Draws a report's plots as SVG, in colours that suit a light page and a dark one."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

BLUE = "#3b8bd9"
ORANGE = "#e0802b"
GREEN = "#2fa37a"
_WIDTH = 430
_HEIGHT = 300
# The edges of the area within the axes.
_LEFT = 68
_RIGHT = _WIDTH - 20
_TOP = 30
_BOTTOM = _HEIGHT - 44


@dataclass(frozen=True)
class Axis:
    """An axis from its first tick to its last."""

    title: str
    ticks: Sequence[float] = (0, 0.2, 0.4, 0.6, 0.8, 1)

    @classmethod
    def around(cls, title: str, low: float, high: float) -> "Axis":
        """Return an axis with a few round ticks that include these values."""
        span = max(high - low, 1e-6 * abs(high)) or 1.0
        unit = 10 ** math.floor(math.log10(span / 5))
        step = next(factor * unit for factor in (1, 2, 5, 10, 20) if factor * unit >= span / 5)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        return cls(title, [count * step for count in range(first, last + 1)])

    def share(self, value: float) -> float:
        """Return how far along the axis a value is, from 0 to 1."""
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])

    def label(self, tick: float) -> str:
        """Return a tick's text, which is short but differs from its neighbours'."""
        for unit, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
            if tick and self.ticks[1] - self.ticks[0] >= unit:
                return f"{tick / unit:.8g}{suffix}"
        return f"{tick:.8g}"


class Plot:
    """One plot. Its text and its grid take the colour of the page's text."""

    def __init__(self, title: str, x: Axis, y: Axis) -> None:
        self._title = title
        self._x = x
        self._y = y
        self._parts: list[str] = []
        self._legend_end = _LEFT - 30
        for tick in x.ticks:
            self._stroke([tick, tick], [y.ticks[0], y.ticks[-1]], 'stroke-opacity=".14"')
            self._text(self._across(tick), _BOTTOM + 17, x.label(tick))
        for tick in y.ticks:
            self._stroke([x.ticks[0], x.ticks[-1]], [tick, tick], 'stroke-opacity=".14"')
            self._text(_LEFT - 7, self._down(tick) + 4, y.label(tick), "end")
        self._text((_LEFT + _RIGHT) / 2, _HEIGHT - 7, x.title)
        self._parts.append('<g transform="rotate(-90)">')
        self._text(-(_TOP + _BOTTOM) / 2, 14, y.title)
        self._parts.append("</g>")

    def _across(self, value: float) -> float:
        return _LEFT + self._x.share(value) * (_RIGHT - _LEFT)

    def _down(self, value: float) -> float:
        return _BOTTOM - self._y.share(value) * (_BOTTOM - _TOP)

    def _text(self, left: float, top: float, text: str, anchor: str = "middle") -> None:
        self._parts.append(
            f'<text x="{left:.1f}" y="{top:.1f}" text-anchor="{anchor}">{html.escape(text)}</text>'
        )

    def _stroke(
        self, xs: Sequence[float], ys: Sequence[float], style: str, colour: str = "currentColor"
    ) -> None:
        pairs = zip(xs, ys, strict=True)
        points = " ".join(f"{self._across(x):.1f},{self._down(y):.1f}" for x, y in pairs)
        self._parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" {style}/>')

    def _legend(self, name: str, style: str, colour: str = "currentColor") -> None:
        start = self._legend_end
        self._parts.append(f'<path d="M{start} 13h16" stroke="{colour}" {style}/>')
        self._text(start + 21, 17, name, "start")
        self._legend_end += 40 + round(6 * len(name))

    def line(self, name: str, xs: Sequence[float], ys: Sequence[float], colour: str) -> None:
        """Draw a line, and add it to the legend."""
        style = 'stroke-width="2" stroke-linejoin="round"'
        self._stroke(xs, ys, style, colour)
        self._legend(name, style, colour)

    def guide(self, name: str, xs: Sequence[float], ys: Sequence[float]) -> None:
        """Draw a dashed line, and add it to the legend."""
        style = 'stroke-opacity=".6" stroke-dasharray="4 3"'
        self._stroke(xs, ys, style)
        self._legend(name, style)

    def dots(self, xs: np.ndarray, ys: np.ndarray, rows: np.ndarray, colour: str) -> None:
        """Draw dots whose size grows with the rows that they stand for."""
        for x, y, count in zip(xs, ys, rows, strict=True):
            radius = 2 + 4 * math.sqrt(count / rows.max())
            self._parts.append(
                f'<circle cx="{self._across(x):.1f}" cy="{self._down(y):.1f}" r="{radius:.1f}" '
                f'fill="{colour}"><title>{count:,} rows</title></circle>'
            )

    def svg(self) -> str:
        """Return the plot as an element of an HTML page."""
        return (
            f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" height="{_HEIGHT}" role="img" '
            f'aria-label="{html.escape(self._title)}" fill="currentColor" font-size="12">'
            f"{''.join(self._parts)}</svg>"
        )


def bar(share: float, colour: str) -> str:
    """Return a bar for a table's cell, filled to a share from 0 to 1."""
    return (
        '<svg width="140" height="10" aria-hidden="true">'
        '<rect width="140" height="10" rx="2" fill="currentColor" fill-opacity=".08"/>'
        f'<rect width="{140 * share:.1f}" height="10" rx="2" fill="{colour}"/></svg>'
    )
