"""Trains on a Ray cluster of two hosts, and then cuts the link between them."""

import os
import socket

import pytest
import torch
from torch import nn

from orca import OrcaContext, init_orca_context
from orca.errors import ClusterError, WorkerError
from orca.learn.pytorch.callbacks import Callback
from tests.support import (
    COLUMNS,
    as_spark,
    assert_replicas_equal,
    assert_same_weights,
    classes,
    classifier,
    in_batches,
    on_ray,
    on_workers,
    train_plainly,
)

socket.gethostname = lambda: "driver"  # As on real hosts, the workers cannot use this one's files.
init_orca_context(cores=2, ray_address="10.77.0.1:6379")
data, loss = classes(203), nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))
df = as_spark(OrcaContext.get_spark_session(), data, [150, 0, 53])
est = on_ray(2, model=classifier, loss=loss, timeout=20, max_retries=0)
expected, _ = train_plainly(est.get_model(), in_batches(data, 203) * 5, loss)
est.fit(df, epochs=5, batch_size=64, **COLUMNS)
assert est.num_workers == 4
assert_same_weights(est.get_model(), expected)
assert_replicas_equal(est)
assert len(est.predict(df)) == 203


def describe(operator):
    hosts = operator._services.collective._hosts
    node = os.path.basename(os.environ["HOME"])
    return node, operator.local_rank, hosts.local.size, hosts.several


places = [(f"10.77.0.{node}", rank, 2, True) for node in (1, 2) for rank in (0, 1)]
assert sorted(on_workers(est, describe)) == places


class Missing:
    def __reduce__(self):
        return __import__, ("not_installed",)


with pytest.raises(ClusterError, match="lacks the module 'not_installed'"):
    est.evaluate(df, info={"needs": Missing()})


class Cut(Callback):
    def after_train_iter(self, runner):
        if runner.global_step == 20 and os.environ["HOME"].endswith(".1"):
            os.system("ip link set near down")


with pytest.raises(WorkerError, match="Gave up after 0"):
    est.fit(df, epochs=1000, batch_size=8, callbacks=[Cut()])
assert 5 < est.get_state_dict()["global_step"] <= 20
