"""SparseAdamW takes the steps of torch's AdamW, and those of SparseAdam on a sparse table."""

import copy

import torch
from torch import nn, optim

from orca._model.sparse_adamw import SparseAdamW


def train(model, optimizers):
    for ids in ([0, 1, 1], [2, 0], [1]):
        model.zero_grad()
        model(torch.tensor(ids)).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    return model.state_dict()


def test_it_equals_torchs_optimizers():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(4, 3, sparse=True), nn.Linear(3, 1))
    plain = copy.deepcopy(model)
    groups = [
        {"params": model[0].parameters(), "weight_decay": 0},
        {"params": model[1].parameters()},
    ]
    found = train(model, [SparseAdamW(groups, 0.1, 0.5)])
    table = optim.SparseAdam(plain[0].parameters(), 0.1)
    expected = train(plain, [table, optim.AdamW(plain[1].parameters(), 0.1, weight_decay=0.5)])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_only_the_rows_that_were_looked_up_decay():
    table = nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
    (0 * table(torch.tensor([1]))).sum().backward()
    SparseAdamW(table.parameters(), 0.5, 0.5).step()
    assert table.weight.flatten().tolist() == [1, 0.75, 1]
