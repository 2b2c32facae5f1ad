"""The public ``Forecaster``."""

import copy
import dataclasses
import functools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from orca._arrow import arrays
from orca._arrow.encoding import kinds, values
from orca._driver.backtest import refuse_outputs
from orca._model.settings import FOUND
from orca._runtime.arguments import check_count
from orca.errors import DataError
from orca.events._chunks import SortedEvents
from orca.events._events import Events, check_names, split_at_tick
from orca.events._forecast import network, serving, spacing
from orca.events._forecast.census import Census
from orca.events._forecast.frequency import NUMBER, Frequency
from orca.events._forecast.rows import KNOWN, VALUES, known_name, static_name
from orca.events._forecast.series import SeriesReader
from orca.events._front_end import FrontEnd, Training
from orca.events._model import LABELS
from orca.learn.pytorch._history import History
from orca.table._encoder import TableEncoder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_HORIZON = 2048
_MOST_CONTEXT = 8192
# By default the context has so many horizons, seasons and weeks, and at least so many periods.
# Horizons and weeks count only up to the usual most.
_CONTEXT_HORIZONS = 4
_CONTEXT_SEASONS = 3
_CONTEXT_WEEKS = 2
_LEAST_CONTEXT = 32
_USUAL_MOST_CONTEXT = 1024
_STEP_ROWS = 64
# Fewer training rows are repeated to this many, so that an epoch has some steps. About as many
# rows validate.
_EPOCH_ROWS = 1024
# One row may be a whole series, so even a category that only one row has gets an id.
_CATEGORY = kinds.Categorical(min_count=1, max_categories=10_000)
_MEASURES = ("mae", "smape", "mase", "coverage", "naive_mae", "naive_smape", "naive_mase")


class Forecaster(FrontEnd):
    """Forecasts many series with one model, each on its own scale, and gives quantiles.

    Each entity of the events is a series, with at most one row a period. A missing row or a null
    target is an unknown value, and not 0.

    Months and days follow the calendar and the clock of the column's zone, which in Spark is the
    session's. Days without any weekend are business days. If the times only fall within their
    periods, as the last trading day of a month does, pass ``frequency``. The forecast's times then
    keep the last row's place in its period. Convert numbers such as ``202603`` to dates.

    The default season is a day for periods from five minutes to twelve hours, and an hour for
    shorter ones down to 12 seconds. It is a week for days, and a year for weeks, months and
    quarters. A period that does not divide its season has none. For a time of whole numbers,
    ``fit`` looks for one in the series. The default context is the longest of four horizons, three
    seasons, two weeks and 32 periods, rounded up to whole seasons. Horizons and weeks count only up
    to 1,024 periods.

    Text, pandas categories and the entity's own columns are read as categories, so cast prices to
    numbers. The commonest 10,000 values of a static category are told apart, and 32 of a known one.
    New and short series are forecast too. If no value of training or of the context is negative, no
    forecast is.

    Each window of a series is split into its level, trend, season and the effect of the known
    columns, on logarithms if that leaves less noise and few values are 0. A lone jump that lasts is
    taken as a new level. Four small networks weigh and correct those parts, and their forecasts are
    averaged. Each stretch of time is held out of one of the four, which shows when to stop and how
    wide the intervals must be. A task holds at least one whole series in memory.

    Args:
        target: The column of numbers to forecast.
        horizon: The number of periods to forecast after each series' last row, up to 2,048.
        frequency: The period, such as ``"15min"``, ``"h"``, ``"D"``, ``"B"`` for business days,
            ``"W"``, ``"M"``, ``"Q"`` or ``"Y"``, or the step of a time of whole numbers. By
            default ``fit`` infers it.
        known: Columns whose future values are known, such as prices and holidays.
        static: Columns that have one value in each series, such as a shop's region.
        quantiles: The quantiles to forecast. ``0.1`` gives the column ``q10``.
        config: The ``"season"`` and the ``"context"`` that the model reads, in periods, or changes
            to the network: its ``"width"`` (128), ``"layers"`` (2), ``"dropout"`` (0.2) and
            ``"lr"`` (0.002).
        time_limit: The seconds that each ``fit`` may take, with sorting and moving the events.
        **estimator_keywords: Those arguments of ``Estimator.from_torch`` that say where and how to
            train, such as ``backend``, ``num_workers``, ``seed`` and ``model_dir``.

    Examples:
        >>> import pandas as pd
        >>> from orca.events import Events, Forecaster
        >>> days = pd.date_range("2026-01-05", periods=54)
        >>> sales = pd.DataFrame({"shop": "a", "day": days, "sold": 10 + 20 * (days.weekday == 5)})
        >>> events = Events(sales, "shop", "day")
        >>> with Forecaster("sold", 2, backend="local", seed=0) as forecaster:
        ...     history = forecaster.fit(events, epochs=5)
        >>> forecaster.forecast(events)[["shop", "day", "prediction"]].round(-1)
          shop        day  prediction
        0    a 2026-02-28        30.0
        1    a 2026-03-01        10.0
    """

    _CONFIG: ClassVar[dict[str, Any]] = {
        "season": None,
        "context": None,
        "width": 128,
        "layers": 2,
        "dropout": 0.2,
        "lr": 0.002,
    }

    def __init__(
        self,
        target: str,
        horizon: int,
        *,
        frequency: Any = None,
        known: str | Sequence[str] = (),
        static: str | Sequence[str] = (),
        quantiles: Sequence[float] = (0.1, 0.5, 0.9),
        config: Mapping[str, Any] | None = None,
        time_limit: float | None = None,
        **estimator_keywords: Any,
    ) -> None:
        check_names("target", target)
        check_count("horizon", horizon)
        settings: dict[str, Any] = self._checked_config(config) | {
            "target": target,
            "horizon": int(horizon),
            "known": _names("known", known),
            "static": _names("static", static),
            "quantiles": _checked_quantiles(quantiles),
        }
        _check_settings(settings)
        self._frequency = None if frequency is None else Frequency.of(frequency)
        self._settings = settings
        self._keywords = estimator_keywords
        self._build(time_limit, estimator_keywords)

    def _build(self, time_limit: float | None, keywords: dict[str, Any]) -> None:
        super().__init__(
            time_limit,
            keywords,
            model=network._ForecastNetwork,  # noqa: SLF001
            optimizer=network.optimizer,
            encoder=_encoder(self._settings, {}),
            config=self._settings,
            dtypes={VALUES: torch.float64},
            handle_invalid={VALUES: "keep"},
        )

    def fit(self, events: Events, epochs: int | None = None, **fit_keywords: Any) -> History:
        """Learn from windows of all series. A second call continues from the first.

        Args:
            events: The series.
            epochs: The number of passes. By default it stops when the forecasts of held-out
                stretches of time no longer improve, and keeps the best epoch.
            **fit_keywords: ``batch_size``, ``callbacks``, ``max_steps``, ``profile`` or ``resume``,
                as for an estimator's ``fit``. Each row of a batch gives four windows.

        Returns:
            The statistics of each epoch. The losses are pinball losses, in each window's scale.
        """
        began = self._begin_fit(epochs, fit_keywords)
        settings = self._settings
        table = serving.sorted_series(settings, events)
        found = {}
        if self._is_trained:
            self._require_trained("fit")
            found = self._state.recipe.config[FOUND]
        frequency = Frequency(**found["frequency"]) if found else self._frequency_of(table)
        reader = serving.series_reader(settings, frequency, table)
        seeks_season = frequency.unit == NUMBER and not (found or settings["season"])
        census = _census(settings, table, reader, seeks_season)
        if not found:
            season = settings["season"] or (census.season if seeks_season else frequency.season)
            context = _context(settings, season, frequency)
            found = {
                "frequency": dataclasses.asdict(frequency),
                "season": season,
                "context": context,
                "quantiles": settings["quantiles"],
            }
            self._use_encoder(_encoder(settings, _kinds(events, table)))
        is_nonnegative = census.is_nonnegative and found.get("is_nonnegative", True)
        found = found | {
            "entity": events.entity,
            "time": events.time,
            "is_nonnegative": is_nonnegative,
        }

        layout = serving.row_layout(settings, found)
        schema = layout.schema(table.types).append(pa.field(LABELS, pa.list_(pa.int32())))
        count = census.series + census.values // layout.context
        repeats = math.ceil(_EPOCH_ROWS / count)
        rows, validation = (
            table.rows(functools.partial(layout.to_train, reader, share, repeats), schema)
            for share in (1.0, _EPOCH_ROWS / count)
        )
        training = Training(rows, validation, count * repeats, _STEP_ROWS)
        return self._train(training, found, epochs, began, fit_keywords)

    def _require_trained(self, call: str) -> None:
        """Also raise if this forecaster's arguments differ from those of a loaded checkpoint."""
        super()._require_trained(call)
        found = self._state.recipe.config[FOUND]
        frequency = Frequency(**found["frequency"])
        settings = self._settings
        given = self._frequency
        differs = {
            "set of quantiles": settings["quantiles"] != found["quantiles"],
            "frequency": given and (given.unit, given.step) != (frequency.unit, frequency.step),
            "season": settings["season"] not in (None, found["season"]),
            "context": settings["context"]
            and _context(settings, found["season"], frequency) != found["context"],
        }
        for name in filter(differs.get, differs):
            raise ValueError(
                f"The loaded model was trained with another {name}. Build the forecaster with "
                "the arguments that it had then, or train a new one."
            )

    def _frequency_of(self, table: SortedEvents) -> Frequency:
        if self._frequency is None:
            return spacing.infer(table)
        return dataclasses.replace(self._frequency, zone=arrays.zone_of(table.axis.type))

    def forecast(self, events: Any, future: Any = None) -> Any:
        """Forecast the ``horizon`` periods after each series' last row.

        For a Spark DataFrame the result is lazy, and Spark's tasks compute it.

        Args:
            events: ``Events``, or a list of dicts with the columns that ``fit`` had. The series
                need not be those of training.
            future: With ``known`` columns, a table of those, the entity and the time, with a row
                for each series and period to forecast. Other rows are passed over.

        Returns:
            The entity's columns, the time, ``prediction``, which is the median, and a column for
                each quantile. They are null for a series without any value in its context.
        """
        return serving.forecast(self._model("forecast"), events, future)

    def plot(self, events: Any, future: Any = None) -> "Figure":
        """Draw up to six series, with their forecasts and intervals. Filter the events to choose.

        Args:
            events: As in ``forecast``.
            future: As in ``forecast``.

        Returns:
            The matplotlib figure.
        """
        return serving.draw(self._model("plot"), events, future)

    def backtest(self, events: Events, folds: int = 3, **fit_keywords: Any) -> pd.DataFrame:
        """Show how the forecasts would have done at several times in the past.

        The cut-offs are one horizon apart, and the last horizon ends with the last value of any
        series. Each fold trains a new model on the rows before its cut-off. This forecaster does
        not change.

        All series share the cut-offs, so one that has ended before a cut-off is not scored there.

        Args:
            events: The series. The later rows supply the ``known`` columns.
            folds: The number of cut-offs.
            **fit_keywords: The arguments of each fold's ``fit``, such as ``epochs``.

        Returns:
            A pandas frame with a row for each fold, oldest first: ``cutoff``, ``test_rows``,
                ``mae``, ``smape`` (from 0 to 200), ``mase``, and the ``coverage`` between the
                outermost quantiles. ``naive_mae``, ``naive_smape`` and ``naive_mase`` score the
                guess that the last season repeats.
        """
        check_count("folds", folds)
        refuse_outputs(fit_keywords)
        table = serving.sorted_series(self._settings, events)
        frequency = self._frequency_of(table)
        reader = serving.series_reader(self._settings, frequency, table)
        end = _census(self._settings, table, reader, seeks_season=False).last_period + 1
        periods = end - self._settings["horizon"] * np.arange(folds, 0, -1)
        cuts = frequency.to_ticks(frequency.starts(periods * frequency.step), table.scale)
        rows = []
        for tick, cutoff in zip(cuts.tolist(), reader.as_times(cuts).to_pylist(), strict=True):
            try:
                scores = self._fold(*split_at_tick(events, tick), frequency, fit_keywords)
            except DataError as error:
                raise DataError(
                    f"In the fold that is cut at {cutoff}: {error} Fewer folds begin later."
                ) from None
            rows.append({"cutoff": cutoff, **scores})
        return pd.DataFrame(rows)

    def _fold(
        self, earlier: Events, later: Events, frequency: Frequency, fit_keywords: dict[str, Any]
    ) -> dict[str, float]:
        """Train a new forecaster on the earlier events, and return its scores on the later ones."""
        fresh = copy.copy(self)
        fresh._frequency = frequency  # noqa: SLF001
        # A fold's files must not take the place of this forecaster's, and sharding needs files.
        keywords = self._keywords | {"model_dir": None, "sharding": None}
        fresh._build(self._time_limit, keywords)  # noqa: SLF001
        with fresh:
            fresh.fit(earlier, **fit_keywords)
        model = fresh._model("backtest")  # noqa: SLF001
        table = serving.sorted_series(self._settings, earlier, later)
        score = functools.partial(
            serving.forecasts_of(model, table).scores, model.config[FOUND]["season"]
        )
        parts = table.summaries(score)
        sums = {name: np.sum([each[name] for each in parts], 0) for name in _MEASURES}
        if not sums["mae"][1]:
            raise DataError(
                "No series has values both before it and within the horizon after it. Look for "
                f"stray late times in {later.time!r}."
            )
        means = {name: total / count if count else np.nan for name, (total, count) in sums.items()}
        return {"test_rows": int(sums["mae"][1]), **means}


def _census(
    config: dict[str, Any], table: SortedEvents, reader: SeriesReader, seeks_season: bool
) -> Census:
    parts = table.summaries(functools.partial(Census.of, reader, config["static"], seeks_season))
    if not any(each.targets for each in parts):
        raise DataError(
            f"No series has two values of {reader.target!r}, so there is nothing to learn."
        )
    return functools.reduce(Census.merged, parts)


def _context(config: dict[str, Any], season: int, frequency: Frequency) -> int:
    """Return the number of periods that the model reads, in two or more whole seasons."""
    horizons = min(_CONTEXT_HORIZONS * config["horizon"], _USUAL_MOST_CONTEXT)
    weeks = _CONTEXT_WEEKS * frequency.week
    if weeks > _USUAL_MOST_CONTEXT:
        weeks = 0
    periods = config["context"] or max(horizons, weeks, _CONTEXT_SEASONS * season, _LEAST_CONTEXT)
    return int(season * max(math.ceil(periods / season), 2))


def _kinds(events: Events, table: SortedEvents) -> dict[str, kinds.Kind]:
    """Return the kinds of the columns that the encoder would else guess at from their values."""
    categories = list(events.entity)
    if isinstance(events.data, pd.DataFrame):  # Arrow's rows no longer show pandas' categories.
        categories += map(str, events.data.select_dtypes("category").columns)
    chosen: dict[str, kinds.Kind] = {}
    for name, held in table.types.items():
        if name in categories or values.family(held) in ("text", "bytes"):
            chosen[name] = _CATEGORY
        elif values.family(held) == "numbers":
            chosen[name] = kinds.Numeric()
    return chosen


def _encoder(config: dict[str, Any], chosen: dict[str, kinds.Kind]) -> TableEncoder:
    columns: dict[str, Any] = {VALUES: kinds.Passthrough()}
    if config["known"]:
        fields = {known_name(name): chosen[name] for name in config["known"] if name in chosen}
        # The encoder lowers the length to that of the rows.
        columns[KNOWN] = kinds.Sequence(2**31, fields)
    for name in config["static"]:
        if name in chosen:
            columns[static_name(name)] = chosen[name]
    return TableEncoder(columns, grow=False)


def _names(argument: str, given: Any) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    check_names(argument, *names)
    return names


def _checked_quantiles(given: Any) -> list[float]:
    quantiles = list(given) if isinstance(given, Iterable) else [given]
    if not quantiles or not all(
        isinstance(each, numbers.Real) and 0 < float(each) < 1 for each in quantiles
    ):
        raise ValueError(f"quantiles must be one or more numbers between 0 and 1, not {given!r}.")
    return sorted({round(float(each), 8) for each in quantiles})


def _check_settings(config: dict[str, Any]) -> None:
    names = [config["target"], *config["known"], *config["static"]]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"Column {name!r} is named twice among target, known and static.")
    limits = {"horizon": _MOST_HORIZON, "context": _MOST_CONTEXT, "season": _MOST_CONTEXT // 3}
    for name, most in limits.items():
        if (config[name] or 0) > most:
            raise ValueError(
                f"The {name} must be at most {most:,} periods, not {config[name]:,}. Sum the "
                "series over longer periods."
            )
