"""Checks a cluster of two hosts, and then blocks each way that a host must call."""

import sys

import pytest

from orca import check_cluster
from orca.errors import ClusterError
from tests.deployment.hosts import Hosts
from tests.deployment.jobs.on_hosts import standalone, table, trained
from tests.support import estimator

backend = sys.argv[1]
hosts = Hosts()
standalone(hosts)
report = check_cluster(backend=backend)
assert report["ok"] and len(report["reach"]) == 3
assert sorted(each["host"] for each in report["workers"]) == ["host2", "host3"]
assert sorted(each["host"] for each in report["executors"]) == ["host2", "host3"]
for target, message in (3, r"another at 10.88.0.3:\d+"), (1, r"the driver at 10.88.0.1:\d+"):
    if backend == "spark" or target != 1:
        hosts.block(2, target)
        with pytest.raises(ClusterError, match=f"host2 cannot reach {message}"):
            trained(
                estimator(backend=backend, num_workers=3 if target == 1 else None, max_retries=0)
            )
        hosts.block(2, target, "del")
with trained(estimator(backend=backend)) as est:
    hosts.block(2, 3)
    with pytest.raises(ClusterError, match=r"cannot reach the worker at grpc://10.88.0.3:\d+"):
        est.predict(table())
