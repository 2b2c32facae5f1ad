"""Each trial is an ordinary fit, and a search survives what happens to its trials."""

import _thread
import os
import shutil
import signal

import numpy as np
import optuna
import pandas as pd
import psutil
import pytest
import torch
from sklearn import metrics as theirs
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from orca.automl import AutoEstimator, hp
from orca.errors import WorkerError
from orca.learn.metrics import AUC
from orca.learn.pytorch.callbacks import Callback, DriverCallback, MLflowCallback
from orca.table import TableEncoder, TableNet
from tests.search.test_cache import WIDE, counted
from tests.support import ROOT, assert_same_weights, estimator, noisy_mlp, regression, wait_until
from tests.table.tables import SMALL, customers, table_estimator

DATA, HELD = regression(64), regression(32, 1)
RATES = {"lr": hp.loguniform(0.01, 0.1)}


@pytest.fixture(autouse=True)
def one_thread():
    """As a trial's worker has. With more, torch adds up in another order."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def sgd(model, config):
    return torch.optim.SGD(model.parameters(), config["lr"])


def search(**options):
    usual = {"model": noisy_mlp, "optimizer": "SGD", "loss": "MSELoss", "backend": "local"}
    return AutoEstimator.from_torch(
        **usual | {"seed": 0, "num_workers": 2, "device": "cpu"} | options
    )


def alone(trial, workers=1, **options):
    return estimator(
        workers, **{"model": noisy_mlp, "optimizer": sgd, "config": {"lr": trial.lr}} | options
    )


class Leaks(Callback):
    def before_run(self, runner):
        assert not hasattr(self, "seen") and torch.get_default_dtype() == torch.float32
        assert "LEAKED" not in os.environ
        self.seen = True

    def after_run(self, runner):
        torch.set_default_dtype(torch.float64)
        os.environ["LEAKED"] = "1"


@pytest.mark.variants
@pytest.mark.parametrize("each", [1, 2])
def test_a_trial_is_a_plain_fit_and_the_best_has_its_best_epoch(each):
    found = search(workers_per_trial=each, num_workers=2 * each)
    space = {"lr": hp.grid_search([0.02, 0.08]), "batch_size": hp.choice([4, 8]), "same": 1}
    found.fit(DATA, 4, 0.25, "mae", n_sampling=2, search_space=space, callbacks=Leaks())
    trials = found.get_trials()
    assert sorted(trials.lr) == [0.02, 0.02, 0.08, 0.08] and set(trials.state) == {"complete"}
    best = trials.loc[trials.score.idxmin()]
    assert found.get_best_config() == {"lr": best.lr, "batch_size": best.batch_size, "same": 1}
    for trial in trials.drop_duplicates(["lr", "batch_size"]).itertuples():
        weights, plain = (
            [],
            alone(trial, each, metrics=found.get_best_estimator()._driver.state.recipe.metrics),
        )
        keep = DriverCallback(lambda _: weights.append(plain.get_model()))  # noqa: B023
        history = plain.fit(DATA, 4, trial.batch_size, validation_data=0.25, callbacks=keep)
        scores = [epoch["val_mae"] for epoch in history]
        assert min(scores) == trial.score
        if trial.score == best.score:
            assert_same_weights(found.get_best_model(), weights[np.argmin(scores)], tolerance=0)
    assert found.study.best_value == best.score and len(found.plot().axes) == 3


class Meets(Callback):
    """Waits until another trial runs too, and notes the memory that its rows lie in."""

    def __init__(self, folder):
        self.folder = folder

    def before_run(self, runner):
        with open("/proc/self/maps") as maps:
            # conda's Python has no memfd, and maps a deleted file instead.
            name = "memfd:orca-rows" if hasattr(os, "memfd_create") else "(deleted)"
            files = {each.split()[4] for each in maps if name in each and " r--s " in each}
        (self.folder / f"{os.getpid()}.pid").write_text(" ".join(sorted(files)))
        wait_until(lambda: len(list(self.folder.glob("*.pid"))) > 1, 100)


def test_trials_run_side_by_side_on_rows_that_are_encoded_and_held_once(backend, tmp_path):
    raw, usual = customers(), {"task": "classification", "encoder": TableEncoder(), "config": SMALL}
    found = search(model=TableNet, optimizer=None, loss=None, backend=backend, **usual)
    found.fit(
        raw,
        2,
        0.3,
        "auc",
        n_sampling=3,
        search_space=RATES,
        label_cols="churned",
        callbacks=Meets(tmp_path),
    )
    first, second = (each.read_text() for each in tmp_path.glob("*.pid"))
    assert first and first == second
    plain = table_estimator(config=SMALL | found.get_best_config(), metrics=AUC())
    history = plain.fit(raw, 2, label_cols="churned", validation_data=0.3)
    assert max(each["val_auc"] for each in history) == pytest.approx(found.get_trials().score.max())
    best = found.get_best_estimator()
    assert best.classes == ["no", "yes"] and len(best.predict(raw[:5])) == 5
    best.shutdown()


@pytest.mark.parametrize("kind", ["torch_distributed", "spark"])
def test_spark_runs_once_for_a_search(kind, spark):
    df, count = counted(spark)
    found = search(backend=kind, num_workers=None if kind == "spark" else 2)
    found.fit(df, 2, 0.2, n_sampling=3, search_space=RATES, **WIDE)
    assert count.value == 200
    trial = next(found.get_trials().itertuples())
    assert trial.score == min(
        e["val_loss"] for e in alone(trial).fit(df, 2, validation_data=0.2, **WIDE)
    )


class Disturbs(Callback):
    def __init__(self, folder):
        self.folder = folder

    def after_train_epoch(self, runner):
        if runner.config["fate"] == "raise":
            raise KeyError("mine")
        if runner.config["fate"] == "die" and runner.epochs == 2 and not os.listdir(self.folder):
            (self.folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_trial_fails_alone_and_a_lost_worker_costs_no_trial(tmp_path):
    space = {"fate": hp.grid_search(["raise", "diverge", "die", "live"])}
    space["lr"] = hp.sample_from(lambda spec: 1e9 if spec.config.fate == "diverge" else 0.05)
    found = search(num_workers=1)
    found.fit(DATA, 3, HELD, search_space=space, callbacks=Disturbs(tmp_path), batch_size=8)
    trials = found.get_trials()
    assert list(trials.state) == ["failed", "failed", "complete", "complete"]
    assert "mine" in trials.error[0] and "loss became" in trials.error[1]
    assert os.listdir(tmp_path) and trials.score[2] == trials.score[3] and trials.epochs[2] == 3
    with pytest.raises(WorkerError, match="mine"):
        found.fit(
            DATA,
            1,
            HELD,
            n_sampling=9,
            search_space={"fate": "raise"},
            callbacks=Disturbs(tmp_path),
        )
    assert len(found.get_trials()) == 3


def test_pruning_a_threshold_and_a_time_limit():
    found, space = search(num_workers=1), {"lr": hp.grid_search([0.1, 1e-4, 1e-5, 1e-6])}
    found.fit(
        DATA, 9, HELD, search_space=space, scheduler="asha", scheduler_params={"grace_period": 2}
    )
    assert list(found.get_trials().epochs) == [9, 2, 2, 2]
    assert list(found.get_trials().state) == ["complete", "pruned", "pruned", "pruned"]
    found.fit(DATA, 99, HELD, theirs.r2_score, "max", 0.5, 9, {"lr": 0.1})
    (trial,) = found.get_trials().itertuples()
    assert trial.score >= 0.5 and trial.epochs < 99
    found.fit(DATA, 10**6, HELD, n_sampling=9, search_space={"lr": 0.01}, time_limit=0.1)
    assert list(found.get_trials().state) == ["complete"]


def test_a_time_limit_bounds_any_number_of_trials():
    found = search(num_workers=1)
    found.fit(DATA, 1, HELD, n_sampling=10**15, search_space=RATES, time_limit=0.1)
    assert set(found.get_trials().state) == {"complete"}


@pytest.mark.parametrize(
    "sampler",
    [
        optuna.samplers.BruteForceSampler,
        lambda: optuna.samplers.GridSampler({"lr": [0.01, 0.02, 0.03]}),
    ],
    ids=["brute force", "grid"],
)
@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_an_exhaustive_sampler_tries_each_config_once_also_across_resume(sampler, tmp_path):
    space = {"lr": hp.choice([0.01, 0.02, 0.03])}
    for trials in 1, 9:
        found = search(logs_dir=tmp_path)
        found.fit(
            DATA, 1, HELD, n_sampling=trials, search_space=space, search_alg=sampler(), resume=True
        )
    trials = found.get_trials()
    assert sorted(trials.lr) == [0.01, 0.02, 0.03] and set(trials.state) == {"complete"}
    assert found.get_best_config() == {"lr": trials.lr[trials.score.idxmin()]}


def test_ctrl_c_keeps_the_finished_trials_and_resume_repeats_none(tmp_path):
    found, epochs = search(num_workers=1, logs_dir=tmp_path, seed=None), []
    children = set(psutil.Process().children(recursive=True))

    def interrupt(stats):
        epochs.append(stats["epoch"])
        if len(epochs) == 5:
            _thread.interrupt_main()
            wait_until(lambda: found.get_trials().state[2] == "interrupted")

    given = {"n_sampling": 4, "search_space": RATES, "callbacks": DriverCallback(interrupt)}
    with pytest.raises(KeyboardInterrupt):
        found.fit(DATA, 2, HELD, **given)
    before = found.get_trials()
    assert list(before.state) == ["complete", "complete", "interrupted"]
    assert found.get_best_estimator().evaluate(HELD)["val_loss"] == before.score[:2].min()
    again = search(num_workers=1, logs_dir=tmp_path, seed=None)
    again.fit(DATA, 2, HELD, **given, resume=True)
    after = again.get_trials()
    assert len(epochs) == 9 and after[:2].equals(before[:2]) and after.lr.nunique() == 4
    assert again.get_best_estimator().evaluate(HELD)["val_loss"] == after.score.min()
    assert len(os.listdir(tmp_path / "search")) == 2
    wait_until(lambda: len(set(psutil.Process().children(recursive=True)) - children) <= 1)


def test_the_first_format_of_a_search_still_resumes(tmp_path):
    shutil.copytree(ROOT / "tests/formats/search-v1", tmp_path / "search")
    found = search(logs_dir=tmp_path)
    found.fit(DATA, 2, HELD, n_sampling=3, search_space=RATES, resume=True)
    trials = found.get_trials()
    assert list(trials.state) == ["complete"] * 3
    assert found.get_best_estimator().evaluate(HELD)["val_loss"] == pytest.approx(
        trials.score.min()
    )


def test_a_program_for_bigdl_runs(tmp_path):
    from orca.automl.auto_estimator import AutoEstimator

    def model_creator(config):
        return nn.Sequential(
            nn.Linear(4, config["hidden"]), nn.ReLU(), nn.Linear(config["hidden"], 1), nn.Sigmoid()
        )

    def pair(data):
        return data["x"].astype(float), (data["y"] > 0).astype(float)[:, None]

    def loader(config):
        tensors = (torch.from_numpy(each).float() for each in pair(DATA))
        return DataLoader(TensorDataset(*tensors), config["batch_size"], shuffle=True)

    space = {"hidden": hp.choice([8, 16]), "lr": hp.choice([0.05]), "batch_size": hp.choice([8])}
    for data, held in (pair(DATA), pair(HELD)), (loader, loader):
        found = AutoEstimator.from_torch(
            model_creator=model_creator,
            optimizer="Adam",
            loss=nn.BCELoss(),
            logs_dir=str(tmp_path),
            resources_per_trial={"cpu": 2},
            name="mine",
            backend="local",
        )
        found.fit(
            data=data,
            validation_data=held,
            search_space=space,
            n_sampling=2,
            epochs=5,
            metric="accuracy",
        )
        assert found.get_trials().score.max() > 0.8
        assert found.get_best_model()[0].out_features == found.get_best_config()["hidden"]


def test_each_trial_is_a_nested_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    import mlflow

    with mlflow.start_run() as parent:
        (found := search()).fit(
            DATA, 1, HELD, n_sampling=2, search_space=RATES, callbacks=MLflowCallback()
        )
    runs = mlflow.search_runs(filter_string=f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    assert sorted(map(float, runs["params.lr"])) == sorted(found.get_trials().lr)
    assert mlflow.get_run(parent.info.run_id).data.metrics == {
        "best_val_loss": runs["metrics.val_loss"].min()
    }


def test_a_driver_callback_is_not_copied_and_lets_optuna_prune(backend, workers):
    seen, est = [], estimator(workers, backend=backend)
    stop = DriverCallback(lambda stats: seen.append(stats) or np.float32(stats["epoch"]) == 2)
    assert est.fit(DATA, 9, callbacks=stop) == seen and len(seen) == 2

    def objective(trial):
        def prune(stats):
            raise optuna.TrialPruned

        est.fit(DATA, 9, callbacks=DriverCallback(prune))

    (study := optuna.create_study()).optimize(objective, 1)
    assert study.trials[0].state.name == "PRUNED" and est.get_state_dict()["epoch"] == 3
    est.shutdown()


def test_the_best_model_leaves_a_pretrained_part_as_it_was():
    part = nn.Linear(4, 4)
    before = part.weight.detach().clone()
    found = search(model=lambda config: nn.Sequential(part, nn.Linear(4, 1)), num_workers=1)
    found.fit(DATA, 1, HELD, search_space=RATES)
    assert not found.get_best_model()[0].weight.equal(before) and part.weight.equal(before)


def test_resume_passes_over_other_constants_and_draws_anew_despite_a_seed(tmp_path, caplog):
    def run(trials, slope=0.1, epochs=1):
        found, space = search(logs_dir=tmp_path, num_workers=1), {"act": nn.LeakyReLU(slope)}
        given = {"search_alg": "random", "search_alg_params": {"seed": 7}, "resume": True}
        found.fit(DATA, epochs, HELD, n_sampling=trials, search_space=RATES | space, **given)
        return found.get_trials()

    first = run(2)
    run(1, 0.2)
    assert "these differ: search_space['act']" in caplog.text
    run(1, epochs=2)
    assert "these differ: epochs" in caplog.text
    resumed = run(4)
    assert resumed[:2].drop(columns="act").equals(first.drop(columns="act"))
    assert resumed.lr.nunique() == 4


def test_a_rate_that_no_optimizer_would_read_is_refused():
    model = nn.Linear(4, 1)
    with pytest.raises(ValueError, match="keeps its own rate"):
        search(model=model, optimizer=sgd(model, {"lr": 1})).fit(DATA, 1, HELD, search_space=RATES)
    with pytest.raises(ValueError, match=r"'learning_rate', which no creator.*'lr'"):
        search(num_workers=1).fit(DATA, 1, HELD, search_space={"learning_rate": RATES["lr"]})


class TwoHeads(nn.Linear):
    def forward(self, x):
        return dict(zip(("y", "z"), super().forward(x).unbind(1), strict=True))


def test_the_loss_of_one_head_can_be_the_goal():
    data = {"x": DATA["x"], "y": DATA["x"][:, 0], "z": DATA["x"][:, 1] * 9}
    auto = search(model=TwoHeads(4, 2), loss={"y": nn.MSELoss(), "z": nn.MSELoss()}, num_workers=1)
    columns = {"feature_cols": "x", "label_cols": ["y", "z"]}
    rows = pd.DataFrame({**data, "x": list(data["x"])})
    auto.fit(
        rows, validation_data=rows, metric="val_y_loss", n_sampling=2, search_space=RATES, **columns
    )
    best = auto.get_best_estimator().evaluate(rows)["val_y_loss"]
    assert best == pytest.approx(auto.get_trials().score.min())
