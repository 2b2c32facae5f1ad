"""The same table holds out the same rows by any route, and never rows that were trained on."""

import datetime
import decimal
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from orca.errors import DataError
from orca.learn.pytorch.callbacks import Callback
from orca.table import Categorical, TableEncoder, TableNet
from tests.support import adam, as_pandas, estimator, regression

ROWS = 600


class NotesIds(Callback):
    def before_train_epoch(self, runner):
        self.ids = []

    def before_train_iter(self, runner):
        self.ids += runner.batch[0].ravel().int().tolist()

    def after_train_epoch(self, runner):
        runner.epoch_stats["ids"] = sorted(self.ids)


def only_id(columns):
    return np.asarray(columns["id"], np.float32)[:, None]


def new_estimator():
    return estimator(
        model=lambda config: nn.Linear(1, 1), preprocess=only_id, handle_invalid="keep"
    )


def trained_ids(est, table, features, **options):
    options = {"feature_cols": features, "label_cols": "y", "callbacks": NotesIds(), **options}
    return est.fit(table, batch_size=ROWS, validation_data=0.3, **options)[-1]["ids"]


def table():
    random = np.random.default_rng(0)
    number = np.arange(ROWS)
    return pd.DataFrame(
        {
            "id": number,
            "amount": np.where(number % 9 == 0, np.nan, random.normal(size=ROWS) * 1e3),
            "account": 10**9 + random.integers(0, 50, ROWS),
            "zip": random.choice(["007", "010", "123"], ROWS),
            "note": random.choice(np.array(["a", "", None, "b c"], object), ROWS),
            "paid": number % 2 == 0,
            "price": [decimal.Decimal(each) / 100 for each in number.tolist()],
            "day": [datetime.date(2024, 1, 1 + each % 28) for each in number],
            "at": pd.date_range("2024-03-01", periods=ROWS, freq="97min", tz="UTC"),
            "y": random.normal(size=ROWS),
        }
    )


def through_csv(frame, **options):
    return pd.read_csv(io.StringIO(frame.to_csv(index=False)), **options)


ROUTES = {
    "shuffled": lambda frame: frame.sample(frac=1, random_state=0),
    "arrow": lambda frame: pa.Table.from_pandas(frame),
    "csv": through_csv,
    "csv with dates": lambda frame: through_csv(frame, parse_dates=["day", "at"]),
    "csv as text": lambda frame: through_csv(frame, dtype=str).astype({"id": int, "y": float}),
    "float32": lambda frame: frame.astype(dict.fromkeys(["amount", "account", "y"], "float32")),
    "another zone": lambda frame: frame.assign(
        at=frame["at"].dt.tz_convert("Asia/Kathmandu").dt.tz_localize(None)
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_holds_out_the_same_rows(route):
    frame = table()
    features = list(frame.columns[:-1])
    expected = trained_ids(new_estimator(), frame, features)
    assert len(expected) == pytest.approx(0.7 * ROWS, rel=0.1)
    assert trained_ids(new_estimator(), ROUTES[route](frame), features) == expected


@pytest.mark.parametrize("column", ["day", "at", "account"])
def test_groups_that_only_a_time_or_a_large_number_tells_apart_are_split(column):
    frame = table()
    est = new_estimator()
    trained = trained_ids(est, frame, ["id"], group_col=column)
    assert 0.4 < len(trained) / ROWS < 0.95
    assert not set(frame[column][trained]) & set(frame[column].drop(trained))
    assert trained_ids(new_estimator(), through_csv(frame), ["id"], group_col=column) == trained
    elsewhere = frame.assign(at=frame["at"].dt.tz_convert("Asia/Tokyo"))
    assert trained_ids(est, elsewhere, ["id"], group_col=column) == trained


DATA = regression(2000)
MORE = {key: np.concatenate([DATA[key], regression(2000, 1)[key]]) for key in DATA}


@pytest.mark.parametrize(
    ("first", "data", "second"), [(None, DATA, 0.2), (0.2, DATA, 0.25), (None, MORE, 0.2)]
)
def test_rows_that_were_trained_on_are_not_held_out(tmp_path, workers, first, data, second):
    earlier = estimator()
    earlier.fit(DATA, batch_size=500, validation_data=first)
    with estimator(workers) as est:
        est.load(earlier.save(tmp_path / "model"))
        with pytest.raises(DataError, match="rows that this model has trained on"):
            est.fit(data, validation_data=second)
        assert est.history == earlier.history


@pytest.mark.parametrize(
    ("first", "data", "second"),
    [(0.2, MORE, 0.2), (0.3, DATA, 0.1), (None, regression(2000, 1), 0.2)],
)
def test_a_later_fit_holds_out_rows_that_are_new_to_the_model(first, data, second):
    est = estimator()
    est.fit(DATA, batch_size=500, validation_data=first)
    trained = est.fit(data, batch_size=500, validation_data=second)[-1]["num_samples"]
    assert trained == pytest.approx(len(data["y"]) * (1 - second), rel=0.05)


def adverts(with_times):
    """Return ten showings of each advertisement, with the chance of a click that it really has."""
    random = np.random.default_rng(0)
    advert = np.arange(3000) % 300
    chance = random.choice([0.15, 0.85], 300)[advert]
    rows = pd.DataFrame({"advert": advert.astype(str), "y": random.random(3000) < chance})
    if with_times:
        rows["at"] = pd.Timestamp("2026-01-01") + pd.to_timedelta(random.permutation(3000), "s")
    return rows.assign(advert="a" + rows.advert)


class NotesRates(Callback):
    """Scores each held-out row by the share of clicks among its advertisement's training rows."""

    def __init__(self, path):
        self.path = path

    def before_train_epoch(self, runner):
        self.rows = {True: [], False: []}

    def note(self, runner, trains):
        ids, clicks = runner.batch[0].ravel().tolist(), runner.batch[1].ravel().tolist()
        self.rows[trains] += zip(ids, clicks, strict=True)

    def before_train_iter(self, runner):
        self.note(runner, True)

    def before_val_iter(self, runner):
        self.note(runner, False)

    def after_val_epoch(self, runner):
        trained, held = (
            pd.DataFrame(self.rows[each], columns=["id", "y"]) for each in (True, False)
        )
        rates = held.id.map(trained.groupby("id").y.mean()).fillna(0.5)
        self.path.write_text(str(roc_auc_score(held.y, rates)))


def advert_id(columns):
    return np.array([[float(each[1:])] for each in columns["advert"]], np.float32)


@pytest.mark.parametrize("with_times", [False, True])
def test_the_classes_of_one_input_do_not_fall_on_opposite_sides(with_times, tmp_path):
    rows = adverts(with_times)
    est = estimator(model=lambda config: nn.Linear(1, 1), preprocess=advert_id)
    options = {"feature_cols": list(rows.drop(columns="y")), "label_cols": "y"}
    options |= {"batch_size": 3000, "validation_data": 0.2}
    for name, each in ("first", rows), ("second", rows[::-1]):
        est.fit(each, callbacks=NotesRates(tmp_path / name), **options)
    first, second = (float((tmp_path / name).read_text()) for name in ("first", "second"))
    assert first > 0.78  # The true chances would score 0.85.
    assert second == pytest.approx(first)


def test_repeated_rows_of_a_later_week_are_no_leak_and_shards_are_numbered_too():
    random = np.random.default_rng(0)

    def week():
        x = random.integers(3000, size=(6000, 1)) / 3000
        return {"x": x, "y": random.integers(2, size=(6000, 1)).astype(float)}

    est = estimator(model=lambda config: nn.Linear(1, 1))
    est.fit(week(), 1, 6000)
    (epoch,) = est.fit(week(), 1, 6000, validation_data=0.2)
    assert epoch["val_num_samples"] == pytest.approx(1200, abs=100)
    assert est.get_state_dict()["split"]["hash"] == "numbered"


def test_repeated_rows_are_held_out_alike_by_any_workers():
    rows = adverts(with_times=False).assign(weight=np.arange(3000) + 1.0)
    options = {"feature_cols": "advert", "label_cols": "y", "weight_col": "weight"}
    losses = []
    for workers in 1, 2:
        with estimator(
            workers,
            model=lambda config: nn.Linear(1, 1),
            optimizer=lambda model, config: torch.optim.SGD(model.parameters(), 0.0),
            preprocess=advert_id,
        ) as est:
            losses.append(est.fit(rows, 1, 3000, validation_data=0.2, **options)[0]["val_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


def test_a_renamed_label_does_not_hide_rows_that_were_trained_on():
    frame = as_pandas(DATA)
    est = estimator()
    est.fit(frame, 1, 500, feature_cols="x", label_cols="y", validation_data=0.2)
    with pytest.raises(DataError, match="rows that this model has trained on"):
        renamed = frame.rename(columns={"y": "target"})
        est.fit(renamed, feature_cols="x", label_cols="target", validation_data=0.2)


@pytest.mark.parametrize("route", [pd.DataFrame, pa.Table.from_pandas])
def test_rows_that_an_encoders_model_trained_on_are_not_held_out(route):
    frame = table()[["y", "amount", "note", "at"]]
    est = estimator(
        model=TableNet, encoder=TableEncoder({"note": Categorical()}), task="regression"
    )
    est.fit(frame, batch_size=ROWS, label_cols="y")
    with pytest.raises(DataError, match="rows that this model has trained on"):
        est.fit(route(frame), validation_data=0.2)


def test_rows_that_are_equal_by_chance_are_no_leak():
    def month(seed):
        random = np.random.default_rng(seed)
        return {
            "x": random.integers(0, 8, (2000, 4)).astype("f4"),
            "y": random.integers(0, 2, 2000),
        }

    est = estimator(optimizer=adam)
    est.fit(month(1), batch_size=500)
    with pytest.raises(DataError, match="rows that this model has trained on"):
        est.fit(month(1), validation_data=0.2)
    assert "val_loss" in est.fit(month(2), batch_size=500, validation_data=0.2)[-1]


def test_a_trial_step_does_not_keep_a_later_fit_from_holding_rows_out():
    est = estimator()
    est.fit(DATA, batch_size=8, max_steps=1)
    assert "val_loss" in est.fit(DATA, batch_size=500, validation_data=0.2)[-1]
