"""What a step may wait for: a sparse table, tiny partitions, ``preprocess``, or a GPU's feed."""

import time

import numpy as np
import pandas as pd
import torch
from torch import nn

from benchmarks.peers import sliced
from benchmarks.subject import Clock, estimator, medians, spark_session, timed
from benchmarks.workloads import EPOCHS, SEED, WORKERS, WORKLOADS, tabular_rows
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback

HERE = {"backend": "local", "loss": nn.MSELoss(), "seed": SEED, "use_tqdm": False}


class Steps(Callback):
    def before_train_epoch(self, runner):
        self.ends = [time.perf_counter()]

    def after_train_iter(self, runner):
        self.ends.append(time.perf_counter())

    def after_train_epoch(self, runner):
        runner.epoch_stats["step_ms"] = 1e3 * float(np.median(np.diff(self.ends)))


def step_ms(est, data, **options):
    """The median step, which leaves out what an epoch costs once, such as its snapshot."""
    return est.fit(data, callbacks=Steps(), **options)[0]["step_ms"]


def sparse(name, contender):
    def optimizers(model, config):
        return torch.optim.SparseAdam(model[0].parameters()), torch.optim.Adam(
            model[1].parameters()
        )

    def measure(size):
        random = np.random.default_rng(SEED)
        data = {
            "x": random.integers(size, size=2_000_000),
            "y": random.random(2_000_000, np.float32),
        }
        parts = {
            "model": lambda config: nn.Sequential(
                nn.Embedding(size, 16, sparse=True), nn.Linear(16, 1)
            ),
            "optimizer": optimizers,
        }
        with Estimator.from_torch(**parts, workers_per_node=WORKERS, **HERE) as est:
            return step_ms(est, data, batch_size=1024)

    return {"1m_ms": measure(1_000_000), "10m_ms": measure(10_000_000)}


def partitions(name, contender):
    workload = WORKLOADS[name]
    rows, est = (
        spark_session().read.parquet(str(workload.folder())).limit(16_000),
        estimator(workload),
    )

    columns = {"feature_cols": workload.features, "label_cols": "y"}

    def measure(count):
        (df := rows.repartition(count).cache()).count()
        return lambda: timed(lambda: est.evaluate(df, workload.batch_size, **columns))

    return medians(**{"4_s": measure(4), "100_s": measure(100)})


def busy(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass


class Slow(nn.Linear):
    def forward(self, x):
        busy(0.01)
        return super().forward(x)


def preprocess(name, contender):
    """10 ms of each, on one worker, so that a core is spare."""
    torch.set_num_threads(1)
    frame = pd.DataFrame({"x": np.arange(6400.0) / 6400, "y": 0.0})

    def measure(seconds, processes):
        def prepare(columns):
            busy(seconds)
            return columns["x"][:, None]

        parts = {"model": Slow(1, 1), "optimizer": lambda m, c: torch.optim.Adam(m.parameters())}
        est = Estimator.from_torch(
            **parts, preprocess=prepare, preprocess_workers=processes, **HERE
        )
        return step_ms(est, frame, feature_cols="x", label_cols="y")

    return {"alone_ms": measure(0, 0), "in_turn_ms": measure(0.01, 0), "ahead_ms": measure(0.01, 1)}


def gpu(name, contender):
    """One worker beside a plain loop whose rows are on the device, without Spark or Ray."""
    workload, device = WORKLOADS[name], "cuda" if torch.cuda.is_available() else "cpu"
    x, y = tabular_rows(np.random.default_rng(SEED), workload.count())
    tensors, model = [torch.tensor(each).to(device) for each in (x, y)], workload.new_model()
    optimizer = torch.optim.Adam(model.to(device).parameters(), workload.rate, fused=True)

    def epoch():
        for features, target in sliced(tensors, workload.batch_size):
            optimizer.zero_grad()
            (loss := nn.functional.mse_loss(model(features)[:, 0], target)).backward()
            optimizer.step()
        loss.item()

    plain = medians(EPOCHS - 1, plain_s=lambda: timed(epoch))
    est = estimator(workload, 1, backend="local", device=device)
    history = est.fit({"x": x, "y": y}, EPOCHS, workload.batch_size, callbacks=Clock())
    return plain | {"orca_s": float(np.mean(np.diff([each["end"] for each in history])))}
