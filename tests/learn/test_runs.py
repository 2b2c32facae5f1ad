"""No run is taken for another, and none harms another's files."""

import os
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import DriverCallback, ModelCheckpoint
from tests.support import adam, as_pandas, assert_same_weights, estimator, regression

DATA = regression(64)
OTHER = regression(64, seed=1)


def files_in(folder):
    return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def counted_fit(est, data=DATA, epochs=2, **options):
    """Return a fit's history, and the epochs that it really trained."""
    trained = []
    counter = DriverCallback(lambda stats: trained.append(stats["epoch"]))
    return est.fit(data, epochs, resume=True, callbacks=counter, **options), trained


def with_relu(config):
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))


def faster_sgd(model, config):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


OTHER_JOBS = {
    "rows": ({}, {"data": OTHER}),
    "one label": ({}, {"data": {"x": DATA["x"], "y": np.append(DATA["y"][:-1], 9)}}),
    "validation rows": ({}, {"validation_data": OTHER}),
    "share": ({}, {"validation_data": 0.3}),
    "batch size": ({}, {"batch_size": 8}),
    "config": ({"config": {"depth": 3}}, {}),
    "seed": ({"seed": 1}, {}),
    "shapes": ({"model": lambda config: nn.Linear(4, 1)}, {}),
    "layers": ({"model": with_relu}, {}),
    "optimizer": ({"optimizer": adam}, {}),
    "rate": ({"optimizer": faster_sgd}, {}),
    "loss": ({"loss": nn.L1Loss()}, {}),
    "reduction": ({"loss": nn.MSELoss(reduction="sum")}, {}),
}


@pytest.mark.parametrize("change", OTHER_JOBS)
def test_another_job_begins_a_run_of_its_own_and_both_can_be_resumed(tmp_path, change):
    built, called = OTHER_JOBS[change]
    first, _ = counted_fit(estimator(model_dir=tmp_path))
    before = files_in(tmp_path)

    other = estimator(model_dir=tmp_path, **built)
    history, trained = counted_fit(other, **called)
    alone = estimator(**built)
    assert trained == [1, 2]
    assert history == alone.fit(**{"data": DATA, "epochs": 2, **called})
    assert_same_weights(other.get_model(), alone.get_model(), tolerance=0)

    assert counted_fit(estimator(model_dir=tmp_path, **built), epochs=6, **called)[1] == [
        3,
        4,
        5,
        6,
    ]
    assert before.items() <= files_in(tmp_path).items()
    if change != "batch size":  # That may change within a run, so the newer one goes first.
        assert counted_fit(estimator(model_dir=tmp_path)) == (first, [])


def decay(gamma):
    return lambda optimizer, config: torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma)


def scaled_loss(factor):
    def loss(output, target):
        return factor * (output - target).square().mean()

    return loss


class Options:
    def __init__(self, value):
        self.value = value


def linear_filled_with(value):
    model = nn.Linear(4, 1)
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


@pytest.mark.parametrize(
    "keywords",
    [
        lambda value: {"scheduler_creator": decay(value)},
        lambda value: {"loss": scaled_loss(value)},
        lambda value: {"config": {"options": Options(value)}},
        lambda value: {"config": {"pool_token": str(value)}},
        lambda value: {"model": linear_filled_with(value)},
    ],
    ids=["scheduler", "closure", "object", "token", "instance"],
)
def test_a_value_inside_a_part_tells_jobs_apart(tmp_path, keywords):
    for value, epochs in (0.1, [1, 2]), (0.2, [1, 2]), (0.2, []):
        assert counted_fit(estimator(model_dir=tmp_path, **keywords(value)))[1] == epochs


def test_a_run_that_first_trained_on_other_rows_is_another_job(tmp_path):
    earlier = estimator(model_dir=tmp_path)
    earlier.fit(OTHER)
    earlier.fit(DATA)
    assert counted_fit(estimator(model_dir=tmp_path))[1] == [1, 2]


def test_a_resumed_run_gets_its_best_file_back(tmp_path):
    def run(data):
        keep_best = ModelCheckpoint(tmp_path / "best", monitor="train_loss")
        estimator(model_dir=tmp_path).fit(data, 2, callbacks=keep_best, resume=True)
        return (tmp_path / "best.ckpt").read_bytes()

    first = run(DATA)
    second = run(OTHER)
    assert run(DATA) == first != second == run(OTHER)


def test_the_same_rows_in_another_order_on_other_workers_are_the_same_job(tmp_path):
    columns = {"feature_cols": "x", "label_cols": "y"}
    frame = as_pandas(DATA)
    first, _ = counted_fit(estimator(model_dir=tmp_path), frame, **columns)
    with estimator(2, model_dir=tmp_path, seed=None) as again:
        assert counted_fit(again, frame[::-1], **columns) == (first, [])


def test_a_new_password_does_not_make_another_job(tmp_path):
    counted_fit(estimator(model_dir=tmp_path, config={"db_password": "made-up-1"}))
    assert counted_fit(estimator(model_dir=tmp_path, config={"db_password": "made-up-2"}))[1] == []


def test_a_data_creators_run_is_resumed_only_while_it_is_unfinished(tmp_path):
    def creator_of(data):
        rows = torch.utils.data.TensorDataset(*map(torch.as_tensor, data.values()))
        return lambda config, batch_size: rows

    counted_fit(estimator(model_dir=tmp_path), creator_of(DATA))
    assert counted_fit(estimator(model_dir=tmp_path), creator_of(DATA), 3)[1] == [3]
    assert counted_fit(estimator(model_dir=tmp_path), creator_of(OTHER), 3)[1] == [1, 2, 3]


def test_other_loaded_weights_make_another_job(tmp_path):
    folder = tmp_path / "runs"
    for seed, epochs in (1, [1, 2]), (2, [1, 2]), (1, []):
        torch.save(estimator(seed=seed).get_model().state_dict(), tmp_path / "base")
        est = estimator(model_dir=folder)
        est.load(tmp_path / "base")
        assert counted_fit(est)[1] == epochs


def test_yesterdays_model_is_not_given_for_todays_rows_after_load(tmp_path):
    counted_fit(estimator(model_dir=tmp_path))
    est = estimator(model_dir=tmp_path)
    est.load(Estimator.latest_checkpoint(tmp_path))
    with pytest.raises(ValueError, match=r"nothing to resume.*differ: data"):
        counted_fit(est, OTHER)
    assert counted_fit(est, OTHER, 4)[1] == [3, 4]


def test_a_program_of_two_stages_skips_both_when_it_is_run_again(tmp_path):
    for expected in ([1, 2], [3, 4, 5, 6]), ([], []):
        est = estimator(model_dir=tmp_path)
        assert (counted_fit(est)[1], counted_fit(est, OTHER, 6)[1]) == expected
        assert [each["epoch"] for each in est.history] == [1, 2, 3, 4, 5, 6]


def test_a_name_that_another_run_has_taken_since_is_not_pruned(tmp_path):
    first = estimator(model_dir=tmp_path)
    first.fit(DATA, 3)
    for each in tmp_path.iterdir():
        each.unlink()
    estimator(model_dir=tmp_path).fit(OTHER, 3)
    others = files_in(tmp_path)
    first.fit(DATA, 4)
    assert others.items() <= files_in(tmp_path).items()


def overfitting():
    """Return an estimator and its data. The validation loss is lowest in the first fit."""
    x = DATA["x"][:, :1]
    est = estimator(
        model=lambda config: nn.Linear(1, 1),
        optimizer=lambda model, config: torch.optim.SGD(model.parameters(), lr=0.04),
    )
    return est, {"x": x, "y": 3 * x}, {"x": x, "y": x}


@pytest.mark.parametrize("reloaded", [False, True])
def test_a_later_fit_keeps_a_better_best_file(tmp_path, reloaded):
    est, train, validation = overfitting()
    options = {"validation_data": validation}
    options["callbacks"] = ModelCheckpoint(tmp_path / "best", monitor="val_loss")
    best = min(each["val_loss"] for each in est.fit(train, 8, **options))
    if reloaded:
        est = overfitting()[0]
        est.load(tmp_path / "last.ckpt")
    assert min(each["val_loss"] for each in est.fit(train, 4, **options)) > best
    est.load(tmp_path / "best.ckpt")
    assert est.evaluate(validation)["val_loss"] == pytest.approx(best)


def test_scores_on_other_validation_rows_are_not_compared(tmp_path):
    est, train, validation = overfitting()
    keep_best = ModelCheckpoint(tmp_path / "best", monitor="val_loss")
    est.fit(train, 8, validation_data=validation, callbacks=keep_best)
    harder = {"x": validation["x"], "y": -validation["y"]}
    history = est.fit(train, 2, validation_data=harder, callbacks=keep_best)
    est.load(tmp_path / "best.ckpt")
    assert est.evaluate(harder)["val_loss"] == pytest.approx(history[0]["val_loss"])


def test_a_callback_moves_another_runs_files_aside(tmp_path):
    estimator().fit(DATA, 2, callbacks=ModelCheckpoint(tmp_path / "m-{epoch}"))
    before = files_in(tmp_path)
    second = estimator()
    second.fit(OTHER, 3, callbacks=ModelCheckpoint(tmp_path / "m-{epoch}", keep=1))
    assert sorted(os.listdir(tmp_path)) == ["earlier-runs", "last.ckpt", "m-epoch=3.ckpt"]
    assert set(files_in(tmp_path / "earlier-runs").values()) == set(before.values())
    with warnings.catch_warnings(action="error"):
        (reader := estimator()).load(tmp_path / "last.ckpt")
    assert_same_weights(reader.get_model(), second.get_model(), tolerance=0)
