"""The same table by every route gives the same rows, the same split and the same predictions."""

import datetime
import decimal
import tempfile
import zoneinfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
from hypothesis import strategies as st

from orca._arrow import nested
from orca.data import SparkXShards
from orca.learn.pytorch import TrainingOperator
from orca.table import TableEncoder, TableNet
from tests import support
from tests.generated.harness import RIGHT, explore, flag, orcas_warnings, seeds
from tests.generated.test_round_trips import nullable

ROWS = 48
FIRST_DAY = datetime.datetime(2023, 1, 1, tzinfo=datetime.UTC)
FOR_EVER = datetime.datetime(9999 if support.HAS_PANDAS_2 else 2200, 12, 31, tzinfo=datetime.UTC)
ZONE = "America/New_York"
# Each kind of column: its type, and the value for a number from 0 to 11.
KINDS = {
    "count": (pa.int64(), lambda n: n),
    "large": (pa.int64(), lambda n: 2**53 + 1 + n),
    "share": (pa.float64(), lambda n: n / 7),
    "price": (pa.decimal128(9, 2), lambda n: decimal.Decimal(n * 133) / 100),
    "member": (pa.bool_(), lambda n: n % 2 == 0),
    "shop": (pa.string(), lambda n: ["north", "a b", "é/x"][n % 3]),
    "day": (pa.date32(), lambda n: FIRST_DAY.date() + datetime.timedelta(40 * n)),
    "seen": (pa.timestamp("us", "UTC"), lambda n: FIRST_DAY + datetime.timedelta(hours=701 * n)),
    "until": (pa.timestamp("us", "UTC"), lambda n: FOR_EVER if n % 2 else FIRST_DAY),
}


def draw_table(draw, kinds):
    """The label numbers the rows, so that they can be told apart wherever they arrive."""
    random = np.random.default_rng(draw(seeds, "values"))
    names = draw(st.lists(st.sampled_from(kinds), min_size=2, max_size=4, unique=True), "columns")
    columns = {}
    for name in names:
        kind, value = KINDS[name]
        gaps = random.random(ROWS) < 0.2 * flag(draw, "nulls")
        columns[name] = pa.array(map(value, random.integers(12, size=ROWS).tolist()), kind)
        columns[name] = columns[name].take(pa.array(range(ROWS), mask=gaps))
    return pa.table(columns | {"y": np.arange(ROWS, dtype=float)})


def shuffled_frame(table, folder=None, spark=None):
    return table.to_pandas(types_mapper=nullable).sample(frac=1, random_state=0)


def pandas_files(table, folder, spark):
    shuffled_frame(table).to_parquet(f"{folder}/rows.parquet", row_group_size=20)
    return pyarrow.dataset.dataset(folder)


def spark_frame(table, folder, spark):
    pandas_files(table, folder, spark)
    return spark.read.parquet(folder)


def spark_files(table, folder, spark):
    pyarrow.parquet.write_table(table, f"{folder}/rows.parquet")
    partitions = ["shop"] * ("shop" in table.column_names)
    spark.read.parquet(folder).write.parquet(f"{folder}/_spark", partitionBy=partitions)
    return pyarrow.dataset.dataset(f"{folder}/_spark", partitioning="hive")


def ray_dataset(table, folder, spark):
    import ray.data

    spark_files(table, folder, spark)
    return ray.data.read_parquet(f"{folder}/_spark")


def output_dir(table, folder, spark):
    est = support.estimator(model=support.Echo())
    est.predict(table, feature_cols="y", output_dir=folder)
    return pyarrow.dataset.dataset(folder, table.schema)


LOCAL = {
    "pandas": shuffled_frame,
    "dict": lambda table, folder, spark: table.to_pydict(),
    "table of pandas": lambda table, folder, spark: pa.Table.from_pandas(shuffled_frame(table)),
    "files of pandas": pandas_files,
    "filtered files": lambda *given: pandas_files(*given).filter(pyarrow.dataset.field("y") >= 0),
    "output_dir": output_dir,
}
ON_SPARK = {
    "DataFrame": spark_frame,
    "shards": lambda *given: SparkXShards.from_spark_df(spark_frame(*given)),
    "files of Spark": spark_files,
    "table of Spark": lambda *given: spark_files(*given).to_table(),
    "Ray": ray_dataset,
}


class Notes(TrainingOperator):
    """Notes what the model is given in evaluation, by each row's label."""

    def setup(self, config):
        super().setup(config)
        self.rows = {}

    def forward_batch(self, batch, batch_info):
        *features, labels = batch
        for label, *inputs in zip(labels, *nested.leaves(features), strict=True):
            if not self.model.training:  # Training hides some ids at random.
                self.rows[int(label)] = [each.tolist() for each in inputs]
        return super().forward_batch(batch, batch_info)


def fitted(data, seed, encoder):
    """Return an estimator, the labels that it held out, and the inputs of all rows."""
    options = {"model": TableNet, "task": "regression", "loss": None, "optimizer": None}
    est = support.estimator(training_operator_cls=Notes, encoder=encoder, seed=seed, **options)
    est.fit(data, label_cols="y", validation_data=0.3)
    (held_out,) = support.on_workers(est, lambda operator: set(operator.rows))
    assert est.evaluate(data)["num_samples"] == ROWS
    (rows,) = support.on_workers(est, lambda operator: operator.rows)
    return est, held_out, rows


def by_label(shards):
    found = {}
    for shard in shards.collect():
        found |= dict(zip(shard["y"], shard["prediction"], strict=True))
    shards.uncache()
    return [found[label] for label in range(ROWS)]


def same_by_route(route, spark=None):
    def case(draw):
        table, seed = draw_table(draw, list(KINDS)), draw(seeds, "seed")
        with tempfile.TemporaryDirectory() as folder, orcas_warnings():
            data = route(table, folder, spark)
            learnt = TableEncoder().fit(data, label_cols="y").describe()
            encoder = TableEncoder().fit(table, label_cols="y")
            assert sorted(learnt["column"]) == sorted(encoder.describe()["column"])
            est, *expected = fitted(table, seed, encoder)
            assert expected[0] < set(expected[1]) == set(range(ROWS))
            assert list(fitted(data, seed, encoder)[1:]) == expected
            scores = by_label(est.predict(table))
            np.testing.assert_allclose(by_label(est.predict(data)), scores, atol=1e-4)
            written = est.predict(data, output_dir=f"{folder}/_scores")
            np.testing.assert_allclose(by_label(written), scores, atol=1e-4)
        return RIGHT

    return case


@pytest.mark.parametrize("route", LOCAL)
def test_a_table_gives_the_same_rows_split_and_predictions(route):
    explore(same_by_route(LOCAL[route]), 5)


@pytest.mark.long
@pytest.mark.parametrize("route", ON_SPARK)
def test_a_table_gives_the_same_rows_split_and_predictions_by_spark(spark, ray_cluster, route):
    explore(same_by_route(ON_SPARK[route], spark), 2)


def as_float32(frame, folder):
    return frame.astype(dict.fromkeys(frame.select_dtypes("float"), "float32"))


def through_csv(frame, folder):
    frame.to_csv(f"{folder}/rows.csv")
    return pd.read_csv(f"{folder}/rows.csv")


def on_local_clocks(frame, folder):
    """As ``toPandas()`` gives times in a session of that zone."""
    zoned = frame.select_dtypes("datetimetz")
    zone = zoneinfo.ZoneInfo(ZONE)
    return frame.assign(**{n: zoned[n].dt.tz_convert(zone).dt.tz_localize(None) for n in zoned})


@pytest.mark.variants
@pytest.mark.parametrize("change", [as_float32, through_csv, on_local_clocks])
def test_a_round_trip_that_changes_the_types_keeps_the_split(change):
    def case(draw):
        frame = shuffled_frame(draw_table(draw, [each for each in KINDS if each != "until"]))
        seed = draw(seeds, "seed")
        with tempfile.TemporaryDirectory() as folder, orcas_warnings():
            held_out = fitted(change(frame, folder), seed, TableEncoder())[1]
            assert held_out == fitted(frame, seed, TableEncoder())[1]
        return RIGHT

    explore(case, 5)
