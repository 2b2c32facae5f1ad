"""Batches of like length, the ranking metrics, and the snapshots of a fine-tuning."""

import pickle

import numpy as np
import pandas as pd
import torch
from torch import nn

from benchmarks.subject import medians, timed
from benchmarks.workloads import SEED, WORKERS
from orca.learn.metrics import MRR, NDCG, HitRate
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import EarlyStopping

HERE = {"backend": "local", "workers_per_node": WORKERS, "seed": SEED, "use_tqdm": False}


class Reader(nn.Module):
    def __init__(self, config, width=64, depth=2):
        super().__init__()
        self.letters, self.head = nn.Embedding(256, width), nn.Linear(width, 1)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)

    def forward(self, ids):
        return self.head(self.layers(self.letters(ids), src_key_padding_mask=ids == 0)[:, 0])


def padded(columns):
    rows = [torch.tensor(list(text.encode())) for text in columns["text"]]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def texts(rows):
    """The lengths are log-normal, as those of reviews are: 40 at the median, and cut at 256."""
    lengths = np.random.default_rng(SEED).lognormal(np.log(40), 0.8, rows).clip(4, 256).astype(int)
    return pd.DataFrame({"text": ["ab" * (n // 2) for n in lengths], "y": np.log(lengths)})


def reader(model=Reader, **options):
    return Estimator.from_torch(
        model=model, task="regression", preprocess=padded, **HERE, **options
    )


def lengths(name, contender):
    frame, columns = texts(4096), {"feature_cols": "text", "label_cols": "y"}
    plain, grouped = reader(), reader(group_by_length="text")
    return medians(
        repeats=1,
        plain_s=lambda: timed(lambda: plain.fit(frame, **columns)),
        grouped_s=lambda: timed(lambda: grouped.fit(frame, **columns)),
    )


def ranking(name, contender):
    """All of ``evaluate``, for groups of about 20 rows that lie anywhere."""
    est = Estimator.from_torch(
        model=nn.Linear(1, 1), metrics=[NDCG(10), MRR(10), HitRate(10)], **HERE
    )

    def measure(rows):
        random = np.random.default_rng(SEED)
        table = {"x": random.random(rows, np.float32), "y": random.integers(3, size=rows)}
        frame = pd.DataFrame({**table, "query": random.integers(rows // 20, size=rows) << 40})
        columns = {"feature_cols": "x", "label_cols": "y", "group_col": "query"}
        return lambda: timed(lambda: est.evaluate(frame, 1024, **columns))

    return medians(**{"1x_s": measure(500_000), "10x_s": measure(5_000_000)})


def frozen(name, contender):
    """What reaches the driver after each epoch. No public name shows that."""
    from orca._driver.state import State

    def model(config):
        made = Reader(config, 384, 12).requires_grad_(False)
        for each in made.parameters():  # The layers begin as copies of one.
            nn.init.normal_(each, std=0.02)
        made.head.requires_grad_(True)
        return made

    sizes, receive = [], State.receive
    State.receive = lambda state, each: (
        sizes.append(len(pickle.dumps(each))) or receive(state, each)
    )
    frame, columns = texts(8), {"feature_cols": "text", "label_cols": "y"}
    reader(model).fit(frame, 3, validation_data=frame, callbacks=EarlyStopping(), **columns)
    return {"first_mb": sizes[0] / 1e6, "later_mb": max(sizes[1:]) / 1e6}
