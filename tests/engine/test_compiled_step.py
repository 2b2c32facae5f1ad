"""With compile=True one graph holds forward, loss and backward, and trains as plain PyTorch."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils import checkpoint

from tests.support import (
    assert_replicas_equal,
    assert_same_weights,
    classes,
    classifier,
    estimator,
    in_batches,
    mse,
    regression,
    train_plainly,
)

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


@pytest.fixture
def graphs():
    """Has torch record its graphs and run them without generating code, which takes long."""
    found = []

    def backend(graph, inputs):
        found.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        yield found
    torch.compiler.reset()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first = nn.Linear(4, 4, bias=False)
        self.norm = nn.BatchNorm1d(4)
        self.last = nn.Linear(4, 1)
        self.middle = middle

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def hooked(net, x):
    x.register_hook(lambda gradient: gradient * 0.5)
    return x


MIDDLES = {
    "batch norm": lambda net, x: net.norm(x),
    "own backward": lambda net, x: Reverse.apply(x),
    "a branch on values": lambda net, x: x if x.sum() > 0 else -x,
    "a hook on an activation": hooked,
    "recomputed": lambda net, x: checkpoint.checkpoint(net.first, x, use_reentrant=False),
}


def test_one_graph_holds_the_model_the_loss_and_the_backward_pass(graphs):
    data = regression(38)
    est = estimator(compile=True)
    expected, losses = train_plainly(est.get_model(), in_batches(data, 8) * 2)
    history = est.fit(data, 2, 8, shuffle=False)
    assert_same_weights(est.get_model(), expected)
    assert history[0]["train_loss"] == pytest.approx(np.average(losses[:5], weights=[8] * 4 + [6]))
    (code,) = graphs
    assert "linear" in code
    assert "mse_loss" in code
    assert "autograd.grad" in code


@pytest.mark.variants
@pytest.mark.parametrize("middle", MIDDLES.values(), ids=MIDDLES)
def test_what_a_model_does_to_its_gradients_is_kept(graphs, middle):
    data = regression(40)
    est = estimator(model=lambda config: Net(middle), compile=True)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 8))
    est.fit(data, 1, 8, shuffle=False)
    assert_same_weights(est.get_model(), expected)


def test_a_hook_on_a_parameter_is_called(graphs):
    def model(config):
        layer = nn.Linear(4, 1)
        layer.weight.register_hook(torch.zeros_like)
        return layer

    est = estimator(model=model, compile=True)
    before = est.get_model()
    est.fit(regression(40), 1, 8)
    assert torch.equal(est.get_model().weight, before.weight)
    assert not torch.equal(est.get_model().bias, before.bias)


@pytest.mark.long
@needs_compiler
def test_a_compiled_classifier_resumes_within_an_epoch_bit_for_bit(tmp_path):
    def model(config):
        return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 3))

    def fitted(folder, **keywords):
        parts = {"model": model, "loss": None, "task": "classification", "compile": True}
        est = estimator(model_dir=tmp_path / folder, **parts)
        est.fit(classes(60), 2, 8, resume=True, **keywords)
        return est.get_model()

    fitted("interrupted", max_steps=11)
    assert_same_weights(fitted("interrupted"), fitted("whole"), 0)


@pytest.mark.long
@needs_compiler
def test_two_workers_weight_their_compiled_gradients_as_one_process():
    weights = torch.tensor([0.2, 1.0, 3.0])
    data = classes(45)
    loss = nn.CrossEntropyLoss(weights)
    with estimator(2, model=classifier, loss=loss, max_grad_norm=0.5, compile=True) as est:
        expected, _ = train_plainly(
            est.get_model(),
            in_batches(data, 8),
            lambda output, target: functional.cross_entropy(output, target, weights),
            clip=0.5,
        )
        est.fit(data, 1, 4, shuffle=False)
        assert_same_weights(est.get_model(), expected)
        assert_replicas_equal(est)


@pytest.mark.long
@needs_compiler
def test_two_workers_sum_a_large_table_in_compiled_steps():
    def model(config):
        return nn.Sequential(nn.Embedding(20_000, 4), nn.Linear(4, 1))

    data = {"x": np.arange(40) * 7, "y": regression(40)["y"]}
    with estimator(2, model=model, compile=True) as est:
        expected, _ = train_plainly(est.get_model(), in_batches(data, 8), mse)
        est.fit(data, 1, 4, shuffle=False)
        assert_same_weights(est.get_model(), expected)
