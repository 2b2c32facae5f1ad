"""Gradients are summed through DDP or directly, with the same result."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from orca.errors import WorkerError
from orca.learn.pytorch import TrainingOperator
from orca.learn.pytorch.callbacks import Callback
from tests.support import (
    adam,
    assert_replicas_equal,
    assert_same_weights,
    estimator,
    in_batches,
    mlp,
    on_workers,
    regression,
    train_plainly,
)


class Subclass(TrainingOperator):
    pass


class Assorted(nn.Module):
    """Parameters of several sizes and dtypes. Autograd gives two of them one gradient's memory."""

    def __init__(self, config):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.randn(300_000) / 9) for _ in range(2))
        self.scale = nn.Parameter(torch.ones((), dtype=torch.float64))
        self.head = nn.Linear(75_000, 1)

    def forward(self, x):
        weight = self.first.view(4, -1) + self.second.view(4, -1)
        return self.head(x @ weight) * self.scale.float()


def is_inside_ddp(est):
    return on_workers(est, lambda op: isinstance(op.model, DistributedDataParallel))[0]


@pytest.mark.parametrize(("count", "options"), [(2, {}), (3, {"max_grad_norm": 0.5})])
def test_an_operator_sees_ddp_and_gets_the_same_bits(count, options):
    results = []
    for operator in (TrainingOperator, Subclass):
        parts = {"model": Assorted, "optimizer": adam, "training_operator_cls": operator}
        with estimator(count, **parts, **options) as est:
            results.append((est.fit(regression(25), batch_size=4), est.get_model()))
            assert is_inside_ddp(est) == (operator is Subclass)
            assert_replicas_equal(est)
    assert results[0][0] == results[1][0]
    assert_same_weights(results[0][1], results[1][1], tolerance=0)


def test_a_callback_may_thaw_and_freeze_layers(workers):
    class Swaps(Callback):
        def before_train_epoch(self, runner):
            runner.model[0].requires_grad_(runner.epochs == 1)
            runner.model[2].requires_grad_(runner.epochs == 0)

    def half_frozen(config):
        model = mlp()
        model[0].requires_grad_(False)
        return model

    data, est = regression(20), estimator(workers, model=half_frozen)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 20))
    expected[0].requires_grad_(True), expected[2].requires_grad_(False)
    expected, _ = train_plainly(expected, in_batches(data, 20))
    est.fit(data, epochs=2, callbacks=[Swaps()])
    assert_same_weights(est.get_model(), expected)


def test_a_callback_may_change_the_memory_layout(workers):
    class ChannelsLast(Callback):
        def before_run(self, runner):
            runner.model.to(memory_format=torch.channels_last)

    def model(config):
        layers = [nn.Conv2d(1, 64, 2, padding=1), nn.Conv2d(64, 256, 2), nn.Conv2d(256, 1, 2)]
        return nn.Sequential(nn.Unflatten(1, (1, 2, 2)), *layers, nn.Flatten())

    data, est = regression(20), estimator(workers, model=model)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 20) * 2)
    est.fit(data, epochs=2, callbacks=[ChannelsLast()])
    assert_same_weights(est.get_model(), expected)


def test_ranks_start_from_the_first_ones_weights():
    def model(config):
        torch.manual_seed(torch.distributed.get_rank())
        return mlp()

    est = estimator(2, model=model)
    est.fit(regression(8))
    assert_replicas_equal(est)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        return self.always(x) + (self.sometimes(x) if x[0, 0] > 0 else 0)


@pytest.mark.parametrize("operator", [TrainingOperator, Subclass])
def test_a_skipped_branch_names_ddp_options(operator):
    est = estimator(2, model=Branching(), training_operator_cls=operator)
    with pytest.raises(WorkerError, match="ddp_options"):
        est.fit(regression(64), batch_size=4)


def test_a_skipped_branch_trains_with_ddp_options():
    options = {"find_unused_parameters": True}
    est = estimator(2, model=Branching(), optimizer=adam, ddp_options=options)
    history = est.fit(regression(64), epochs=3, batch_size=4)
    assert history[-1]["train_loss"] < history[0]["train_loss"]
    assert_replicas_equal(est)


def test_sparse_embeddings_and_frozen_layers(workers):
    def model(config):
        layers = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4), nn.Linear(4, 1))
        layers[1].requires_grad_(False)
        return layers

    def plain_sgd(model, config=None):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    data = {"x": np.arange(21) % 9, "y": np.arange(21, dtype=np.float32) % 9}
    est = estimator(workers, model=model, optimizer=plain_sgd)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 21) * 2, optimizer=plain_sgd)
    est.fit(data, epochs=2)
    assert_same_weights(est.get_model(), expected)


def test_a_sparse_gradient_that_no_layer_declares_is_named():
    class LooksUp(nn.Embedding):
        def forward(self, x):
            return nn.functional.embedding(x, self.weight, sparse=True)

    data = {"x": np.arange(20) % 9, "y": np.ones(20, dtype=np.float32)}
    with pytest.raises(WorkerError, match=r"shape \(9, 1\) has a sparse gradient"):
        estimator(2, model=lambda config: LooksUp(9, 1)).fit(data)
