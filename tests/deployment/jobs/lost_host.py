"""Loses a host in the second epoch. The arguments are a back end, and "back" or "for good"."""

import os
import socket
import sys
import threading
import time

import pytest
import torch

from orca.learn.pytorch.callbacks import Callback
from tests.deployment.hosts import Hosts
from tests.deployment.jobs.on_hosts import X, places, standalone, table, trained
from tests.support import estimator, wait_until


class Stalls(Callback):
    def before_train_epoch(self, runner):
        doomed = socket.gethostname() == "host3" and not os.path.exists("/tmp/back")
        if runner.epochs == 1 and doomed:
            time.sleep(600)


def losing_host3(est, returns):
    def disturb():
        wait_until(lambda: est._driver.state.progress[0] == 1, 400)
        hosts.lose(3)
        if returns:
            hosts.start(3, "touch /tmp/back; " + hosts._commands[3])

    threading.Thread(target=disturb, daemon=True).start()
    return trained(est, callbacks=Stalls())


backend, fate = sys.argv[1:]
hosts = Hosts()
standalone(hosts)
if fate == "back":
    est = losing_host3(estimator(backend=backend), returns=True)
    assert est.num_workers == 2 and set(places(est)) <= {"host2", "host3"}
    found = [row.prediction for row in est.predict(table()).to_spark_df().collect()]
    torch.testing.assert_close(torch.tensor(found), est.get_model()(X)[:, 0].detach())
    assert ("ray" in sys.modules) == (backend != "spark")
else:
    with pytest.warns(UserWarning, match=r"Going on with 1. Each step keeps the rows of all 2"):
        est = losing_host3(estimator(backend=backend, min_workers=1, timeout=30), returns=False)
    assert places(est) == ["host2"]
