"""Workers where Python does not fork by default, or lacks some of Linux's calls."""

import multiprocessing
import os
import subprocess
import sys
import time

import pytest

from orca._workers.backends.local import fork_server
from tests.support import ROOT, estimator, is_gone, regression, run, wait_until

PROGRAM = ROOT / "tests/backends/programs/spawned_loaders.py"


@pytest.mark.long
@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_a_loaders_processes_have_the_scripts_code_and_send_its_classes_back(method):
    run([sys.executable, PROGRAM, method])


def test_shards_behind_a_loader_need_no_default_of_fork():
    def spawn_by_default():
        multiprocessing.set_start_method("spawn", force=True)

    with estimator(2, config={"num_workers": 1}, initialization_hook=spawn_by_default) as est:
        assert est.fit(regression(16), batch_size=4)[0]["num_samples"] == 16


def test_a_dead_ranks_own_processes_are_ended_without_waitid(monkeypatch):
    monkeypatch.delattr(os, "waitid", raising=False)
    command = ["sh", "-c", "sleep 60 & echo $!"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as rank:
        child = int(rank.stdout.readline())
        ranks = {rank.pid}
        while ranks:
            fork_server._reap(ranks)
            time.sleep(0.01)
    wait_until(lambda: is_gone(child))
