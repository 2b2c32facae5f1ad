"""The data and the models that every contender gets."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

WORKERS, EPOCHS, FILES, SEED = 2, 3, 8, 0
SCALARS = [f"f{index}" for index in range(64)]
RAW_NUMBERS, RAW_TEXTS = ([f"{kind}{index}" for index in range(10)] for kind in "ns")


def mlp(config=None):
    return nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1)
    )


def large_mlp(config=None):
    return nn.Sequential(nn.Linear(64, 5000), nn.ReLU(), nn.Linear(5000, 5000), nn.Linear(5000, 1))


class Recommender(nn.Module):
    def __init__(self, config=None):
        super().__init__()
        self.users, self.items = nn.Embedding(50_000, 32), nn.Embedding(10_000, 32)
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, 0.1, 0.1)

    def forward(self, user, item):
        return (self.users(user) * self.items(item)).sum(1)


def cnn(config=None):
    blocks = [
        (nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((3, 32), (32, 64))
    ]
    layers = [layer for block in blocks for layer in block]
    return nn.Sequential(nn.Unflatten(1, (3, 32, 32)), *layers, nn.Flatten(), nn.Linear(4096, 1))


def as_lists(rows):
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * rows.shape[1]
    return pa.ListArray.from_arrays(offsets, rows.reshape(-1))


def tabular_rows(random, rows):
    x = random.standard_normal((rows, 64), np.float32)
    return x, np.tanh(x[:, :8].sum(1)) + x[:, 8] + random.standard_normal(rows, np.float32) / 2


def array_table(random, rows):
    x, y = tabular_rows(random, rows)
    return {"x": as_lists(x), "y": y}


def scalar_table(random, rows):
    x, y = tabular_rows(random, rows)
    return {**dict(zip(SCALARS, np.ascontiguousarray(x.T), strict=True)), "y": y}


def rating_table(random, rows):
    user, item = random.integers(50_000, size=rows), random.integers(10_000, size=rows)
    rating = user % 3 / 2 + item % 2 + random.standard_normal(rows) / 2
    return {"user": user, "item": item, "y": rating.astype(np.float32)}


def raw_table(random, rows):
    """Numbers and strings with nulls. The strings have from 10 to 10,000 distinct values."""
    table = {"y": random.standard_normal(rows, np.float32)}
    for name in RAW_NUMBERS:
        table[name] = pa.array(random.lognormal(size=rows), mask=random.random(rows) < 0.05)
    for name, count in zip(RAW_TEXTS, np.geomspace(10, 10_000, 10).astype(int), strict=True):
        ids = pa.array(
            (random.random(rows) ** 2 * count).astype(int), mask=random.random(rows) < 0.05
        )
        table[name] = pa.array([f"{name}-value-{each}" for each in range(count)]).take(ids)
    return table


def image_table(random, rows):
    level = random.standard_normal(rows, np.float32)
    pixels = random.standard_normal((rows, 3072), np.float32) + level[:, None]
    return {"x": as_lists(pixels), "y": level + random.standard_normal(rows, np.float32) / 2}


@dataclass(frozen=True)
class Workload:
    name: str
    table: Callable
    rows: int
    features: list
    model: Callable
    batch_size: int
    rate: float = 1e-3

    def count(self):
        return int(self.rows * float(os.environ["BENCHMARK_SCALE"]))

    def folder(self):
        """Return the Parquet files' folder, writing them if need be."""
        rows = self.count() // FILES
        folder = Path(os.environ["BENCHMARK_DATA"], f"{self.name}-{rows}")
        if not folder.exists():
            draft = folder.with_suffix(".draft")
            draft.mkdir(parents=True, exist_ok=True)
            for index in range(FILES):
                table = pa.table(self.table(np.random.default_rng([SEED, index]), rows))
                pq.write_table(table, draft / f"{index}.parquet", use_dictionary=False)
            draft.rename(folder)
        return folder

    def new_model(self):
        torch.manual_seed(SEED)
        return self.model()


WORKLOADS = {
    each.name: each
    for each in (
        Workload("tabular", array_table, 1_000_000, ["x"], mlp, 256),
        Workload("tenfold", array_table, 10_000_000, ["x"], mlp, 256),
        Workload("columns", scalar_table, 1_000_000, SCALARS, mlp, 256),
        Workload("recommender", rating_table, 500_000, ["user", "item"], Recommender, 1024),
        Workload("images", image_table, 8192, ["x"], cnn, 64, 1e-4),
        Workload("raw", raw_table, 1_000_000, RAW_NUMBERS + RAW_TEXTS, None, 256),
        Workload("large", array_table, 160, ["x"], large_mlp, 8, 1e-6),
    )
}
