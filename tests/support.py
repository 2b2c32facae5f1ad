"""Small models and data, and the reference for everything: plain PyTorch in one process."""

import copy
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import torch
from torch import nn

from orca.learn.pytorch import Estimator

ROOT = Path(__file__).resolve().parent.parent
# The tests' jobs are too small to repay the JVM's optimising compiler.
QUICK_JVM = {"SPARK_SUBMIT_OPTS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"}
COLUMNS = {"feature_cols": "x", "label_cols": "y"}
# Databricks 16.4 has pandas 1, whose times end in the year 2262.
HAS_PANDAS_2 = not pd.__version__.startswith("1.")


def mlp(config=None, outputs=1):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))


def classifier(config=None):
    return mlp(outputs=3)


def noisy_mlp(config=None):
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 1))


def sgd(model, config=None):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def adam(model, config=None):
    return torch.optim.Adam(model.parameters(), lr=0.01)


class Echo(nn.Module):
    """Returns its input, so that predictions show what a model is given."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x


def estimator(workers=1, **options):
    where = {"backend": "local", "workers_per_node": workers}
    defaults = {"model": mlp, "optimizer": sgd, "loss": nn.MSELoss(), "seed": 0, "device": "cpu"}
    return Estimator.from_torch(**(defaults | where | options))


def on_ray(workers=1, **options):
    return estimator(workers, **{"backend": "torch_distributed", **options})


def beside_spark(workers=1, **options):
    """One worker runs in this process, and several on Ray, as they do for most users of Spark."""
    return (estimator if workers == 1 else on_ray)(workers, **options)


def regression(rows, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, 4)).astype(np.float32)
    return {"x": x, "y": x @ np.float32([1, -2, 0.5, 0])}


def classes(rows, seed=0):
    x = regression(rows, seed)["x"]
    return {"x": x, "y": x[:, :3].argmax(1)}


def as_pandas(data):
    return pd.DataFrame({key: list(v) if v.ndim > 1 else v for key, v in data.items()})


def as_spark(spark, data, sizes):
    """Return a DataFrame of id, x and y with partitions of exactly these sizes."""
    pairs = zip(data["x"].tolist(), data["y"].tolist(), strict=True)
    rows = iter([(index, x, y) for index, (x, y) in enumerate(pairs)])
    partitions = [[next(rows) for _ in range(size)] for size in sizes]
    rdd = spark.sparkContext.parallelize(partitions, len(sizes)).flatMap(lambda each: each)
    label = "long" if data["y"].dtype.kind == "i" else "float"
    return spark.createDataFrame(rdd, f"id long, x array<float>, y {label}")


def mse(output, target):
    return nn.functional.mse_loss(output.squeeze(1), target)


def train_plainly(model, batches, loss=mse, optimizer=sgd, clip=None):
    """Return a copy of the model after a step on each ``(x, y, ...)``, and the losses."""
    model = copy.deepcopy(model).train()
    stepper, losses = optimizer(model), []
    for batch in batches:
        x, *rest = map(torch.as_tensor, batch)
        stepper.zero_grad()
        value = loss(model(x), *rest)
        value.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        stepper.step()
        losses.append(value.item())
    return model, losses


def in_batches(data, size):
    starts = range(0, len(data["x"]), size)
    return [tuple(values[start : start + size] for values in data.values()) for start in starts]


def assert_same_weights(first, second, tolerance=1e-5):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=tolerance, rtol=0)


def on_workers(est, function):
    """Return ``function(operator)`` from each of an estimator's live workers."""
    return est._driver.apply(function, keep=False)


def assert_replicas_equal(est):
    first, *others = on_workers(
        est, lambda op: [op.model.state_dict(), op.optimizer.state_dict()["state"]]
    )
    assert others
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0)


def predictions(shards):
    return np.concatenate([shard["prediction"] for shard in shards.collect()])


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:  # It may be reaped at any moment, also while it is looked at.
        return True


def clean_environment(**variables):
    """Return this environment without what the tests' own Spark and Ray have put in it."""
    theirs = ("RAY_", "PYSPARK_", "SPARK_", "GLOO_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return {**kept, **QUICK_JVM, "PATH": path, "PYTHONPATH": str(ROOT), **variables}


def run(command, cwd=None, timeout=280, **variables):
    """Run a command, and return it with its output once it has succeeded."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=clean_environment(**variables),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, f"{done.stdout[-3000:]}\n{done.stderr[-6000:]}"
    return done


def run_program(folder, program, *arguments, prefix=(), **variables):
    """Copy a program's file to a folder, and run it there as a user's script."""
    shutil.copy(program, folder / "program.py")
    return run([*prefix, sys.executable, folder / "program.py", *arguments], folder, **variables)
