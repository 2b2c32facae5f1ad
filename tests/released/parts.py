"""The data and models of the recordings. A change here makes the recordings void."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

WIDTH = 12


def numbers(*shape, seed=0):
    """Return sixteenths, whose small sums are exact on any CPU, from NumPy's frozen generator."""
    return (np.random.RandomState(seed).randint(-32, 33, shape) / 16).astype(np.float32)


def regression(rows, seed=0):
    x = numbers(rows, 4, seed=seed)
    return {"x": x, "y": x[:, 0] / 2 - x[:, 1] + x[:, 2] / 4}


def classes(rows, seed=0):
    x = numbers(rows, 4, seed=seed)
    return {"x": x, "y": x[:, :3].argmax(1)}


def dataset(rows, seed=0):
    data = regression(rows, seed)
    return TensorDataset(torch.as_tensor(data["x"]), torch.as_tensor(data["y"])[:, None])


def regressor(config=None):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))


def classifier(config=None):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


def wide(config=None):
    return nn.Sequential(nn.Linear(WIDTH, 4), nn.Tanh(), nn.Linear(4, 1))


def normalised(config=None):
    # The gradient of a bias before BatchNorm is rounding noise, which Adam would magnify.
    first = nn.Linear(4, 6, bias=False)
    return nn.Sequential(first, nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.25), nn.Linear(6, 1))


def convolution(config=None):
    layers = [nn.Conv2d(2, 3, 3), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 3)]
    return nn.Sequential(*layers)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(7, 3), nn.Embedding(5, 3)
        self.head = nn.Linear(4, 1)

    def forward(self, user, item, price):
        both = self.users(user.flatten()) * self.items(item.flatten())
        return self.head(torch.cat([both, price.reshape(-1, 1).float()], 1))


def recommender(config=None):
    return Recommender()


def sgd(model, config=None):
    return torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)


def adam(model, config=None):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def decay(optimizer, config=None):
    return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.75)
