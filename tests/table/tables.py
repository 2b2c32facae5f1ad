"""A raw table of customers, and models that show what they are given."""

import datetime

import numpy as np
import pandas as pd
import torch
from torch import nn

from orca.learn.pytorch import Estimator
from orca.table import TableEncoder, TableNet

SMALL = {"width": 16, "depth": 1}


def customers(rows=300, seed=0):
    random = np.random.default_rng(seed)
    age = random.normal(40, 10, rows).round(2)
    plan = random.choice(["free", "pro", "team", ""], rows, p=[0.5, 0.3, 0.15, 0.05])
    leaves = (plan == "free") * 3 + (40 - age) / 5 + random.normal(size=rows) > 1.5
    days = random.integers(0, 700, rows)
    return pd.DataFrame(
        {
            "age": np.where(random.random(rows) < 0.1, np.nan, age),
            "plan": np.where(random.random(rows) < 0.05, None, plan),
            "joined": [datetime.date(2024, 1, 1) + datetime.timedelta(int(d)) for d in days],
            "tags": [list(map(str, random.choice(list("abc"), d % 4))) for d in days],
            "churned": np.where(leaves, "yes", "no"),
        }
    )


def reviews(rows=400, seed=0):
    """Return texts whose label depends on a pair of words, and on neither word by itself."""
    random = np.random.default_rng(seed)
    filler = ["the", "red", "dress", "is", "so"]
    verdicts = random.choice(["very good", "not bad", "not good", "very bad"], rows)
    starts = [" ".join(random.choice(filler, random.integers(4, 9))) for _ in range(rows)]
    return pd.DataFrame(
        {
            "Review Text": [", ".join(parts) for parts in zip(starts, verdicts, strict=True)],
            "shop": random.choice(["New York City", "San Jose"], rows),
            "liked": np.isin(verdicts, ["very good", "not bad"]),
        }
    )


def table_estimator(workers=1, **options):
    where = {"backend": "local", "workers_per_node": workers, "seed": 0, "device": "cpu"}
    usual = {"model": TableNet, "encoder": TableEncoder(), "task": "classification"}
    return Estimator.from_torch(**(where | usual | {"config": SMALL} | options))


class Plain(nn.Module):
    """A user's own model, without random numbers."""

    def __init__(self, config):
        super().__init__()
        encoder, width = config["encoder"], len(config["classes"])
        self.numbers = nn.Linear(encoder.num_numbers, width)
        self.ids = nn.ModuleList(nn.Embedding(size, width) for size in encoder.cardinalities)

    def forward(self, x_num, x_cat, tags=None):
        return self.numbers(x_num) + sum(e(x_cat[:, i]) for i, e in enumerate(self.ids))


class Shows(nn.Module):
    """Returns all that it is given, beside its scores."""

    def __init__(self, config):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(2))

    def forward(self, numbers, categories, **others):
        logits = self.bias.expand(len(numbers), 2)
        return {"logits": logits, "numbers": numbers, "categories": categories, **others}


def stacked(column):
    return np.array(list(column))


def as_frame(shards):
    return pd.concat(shards.collect())


def learnt(encoder):
    return encoder.__getstate__()
