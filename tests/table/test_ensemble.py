"""Estimator.from_table: what it learns, when it stops, and what it refuses."""

import os
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss, r2_score
from torch import nn

import orca
from orca._training import marked_rows
from orca.data import Latest
from orca.errors import DataError, WorkerError
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback
from orca.table import Hashed, TableEncoder, TableEnsemble

SMALL = {"members": 3, "width": 16}


def houses(rows=600, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "area": random.uniform(20, 200, rows),
            "floor": random.integers(0, 6, rows),
            "town": random.choice(["hill", "lake", "port"], rows),
        }
    )
    by_town = table.town.map({"hill": 1.0, "lake": 3.0, "port": -2.0})
    return table.assign(y=1000 * (table.area * by_town + random.normal(0, 10, rows)))


def ensemble(task="regression", workers=1, config=SMALL, **options):
    return Estimator.from_table(
        task, config=config, backend="local", workers_per_node=workers, seed=0, **options
    )


def scores(est, rows, column="prediction"):
    return np.stack(est.predict(rows).concat_to_pdf()[column])


def stage(est):
    return est.get_state_dict()["resume"]["member_search"]["stage"]


def same_weights(first, second):
    one, other = first.get_model().state_dict(), second.get_model().state_dict()
    return all(torch.equal(one[name], other[name]) for name in one)


def test_it_stops_by_itself_and_learns_what_a_line_cannot():
    train, test = houses(), houses(seed=1)
    with ensemble() as est:
        history = est.fit(train, label_cols="y")
        assert stage(est) == "done" and 5 < len(history) < 200
        assert {entry["num_samples"] for entry in history} == {600}
        assert r2_score(test.y, scores(est, test)) > 0.98
    coded = [pd.get_dummies(each.drop(columns="y")) for each in (train, test)]
    assert LinearRegression().fit(coded[0], train.y).score(coded[1], test.y) < 0.9


def test_the_probabilities_are_the_members_mixture_and_evaluate_scores_them():
    rows = houses(300).assign(y=lambda table: pd.qcut(table.y, 3, ["a", "b", "c"]).astype(str))
    with ensemble("classification") as est:
        est.fit(rows, epochs=3, label_cols="y")
        found = scores(est, rows, "probability")
        assert est.evaluate(rows)["val_loss"] == pytest.approx(log_loss(rows.y, found), rel=1e-5)
        model, encoded = est.get_model(), est.encoder.transform(rows)
    numbers, categories = (torch.tensor(np.stack(encoded[n])) for n in ("numbers", "categories"))
    by_member = (model.kept(numbers, categories, {}) + model.prior).softmax(2).numpy()
    np.testing.assert_allclose(found, np.average(by_member, 0, model.shares.numpy()), atol=1e-6)


@pytest.mark.parametrize("epochs", [1, 2, 7])
def test_it_runs_the_epochs_that_it_is_told(epochs):
    with ensemble() as est:
        history = est.fit(houses(200), epochs=epochs, batch_size=50, label_cols="y")
    assert [(each["epoch"], each["batch_count"]) for each in history] == [
        (epoch + 1, 4) for epoch in range(epochs)
    ]


def test_validation_data_decides_nothing():
    with ensemble() as plain, ensemble() as validated:
        plain.fit(houses(200), epochs=4, label_cols="y")
        contrary = houses(200, 1).assign(y=lambda table: -table.y)
        validated.fit(houses(200), epochs=4, label_cols="y", validation_data=contrary)
        assert same_weights(plain, validated)


@pytest.mark.parametrize(("gap", "first"), [(None, 260), (2, 180)])
def test_the_search_does_not_train_on_the_latest_rows_and_the_refit_does(gap, first):
    rows = houses(400).assign(day=np.arange(400) // 20)
    # Days 16 to 19 are for validation, and days 13 to 15 for the choice. With the gap, days 11
    # to 13 are for the choice, and days 9 and 10 lie in the gap before them.
    swapped = rows.copy()
    swapped.loc[first : first + 59, "y"] = rows.y[first : first + 60].to_numpy()[::-1]
    options = {"label_cols": "y", "feature_cols": ["area", "town"]}
    options["validation_data"] = Latest("day", 0.2, gap=gap)

    def trained(table, epochs):
        with ensemble() as est:
            est.fit(table, epochs=epochs, **options)
            return est.get_model().members.head

    assert torch.equal(trained(rows, 1), trained(swapped, 1))
    assert not torch.equal(trained(rows, 2), trained(swapped, 2))


@pytest.fixture
def marked(monkeypatch):
    """The labels of the rows on which the last fit chose its members."""
    labels = []
    gathered = marked_rows._gathered

    def spy(*arguments):
        batch, weights = gathered(*arguments)
        labels[:] = batch[-1].flatten().tolist()
        return batch, weights

    monkeypatch.setattr(marked_rows, "_gathered", spy)
    return labels


@pytest.mark.parametrize("sizes", [(320, 0), (5, 315), (318, 2)])
def test_rows_with_coarse_times_are_held_out_at_random(sizes, marked):
    rows = houses(400).assign(month=np.repeat([0, 1, 2], [*sizes, 80]))
    with ensemble() as est:
        est.fit(rows, max_steps=1, label_cols="y", validation_data=Latest("month", since=2))
    assert len(marked) == 48


@pytest.mark.parametrize("seed", range(4))
def test_a_rare_class_and_few_groups_are_on_both_sides(seed, marked):
    rows = houses(200, seed).assign(y=np.repeat([0, 1, 2], [196, 3, 1]))
    with ensemble("classification") as est:
        est.fit(rows, max_steps=1, label_cols="y")
    assert np.bincount(marked, minlength=3).tolist() == [29, 1, 0]
    rows["y"] = np.arange(200) // 50 * 1.0
    with ensemble() as est:
        est.fit(rows.assign(shop=rows.y + 4 * seed), max_steps=1, label_cols="y", group_col="shop")
    assert len(marked) == 50 and len(set(marked)) == 1


def test_each_further_epoch_of_a_short_fit_helps():
    errors = []
    for epochs in (1, 2, 3, 5):
        with ensemble() as est:
            est.fit(houses(300), epochs=epochs, label_cols="y")
            errors.append(est.evaluate(houses(300, 1))["val_loss"])
    assert errors == sorted(errors, reverse=True)


def test_a_fit_that_ran_out_of_time_is_resumed(tmp_path):
    options = {"epochs": 3, "label_cols": "y", "resume": True}
    with ensemble(time_limit=1e-6, model_dir=tmp_path) as hurried:
        assert hurried.fit(houses(100), **options)[-1]["batch_count"] == 1
    with ensemble(model_dir=tmp_path) as resumed, ensemble() as whole:
        resumed.fit(houses(100), **options)
        whole.fit(houses(100), epochs=3, label_cols="y")
        assert same_weights(resumed, whole)


def test_a_second_fit_warns_of_nothing():
    with ensemble() as est, warnings.catch_warnings(action="error", category=UserWarning):
        est.fit(houses(100), epochs=1, label_cols="y")
        assert est.fit(houses(200, 1), epochs=1)[-1]["epoch"] == 2


def test_a_table_of_few_distinct_rows_gets_each_cells_rate():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"cell": random.choice(["a", "b", "c"], 1500)})
    rows["y"] = random.random(1500) < rows.cell.map({"a": 0.05, "b": 0.5, "c": 0.9})
    with ensemble("classification") as est:
        est.fit(rows, label_cols="y")
        found = scores(est, pd.DataFrame({"cell": ["a", "b", "c"]}), "probability")[:, 1]
    np.testing.assert_allclose(found, rows.groupby("cell").y.mean(), atol=0.06)


def test_weights_and_a_loss_of_ones_own_take_effect():
    rows = pd.DataFrame({"x": np.arange(4000) % 2, "y": np.arange(4000) // 1000 * 1.0})
    rows["w"] = np.where(rows.y == 3, 9.0, 1.0)

    def by_row(output, target):
        return (output - target).square()

    with ensemble(loss=by_row) as est:
        est.fit(rows, epochs=12, label_cols="y", weight_col="w")
        np.testing.assert_allclose(scores(est, rows[:2]), 2.5, atol=0.2)


@pytest.fixture
def in_float64():
    """Adam and Muon enlarge the rounding of tiny gradients, which in float32 would hide a fault."""
    yield lambda: torch.set_default_dtype(torch.float64)
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("repeats", [False, True])
def test_two_workers_match_one(repeats, in_float64):
    rows = houses(200)
    if repeats:
        rows = rows.assign(area=1.0, y=rows.y > 0).astype({"y": float})
    config = SMALL | {"dropout": 0, "lr": 0.1}
    found = []
    for workers in (1, 2):
        options = {"encoder": TableEncoder(train_unseen=False), "initialization_hook": in_float64}
        with ensemble(workers=workers, config=config, **options) as est:
            est.fit(rows, epochs=8, batch_size=200 // workers, label_cols="y")
            found.append(scores(est, rows))
    assert found[0].std() > 0.02 * rows.y.std()
    np.testing.assert_allclose(*found, rtol=0, atol=1e-8 * rows.y.std())


class DiesOnce(Callback):
    def __init__(self, folder, steps):
        self.folder = folder
        self.steps = steps

    def after_train_iter(self, runner):
        mark = self.folder / str(runner.global_step)
        if runner.rank == 1 and runner.global_step in self.steps and not mark.exists():
            mark.touch()
            os._exit(1)


@pytest.mark.parametrize("steps", [(14,), pytest.param((2, 6, 21), marks=pytest.mark.long)])
def test_a_lost_worker_changes_no_bit(steps, tmp_path, monkeypatch):
    monkeypatch.setattr("orca._driver.driver.SNAPSHOT_SECONDS", 0)
    options = {"epochs": 6, "batch_size": 25, "label_cols": "y"}
    with ensemble(workers=2) as calm, ensemble(workers=2) as shaken:
        expected = calm.fit(houses(200), **options)
        found = shaken.fit(houses(200), callbacks=[DiesOnce(tmp_path, steps)], **options)
        assert len(list(tmp_path.iterdir())) == len(steps)
        assert found == expected and same_weights(calm, shaken)


class Interrupts(Callback):
    def before_train_epoch(self, runner):
        if runner.epochs == 2 and os.environ.get("INTERRUPT"):
            raise RuntimeError("interrupted")


def test_it_resumes_within_the_search(tmp_path, monkeypatch):
    options = {"epochs": 8, "label_cols": "y", "callbacks": [Interrupts()], "resume": True}
    with ensemble(model_dir=tmp_path / "whole") as whole, ensemble(model_dir=tmp_path) as resumed:
        whole.fit(houses(100), **options)
        with monkeypatch.context() as patch, ensemble(model_dir=tmp_path) as first:
            patch.setenv("INTERRUPT", "1")
            with pytest.raises(WorkerError, match="interrupted"):
                first.fit(houses(100), **options)
        resumed.fit(houses(100), **options)
        assert same_weights(whole, resumed)


class FakeTime:
    """A clock that only the steps advance, by a second each."""

    seconds = 0.0

    @classmethod
    def monotonic(cls):
        return cls.seconds


class TakesASecond(Callback):
    def after_train_iter(self, runner):
        FakeTime.seconds += 1


@pytest.mark.parametrize(("limit", "last_stage"), [(4, "search"), (65, "done")])
def test_the_time_limit_holds_and_leaves_room_for_the_refit(limit, last_stage, monkeypatch):
    for module in ("_driver.driver", "_workers.jobs.calls", "_training.loop", "_training.clock"):
        monkeypatch.setattr(f"orca.{module}.time", FakeTime)
    monkeypatch.setattr(FakeTime, "perf_counter", FakeTime.monotonic, raising=False)
    monkeypatch.setattr(FakeTime, "seconds", 0.0)
    with ensemble(time_limit=limit) as est:
        est.fit(houses(400), batch_size=40, label_cols="y", callbacks=[TakesASecond()])
        assert limit - 10 < FakeTime.seconds <= limit and stage(est) == last_stage
        assert scores(est, houses(10)).std() > 0


def test_a_later_fit_goes_on_and_learns_a_new_value(tmp_path):
    later = houses(300, 1).replace({"town": {"hill": "moor"}})
    with ensemble() as first:
        first.fit(houses(300), epochs=12, label_cols="y")
        before = scores(first, later)
        first.export(tmp_path / "model")
    with Estimator.from_trained(tmp_path / "model", backend="local", time_limit=600) as est:
        np.testing.assert_array_equal(scores(est, later), before)
        est.fit(later, epochs=12)
        assert "moor" in est.encoder.vocabulary("town")
        assert r2_score(later.y, scores(est, later)) > max(r2_score(later.y, before), 0.95)


def every_kind(rows=120):
    random = np.random.default_rng(0)
    words = np.array(["good", "bad", "fit", "soft", "thin", "warm", "dull", "neat"])
    return houses(rows).assign(
        note=[" ".join(random.choice(words, 5)) for _ in range(rows)],
        tags=[list(random.choice(words, count % 3)) for count in range(rows)],
        narrow=list(random.normal(size=(rows, 3))),
        wide=list(random.normal(size=(rows, 70))),
        day=pd.date_range("2026-01-01", periods=rows),
        user=[f"u{count % 9}" for count in range(rows)],
        gaps=np.where(random.random(rows) < 0.2, np.nan, 1.0),
    )


def test_every_kind_is_served_and_exported_to_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    rows = every_kind().assign(y=lambda table: table.y > 0)
    with ensemble("classification", encoder=TableEncoder({"user": Hashed(16)})) as est:
        est.fit(rows, epochs=2, label_cols="y")
        kinds = est.encoder.describe().set_index("column").kind
        assert list(kinds[["note", "narrow"]]) == ["Text", "Vector"]
        expected = scores(est, rows)
        est.export(tmp_path / "model")
        est.export(tmp_path / "model.onnx", "onnx")
    served = orca.load_model(tmp_path / "model")
    features = rows.drop(columns="y")
    one = served.predict(features[5:6].reset_index(drop=True))
    np.testing.assert_allclose(one["prediction"][0], expected[5], atol=1e-5)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    found = session.run(None, served.encode(features))
    np.testing.assert_allclose(found[0], expected, atol=1e-5)


@pytest.mark.parametrize("column", ["area", "town", "note", "tags", "narrow", "wide"])
def test_one_column_of_any_kind_is_enough(column):
    with ensemble() as est:
        est.fit(every_kind()[[column, "y"]], epochs=1, label_cols="y")
        assert np.isfinite(found := scores(est, every_kind())).all() and found.std() > 0


def test_a_dataframe_is_fitted_and_transformed(spark):
    rows = houses(200)
    df = spark.createDataFrame(rows)
    with ensemble() as est:
        est.fit(df, epochs=2, label_cols="y", validation_data=0.2)
        found = est.transform(df).toPandas()
        np.testing.assert_allclose(found.prediction, scores(est, rows), rtol=1e-4, atol=1)


def test_fifty_rows_with_a_class_of_one_row_give_a_sound_model():
    def labelled(rows):
        return rows.assign(y=np.where(rows.town == "port", "low", "high"))

    rows, test = labelled(houses(50)), labelled(houses(200, 1))
    rows.loc[0, "y"] = "once"
    with ensemble("classification") as est:
        est.fit(rows, label_cols="y")
        assert log_loss(test.y, scores(est, test, "probability"), labels=est.classes) < 0.3


def test_a_constant_label_is_predicted():
    with ensemble() as est:
        est.fit(houses(100).assign(y=7.5), label_cols="y")
        np.testing.assert_array_equal(scores(est, houses(5, 1)), 7.5)


@pytest.mark.parametrize(
    ("columns", "encoder"),
    [(1000, TableEncoder()), (1, TableEncoder({"c0": Hashed(1_000_000)}))],
    ids=["columns", "categories"],
)
def test_a_large_model_has_fewer_members_and_says_so(columns, encoder):
    values = np.random.default_rng(0).normal(size=(60, columns))
    rows = pd.DataFrame(values if columns > 1 else values.astype(str)).add_prefix("c")
    with ensemble(config={}, encoder=encoder) as est:
        with pytest.warns(UserWarning, match=r"has \d instead of 8 members"):
            est.fit(rows.assign(y=values[:, 0]), max_steps=1, label_cols="y")
        assert sum(each.numel() for each in est.get_model().members.parameters()) < 16_100_000


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"optimizer": lambda model, config: None}, ValueError, "takes no optimizer"),
        ({"model": nn.Linear(1, 1)}, TypeError, "use from_torch"),
        ({"preprocess": dict}, ValueError, "takes no preprocess"),
        ({"time_limit": -1}, ValueError, "time_limit"),
        ({"config": {"members": 0}}, ValueError, "members"),
        ({"config": {"dropout": 1}}, ValueError, "dropout"),
        ({"task": None}, ValueError, "task"),
    ],
)
def test_wrong_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        ensemble(**options)


def test_what_it_cannot_fit_is_refused():
    with ensemble() as est, pytest.raises(DataError, match="too few distinct values of 'shop'"):
        est.fit(houses(100).assign(shop=1), label_cols="y", group_col="shop")
    est = ensemble(loss=lambda output, target: (output - target).abs().mean())
    with est, pytest.raises(WorkerError, match="one value a row"):
        est.fit(houses(100), label_cols="y")
    parts = {"encoder": TableEncoder(), "task": "regression", "backend": "local"}
    est = Estimator.from_torch(model=lambda config: TableEnsemble(config), **parts)
    with est, pytest.raises(WorkerError, match=r"Use Estimator\.from_table"):
        est.fit(houses(100), label_cols="y")
