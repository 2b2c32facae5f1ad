"""Events gives what plain pandas gives, on local tables and on Spark."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyspark
import pytest

from orca.data import Latest
from orca.data._local import LocalXShards
from orca.errors import DataError
from orca.events import Events, _local
from tests.events import reference
from tests.events.engines import Local, on_both
from tests.events.reference import ENTITY, KINDS, ZONE
from tests.support import ROOT, run_program
from tests.table.tables import table_estimator


def histories(engine, events, rows, length):
    described = Events(engine.table(events), ENTITY, "time")
    joined = described.join_history(engine.table(rows), "as.of", length=length, name="a.b")
    assert list(joined.columns) == [*rows.columns, "a.b"]
    found = sorted(engine.records(joined), key=lambda row: row["number"])
    past = [row.pop("a.b") for row in found]
    assert found == Local().records(rows.sort_values("number"))
    return past


@on_both("kind", [(kind,) for kind in KINDS])
def test_histories_equal_those_of_pandas(engine, kind):
    seed = KINDS.index(kind)
    events, rows = reference.tables(kind, seed)
    length = [3, 1, 4, 7, 256][seed]
    expected = reference.histories(events, rows.sort_values("number"), length)
    assert [] in expected
    assert histories(engine, events, rows, length) == expected


@on_both("seed", [(3,), (0,), (1,), (2,), (4,)])
def test_neither_later_events_nor_the_order_of_rows_change_a_history(engine, seed):
    events, rows = reference.tables(KINDS[seed], seed)
    others, _ = reference.tables(KINDS[seed], seed + 100)
    cutoff = events.time.sort_values().iloc[75]
    rows["as.of"] = rows["as.of"].where(rows["as.of"] < cutoff, cutoff)
    changed = pd.concat([events[events.time < cutoff], others[others.time >= cutoff]])
    changed = changed.sample(frac=1, random_state=seed)
    expected = reference.histories(events, rows.sort_values("number"), 5)
    assert histories(engine, changed, rows, 5) == expected


@on_both(
    "kind, how, active",
    [
        ("zoned", "sum", True),
        ("unzoned", "any", False),
        ("date", "count", True),
        ("large", "max", True),
        ("float", "mean", False),
    ],
)
def test_examples_equal_those_of_pandas(engine, kind, how, active):
    events = reference.tables(kind, 5)[0][:50]
    _, every = reference.cutoffs_of(kind)
    made = Events(engine.table(events), ENTITY, "time").examples(
        every,
        "4D" if every == "2D" else 2 * every,
        label=how if how in ("any", "count") else (how, "spend"),
        active=every if active else None,
        length=3,
    )
    found = sorted(engine.records(made), key=lambda row: [row[n] for n in (*ENTITY, "cutoff")])
    assert len(found) > 10
    assert found == reference.examples(events, kind, how, active, 3)


def test_a_split_is_at_a_time_or_before_each_last_event(engine):
    events = reference.tables("zoned", 6)[0].assign(number=range(150))
    described = Events(engine.table(events), ENTITY, "time")
    in_order = events.sort_values(["time", *reference.VALUES, "number"], na_position="first")
    moment = events.time[0]
    cases = {
        None: in_order.groupby(ENTITY).tail(1),
        moment.tz_localize(None).isoformat(): events[events.time >= moment],
    }
    for at, later in cases.items():
        for part, expected in zip(
            described.split(at), [events.drop(later.index), later], strict=True
        ):
            found = sorted(engine.records(part.data), key=lambda row: row["number"])
            assert found == Local().records(expected.sort_index())


def test_equal_times_are_ordered_by_nested_values(engine):
    baskets = [None, [], [None], [1], [1, 0], [1, 0], [1, 0], [1, 2], [300]]
    notes = [{"x": "a"}] * 4 + [None, {"x": None}, {"x": "b"}] + [{"x": "a"}] * 2
    events = pd.DataFrame({"id": 1, "time": 0, "basket": baskets, "note": notes})
    described = Events(engine.table(events.sample(frac=1, random_state=0)), "id", "time")
    joined = described.join_history(engine.table(pd.DataFrame({"id": [1], "now": [1]})), "now")
    found = engine.records(joined)[0]["history"]
    assert [event["basket"] for event in found] == baskets
    assert [event["note"] for event in found] == notes


def test_a_date_is_its_midnight_in_the_zone_of_the_events(engine):
    times = pd.to_datetime(["2026-03-01 18:00", "2026-03-02 00:00"]).tz_localize(ZONE)
    events = Events(engine.table(pd.DataFrame({"id": 1, "time": times})), "id", "time")
    rows = engine.table(pd.DataFrame({"id": [1], "day": [datetime.date(2026, 3, 2)]}))
    assert engine.records(events.join_history(rows, "day"))[0]["history"] == [{"age": 0.25}]


@pytest.mark.parametrize("zone", [None, ZONE])
def test_an_event_shows_once_its_date_has_ended(engine, zone):
    frame = pd.DataFrame({"id": [1], "time": [datetime.date(2026, 1, 5)]})
    now = pd.to_datetime(["2026-01-05 00:01", "2026-01-05 23:59", "2026-01-06 00:00"])
    rows = engine.table(pd.DataFrame({"id": 1, "now": now.tz_localize(zone)}))
    joined = Events(engine.table(frame), "id", "time").join_history(rows, "now")
    found = sorted(engine.records(joined), key=lambda row: row["now"])
    assert [row["history"] for row in found] == [[], [], [{"age": 1.0}]]


def test_periods_are_refused():
    months = pd.period_range("2026-01", periods=3, freq="M")
    for time in (months, pd.Categorical(months), list(months), list(map(str, months))):
        table = {"id": [1, 1, 1], "time": time}
        for data in (table, pd.DataFrame(table)):
            with pytest.raises(DataError, match=r"holds periods.*end_time"):
                Events(data, "id", "time")


def test_ids_are_not_rounded(engine):
    def join(first, kind, as_float):
        frame = pd.DataFrame({"id": np.array([first, first + 1], kind), "time": [1, 2]})
        rows = pd.DataFrame({"id": np.array([first], as_float), "now": 3})
        return Events(engine.table(frame), "id", "time").join_history(engine.table(rows), "now")

    with pytest.raises(DataError, match="no type holds both exactly"):
        join(2**53, "int64", "float64")
    found = engine.records(join(2**24, "int32", "float32"))
    assert [row["history"] for row in found] == [[{"age": 2.0}]]


@on_both("parts, kind", [(10, "float64"), (10, "float32"), (3, "float64")])
def test_float_horizons_tile(engine, parts, kind):
    time = (np.arange(31) / parts).astype(kind)
    events = Events(engine.table(pd.DataFrame({"id": 1, "time": time})), "id", "time")
    made = events.examples(1 / parts, 1 / parts, label="count", active=1 / parts)
    found = sorted((row["cutoff"], row["label"]) for row in engine.records(made))
    assert found == [(cutoff, 1) for cutoff in time[1:-1].tolist()]


def test_nan_is_ordered_as_null(engine):
    table = pa.table({"id": [1, 1], "time": [1, 1], "value": [np.nan, 7.0]})
    frame = table.to_pandas(types_mapper=pd.ArrowDtype)
    _, later = Events(engine.table(frame), "id", "time").split()
    assert engine.records(later.data) == [{"id": 1, "time": 1, "value": 7.0}]


def test_a_category_of_numbers_gives_a_warning():
    frame = pd.DataFrame({"id": 1, "time": [1, 2, 3], "shop": pd.Categorical([10, 20, 30])})
    with pytest.warns(Warning, match=r"Sequence\(columns={'shop': Categorical"):
        Events(frame, "id", "time").examples(1, 1)


def test_mistakes_name_the_column_and_the_remedy(engine):
    frame = pd.DataFrame({"id": [1, 2], "time": [1, 2**60], "item": ["a", "b"]})

    def events(**changes):
        return Events(engine.table(frame.assign(**changes)), "id", "time")

    def join(**changes):
        return good.join_history(engine.table(frame.assign(**changes)), "time")

    good = events()
    mistakes = {
        "Did you mean 'time'": lambda: Events(good.data, "id", "tme"),
        "'id' of the events has 1 null": lambda: events(id=["a", None]),
        "'time' of the rows has 1 null": lambda: join(time=[1, np.inf]),
        "name 'age'. Rename": lambda: events(age=3).examples(1, 1),
        "pass another name": lambda: join(history=1),
        "numbers in the events, but text in the rows": lambda: join(id="1"),
        "holds numbers, but the rows'": lambda: join(time=datetime.date(2026, 1, 1)),
        "cannot hold exactly": lambda: join(time=1.5),
        "Give every as a number": lambda: good.examples("7D", 1),
        "'item' holds text": lambda: good.examples(2**58, 1, label=("sum", "item")),
        "Shorten every or horizon": lambda: good.examples(2**59, 2**60),
    }
    for message, call in mistakes.items():
        with pytest.raises(DataError, match=message):
            call()


def test_rows_and_events_are_of_one_kind(spark):
    events = Events({"id": [1], "time": [1]}, "id", "time")
    with pytest.raises(TypeError, match=r"the events through spark\.createDataFrame"):
        events.join_history(spark.range(1), "id")


def test_times_with_and_without_a_zone_are_not_compared():
    events = Events(reference.tables("zoned", 0)[0], ENTITY, "time")
    with pytest.raises(DataError, match=r"with a zone, but .* without a zone"):
        events.join_history(reference.tables("unzoned", 0)[1], "as.of")


def test_a_frame_keeps_its_order_index_and_types_and_is_built_in_chunks(monkeypatch):
    monkeypatch.setattr(_local, "_CHUNK_EVENTS", 10)
    events, rows = reference.tables("unzoned", 7)
    rows = rows.astype({ENTITY[0]: "category"}).sample(frac=1, random_state=0)
    joined = Events(pa.Table.from_pandas(events), ENTITY, "time").join_history(rows, "as.of")
    pd.testing.assert_frame_equal(joined.drop(columns="history"), rows)
    assert joined.history.tolist() == reference.histories(events, rows, 256)


def test_tables_without_rows_give_empty_histories():
    events, rows = reference.tables("date", 8)
    described = Events(events, ENTITY, "time")
    assert len(described.join_history(rows[:0], "as.of")) == 0
    for empty in (described.split("2000-01-01")[0], Events(events[:0], ENTITY, "time")):
        assert empty.join_history(rows, "as.of").history.tolist() == [[]] * len(rows)
        assert len(empty.split()[1].data) == 0
        assert len(empty.split("2026-03-01")[1].data) == 0


def test_a_day_without_a_midnight_begins_at_one():
    days = pd.date_range("2026-09-03 12:00", periods=7, tz="America/Santiago")
    made = Events(pd.DataFrame({"id": 1, "time": days}), "id", "time").examples(
        "1D", "1D", label="count"
    )
    assert made.cutoff.dt.day.tolist() == [4, 5, 6, 7, 8]
    assert made.cutoff.dt.hour.tolist() == [0, 0, 1, 0, 0]
    assert made.label.tolist() == [1] * 5


def test_local_shards_and_times_as_text_are_taken():
    frame = pd.DataFrame({"id": [1, 1], "time": ["2026-01-03", "2026-01-01"]})
    shards = LocalXShards([frame[:1], frame[1:]])
    joined = Events(shards, "id", "time").join_history(shards, "time")
    assert joined.history.tolist() == [[{"age": 2.0}], []]


def test_nanoseconds_count():
    time = pd.Timestamp("2026-01-01") + pd.to_timedelta([1, 2], "ns")
    frame = pd.DataFrame({"id": 1, "time": time})
    joined = Events(frame, "id", "time").join_history(frame, "time")
    assert list(map(len, joined.history)) == [0, 1]


@pytest.mark.long
@pytest.mark.cluster
@pytest.mark.skipif(pyspark.__version__ < "4", reason="pyspark 3.5 ships no Connect server")
def test_on_spark_connect(tmp_path):
    run_program(tmp_path, ROOT / "tests/events/on_connect.py")


def test_overlapping_labels_need_a_gap(engine):
    days = pd.DataFrame({"id": np.arange(120) % 3, "time": np.arange(120) // 2, "spend": 1.0})
    made = Events(engine.table(days), "id", "time").examples(5, 12, label="count")
    estimator = table_estimator(task="regression")
    columns = {"feature_cols": ["history"], "label_cols": "label"}
    with pytest.raises(DataError, match="Pass gap=12"):
        estimator.fit(made, validation_data=Latest("cutoff"), **columns)
    with pytest.raises(DataError, match="Pass gap=12"):
        estimator.backtest(made, "cutoff", gap=1, **columns)
    (epoch,) = estimator.fit(made, validation_data=Latest("cutoff", since=40, gap=12), **columns)
    assert epoch["num_samples"] == 3 * len([5, 10, 15, 20, 25])


def test_a_stray_late_time_gives_a_warning(engine):
    days = pd.DataFrame({"id": 1, "time": [*range(200), 2000]})
    with pytest.warns(match="stray late times in 'time'"):
        Events(engine.table(days), "id", "time").examples(10, 10)
