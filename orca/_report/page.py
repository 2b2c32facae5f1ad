"""Writes a report as HTML: a whole document, or a fragment for a notebook."""

import html
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas

from orca._report import plots
from orca._report.metrics import BASELINE
from orca._report.plots import Axis, Plot

# The most rows of a table that a notebook shows, and the most labels that get a plot.
_NOTEBOOK_ROWS = 20
_MOST_PLOTS = 6
_LONGEST_TEXT = 60
# Every rule is confined to the report, and none sets a text or background colour of its own.
_STYLE = """
.orca-report { font: 14px/1.45 system-ui, sans-serif; max-width: 980px }
.orca-report h2 { font-size: 22px; font-weight: 600; margin: 0 0 2px }
.orca-report h3 { font-size: 16px; font-weight: 600; margin: 26px 0 2px }
.orca-report p { margin: 0 0 10px; opacity: .75; text-align: left }
.orca-report .orca-row { display: flex; flex-wrap: wrap; gap: 0 28px }
.orca-report .orca-row > section { flex: 1 1 380px; min-width: 0 }
.orca-report .orca-tiles { display: flex; flex-wrap: wrap; gap: 12px; margin-top: 14px }
.orca-report .orca-tiles > div { padding: 10px 16px; border-radius: 6px; background: #8881;
  border: 1px solid #8883; min-width: 140px }
.orca-report .orca-tiles b { display: block; font-size: 24px; font-weight: 600 }
.orca-report .orca-tiles small { font-size: 12px; opacity: .75 }
.orca-report .orca-table { max-height: 640px; overflow: auto; scrollbar-color: #8888 #0000 }
.orca-report .orca-table table { border-collapse: collapse; margin: 0; color: inherit;
  font: inherit; font-variant-numeric: tabular-nums; table-layout: auto }
.orca-report .orca-table table tr { background: none }
.orca-report .orca-table th, .orca-report .orca-table td { padding: 4px 10px; max-width: none;
  text-align: right; white-space: nowrap; border-bottom: 1px solid #8883 }
.orca-report .orca-table thead th { font-weight: 600; border-bottom-color: #8888 }
.orca-report .orca-table tbody th { font-weight: 400 }
.orca-report .orca-table tr > :first-child { text-align: left; padding-left: 0 }
.orca-report .orca-table th[colspan] { text-align: center }
.orca-report .orca-table thead th.orca-gap { border-bottom: none }
.orca-report .orca-row svg { display: block; max-width: 100%; height: auto }
.orca-report summary { cursor: pointer; opacity: .75; display: list-item }
"""


class Frames(NamedTuple):
    """A report's tables."""

    metrics: pandas.DataFrame
    thresholds: pandas.DataFrame
    calibration: pandas.DataFrame
    importance: pandas.DataFrame
    drift: pandas.DataFrame


@dataclass(frozen=True)
class Context:
    """What the page says of the model, and of how the tables were made."""

    # None for a regression.
    classes: list[Any] | None
    is_calibrated: bool
    threshold: float | None
    sample_rows: int


def document(frames: Frames, context: Context) -> str:
    """Return a whole page, which follows the reader's choice of a light or a dark theme."""
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark"><title>Model report</title></head>\n'
        '<body style="max-width: 980px; margin: 32px auto; padding: 0 20px">\n'
        f"{fragment(frames, context, most_rows=None)}\n</body></html>\n"
    )


def fragment(frames: Frames, context: Context, most_rows: int | None = _NOTEBOOK_ROWS) -> str:
    """Return the report as one element, with its tables cut to ``most_rows``."""
    curves = [_calibration(frames.calibration, context)]
    if len(frames.thresholds):
        curves.insert(0, _thresholds(frames.thresholds, context))
    parts = [
        _heading(frames.metrics, context),
        _metrics(frames.metrics, context, most_rows),
        f'<div class="orca-row">{"".join(curves)}</div>',
        _importance(frames.importance, context, most_rows),
        _drift(frames.drift, most_rows),
    ]
    # The last two classes keep a notebook from reading dollar signs as mathematics.
    opening = '<div class="orca-report tex2jax_ignore mathjax_ignore">'
    return "\n".join([opening, f"<style>{_STYLE}</style>", *parts, "</div>"])


def _text(value: Any) -> str:
    """Return one of the user's names or values as HTML that shows it, and does nothing else."""
    if value is None:
        return "<i>null</i>"
    text = str(value)
    if not text:
        return "<i>empty</i>"
    if len(text) <= _LONGEST_TEXT:
        return html.escape(text)
    return f'<span title="{html.escape(text)}">{html.escape(text[:_LONGEST_TEXT])}…</span>'


def _format_for(column: pandas.Series) -> Callable[[Any], str]:
    """Return a function that writes a column's values, all with the same number of decimals."""
    sizes = [abs(each) for each in column if isinstance(each, float) and math.isfinite(each)]
    largest = max(sizes, default=0)
    decimals = 3
    if largest >= 100:
        decimals = 1 if largest < 10_000 else 0
    elif 0 < largest < 0.1:
        decimals = min(2 - math.floor(math.log10(largest)), 12)

    def written(value: Any) -> str:
        if isinstance(value, numbers.Integral):
            return f"{value:,}"
        if not isinstance(value, float):
            return _text(value)
        return "&ndash;" if math.isnan(value) else f"{value:z,.{decimals}f}"

    return written


def _percent(share: float) -> str:
    if math.isnan(share):
        return "&ndash;"
    return "&lt;0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def _cells(column: pandas.Series) -> list[str]:
    return list(map(_format_for(column), column))


def _table(columns: list[tuple[str, list[str]]], most_rows: int | None, above: str = "") -> str:
    """Return a table, given the title and the cells of each column as HTML.

    The first column names the rows. ``above`` is another row of titles.
    """
    titles = "".join(f"<th>{title}</th>" for title, _ in columns)
    rows = [
        f"<tr><th>{name}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
        for name, *cells in zip(*(cells for _, cells in columns), strict=True)
    ]
    shown = rows[:most_rows]
    body = "\n".join(shown)
    table = f"<table><thead>{above}<tr>{titles}</tr></thead><tbody>\n{body}</tbody></table>"
    rest = len(rows) - len(shown)
    note = f"<p>The frame and the saved page have {rest:,} more.</p>" if rest else ""
    return f'<div class="orca-table">{table}</div>{note}'


def _folded(summary: str, frame: pandas.DataFrame) -> str:
    columns = [(_text(name), _cells(frame[name])) for name in frame]
    return f"<details><summary>{summary}</summary>{_table(columns, None)}</details>"


def _section(title: str, explanation: str, content: str) -> str:
    return f"<section><h3>{title}</h3><p>{explanation}</p>{content}</section>"


def _heading(metrics: pandas.DataFrame, context: Context) -> str:
    facts = [f"{metrics['rows'].iloc[0]:,} rows"]
    classes = context.classes
    titles = {"auc": "AUC", "log_loss": "Log loss"}
    if classes is None:
        facts.append("regression")
        titles = {"rmse": "RMSE", "mae": "MAE", "r2": "R²"}
    elif len(classes) == 2:
        facts.append(f"<b>{_text(classes[1])}</b> against <b>{_text(classes[0])}</b>")
    else:
        facts.append(f"{len(classes):,} classes")
    if context.is_calibrated:
        facts.append("calibrated")
    if context.threshold is not None:
        facts.append(f"threshold {context.threshold:g}")
    tiles = []
    for name, title in titles.items():
        value, guess = _cells(metrics[[name, BASELINE + name]].iloc[0])
        tiles.append(f"<div>{title}<b>{value}</b><small>constant guess {guess}</small></div>")
    return (
        f"<h2>Model report</h2><p>{' · '.join(facts)}</p>"
        f'<div class="orca-tiles">{"".join(tiles)}</div>'
    )


def _metrics(metrics: pandas.DataFrame, context: Context, most_rows: int | None) -> str:
    by = metrics.index.name
    names = [name for name in metrics if BASELINE + name in metrics]
    model = []
    baseline = []
    for name in names:
        written = _format_for(pandas.concat([metrics[name], metrics[BASELINE + name]]))
        model.append((_text(name), list(map(written, metrics[name]))))
        baseline.append((_text(name), list(map(written, metrics[BASELINE + name]))))
    segments = ["<b>all</b>", *map(_text, metrics.index[1:])]
    first = [("" if by is None else _text(by), segments), ("rows", _cells(metrics["rows"]))]
    empty = '<th class="orca-gap"></th>'
    group = f'<th colspan="{len(names)}">'
    above = f"<tr>{empty * 2}{group}Model</th>{empty}{group}Constant guess</th></tr>"
    gap = ("", [""] * len(metrics))
    constant = "the mean label" if context.classes is None else "the classes' shares"
    return _section(
        "Metrics",
        f"The constant guess predicts {constant} of all these rows, for every row.",
        _table([*first, *model, gap, *baseline], most_rows, above),
    )


def _thresholds(thresholds: pandas.DataFrame, context: Context) -> str:
    assert context.classes is not None
    plot = Plot("Precision and recall by threshold", Axis("threshold"), Axis(""))
    flagging = thresholds[thresholds["share"] > 0]
    plot.line("precision", flagging["threshold"], flagging["precision"], plots.BLUE)
    plot.line("recall", thresholds["threshold"], thresholds["recall"], plots.ORANGE)
    plot.line("share flagged", thresholds["threshold"], thresholds["share"], plots.GREEN)
    if context.threshold is not None:
        plot.guide("chosen", [context.threshold] * 2, [0, 1])
    return _section(
        "Thresholds",
        f"Rows at or above a threshold are flagged <b>{_text(context.classes[1])}</b>.",
        plot.svg() + _folded("All thresholds", thresholds),
    )


def _calibration(calibration: pandas.DataFrame, context: Context) -> str:
    if context.classes is None:
        explanation = "The mean label against the mean prediction, in bins of the prediction."
    elif len(context.classes) == 2:
        explanation = (
            f"How often rows are <b>{_text(context.classes[1])}</b>, by their probability."
        )
    else:
        explanation = "How often the likeliest class is right, by its probability."
    by_label = [("", calibration)]
    if "label" in calibration:
        by_label = list(calibration.groupby("label", sort=False))
    drawn = [_calibration_plot(label, bins, context) for label, bins in by_label[:_MOST_PLOTS]]
    if len(by_label) > _MOST_PLOTS:
        explanation += f" The first {_MOST_PLOTS} labels are drawn."
    content = f'<div class="orca-row">{"".join(drawn)}</div>' + _folded("All bins", calibration)
    return _section("Calibration", explanation, content)


def _calibration_plot(label: str, bins: pandas.DataFrame, context: Context) -> str:
    predicted = bins["predicted"].to_numpy()
    observed = bins["observed"].to_numpy()
    x = Axis(f"predicted {label}"[:_LONGEST_TEXT].strip())
    if context.classes is None:
        x = Axis.around(x.title, min(*predicted, *observed), max(*predicted, *observed))
    plot = Plot("Observed against predicted", x, Axis("observed", x.ticks))
    ends = [x.ticks[0], x.ticks[-1]]
    plot.line("model", predicted, observed, plots.BLUE)
    plot.guide("ideal", ends, ends)
    plot.dots(predicted, observed, bins["rows"].to_numpy(), plots.BLUE)
    return plot.svg()


def _importance(importance: pandas.DataFrame, context: Context, most_rows: int | None) -> str:
    increases = importance["loss_increase"]
    largest = increases.max()
    bars = [plots.bar(each / largest if each > 0 else 0, plots.BLUE) for each in increases]
    names = list(map(_text, importance.index))
    loss = "mean squared error" if context.classes is None else "log loss"
    return _section(
        "Importance",
        f"How much the {loss} rises when a column is shuffled, among {context.sample_rows:,} rows.",
        _table([("column", names), ("loss increase", _cells(increases)), ("", bars)], most_rows),
    )


def _drift(drift: pandas.DataFrame, most_rows: int | None) -> str:
    columns = [("column", list(map(_text, drift.index)))]
    if drift["train_null_share"].isna().all():
        explanation = "The model has no encoder, so nothing is known of its training rows."
        titles = {"null_share": "null"}
    else:
        explanation = (
            "How far each column is from the training rows: 0 is alike, and 1 has nothing in "
            "common. An unseen value has no id of its own."
        )
        distances = drift["distance"]
        bars = ["" if math.isnan(each) else plots.bar(each, plots.ORANGE) for each in distances]
        columns += [("distance", _cells(distances)), ("", bars)]
        titles = {
            "null_share": "null",
            "train_null_share": "in training",
            "unseen_share": "unseen",
            "train_unseen_share": "in training",
        }
    columns += [(title, list(map(_percent, drift[name]))) for name, title in titles.items()]
    return _section("Drift", explanation, _table(columns, most_rows))
