"""A job for spark-submit, which trains with Ray on two executors. It cannot import ``tests``."""

import sys

import psutil
import pytest
from digits import digits_job, ray_token

from orca import OrcaContext, init_orca_context
from orca._runtime.cluster import ray_on_spark
from orca.errors import ClusterError

context = init_orca_context("local", cores=7, conf={"spark.executor.cores": 1})
assert context.master == "spark://127.0.0.1:7077"
assert context.getConf().get("spark.executor.cores") == "2"
spark = OrcaContext.get_spark_session()
est = digits_job(spark, sys.argv[1])
ray = OrcaContext.get_ray_context()
assert (ray.num_ray_nodes, ray.ray_node_cpu_cores) == (2, 1)
token = ray_token()
assert token not in str([context.getConf().getAll(), context.environment])
assert not any(token in " ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
greedy = [{"Resources": {"NODE_ID_AS_RESOURCE": 1, "CPU": 2}}] * 2  # As setup_ray_cluster's are.
with pytest.raises(ClusterError, match="Ray holds 4 of the executors' 4 cores"):
    ray_on_spark.require_free_slot(spark, greedy)
print("finished", token)
