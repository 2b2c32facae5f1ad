"""Rows with a known truth, and models whose scores are known."""

import datetime

import numpy as np
import pandas as pd
import torch
from torch import nn

from orca.learn.pytorch import Estimator
from orca.table import TableEncoder, TableNet

FEATURES = ["usage", "noise", "plan"]


def sigmoid(numbers):
    return 1 / (1 + np.exp(-numbers))


def customers(count, seed=0):
    random = np.random.default_rng(seed)
    usage = random.normal(size=count)
    plan = random.choice(["basic", "pro", "all", None], count)
    score = 2 * usage + (plan == "pro")
    days = [datetime.date(2026, 1, day) for day in (1, 2, 3)]
    return pd.DataFrame(
        {
            "usage": usage,
            "noise": random.normal(size=count),
            "plan": plan,
            "day": random.choice(days, count),
            "size": random.choice([1.5, 2.0, np.nan], count),
            "left": np.where(random.random(count) < sigmoid(score), "yes", "no"),
            "tier": np.digitize(score + random.normal(size=count), [-1, 1]),
            "spend": 1000 + 10 * score + random.normal(size=count),
            "visits": 3 * usage + random.normal(size=count),
        }
    )


def table_estimator(task="classification", workers=1, **options):
    defaults = {"model": TableNet, "encoder": TableEncoder(), "seed": 0, "device": "cpu"}
    return Estimator.from_torch(
        task=task, backend="local", workers_per_node=workers, **defaults | options
    )


def trained(label="left", task="classification", **options):
    est = table_estimator(task, **options)
    est.fit(customers(600, seed=1), 3, 64, feature_cols=FEATURES, label_cols=label)
    return est


class Given(nn.Module):
    """Gives its input as its scores, however it is trained."""

    def __init__(self, ending=None):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))
        self.ending = ending or nn.Identity()

    def forward(self, x):
        return self.ending(x + 0 * self.unused)


def given(rows, task="classification", workers=1, ending=None, **options):
    """Return an estimator that was fitted on ``{"x", "y"}`` rows, and whose scores are x."""
    est = table_estimator(task, workers, model=Given(ending), encoder=None, **options)
    est.fit(rows, batch_size=1 << 16)
    return est


def scored(count, truth=lambda score: score, seed=0):
    """Return scores, and labels that are 1 with the probability ``sigmoid(truth(score))``."""
    random = np.random.default_rng(seed)
    scores = random.normal(0, 1.5, count).astype(np.float32)
    return {"x": scores[:, None], "y": (random.random(count) < sigmoid(truth(scores))).astype(int)}


def predicted(est, rows, name="probability"):
    (shard,) = est.predict(rows, batch_size=256).collect()
    return np.stack(list(shard[name]))
