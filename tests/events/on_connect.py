"""Histories, examples and a split on Spark Connect equal the local ones."""

import pandas as pd
from pyspark.sql import SparkSession

from orca.events import Events

builder = SparkSession.builder.config("spark.sql.shuffle.partitions", 2)
spark = builder.remote("local[2]").getOrCreate()
df = spark.range(60).selectExpr("id % 3 user", "id * 7 % 40 day", "id `a.b`")
remote = Events(df, "user", "day")
local = Events(df.toPandas(), "user", "day")


def assert_same(found, expected, keys):
    records = [row.asDict(recursive=True) for row in found.orderBy(*keys).collect()]
    assert records == pd.DataFrame(expected).sort_values(keys).to_dict("records")


options = {"label": ("sum", "a.b"), "active": 9, "length": 4}
assert_same(remote.examples(5, 7, **options), local.examples(5, 7, **options), ["user", "cutoff"])
assert_same(
    remote.join_history(remote.split()[1].data, "day", length=4),
    local.join_history(local.split()[1].data, "day", length=4),
    ["user"],
)
