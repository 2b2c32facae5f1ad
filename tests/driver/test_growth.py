"""Files, memory and work do not grow from call to call, or faster than the data."""

import gc
import os
import pickle
import tracemalloc
import weakref
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch import nn

from orca._batches.tensors import TensorPart
from orca._driver.sources import sources
from orca._model import checkpoint_file
from orca._runtime.cluster import shipping
from orca._workers.backends.local.backend import LocalProcesses
from orca.learn.pytorch import Estimator
from tests.support import COLUMNS, as_spark, assert_same_weights, estimator, regression, wait_until

DATA = regression(8)


def large(config=None):
    return nn.Sequential(nn.Linear(4, 1200), nn.Linear(1200, 1200), nn.Linear(1200, 1))  # 5.8 MB


def test_model_dir_keeps_three_files_over_all_calls_and_leaves_other_runs_alone(tmp_path):
    estimator(model_dir=tmp_path).fit(DATA)
    est = estimator(model_dir=tmp_path)
    for _ in range(5):
        est.fit(DATA)
    assert sorted(os.listdir(tmp_path)) == [f"checkpoint-00000{n}.ckpt" for n in (1, 4, 5, 6)]


def test_a_late_checkpoint_pickles_no_more_epochs_than_an_early_one(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_file, "_BLOCK_EPOCHS", 4)
    history = estimator(model_dir=tmp_path).fit(DATA, 18)
    assert len(torch.load(Estimator.latest_checkpoint(tmp_path))["history"]) == 2
    assert estimator(model_dir=tmp_path).fit(DATA, 19, resume=True)[:18] == history


def test_the_work_on_a_wide_frame_grows_with_its_columns():
    def reads(count):
        table = pd.DataFrame(np.ones((1500, count)))
        with mock.patch.object(
            TensorPart, "read", autospec=True, side_effect=TensorPart.read
        ) as read:
            estimator(model=nn.Linear(count, 1)).predict(table, 500, table.columns)
        return read.call_count

    assert reads(900) == 3 * reads(300)


def test_a_model_instance_travels_once():
    est = estimator(2, model=large(), optimizer=None)
    size, before = len(pickle.dumps(large())), est.get_model()
    source = len(shipping.pack(estimator()._driver.state.servable()))  # orca's own goes along.
    assert len(shipping.pack(est._driver.state.servable())) - source < 1.05 * size
    sent, send = [], LocalProcesses.send

    def counted(self, job, hands):
        sent.append(len(shipping.dumps(job)))
        send(self, job, hands)

    with mock.patch.object(LocalProcesses, "send", counted):
        est.evaluate(DATA)
    assert size * 0.9 < sum(sent) < 1.2 * size
    assert_same_weights(est.get_model(), before, tolerance=0)


def test_the_driver_never_holds_a_second_copy_of_its_arrays(monkeypatch):
    data, est, peak = regression(2_000_000), estimator(2), [0]
    size, send = sum(each.nbytes for each in data.values()), LocalProcesses.send
    expected = est.evaluate(data, 100_000)

    def watched(self, job, hands):
        peak[0] = max(peak[0], pa.total_allocated_bytes() - before)
        send(self, job, hands)

    monkeypatch.setattr(sources, "_ROUND_BYTES", 1 << 20)
    monkeypatch.setattr(LocalProcesses, "send", watched)
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        assert est.evaluate(data, 100_000) == expected
        assert peak[0] + tracemalloc.get_traced_memory()[1] < size * 0.9
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("call", ["fit", "evaluate", "predict"])
def test_a_call_frees_its_batches_without_the_cycle_collector(call):
    class Notes(nn.Linear):
        def forward(self, x):
            batches.append(weakref.ref(x))
            return super().forward(x)

    batches, est = [], estimator(model=lambda config: Notes(4, 1))
    getattr(est, call)(DATA)  # The first call of a process imports, which leaves frames behind.
    batches.clear()
    gc.disable()
    try:
        getattr(est, call)(DATA)
        assert batches and all(batch() is None for batch in batches)
    finally:
        gc.enable()


def test_a_spark_job_leaves_no_file_on_the_drivers_disk(spark):
    df, est = as_spark(spark, DATA, [8]), estimator()

    def files_after_some_jobs():
        est.evaluate(df, **COLUMNS)
        est.transform(df, "x").collect()
        return set(os.listdir(spark.sparkContext._temp_dir))

    assert files_after_some_jobs() >= files_after_some_jobs()


@pytest.mark.long
def test_predict_leaves_no_trail_of_models_on_the_drivers_disk(spark):
    def used():
        return sum(each.stat().st_size for each in os.scandir(spark.sparkContext._temp_dir))

    df, est, before = as_spark(spark, DATA, [8]), estimator(model=large, max_grad_norm=1e-3), used()
    for _ in range(8):
        est.fit(DATA)
        for _ in range(2):
            est.predict(df, feature_cols="x").uncache()
    gc.collect()
    assert wait_until(lambda: used() - before < 5 * 5.8e6, 20)
