"""Ordinary uses of Spark that could give a wrong result, a wrong type or a hang."""

import datetime
import threading

import numpy as np
import pandas as pd
import pyarrow.dataset
import pyspark
import pytest
import torch
from pyspark.sql import types
from torch import nn

from orca._driver.sources.spark import delivery
from orca._runtime.cluster import patches
from orca.data import XShards
from orca.errors import DataError
from orca.learn.pytorch.callbacks import Callback
from tests.support import (
    Echo,
    as_spark,
    assert_same_weights,
    estimator,
    on_ray,
    predictions,
    regression,
)

DATA = regression(8)


def test_a_pandas_on_spark_frame_is_read_by_spark(spark, request):
    if pyspark.__version__.startswith("4.0."):  # It refuses pandas-on-Spark under ANSI mode.
        spark.conf.set("spark.sql.ansi.enabled", False)
        request.addfinalizer(lambda: spark.conf.unset("spark.sql.ansi.enabled"))
    df = spark.range(500).selectExpr("sin(id) a", "cos(id) b", "sin(2 * id) y")
    est, columns = estimator(model=nn.Linear(2, 1)), {"feature_cols": ["a", "b"], "label_cols": "y"}
    assert est.evaluate(df.pandas_api(), **columns) == est.evaluate(df, **columns)
    assert est.transform(df.pandas_api(), ["a", "b"]).count() == 500
    with pytest.raises(DataError, match="in Spark already"):
        XShards.partition(df.pandas_api())


def test_predict_does_not_wait_for_buffers_that_only_rank_0_asks_for(spark):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
    options = {"ddp_options": {"broadcast_buffers": True}, "timeout": 20, "max_retries": 0}
    with on_ray(2, model=model, **options) as est:
        assert len(est.predict(as_spark(spark, DATA, [8]), feature_cols="x")) == 8


def test_the_type_of_predictions_does_not_depend_on_whether_there_are_rows(spark):
    df = as_spark(spark, DATA, [8])
    est, empty = estimator(model=nn.Linear(4, 3)), df.where("id < 0")
    assert est.transform(df, "x").union(est.transform(empty, "x")).count() == 8
    found = est.predict(empty, feature_cols="x").to_spark_df().schema["prediction"].dataType
    assert isinstance(found, types.ArrayType)
    with pytest.raises(ValueError, match="output_type"):
        estimator(model=nn.Bilinear(4, 4, 2)).transform(empty, ["x", "x"])


def test_predict_does_not_give_the_count_of_its_sample_as_the_columns(spark):
    df = spark.range(400).selectExpr("cast(null as double) a")
    with pytest.raises(DataError, match=r"'a' has a null or NaN\. Fill"):
        estimator(model=nn.Linear(1, 1)).predict(df, feature_cols="a")


def test_all_columns_of_text_are_named_at_once(spark):
    df = spark.range(4).selectExpr("'a' city", "id", "current_date() day")
    with pytest.raises(DataError, match=r"'city' is of type string.*Nor is 'day'"):
        estimator().predict(df, feature_cols=df.columns)


def test_a_partition_that_is_computed_again_passes_through_the_callbacks(spark):
    class Doubles(Callback):
        def before_run(self, runner):
            self.factor = 2

        def after_pred_iter(self, runner):
            runner.output = runner.output * self.factor

    df, est, held = as_spark(spark, DATA, [8]), estimator(model=Echo()), Doubles()
    shards = est.predict(df, feature_cols="x", callbacks=[Doubles()]).uncache()
    np.testing.assert_array_equal(predictions(shards), DATA["x"] * 2)
    held.guard = threading.Lock()
    with pytest.raises(DataError, match="cannot compute them again"):
        est.predict(df, feature_cols="x", callbacks=[held]).uncache().collect()


def test_replacing_the_predictions_of_shards_is_warned_of(spark):
    shards = XShards.partition({**DATA, "prediction": DATA["y"]}, 1)
    with pytest.warns(UserWarning, match="has a 'prediction' already"):
        estimator().predict(shards)


def test_a_table_and_its_parquet_files_give_preprocess_the_same_hours(spark, tmp_path):
    def hours(columns):
        assert all(each.tzinfo for each in columns["t"])
        return torch.tensor([float(each.hour) for each in columns["t"]])

    noon = datetime.datetime(2026, 7, 1, 12, tzinfo=datetime.UTC)
    df = spark.createDataFrame([(noon, 0.0)], "t timestamp, y double")
    df.write.parquet(str(tmp_path / "t"))
    files = pyarrow.dataset.dataset(tmp_path / "t")

    class Hour(Echo):
        def forward(self, x):
            return x + self.unused * 0

    est = estimator(model=Hour(), preprocess=hours)
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    try:
        est.fit(df, feature_cols="t", label_cols="y")
    finally:
        spark.conf.set("spark.sql.session.timeZone", "UTC")
    assert [predictions(est.predict(each)).tolist() for each in (df, files)] == [[21]] * 2
    assert est.evaluate(files)["val_loss"] == 21**2


def test_the_parts_of_a_random_split_never_overlap(spark):
    def halves(frame):
        chosen = np.random.default_rng().random(len(frame)) < 0.5
        return frame[chosen], frame[~chosen]

    pairs = XShards.partition(pd.DataFrame({"id": range(200)}), 2).transform_shard(halves)
    train, test = pairs.split()
    both = train.to_spark_df().union(test.to_spark_df()).toPandas()
    assert sorted(both["id"]) == list(range(200))
    pairs.uncache()
    with pytest.raises(DataError, match="no longer belong together"):
        train.collect()


def test_tiny_partitions_are_merged_with_the_same_weights_and_as_wide_a_stage(spark, monkeypatch):
    tasks = spark.sparkContext.accumulator(0)
    columns = "array(sin(id), cos(id), spark_partition_id() / 12, 0) x", "sin(2 * id) y"
    df, models = (
        spark.range(0, 150, 1, 12).where("id not between 20 and 50").selectExpr(*columns),
        [],
    )
    feed = delivery.tasks.feed_merged

    def counted(route, convert, rows):
        tasks.add(1)
        return feed(route, convert, rows)

    monkeypatch.setattr(delivery.tasks, "feed_merged", counted)
    for tiny in (1 << 20, 0):
        monkeypatch.setattr(delivery, "_TINY_BYTES", tiny)
        with on_ray(3) as est:
            assert est.fit(df, 1, 4, feature_cols="x", label_cols="y")[0]["num_samples"] == 119
            models.append(est.get_model())
    assert tasks.value == 2
    assert_same_weights(*models, tolerance=0)


def test_the_plan_tells_the_partitions_without_a_job(spark, tmp_path):
    for number in range(201):
        pd.DataFrame({"id": [number]}).to_parquet(tmp_path / f"{number}.parquet")
    cached, plain = spark.range(0, 9, 1, 7).selectExpr("id + 1 id").cache(), spark.range(0, 9, 1, 5)
    cached.count()
    frames = plain, plain.repartition(30), cached, spark.read.parquet(str(tmp_path))
    found = [patches.partitions_and_bytes(each.selectExpr("id * 2")) for each in frames]
    assert [each[0] for each in found] == [5, 30, 7, 7] and found[0][1] < 1000
    assert patches.partitions_and_bytes(plain.groupBy("id").count()) is None
    cached.unpersist()
