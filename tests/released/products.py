"""A table model, its exports and a search: made once by a release, and opened by the tests."""

import numpy as np
import pandas as pd
from torch import nn

from orca.automl import AutoEstimator, hp
from orca.learn.pytorch import Estimator
from orca.table import Calendar, CategoryList, Hashed, TableEncoder, TableNet
from tests.released import parts

FEATURES = ["size", "plan", "shop", "tags", "joined", "active"]
LABELS = {"regression": "spend", "classification": "tier"}
HELD_OUT = 0.25


def customers(rows=240):
    """Return a table with a column of every kind, and with nulls."""
    number = np.arange(rows)
    size = parts.numbers(rows).astype(np.float64) / 3
    return pd.DataFrame(
        {
            "size": np.where(number % 17 == 0, np.nan, size),
            "plan": np.array(["free", "team", "pro", None, "free"], object)[number % 5],
            "shop": [f"shop {each % 23}" for each in number],
            "tags": [["new", "sale", "gift"][: each % 4] for each in number],
            "joined": pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(number * 37, "h"),
            "active": number % 3 == 0,
            "spend": 5000 + 900 * size + 100 * (number % 5),
            "tier": np.array(["low", "mid", "high"])[np.digitize(size, [-0.1, 0.1])],
        }
    )


def requests():
    """Return rows to score. The last has a value that training never saw."""
    rows = customers(12)[FEATURES]
    rows.loc[11, "plan"] = "enterprise"
    return rows


def table_estimator(task, model=TableNet, **options):
    kinds = {"shop": Hashed(8), "tags": CategoryList(3), "joined": Calendar("Europe/Berlin")}
    return Estimator.from_torch(
        model=model,
        encoder=TableEncoder(kinds),
        task=task,
        config={"width": 8},
        backend="local",
        seed=3,
        **options,
    )


def fit_table(estimator, task, epochs=2, **options):
    columns = {"feature_cols": FEATURES, "label_cols": LABELS[task]}
    return estimator.fit(customers(), epochs, validation_data=HELD_OUT, **columns, **options)


def outputs(frame):
    """Return the columns that scoring has added, as plain lists."""
    added = frame.columns.intersection(["prediction", "probability", "predicted_label"])
    return {name: [np.asarray(each).tolist() for each in frame[name]] for name in added}


def searched(folder, trials, resume=False):
    search = AutoEstimator.from_torch(
        model=lambda config: nn.Linear(4, 1),
        optimizer="SGD",
        loss="MSELoss",
        logs_dir=folder,
        name="search",
        backend="local",
        num_workers=1,
        seed=0,
    )
    search.fit(
        parts.regression(40),
        epochs=2,
        validation_data=HELD_OUT,
        n_sampling=trials,
        search_space={"lr": hp.uniform(0.01, 0.1)},
        resume=resume,
    )
    return search
