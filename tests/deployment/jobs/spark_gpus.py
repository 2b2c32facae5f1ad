"""Trains in Spark tasks on an executor that has two made-up GPUs."""

import json
import os
from pathlib import Path

import pytest
import torch
from pyspark.sql import SparkSession

from orca.errors import ClusterError
from tests.support import COLUMNS, as_spark, assert_same_weights, estimator, on_workers, regression

found = json.dumps({"name": "gpu", "addresses": ["4", "5"]})
Path("gpus").write_text(f"#!/bin/sh\necho '{found}'")
Path("gpus").chmod(0o755)
conf = {f"spark.{who}.resource.gpu.amount": "2" for who in ("worker", "executor")}
conf["spark.worker.resource.gpu.discoveryScript"] = os.path.abspath("gpus")
spark = SparkSession.builder.master("local-cluster[1,4,1024]").config(map=conf).getOrCreate()
data = regression(20)
df, local = as_spark(spark, data, [20]), estimator(2)
est = estimator(2, backend="spark", device="auto")
for each in est, local:
    each.fit(df, 2, 4, **COLUMNS)
assert sorted(on_workers(est, lambda _: os.environ["CUDA_VISIBLE_DEVICES"])) == ["4", "5"]
if not torch.cuda.is_available():
    assert_same_weights(est.get_model(), local.get_model(), tolerance=0)
with pytest.raises(ClusterError, match=r"a GPU each.*room for 2"):
    estimator(3, backend="spark", device="cuda").fit(data)
