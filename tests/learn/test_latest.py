"""Holding out the latest rows. The reference is a split made with pandas."""

import datetime
import decimal
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
from torch import nn

from orca.automl import AutoEstimator, hp
from orca.data import Latest, XShards
from orca.errors import DataError
from orca.learn.metrics import NDCG
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback, DriverCallback
from tests.support import assert_same_weights, estimator
from tests.table.tables import customers, learnt, table_estimator

FEATURES = ["a", "b", "c", "d"]
COLUMNS = {"feature_cols": FEATURES, "label_cols": "y"}
ZONE = "America/New_York"
MARCH = pd.Timestamp("2026-03-01")
DAY = pd.Timedelta("1D")


def days(rows=100, seed=0):
    """Five rows a day, in no order."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 5)), columns=[*FEATURES, "y"])
    return frame.assign(t=random.permutation(rows) // 5)


def fit(frame, latest, est=None, **options):
    return (est or estimator()).fit(frame, validation_data=latest, **COLUMNS, **options)


def sides(stats):
    return stats["num_samples"], stats["val_num_samples"]


def date(day):
    return (MARCH + day * DAY).date()


# For each kind of column: a day's value, the cutoff for day 16, and a gap of two days.
KINDS = {
    "integers": (lambda n: n - 8, 8, 2),
    "large": (lambda n: 2**62 + n, 2**62 + 16, 2),
    "unsigned": (lambda n: np.uint64(2**63 - 8 + n), 2**63 + 8, 2),
    "floats": (lambda n: n / 4 - 3, 1.0, 0.5),
    "decimals": (lambda n: decimal.Decimal(n) / 4, 4.0, 0.5),
    "dates": (date, date(16), "2D"),
    "times": (lambda n: MARCH + n * DAY, MARCH + 16 * DAY, datetime.timedelta(2)),
    "nanoseconds": (lambda n: MARCH + pd.Timedelta(n), MARCH + pd.Timedelta(16), "2ns"),
    "zoned": (
        lambda n: (MARCH + n * DAY).tz_localize(ZONE),
        pd.Timestamp(date(16), tz=ZONE),
        np.timedelta64(2, "D"),
    ),
    "periods": (lambda n: pd.Period(date(n), "D"), MARCH + 16 * DAY, "2D"),
    "text of dates": (lambda n: str(date(n)), date(16), "2D"),
    "text of months": (lambda n: str(pd.Period("2025-01") + n), datetime.date(2026, 5, 1), "62D"),
    "text of times": (lambda n: f"2026-03-01 00:00:00.{n:03}", MARCH + 16 * DAY / 86.4e6, "2ms"),
    "text with offsets": (
        lambda n: f"{date(n)}T02:00+02:00",
        pd.Timestamp(date(16), tz="UTC"),
        "2D",
    ),
    "text of numbers": (lambda n: str(2**60 + n), 2**60 + 16, 2),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_column_is_cut_exactly(kind, tmp_path):
    value, cutoff, gap = KINDS[kind]
    frame = days()
    frame["t"] = [value(day) for day in frame.t.tolist()]
    est = estimator()
    (stats,) = fit(frame, Latest("t", gap=gap), est)
    assert sides(stats) == (70, 20)
    assert stats["cutoff"] == cutoff and type(stats["cutoff"]) is type(cutoff)
    assert sides(fit(frame, Latest("t", since=cutoff))[0]) == (80, 20)
    loaded = estimator()
    loaded.load(est.save(tmp_path / "model.ckpt"))
    assert repr(loaded.history[0]["cutoff"]) == repr(stats["cutoff"])


def test_it_equals_a_fit_on_the_earlier_rows():
    frame = customers()
    since = datetime.date(2025, 6, 1)
    cut, split = table_estimator(), table_estimator()
    (stats,) = cut.fit(frame, label_cols="churned", validation_data=Latest("joined", since=since))
    later = frame.joined >= since
    (expected,) = split.fit(frame[~later], label_cols="churned", validation_data=frame[later])
    assert stats == {**expected, "cutoff": since}
    assert learnt(cut.encoder) == learnt(split.encoder)
    assert_same_weights(cut.get_model(), split.get_model(), 0)


def test_since_is_read_in_the_columns_own_terms():
    frame = days()
    hours = frame.assign(t=(MARCH + frame.t * pd.Timedelta("1h")).dt.tz_localize(ZONE))
    assert sides(fit(hours, Latest("t", since="2026-03-01 15:00"))[0]) == (75, 25)
    assert sides(fit(hours, Latest("t", since="2026-03-01T15:00Z"))[0]) == (50, 50)
    tenths = frame.assign(t=np.float32(frame.t / 10))
    assert sides(fit(tenths, Latest("t", since=0.7))[0]) == (35, 65)
    assert fit(frame, Latest("t", since=2.5))[0]["cutoff"] == 3


def test_a_share_is_cut_alike_by_any_route_and_workers(workers, tmp_path):
    frame = days(400).assign(t=np.random.default_rng(0).integers(-(2**63), 2**63, 400))
    frame = frame.sort_values("t", ignore_index=True)
    for part in range(2):
        frame[200 * part : 200 * part + 200].to_parquet(tmp_path / f"{part}.parquet")
    arrays = {"x": frame[FEATURES].to_numpy(), "y": frame.y.to_numpy(), "t": frame.t.to_numpy()}
    with estimator(workers) as est:
        histories = [
            fit(pyarrow.dataset.dataset(tmp_path), Latest("t", 0.25), est),
            fit(pa.Table.from_pandas(frame), Latest("t", 0.25), est),
            est.fit(arrays, validation_data=Latest("t", 0.25)),
        ]
    for (stats,) in histories:
        assert stats["cutoff"] == frame.t[300] and sides(stats) == (300, 100)


def test_equal_times_stay_together():
    frame = days().assign(t=np.repeat([1, 2, 3], [10, 20, 70]))
    with pytest.warns(UserWarning, match="holds out 70% of the rows"):
        assert sides(fit(frame, Latest("t"))[0]) == (30, 70)


def test_the_cutoff_is_no_curve_and_reaches_every_entry():
    seen = []
    options = {"epochs": 2, "reduce_results": False, "callbacks": [DriverCallback(seen.append)]}
    history = fit(days(), Latest("t"), **options)
    assert history.to_pandas().cutoff.tolist() == [stats["cutoff"] for stats in seen] == [16, 16]
    assert [axes.get_title() for axes in history.plot().axes] == ["loss", "lr"]


def test_resume_keeps_the_cut_and_another_cut_is_another_job(tmp_path):
    frame = days().assign(t=lambda rows: MARCH + rows.t * DAY)
    fit(frame, Latest("t"), estimator(model_dir=tmp_path))
    resumed, whole = estimator(model_dir=tmp_path), estimator()
    history = fit(frame, Latest("t"), resumed, epochs=2, resume=True)
    assert history == fit(frame, Latest("t"), whole, epochs=2)
    other = fit(frame, Latest("t", 0.5), estimator(model_dir=tmp_path), epochs=2, resume=True)
    assert [stats["cutoff"] for stats in other] == [MARCH + 10 * DAY] * 2


class GrowsTheTableAndDies(Callback):
    def __init__(self, file):
        self.file = file

    def before_train_epoch(self, runner):
        if runner.epochs == 1 and runner.rank == 1 and len(pd.read_parquet(self.file)) == 100:
            days(200).to_parquet(self.file)
            os._exit(1)


@pytest.mark.long
def test_a_lost_worker_keeps_the_cut(tmp_path):
    file = tmp_path / "rows.parquet"
    days().to_parquet(file)
    with estimator(2) as est:
        options = {"epochs": 2, "callbacks": [GrowsTheTableAndDies(file)]}
        history = fit(pyarrow.dataset.dataset(file), Latest("t"), est, **options)
    assert [stats["cutoff"] for stats in history] == [16, 16]
    assert [sides(stats) for stats in history] == [(80, 20), (80, 120)]


@pytest.mark.parametrize("first", [None, Latest("t")], ids=["all rows", "cut in time"])
@pytest.mark.parametrize("digits", [0, 6], ids=["rows repeat", "rows differ"])
def test_weekly_fits_on_growing_data_are_accepted(first, digits):
    frame = days(3000).round(digits)
    est = estimator()
    fit(frame[frame.t < 580], first, est, batch_size=1000)
    for week in (580, 587):
        rows = frame[frame.t < week + 7]
        assert fit(rows, Latest("t", since=week), est, batch_size=1000)[0]["val_num_samples"] == 35


@pytest.mark.parametrize("first", [None, 0.2, Latest("t", since=17)], ids=str)
def test_rows_that_were_trained_on_are_refused(first, tmp_path):
    earlier, est = estimator(), estimator()
    fit(days(), first, earlier)
    est.load(earlier.save(tmp_path / "model.ckpt"))
    with pytest.raises(DataError, match="has trained on rows whose 't' is 16 or later"):
        fit(days(), Latest("t"), est)
    assert_same_weights(est.get_model(), earlier.get_model(), 0)


def test_an_export_knows_until_when_it_was_trained(tmp_path):
    first = table_estimator(task="regression")
    fit(days(), Latest("t", since=16), first)
    est = Estimator.from_trained(first.export(tmp_path / "model"), backend="local")
    with pytest.raises(DataError, match="has trained on rows whose 't' is 15 or later"):
        fit(days(), Latest("t", since=15), est)
    with pytest.raises(ValueError, match="has only a trained one"):
        est.backtest(days(), "t")
    assert sides(fit(days(), Latest("t", since=16), est)[0]) == (80, 20)
    fit(days(), None, est)
    with pytest.raises(DataError, match="has trained on rows whose 't' is 16 or later"):
        fit(days(), Latest("t", since=16), est)


def test_a_class_of_the_later_rows_alone_is_left_out():
    frame = days().assign(y=lambda rows: np.where(rows.t == 19, "new", rows.a > 0))
    est = table_estimator()
    with pytest.warns(UserWarning, match="5 of the 20 rows after the cut .* such as 'new'"):
        (stats,) = fit(frame, Latest("t"), est)
    assert est.classes == ["False", "True"] and sides(stats) == (80, 15)
    with pytest.raises(DataError, match="nothing to score"):
        fit(frame, Latest("t", since=19), table_estimator())


def test_the_cut_goes_through_groups():
    frame = days().assign(user=lambda rows: rows.index % 3, y=lambda rows: (rows.y > 0) * 1.0)
    est = estimator(metrics=[NDCG()])
    (stats,) = fit(frame, Latest("t"), est, group_col="user")
    assert sides(stats) == (80, 20)
    assert stats["val_ndcg"] == est.evaluate(frame[frame.t >= 16], group_col="user")["NDCG"]


def test_a_search_validates_on_the_latest_rows():
    where = {"backend": "local", "num_workers": 1, "seed": 0}
    search = AutoEstimator.from_torch(
        model=lambda config: nn.Linear(4, 1), optimizer="SGD", loss="MSELoss", **where
    )
    frame = days().assign(t=lambda rows: MARCH + rows.t * DAY)
    space = {"lr": hp.grid_search([0.01, 0.1])}
    search.fit(frame, validation_data=Latest("t"), search_space=space, **COLUMNS)
    best = search.get_best_estimator()
    (stats,) = best.history
    assert stats["cutoff"] == MARCH + 16 * DAY and sides(stats) == (80, 20)
    later = frame[frame.t >= stats["cutoff"]]
    assert stats["val_loss"] == pytest.approx(best.evaluate(later)["val_loss"])
    with pytest.raises(DataError, match="has trained on"):
        fit(frame, Latest("t", 0.5), best)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"share": 0.2, "since": 3}, "not both"),
        ({"share": 1}, "between 0 and 1"),
        ({"share": "2026-03-01"}, "Pass a time as since"),
        ({"since": "03/04/2026"}, "is not a time"),
        ({"since": "2026-13-01"}, "is not a time"),
        ({"since": "202601"}, "pass a number"),
        ({"since": pd.NaT}, "is not a time"),
        ({"since": True}, "takes a date"),
        ({"gap": "7"}, "not a fixed length"),
        ({"gap": "1 month"}, "not a fixed length"),
        ({"gap": "-1D"}, "must not be negative"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Latest("t", **arguments)


@pytest.mark.parametrize(
    ("times", "latest", "message"),
    [
        ([1, 2], Latest("time"), "no column 'time'"),
        ([1, 2], Latest("t", since=3), "no rows after its cut: 't' runs from 1 to 2"),
        ([1, 2], Latest("t", since=-(10**30)), "no rows to train on"),
        ([1, 2], Latest("t", 0.5, gap=1), "no rows to train on.*shorter gap"),
        ([1, 1], Latest("t"), "All rows have the same 't'"),
        ([1, None], Latest("t"), "null, NaN or infinite in 50 rows"),
        ([None, None], Latest("t"), "null, NaN or infinite in 100 rows"),
        (["2026-03-01", ""], Latest("t"), "null, NaN or infinite in 50 rows"),
        (["2026-03-01", "soon"], Latest("t"), "holds text that is not a time.*soon"),
        (["2026-03-01", "2026-03-02T00:00Z"], Latest("t"), "others have none"),
        ([True, False], Latest("t"), "is of type bool"),
        ([1, 2], Latest("t", 0.5, gap="1D"), "holds numbers. Give gap as a number"),
        ([MARCH, MARCH + DAY], Latest("t", 0.5, gap=7), "Give gap as a timedelta"),
        ([1, 2], Latest("t", since="2026-03-01"), "holds numbers"),
        ([MARCH, MARCH + DAY], Latest("t", since="2026-03-02T00:00Z"), "times without a zone"),
    ],
)
def test_bad_times_are_refused_and_change_nothing(times, latest, message):
    est = table_estimator(task="regression", handle_invalid="skip")
    with pytest.raises(DataError, match=message):
        fit(days().assign(t=times * 50), latest, est)
    assert est.history == [] and learnt(est.encoder) == learnt(table_estimator().encoder)


def test_a_data_creator_is_refused():
    with pytest.raises(ValueError, match="needs rows with columns"):
        estimator().fit(lambda config, batch_size: [], validation_data=Latest("t"))


def test_spark_neither_packs_nor_rounds_the_time_column(spark):
    frame = days().assign(d=lambda rows: 1 + rows.t * 2.0**-40)
    frame = frame.assign(e=frame.a, t=(MARCH + frame.t * DAY).dt.tz_localize("UTC"))
    df = spark.createDataFrame(frame).repartition(3)
    est = estimator(model=lambda config: nn.Linear(5, 1))
    options = {"feature_cols": [*FEATURES, "e"], "label_cols": "y"}
    (stats,) = est.fit(df, validation_data=Latest("d"), **options)
    assert stats["cutoff"] == 1 + 16 * 2.0**-40 and sides(stats) == (80, 20)
    spark.conf.set("spark.sql.session.timeZone", ZONE)
    try:
        (stats,) = fit(df, Latest("t", since="2026-03-17"))
    finally:
        spark.conf.set("spark.sql.session.timeZone", "UTC")
    assert stats["cutoff"] == pd.Timestamp("2026-03-17", tz=ZONE) and sides(stats) == (85, 15)
    arrays = {"x": frame[FEATURES].to_numpy(), "y": frame.y.to_numpy(), "d": frame.d.to_numpy()}
    shards = XShards.partition(arrays, 2)
    assert sides(estimator().fit(shards, validation_data=Latest("d"))[0]) == (80, 20)
