"""A user's own module, which the workers have not installed."""

from torch import nn


class Digits(nn.Sequential):
    def __init__(self, config):
        super().__init__(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
