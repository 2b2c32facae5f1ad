"""Trains on Spark Connect: streamed, staged, and then under the limits of a serverless Spark."""

import os
import sys
from pathlib import Path

import pytest
from digits import digits_job
from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession, functions
from pyspark.sql.connect import catalog, conf, dataframe

from orca import init_orca_context, stop_orca_context
from orca._driver.sources.spark import delivery
from orca._runtime.cluster import spark_session
from orca.data import SharedValue
from orca.data.pandas import read_csv
from orca.errors import ClusterError
from orca.table import TableEncoder
from tests.support import assert_same_weights, estimator
from tests.table.tables import learnt, table_estimator

csv = sys.argv[1]
builder = SparkSession.builder.config("spark.sql.shuffle.partitions", 2)
spark = builder.remote("local[2]").getOrCreate()
assert init_orca_context(cores=2) is None

raw = spark.range(60).selectExpr("id / 7 a", "timestamp_seconds(id) t", "string(id % 2 = 0) y")
table = table_estimator()
table.fit(raw, label_cols="y")
assert learnt(table.encoder) == learnt(TableEncoder().fit(raw, ["a", "t"]))
assert table.transform(raw).first().predicted_label in ("false", "true")

streamed = digits_job(spark, csv, workers_per_node=2)
# From here on the tasks cannot reach the workers: nothing listens at these addresses.
route = delivery.FlightRoute
delivery.FlightRoute = lambda addresses, token: route(["grpc://127.0.0.1:1"] * 2, token)
with pytest.raises(ClusterError, match=r"cannot reach the worker.*staging_dir"):
    streamed.predict(spark.range(1).selectExpr("array_repeat(0f, 64) x"))
delivery.FlightRoute = route
init_orca_context(cores=2, staging_dir="staging")
staged = digits_job(spark, csv, workers_per_node=2)
assert_same_weights(staged.get_model(), streamed.get_model(), tolerance=0)
assert os.listdir("staging") == []
with pytest.raises(ClusterError, match="Spark Connect has none"):
    SharedValue(1)
stop_orca_context()
assert spark.range(3).count() == 3


def refuse(*arguments, **keywords):
    raise AnalysisException("[NOT_SUPPORTED_WITH_SERVERLESS] It is not supported.")


def get_or_refuse(self, key, *rest):
    if "caseSensitive" in key or "files." in key:
        refuse()
    return allowed(self, key, *rest)


# From here on the session is as a serverless one.
for name in "cache", "persist", "unpersist", "checkpoint", "localCheckpoint":
    setattr(dataframe.DataFrame, name, refuse)
catalog.Catalog.cacheTable = catalog.Catalog.clearCache = refuse
allowed = conf.RuntimeConf.get
conf.RuntimeConf.get = get_or_refuse
spark_session._caching.clear()  # It did cache a moment ago.
# And its server is older than its client.
vars(spark).pop("version", None)
type(spark).version = "4.0.0"
functions.arrow_udf = refuse
init_orca_context(cores=2)
df, est = spark.range(9).selectExpr("array(id, 1, 2, 3) x", "id / 9 y"), estimator()
est.fit(df, feature_cols="x", label_cols="y")
wanted = est.transform(df).collect()
with pytest.raises(ClusterError, match=r"refuses to cache.*output_dir"):
    est.predict(df)
assert est.predict(df, 1024, output_dir="scores").to_spark_df().collect() == wanted
init_orca_context(cores=2, staging_dir="kept")
assert est.predict(df, 1024).to_spark_df().collect() == wanted
digits = read_csv(Path(csv))
assert len(digits) == 1797
assert not digits.sort_values().is_cached()
with pytest.raises(ClusterError, match="Spark Connect has none"):
    estimator(backend="spark").fit(df, feature_cols="x", label_cols="y")
stop_orca_context()
assert os.listdir("kept") == []
