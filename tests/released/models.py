"""The ensemble, the models of events and a sharded model: stored by a release, opened by tests."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import nn

from orca.events import Events, Forecaster, Recommender
from orca.learn.pytorch import Estimator
from orca.table import TableEncoder, Text
from tests.released import parts

HERE = {"backend": "local", "seed": 0}
WORDS = ["late", "broken", "fine", "again", "invoice"]


def tickets(rows=120):
    """Return a table with a text, a vector and a history."""
    number = np.arange(rows)
    return pd.DataFrame(
        {
            "message": [f"{WORDS[each % 5]} and {WORDS[each % 3]}" for each in number],
            "usage": list(parts.numbers(rows, 3)),
            "history": [
                [{"kind": WORDS[age], "age": float(9 - age)} for age in range(1 + each % 4)]
                for each in number
            ],
            "urgent": number % 5 < 2,
        }
    )


def visits():
    number = np.arange(240)
    table = pd.DataFrame({"user": number % 20, "time": number, "page": (number * 7 % 13) + 100})
    return Events(table, "user", "time")


def sales():
    shop, month = np.divmod(np.arange(96), 48)
    months = pd.date_range("2020-01-01", periods=48, freq="MS")[month]
    sold = (shop + 1) * (20 + month % 12) + parts.numbers(96)
    return Events(pd.DataFrame({"shop": shop, "month": months, "sold": sold}), "shop", "month")


def clicks():
    user = np.arange(40) % 5 * 24_999
    return pd.DataFrame({"user": user, "y": user / 100_000})


def wide_table(config):
    table = nn.Embedding(100_000, 1)
    nn.init.zeros_(table.weight)  # So that its files compress well.
    return table


class Model(NamedTuple):
    # Given a model_dir, returns a new estimator or front end.
    make: Callable
    fit: Callable
    # Given that or its export, returns some numbers of its answer.
    answer: Callable


def _frame(result):
    return result if isinstance(result, pd.DataFrame) else result.concat_to_pdf()


MODELS = {
    "ensemble": Model(
        lambda folder: Estimator.from_table(
            "classification",
            encoder=TableEncoder({"message": Text()}),
            config={"members": 2, "width": 8},
            model_dir=folder,
            **HERE,
        ),
        lambda model: model.fit(tickets(), epochs=3, label_cols="urgent"),
        lambda model: [float(p[1]) for p in _frame(model.predict(tickets(6)))["probability"]],
    ),
    "recommender": Model(
        lambda folder: Recommender("page", length=4, config={"width": 8}, model_dir=folder, **HERE),
        lambda model: model.fit(visits(), epochs=2),
        lambda model: model.recommend(visits(), 2, exclude_seen=False)["score"][:6].tolist(),
    ),
    "forecaster": Model(
        lambda folder: Forecaster("sold", 3, config={"width": 8}, model_dir=folder, **HERE),
        lambda model: model.fit(sales(), epochs=2),
        lambda model: model.forecast(sales())["q90"].tolist(),
    ),
    "sharded": Model(
        lambda folder: Estimator.from_torch(
            model=wide_table,
            optimizer=lambda model, config: torch.optim.SGD(model.parameters(), 0.5),
            loss=nn.MSELoss(),
            sharding="embeddings",
            model_dir=folder,
            **HERE,
        ),
        lambda model: model.fit(clicks(), 2, 8, feature_cols="user", label_cols="y"),
        lambda model: _frame(model.predict(clicks()[:5]))["prediction"].tolist(),
    ),
}


def estimator_of(model):
    return getattr(model, "estimator", model)
