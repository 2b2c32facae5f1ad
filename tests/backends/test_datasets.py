"""Rows belong to a group of workers, apart from any model or batch size."""

import dataclasses
import secrets

import pytest
import torch
from torch import nn

from orca._arrow.selection import Selection
from orca._batches.feeds.feed import BatchOptions
from orca._driver.sources.choice import source_for
from orca._driver.sources.sources import Source
from orca._training.protocol import RunPlan
from orca._workers.backends.choice import backend_for
from orca._workers.backends.group import Group
from orca._workers.jobs.base import Build, Job
from orca._workers.jobs.cached_rows import MakeCached
from orca._workers.jobs.calls import Evaluate
from orca._workers.jobs.rows import CachedRows
from orca.errors import WorkerError
from orca.learn.pytorch.callbacks import Callback
from tests.support import adam, assert_same_weights, estimator, mse, noisy_mlp, regression

DATA = {key: values.astype(float) for key, values in regression(101).items()}


class Held(Job):
    def run(self, worker, argument):
        return {number: each.rows for number, each in worker.datasets.items()}


class Kept(Source):
    """Delivers its rows to a group once."""

    deliveries = 0

    def deliver(self, group, share=1.0):
        if not group.has_cached_rows:
            self.deliveries += 1
            source = source_for(self.data, self.selection, self.recipe, self.settings, True)
            rows = source.deliver(group)
            self.held = group.run(Held())
            self.key = secrets.token_hex(8)
            preparation = self.recipe.preparation(rows.selection, self.settings)
            group.run(MakeCached(self.key, rows.number, preparation, BatchOptions("train", 32)))
            group.has_cached_rows = True
        return CachedRows(self.key)


def test_rows_arrive_before_any_model_and_serve_several(workers):
    state = estimator(workers)._driver.state
    group = Group(backend_for(state.recipe, state.settings))
    try:
        group.join()
        kept = Kept(DATA, Selection(), state.recipe, state.settings)
        rows = kept.deliver(group)
        assert sum(held[0] for held in kept.held) == 101
        for size, model in ((1, nn.Linear(4, 1)), (32, nn.Linear(4, 1).double())):
            group.run(Build(dataclasses.replace(state.recipe, model=model), state.settings, None))
            x, y = (torch.tensor(DATA[key], dtype=model.weight.dtype) for key in "xy")
            stats = group.run(Evaluate(RunPlan(), rows, size))[0]
            assert stats["val_loss"] == pytest.approx(mse(model(x), y).item(), 1e-5)
    finally:
        group.backend.end()


@pytest.mark.variants
@pytest.mark.parametrize("memory", [None, "1k"])
def test_kept_rows_outlast_a_users_exception_and_change_no_weight(workers, backend, memory):
    class Fails(Callback):
        def after_train_iter(self, runner):
            if runner.rank == runner.size - 1:
                raise ZeroDivisionError

    options = {"backend": backend, "model": noisy_mlp, "optimizer": adam, "worker_memory": memory}
    with estimator(workers, **options) as est, estimator(workers, **options) as plain:
        driver = est._driver
        kept = Kept(DATA, Selection(), driver.state.recipe, driver.state.settings)
        for size in (4, 16):
            driver.fit(kept, None, RunPlan(), epochs=1, batch_size=size)
            with pytest.raises(WorkerError, match="ZeroDivisionError"):
                est.fit(DATA, callbacks=[Fails()])
        est.evaluate(DATA)
        assert kept.deliveries == 1
        assert driver.supervisor.group.run(Held()) == [{}] * workers
        for size in (4, 16):
            plain.fit(DATA, batch_size=size)
        assert_same_weights(est.get_model(), plain.get_model(), tolerance=0)
