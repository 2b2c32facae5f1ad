"""Calendar outside the range of times that training saw."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from torch import nn

from orca.table import TableEncoder, TableNet
from tests.manual import ROOT
from tests.table.tables import as_frame, stacked, table_estimator

MONTH, DAY, WEEKDAY, DAY_OF_YEAR, HOUR = range(5)


def days(first, last, step="D"):
    return pd.DataFrame({"t": pd.date_range(first, last, freq=step)})


def encode(encoder, *times):
    """Return the scaled number and the ids of each time."""
    found = encoder.transform(pd.DataFrame({"t": list(map(pd.Timestamp, times))}))
    return stacked(found.numbers)[:, 0], stacked(found.categories)


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        ("2025-12-30", [0, 0, 0, 0, 0]),
        ("2025-12-20", [0, 0, 0, 0, 10]),
        ("2025-07-01", [0, 0, 4, 0, 10]),
        ("2025-01-01", [0, 5, 4, 0, 10]),
        ("2024-01-01", [3, 5, 4, 0, 10]),
        ("2023-01-01", [3, 5, 4, 65, 10]),
    ],
)
@pytest.mark.parametrize("dtype", ["datetime64[us]", str])
def test_a_later_time_keeps_the_parts_that_came_round_often_enough(first, expected, dtype):
    encoder = TableEncoder().fit(days(first, "2025-12-31 23:00", "h").astype(dtype))
    _, ids = encode(encoder, "2026-03-05 09:30", "2025-12-31 09:30")
    assert ids.tolist() == [expected, [12, 31, 3, 366, 10]]


def test_values_that_training_never_saw_are_unknown_later():
    encoder = TableEncoder().fit(days("2025-01-01 09:00", "2025-06-30 09:00", "B"))
    _, ids = encode(encoder, "2025-07-04 09:00", "2025-07-05 03:00")
    assert ids[:, [WEEKDAY, HOUR]].tolist() == [[5, 10], [0, 0]]


def test_the_number_outside_is_the_middle_of_the_nearest_year():
    encoder = TableEncoder().fit(days("2023-01-01", "2025-12-31"))
    outside, _ = encode(encoder, "1990-01-01", "2026-01-01", "2200-01-01")
    middles, _ = encode(encoder, "2023-07-02", "2025-07-02", "2025-07-02")
    np.testing.assert_allclose(outside, middles, atol=0.005)


def test_a_placeholder_in_the_far_future_does_not_widen_the_range():
    rows = pd.concat([days("2025-01-01", "2025-06-30"), days("2199-12-31", "2199-12-31")])
    _, ids = encode(TableEncoder().fit(rows), "2025-06-30", "2025-08-15", "2199-12-31")
    assert ids[:, MONTH].tolist() == [6, 0, 12]


def test_what_is_seen_does_not_depend_on_the_order_and_is_stored():
    seconds = np.random.default_rng(0).integers(1.6e9, 1.7e9, 40_000)
    rows = pd.DataFrame({"t": pd.to_datetime(seconds, unit="s")})
    encoder = TableEncoder().fit(rows)
    assert encoder.__getstate__() == TableEncoder().fit(rows.sort_values("t")).__getstate__()
    loaded = pickle.loads(pickle.dumps(encoder))
    np.testing.assert_array_equal(encode(loaded, "2030-01-01")[0], encode(encoder, "2030-01-01")[0])


def test_an_encoder_that_recorded_no_range_keeps_all_ids():
    state = TableEncoder().fit(days("2025-01-01", "2025-06-30")).__getstate__()
    del state["columns"][0]["seen"]
    encoder = TableEncoder()
    encoder.__setstate__(state)
    numbers, ids = encode(encoder, "2025-06-30", "2026-03-05")
    assert ids[1].tolist() == [3, 5, 4, 65, 1]
    assert numbers[1] > numbers[0]


def test_without_masking_a_later_time_stands_for_a_trained_one_of_its_weekday():
    encoder = TableEncoder(train_unseen=False).fit(days("2025-01-01", "2025-06-30"))
    numbers, ids = encode(encoder, "2025-11-13", "2025-06-26")
    assert numbers[0] == numbers[1]
    assert ids[0].tolist() == ids[1].tolist()


def test_training_hides_a_day_just_as_the_encoder_does_for_a_later_time():
    batches = []

    class Notes(nn.Linear):
        def forward(self, numbers, categories):
            batches.append((numbers, categories))
            return super().forward(numbers)

    rows = days("2024-01-01", "2025-12-31", "4h").assign(x=1.0, y=0.0)[["x", "t", "y"]]
    rows.loc[5::10, "t"] = pd.NaT
    est = table_estimator(model=lambda config: Notes(4, 1), task="regression")
    est.fit(rows, 1, len(rows), label_cols="y", shuffle=False)
    numbers, ids = (each.numpy() for each in batches[-1])
    own = stacked(est.encoder.transform(rows).numbers)
    hidden = numbers[:, 1] != own[:, 1]
    assert hidden[rows.t.notna()].mean() == pytest.approx(0.25, abs=0.03)
    assert not hidden[rows.t.isna()].any()
    np.testing.assert_array_equal(numbers[:, [0, 2, 3]], own[:, [0, 2, 3]])
    assert not ids[hidden, DAY_OF_YEAR].any()
    # The learnt parts are masked only now and then, as in all other rows.
    kept = ids[:, [MONTH, DAY, WEEKDAY, HOUR]] > 0
    usual = kept[~hidden & rows.t.notna()].mean(0)
    np.testing.assert_allclose(kept[hidden].mean(0), usual, atol=0.04)
    outside = pd.DataFrame({"x": 1.0, "t": pd.to_datetime(["2020-01-01", "2030-01-01"])})
    middles = stacked(est.encoder.transform(outside).numbers)[:, 1]
    np.testing.assert_allclose(np.unique(numbers[hidden, 1]), middles, rtol=1e-6)


class Own(nn.Module):
    def __init__(self, config):
        super().__init__()
        encoder = config["encoder"]
        self.ids = nn.ModuleList(nn.Embedding(size, 4) for size in encoder.cardinalities)
        self.head = nn.Linear(encoder.num_numbers + 4 * len(self.ids), 1)

    def forward(self, numbers, categories):
        embedded = [table(categories[:, place]) for place, table in enumerate(self.ids)]
        return self.head(torch.cat([numbers, *embedded], 1))


def series(count, start, length, season=0):
    random = np.random.default_rng(count)
    times = pd.Timestamp(start) + pd.to_timedelta(random.integers(length, size=count), "D")
    x = random.normal(size=count)
    y = x + season * np.sin(2 * np.pi * times.dayofyear / 365) + random.normal(0, 0.1, count)
    return pd.DataFrame({"t": times.date, "x": x, "y": y})


@pytest.mark.parametrize("train_unseen", [True, False])
@pytest.mark.parametrize("model", [TableNet, Own])
def test_a_date_that_says_nothing_does_not_spoil_later_months(model, train_unseen):
    encoder = TableEncoder(train_unseen=train_unseen)
    est = table_estimator(model=model, encoder=encoder, task="regression", config={"lr": 0.02})
    est.fit(series(10_000, "2025-01-01", 181), 5, 256, label_cols="y")
    same = est.evaluate(series(2000, "2025-01-01", 181), 1024)["val_loss"]
    later = est.evaluate(series(2000, "2025-07-01", 181), 1024)["val_loss"]
    assert same < 0.05
    assert later < 2 * same


def test_three_years_of_a_season_are_used_for_the_next():
    est = table_estimator(task="regression", config={})
    est.fit(series(10_000, "2022-01-01", 1096, season=1), 3, 256, label_cols="y")
    later = series(2000, "2025-01-01", 365, season=1)
    assert est.evaluate(later, 1024)["val_loss"] < 0.05  # The season's variance is 0.5.


def test_later_flights_score_better_than_a_constant():
    flights = pd.read_parquet(ROOT / "data" / "flights.parquet")
    train = flights[flights.departure < "2013-07-01"]
    test = flights[flights.departure >= "2013-07-01"]
    est = table_estimator(config={})
    est.fit(train, 3, 256, label_cols="late")
    risk = stacked(as_frame(est.predict(test, 4096)).probability)[:, 1]
    constant = np.full(len(test), (train.late == "yes").mean())
    assert metrics.log_loss(test.late, risk) < metrics.log_loss(test.late, constant)
    assert metrics.roc_auc_score(test.late, risk) > 0.63


def test_a_later_fit_extends_the_range_and_encodes_known_dates_as_before():
    est = table_estimator(task="regression")
    earlier = series(600, "2025-01-01", 90)
    est.fit(earlier, 1, 256, label_cols="y")
    before = est.encoder.transform(earlier)
    est.fit(series(300, "2025-04-01", 30), 1, 256, label_cols="y")
    after = est.encoder.transform(earlier)
    np.testing.assert_array_equal(stacked(after.numbers), stacked(before.numbers))
    np.testing.assert_array_equal(stacked(after.categories), stacked(before.categories))
    rows = pd.DataFrame({"t": pd.to_datetime(["2025-04-15", "2025-05-15"]).date, "x": 0.0})
    assert stacked(est.encoder.transform(rows).categories)[:, MONTH].tolist() == [4, 0]
