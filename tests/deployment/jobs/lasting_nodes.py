"""Ray on executors under dynamic allocation: it grows, replaces a node, shrinks and ends."""

import os
import signal
import sys
from pathlib import Path

import psutil
from pyspark.sql import SparkSession

from orca._runtime.cluster import ray_nodes
from orca._runtime.cluster.runtime import RayCluster
from tests.support import (
    COLUMNS,
    as_spark,
    assert_same_weights,
    in_batches,
    on_ray,
    regression,
    train_plainly,
    wait_until,
)

conf = {
    "spark.executor.cores": "2",
    "spark.executor.instances": "1",
    "spark.executor.memory": "512m",
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.shuffleTracking.enabled": "true",
    "spark.ui.enabled": "false",
}
spark = SparkSession.builder.master("local-cluster[3,2,512]").config(map=conf).getOrCreate()
data = regression(20)
df = as_spark(spark, data, [20])
with on_ray(num_workers=2) as estimator:
    expected, _ = train_plainly(estimator.get_model(), in_batches(data, 20) * 2)
    estimator.fit(df, **COLUMNS)
    nodes = RayCluster.nodes()
    assert len(nodes) == 2

    family = psutil.Process().children(recursive=True)
    raylets = [each for each in family if each.name() == "raylet"]
    socket = f"--raylet_socket_name={nodes[0]['RayletSocketName']}"
    next(each for each in raylets if socket in each.cmdline()).kill()
    estimator.fit(df, **COLUMNS)
    assert estimator.num_workers == 2
    assert_same_weights(estimator.get_model(), expected)
    nodes += RayCluster.nodes()

ray_nodes._IDLE_SECONDS = 1
wait_until(lambda: len(RayCluster.nodes()) == 1, 120)
folders = {Path(node["RayletSocketName"]).parents[3] for node in nodes}
print("folders", *folders)
sys.stdout.flush()
os.kill(os.getpid(), signal.SIGKILL)
