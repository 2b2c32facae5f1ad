"""Encoders and tasks on Spark's DataFrames, shards and streams."""

import numpy as np
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions

from orca.data import XShards
from orca.errors import DataError
from orca.table import TableEncoder
from tests.table.tables import Shows, as_frame, customers, learnt, stacked, table_estimator

RAW, LABEL = customers(), {"label_cols": "churned"}
TYPES = "age double, plan string, joined date, tags array<string>, churned string"


@pytest.fixture
def df(spark):
    return spark.createDataFrame(RAW.astype(object).values.tolist(), TYPES)


def test_one_run_of_the_job_fits_all_and_every_way_of_scoring_agrees(spark, df, tmp_path):
    runs = spark.sparkContext.accumulator(0)
    counted = df.mapInArrow(lambda rows: (runs.add(len(each)) or each for each in rows), TYPES)
    with table_estimator(2, backend="torch_distributed") as est:
        entry = est.fit(counted.repartition(3), 2, validation_data=0.2, **LABEL)[0]
        predicted = est.predict(df)
    assert runs.value == len(RAW)
    local = table_estimator()
    assert local.fit(RAW, validation_data=0.2, **LABEL)[0]["num_samples"] == entry["num_samples"]
    assert learnt(local.encoder) == learnt(est.encoder)
    local.load(est.save(tmp_path / "file"))
    expected = as_frame(local.predict(RAW))
    assert list(predicted.collect()[0])[-3:] == list(expected)[-3:]
    df.coalesce(1).write.parquet(str(tmp_path / "rows"))
    stream = est.transform(spark.readStream.schema(TYPES).parquet(str(tmp_path / "rows")))
    writer = stream.writeStream.format("memory").queryName("classified")
    writer.trigger(availableNow=True).start().awaitTermination()
    named = est.transform(df, output_col="x", output_type="array<double>")
    assert named.columns[-3:] == ["x", "x_probability", "x_predicted_label"]
    for result in predicted.to_spark_df(), est.transform(df), spark.table("classified"), named:
        *_, chances, labels = zip(*result.collect(), strict=True)
        np.testing.assert_allclose(chances, stacked(expected.probability), atol=1e-5)
        assert list(labels) == list(expected.predicted_label)
    with pytest.raises(DataError, match="'age' held numbers"):
        est.transform(df.withColumn("age", functions.lit("old")))
    with pytest.raises(DataError, match="has a column 'probability' already"):
        est.transform(df.withColumn("probability", functions.lit(1)))
    with pytest.warns(UserWarning, match="Most values of column 'plan' are unseen"):
        est.transform(df.withColumn("plan", functions.reverse("plan")))
    with pytest.warns(UserWarning, match="'joined' is null in every row"):
        est.transform(df.withColumn("joined", functions.lit(None).cast("date")))
    shouted = est.transform(df.withColumn("plan", functions.upper("plan"))).select("probability")
    chances = [row.probability for row in shouted.collect()]
    np.testing.assert_allclose(chances, stacked(expected.probability), atol=1e-5)


def test_the_encoder_by_itself_gives_on_spark_what_it_gives_on_pandas(df):
    expected = TableEncoder().fit(RAW, **LABEL)
    assert learnt(TableEncoder().fit(df.repartition(3), **LABEL)) == learnt(expected)
    found, rows = expected.transform(df), expected.transform(RAW)
    assert found.columns == list(rows)
    assert [list(row) for row in found.collect()] == [
        list(row) for row in zip(*(stacked(rows[name]).tolist() for name in rows), strict=True)
    ]
    with pytest.warns(UserWarning, match="'age' is null in every row"):
        expected.transform(df.withColumn("age", functions.lit(None)))


def test_sparks_own_types_and_odd_names_and_the_sessions_zone(spark):
    rows = spark.range(40).selectExpr(
        "cast(id / 4 as decimal(9, 2)) `a.b`",
        "timestamp_seconds(id * 3600) `it``s a time`",
        "named_struct('c', id % 2 = 0) s",
        "cast(id % 2 * 7 as short) label",
    )
    vector = functions.udf(lambda: Vectors.sparse(3, [1], [5.0]), Vectors.dense(0).__UDT__)
    rows, est = rows.withColumn("v", vector()), table_estimator(model=Shows)
    with pytest.raises(DataError, match=r"'s' is of type struct.*\"s.c\""):
        est.fit(rows, label_cols="label")
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    try:
        est.fit(rows, feature_cols=["a.b", "it`s a time", "s.c", "v"], label_cols="label")
    finally:
        spark.conf.set("spark.sql.session.timeZone", "UTC")
    scored = est.transform(rows)
    shown = scored.first().prediction
    assert shown.categories[4] == 1 + 9 and shown.v == [0, 5, 0]
    assert est.classes == [0, 7] and dict(scored.dtypes)["predicted_label"] == "smallint"


def test_shards_of_frames_need_no_feature_cols(spark):
    shards = XShards.partition({"n": np.arange(2)}, 2).transform_shard(
        lambda shard: RAW[int(shard["n"][0]) :: 2]
    )
    (est := table_estimator()).fit(shards, **LABEL)
    assert learnt(est.encoder) == learnt(TableEncoder().fit(shards, list(RAW)[:-1]))
    found = as_frame(est.predict(shards)).sort_index()
    assert found.predicted_label.equals(as_frame(est.predict(RAW)).predicted_label)
