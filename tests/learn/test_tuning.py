"""The speed-ups change no result."""

import numpy as np
import pytest
import torch
from torch import nn

from orca._model import tuning
from tests.support import (
    assert_same_weights,
    estimator,
    in_batches,
    on_workers,
    regression,
    train_plainly,
)


@pytest.mark.parametrize(
    ("choice", "allowed", "fused"),
    [({}, True, True), ({}, False, None), ({"foreach": True}, True, None)],
)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD, torch.optim.Adagrad])
def test_optimizers_are_fused_unless_the_user_chose(kind, choice, allowed, fused):
    def optimizer(model, config=None):
        return kind(model.parameters(), lr=0.01, **choice)

    data, est = regression(24), estimator(optimizer=optimizer, fuse_optimizer=allowed)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 8), optimizer=optimizer)
    est.fit(data, batch_size=8, shuffle=False)
    assert on_workers(est, lambda op: op.optimizer.param_groups[0]["fused"]) == [fused]
    assert_same_weights(est.get_model(), expected)


class Viewing(nn.Module):
    def __init__(self, config=None):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Linear(36, 1)

    def forward(self, x):
        return self.head(self.features(x).view(len(x), -1))


def test_a_convolutional_model_that_calls_view_equals_plain_pytorch(workers):
    x = np.random.default_rng(0).normal(size=(12, 3, 8, 8)).astype(np.float32)
    data, est = {"x": x, "y": x.mean((1, 2, 3))}, estimator(workers, model=Viewing)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 12) * 2)
    est.fit(data, epochs=2, batch_size=12)
    assert_same_weights(est.get_model(), expected)
    assert not any(
        on_workers(est, lambda op: any("forward" in vars(m) for m in op.model.modules()))
    )


@pytest.mark.parametrize("hooked", [False, True])
def test_channels_last_is_used_unless_a_hook_could_see_it(hooked):
    model = Viewing()
    if hooked:
        model.features[1].register_forward_hook(lambda layer, inputs, output: None)
    with tuning.channels_last([model]):
        node = model.features(torch.randn(2, 3, 8, 8)).grad_fn
    pooling = node if hooked else node.next_functions[0][0]
    assert pooling._saved_self.is_contiguous() == hooked
