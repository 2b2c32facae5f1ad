"""What the jobs on separate hosts share: their rows, a Spark cluster, and a checked fit."""

import socket

import torch

from orca import OrcaContext, init_orca_context
from tests.deployment.hosts import MASTER
from tests.support import COLUMNS, assert_same_weights, on_workers, train_plainly

X = torch.arange(203.0)[:, None].mul(torch.tensor([1.0, 2, 3, 4])).sin()
# The rows of ``table()``, as one batch.
BATCH = (X, X[:, 0] * 2)


def table():
    features = "array(sin(id), sin(2 * id), sin(3 * id), sin(4 * id)) x"
    return OrcaContext.get_spark_session().range(0, 203, 1, 3).selectExpr(features, "sin(id) * 2 y")


def standalone(hosts, count=2, cores=2, nodes=2, conf=None):
    """Start a Spark cluster of ``count`` hosts, and a context on it."""
    conf = hosts.spark(count, cores) | (conf or {})
    init_orca_context("standalone", cores, "512m", nodes, master=MASTER, conf=conf)


def trained(est, epochs=3, batch_size=102, **options):
    """Return the estimator after a fit that gave the weights of plain PyTorch."""
    expected, _ = train_plainly(est.get_model(), [BATCH] * epochs)
    history = est.fit(table(), epochs, batch_size, **COLUMNS, **options)
    assert [each["batch_count"] for each in history] == [1] * epochs
    assert_same_weights(est.get_model(), expected)
    return est


def places(est):
    return sorted(on_workers(est, lambda _: socket.gethostname()))
