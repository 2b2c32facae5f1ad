"""The main job: a Spark DataFrame or shards in, Ray workers, predictions out."""

import time

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from torch import nn

from orca.data import SparkXShards, XShards
from orca.errors import DataError, WorkerError
from orca.learn.metrics import Accuracy
from orca.learn.pytorch import TrainingOperator
from tests.support import (
    COLUMNS,
    Echo,
    adam,
    as_pandas,
    as_spark,
    assert_replicas_equal,
    assert_same_weights,
    beside_spark,
    in_batches,
    noisy_mlp,
    on_workers,
    predictions,
    regression,
    train_plainly,
)


@pytest.mark.parametrize("sizes", [[100, 3], [0, 103, 0], [1]], ids=str)
def test_skewed_partitions_equal_one_process(spark, sizes):
    data, est = regression(sum(sizes)), beside_spark(2)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 1000) * 5)
    history = est.fit(as_spark(spark, data, sizes), epochs=5, batch_size=64, **COLUMNS)
    assert [each["num_samples"] for each in history] == [sum(sizes)] * 5
    assert_same_weights(est.get_model(), expected)
    assert_replicas_equal(est)


def test_a_task_that_is_retried_adds_no_row_twice(spark, tmp_path):
    def fail_once(batches):
        from pyspark import TaskContext

        task = TaskContext.get()
        for batch in batches:  # Enough that some rows have reached the workers by then.
            yield from [batch] * 40
        if task.partitionId() == 1 and task.attemptNumber() == 0:
            time.sleep(1)
            (tmp_path / "failed").touch()
            raise OSError("a passing fault")

    data = regression(3000)
    df = as_spark(spark, data, [500, 2500])
    est = beside_spark(2)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 3000))
    history = est.fit(df.mapInArrow(fail_once, df.schema), batch_size=60_000, **COLUMNS)
    assert (tmp_path / "failed").exists()
    assert history[0]["num_samples"] == 120_000
    assert_same_weights(est.get_model(), expected)


def test_three_ranks_give_the_same_bits_whichever_task_ends_first(spark):
    def trained(slow):
        def delay(batches):
            from pyspark import TaskContext

            time.sleep(0.7 * (TaskContext.get().partitionId() == slow))
            return batches

        df = as_spark(spark, regression(200), [90, 70, 40])
        est = beside_spark(3, model=noisy_mlp, optimizer=adam)
        est.fit(df.mapInArrow(delay, df.schema), epochs=2, batch_size=8, **COLUMNS)
        return est.get_model()

    assert_same_weights(trained(0), trained(1), tolerance=0)


def test_accuracy_is_exact_on_uneven_partitions(spark):
    x = np.tile(np.float32([1, 0]), (101, 1))
    df = as_spark(spark, {"x": x, "y": np.array([0] * 90 + [1] * 11)}, [90, 11])
    est = beside_spark(2, model=Echo(), loss=nn.CrossEntropyLoss(), metrics=Accuracy())
    result = est.evaluate(df, **COLUMNS)
    assert set(result) == {"num_samples", "val_loss", "Accuracy"}
    assert (result["num_samples"], result["Accuracy"]) == (101, 90 / 101)


def test_a_prediction_stays_with_its_row_when_the_order_is_not_deterministic(spark):
    ids = spark.range(0, 1003, 1, 7).selectExpr("id", "array(id, -id) x")
    df = ids.sortWithinPartitions(ids.id * 0 + spark_random())
    result = beside_spark(2, model=Echo()).predict(df, feature_cols="x")
    rows = result.to_spark_df().collect()
    assert sorted(row.id for row in rows) == list(range(1003))
    assert all(row.prediction == [row.id, -row.id] for row in rows)
    assert isinstance(result, SparkXShards) and len(result) == 1003
    for shard in result.collect():
        assert list(shard) == ["id", "x", "prediction"]
        np.testing.assert_array_equal(shard["prediction"][:, 0], shard["id"])


def spark_random():
    from pyspark.sql import functions

    return functions.expr("cast(reflect('java.lang.Math', 'random') as double)")


def test_predictions_are_made_on_the_workers_and_outlive_them(spark):
    class Counts(TrainingOperator):
        rows = 0

        def predict_batch(self, batch):
            self.rows += len(batch[0])
            return super().predict_batch(batch)

    data, est = regression(60), beside_spark(2, training_operator_cls=Counts)
    df = as_spark(spark, data, [40, 20])
    before = est.get_model()(torch.as_tensor(data["x"])).detach().numpy()[:, 0]
    result = est.predict(df, feature_cols="x")
    served = on_workers(est, lambda operator: operator.rows)
    assert 40 <= served[0] <= 44 and served[1] == 20  # Rank 0 also finds the output's type.
    est.fit(df, **COLUMNS)
    est.shutdown()
    assert result.is_cached()
    np.testing.assert_allclose(predictions(result), before, atol=1e-6)
    # A partition that Spark has lost comes from the weights of that call.
    np.testing.assert_allclose(predictions(result.uncache()), before, atol=1e-6)


def test_rows_never_pass_through_the_driver(spark):
    conf = {"feature_cols": "x", "label_cols": "y"}
    df = spark.range(0, 200_000, 1, 2).selectExpr("array_repeat(float(id % 7), 256) x", "1.0 y")
    est = beside_spark(2, model=nn.Linear(256, 1), optimizer=adam)
    est.fit(df.limit(10), **conf)
    before = psutil.Process().io_counters().read_chars, psutil.Process().memory_info().rss
    assert est.fit(df, batch_size=10_000, **conf)[0]["num_samples"] == 200_000
    after = psutil.Process().io_counters().read_chars, psutil.Process().memory_info().rss
    assert max(np.subtract(after, before)) < 40e6  # The rows take 200 MB.


@pytest.mark.parametrize("kind", ["dict", "pandas"])
def test_shards_in_all_three_methods(spark, kind):
    data, est = regression(41), beside_spark(2)
    shards = XShards.partition(data if kind == "dict" else as_pandas(data), 3)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 41) * 2)
    est.fit(shards, epochs=2, **({} if kind == "dict" else COLUMNS))
    assert_same_weights(est.get_model(), expected)
    output = expected(torch.as_tensor(data["x"])).detach().numpy()[:, 0]
    assert est.evaluate(shards)["val_loss"] == pytest.approx(
        np.mean((output - data["y"]) ** 2), 1e-4
    )
    result = est.predict(shards)
    np.testing.assert_allclose(predictions(result), output, atol=1e-5)
    assert isinstance(result.first(), dict if kind == "dict" else pd.DataFrame)
    assert result.to_spark_df().columns == ["x", "y", "prediction"]


@pytest.mark.long
def test_thousands_of_one_row_shards_empty_partitions_and_nested_x(spark):
    class TwoInputs(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 1)

        def forward(self, left, rest):
            return self.linear(torch.cat([left, rest["right"]], 1))

    def shard(index):
        row = np.full((1, 2), index / 2000)
        return {"x": [row, {"right": -row}], "y": np.array([index / 2000])}

    rdd = spark.sparkContext.parallelize(range(3000), 3).filter(lambda i: not 1000 <= i < 2000)
    shards = SparkXShards(rdd.map(shard))
    est = beside_spark(2, model=TwoInputs())
    assert est.fit(shards)[0]["num_samples"] == 2000
    assert len(est.predict(shards)) == 2000


class Picky(nn.Linear):
    def forward(self, x):
        if (x == 13).any():
            raise KeyError("an unlucky row")
        return super().forward(x)


def test_each_fault_gives_a_clear_error_and_the_next_call_works(spark):
    good = as_spark(spark, regression(20), [12, 8])
    est = beside_spark(2, model=Picky(4, 1))
    with pytest.raises(DataError, match=r"no column 'xx'\. Did you mean 'x'"):
        est.fit(good, feature_cols="xx", label_cols="y")
    for method in (est.fit, est.evaluate):
        with pytest.raises(DataError, match="no rows"):
            method(good.where("id < 0"), **COLUMNS)
    empty = est.predict(good.where("id < 0"), feature_cols="x")
    assert empty.collect() == [] and empty.to_spark_df().columns[-1] == "prediction"
    with pytest.raises(DataError, match=r"Column 'y' has a null or NaN in 2 rows.*handle_invalid"):
        est.fit(good.selectExpr("x", "if(id % 10 = 3, null, y) y"), **COLUMNS)
    unlucky = good.selectExpr("if(id = 15, array(13f, 0f, 0f, 0f), x) x", "y")
    for call in (lambda: est.fit(unlucky, **COLUMNS), lambda: est.predict(unlucky, 32, "x")):
        with pytest.raises(
            WorkerError, match=r"(?s)in forward\n *raise KeyError.*an unlucky row"
        ) as caught:
            call()
        assert caught.value.rank in (0, 1)
        assert isinstance(caught.value.__cause__, KeyError)
    assert est.fit(good, **COLUMNS)[0]["epoch"] == 1


def test_validation_data_is_moved_once(spark):
    reads = spark.sparkContext.accumulator(0)

    def counted(batches):
        reads.add(1)
        return batches

    df = as_spark(spark, regression(30), [30])
    history = beside_spark(2).fit(
        df, 3, validation_data=df.mapInArrow(counted, df.schema), **COLUMNS
    )
    assert [each["val_num_samples"] for each in history] == [30] * 3
    assert reads.value == 1


def test_the_local_backend_takes_a_dataframe(spark):
    data, est = regression(30), beside_spark()
    df = as_spark(spark, data, [20, 10])
    expected, _ = train_plainly(est.get_model(), in_batches(data, 30))
    est.fit(df, **COLUMNS)
    output = expected(torch.as_tensor(data["x"])).detach().numpy()[:, 0]
    np.testing.assert_allclose(predictions(est.predict(df)), output, atol=1e-5)
