"""Predicts on Spark Connect, first through a worker and then with tasks that it turns away."""

import warnings
from unittest import mock

import numpy as np
import pytest
from pyspark.sql import SparkSession

from orca import init_orca_context, stop_orca_context
from orca._arrow.transport.flight import FlightRoute
from orca._driver.sources.spark import delivery
from orca.data import XShards
from tests.support import estimator, predictions, regression


def of_another_call(addresses, token):
    return FlightRoute(addresses, "the token of another call")


spark = SparkSession.builder.remote("local[2]").getOrCreate()
init_orca_context(cores=2)
df = spark.range(0, 6, 1, 1).selectExpr("array(id, 1, 2, 3) x")
est = estimator()
with warnings.catch_warnings():
    warnings.filterwarnings("error", ".*predicted alone")
    expected = predictions(est.predict(df, feature_cols="x"))
    assert len(est.predict(XShards.partition(regression(6), 1))) == 6

with (
    mock.patch.object(delivery, "FlightRoute", of_another_call),
    mock.patch.object(delivery.SparkSource, "_check_route"),
):
    for options in ({}, {"output_dir": "scores"}):
        with pytest.warns(UserWarning, match="predicted alone on the executor"):
            shards = est.predict(df, feature_cols="x", **options)
        np.testing.assert_array_equal(predictions(shards), expected)
stop_orca_context()
