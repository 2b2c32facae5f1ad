"""A worker gets a made-up GPU of an executor that dynamic allocation starts for it."""

import os
import sys
from pathlib import Path

from pyspark.sql import SparkSession

from tests.support import COLUMNS, as_spark, estimator, on_workers, regression

discovery = Path("gpus").absolute()
discovery.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["5"]}'\n""")
discovery.chmod(0o700)
conf = {
    "spark.worker.resource.gpu.discoveryScript": str(discovery),
    "spark.worker.resource.gpu.amount": "1",
    "spark.executor.resource.gpu.amount": "1",
    "spark.executor.cores": "2",
    "spark.executor.instances": "2",
    "spark.executor.memory": "512m",
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.executorIdleTimeout": "5s",
    "spark.dynamicAllocation.shuffleTracking.enabled": "true",
}
if sys.argv[1] != "spark":  # Ray refuses to take all executors.
    conf["spark.executor.instances"] = "1"
spark = SparkSession.builder.master("local-cluster[2,2,512]").config(map=conf).getOrCreate()
with estimator(backend=sys.argv[1], device="auto") as trained:
    assert trained.fit(as_spark(spark, regression(9), [9]), **COLUMNS)[0]["num_samples"] == 9
    assert on_workers(trained, lambda _: os.environ["CUDA_VISIBLE_DEVICES"]) == ["5"]
