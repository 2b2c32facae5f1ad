"""Both back ends on an executor whose tasks have little address space."""

import pytest
from pyspark.sql import SparkSession

from orca.errors import ClusterError
from tests.support import estimator, regression

conf = {"spark.executor.pyspark.memory": "2g", "spark.executor.cores": "2"}
SparkSession.builder.master("local-cluster[1,2,1024]").config(map=conf).getOrCreate()
for backend in "spark", "torch_distributed":
    with pytest.raises(ClusterError, match=r"too small for.* spark.executor.pyspark.memory"):
        estimator(backend=backend).fit(regression(9))
