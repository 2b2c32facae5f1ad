"""Summing an embedding's gradient by its rows gives the bits that summing all of it does."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from orca._parallel.lookups import Lookups
from orca.learn.pytorch.callbacks import Callback
from tests.support import adam, assert_same_weights, estimator

RANDOM = np.random.default_rng(0)
# Few distinct ids, so that rows repeat within a batch and among the ranks.
DATA = {"x": RANDOM.integers(40, size=(97, 3)) * 100, "y": RANDOM.normal(size=97)}


class Tables(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.use = config["use"]
        self.twice, self.other = nn.Embedding(5000, 16, padding_idx=0), nn.Embedding(5000, 16)
        if self.use == "hooked":
            self.other.weight.register_hook(lambda gradient: gradient + 1e-3)

    def forward(self, x):
        if self.use in ("reentrant", "recomputed"):
            return checkpoint(
                lambda first: (first * self.twice(x[:, 1]) * self.other(x[:, 2])).sum(1),
                self.twice(x[:, 0]),
                use_reentrant=self.use == "reentrant",
            )
        score = (self.twice(x[:, 0]) * self.twice(x[:, 1:]).sum(1) * self.other(x[:, 2])).sum(1)
        return score + self.other.weight.mean() if self.use == "tied" else score


class Counts(Callback):
    def before_run(self, runner):
        self.summed, run = [], Lookups.run
        Lookups.run = lambda *given: self.summed.append(len(done := run(*given))) or done

    def after_train_epoch(self, runner):
        runner.epoch_stats["summed"] = max(self.summed, default=0)


@pytest.mark.parametrize(
    ("use", "workers", "accumulated", "summed"),
    [("plain", 3, 1, 2), ("tied", 2, 1, 1), ("hooked", 2, 1, 1), ("plain", 2, 5, 0)],
)
def test_the_bits_are_those_of_ddp(use, workers, accumulated, summed):
    results = []
    for options in ({}, {"bucket_cap_mb": 25}):
        given = {"config": {"use": use}, "ddp_options": options, "accumulate_steps": accumulated}
        with estimator(workers, model=Tables, optimizer=adam, **given) as est:
            results += [est.fit(DATA, 2, 2, callbacks=Counts())[-1]["summed"], est.get_model()]
    # An older torch cannot say whether a checkpoint holds the indices, so whole tables are summed.
    assert results[::2] == [summed * hasattr(torch._C._autograd.SavedTensor, "unpack_hook"), 0]
    assert_same_weights(*results[1::2], tolerance=0)
    assert not torch.equal(
        *(each.other.weight for each in (results[1], estimator(model=Tables, **given).get_model()))
    )


@pytest.mark.parametrize("use", ["reentrant", "recomputed"])
def test_lookups_under_a_checkpoint_give_the_weights_of_one_process(use):
    models = []
    for workers in 1, 2:
        with estimator(workers, model=Tables, config={"use": use}) as est:
            counts = [Counts()] * (workers - 1)
            history = est.fit(DATA, 2, 97, callbacks=counts)
            models.append(est.get_model())
    assert history[-1]["summed"] == 0
    assert_same_weights(*models)
