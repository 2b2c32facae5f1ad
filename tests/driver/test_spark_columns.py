"""Spark's column types, through predict and transform."""

import datetime
import decimal
import os
import re

import numpy as np
import psutil
import pytest
import torch
from pyspark.ml.feature import HashingTF
from pyspark.ml.linalg import Matrices, Vectors
from pyspark.sql import functions as sf
from torch import nn

from orca.errors import DataError
from orca.learn.pytorch.callbacks import Callback
from tests.support import COLUMNS, ROOT, Echo, adam, as_spark, beside_spark, regression

ML_VALUES = {
    "vector": [Vectors.dense(1, 0, 2), Vectors.sparse(3, [1], [5])],
    "matrix": [Matrices.dense(2, 3, range(6)), Matrices.sparse(2, 3, [0, 1, 1, 2], [1, 0], [7, 8])],
}
SQL_VALUES = {
    "array<double>": "array(1d, 2d, 3d)",
    "array<array<int>>": "array(array(1, 2, 3), array(4, 5, 6))",
    "binary": "X'01'",
    "date": "date'2020-01-02'",
    "timestamp": "timestamp'2020-01-02 03:04:05'",
    "map<string,int>": "map('k', 1)",
    "struct<a:int>": "named_struct('a', 1)",
}


def documented_types():
    """Return each Spark type in the docs' table, with the shape and what preprocess gets."""
    section = (ROOT / "docs" / "data.md").read_text().split("## Column types")[1].split("\n## ")[0]
    rows = [line.split(" | ") for line in section.splitlines() if line.startswith("| `")]
    return [(kind, *row[1:]) for row in rows for kind in re.findall("`(.*?)`", row[0])]


def frame_of(spark, kind):
    if kind in ML_VALUES:
        return spark.createDataFrame([(each,) for each in ML_VALUES[kind]], ["x"]).coalesce(1)
    return spark.range(0, 2, 1, 1).selectExpr(f"cast({SQL_VALUES.get(kind, 'id')} as {kind}) x")


@pytest.mark.parametrize(("kind", "shape", "raw"), documented_types(), ids=lambda each: each[:16])
def test_the_documented_table_of_types(spark, kind, shape, raw):
    df = frame_of(spark, kind)
    cells = [getattr(row.x, "toArray", lambda row=row: row.x)() for row in df.collect()]
    if "preprocess" in shape:
        with pytest.raises(DataError, match=f"'x' is of type {re.escape(kind)}.*preprocess"):
            beside_spark(2, model=Echo()).fit(df, feature_cols="x")
    else:
        found = beside_spark(2, model=Echo()).predict(df, feature_cols="x").first()["prediction"]
        sizes = {"B": 2, "n": 3} if "m" not in shape else {"B": 2, "n": 2, "m": 3}
        assert found.shape == tuple(sizes[axis] for axis in re.findall("[Bnm]", shape))
        np.testing.assert_array_equal(found, np.array(cells, np.float32), strict=True)
    seen = []
    noting = lambda columns: seen.append(columns["x"]) or torch.ones(2)  # noqa: E731
    beside_spark(model=Echo(), loss=lambda o, t: o, preprocess=noting).evaluate(
        df, feature_cols="x"
    )
    assert isinstance(seen[0], np.ndarray if "NumPy array |" in raw else list)
    assert len(seen[0]) == 2


@pytest.mark.variants
@pytest.mark.parametrize("seed", range(3))
def test_random_schemas_come_out_equal_and_beside_their_ids(spark, seed):
    draw = np.random.default_rng(seed)
    kinds = ["tinyint", "int", "long", "float", "double", "decimal(10,2)", "boolean"]
    scalars = [*draw.choice(kinds, 5), *[draw.choice(kinds)] * 4]  # Four of a kind are packed.
    columns = [
        f"cast(hash(id, {i}) % 99 / 4 as {k})" for i, k in enumerate(draw.permutation(scalars))
    ]
    columns.insert(int(draw.integers(9)), f"array({columns[0]}, {columns[0]})")
    names = [f"c {index}.`é" for index in range(len(columns))]
    df = (
        spark.range(0, int(draw.integers(1, 300)), 1, 5)
        .selectExpr("id", *columns)
        .toDF("id", *names)
    )
    est, order = beside_spark(2, model=Echo()), list(map(str, draw.permutation(names)))
    for result in (est.predict(df, 7, order).to_spark_df(), est.transform(df, order)):
        assert result.schema.fields[:-1] == df.schema.fields
        rows = result.collect()
        assert [row[:-1] for row in rows] == [tuple(row) for row in df.collect()]
        for row in rows:
            assert row.prediction == np.hstack([row[name] for name in order]).astype("f").tolist()


def test_columns_that_only_pass_through_come_back_unchanged(spark):
    moment = datetime.datetime(2020, 1, 2, 3, 4, 5, 678)
    row = (
        {"k": [1]},
        (1, "s"),
        moment,
        Vectors.sparse(9, [2], [1]),
        decimal.Decimal("1.10"),
        2**62,
    )
    base = spark.createDataFrame([row, (None,) * 6], ["m", "s", "t", "v", "d", "big"])
    df = base.select("*", "t", sf.struct(sf.lit(2.0).alias("in ner")).alias("Top"))
    est = beside_spark(2, model=Echo())
    shards = est.predict(df, feature_cols="top.`in ner`")
    for result in (shards.to_spark_df(), est.transform(df, "top.`in ner`")):
        assert result.dtypes == [*df.dtypes, ("prediction", "float")]
        assert [tuple(each) for each in result.collect()] == [(*each, 2.0) for each in df.collect()]
    first = shards.first()
    assert list(first) == ["m", "s", "t", "v", "d", "big", "t.1", "Top", "prediction"]
    assert (first["big"][0], first["m"][0]) == (2**62, {"k": [1]})


def test_tuple_and_dict_outputs_are_structs(spark):
    class Several(Echo):
        def forward(self, x):
            return {"pair": (x, x.sum(1, keepdim=True)), "best": x.argmax(1)}

    df, est = spark.range(1).selectExpr("array(1f, 2f) x"), beside_spark(2, model=Several())
    shards = est.predict(df, feature_cols="x")
    kind = "struct<pair:struct<_1:array<float>,_2:float>,best:bigint>"
    for result in (
        shards.to_spark_df(),
        est.transform(df, "x"),
        shards.transform_shard(dict).to_spark_df(),
    ):
        assert dict(result.dtypes)["prediction"] == kind
        assert result.first().prediction == (([1, 2], 3), 1)
    assert isinstance(shards.first()["prediction"]["pair"], list)


def test_nulls_name_their_column_even_when_it_was_packed(spark):
    scalars = [
        "id a",
        "id b",
        "if(id = 1, null, id) c",
        "id d",
        "array(1d, if(id = 2, null, 1d)) v",
    ]
    df = spark.range(0, 4, 1, 2).selectExpr(*scalars, "1f y")
    est = beside_spark(2)
    with pytest.raises(DataError, match=r"^Column 'c' has a null or NaN in 1 row\."):
        est.fit(df, feature_cols=list("abcd"), label_cols="y")
    with pytest.raises(DataError, match=r"^Column 'v' has a null"):
        est.predict(df, feature_cols=["a", "b", "v"])
    skipping = beside_spark(2, handle_invalid="skip")
    for result in (
        skipping.predict(df, 32, list("abcd")).to_spark_df(),
        skipping.transform(df, list("abcd")),
    ):
        assert [row.prediction is None for row in result.collect()] == [False, True, False, False]


def test_lengths_that_differ_only_between_partitions(spark):
    df = spark.range(0, 2, 1, 2).selectExpr("array_repeat(1f, int(id) + 2) x", "1f y")
    with pytest.raises(DataError, match=r"'x' has rows of different lengths: 2 and 3"):
        beside_spark(2).fit(df, **COLUMNS)


def test_wide_sparse_vectors_train_in_memory_near_their_sparse_size(spark):
    class Memory(Callback):
        def before_train_epoch(self, runner):
            self.held = psutil.Process().memory_info().rss

        def after_train_epoch(self, runner):
            runner.epoch_stats["held"] = self.held

    words = spark.range(0, 100_000, 1, 2).selectExpr(
        "array(string(id), string(id % 2)) w", "id % 2 y"
    )
    df = HashingTF(inputCol="w", outputCol="x", numFeatures=262_144).transform(words)
    est = beside_spark(2, model=lambda config: nn.Linear(262_144, 1), optimizer=adam)
    few, every = (
        est.fit(each, batch_size=16, max_steps=30, callbacks=Memory(), **COLUMNS)[0]
        for each in (df.limit(64), df)
    )
    assert every["held"] - few["held"] < 50e6  # Dense, a worker's rows would take 52 GB.
    assert every["last_train_loss"] < every["train_loss"]


def test_transform_is_lazy_equals_predict_and_loads_the_model_once_a_python_worker(spark, tmp_path):
    def model(config):
        with open(tmp_path / "loads", "a") as file:
            print(os.getpid(), file=file)
        return nn.Sequential(
            nn.Linear(4, 400_000), nn.Unflatten(1, (1, -1)), nn.AdaptiveAvgPool1d(1)
        )

    df = as_spark(spark, regression(40), [5] * 8)
    with beside_spark(2, model=model) as est:
        est.fit(df, **COLUMNS)
        expected = [row.prediction for row in est.predict(df).to_spark_df().collect()]
    (tmp_path / "loads").write_text("")
    lazy = est.transform(df, output_col="a `score`", output_type="double")
    assert (tmp_path / "loads").read_text() == ""
    est.fit(df)
    (tmp_path / "loads").write_text("")
    assert [row["a `score`"] for row in lazy.collect()] == pytest.approx(expected, abs=1e-6)
    loads = (tmp_path / "loads").read_text().split()
    assert 1 <= len(loads) == len(set(loads)) < 8
    with pytest.raises(DataError, match="already"):
        est.transform(df, output_col="y")


def test_transform_on_a_stream(spark, tmp_path):
    df = as_spark(spark, regression(10), [10])
    df.write.parquet(str(tmp_path / "in"))
    stream, est = (
        spark.readStream.schema(df.schema).parquet(str(tmp_path / "in")),
        beside_spark(model=Echo()),
    )
    with pytest.raises(ValueError, match="output_type"):
        est.transform(stream, "x")
    writer = est.transform(stream, "x", output_type="array<float>").writeStream
    writer = writer.option("checkpointLocation", str(tmp_path / "state")).trigger(availableNow=True)
    writer.start(str(tmp_path / "out")).awaitTermination()
    rows = spark.read.parquet(str(tmp_path / "out")).collect()
    assert len(rows) == 10 and all(row.prediction == row.x for row in rows)
