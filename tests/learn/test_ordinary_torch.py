"""What plain PyTorch trains, orca trains. The generated tests cover LBFGS and sparse clipping."""

import io
import shutil
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from orca.errors import WorkerError
from orca.learn.pytorch.callbacks import Callback
from tests.support import (
    ROOT,
    assert_replicas_equal,
    assert_same_weights,
    estimator,
    in_batches,
    mse,
    regression,
    sgd,
)

DATA = regression(24)


def test_a_lazy_model_trains_alike_on_any_number_of_workers(tmp_path):
    def lazy(config):
        return nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.Linear(8, 8), nn.LazyLinear(1))

    one, two, loaded = (estimator(workers, model=lazy) for workers in (1, 2, 1))
    history = one.fit(DATA, 3, 8, shuffle=False)
    two.fit(DATA, 3, 4, shuffle=False)
    assert_replicas_equal(two)
    loaded.load(two.save(tmp_path / "m"))
    assert_same_weights(loaded.get_model(), one.get_model())
    assert history[-1]["train_loss"] < history[0]["train_loss"]


def test_a_lazy_layer_does_not_take_the_rows_of_a_scalar_column_for_features(workers):
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.Linear(3, 1))
    est = estimator(workers, model=model)
    est.fit({"a": DATA["y"], "y": DATA["y"]}, feature_cols="a", label_cols="y")
    assert est.get_model()[0].weight.shape == (3, 1)


@pytest.mark.variants
@pytest.mark.parametrize(
    "make",
    [
        torch.jit.script,
        lambda layer: nn.Sequential(torch.jit.trace(layer, torch.ones(2, 4))),
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
    ids=["script", "trace", "weight_norm", "parametrized", "pruned"],
)
def test_an_instance_that_resists_copying_trains_with_its_optimizer(workers, make):
    with warnings.catch_warnings(action="ignore"):
        model = make(nn.Linear(4, 1))
        est = estimator(workers, model=model, optimizer=(optimizer := sgd(model)))
        for _ in range(2):
            est.fit(DATA, batch_size=24, shuffle=False)
            est.shutdown()
            optimizer.zero_grad()
            mse(model(torch.as_tensor(DATA["x"])), torch.as_tensor(DATA["y"])).backward()
            optimizer.step()
        assert_same_weights(est.get_model(), model)


def test_lbfgs_refuses_accumulation():
    est = estimator(optimizer=lambda m, c: torch.optim.LBFGS(m.parameters()), accumulate_steps=2)
    with pytest.raises(WorkerError, match=r"LBFGS.*accumulate_steps"):
        est.fit(DATA)


def test_one_local_worker_has_a_rank_and_leaves_no_process_group_behind():
    def own_batches(config):
        batches = [tuple(map(torch.as_tensor, each)) for each in in_batches(DATA, 8)]
        yield from batches[torch.distributed.get_rank() :: torch.distributed.get_world_size()]

    hook = sys.excepthook
    assert estimator().fit(own_batches, 2)[1]["num_samples"] == 24
    assert not torch.distributed.is_initialized() and sys.excepthook is hook


def test_a_callback_can_save_the_whole_model_under_mixed_precision():
    class Saves(Callback):
        def after_train_iter(self, runner):
            torch.save(runner.model, saved)

    est, saved = estimator(precision="bf16"), io.BytesIO()
    est.fit(DATA, callbacks=[Saves()])
    assert_same_weights(
        torch.load(io.BytesIO(saved.getvalue()), weights_only=False), est.get_model()
    )


def test_a_module_may_set_a_signal_handler_as_it_is_imported(backend, tmp_path, monkeypatch):
    shutil.copy(ROOT / "tests/learn/programs/handles_signals.py", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    est = estimator(2, model=__import__("handles_signals").model, backend=backend, max_retries=0)
    assert np.isfinite(est.evaluate(DATA)["val_loss"])
