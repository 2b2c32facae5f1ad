"""Models whose tables or layers are large enough to be split, and rows for them."""

import copy

import numpy as np
import pandas as pd
import torch
from torch import nn

IDS = 100_003
COLUMNS = {"feature_cols": ["user", "item", "x"], "label_cols": "y"}


class Clicks(nn.Module):
    """It has all that a hollow build could lose: its own first values, copies and buffers."""

    def __init__(self, config=None, sparse=False):
        super().__init__()
        self.users = nn.Embedding(IDS, 4, padding_idx=IDS - 1, sparse=sparse)
        nn.init.uniform_(self.users.weight, -0.5, 0.5)
        self.items = copy.deepcopy(self.users)
        self.items.weight.data.mul_(2)
        self.layers = nn.Sequential(nn.Linear(9, 600), nn.Tanh(), nn.Linear(600, 450), nn.Tanh())
        self.head = nn.Linear(450, 1)
        self.register_buffer("mixing", torch.randn(4), persistent=False)
        self.offset = float(self.users.weight.detach()[:50].sum()) / 10

    def forward(self, user, item, x):
        both = self.users(user) * self.mixing + self.users(item)
        hidden = self.layers(torch.cat([both, self.items(item), x[:, None]], 1))
        return self.head(hidden)[:, 0] + self.offset


def rows(count, seed=0):
    random = np.random.default_rng(seed)
    ids = np.append(np.linspace(0, IDS - 1, 12).astype(int), [IDS // 2 + 1, IDS // 3 + 1])
    frame = pd.DataFrame({name: random.choice(ids, count) for name in ("user", "item")})
    frame["x"] = random.normal(size=count).astype("float32")
    return frame.assign(y=(frame.x + frame.user % 3).astype("float32"))
