"""A rank's error reaches the driver, even if leaving the group waits for the other ranks."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

from orca.compat import galileo
from orca.errors import WorkerError
from tests.support import estimator, regression

STUCK_SECONDS = 60


def wait_when_destroyed():
    """Make gloo behave as NCCL does while another rank is in a collective."""
    destroy = dist.destroy_process_group

    def destroy_late():
        time.sleep(STUCK_SECONDS)
        destroy()

    dist.destroy_process_group = destroy_late


def fails_on_rank_one(output, target):
    if dist.get_rank() == 1:
        raise ValueError("a bad batch")
    dist.all_reduce(torch.zeros(1))
    return (output - target).square().mean()


def test_an_error_is_reported_before_the_group_is_destroyed():
    with estimator(2, loss=fails_on_rank_one, initialization_hook=wait_when_destroyed) as est:
        est.predict({"x": regression(4)["x"]})
        start = time.monotonic()
        with pytest.raises(WorkerError, match="rank 1 failed: ValueError: a bad batch"):
            est.fit(regression(16), batch_size=4)
    assert time.monotonic() - start < STUCK_SECONDS / 2


def test_a_galileo_trainer_raises_while_its_group_is_still_closing(monkeypatch):
    released = threading.Event()
    closed = threading.Event()

    def close_late(worker):
        released.wait(STUCK_SECONDS)
        closed.set()

    class Fails(galileo.Trainer):
        def do_train(self):
            raise ValueError("a bad batch")

    monkeypatch.setattr("orca._workers.worker.Worker.close", close_late)
    monkeypatch.setattr("orca.compat.galileo._processes._CLOSE_SECONDS", 0.1)
    with pytest.raises(ValueError, match="a bad batch"):
        Fails(torch.nn.Linear(1, 1)).train(inputs_fn=lambda **keywords: [])
    assert not closed.is_set()
    released.set()
