"""Tasks and holding rows out, against plain PyTorch and scikit-learn."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as reference
from torch import nn
from torch.nn import functional

from orca.data._local import LocalXShards
from orca.errors import CheckpointError, DataError, WorkerError
from orca.learn.metrics import AUC, Accuracy
from orca.learn.pytorch import TrainingOperator
from orca.learn.pytorch.callbacks import Callback
from tests.support import (
    COLUMNS,
    as_pandas,
    assert_same_weights,
    classes,
    estimator,
    in_batches,
    mlp,
    regression,
    train_plainly,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NAMES = np.array(["low", "high", "mid"])
DATA = classes(60)
NAMED = {"x": DATA["x"], "y": NAMES[DATA["y"]]}
BINARY = {"x": DATA["x"], "y": np.where(DATA["x"][:, 0] > 0, "yes", "no")}


def by_classes(config):
    return mlp(outputs=len(config["classes"]))


def classifier(workers=1, **options):
    return estimator(
        workers, **{"task": "classification", "loss": None, "model": by_classes, **options}
    )


def test_text_labels_train_as_their_sorted_indices_do_with_cross_entropy(workers):
    model, indices = mlp(outputs=3), np.unique(NAMED["y"], return_inverse=True)[1]
    with classifier(workers, model=model, metrics=[Accuracy()]) as est:
        est.fit(NAMED, 1, 20 // workers, shuffle=False)
        (found,), accuracy = est.predict(NAMED).collect(), est.evaluate(NAMED)["Accuracy"]
    batches = in_batches({"x": DATA["x"], "y": indices}, 20)
    expected, _ = train_plainly(model, batches, functional.cross_entropy)
    assert_same_weights(est.get_model(), expected)
    scores = expected(torch.tensor(DATA["x"])).detach()
    assert est.classes == ["high", "low", "mid"]
    np.testing.assert_allclose(found["prediction"], scores, atol=1e-5)
    np.testing.assert_allclose(found["probability"], scores.softmax(1), atol=1e-5)
    assert list(found["predicted_label"]) == [est.classes[each] for each in scores.argmax(1)]
    assert accuracy == pytest.approx(reference.accuracy_score(NAMED["y"], found["predicted_label"]))
    assert list(est.describe().name[-2:]) == ["probability", "predicted_label"]


def custom_bce(output, target):
    return functional.binary_cross_entropy_with_logits(output, target.float().view_as(output))


@pytest.mark.parametrize("loss", [None, nn.BCEWithLogitsLoss(), custom_bce, nn.BCELoss()])
def test_one_score_stands_for_the_second_of_two_classes(loss, tmp_path):
    model, yes = mlp(), BINARY["y"] == "yes"
    given = nn.Sequential(model, *[nn.Sigmoid()] * isinstance(loss, nn.BCELoss))
    est = classifier(model=given, loss=loss, metrics=[AUC(), Accuracy()])
    est.fit(BINARY, 1, 20, shuffle=False)
    expected, _ = train_plainly(model, in_batches({"x": DATA["x"], "y": yes}, 20), custom_bce)
    chance = expected(torch.tensor(DATA["x"])).sigmoid().detach().numpy()
    (other := classifier(model=given)).load(est.save(tmp_path / "file"))  # It has no such loss.
    (found,), stats = other.predict(BINARY).collect(), est.evaluate(BINARY)
    np.testing.assert_allclose(found["probability"], np.hstack([1 - chance, chance]), atol=1e-5)
    assert stats["AUC"] == pytest.approx(reference.roc_auc_score(yes, chance))
    assert stats["Accuracy"] == pytest.approx((found["predicted_label"] == BINARY["y"]).mean())


@pytest.mark.parametrize(
    "two",
    [
        [False, True],
        [-5, 2**62 + 1],
        [0.5, 2.0],
        [decimal.Decimal("1.10"), decimal.Decimal("2.00")],
        [datetime.date(2025, 1, 1), datetime.date(2026, 1, 1)],
        [b"a", b"b"],
        [pd.Timestamp(day, tz="Asia/Tokyo") for day in ("2025-01-01", "2026-01-01")],
        [pd.Timedelta(1, "h"), pd.Timedelta(2, "h")],
    ],
)
def test_labels_of_any_scalar_type_come_back_in_it(two):
    frame = as_pandas(DATA).assign(y=[two[int(each > 0)] for each in DATA["x"][:, 0]])
    (est := classifier()).fit(frame, 10, **COLUMNS)
    found = est.predict(frame).collect()[0].predicted_label
    assert est.classes == two and found.dtype == frame.y.dtype and (found == frame.y).mean() > 0.8


def test_the_models_own_loss_is_used_where_the_labels_go_to_it():
    class Own(nn.Linear):
        def forward(self, x, labels=None):
            logits = super().forward(x)
            own = None if labels is None else 7 + functional.cross_entropy(logits, labels)
            return {"loss": own, "logits": logits}

    est, frame = classifier(model=lambda config: Own(4, 3)), as_pandas(NAMED)
    assert est.fit(frame, feature_cols="x", label_cols={"labels": "y"})[0]["train_loss"] > 7
    assert set(est.predict(frame).collect()[0].predicted_label) <= set(NAMES)


def test_bad_labels_are_refused_and_a_failed_first_fit_settles_nothing():
    est, frame = classifier(), as_pandas(NAMED)
    with pytest.raises(DataError, match="'y' has one class only, 'a'"):
        est.fit(frame.assign(y="a"), **COLUMNS)
    with pytest.raises(DataError, match=r"'y' has a null or NaN in 1 row.*skip\W+$"):
        est.fit(frame.assign(y=[None, *frame.y[1:]]), **COLUMNS)
    with pytest.raises(WorkerError, match="shapes cannot be multiplied"):
        est.fit({"x": DATA["x"][:, :2], "y": BINARY["y"]})
    for call in est.get_model, lambda: est.predict(NAMED), lambda: est.evaluate(NAMED):
        with pytest.raises(ValueError, match="classes"):
            call()
    est.fit(frame, **COLUMNS)
    for call in est.fit, est.evaluate:
        with pytest.raises(DataError, match=r"'y' holds 'top', which is not among.*'high'"):
            call(frame.assign(y="top"))
    with pytest.raises(DataError, match="held text at the first fit, and now holds numbers"):
        est.evaluate(frame.assign(y=1))
    with pytest.raises(DataError, match=r"3 classes, but the model gives scores of shape \(5,\)"):
        classifier(model=mlp(outputs=5)).fit(NAMED)
    with pytest.raises(DataError, match="'y' is both a feature and a label"):
        classifier().fit(frame, feature_cols=["x", "y"], label_cols="Y")
    with pytest.raises(WorkerError, match="takes labels of -1 and 1"):
        classifier(model=mlp, loss=nn.SoftMarginLoss()).fit(BINARY)


def test_a_softmax_that_only_prediction_applies_is_refused():
    class Softens(TrainingOperator):
        def predict_batch(self, batch):
            return super().predict_batch(batch).softmax(1)

    (est := classifier(training_operator_cls=Softens)).fit(NAMED)
    with pytest.raises(DataError, match="probabilities already"):
        est.predict(NAMED)


def test_null_labels_can_be_skipped_or_filled():
    frame = as_pandas(NAMED).assign(y=[None] * 5 + list(NAMED["y"][5:]))
    with pytest.warns(UserWarning, match="Skipped 5 of 60"):
        assert classifier(handle_invalid="skip").fit(frame, **COLUMNS)[0]["num_samples"] == 55
    (est := classifier(handle_invalid={"y": "none"})).fit(frame, **COLUMNS)
    assert est.classes == ["high", "low", "mid", "none"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "ranking"}, "task must be one of"),
        ({"config": {"classes": 3}}, r"orca sets config\['classes'\]"),
        ({"preprocess_labels": dict}, "Leave out preprocess_labels"),
    ],
)
def test_arguments_that_clash_with_a_task_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        classifier(**options)


def test_a_checkpoint_brings_the_classes_and_bare_weights_wait_for_them(tmp_path):
    (est := classifier()).fit(NAMED)
    est.save(tmp_path / "whole")
    torch.save(est.get_model().state_dict(), tmp_path / "bare")
    (other := classifier()).fit(BINARY)
    other.load(tmp_path / "whole")
    assert other.classes == est.classes and other.evaluate(NAMED) == est.evaluate(NAMED)
    with pytest.raises(CheckpointError, match=r"task='classification'.*task='regression'"):
        estimator(task="regression").load(tmp_path / "whole")
    other = classifier(seed=1, optimizer=lambda model, _: torch.optim.SGD(model.parameters(), 0))
    other.load(tmp_path / "bare")
    other.fit(NAMED)
    assert_same_weights(other.get_model(), est.get_model(), tolerance=0)


def test_regression_defaults_to_mse_and_adamw_with_a_rate_that_rises_and_falls_in_each_fit():
    model, data = mlp(), regression(80)
    est = estimator(model=model, task="regression", loss=None, optimizer=None, config={"lr": 0.1})
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    for _ in range(2):
        est.fit(data, 2, 4, shuffle=False)
        for step, (x, y) in enumerate(in_batches(data, 4) * 2):
            optimizer.param_groups[0]["lr"] = 0.1 * min((step + 1) / 2, (40 - step) / 39)
            optimizer.zero_grad()
            functional.mse_loss(model(torch.tensor(x))[:, 0], torch.tensor(y)).backward()
            optimizer.step()
    assert_same_weights(est.get_model(), model, 1e-4)


def test_the_schedule_needs_no_operator_to_step_it_and_keeps_a_callbacks_change():
    class OwnLoop(TrainingOperator):
        def train_epoch(self, iterator, info):
            rates = []
            for batch in iterator:
                rates.append(self.optimizer.param_groups[0]["lr"])
                self.train_batch(batch, info)
            return {"rates": str(np.round(rates, 6).tolist())}

    class Halves(Callback):
        def after_train_iter(self, runner):
            runner.optimizer.param_groups[0]["lr"] /= 1 + (runner.global_step == 2)

    options = {"optimizer": None, "config": {"lr": 0.4}, "training_operator_cls": OwnLoop}
    entry = classifier(**options).fit(
        {**NAMED, "y": NAMED["y"][:, None]}, 1, 15, callbacks=[Halves()]
    )[0]
    assert entry["rates"] == str([0.4, 0.3, 0.1, 0.05])


def held_out(data, folder, workers=1, seed=0, load=None, **arguments):
    """Return the labels of the training rows and of the held-out rows, and the estimator."""

    class Notes(Callback):
        def note(self, runner, name):
            with open(folder / name, "a") as file:
                print(*runner.batch[-1].tolist(), file=file)

        def after_train_iter(self, runner):
            self.note(runner, "train")

        def after_val_iter(self, runner):
            self.note(runner, "val")

    with estimator(workers, seed=seed) as est:
        if load:
            est.load(load)
        est.fit(data, validation_data=0.25, callbacks=[Notes()], **arguments)
    sides = [sorted(map(float, (folder / name).read_text().split())) for name in ("train", "val")]
    for name in "train", "val":
        (folder / name).unlink()
    return *sides, est


def test_held_out_rows_depend_on_the_seed_and_the_rows_alone(tmp_path):
    frame = as_pandas(regression(300))
    frame = pd.concat([frame, frame[:100]])
    train, val, est = held_out(frame, tmp_path, **COLUMNS)
    assert sorted(train + val) == sorted(frame.y) and not set(train) & set(val)
    assert 70 < len(val) < 130
    shuffled = frame.sample(frac=1, random_state=0).assign(other=1)
    shards = LocalXShards([shuffled[:7], shuffled[7:].astype({"y": float})])
    assert held_out(shards, tmp_path, 2, **COLUMNS)[1] == val
    assert held_out(frame, tmp_path, seed=1, **COLUMNS)[1] != val
    assert held_out(frame, tmp_path, seed=1, load=est.save(tmp_path / "file"), **COLUMNS)[1] == val


def test_a_share_that_cannot_be_held_out_is_refused_or_warned_of():
    few = {key: np.concatenate([each[:3]] * 400 + [each]) for key, each in regression(50).items()}
    with pytest.warns(UserWarning, match=r"holds out \d+ of 1,250 rows.*equal rows stay together"):
        estimator().fit(few, validation_data=0.5, max_steps=1)
    with pytest.raises(DataError, match="too few distinct"):
        estimator().fit(regression(1), validation_data=0.5)
    for share in 0, 1, True, 20:
        with pytest.raises(ValueError, match="a share between 0 and 1"):
            estimator().fit(regression(9), validation_data=share)
    with pytest.raises(ValueError, match="a data creator gives batches"):
        estimator().fit(lambda config: [], validation_data=0.2)


def test_a_label_of_fractions_that_hardly_repeat_is_refused_as_classes():
    frame = pd.DataFrame({"x": np.arange(50.0), "y": np.arange(50) + 0.25})
    with pytest.raises(DataError, match=r"50 distinct values.*regression"):
        classifier().fit(frame, feature_cols="x", label_cols="y")
