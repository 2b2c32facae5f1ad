"""Starts its own Spark and Ray, and checks that orca uses them and leaves them running."""

import os

import pytest
import ray
import torch
from pyspark.sql import SparkSession

from orca import init_orca_context, stop_orca_context
from orca.errors import ClusterError
from tests.support import COLUMNS, as_spark, on_ray, on_workers, regression, wait_until

spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
ray.init(address="local", num_cpus=3, num_gpus=2, include_dashboard=False)
assert init_orca_context() is spark.sparkContext
est = on_ray(2, device="auto")
if not torch.cuda.is_available():
    with pytest.warns(UserWarning, match="GPUs that torch cannot use"):
        est.fit(as_spark(spark, regression(9), [9]), **COLUMNS)
assert sorted(on_workers(est, lambda _: os.environ["CUDA_VISIBLE_DEVICES"])) == ["0", "1"]
with pytest.raises(ClusterError, match=r"3 workers need 3 GPUs.*has 2"):
    on_ray(3, device="cuda").fit(regression(9))
stop_orca_context()
assert spark.range(3).count() == 3
wait_until(lambda: ray.available_resources().get("GPU") == 2)
