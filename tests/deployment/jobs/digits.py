"""What the jobs on digits share. It is copied beside them, and must not import ``tests``."""

import os
import sys

import torch
from networks import Digits
from torch import nn

from orca.learn.metrics import Accuracy
from orca.learn.pytorch import Estimator


def ray_token():
    has_one = tuple(map(int, sys.modules["ray"].__version__.split(".")[:2])) >= (2, 52)
    return os.environ["RAY_AUTH_TOKEN"] if has_one else "an-older-Ray-has-no-token"


def digits_job(spark, csv, **options):
    """Train, evaluate and predict with two workers, and return the estimator."""
    table = spark.read.csv(csv, header=True, inferSchema=True)
    pixels = "array(" + ", ".join(f"p{i} / 16" for i in range(64)) + ") x"
    df = table.selectExpr("id", pixels, "digit").repartition(3, "id").sortWithinPartitions("id")
    train, test = df.where("id % 5 != 0"), df.where("id % 5 = 0")
    est = Estimator.from_torch(
        model=Digits,
        optimizer=lambda model, config: torch.optim.Adam(model.parameters(), lr=0.01),
        loss=nn.CrossEntropyLoss(),
        metrics=[Accuracy()],
        seed=0,
        **options,
    )
    assert est.num_workers == 2
    est.fit(train, epochs=15, feature_cols="x", label_cols="digit")
    accuracy = est.evaluate(test)["Accuracy"]
    assert accuracy > 0.95
    for result in (est.predict(test).to_spark_df(), est.transform(test)):
        rows = result.collect()
        assert sum(r.prediction.index(max(r.prediction)) == r.digit for r in rows) / 360 == accuracy
    return est
