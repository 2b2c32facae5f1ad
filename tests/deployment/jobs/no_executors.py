"""Trains once dynamic allocation has removed every executor.

The arguments are a back end, and the cluster's size as JSON.
"""

import json
import sys

from orca import OrcaContext
from orca._runtime.cluster import executors
from tests.deployment.hosts import Hosts
from tests.deployment.jobs.on_hosts import standalone, trained
from tests.support import estimator, wait_until

backend, size = sys.argv[1], json.loads(sys.argv[2])
conf = size.pop("conf", {}) | {
    "spark.dynamicAllocation.enabled": True,
    "spark.dynamicAllocation.executorIdleTimeout": "5s",
    "spark.dynamicAllocation.shuffleTracking.enabled": True,
}
hosts = Hosts()
standalone(hosts, **size, conf=conf)
wait_until(lambda: not executors.live_cores(OrcaContext.get_spark_session()))
assert trained(estimator(backend=backend, num_workers=2)).num_workers == 2
