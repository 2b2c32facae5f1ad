import errno
import os
import pathlib
import warnings

import fsspec
import numpy as np
import pytest
import torch
from torch import nn

from orca.errors import CheckpointError, WorkerError
from orca.learn.pytorch import Estimator, TrainingOperator
from orca.learn.pytorch.callbacks import Callback
from tests.support import (
    COLUMNS,
    ROOT,
    adam,
    as_pandas,
    assert_same_weights,
    classifier,
    estimator,
    mlp,
    on_workers,
    predictions,
    regression,
)

DATA = regression(20)
TABLE = as_pandas(DATA)


class Counts(TrainingOperator):
    def setup(self, config):
        self.counts = np.zeros(2, np.int16)

    def train_epoch(self, iterator, info):
        self.counts += 1
        return super().train_epoch(iterator, info)

    def state_dict(self):
        return {"counts": self.counts, "total": self.counts.sum()}

    def load_state_dict(self, state):
        self.counts = state["counts"]


def full(workers=1, **options):
    schedule = lambda optimizer, config: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)  # noqa: E731
    parts = {"optimizer": adam, "scheduler_creator": schedule, "training_operator_cls": Counts}
    return estimator(workers, **(parts | options))


def test_training_goes_on_from_a_file_on_another_number_of_workers(workers, tmp_path):
    first = full(workers)
    first.fit(TABLE, epochs=2, **COLUMNS)
    assert first.save(tmp_path / "a" / "m.ckpt") == tmp_path / "a" / "m.ckpt"
    saved = torch.load(tmp_path / "a" / "m.ckpt", weights_only=True)
    assert (saved["format_version"], saved["epoch"]) == (3, 2)
    assert [len(saved[key]) for key in ("models", "optimizers", "schedulers")] == [1, 1, 1]
    assert saved.keys() == first.get_state_dict().keys()
    second = full(seed=5)
    second.load_checkpoint(model_path=tmp_path / "a" / "m.ckpt")
    for est in (first, second):
        assert est.fit(TABLE)[0]["epoch"] == 3  # With the saved columns.
    assert_same_weights(first.get_model(), second.get_model())
    assert on_workers(second, lambda operator: operator.counts.tolist()) == [[3, 3]]
    first.load(tmp_path / "a" / "m.ckpt")  # Its workers are running.
    first.fit(TABLE)
    assert_same_weights(first.get_model(), second.get_model())


def test_loading_and_saving_need_no_workers_and_no_optimizer(tmp_path):
    trained = full()
    trained.fit(DATA)
    scorer = estimator(512, optimizer=None, seed=None)
    scorer.load(trained.save(tmp_path / "m"))
    assert_same_weights(scorer.get_model(), trained.get_model(), tolerance=0)
    assert torch.load(scorer.save(tmp_path / "n"), weights_only=True)["optimizers"] == []


def test_the_column_settings_become_the_defaults(tmp_path):
    gappy = TABLE.assign(x=[None, *TABLE.x[1:]])
    est = estimator(handle_invalid={"x": 0})
    est.fit(gappy, **COLUMNS)
    other = estimator()
    other.load(est.save(tmp_path / "m"))
    assert other.evaluate(gappy) == est.evaluate(gappy)
    stack = lambda columns: torch.tensor(columns["x"])  # noqa: E731
    with pytest.raises(CheckpointError, match="Pass the same preprocess"):
        other.load(estimator(preprocess=stack).save(tmp_path / "n"))


def test_files_of_bigdl_orca_and_bare_state_dicts(tmp_path):
    model = mlp()
    orcas = {
        "epoch": 4,
        "operator": None,
        "models": [model.state_dict()],
        "optimizers": [adam(model).state_dict()],
    }
    wrapped = {f"module.{key}": value for key, value in model.state_dict().items()}
    for content, epoch in (orcas, 5), (model.state_dict(), 1), (wrapped, 1):
        torch.save(content, tmp_path / "m")
        est = estimator(optimizer=adam)
        est.load(tmp_path / "m")
        assert_same_weights(est.get_model(), model, tolerance=0)
        assert est.fit(DATA)[0]["epoch"] == epoch


def test_a_checkpoint_of_format_version_1_opens_whole(tmp_path):
    path = ROOT / "tests" / "formats" / "checkpoint-v1.ckpt"
    est = full()
    est.load(path)
    saved, now = torch.load(path, weights_only=True), est.get_state_dict()
    torch.testing.assert_close(now["models"], saved["models"], atol=0, rtol=0)
    torch.testing.assert_close(now["optimizers"][0]["state"], saved["optimizers"][0]["state"])
    assert now["schedulers"][0]["last_epoch"] == 2 and now["operator"]["counts"].tolist() == [2, 2]
    assert est.evaluate(TABLE)["val_loss"] == pytest.approx(saved["history"][-1]["val_loss"], 1e-5)
    (tmp_path / "checkpoint-000001.ckpt").write_bytes(path.read_bytes())
    history = full(model_dir=tmp_path).fit(TABLE, 3, resume=True, validation_data=TABLE, **COLUMNS)
    assert history[:2] == saved["history"] and history[2]["epoch"] == 3


def test_a_checkpoint_of_format_version_2_opens_whole(tmp_path):
    """It was taken within the second of two epochs."""
    path = ROOT / "tests" / "formats" / "checkpoint-v2.ckpt"
    est, saved = estimator(optimizer=adam), torch.load(path, weights_only=True)
    est.load(path)
    now = est.get_state_dict()
    torch.testing.assert_close(now["models"], saved["models"], atol=0, rtol=0)
    assert saved["format_version"] == 2 and now["schema"] == saved["schema"]
    assert est.describe()["columns"].tolist() == [["x"], ["y"], []]
    (tmp_path / "checkpoint-000001.ckpt").write_bytes(path.read_bytes())
    arguments = {"epochs": 2, "batch_size": 8, **COLUMNS}
    resumed, calm = estimator(optimizer=adam, model_dir=tmp_path), estimator(optimizer=adam)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # The epoch must not start from its beginning.
        history = resumed.fit(TABLE, resume=True, **arguments)
    assert history[1] == pytest.approx(calm.fit(TABLE, **arguments)[1], 1e-4)
    assert_same_weights(resumed.get_model(), calm.get_model(), 1e-4)


def test_a_checkpoint_of_format_version_3_opens_whole():
    path = ROOT / "tests" / "formats" / "checkpoint-v3.ckpt"
    saved = torch.load(path, weights_only=True)
    est = full()
    est.load(path)
    now = est.get_state_dict()
    assert saved["format_version"] == 3
    torch.testing.assert_close(now["models"], saved["models"], atol=0, rtol=0)
    torch.testing.assert_close(now["optimizers"][0]["state"], saved["optimizers"][0]["state"])
    assert now["operator"]["counts"].tolist() == [2, 2]
    assert est.evaluate(TABLE)["val_loss"] == pytest.approx(saved["history"][-1]["val_loss"], 1e-5)
    assert est.fit(TABLE, **COLUMNS)[0]["epoch"] == 3


class RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return pathlib.Path.touch, (self.marker,)


def test_a_bad_file_is_refused_and_changes_nothing(tmp_path):
    est = estimator(optimizer=adam)
    est.fit(DATA)
    before, good = est.get_model(), estimator(seed=1).save(tmp_path / "sgd").read_bytes()
    weights = estimator(seed=1).get_model()[0].weight.detach().numpy().tobytes()
    (tmp_path / "truncated").write_bytes(good[: len(good) // 2])
    (tmp_path / "damaged").write_bytes(good.replace(weights, weights[::-1]))
    (tmp_path / "text").write_text("hello")
    torch.save({"weights": [1]}, tmp_path / "foreign")
    torch.save({"models": [RunsCode(tmp_path / "ran")]}, tmp_path / "code")
    torch.save({"models": [], "format_version": 99}, tmp_path / "newer")
    estimator(model=classifier, optimizer=adam).save(tmp_path / "shape")
    for name in [*os.listdir(tmp_path), "missing", ""]:
        with pytest.raises(CheckpointError, match=str(tmp_path / name)):
            est.load(tmp_path / name)
        assert_same_weights(est.get_model(), before, tolerance=0)
    assert not (tmp_path / "ran").exists()
    assert est.fit(DATA)[0]["epoch"] == 2


def test_a_failed_save_leaves_the_previous_file(tmp_path, monkeypatch):
    def fail(code):
        def call(*arguments):
            raise OSError(code, os.strerror(code))

        return call

    before = estimator().save(tmp_path / "m").read_bytes()
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="No space"):
        patch.setattr(os, "fsync", fail(errno.ENOSPC))
        estimator(seed=1).save(tmp_path / "m")
    odd = type("Odd", (TrainingOperator,), {"state_dict": lambda self: {"f": print}})
    with pytest.raises(CheckpointError, match=r"\['operator'\]\['f'\]"):
        estimator(training_operator_cls=odd).save(tmp_path / "m")
    assert os.listdir(tmp_path) == ["m"] and (tmp_path / "m").read_bytes() == before
    monkeypatch.setattr(os, "replace", fail(errno.ENOTSUP))  # As on a mount that cannot rename.
    assert estimator(seed=1).save(tmp_path / "m").read_bytes() != before
    assert os.listdir(tmp_path) == ["m"]


@pytest.mark.variants
def test_save_load_and_model_dir_on_s3(s3):
    whole = full(2)
    expected = whole.fit(DATA, epochs=6)
    full(2, model_dir=f"{s3}/run").fit(DATA, epochs=5)
    files = fsspec.filesystem("s3")
    assert len(files.ls(f"{s3}/run", refresh=True)) == 3
    assert Estimator.latest_checkpoint(f"{s3}/run") == f"{s3}/run/checkpoint-000005.ckpt"
    files.pipe_file(f"{s3}/run/checkpoint-000005.ckpt", b"PK torn")
    assert Estimator.latest_checkpoint(f"{s3}/run") == f"{s3}/run/checkpoint-000004.ckpt"
    resumed = full(2, model_dir=f"{s3}/run")
    with pytest.warns(UserWarning, match="epoch 5 starts from its beginning"):
        assert resumed.fit(DATA, epochs=6, resume=True) == expected
    other = full()
    other.load(resumed.save(f"{s3}/final.ckpt"))
    assert_same_weights(other.get_model(), whole.get_model(), tolerance=0)
    with pytest.raises(CheckpointError, match="no whole"):
        Estimator.latest_checkpoint(f"{s3}/nothing")


def test_a_nan_loss_stops_with_its_step_and_leaves_the_last_good_checkpoint(workers, tmp_path):
    class Poison(Callback):
        def before_train_iter(self, runner):
            if runner.global_step == 3 and runner.rank == runner.size - 1:
                runner.batch[0].fill_(float("nan"))

    est = estimator(workers, model_dir=tmp_path)
    with pytest.raises(WorkerError, match=r"nan at step 4 \(epoch 2\)"):
        est.fit(DATA, epochs=3, batch_size=10 // workers, callbacks=[Poison()])
    assert torch.load(Estimator.latest_checkpoint(tmp_path), weights_only=True)["epoch"] == 1
    assert np.isfinite(predictions(est.predict(DATA))).all()


def test_nan_weights_are_never_saved(tmp_path):
    est = estimator(
        model=nn.Linear(4, 1), loss=lambda o, t: (o * 0).sqrt().mean(), model_dir=tmp_path
    )
    with pytest.raises(WorkerError, match="weights became NaN"):
        est.fit(DATA)
    assert not os.listdir(tmp_path)
