"""Every argument takes effect or raises."""

import logging
import os
import shutil
import warnings

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from orca._driver import construction
from orca.errors import WorkerError
from orca.learn.metrics import MAE
from orca.learn.pytorch import PyTorchRayEstimator, TrainingOperator
from tests.support import (
    adam,
    assert_same_weights,
    estimator,
    in_batches,
    mlp,
    on_workers,
    predictions,
    regression,
    sgd,
    train_plainly,
)

DATA = regression(24)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": {"batch_size": 4}}, r"fit\(data, batch_size"),
        ({"backend": "horovod"}, "Use the default backend"),
        ({"backend": "lokal"}, "backend must be one of"),
        ({"workers_per_node": 0}, "workers_per_node"),
        ({"precision": "8"}, "precision"),
        ({"scheduler_step_freq": "step"}, "scheduler_step_freq"),
        ({"accumulate_steps": 0}, "accumulate_steps"),
        ({"seed": 1.5}, "seed"),
        ({"ddp_options": {"find_unused": True}}, "ddp_options"),
        ({"dtypes": {"x": "float32"}}, "torch.float32"),
        ({"handle_invalid": "drop"}, "handle_invalid"),
        ({"worker_memory": "lots"}, "worker_memory"),
        ({"model": None}, "Pass a model"),
        ({"optimizer": torch.optim.Adam}, "is a class"),
        ({"optimizer": sgd(mlp())}, "over the parameters"),
        ({"training_operator_cls": dict}, "subclass of TrainingOperator"),
        ({"learning_rate": 0.1}, "learning_rate"),
    ],
)
def test_a_wrong_keyword_is_refused_at_construction(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimator(**options)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DATA, {"epochs": 0}, "epochs"),
        (DATA, {"batch_size": 2.0}, "batch_size"),
        (DATA, {"resume": True}, "model_dir"),
        (DATA, {"feature_cols": [1.5]}, "takes column names"),
        ([1, 2], {}, "data must be"),
        (None, {}, "register_data"),
        (lambda config: [], {"feature_cols": "x"}, "no effect"),
        ({"x": DATA["x"], "y": DATA["y"][:3]}, {}, "x has 24, y has 3"),
    ],
)
def test_a_wrong_argument_of_fit_is_refused(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimator().fit(data, **options)


def test_old_spellings_warn():
    construction._warn_of_batch_size.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            estimator(backend="ray")
        estimator(sync_stats=False)
    assert [("was a total" in str(w.message), "sync_stats" in str(w.message)) for w in caught] == [
        (True, False),
        (False, True),
    ]


def test_instances_are_copied_and_an_optimizer_instance_keeps_its_settings(workers):
    model = mlp()
    expected, _ = train_plainly(model, in_batches(DATA, 24) * 2)
    untouched = train_plainly(model, [])[0]
    est = estimator(workers, model=model, optimizer=sgd(model))
    est.fit(DATA, epochs=2)
    assert_same_weights(est.get_model(), expected)
    assert_same_weights(model, untouched, tolerance=0)
    assert type(est.get_model()) is nn.Sequential and est.get_model() is not est.get_model()


@pytest.mark.variants
def test_config_info_and_the_hook_reach_the_workers(workers, monkeypatch):
    class Reports(TrainingOperator):
        def train_batch(self, batch, batch_info):
            return {**super().train_batch(batch, batch_info), "info": batch_info}

    monkeypatch.setenv("ORCA_TEST_HOOK", "")
    est = PyTorchRayEstimator(
        model_creator=lambda config: nn.Linear(config["inputs"], int(os.environ["ORCA_TEST_HOOK"])),
        optimizer_creator=sgd,
        loss_creator=nn.MSELoss,
        config={"inputs": 4},
        initialization_hook=lambda: os.environ.update(ORCA_TEST_HOOK="1"),
        training_operator_cls=Reports,
        **({"backend": "local"} if workers == 1 else {"num_workers": 2}),
    )
    history = est.fit(DATA, epochs=2, batch_size=12 // workers, info={"tag": "a"})
    assert history[1]["info"] == {"tag": "a", "batch_idx": 1, "global_step": 3}
    assert est.num_workers == workers


def test_results_by_worker_and_profiles(workers):
    est = estimator(workers, metrics=MAE())
    (entry,) = history = est.fit(DATA, profile=True, reduce_results=False, validation_data=DATA)
    assert [each["num_samples"] for each in entry] == [24 // workers] * workers
    assert list(history.to_pandas()["rank"]) == list(range(workers))
    assert {"val_loss", "val_mae", "val_num_samples"} < set(entry[0])
    timers = ["train_epoch", "fwd", "grad", "apply", "data_wait"]
    assert all(entry[0]["profile"][f"mean_{name}_s"] > 0 for name in timers)
    whole = est.evaluate(DATA, profile=True)
    assert set(whole["profile"]) >= {"mean_validation_s", "mean_eval_fwd_s", "data_move_s"}
    parts = est.evaluate(DATA, reduce_results=False)
    assert sum(each["MAE"] for each in parts) / workers == pytest.approx(whole["MAE"])
    assert est.predict(DATA, profile=True).profile["mean_pred_fwd_s"] > 0


def test_max_steps_and_num_steps(workers):
    est = estimator(workers)
    history = est.fit(DATA, epochs=9, batch_size=8 // workers, max_steps=4)
    assert [(each["batch_count"], each["num_samples"]) for each in history] == [(3, 24), (1, 8)]
    assert est.evaluate(DATA, batch_size=2, num_steps=3)["num_samples"] == 6 * workers


@pytest.mark.parametrize(("frequency", "steps"), [("batch", 4), ("epoch", 2), ("manual", 0)])
def test_schedulers_step_with_the_optimizer(frequency, steps):
    est = estimator(
        scheduler_creator=lambda optimizer, config: lr_scheduler.ExponentialLR(optimizer, 0.5),
        scheduler_step_freq=frequency,
        accumulate_steps=2,
    )
    est.fit(DATA, epochs=2, batch_size=8)
    assert est.get_state_dict()["optimizers"][0]["param_groups"][0]["lr"] == 0.05 * 0.5**steps


def test_reduce_on_plateau_follows_the_validation_loss_on_every_rank(workers):
    est = estimator(
        workers,
        scheduler_creator=lambda o, c: lr_scheduler.ReduceLROnPlateau(
            o, patience=0, threshold=0.99
        ),
    )
    with pytest.raises(WorkerError, match="validation_data"):
        est.fit(DATA)
    history = est.fit(DATA, epochs=3, validation_data=DATA)
    found = on_workers(est, lambda op: (op.scheduler.best, op.optimizer.param_groups[0]["lr"]))
    assert found == [(history[0]["val_loss"], pytest.approx(0.0005))] * workers


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, True),
        ({"fuse_optimizer": False}, None),
        ({"optimizer": lambda m, c: torch.optim.Adam(m.parameters(), 0.01, foreach=True)}, None),
    ],
)
def test_optimizers_are_fused_unless_the_user_chose(options, fused):
    est = estimator(**{"optimizer": adam, **options})
    expected, _ = train_plainly(est.get_model(), in_batches(DATA, 24) * 3, optimizer=adam)
    est.fit(DATA, epochs=3)
    assert on_workers(est, lambda op: op.optimizer.param_groups[0]["fused"]) == [fused]
    assert_same_weights(est.get_model(), expected)


@pytest.mark.variants
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("16", torch.float16)])
def test_mixed_precision_on_the_cpu(workers, precision, dtype):
    class Checks(nn.Linear):
        def forward(self, x):
            output = super().forward(x)
            assert output.dtype == dtype
            return output

    est = estimator(workers, model=lambda c: Checks(4, 1), precision=precision, max_grad_norm=5)
    history = est.fit(DATA, epochs=30, batch_size=4)
    assert history[-1]["train_loss"] < 0.02
    assert predictions(est.predict(DATA)).dtype == "float32"
    assert est.get_model().weight.dtype == torch.float32
    assert bool(est.get_state_dict()["scaler"]) == (precision == "16")


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_compiled_model_gives_the_same(workers):
    class Checks(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.compiler.is_compiling()

    est = estimator(workers, model=lambda config: Checks(4, 1), compile=True)
    plain = nn.Linear(4, 1)
    plain.load_state_dict(est.get_model().state_dict())
    est.fit(DATA, epochs=2)
    assert_same_weights(est.get_model(), train_plainly(plain, in_batches(DATA, 24) * 2)[0])


def test_the_local_backend_leaves_the_callers_random_streams_alone():
    before = torch.get_rng_state()
    estimator().fit(DATA)
    assert torch.equal(torch.get_rng_state(), before)


def test_prints_and_logs_reach_the_driver_with_their_rank(backend, capsys):
    def model(config):
        print("building")
        logging.getLogger("mine").info("a detail")
        return mlp()

    estimator(2, backend=backend, model=model, log_level="info").fit(DATA)
    output = capsys.readouterr()
    assert sorted(output.out.splitlines()) == ["[rank 0] building", "[rank 1] building"]
    assert "[rank 1] INFO mine: a detail" in output.err
    estimator(2, backend=backend, model=model).fit(DATA)
    assert "a detail" not in capsys.readouterr().err
    estimator(2, backend=backend, model=model, log_to_driver=False).fit(DATA)
    assert capsys.readouterr().out == ""


def test_a_bar_or_else_one_line_an_epoch(capsys, caplog):
    estimator(use_tqdm=True).fit(DATA, epochs=2, validation_data=DATA)
    last = capsys.readouterr().err.split("\r")[-1]
    assert all(part in last for part in ("epoch 2/2: 100%", "rows/s", "loss", "val_loss", "<00:00"))
    assert not caplog.messages
    estimator().fit(DATA, epochs=2)
    assert [line[:21] for line in caplog.messages] == [f"Epoch {n}/2: train_loss" for n in (1, 2)]
    assert "\r" not in capsys.readouterr().err


def test_the_plot_draws_each_statistic():
    import matplotlib

    matplotlib.use("agg")
    history = estimator(metrics=MAE()).fit(DATA, epochs=3, validation_data=DATA)
    lines = {line.get_label(): line for axes in history.plot().axes for line in axes.lines}
    assert list(lines) == ["train_loss", "val_loss", "val_mae", "lr"]
    assert list(lines["val_mae"].get_ydata()) == list(history.to_pandas()["val_mae"])
