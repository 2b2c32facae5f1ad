"""With compile=True one graph holds forward, loss and backward, and trains as plain PyTorch."""

import shutil
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils import checkpoint

from orca._training import compiled_step
from orca.errors import WorkerError
from orca.learn.pytorch.callbacks import Callback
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
traces_backward = pytest.mark.skipif(
    not hasattr(torch._dynamo.config, "trace_autograd_ops"),
    reason="this torch compiles no backward pass into the graph",
)


@pytest.fixture
def graphs(monkeypatch):
    """Has torch record its graphs and run them without generating code, which takes long."""
    found = []

    def backend(inductor, graph, inputs, **options):
        found.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    # set_stance(force_backend=...) would switch off fullgraph, and so hide the fallback.
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", backend)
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


@traces_backward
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


@traces_backward
def test_bf16_is_part_of_the_graph(graphs):
    class InBf16(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x).float()

    data = regression(40)
    est = estimator(precision="bf16", compile=True)
    expected, _ = train_plainly(InBf16(*est.get_model()), in_batches(data, 8))
    est.fit(data, 1, 8, shuffle=False)
    assert_same_weights(est.get_model(), expected)
    assert "autograd.grad" in graphs[0]


def halve(model):
    model[0].register_forward_hook(lambda layer, inputs, output: output / 2)


def damp(model):
    model[2].register_full_backward_hook(lambda layer, inputs, outputs: (inputs[0] / 2,))


def tie(model):
    model[1].weight = model[0].weight


@pytest.mark.parametrize("change", [halve, damp, tie])
def test_a_callback_may_change_a_compiled_model(graphs, change):
    class Change(Callback):
        def before_train_epoch(self, runner):
            if runner.epochs == 1:
                change(runner.model)

    def model(config):
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))

    def plain_sgd(model, config=None):
        return torch.optim.SGD(model.parameters(), lr=0.05)

    data = regression(32)
    batches = in_batches(data, 8)
    est = estimator(model=model, optimizer=plain_sgd, compile=True)
    expected, _ = train_plainly(est.get_model(), batches, optimizer=plain_sgd)
    change(expected)
    expected, _ = train_plainly(expected, batches, optimizer=plain_sgd)
    est.fit(data, 2, 8, shuffle=False, callbacks=[Change()])
    assert_same_weights(est.get_model(), expected)


def test_an_error_within_the_graph_is_explained(graphs):
    data = {"x": np.arange(24) % 9, "y": regression(24)["y"]}
    data["x"][10] = 50
    est = estimator(model=lambda config: nn.Embedding(9, 1), compile=True)
    with pytest.raises(WorkerError, match="holds the id 50"):
        est.fit(data, 1, 8, shuffle=False)


def test_a_disabled_compiler_leaves_the_usual_step(graphs):
    data = regression(24)
    est = estimator(model=lambda config: Net(MIDDLES["batch norm"]), compile=True)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 8))
    with torch._dynamo.config.patch(disable=True):
        est.fit(data, 1, 8, shuffle=False)
    assert_same_weights(est.get_model(), expected)


def test_code_that_was_pickled_from_a_script_is_part_of_the_graph(graphs):
    def middle(net, x):
        return functional.relu(x)

    # On a worker, such code has globals of its own, which only bear the name of the script.
    scope = {"__name__": "__main__", "__builtins__": __builtins__, "functional": functional}
    of_script = types.FunctionType(middle.__code__, scope)

    def model(config):
        layer = nn.Identity()
        layer.forward = types.MethodType(of_script, layer)
        return nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 1))

    data = regression(32)
    est = estimator(model=model, compile=True)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 8))
    with mock.patch.object(compiled_step, "logger") as logger:
        est.fit(data, 1, 8, shuffle=False)
    logger.debug.assert_not_called()  # It reports the fallback.
    assert_same_weights(est.get_model(), expected)
    assert "relu" in graphs[0]
    assert scope["__name__"] == "__main__"


class TwoBiases(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.first = nn.Parameter(torch.zeros(4))
        self.second = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return super().forward(torch.tanh(x + self.first + self.second))


@pytest.mark.long
@needs_compiler
def test_equal_gradients_are_each_clipped_once():
    data = regression(40)
    torch.compiler.reset()  # After too many other models, torch would compile no more.
    est = estimator(model=lambda config: TwoBiases(), max_grad_norm=0.3, compile=True)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 8), clip=0.3)
    est.fit(data, 1, 8, shuffle=False)
    assert_same_weights(est.get_model(), expected)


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
