"""Trains on DataLoaders whose processes need this script's code, and checks the weights."""

import copy
import multiprocessing
import sys
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from orca.learn.pytorch import Estimator

METHOD = sys.argv[1]
SCALE = [1.0]


class Batch(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor


class Rows(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return Batch(torch.tensor([index / 8, SCALE[0]]), torch.tensor([index % 3.0]))


def set_scale(worker):
    SCALE[0] = 0.5


def loader(config, batch_size):
    return DataLoader(Rows(), batch_size, num_workers=1, worker_init_fn=set_scale)


def own_batches(config, batch_size):
    yield from loader(config, 8)


def choose_method():
    multiprocessing.set_start_method(METHOD, force=True)


def sgd(model, config):
    return torch.optim.SGD(model.parameters(), 0.1)


if __name__ == "__main__":
    model = nn.Linear(2, 1)
    parts = {"model": model, "optimizer": sgd, "loss": nn.MSELoss(), "device": "cpu"}
    where = {"backend": "local", "num_workers": 2, "initialization_hook": choose_method}
    with Estimator.from_torch(**parts, **where) as estimator:
        estimator.fit(loader, batch_size=4)
        estimator.fit(own_batches)

    wanted = copy.deepcopy(model)
    optimizer = sgd(wanted, {})
    set_scale(0)
    (batch,) = DataLoader(Rows(), 8)
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.mse_loss(wanted(batch.x), batch.y).backward()
        optimizer.step()
    torch.testing.assert_close(estimator.get_model().state_dict(), wanted.state_dict())
