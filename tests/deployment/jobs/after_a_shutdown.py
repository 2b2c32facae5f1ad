"""Trains with Ray on Spark, shuts Ray down, and trains again."""

from pyspark.sql import SparkSession

# isort: split
import ray

from tests.support import (
    COLUMNS,
    as_spark,
    assert_same_weights,
    in_batches,
    on_ray,
    regression,
    train_plainly,
)

spark = SparkSession.builder.master("local-cluster[1,2,1024]").getOrCreate()
est, data = on_ray(), regression(9)
expected, _ = train_plainly(est.get_model(), in_batches(data, 9) * 2)
est.fit(as_spark(spark, data, [9]), **COLUMNS)
ray.shutdown()
est.fit(data)
assert_same_weights(est.get_model(), expected)
