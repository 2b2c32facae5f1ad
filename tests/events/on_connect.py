"""Each use of events on Spark Connect gives the local result."""

from functools import partial

import pandas as pd
from pyspark.sql import SparkSession

from orca.events import Events, Forecaster, Recommender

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

keywords = {"backend": "local", "seed": 0}
df = spark.range(120).selectExpr("id % 3 user", "id div 3 day", "id % 7 `a.b`")
remote = Events(df, "user", "day")
local = Events(df.toPandas(), "user", "day")
with Recommender("a.b", **keywords) as recommender, Forecaster("a.b", 2, **keywords) as forecaster:
    recommender.fit(remote, 1)
    forecaster.fit(remote, 1)
for answer, key in (
    (partial(recommender.recommend, exclude_seen=False), "rank"),
    (forecaster.forecast, "day"),
):
    found = answer(remote).toPandas().sort_values(["user", key], ignore_index=True)
    pd.testing.assert_frame_equal(found, answer(local), atol=1e-5)
