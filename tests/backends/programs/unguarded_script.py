"""Trains on two local workers, with no ``__main__`` guard. Each worker leaves a pid file."""

import os
import sys

import numpy as np
import torch

from orca.learn.pytorch import Estimator

print("the script runs")


class Net(torch.nn.Linear):
    def forward(self, x):
        open(f"pid-{os.getpid()}", "w").close()
        return super().forward(x)


est = Estimator.from_torch(
    model=Net(2, 1),
    optimizer=lambda m, c: torch.optim.SGD(m.parameters(), lr=0.1),
    loss=torch.nn.MSELoss(),
    backend="local",
    num_workers=2,
)
data = {"x": np.eye(2).repeat(8, 0), "y": np.ones(16)}
print("rows", est.fit(data)[0]["num_samples"], "ray" in sys.modules, flush=True)
