"""Frozen weights travel once, and rows of like length go together."""

import os
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import orca
from orca._driver.state import State
from orca._model.snapshot import Snapshot
from orca._parallel.collective import Collective
from orca.errors import DataError
from orca.learn.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from tests.support import assert_same_weights, estimator, regression

DATA = regression(32)


def adapted(config=None):
    body = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 500), nn.Tanh()).requires_grad_(False)
    return nn.Sequential(body, nn.Linear(500, 1))


class Worsens(Callback):
    """The second epoch is the best. It may change frozen weights, as an average does."""

    def __init__(self, changes_from=99, mark=None):
        self.changes_from, self.mark = changes_from, mark

    def after_train_epoch(self, runner):
        runner.epoch_stats["val_loss"] = abs(runner.epochs - 2.0)
        if runner.epochs >= self.changes_from:
            runner.model[0][1].weight.data.mul_(0.5)
        if self.mark and runner.epochs == 4 and runner.rank and not os.path.exists(self.mark):
            open(self.mark, "w").close()
            os._exit(1)


def test_frozen_weights_are_sent_once_and_files_stay_whole(workers, monkeypatch, tmp_path):
    sizes, receive = [], State.receive
    monkeypatch.setattr(
        State, "receive", lambda self, s: sizes.append(len(pickle.dumps(s))) or receive(self, s)
    )
    callbacks = [Worsens(), EarlyStopping(patience=2), ModelCheckpoint(tmp_path / "{epoch}")]
    with estimator(workers, model=adapted) as est:
        est.fit(DATA, 9, callbacks=callbacks)
        assert len(sizes) == 6 and sizes[0] > 1_000_000 and max(sizes[1:]) < 100_000
        assert sum(map(len, est._driver.state.snapshot.pieces.values())) < 1_100_000
    best = torch.load(tmp_path / "epoch=2.ckpt", weights_only=True)["models"][0]
    torch.testing.assert_close(est.get_model().state_dict(), best, atol=0, rtol=0)


def test_the_best_weights_are_not_pickled_for_the_other_ranks():
    class Watches(Worsens):
        def before_run(self, runner):
            sizes, sign = [0], Collective._signed
            Collective._signed = lambda *given: sizes.append(len(made := sign(*given))) or made
            self.largest = lambda: max(sizes)

        def after_train_epoch(self, runner):
            super().after_train_epoch(runner)
            runner.epoch_stats["largest"] = self.largest()

    with estimator(2, model=adapted) as est:
        history = est.fit(DATA, 3, callbacks=[Watches(), EarlyStopping()])
    assert 0 < history[-1]["largest"] < 100_000


@pytest.mark.parametrize("changes_from", [1, 3])
def test_a_change_to_a_frozen_weight_is_kept_and_undone_like_any_other(changes_from, tmp_path):
    with estimator(2, model=adapted) as est, estimator(2, model=adapted) as shorter:
        callbacks = [Worsens(changes_from, str(tmp_path / "died")), EarlyStopping(patience=3)]
        assert len(est.fit(DATA, 9, callbacks=callbacks)) == 5 and (tmp_path / "died").exists()
        first = shorter.get_model()[0][1].weight
        shorter.fit(DATA, 2, callbacks=Worsens(changes_from))
    assert_same_weights(est.get_model(), shorter.get_model(), tolerance=0)
    assert torch.equal(est.get_model()[0][1].weight, first / (4 if changes_from == 1 else 1))


def test_large_and_tied_tensors_come_back_as_they_were():
    large = torch.randn(600, 600)
    state = {"epoch": 0, "global_step": 0, "all": [large, large.view(-1), large.clone(), large.T]}
    snapshot = pickle.loads(pickle.dumps(Snapshot.of(state), 5))
    found = snapshot.open()["all"]
    torch.testing.assert_close(found, state["all"], atol=0, rtol=0)
    assert len(snapshot.pieces) == 2 and found[0].data_ptr() == found[1].data_ptr()


def texts(rows=640):
    lengths = np.random.default_rng(0).integers(1, 200, rows)
    return pd.DataFrame({"text": ["é" * n for n in lengths], "y": np.arange(rows, dtype="f")})


def padded(columns):
    return nn.utils.rnn.pad_sequence([torch.ones(len(each)) for each in columns["text"]], True)


class Length(nn.Linear):
    def forward(self, x):
        return x.sum(1, keepdim=True) + 0 * (self.weight + self.bias)


class Batches(Callback):
    def before_train_epoch(self, runner):
        self.seen = []

    def before_train_iter(self, runner):
        x, y = runner.batch
        self.seen.append((x.shape[1], y.tolist()))

    def after_train_epoch(self, runner):
        torch.distributed.all_gather_object(ranks := [None] * runner.size, self.seen)
        runner.epoch_stats["batches"] = ranks


def by_length(workers=1, **options):
    given = {"model": Length(1, 1), "preprocess": padded, "group_by_length": "text"}
    return estimator(workers, **given | options)


@pytest.mark.parametrize("memory", [None, 60_000])
def test_batches_are_of_like_length_and_shuffled_and_have_each_row_once(workers, memory):
    with by_length(workers, worker_memory=memory) as est:
        history = est.fit(texts(), 2, 8, feature_cols="text", label_cols="y", callbacks=Batches())
    for ranks in (each["batches"] for each in history):
        assert sorted(y for own in ranks for _, ys in own for y in ys) == list(range(640))
        widths = np.array([[width for width, _ in own] for own in ranks])
        assert widths.max(0).mean() < 135  # It is about 180 without.
        assert 0.25 < (np.diff(widths[0]) > 0).mean() < 0.75
    first, second = ({frozenset(ys) for _, ys in each["batches"][0]} for each in history)
    assert len(first & second) < 5


def test_predictions_and_metrics_keep_their_rows(tmp_path):
    frame, widths = texts(99), []
    frame.loc[5, "text"] = None

    class Widths(Callback):
        def before_pred_iter(self, runner):
            widths.append(runner.batch[0].shape[1])

    est, lengths = by_length(handle_invalid="skip"), frame.text.str.len()
    with pytest.warns(UserWarning, match="Skipped 1"):
        est.fit(frame, feature_cols="text", label_cols="y")
        assert est.evaluate(frame, 8)["val_loss"] == pytest.approx(
            ((lengths - frame.y) ** 2).mean()
        )
    served = orca.load_model(est.export(tmp_path / "model")).predict(frame, batch_size=8)
    for found in est.predict(frame, 8, callbacks=Widths()).collect()[0], served:
        np.testing.assert_array_equal(found["prediction"].astype(float), lengths)
    assert widths == sorted(widths)


def test_a_column_that_has_no_length_is_refused():
    with pytest.raises(ValueError, match="no effect without a preprocess"):
        by_length(preprocess=None)
    with pytest.raises(DataError, match=r"'txet', which is no feature. Did you mean 'text'"):
        by_length(group_by_length="txet").fit(texts(), feature_cols="text", label_cols="y")
    with pytest.raises(DataError, match="takes text, bytes or arrays, and 'n' has numbers"):
        numbered = texts().assign(n=1)
        by_length(group_by_length="n").fit(numbered, feature_cols=["text", "n"], label_cols="y")
