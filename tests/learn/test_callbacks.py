import os

import fsspec
import numpy as np
import pytest
import torch

from orca.errors import WorkerError
from orca.learn.metrics import MAE
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import (
    Callback,
    EarlyStopping,
    MLflowCallback,
    ModelCheckpoint,
    TensorBoardCallback,
)
from orca.learn.pytorch.callbacks._base import HOOKS
from tests.support import assert_replicas_equal, estimator, on_workers, predictions, regression

DATA = regression(16)
# Training on DATA makes the loss on this ever worse.
OPPOSITE = {"x": DATA["x"], "y": -DATA["y"]}


def test_hooks_run_in_order():
    calls = []
    noting = type("Noting", (Callback,), {h: lambda s, r, h=h: calls.append(h) for h in HOOKS})()
    est = estimator()

    def around(name, *inner):
        return [f"before_{name}", *inner, f"after_{name}"]

    validation = around("val_epoch", *around("val_iter"))
    est.fit(DATA, validation_data=DATA, callbacks=[noting])
    est.evaluate(DATA, callbacks=[noting])
    est.predict(DATA, callbacks=noting)
    assert calls == [
        *around("run", *around("train_epoch", *around("train_iter"), *validation)),
        *around("run", *validation),
        *around("run", *around("pred_epoch", *around("pred_iter"))),
    ]


def test_the_runner_and_the_general_hooks(workers):
    class Checks(Callback):
        def before_iter(self, runner):
            runner.batch = (runner.batch[0], runner.batch[1] * 0)

        def after_iter(self, runner):
            assert not runner.target.any()
            assert runner.loss.item() == pytest.approx(runner.output.square().mean().item())

        def after_epoch(self, runner):
            counts = runner.epochs, runner.num_epochs, runner.global_step, runner.batch_idx
            runner.epoch_stats["seen"] = [*counts, runner.size, runner.epoch_stats["num_samples"]]
            assert runner.model[0].weight is runner.optimizer.param_groups[0]["params"][0]
            assert runner.config == {"k": 1} and runner.scheduler is None

    history = estimator(workers, config={"k": 1}).fit(DATA, 2, 8 // workers, callbacks=[Checks()])
    assert history[1]["seen"] == [2, 2, 4, 1, workers, 16]


def test_prediction_hooks_may_replace_the_output(workers):
    class Zero(Callback):
        def after_pred_iter(self, runner):
            runner.output = runner.output * 0

    assert not predictions(estimator(workers).predict(DATA, 4, callbacks=[Zero()])).any()


def test_stop_on_one_rank_ends_all():
    class Stop(Callback):
        def after_train_iter(self, runner):
            runner.stop = runner.rank == 1 and runner.global_step == 6

    est = estimator(2)
    assert [each["batch_count"] for each in est.fit(DATA, 9, 2, callbacks=[Stop()])] == [4, 2]
    assert_replicas_equal(est)
    assert len(est.fit(DATA, 2)) == 2


@pytest.mark.parametrize(
    ("name", "hook"),
    [("on_epoch_end", "after_train_epoch"), ("on_test_batch_begin", "before_val_iter")],
)
def test_a_hook_of_another_library_names_the_right_one(name, hook):
    with pytest.raises(TypeError, match=hook):
        estimator().fit(DATA, callbacks=[type("Mine", (Callback,), {name: lambda self: None})()])


@pytest.mark.parametrize("monitor", ["val_loss", "val_mae"])
def test_early_stopping_ends_all_ranks_and_restores_the_best_weights(workers, monitor):
    est = estimator(workers, metrics=MAE())
    history = est.fit(DATA, 20, validation_data=OPPOSITE, callbacks=[EarlyStopping(monitor, 2)])
    values = [each[monitor] for each in history]
    assert len(values) == np.argmin(values) + 3 < 20
    assert on_workers(est, lambda operator: operator.global_step) == [len(values)] * workers
    for _ in range(2):  # On the workers, and in the driver's snapshot.
        result = est.evaluate(OPPOSITE)
        assert result["val_loss" if monitor == "val_loss" else "MAE"] == pytest.approx(min(values))
        est.shutdown()


class Shifted(torch.nn.Linear):
    def __init__(self, size):
        super().__init__(4, 1)
        self.early, self.late, self.rank = 0.0, 0.0, None
        self.register_buffer("table", torch.zeros(size), persistent=False)

    def forward(self, x):
        return super().forward(x) + self.early + self.late + self.table[0]


class Shifts(Callback):
    """Only ``early`` has changed by the first epoch, which is the best."""

    def before_train_epoch(self, runner):
        model = getattr(runner.model, "module", runner.model)
        model.early, model.rank = model.early + 0.1, runner.rank
        if model.early > 0.1:
            model.late += 30
            model.table += 30


def test_early_stopping_also_restores_what_no_state_dict_holds(workers):
    callbacks = [Shifts(), EarlyStopping(patience=2)]
    with estimator(workers, model=Shifted(1)) as est:
        history = est.fit(DATA, 9, validation_data=DATA, callbacks=callbacks)
        assert len(history) == 3
        ranks = on_workers(est, lambda op: getattr(op.model, "module", op.model).rank)
        assert ranks == list(range(workers))
        for _ in range(2):  # On the workers, and in the driver's snapshot.
            assert est.evaluate(DATA)["val_loss"] == pytest.approx(history[0]["val_loss"])
            est.shutdown()
    with pytest.warns(UserWarning, match="table first changed after the best epoch"):
        estimator(model=Shifted(9000)).fit(DATA, 9, validation_data=DATA, callbacks=callbacks)


def test_early_stopping_options():
    def run(**options):
        est = estimator()
        history = est.fit(DATA, 6, validation_data=OPPOSITE, callbacks=[EarlyStopping(**options)])
        return len(history), est.evaluate(OPPOSITE)["val_loss"] == history[-1]["val_loss"]

    assert run(mode="max") == (6, True)
    assert run(mode="max", min_delta=100, patience=1) == (2, False)
    assert run(restore_best=False) == (4, True)
    with pytest.raises(WorkerError, match="Did you mean 'val_loss'"):
        run(monitor="val_los")
    with pytest.raises(WorkerError, match="which way 'batch_count'"):
        run(monitor="batch_count")


@pytest.mark.variants
@pytest.mark.parametrize(
    ("name", "options", "files"),
    [
        ("m-{epoch}", {}, ["m-epoch=1", "m-epoch=2", "m-epoch=3", "m-epoch=4"]),
        ("m-{epoch}", {"interval": 2}, ["m-epoch=2", "m-epoch=4"]),
        ("m-{iter}", {"by_epoch": False, "interval": 3}, ["m-iter=3", "m-iter=6"]),
        ("m-{epoch}", {"keep": 2}, ["m-epoch=3", "m-epoch=4"]),
        ("m-{epoch}", {"monitor": "val_loss", "keep": 2}, ["m-epoch=1", "m-epoch=2"]),
        ("m-{epoch}", {"monitor": "val_loss", "mode": "max", "keep": 1}, ["m-epoch=4"]),
    ],
)
def test_model_checkpoint_files(workers, tmp_path, name, options, files):
    callback = ModelCheckpoint(tmp_path / name, **options)
    slow = lambda model, config: torch.optim.SGD(model.parameters(), 0.02)  # noqa: E731
    est = estimator(workers, optimizer=slow)
    est.fit(DATA, 4, 8 // workers, validation_data=OPPOSITE, callbacks=[callback])
    assert sorted(os.listdir(tmp_path)) == [f"{each}.ckpt" for each in ["last", *files]]
    assert Estimator.latest_checkpoint(tmp_path) == str(tmp_path / "last.ckpt")
    saved = torch.load(tmp_path / f"{files[0]}.ckpt", weights_only=True)
    assert saved["epoch" if "epoch" in name else "global_step"] == int(files[0][-1])


def test_a_checkpoint_of_the_weights_only(tmp_path):
    estimator().fit(DATA, callbacks=[ModelCheckpoint(tmp_path / "m", save_weights_only=True)])
    assert torch.load(tmp_path / "m.ckpt", weights_only=True)["optimizers"] == []
    assert estimator().load(tmp_path / "m.ckpt") is None


@pytest.mark.parametrize("remote", [False, True])
def test_tensorboard_reads_back_what_was_written(workers, tmp_path, remote):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = f"memory://{tmp_path.name}" if remote else tmp_path
    callback = TensorBoardCallback(folder, "batch")
    history = estimator(workers).fit(
        DATA, 2, 8 // workers, validation_data=DATA, callbacks=callback
    )
    if remote:
        for name, content in fsspec.filesystem("memory").cat(f"{folder}/*").items():
            (tmp_path / name.rpartition("/")[2]).write_bytes(content)
    events = EventAccumulator(str(tmp_path)).Reload()
    found = [(each.step, each.value) for each in events.Scalars("val_loss")]
    assert found == [(each["epoch"], pytest.approx(each["val_loss"])) for each in history]
    assert [each.step for each in events.Scalars("batch_loss")] == [1, 2, 3, 4]


def test_mlflow_logs_into_the_active_run_or_a_new_one(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    import mlflow

    est = estimator(2)
    with mlflow.start_run() as run:
        history = est.fit(DATA, 2, callbacks=[MLflowCallback()])
        assert mlflow.active_run().info.run_id == run.info.run_id
    logged = mlflow.MlflowClient().get_metric_history(run.info.run_id, "train_loss")
    assert [(each.step, each.value) for each in logged] == [
        (h["epoch"], h["train_loss"]) for h in history
    ]
    result = est.evaluate(DATA, callbacks=[MLflowCallback()])
    own = mlflow.last_active_run()
    assert own.info.run_id != run.info.run_id and own.info.status == "FINISHED"
    assert own.data.metrics["evaluate/val_loss"] == result["val_loss"]
