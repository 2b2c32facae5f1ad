"""Backtests. The references are plain fits, and scikit-learn's constant guesses."""

import os

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import TimeSeriesSplit
from torch import nn

from orca._driver.sources.sources import HeldSource
from orca.data import Latest
from orca.errors import DataError
from orca.learn.metrics import AUC, MAE, Accuracy
from orca.learn.pytorch import TrainingOperator
from orca.learn.pytorch.callbacks import Callback, DriverCallback, EarlyStopping, ModelCheckpoint
from orca.table import TableEncoder, TableNet
from tests.learn.test_latest import COLUMNS, DAY, FEATURES, MARCH, ZONE, days
from tests.support import assert_same_weights, estimator, mlp, on_workers
from tests.table.tables import customers, learnt, table_estimator


def spans(frame, scores, column="t"):
    """Yield each fold's earlier and later rows."""
    for cutoff, end in zip(scores.cutoff, [*scores.cutoff[1:], None], strict=True):
        before_end = frame if end is None else frame[frame[column] < end]
        yield frame[frame[column] < cutoff], before_end[before_end[column] >= cutoff]


@pytest.mark.variants
def test_each_fold_equals_a_plain_fit_with_its_cut(workers):
    frame = customers()
    options = {"label_cols": "churned", "epochs": 2, "batch_size": 64}
    with table_estimator(workers, metrics=[AUC(), Accuracy()]) as est:
        scores = est.backtest(frame, "joined", 2, gap="10D", **options)
        assert est.classes is None and est.history == []
    names = ["loss", "auc", "accuracy"]
    baselines = [f"baseline_{name}" for name in names]
    assert list(scores) == ["cutoff", "train_rows", "test_rows", *names, *baselines]
    for fold, (_, later) in zip(scores.itertuples(), spans(frame, scores, "joined"), strict=True):
        latest = Latest("joined", since=fold.cutoff, gap="10D")
        with table_estimator(workers, metrics=[AUC()]) as plain:
            stats = plain.fit(frame, validation_data=latest, **options)[-1]
            expected = plain.evaluate(later)
        assert (fold.train_rows, fold.test_rows) == (stats["num_samples"], len(later))
        assert (fold.loss, fold.auc) == pytest.approx((expected["val_loss"], expected["AUC"]), 1e-6)
        earlier = frame[frame.joined < fold.cutoff - 10 * DAY]
        guess = DummyClassifier().fit(earlier, earlier.churned)
        loss = metrics.log_loss(later.churned, guess.predict_proba(later))
        assert fold.baseline_loss == pytest.approx(loss, 1e-5)
        assert fold.baseline_accuracy == pytest.approx(guess.score(later, later.churned))
        assert fold.baseline_auc == 0.5


def test_the_default_folds_are_scikit_learns():
    frame = days().assign(t=np.arange(100) ** 3)
    scores = estimator().backtest(frame, "t", **COLUMNS)
    expected = [(frame.t[b[0]], len(a), len(b)) for a, b in TimeSeriesSplit(3).split(frame)]
    assert list(zip(scores.cutoff, scores.train_rows, scores.test_rows, strict=True)) == expected


def test_spans_end_with_the_data():
    frame = days().assign(t=lambda rows: MARCH + rows.t * DAY)
    scores = estimator().backtest(frame, "t", span="4D", gap="1D", **COLUMNS)
    assert scores.cutoff.tolist() == [MARCH + day * DAY for day in (8, 12, 16)]
    assert scores.train_rows.tolist() == [35, 55, 75] and scores.test_rows.tolist() == [20] * 3


@pytest.mark.parametrize("first", ["2026-02-20", "2026-02-26", "2026-10-16", "2026-10-22"])
def test_spans_of_days_follow_a_change_of_the_clocks(first):
    midnights = pd.date_range(first, periods=20, tz=ZONE)
    frame = days().assign(t=lambda rows: midnights[rows.t])
    scores = estimator().backtest(frame, "t", span="4D", **COLUMNS)
    assert scores.cutoff.tolist() == midnights[[8, 12, 16]].tolist()
    assert scores.test_rows.tolist() == [20] * 3


def test_a_span_beyond_all_times_is_refused():
    frame = days().assign(t=lambda rows: MARCH.tz_localize(ZONE) + rows.t * DAY)
    with pytest.raises(DataError, match="Fold 1 of 3 leaves no rows to train on"):
        estimator().backtest(frame, "t", span="100000D", **COLUMNS)


def test_a_fold_without_rows_is_named_by_its_cut():
    frame = days().query("t < 12 or t > 15")
    with pytest.raises(DataError, match="Fold 2 of 3 has no rows after its cut at 12 and before"):
        estimator().backtest(frame, "t", span=4, **COLUMNS)


def test_the_baseline_is_the_weighted_mean_of_the_rows_that_were_not_skipped():
    frame = days().assign(w=lambda rows: rows.index % 3 + 1.0)
    frame.loc[::7, "a"] = np.nan
    est = estimator(metrics=[MAE()], handle_invalid="skip")
    with pytest.warns(UserWarning, match="Skipped"):
        scores = est.backtest(frame, "t", 2, weight_col="w", **COLUMNS)
    pairs = spans(frame.dropna(), scores)
    for fold, (earlier, later) in zip(scores.itertuples(), pairs, strict=True):
        errors = later.y - np.average(earlier.y, weights=earlier.w)
        assert (fold.train_rows, fold.test_rows) == (len(earlier), len(later))
        assert fold.baseline_loss == pytest.approx(np.average(errors**2, weights=later.w), 1e-5)
        assert fold.baseline_mae == pytest.approx(errors.abs().mean(), 1e-5)


def sigmoid(config):
    return nn.Sequential(mlp(), nn.Sigmoid())


@pytest.mark.parametrize(
    "options",
    [
        {"loss": nn.BCEWithLogitsLoss()},
        {"loss": nn.BCELoss(), "model": sigmoid},
        {"loss": nn.CrossEntropyLoss(), "model": lambda config: mlp(outputs=3)},
        {"loss": None, "task": "classification"},
        {"loss": None, "task": "classification", "model": sigmoid},
    ],
)
def test_the_baseline_is_read_as_the_models_output_is(options):
    frame = days()
    data = {"x": frame[FEATURES].to_numpy(), "y": (frame.y > 0.5).to_numpy() * 1, "t": frame.t}
    (fold,) = estimator(**options).backtest(data, "t", 1).itertuples()
    share = data["y"][frame.t < 10].mean()
    expected = metrics.log_loss(data["y"][frame.t >= 10], [share] * 50)
    assert fold.baseline_loss == pytest.approx(expected, 1e-5)


class OnSquares(TrainingOperator):
    def forward_batch(self, batch, batch_info):
        return super().forward_batch((batch[0], batch[1] ** 2), batch_info)


@pytest.mark.parametrize(
    "options",
    [
        {"training_operator_cls": OnSquares},
        {"preprocess_labels": lambda columns: torch.as_tensor(columns["y"]).float()},
    ],
)
def test_labels_that_the_users_code_makes_have_no_baseline(options):
    scores = estimator(**options).backtest(days(), "t", 1, **COLUMNS)
    assert scores.loss.notna().all() and scores.baseline_loss.isna().all()


def test_a_fitted_estimator_neither_changes_nor_lends_what_it_has_learnt(tmp_path):
    frame = customers()
    est = table_estimator(model_dir=tmp_path)
    twin = table_estimator()
    for each in (est, twin):
        each.fit(frame, label_cols="churned")
    files = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    scores = est.backtest(frame, "joined", 2)
    assert {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")} == files
    assert learnt(est.encoder) == learnt(twin.encoder)
    assert est.fit(frame) == twin.fit(frame) and est.history == twin.history
    assert_same_weights(est.get_model(), twin.get_model(), 0)
    for new in (table_estimator(), table_estimator(encoder=est.encoder)):
        assert new.backtest(frame, "joined", 2, label_cols="churned").equals(scores)
    built = table_estimator(
        model=TableNet({"encoder": est.encoder, "classes": [0, 1]}), encoder=est.encoder
    )
    with pytest.raises(ValueError, match="built for a fitted one"):
        built.backtest(frame, "joined", label_cols="churned")


def test_the_rows_move_once_and_are_freed(monkeypatch):
    deliveries = []
    deliver = HeldSource.deliver
    monkeypatch.setattr(HeldSource, "deliver", lambda *a: deliveries.append(1) or deliver(*a))
    est = estimator()
    est.backtest(days(), "t", **COLUMNS)
    assert deliveries == [1]
    assert est._driver.supervisor.group.backend._worker.datasets == {}
    assert on_workers(est, lambda operator: operator.global_step) == [0]


def test_early_stopping_watches_a_part_of_the_training_rows():
    seen = []
    callbacks = [EarlyStopping(), DriverCallback(seen.append)]
    options = {"validation_data": Latest("t"), "callbacks": callbacks}
    scores = estimator().backtest(days(), "t", **options, **COLUMNS)
    assert scores.cutoff.tolist() == [5, 10, 15] and scores.train_rows.tolist() == [25, 50, 75]
    assert [(each["cutoff"], each["val_num_samples"]) for each in seen] == [
        (4, 5),
        (8, 10),
        (12, 15),
    ]


class DiesOnce(Callback):
    def __init__(self, marker):
        self.marker = marker

    def after_train_iter(self, runner):
        if runner.global_step == 5 and runner.rank == 1 and not self.marker.exists():
            self.marker.touch()
            os._exit(1)


@pytest.mark.long
def test_a_lost_worker_changes_no_score(tmp_path):
    options = {"batch_size": 4, "callbacks": [DiesOnce(tmp_path / "died")], **COLUMNS}
    with estimator(2) as est:
        interrupted = est.backtest(days(), "t", **options)
        assert (tmp_path / "died").exists()
        assert interrupted.equals(est.backtest(days(), "t", **options))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"folds": 0}, ValueError, "folds must be at least 1"),
        ({"span": 0}, ValueError, "longer than 0"),
        ({"span": "7D"}, DataError, "Give span as a number"),
        ({"span": 7}, DataError, "Fold 1 of 3 leaves no rows to train on: 't' runs from 0 to 19"),
        ({"folds": 30}, DataError, "has no rows after its cut.*fewer folds"),
        ({"gap": 5}, DataError, "shorter gap"),
        ({"resume": True}, ValueError, "resume has no effect"),
        ({"epoch": 2}, TypeError, "epoch"),
        ({"callbacks": ModelCheckpoint("saved/m")}, ValueError, "takes no ModelCheckpoint"),
        ({"validation_data": days()}, ValueError, "own training rows"),
        ({"validation_data": Latest("t", since=3)}, ValueError, "own training rows"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        estimator().backtest(days(), "t", **options, **COLUMNS)


def test_an_error_in_the_rows_names_its_fold():
    frame = days().assign(y=lambda rows: np.where(rows.t == 12, np.nan, rows.y))
    with pytest.raises(DataError, match="In the fold that is cut at 10: Column 'y' has a null"):
        estimator().backtest(frame, "t", **COLUMNS)


def test_spark_computes_the_rows_once(spark):
    frame = days().assign(t=lambda rows: (MARCH + rows.t * DAY).dt.date)
    read = spark.sparkContext.accumulator(0)

    def counted(batches):
        for batch in batches:
            read.add(batch.num_rows)
            yield batch

    df = spark.createDataFrame(frame)
    est = table_estimator(task="regression", encoder=TableEncoder())
    scores = est.backtest(df.mapInArrow(counted, df.schema), "t", label_cols="y")
    assert read.value == len(frame)
    pd.testing.assert_frame_equal(scores, est.backtest(frame, "t", label_cols="y"))
