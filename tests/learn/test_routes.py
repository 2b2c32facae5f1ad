"""Which columns reach the model, in what order, and where its predictions go."""

import datetime
import decimal
import shutil
import zoneinfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from orca.data import WorkerCache, XShards
from orca.errors import DataError
from orca.learn.pytorch import TrainingOperator
from orca.table import Numeric, TableEncoder, TableNet
from tests.data.test_spark_files import CORRECTED, settings
from tests.support import estimator, predictions

ROWS = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 4)), columns=["a", "b", "y", "z"])
SHUFFLED = ROWS.sample(frac=1, random_state=0)
INDEXED = {
    "shuffled": SHUFFLED,
    "sliced": ROWS[7:],
    "repeated": pd.concat([ROWS[:20], ROWS[20:].reset_index(drop=True)]),
    "named": SHUFFLED.rename_axis("key"),
    "text": SHUFFLED.set_axis([f"row {n}" for n in SHUFFLED.index]),
    "levels": SHUFFLED.set_axis(
        pd.MultiIndex.from_product([range(20), ["a", "b"]], names=["k", None])
    ),
}


def linear(inputs=2, outputs=1, workers=1, **options):
    return estimator(workers, model=lambda config: nn.Linear(inputs, outputs), **options)


def features_of(data, **kinds):
    return list(TableEncoder(kinds).fit(data, label_cols=["y", "z"]).describe()["column"])


@pytest.mark.parametrize("index", ["shuffled", "named", "levels"])
def test_a_stored_index_is_no_default_feature(index, tmp_path):
    INDEXED[index].to_parquet(path := tmp_path / "rows.parquet")
    filtered = ds.dataset(path).filter(ds.field("a") < 9)
    for data in (INDEXED[index], pq.read_table(path), ds.dataset(path), filtered):
        assert features_of(data) == ["a", "b"]


def test_an_index_in_a_csv_file_is_no_default_feature(tmp_path):
    INDEXED["levels"].rename_axis([None, None]).to_csv(tmp_path / "levels.csv")
    SHUFFLED.to_csv(once := tmp_path / "once.csv")
    pd.read_csv(once).to_csv(tmp_path / "twice.csv")
    for path in tmp_path.iterdir():
        assert features_of(pd.read_csv(path)) == ["a", "b"]
    assert features_of(pyarrow.csv.read_csv(once)) == ["a", "b"]


def test_an_index_that_the_user_names_is_a_feature():
    table = pa.Table.from_pandas(INDEXED["named"])
    assert features_of(table, key=Numeric()) == ["a", "b", "key"]
    assert list(TableEncoder().fit(table, ["key"]).describe()["column"]) == ["key"]


def test_spark_and_ray_leave_a_stored_index_out(spark, ray_cluster, tmp_path):
    import ray.data

    SHUFFLED.to_parquet(parquet := str(tmp_path / "rows.parquet"))
    INDEXED["named"].to_parquet(named := str(tmp_path / "named.parquet"))
    SHUFFLED.to_csv(csv := str(tmp_path / "rows.csv"))
    with_header = spark.read.csv(csv, header=True, inferSchema=True)
    for data in (spark.read.parquet(parquet), with_header, ray.data.read_parquet(named)):
        assert features_of(data) == ["a", "b"]
    assert features_of(with_header.toDF("_c0", "_c1", "_c2", "y", "z")) == ["_c0", "_c1", "_c2"]
    cache = WorkerCache(XShards.partition(pd.read_csv(csv), 2))
    est = estimator(model=TableNet, encoder=TableEncoder(), task="regression", loss=None)
    est.fit(cache, label_cols="y")
    assert list(est.encoder.describe()["column"]) == ["a", "b", "z"]
    assert linear().evaluate(cache, feature_cols=["Unnamed: 0", "a"], label_cols="y")["num_samples"]
    cache.release()


class Two(nn.Module):
    def __init__(self, inputs=2, outputs=1):
        super().__init__()
        self.layer = nn.Linear(inputs, outputs)

    def forward(self, first, second):
        return self.layer(torch.column_stack([first, second]))


@pytest.mark.parametrize(
    ("model", "features", "labels", "options"),
    [
        (nn.Linear(3, 1), ["a", "b", "y"], "y", {}),
        (nn.Linear(3, 1), ["a", "b", "Y"], "y", {}),
        (nn.Linear(3, 1), ["a", "b", "y"], "y", {"loss": lambda o, t: (o[:, 0] - t).abs().mean()}),
        (nn.Linear(3, 2), ["a", "b", "y"], ["y", "z"], {}),
        (nn.Linear(4, 2), list(ROWS), [["y", "z"]], {}),
        (nn.Linear(3, 2), ["a", "b", "y"], ["y", "z"], {"loss": dict.fromkeys("yz", nn.L1Loss())}),
        (Two(3), [["a", "b"], "y"], "y", {}),
        (Two(3), {"first": ["a", "y"], "second": "b"}, "y", {}),
        (nn.Linear(3, 2), ["a", "pair"], "pair", {}),
        (nn.Linear(2, 1), ["a", "y"], "y", {"preprocess": lambda columns: columns}),
    ],
)
def test_a_label_among_the_features_is_refused(model, features, labels, options):
    rows = ROWS.assign(pair=list(ROWS[["y", "z"]].to_numpy()))
    est = estimator(model=model, **options)
    for call in (est.fit, est.evaluate):
        with pytest.raises(DataError, match="is both a feature and a label"):
            call(rows, feature_cols=features, label_cols=labels)


def with_exposure(output, target):
    return (output[:, 0] * target[:, 1] - target[:, 0]).square().mean()


@pytest.mark.parametrize(
    ("model", "features", "labels", "loss"),
    [
        (nn.Linear(2, 2), ["a", "b"], ["a", "b"], nn.MSELoss()),
        (nn.Linear(2, 2), "pair", "pair", nn.MSELoss()),
        (Two(3, 2), [["a", "b"], "z"], [["a", "b"]], nn.MSELoss()),
        (Two(3, 2), {"first": "pair", "second": "a"}, "pair", nn.MSELoss()),
        (nn.Linear(2, 1), ["a", "b"], [["y", "b"]], with_exposure),
    ],
)
def test_a_model_may_reconstruct_its_input_and_a_loss_may_see_a_feature(
    model, features, labels, loss
):
    rows = ROWS.assign(pair=list(ROWS[["y", "z"]].to_numpy()))
    # Steps on all rows lower the loss from any first weights, which steps on batches need not.
    est = estimator(model=model, loss=loss)
    history = est.fit(rows, 3, len(rows), feature_cols=features, label_cols=labels)
    assert history[-1]["train_loss"] < history[0]["train_loss"]


@pytest.mark.parametrize(
    ("model", "trained", "later"),
    [
        (nn.Linear(3, 2), ["a", "b", "c"], ["c", "a", "b"]),
        (nn.Linear(3, 2), ["a", "b", "c"], [["C", "`a`", "b"]]),
        (nn.Linear(3, 2), ["a", "b", "c"], {"input": ["c", "a", "b"]}),
        (Two(3, 2), [["a", "b"], "c"], ["c", "b", "a"]),
        (Two(3, 2), [["a", "b"], "c"], {"second": "c", "first": ["b", "a"]}),
        (Two(3, 2), {"first": ["a", "b"], "second": "c"}, {"second": "c", "first": ["b", "a"]}),
    ],
)
def test_later_calls_match_the_columns_of_fit_by_name(model, trained, later, tmp_path):
    rows = ROWS.assign(c=ROWS.a * ROWS.b)
    reference = estimator(model=model)
    reference.fit(rows, feature_cols=trained, label_cols=["y", "z"])
    est = estimator(model=model)
    est.load(reference.save(tmp_path / "model.ckpt"))
    found = predictions(est.predict(rows, feature_cols=later))
    assert np.array_equal(np.stack(found), np.stack(predictions(reference.predict(rows))))
    columns = {"feature_cols": later, "label_cols": ["z", "y"]}
    assert est.evaluate(rows, **columns) == reference.evaluate(rows)
    assert est.fit(rows, **columns)[0]["train_loss"] == reference.fit(rows)[0]["train_loss"]


def test_a_new_column_may_take_a_place_but_may_not_move_a_known_one():
    est = linear()
    est.fit(ROWS, feature_cols=["a", "b"], label_cols="y")
    expected = est.get_model()(torch.tensor(ROWS[["z", "b"]].to_numpy(np.float32)))
    found = predictions(est.predict(ROWS, feature_cols=["z", "b"]))
    np.testing.assert_allclose(found, expected.detach()[:, 0], atol=1e-6)
    with pytest.raises(DataError, match="has 'b' in another place"):
        est.predict(ROWS, feature_cols=["b", "z"])


def assert_assigns_back(est, rows, data, **options):
    scored = est.predict(data, 8, ["a", "b"], **options).concat_to_pdf()
    pd.testing.assert_index_equal(scored.index, rows.index)
    expected = est.get_model()(torch.tensor(rows[["a", "b"]].to_numpy(np.float32))).detach()
    assigned = rows.assign(said=scored["prediction"])
    np.testing.assert_allclose(assigned["said"], expected[:, 0], atol=1e-6)
    return scored


@pytest.mark.parametrize("index", INDEXED)
def test_predictions_keep_a_frames_index(index, workers, tmp_path):
    rows = INDEXED[index].assign(a=lambda frame: frame.a.where(frame.a < 1))
    est = linear(workers=workers, handle_invalid="skip")
    held = assert_assigns_back(est, rows, rows)
    written = assert_assigns_back(est, rows, rows, output_dir=tmp_path / "all")
    pd.testing.assert_frame_equal(written, held)
    bare = assert_assigns_back(est, rows, rows, output_dir=tmp_path / "bare", keep_cols=[])
    assert list(bare) == pq.read_table(tmp_path / "bare").column_names == ["prediction"]


def test_a_large_index_lies_beside_the_files(tmp_path):
    rows = SHUFFLED.sample(5000, replace=True, random_state=0)
    shards = linear().predict(rows, 5000, ["a", "b"], output_dir=tmp_path)
    assert shards.concat_to_pdf().index.equals(rows.index) and len(pq.read_table(tmp_path)) == 5000
    shutil.rmtree(tmp_path / "_index")
    with pytest.raises(DataError, match="is gone or has changed"):
        shards.collect()


@pytest.mark.parametrize("index", ["shuffled", "repeated"])
def test_predictions_keep_the_index_of_a_partitioned_frame(spark, index, tmp_path):
    rows, est = INDEXED[index], linear()
    assert_assigns_back(est, rows, XShards.partition(rows, 2))
    assert_assigns_back(est, rows, XShards.partition(rows, 2), output_dir=tmp_path)


class Repeats(TrainingOperator):
    """Predicts the text of what preprocess was given."""

    def predict_batch(self, batch):
        return batch[0]


def instants(value):
    if isinstance(value, dict | list):
        return repr(
            [instants(each) for each in (value.values() if isinstance(value, dict) else value)]
        )
    if isinstance(value, datetime.datetime) and value.tzinfo:
        return str(value - datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC))
    return (
        "None"
        if value is None
        else str(float(value) if isinstance(value, decimal.Decimal) else value)
    )


def described(columns):
    return ([instants(list(row)) for row in zip(*columns.values(), strict=True)],)


def repeater(workers=1):
    options = {"preprocess": described, "handle_invalid": "keep", "optimizer": None}
    return estimator(workers, training_operator_cls=Repeats, **options)


def test_what_spark_wrote_keeps_its_values_on_every_route(spark, ray_cluster, tmp_path):
    import ray.data

    values = """values (0, timestamp'9999-12-31 23:59:59.999999', 9007199254740993, 0.1, 'a b/c'),
        (1, timestamp'0001-01-01 00:00:00', null, null, null),
        (2, null, -1, 12345678.9, 'a b/c'), (3, timestamp'2024-03-10 07:30:00', 0, 0, 'd')"""
    df = spark.sql(f"select * from {values} as t(id, at, big, price, shop)").selectExpr(
        "*",
        "array(at) list",
        "struct(at) struct",
        "map('k', at) map",
        "cast(at as timestamp_ntz) clock",
    )
    writer = df.coalesce(1).write.partitionBy("shop")
    with settings(spark, CORRECTED):
        writer.parquet(folder := str(tmp_path / "in"))
    names = df.columns[1:]
    reference = repeater().predict(spark.read.parquet(folder), feature_cols=names)

    def by_id(shards):
        rows = [zip(*(s[n] for n in ["id", *names, "prediction"]), strict=True) for s in shards]
        return {row[0]: instants(list(row[1:])) for shard in rows for row in shard}

    expected = by_id(reference)
    assert "9007199254740993" in expected[0] and "2932896 days, 23:59:59.999999" in expected[0]
    dataset = ds.dataset(folder, partitioning="hive")
    routes = {
        "dataset": dataset,
        "filtered": dataset.filter(ds.field("id") >= 0),
        "table": dataset.to_table(),
        "ray": ray.data.read_parquet(folder),
    }
    for name, data in routes.items():
        assert by_id(repeater().predict(data, feature_cols=names)) == expected, name
        written = repeater().predict(data, feature_cols=names, output_dir=tmp_path / name)
        assert by_id(written) == expected, name
        reader = spark.read.option("datetimeRebaseMode", "CORRECTED")  # Spark 4's default.
        again = reader.parquet(str(tmp_path / name)).select(df.columns)
        assert (
            again.selectExpr("string(struct(*))")
            .exceptAll(df.selectExpr("string(struct(*))"))
            .isEmpty()
        )


def test_a_null_in_a_columns_dictionary_is_written_as_a_null(tmp_path):
    shops = pa.array(["a", None, "b", "a"]).dictionary_encode(null_encoding="encode")
    table = pa.table({"id": [0, 1, 2, 3], "shop": shops})
    repeater().predict(table, feature_cols="id", output_dir=tmp_path / "out")
    assert pq.read_table(tmp_path / "out")["shop"].to_pylist() == ["a", None, "b", "a"]


def test_far_int96_times_are_read_and_filtered_rightly_without_sparks_note(workers, tmp_path):
    times = [datetime.datetime(9999, 12, 31), datetime.datetime(2024, 5, 1)]
    table = pa.table({"until": pa.array(times, pa.timestamp("us"))})
    pq.write_table(
        table, tmp_path / "rows.parquet", flavor="spark", store_schema=False, row_group_size=1
    )
    est, dataset = repeater(workers), ds.dataset(tmp_path)
    open_ended = dataset.filter(ds.field("until") > datetime.datetime(2030, 1, 1))
    for data, expected in ((dataset, times), (open_ended, times[:1])):
        folder = tmp_path / f"_{len(expected)}"
        for shards in (
            est.predict(data, 1, "until"),
            est.predict(data, 1, "until", output_dir=folder),
        ):
            assert list(predictions(shards)) == [instants([each]) for each in expected]
            assert [each for shard in shards for each in shard["until"].tolist()] == expected


def test_a_zoned_column_comes_back_with_its_clock():
    zone = zoneinfo.ZoneInfo("America/New_York")
    last = np.datetime64("10000-01-01T04:59:59", "us")
    instant = pa.array(np.array([np.datetime64("2024-01-01T14:00", "us"), last]))
    table = pa.table({"at": instant.cast(pa.timestamp("us", zone.key))})
    shard = repeater().predict(table, feature_cols="at").first()
    clocks = [each.isoformat() for each in shard["at"]]
    assert clocks == ["2024-01-01T09:00:00-05:00", "9999-12-31T23:59:59-05:00"]


def test_a_frame_that_is_a_shards_x_is_matched_by_name(tmp_path):
    est = linear()
    est.fit({"x": ROWS[["a", "b"]], "y": ROWS.y})
    loaded = linear()
    loaded.load(est.save(tmp_path / "model.ckpt"))
    expected = est.get_model()(torch.tensor(ROWS[["a", "b"]].to_numpy(np.float32))).detach()
    for each in (est, loaded):
        found = predictions(each.predict({"x": ROWS[["b", "a"]]}))
        np.testing.assert_allclose(found, expected[:, 0], atol=1e-6)


def test_a_dataset_of_a_delta_tables_files_is_refused(ray_cluster, tmp_path):
    import ray.data

    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake(tmp_path, ROWS)
    table = deltalake.DeltaTable(tmp_path)
    table.delete("a > 0")
    columns = {"feature_cols": ["a", "b"], "label_cols": "y"}
    for data in (ds.dataset(tmp_path), ray.data.read_parquet(str(tmp_path))):
        with pytest.raises(DataError, match="is a table in Delta format"):
            linear().evaluate(data, **columns)
    for data in (table.to_pyarrow_dataset(), ray.data.read_delta(str(tmp_path))):
        assert linear().evaluate(data, **columns)["num_samples"] == (ROWS.a <= 0).sum()


def test_sparks_legacy_calendar_is_read_as_spark_reads_it(spark, tmp_path):
    setting = "spark.sql.parquet.datetimeRebaseModeInWrite"
    spark.conf.set(setting, "LEGACY")
    try:
        spark.sql("select date'0001-01-01' since").write.parquet(folder := str(tmp_path / "in"))
    finally:
        spark.conf.unset(setting)
    shard = repeater().predict(ds.dataset(folder), feature_cols="since").first()
    assert list(shard["since"]) == [datetime.date.min] and "0001-01-01" in shard["prediction"][0]
