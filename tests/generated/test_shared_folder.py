"""Runs that share a folder leave each other whole, however they follow and interrupt each other."""

import tempfile
from pathlib import Path

import torch
from hypothesis import strategies as st
from torch import nn

from orca.learn.pytorch.callbacks import DriverCallback
from tests.generated.harness import RIGHT, explore
from tests.support import assert_same_weights, estimator, regression

JOBS = st.tuples(st.integers(0, 1), st.sampled_from([2, 3]))
# A job, its epochs, whether it resumes, and a job that runs whole within its first epoch.
FITS = st.tuples(JOBS, st.integers(1, 5), st.booleans(), st.none() | JOBS)


def run(job, epochs, folder=None, **options):
    rows, width = job
    est = estimator(
        model=lambda config: nn.Sequential(nn.Linear(4, width), nn.Linear(width, 1)),
        model_dir=folder,
    )
    history = est.fit(regression(16, seed=rows), epochs, **options)
    return est.get_model(), history


def checksum(state_dict):
    return tuple(torch.cat([each.ravel() for each in state_dict.values()]).tolist())


def check_fits(draw):
    fits = draw(st.lists(FITS, min_size=2, max_size=4), "fits")
    furthest = {}

    def fit(job, epochs, **options):
        model, history = run(job, epochs, folder, **options)
        expected_model, expected_history = run(job, len(history))
        assert len(history) >= epochs
        assert history == expected_history
        assert_same_weights(model, expected_model, tolerance=0)
        if len(history) >= furthest.get(job, (0,))[0]:
            furthest[job] = len(history), checksum(model.state_dict())

    with tempfile.TemporaryDirectory() as folder:
        for job, epochs, resume, intruder in fits:
            waiting = [intruder] if intruder else []

            def intrude(stats, waiting=waiting):
                if waiting:
                    fit(waiting.pop(), 4)

            fit(job, epochs, resume=resume, callbacks=DriverCallback(intrude))
            files = Path(folder).glob("*.ckpt")
            stored = {checksum(torch.load(each)["models"][0]) for each in files}
            assert {weights for _, weights in furthest.values()} <= stored
    return RIGHT


def test_each_job_gets_its_own_result_and_keeps_its_last_checkpoint():
    explore(check_fits, 15, right=1)
