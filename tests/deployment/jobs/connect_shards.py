"""Uses XShards on Spark Connect, and predicts with a large model."""

import sys
from pathlib import Path

import pandas as pd
import pytest
from pyspark.sql import SparkSession
from torch import nn

from orca import init_orca_context
from orca.data import XShards
from orca.data.pandas import read_csv
from orca.errors import DataError
from tests.data.test_shards import FRAME, check_operations
from tests.support import on_ray, predictions, regression

csv = sys.argv[1]
builder = SparkSession.builder.config("spark.sql.shuffle.partitions", 2)
spark = builder.remote("local[2]").getOrCreate()
assert init_orca_context(cores=2) is None

check_operations(XShards.partition(FRAME, 3))
assert len(read_csv(Path(csv))) == 1797
table = XShards.partition(pd.DataFrame({"k": [3, 1, 3, 2], "v": [1, None, 4, 2], "ok": True}), 2)
keys = table.select("k").deduplicates()
joined = table.group_by("k", {"v": "sum"}, join=True).merge(keys, on="k")
ordered = joined.sort_values(["k", "v"], False)
assert ordered.is_cached()
assert ordered.concat_to_pdf()["sum(v)"].fillna(0).tolist() == [5, 5, 2, 0]
assert ordered.describe("v").v[0] == "3"
drawn = XShards.partition(pd.DataFrame({"k": range(99)}), 2).transform_shard(lambda f: f.sample(9))
kept = drawn.deduplicates().compute()
assert set(kept.concat_to_pdf().k) == {row.k for row in kept.to_spark_df().collect()}
with pytest.raises(DataError, match=r'resolve "sum.ok."'):
    table.group_by("k", {"ok": "sum"})
XShards.partition(regression(30), 4).save_pickle("saved")
shards, est = XShards.load_pickle("saved"), on_ray(2)
assert est.fit(shards)[0]["num_samples"] == len(predictions(est.predict(shards))) == 30

large = on_ray(2, model=lambda config: nn.Embedding(9_000_000, 4))  # 144 MB
ids, table = spark.range(8_999_997, 9_000_000, 1, 1), large.get_model().weight
for result in (large.transform(ids, "id"), large.predict(ids, feature_cols="id").to_spark_df()):
    assert [row.prediction for row in result.collect()] == table[-3:].tolist()
