"""A step of ``from_table``'s ensemble, beside a bare loop of the same matrix products."""

import statistics
import time

import numpy as np
import pyarrow as pa
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.subject import timed
from benchmarks.workloads import SEED, WORKLOADS
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback

ROWS = 100_000
PRODUCTS = {torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm, torch.ops.aten.baddbmm}


class Products(TorchDispatchMode):
    """Records the matrix products that run within it."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.overloadpacket in PRODUCTS:
            self.calls.append((operation, arguments, keywords or {}))
        return operation(*arguments, **(keywords or {}))

    @torch.no_grad()
    def repeat(self):
        for operation, arguments, keywords in self.calls:
            operation(*arguments, **keywords)


class InTurn(Callback):
    """Records the first step's products. It then times each step, and those products after it."""

    def before_run(self, runner):
        self.products = Products()
        self.steps = []
        self.bare = []

    def before_train_iter(self, runner):
        if not self.products.calls:
            self.products.__enter__()
        self.began = time.perf_counter()

    def after_train_iter(self, runner):
        self.steps.append(time.perf_counter() - self.began)
        if len(self.steps) == 1:
            self.products.__exit__(None, None, None)
        self.bare.append(timed(self.products.repeat))

    def after_train_epoch(self, runner):
        runner.epoch_stats["step_ms"] = 1e3 * statistics.median(self.steps)
        runner.epoch_stats["products_ms"] = 1e3 * statistics.median(self.bare)
        self.products = None


def ensemble_step(name, contender):
    torch.set_num_threads(1)
    rows = pa.table(WORKLOADS[name].table(np.random.default_rng(SEED), ROWS)).to_pandas()
    with Estimator.from_table("regression", backend="local", seed=SEED, use_tqdm=False) as est:
        (epoch,) = est.fit(rows, epochs=1, label_cols="y", callbacks=InTurn())
    return {key: epoch[key] for key in ("step_ms", "products_ms", "batch_count")}
