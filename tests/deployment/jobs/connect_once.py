"""Trains and predicts once on Spark Connect."""

import pytest
import torch
from pyspark.sql import SparkSession

from tests.support import COLUMNS, assert_same_weights, estimator, train_plainly

spark = SparkSession.builder.remote("local[2]").getOrCreate()
df = spark.range(9).selectExpr("array(id / 9, 1, 2, 3) x", "id / 9 y")
x = torch.tensor([[number / 9, 1, 2, 3] for number in range(9)])
est = estimator()
expected, _ = train_plainly(est.get_model(), [(x, x[:, 0])])
est.fit(df, **COLUMNS)
assert_same_weights(est.get_model(), expected)
found = [row.prediction for row in est.transform(df).collect()]
assert found == pytest.approx(expected(x)[:, 0].tolist(), abs=1e-5)
