"""Forecasts the series of a chunk, and scores such forecasts against later rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.selection import Selection
from orca._model.replica import Replica
from orca._serving.predictor import Predictor
from orca.errors import DataError
from orca.events._chunks import Chunk, Result
from orca.events._forecast.network import levels_of
from orca.events._forecast.rows import RowLayout
from orca.events._forecast.series import Series, SeriesReader

_BATCH_SERIES = 256
# The sum of each measure over a chunk, and the number that it is to be divided by.
Sums = dict[str, tuple[float, int]]


def quantile_name(quantile: float) -> str:
    """Return the name of a quantile's column, such as ``q10``."""
    return f"q{100 * quantile:.10g}"


class Drawing(NamedTuple):
    """One series' recent values and its forecast, for a plot."""

    name: str
    times: pa.Array
    values: np.ndarray
    future_times: pa.Array
    # The median, and then the quantiles, for each period of the horizon.
    forecasts: np.ndarray


@dataclass(frozen=True)
class Forecasts:
    """Computes the forecasts of chunks."""

    replica: Callable[[], Replica]
    reader: SeriesReader
    layout: RowLayout
    quantiles: list[float]

    def checked(self, chunk: Chunk) -> Series:
        """Return a chunk's series. Raise if one cannot be forecast."""
        series = Series(self.reader, chunk)
        for name in self.layout.static:
            series.require_static(name)
        if self.layout.known:
            owners = np.flatnonzero(series.sizes)
            for place in np.flatnonzero(self._future_events(series, owners) < 0)[:1]:
                name = chunk.name_of(owners[place // self.layout.horizon])
                time = series.following(self.layout.horizon)[place].as_py()
                raise DataError(
                    f"future has no row for the series {name} at {time}. Give it the known columns "
                    f"{self.layout.known} for the {self.layout.horizon} periods after each "
                    "series' last row."
                )
        return series

    def _future_events(self, series: Series, owners: np.ndarray) -> np.ndarray:
        return series.events_at(owners[:, None], -1 - np.arange(self.layout.horizon))

    def _predicted(self, series: Series, owners: np.ndarray) -> np.ndarray:
        """Return ``(series, horizon, 1 + quantiles)``, with the median first."""
        levels = levels_of(self.quantiles)
        horizon = self.layout.horizon
        if not len(owners):
            return np.zeros((0, horizon, 1 + len(self.quantiles)))
        rows = self.layout.to_forecast(series, owners)
        column = Predictor(self.replica(), Selection(rows.schema.names), _BATCH_SERIES).predict(
            rows
        )
        while arrays.is_list(column.type):
            column = column.flatten()
        forecasts = arrays.to_dense(column, ()).reshape(len(owners), horizon, len(levels))
        return forecasts[..., [levels.index(each) for each in (0.5, *self.quantiles)]]

    def results(self, chunk: Chunk) -> Result:
        """Return the time, the prediction and the quantiles, for each series and period."""
        series = self.checked(chunk)
        owners = np.flatnonzero(series.sizes)
        forecasts = self._predicted(series, owners).reshape(-1, 1 + len(self.quantiles))
        columns = [pa.array(each, from_pandas=True) for each in forecasts.T]
        horizon = self.layout.horizon
        return np.repeat(owners, horizon), [series.following(horizon), *columns]

    def drawings(self, count: int, chunk: Chunk) -> list[Drawing]:
        """Return the first ``count`` series of a chunk with their forecasts."""
        series = self.checked(chunk)
        owners = np.flatnonzero(series.sizes)[:count]
        horizon = self.layout.horizon
        times = series.following(horizon)
        drawings = []
        for place, forecasts in enumerate(self._predicted(series, owners)):
            events = series.events_at(owners[place], np.arange(self.layout.context)[::-1])
            events = events[events >= 0]
            drawings.append(
                Drawing(
                    ", ".join(str(each[owners[place]].as_py()) for each in chunk.ids),
                    self.reader.as_times(chunk.ticks[events]),
                    series.values[events],
                    times[place * horizon : (place + 1) * horizon],
                    forecasts,
                )
            )
        return drawings

    def scores(self, season: int, chunk: Chunk) -> Sums:
        """Score the forecast and the seasonal naive guess, on the later rows in each horizon."""
        series = Series(self.reader, chunk)
        owners = np.flatnonzero(series.sizes)
        forecasts = self._predicted(series, owners)
        actual = series.values_of(self._future_events(series, owners))
        actual[np.isnan(forecasts[..., 0])] = np.nan
        naive_errors = _naive_errors(series, season)[owners, None]
        guesses = {"": forecasts[..., 0], "naive_": self._naive(series, owners, season)}
        measures = {}
        with np.errstate(divide="ignore", invalid="ignore"):
            for prefix, guess in guesses.items():
                errors = np.abs(actual - guess)
                sizes = np.abs(actual) + np.abs(guess)
                measures[f"{prefix}mae"] = errors
                measures[f"{prefix}smape"] = np.where(sizes == 0, 0, 200 * errors / sizes)
                measures[f"{prefix}mase"] = errors / np.where(naive_errors, naive_errors, np.nan)
        is_covered = (forecasts[..., 1] <= actual) & (actual <= forecasts[..., -1])
        has_interval = len(self.quantiles) > 1
        measures["coverage"] = np.where(has_interval & ~np.isnan(actual), is_covered, np.nan)
        return {
            name: (float(np.nansum(each)), int((~np.isnan(each)).sum()))
            for name, each in measures.items()
        }

    def _naive(self, series: Series, owners: np.ndarray, season: int) -> np.ndarray:
        """Return the context's last value at each period's place in the season, or its last."""
        ages = np.arange(self.layout.context)
        context = series.values_of(series.events_at(owners[:, None], ages))
        by_place = _first_known(context.reshape(len(owners), len(ages) // season, season))
        by_place = np.where(np.isnan(by_place), _first_known(context[..., None]), by_place)
        return by_place[:, (-1 - np.arange(self.layout.horizon)) % season]


def _first_known(values: np.ndarray) -> np.ndarray:
    """Return the first value along the second axis that is not NaN."""
    return np.take_along_axis(values, np.isnan(values).argmin(1)[:, None], 1)[:, 0]


def _naive_errors(series: Series, season: int) -> np.ndarray:
    """Return each series' mean change over a season, in its earlier rows. MASE divides by it."""
    events = series.observed
    owners = series.chunk.owners[events]
    before = series.values_of(series.events_at(owners, series.ages[events] + season))
    changes = np.abs(series.values[events] - before)
    has_pair = ~np.isnan(changes)
    totals = np.bincount(owners[has_pair], changes[has_pair], series.chunk.entities)
    pairs = np.bincount(owners[has_pair], minlength=series.chunk.entities)
    return np.asarray(totals / np.maximum(pairs, 1))
