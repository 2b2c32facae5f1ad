"""A WorkerCache: Spark runs once, and nothing else changes."""

import os
import tempfile

import numpy as np
import pandas as pd
import psutil
import pytest
from torch import nn

from orca.data import WorkerCache, XShards
from orca.errors import DataError, WorkerError
from orca.learn.pytorch.callbacks import Callback
from tests.support import COLUMNS, as_pandas, assert_same_weights, estimator, on_ray, regression
from tests.table.tables import learnt, table_estimator

WIDE = {"feature_cols": [list("abcd")], "label_cols": "y"}


def counted(spark, rows=200, extra="id % 3 > 0"):
    """Return a DataFrame, and what counts the rows that Spark has computed of it."""
    count = spark.sparkContext.accumulator(0)

    def note(batches):
        for batch in batches:
            count.add(batch.num_rows)
            yield batch

    columns = [f"sin({n} * id) {name}" for n, name in enumerate("abcd", 1)]
    ids = spark.range(0, rows, 1, 3).mapInArrow(note, "id long")
    return ids.selectExpr(*columns, "cos(id) y", f"string({extra}) kind"), count


class Raises(Callback):
    def after_train_iter(self, runner):
        raise KeyError("mine")


def test_spark_runs_once_for_any_estimator_and_a_seed_gives_the_same_weights(spark):
    df, count = counted(spark)
    with WorkerCache(df) as cache:
        cached = [estimator(), on_ray(3), estimator(2)]
        with pytest.raises(WorkerError, match="mine"):
            estimator(2).fit(cache, callbacks=Raises(), **WIDE)
        for est in cached:
            est.fit(cache, 2, 7, validation_data=0.2, **WIDE)
            est.shutdown()
        narrow = estimator(model=nn.Linear(1, 1))
        history = narrow.fit(cache, 1, 64, feature_cols="B", label_cols="y", validation_data=cache)
        assert narrow.evaluate(cache, 64)["val_loss"] == history[0]["val_loss"]
        (table := table_estimator()).fit(cache, label_cols="kind")
        assert count.value == 200
    for est, plain in zip(cached, [estimator(), on_ray(3), estimator(2)], strict=True):
        with plain:
            plain.fit(df, 2, 7, validation_data=0.2, **WIDE)
        assert_same_weights(est.get_model(), plain.get_model(), tolerance=0)
    (plain := table_estimator()).fit(df, label_cols="kind")
    assert learnt(plain.encoder) == learnt(table.encoder)
    assert_same_weights(table.get_model(), plain.get_model(), tolerance=0)
    assert len(narrow.predict(cache)) == 200


def test_shards_and_chosen_columns(spark):
    data = {**regression(50), "w": np.arange(50.0)}
    named = {"feature_cols": "x", "label_cols": "y"}
    for given, columns in (data, {"weight_col": "w"}), (as_pandas(data), named):
        shards, pair = XShards.partition(given, 3), [estimator(2), estimator(2)]
        with WorkerCache(shards) as cache:
            for est, each in zip(pair, (shards, cache), strict=True):
                est.fit(each, 2, 4, **columns)
            assert_same_weights(*(est.get_model() for est in pair), tolerance=0)
            with pytest.raises(DataError, match="no column 'z'"):
                estimator().fit(cache, feature_cols="z", label_cols="y")
    with WorkerCache(counted(spark)[0], ["a", "y"]) as cache:
        with pytest.raises(DataError, match="Add 'b' to its columns"):
            estimator().fit(cache, **WIDE)
        (est := table_estimator(task="regression")).fit(cache, label_cols="y")
        assert list(est.encoder.describe()["column"]) == ["a"]


def test_it_spills_is_freed_and_warns_if_lost_rows_come_back_changed(spark):
    def files():
        folder = f"/proc/{os.getpid()}/fd"
        links = (os.path.realpath(f"{folder}/{each}") for each in os.listdir(folder))
        mapped = (each.path for each in psutil.Process().memory_maps())
        return {
            e for e in (*links, *mapped) if e.startswith(tempfile.gettempdir()) and "deleted" in e
        }

    df, count = counted(spark, 30_000, "java_method('java.lang.System', 'nanoTime')")
    before, cache, est = files(), WorkerCache(df), estimator(2, worker_memory="1m")
    first = est.evaluate(cache, 1024, **WIDE)
    assert len(files() - before) == 1 and first["num_samples"] == 30_000
    cache._holding._groups[0].backend.end()
    with pytest.warns(UserWarning, match="Spark has now given other rows"):
        assert est.evaluate(cache, 1024, **WIDE) == first
    cache.release()
    assert files() == before and count.value == 60_000


def test_lost_rows_that_come_back_in_another_number_are_refused(spark, tmp_path):
    rows = as_pandas(regression(20))
    rows.to_parquet(tmp_path / "rows.parquet")
    path = str(tmp_path / "rows.parquet")
    df = spark.range(0, 1, 1, 1).mapInPandas(
        lambda _: [pd.read_parquet(path)], "x array<float>, y float"
    )
    cache, est = WorkerCache(df), estimator()
    assert est.evaluate(cache, **COLUMNS)["num_samples"] == 20
    cache._holding._groups[0].backend.end()
    rows[:15].to_parquet(path)
    with pytest.raises(DataError, match="20 rows were lost, and Spark has now given 15"):
        est.evaluate(cache, **COLUMNS)
    cache.release()
