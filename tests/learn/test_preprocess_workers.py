"""``preprocess`` in processes beside each worker."""

import os

import numpy as np
import psutil
import pytest
import torch

from orca.errors import WorkerError
from orca.learn.pytorch.callbacks import Callback
from tests.support import (
    COLUMNS,
    as_pandas,
    assert_same_weights,
    estimator,
    predictions,
    regression,
)

FRAME = as_pandas(regression(50))


def stacked(columns):
    return np.stack(columns["x"])


def noisy(columns):
    return torch.tensor(stacked(columns)).float() + torch.randn(4) + np.random.rand()


def trained(workers=1, memory=None, **options):
    with estimator(workers, worker_memory=memory, **options) as est:
        history = est.fit(FRAME, 2, 4, validation_data=FRAME, **COLUMNS)
        return est.get_model(), history, predictions(est.predict(FRAME, 4)).tolist()


@pytest.mark.parametrize(("workers", "memory"), [(1, None), (2, 1000)])
def test_the_results_are_those_without_them(workers, memory):
    found, wanted = (
        trained(workers, memory, preprocess=stacked, preprocess_workers=n) for n in (2, 0)
    )
    assert_same_weights(found[0], wanted[0], tolerance=0)
    assert found[1:] == wanted[1:]


def test_each_batch_has_its_own_random_numbers_however_many_processes_there_are():
    one, three = (trained(preprocess=noisy, preprocess_workers=n) for n in (1, 3))
    assert one[1:] == three[1:]
    seen = []

    class Sees(Callback):
        def before_train_iter(self, runner):
            seen.append(tuple(runner.batch[0][0, :2].tolist()))

    def marks(columns):
        return torch.tensor([[os.getpid(), np.random.rand(), 0, 0]] * len(columns["x"])) / 2**23

    estimator(preprocess=marks, preprocess_workers=2).fit(FRAME, 2, 10, callbacks=Sees(), **COLUMNS)
    pids = [round(pid * 2**23) for pid, _ in seen]
    assert len({draw for _, draw in seen}) == 10 and len(set(pids[:5]) - {os.getpid()}) == 2


def raises(columns):
    raise KeyError("no such token")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (raises, r"(?s)no such token.*in raises"),
        (lambda _: os._exit(1), "runs preprocess has died"),
    ],
)
def test_a_failure_is_reported_and_no_process_is_left(function, message):
    before = psutil.Process().children()
    with pytest.raises(WorkerError, match=message):
        estimator(preprocess=function, preprocess_workers=2).fit(FRAME, 1, 4, **COLUMNS)
    estimator(preprocess=stacked, preprocess_workers=2).fit(FRAME, 1, 4, max_steps=2, **COLUMNS)
    assert set(psutil.Process().children()) <= set(before)


def test_without_a_preprocess_they_are_refused():
    with pytest.raises(ValueError, match="preprocess_workers has no effect"):
        estimator(preprocess_workers=1)


def test_generators_that_the_function_owns_do_not_repeat_in_each_fork():
    numpy, own, seen = np.random.default_rng(0), torch.Generator(), []

    def draws(columns):
        row = torch.tensor([numpy.random(), torch.rand((), generator=own), 0, 0])
        return row.float().expand(len(columns["x"]), 4)

    class Sees(Callback):
        def before_train_iter(self, runner):
            seen.append(runner.batch[0][0, :2].tolist())

        def after_train_epoch(self, runner):
            runner.epoch_stats["distinct"] = len(set(np.ravel(seen)))

    est = estimator(preprocess=draws, preprocess_workers=2)
    assert est.fit(FRAME, 2, 10, callbacks=Sees(), **COLUMNS)[-1]["distinct"] == 20
