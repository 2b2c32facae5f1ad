"""The frequency is inferred, and continued, as pandas' calendar does it."""

import numpy as np
import pandas as pd
import pytest

from orca.errors import DataError
from orca.events import Events, _chunks
from orca.events._events import sort_events
from orca.events._forecast import spacing
from orca.events._forecast.census import Census
from orca.events._forecast.frequency import Frequency
from orca.events._forecast.series import Series, SeriesReader
from tests.events.reference import ZONE

offsets = pd.offsets


def table_of(times, values=1.0):
    return sort_events(Events(pd.DataFrame({"s": 0, "t": times, "y": values}), "s", "t"), ["y"])


def following(times, count, frequency=None):
    table = table_of(times)
    reader = SeriesReader("y", frequency or spacing.infer(table), table.scale, table.axis.type)
    (found,) = table.summaries(lambda chunk: Series(reader, chunk).following(count))
    return found.to_pylist(), reader.frequency.season


@pytest.mark.parametrize("zone", [None, ZONE])
@pytest.mark.parametrize(
    ("start", "offset", "season"),
    [
        ("2026-03-07", "15min", 96),
        ("2026-03-07", "60min", 24),
        ("2026-02-10 09:30", "D", 7),
        ("2026-02-02", "B", 5),
        ("2026-01-01", "W-WED", 52),
        ("2026-01-01", "2W", 26),
        ("2024-01-01", "MS", 12),
        ("2024-03-01", offsets.MonthEnd(), 12),
        ("2024-03-28", pd.DateOffset(months=1), 12),
        ("2020-01-01", offsets.QuarterEnd(), 4),
        ("2000-01-01", offsets.YearBegin(month=7), 1),
    ],
)
def test_times_continue_by_the_calendar_despite_gaps(start, offset, season, zone):
    times = pd.date_range(start, periods=64, freq=offset, tz=zone)
    assert following(times[:24].delete([3, 4, 9]), 40) == (list(times[24:]), season)


def test_hours_of_a_clock_continue_over_its_change():
    times = pd.date_range("2026-03-01", "2026-11-30", freq="360min").tz_localize(ZONE)
    assert following(times[:200], len(times) - 200) == (list(times[200:]), 4)


def test_the_thirtieth_returns_after_february():
    times = pd.to_datetime(["2025-12-30", "2026-01-30", "2026-02-28", "2026-03-30", "2026-04-30"])
    assert following(times[:3].date, 2)[0] == list(times[3:].date)


def test_whole_numbers_keep_their_step():
    assert following([-7, -2, 3, 13], 2)[0] == [18, 23]
    assert following([2024.0, 2025.0], 1)[0] == [2026.0]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("M", "1 month"),
        ("QS-OCT", "3 months"),
        ("2W", "14 days"),
        ("h", "1:00:00"),
        (pd.Timedelta(days=2), "2 days"),
        (offsets.MonthEnd(), "1 month"),
        (np.int64(5), "5"),
    ],
)
def test_a_frequency_is_read(given, expected):
    assert str(Frequency.of(given)) == expected


@pytest.mark.parametrize("given", ["monthly", "0D", 0, 1.5, True, "-1h", ()])
def test_another_frequency_is_refused(given):
    with pytest.raises(ValueError, match="is no period"):
        Frequency.of(given)


def test_irregular_times_say_why_and_take_a_given_frequency():
    times = pd.date_range("2026-01-01", periods=12, freq="BMS")
    with pytest.raises(DataError, match=r"shortest gap in a series is 28 days.*frequency="):
        following(times, 1)
    assert following(times, 1, Frequency.of("M"))[0] == [pd.Timestamp("2027-01-01")]
    seconds = np.unique(np.random.default_rng(0).integers(10**5, size=1000))
    with pytest.raises(DataError, match=r"only \d+ of the \d+ gaps"):
        following(pd.to_datetime(seconds, unit="s"), 1)


@pytest.mark.parametrize("spelling", ["%Y%m", "%G%V", "%Y%m%d"])
def test_numbers_that_spell_dates_are_not_counted_on(spelling):
    times = pd.date_range("2024-01-01", "2025-12-28").strftime(spelling).astype(int).unique()
    with pytest.raises(DataError, match="look like dates"):
        following(times, 1)
    assert following(times, 1, Frequency.of(1))[0] == [times[-1] + 1]


def test_a_time_that_its_type_cannot_hold_is_refused():
    with pytest.raises(DataError, match=r"int8.*wider type"):
        following(np.arange(120, 127, dtype=np.int8), 2)


def test_the_frequency_does_not_depend_on_the_chunks(monkeypatch):
    monkeypatch.setattr(_chunks, "_CHUNK_ENTITIES", 1)
    frame = pd.DataFrame({"s": [0, 0, 1, 2, 2], "t": [0, 6, 1, 0, 3], "y": 1.0})
    assert spacing.infer(sort_events(Events(frame, "s", "t"), ["y"])).step == 3


@pytest.mark.parametrize("season", [1, 7, 12])
def test_the_season_of_whole_numbers_is_found(season):
    random = np.random.default_rng(0)
    values = np.resize(random.normal(0, 2, season), 300) + random.normal(size=300).cumsum()
    table = table_of(np.arange(300), values)
    reader = SeriesReader("y", Frequency.of(1), table.scale, table.axis.type)
    (census,) = table.summaries(lambda chunk: Census.of(reader, [], True, chunk))
    assert census.season == season
