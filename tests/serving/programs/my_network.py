"""A user's model, whose two classes use different functions of another module."""

import my_helpers
from torch import nn


class Block(nn.Linear):
    def forward(self, x):
        return super().forward(my_helpers.first(x))


class Net(nn.Sequential):
    def forward(self, x):
        return self[0](my_helpers.second(x) if hasattr(my_helpers, "second") else x)
