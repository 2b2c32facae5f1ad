"""A search of 16 trials, beside an Optuna loop round TorchDistributor and beside Ray Tune.

Every contender tries the same learning rates, takes 512 rows a step, and scores each epoch.
"""

import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.peers import read_tensors, sliced
from benchmarks.workloads import EPOCHS, SEED, WORKERS, WORKLOADS, tabular_rows

RATES = np.geomspace(1e-4, 1e-2, 16).tolist()


def held_out():
    return tabular_rows(np.random.default_rng(99), 20_000)


def best_score(model, optimizer, batches):
    scores, (x, y) = [], map(torch.from_numpy, held_out())
    for _ in range(EPOCHS):
        for features, target in batches():
            optimizer.zero_grad()
            mse_loss(model(features).reshape(-1), target).backward()
            optimizer.step()
        with torch.no_grad():
            scores.append(mse_loss(model(x).reshape(-1), y).item())
    return min(scores)


def stock_trial(name, rate):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    workload = WORKLOADS[name]
    rows = TensorDataset(*read_tensors(workload, dist.get_rank()))
    model = DistributedDataParallel(workload.new_model())
    loader = DataLoader(rows, workload.batch_size, shuffle=True)
    score = best_score(model, torch.optim.Adam(model.parameters(), rate), lambda: loader)
    dist.destroy_process_group()
    return score


def search_stock(name, contender):
    import optuna
    from pyspark.ml.torch.distributor import TorchDistributor

    from benchmarks.subject import spark_session

    def objective(trial):
        launcher = TorchDistributor(num_processes=WORKERS, local_mode=True, use_gpu=False)
        return launcher.run(stock_trial, name, trial.suggest_categorical("lr", RATES))

    spark_session()
    start, study = (
        time.time(),
        optuna.create_study(sampler=optuna.samplers.GridSampler({"lr": RATES})),
    )
    study.optimize(objective, len(RATES))
    return {"total_s": time.time() - start, "loss": study.best_value}


def search_tune(name, contender):
    """The tuned loop, a core a trial, on tensors in Ray's object store and in reused actors."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        # Without this file, stock Ray asks cloud metadata addresses where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0")
        import ray
        from ray import tune

        workload = WORKLOADS[name]

        def trial(config, arrays):
            torch.set_num_threads(1)
            model, tensors = workload.new_model(), list(map(torch.from_numpy, arrays))
            optimizer = torch.optim.Adam(model.parameters(), config["lr"], fused=True)
            size = WORKERS * workload.batch_size
            return {"score": best_score(model, optimizer, lambda: sliced(tensors, size))}

        start = time.time()
        ray.init(address="local", num_cpus=WORKERS, include_dashboard=False, _temp_dir=home)
        halves = zip(*(read_tensors(workload, rank) for rank in range(WORKERS)), strict=True)
        results = tune.Tuner(
            tune.with_parameters(trial, arrays=[torch.cat(each).numpy() for each in halves]),
            param_space={"lr": tune.grid_search(RATES)},
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(storage_path=home, verbose=0),
        ).fit()
        result = {"total_s": time.time() - start, "loss": min(r.metrics["score"] for r in results)}
        ray.shutdown()
        return result


def searcher(workload, **options):
    from orca.automl import AutoEstimator

    parts = {"model": workload.model, "optimizer": "Adam", "loss": "MSELoss"}
    return AutoEstimator.from_torch(**parts, seed=SEED, use_tqdm=False, **options)


def search_orca(name, contender):
    from benchmarks.subject import spark_session
    from orca.automl import hp
    from orca.learn.pytorch.callbacks import Callback

    class Marks(Callback):
        def before_train_epoch(self, runner):
            if not runner.epochs:
                print("first", os.getpid(), time.time(), file=open(marks, "a"), flush=True)  # noqa: SIM115

        def after_run(self, runner):
            print("end", os.getpid(), time.time(), file=open(marks, "a"), flush=True)  # noqa: SIM115

    workload = WORKLOADS[name]
    df = spark_session().read.parquet(str(workload.folder()))
    rates = np.random.default_rng(SEED).permutation(RATES)
    space = {"lr": hp.grid_search(rates), "batch_size": WORKERS * workload.batch_size}
    given = {"search_space": space, "feature_cols": "x", "label_cols": "y", "callbacks": Marks()}
    given["scheduler"] = "asha" if contender == "search_pruned" else None
    with tempfile.TemporaryDirectory() as folder:
        marks, start, search = f"{folder}/marks", time.time(), searcher(workload)
        search.fit(df, EPOCHS, dict(zip("xy", held_out(), strict=True)), **given)
        seconds, ended, gaps = time.time() - start, {}, []
        for what, pid, moment in map(str.split, Path(marks).read_text().splitlines()):
            gaps += [float(moment) - ended[pid]] if what == "first" and pid in ended else []
            ended[pid] = float(moment)
    trials = search.get_trials()
    found = {"total_s": seconds, "loss": trials.score.min(), "epochs": int(trials.epochs.sum())}
    return found | {"gap_s": statistics.median(gaps), "longest_gap_s": max(gaps)}


search_pruned = search_orca


def search_memory(name, contender):
    """The anonymous memory of the driver and the workers, after 20 and after 200 short trials."""
    from benchmarks.subject import anonymous_mb, spark_session
    from orca.automl import hp
    from orca.learn.pytorch.callbacks import DriverCallback

    workload, samples = WORKLOADS[name], []
    df = spark_session().read.parquet(str(workload.folder())).limit(20_000)

    def sample(stats):
        workers = [p.pid for p in psutil.Process().children(True) if "OrcaWorker" in p.name()]
        samples.append((anonymous_mb(os.getpid()), max(map(anonymous_mb, workers))))

    space = {"lr": hp.loguniform(1e-4, 1e-2), "batch_size": hp.choice([256, 512, 1024])}
    given = {"feature_cols": "x", "label_cols": "y", "callbacks": DriverCallback(sample)}
    searcher(workload).fit(df, 1, 0.2, n_sampling=200, search_space=space, **given)
    early, late = np.median(samples[15:25], 0), np.median(samples[-12:-2], 0)
    keys = "driver_20_mb", "worker_20_mb", "driver_200_mb", "worker_200_mb"
    return dict(zip(keys, map(float, [*early, *late]), strict=True))


def search_flights(name, contender):
    """What 20 trials gain over TableNet's defaults, on rows that the search never saw."""
    import pandas as pd

    from orca.automl import AutoEstimator, hp
    from orca.learn.metrics import AUC
    from orca.learn.pytorch import Estimator
    from orca.table import Calendar, TableEncoder, TableNet

    warnings.simplefilter("ignore")
    table = pd.read_parquet(Path(__file__).resolve().parents[2] / "data" / "flights.parquet")
    train, test = table[table.index % 5 > 0], table[table.index % 5 == 0]
    encoder = TableEncoder({"departure": Calendar("America/New_York")})
    parts = {"model": TableNet, "encoder": encoder, "task": "classification", "metrics": AUC()}
    parts |= {"backend": "local", "seed": SEED, "use_tqdm": False}
    usual, search = Estimator.from_torch(**parts), AutoEstimator.from_torch(**parts)
    given = {"epochs": 5, "validation_data": 0.2, "batch_size": 256, "label_cols": "late"}
    usual.fit(train, **given)
    space = {"lr": hp.loguniform(5e-4, 3e-2), "width": hp.choice([64, 128, 256])}
    space |= {"depth": hp.randint(1, 4), "dropout": hp.uniform(0, 0.4)}
    search.fit(train, metric="auc", n_sampling=20, search_space=space, **given)
    scores = (each.evaluate(test, 1024)["AUC"] for each in (usual, search.get_best_estimator()))
    return dict(
        zip(("default_auc_pct", "searched_auc_pct"), (100 * s for s in scores), strict=True)
    )
