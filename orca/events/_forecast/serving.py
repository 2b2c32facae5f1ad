"""Forecasts with a trained network. An export uses this, so it imports no estimator."""

import functools
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from orca._arrow.encoding import values
from orca._model.settings import FOUND
from orca._runtime import figures
from orca.errors import DataError
from orca.events import _columns
from orca.events._chunks import SortedEvents
from orca.events._events import Events, as_events, sort_events
from orca.events._forecast import plot
from orca.events._forecast.forecasts import Forecasts, quantile_name
from orca.events._forecast.frequency import Frequency
from orca.events._forecast.rows import RowLayout
from orca.events._forecast.series import SeriesReader
from orca.events._model import ExportedFrontEnd, Model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOTTED_SERIES = 6


class _ForecasterModel(ExportedFrontEnd):
    """An exported Forecaster. It is safe to call its methods from several threads."""

    _ANSWERS = "forecast"

    def forecast(self, events: Any, future: Any = None) -> Any:
        """Do what ``Forecaster.forecast`` does."""
        return forecast(self._as_model(), events, future)

    def plot(self, events: Any, future: Any = None) -> "Figure":
        """Do what ``Forecaster.plot`` does."""
        return draw(self._as_model(), events, future)


def forecast(model: Model, events: Any, future: Any) -> Any:
    table = _with_future(model, events, future)
    forecasts = forecasts_of(model, table)
    table.check(forecasts.checked)
    columns = dict.fromkeys(added_columns(model.config), pa.float64())
    return table.results(
        forecasts.results, pa.schema({table.axis.name: table.axis.type, **columns})
    )


def draw(model: Model, events: Any, future: Any) -> "Figure":
    table = _with_future(model, events, future)
    parts = table.summaries(functools.partial(forecasts_of(model, table).drawings, _PLOTTED_SERIES))
    drawings = [each for part in parts for each in part][:_PLOTTED_SERIES]
    if not drawings:
        raise DataError("The events have no rows, so there is nothing to plot.")
    config = model.config
    return plot.draw(drawings, config["target"], config["quantiles"], figures.new_figure())


def _with_future(model: Model, events: Any, future: Any) -> SortedEvents:
    config = model.config
    events = as_events(events, config[FOUND])
    if future is None and config["known"]:
        raise DataError(
            f"The model needs the known columns {config['known']} for the periods to forecast. "
            "Pass future: a table of those, with the entity and the time."
        )
    if future is not None and not config["known"]:
        raise ValueError("future has no effect, as the Forecaster has no known columns.")
    if future is not None:
        try:
            future = as_events(future, {"entity": events.entity, "time": events.time})
        except DataError as error:
            raise DataError(f"In future: {error}") from None
    return sorted_series(config, events, future)


def sorted_series(
    config: dict[str, Any], events: Events, later: Events | None = None
) -> SortedEvents:
    target = config["target"]
    known = config["known"]
    table = sort_events(events, [target, *known, *config["static"]], later, known)
    if target in (*events.entity, events.time):
        raise ValueError(f"The target {target!r} is the entity or the time. Name another column.")
    for name in added_columns(config):
        _columns.check_free(name, [*events.entity, events.time], "events", "Rename that column.")
    for name, kind in table.types.items():
        holds = values.family(kind)
        if name == target and holds not in ("numbers", "booleans", "null"):
            raise DataError(
                f"The target needs numbers, but column {name!r} holds {holds}. Cast it."
            )
        if holds not in (*values.SCALARS, "null"):
            raise DataError(
                f"Column {name!r} holds {holds}. Replace it by columns of single values."
            )
    return table


def series_reader(
    config: dict[str, Any], frequency: Frequency, table: SortedEvents
) -> SeriesReader:
    frequency.check(table.axis)
    return SeriesReader(config["target"], frequency, table.scale, table.axis.type)


def row_layout(config: dict[str, Any], found: dict[str, Any]) -> RowLayout:
    return RowLayout(found["context"], config["horizon"], config["known"], config["static"])


def forecasts_of(model: Model, table: SortedEvents) -> Forecasts:
    config = model.config
    reader = series_reader(config, Frequency(**config[FOUND]["frequency"]), table)
    replica = table.share(model.servable, model.built)
    return Forecasts(replica, reader, row_layout(config, config[FOUND]), config["quantiles"])


def added_columns(config: dict[str, Any]) -> list[str]:
    """Return the names of the columns that a forecast adds."""
    return ["prediction", *map(quantile_name, config["quantiles"])]
