"""These need a real GPU, and skip without one."""

import numpy as np
import pytest
import torch
from torch import nn

from orca.errors import ClusterError
from orca.learn.metrics import AUC, Accuracy
from tests.support import (
    assert_same_weights,
    classes,
    classifier,
    estimator,
    on_workers,
    predictions,
)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DATA = classes(100)
PARTS = {"model": classifier, "loss": nn.CrossEntropyLoss(), "metrics": [Accuracy(), AUC()]}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_gpu_that_is_not_there():
    with pytest.raises(ClusterError, match="finds no GPU"):
        estimator(device="cuda").fit(DATA)


@needs_gpu
@pytest.mark.parametrize("count", [1, 2])
def test_gpus_compute_what_the_cpu_does_and_checkpoints_move(count, tmp_path, backend):
    if count > torch.cuda.device_count():
        pytest.skip(f"needs {count} GPUs")
    gpu, cpu = estimator(count, backend=backend, device="auto", **PARTS), estimator(**PARTS)
    for est in (gpu, cpu):
        est.fit(DATA, epochs=3, batch_size=100)
    assert on_workers(gpu, lambda operator: operator.use_gpu) == [True] * count
    assert_same_weights(gpu.get_model(), cpu.get_model(), tolerance=1e-4)
    gpu.save(tmp_path / "gpu")
    gpu.load(cpu.save(tmp_path / "cpu"))
    cpu.load(tmp_path / "gpu")
    for est in (gpu, cpu):
        est.fit(DATA, batch_size=100)
    np.testing.assert_allclose(*(predictions(est.predict(DATA)) for est in (gpu, cpu)), atol=1e-3)


@needs_gpu
@pytest.mark.parametrize("precision", ["bf16", "16"])
def test_mixed_precision_on_a_gpu(precision):
    est = estimator(device="cuda", precision=precision, max_grad_norm=1, **PARTS)
    est.fit(DATA, epochs=30, batch_size=10)
    assert est.evaluate(DATA)["Accuracy"] > 0.9
