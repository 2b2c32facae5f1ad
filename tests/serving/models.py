"""Users' code of the kinds that an export must carry, and fitted estimators of it."""

import functools

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from orca.learn.pytorch import Estimator, TrainingOperator
from tests.support import estimator, regression
from tests.table.tables import Plain, customers, table_estimator

PASSWORD = "made-up-passw0rd"
SCALE = 3.0
WORDS = ["good", "bad", "day", "film", "very"]


@functools.cache
def offset():
    return 0.25


class Heads(nn.Module):
    def __init__(self, config=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        out = self.head(self.body(x))
        return {"value": out[:, 0] * SCALE + offset(), "pair": out[:, 1:]}


class Ranking(TrainingOperator):
    def setup(self, config):
        self.names = np.array(["low", "high"], dtype=object)

    def predict_batch(self, batch):
        value = self.model(*batch).squeeze(1)
        return {"band": self.names[(value > 0).long().numpy()], "value": value * SCALE}


class Bag(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.words = nn.Embedding(16, len(config["classes"]))

    def forward(self, input_ids, attention_mask):
        return (self.words(input_ids) * attention_mask[..., None]).sum(1)


def fitted(est, rows, **columns):
    est.fit(rows, **columns)
    return est, rows.drop(columns=columns["label_cols"])[:40]


def numbers():
    data = regression(64)
    return pd.DataFrame(data["x"], columns=list("abcd")).assign(y=data["y"])


def ready_made():
    return fitted(table_estimator(), customers(), label_cols="churned")


def own_table_model():
    return fitted(table_estimator(model=Plain), customers(), label_cols="churned")


def dict_outputs():
    est = estimator(model=Heads, loss=lambda out, y: (out["value"] - y).square().mean())
    return fitted(est, numbers(), feature_cols=[list("abcd")], label_cols="y")


def custom_predict_batch():
    est = estimator(training_operator_cls=Ranking)
    return fitted(est, numbers(), feature_cols=[list("abcd")], label_cols="y")


def of_lightning():
    lightning = pytest.importorskip("lightning")

    class Line(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)
            self.layer = nn.Linear(4, 1)

        def forward(self, x):
            return self.layer(x)

        def training_step(self, batch, batch_idx):
            return self(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    config = {"db_password": PASSWORD}
    est = Estimator.from_lightning(Line, config=config, backend="local", device="cpu", seed=0)
    return fitted(est, numbers(), feature_cols=[list("abcd")], label_cols="y")


def tokenized():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", *WORDS])}
    inner = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="[PAD]")

    def preprocess(batch):
        options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
        return dict(tokenizer(list(batch["text"]), **options))

    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(WORDS, random.integers(1, 7))) for _ in range(64)]
    rows = pd.DataFrame({"text": texts, "liked": ["good" in each for each in texts]})
    est = estimator(model=Bag, loss=None, task="classification", preprocess=preprocess)
    return fitted(est, rows, feature_cols="text", label_cols="liked")


def assert_same(found, wanted):
    """Compare outputs by name, cell by cell."""

    def same(first, second):
        if isinstance(second, dict):
            assert set(first) == set(second)
            for key in second:
                same(first[key], second[key])
        elif isinstance(second, str):
            assert first == second
        else:
            pair = [torch.tensor(np.array(each, float)) for each in (first, second)]
            torch.testing.assert_close(*pair, atol=1e-5, rtol=1e-5)

    assert list(found.columns) == [name for name in wanted if name in found] and len(found.columns)
    for name in found:
        for pair in zip(found[name], wanted[name], strict=True):
            same(*pair)
