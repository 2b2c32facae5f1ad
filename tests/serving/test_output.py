"""predict(output_dir=...): each row once, beside its own columns, for every kind of input."""

import datetime
import decimal
import os
import pickle
import signal

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from orca.data import XShards
from orca.errors import DataError
from orca.learn.pytorch.callbacks import Callback
from tests.support import as_spark, beside_spark, estimator, on_ray, predictions, regression
from tests.table.tables import as_frame, customers, table_estimator

DATA = regression(200)
TABLE = pa.table({"id": np.arange(200), "x": list(DATA["x"]), "note": ["a", None] * 100})


def plainly(est, x=DATA["x"]):
    with torch.no_grad():
        return est.get_model().eval()(torch.as_tensor(x)).squeeze(1).numpy()


def files(folder, count=5):
    folder.mkdir()
    for index in range(count):
        size = len(TABLE) // count
        pq.write_table(TABLE[index * size : (index + 1) * size], folder / f"{index:02}.parquet")
    return ds.dataset(folder)


def written(folder):
    *names, last = sorted(os.listdir(folder), key=lambda name: (name[0] == "_", name))
    assert last == "_SUCCESS" and names == [f"part-{n:05}.parquet" for n in range(len(names))]
    first, *others = (pq.read_schema(folder / name) for name in names)
    assert all(each == first for each in others)
    return pq.read_table(folder)


INPUTS = {
    "files": files,
    "one file": lambda folder: files(folder, 1),
    "filtered": lambda folder: files(folder).filter(ds.field("id") >= 0),
    "table": lambda _: pa.concat_tables([TABLE[:7], TABLE[7:7], TABLE[7:]]),
    "frame": lambda _: TABLE.to_pandas(),
    "named index": lambda _: TABLE.to_pandas().set_index("id"),
    "dict": lambda _: {"id": np.arange(200), "x": DATA["x"], "note": ["a", None] * 100},
}


@pytest.mark.parametrize("kind", INPUTS)
def test_every_input_is_written_once_and_in_order(kind, workers, tmp_path):
    est, data = estimator(workers), INPUTS[kind](tmp_path / "in")
    shards = est.predict(data, 16, "x", output_dir=tmp_path / "out")
    table = written(tmp_path / "out")
    assert table.drop_columns("prediction").to_pylist() == TABLE.to_pylist()
    np.testing.assert_allclose(table["prediction"], plainly(est), atol=1e-6)
    assert not shards.is_cached() and len(shards) == 200
    np.testing.assert_array_equal(predictions(shards), table["prediction"])
    assert type(shards.first()) is type(est.predict(data, 16, "x").first())
    for keep, names in ([], []), ("ID", ["id"]), (["note", "id"], ["note", "id"]):
        folder = tmp_path / str(len(keep) + len(names))
        kept = est.predict(data, 16, "x", output_dir=folder, keep_cols=keep)
        assert written(folder).equals(table.select([*names, "prediction"]))
        assert list(kept.first()) == [*names, "prediction"]


def test_the_shards_read_the_files_unless_they_are_cached_or_pickled(tmp_path):
    est = estimator()
    lazy = est.predict(files(tmp_path / "in"), feature_cols="x", output_dir=tmp_path / "out")
    copied = pickle.loads(pickle.dumps(lazy))
    os.remove(tmp_path / "out/part-00004.parquet")
    assert len(lazy.first()["id"]) == 40 and len(copied) == 200
    with pytest.raises(DataError, match="part-00004"):
        lazy.cache()


def test_a_creators_batches_and_nested_shards_come_back_as_they_were(workers, tmp_path):
    def creator(config, batch_size):
        return TensorDataset(*map(torch.as_tensor, regression(200).values()))

    est = estimator(workers)
    est.predict(creator, 64, output_dir=tmp_path / "a")
    table = written(tmp_path / "a")
    assert table.column_names == ["x", "y", "prediction"]
    np.testing.assert_allclose(table["prediction"], plainly(est), atol=1e-6)

    class Two(nn.Linear):
        def forward(self, a, b):
            return {"sum": a + b, "both": (a[:, 0], b)}

    data = {"x": [DATA["x"], DATA["x"] * 2]}
    est = estimator(model=Two(1, 1))
    direct = est.predict(data).first()
    torch.testing.assert_close(est.predict(data, output_dir=tmp_path / "b").first(), direct)


def test_classes_and_an_encoder(tmp_path):
    est, raw = table_estimator(2), customers()
    est.fit(raw, label_cols="churned")
    found = as_frame(est.predict(raw, output_dir=tmp_path / "out", keep_cols=["joined", "plan"]))
    names = ["joined", "plan", "prediction", "probability", "predicted_label"]
    pd.testing.assert_frame_equal(found, as_frame(est.predict(raw))[names])
    assert written(tmp_path / "out").column_names == names


def test_partitions_types_and_skipped_rows_are_kept(tmp_path):
    table = pa.table(
        {
            "x": [None] * 3 + list(DATA["x"][:3]),
            "day": ["mon"] * 3 + ["tue"] * 3,
            "price": [decimal.Decimal("1.10")] * 6,
            "big": [2**62 + 1, None] * 3,
            "at": pa.array([datetime.datetime(2026, 1, 2)] * 6, pa.timestamp("ns", "Asia/Tokyo")),
            "user": [{"id": n} for n in range(6)],
        }
    )
    pq.write_to_dataset(table, tmp_path / "in", partition_cols=["day"])
    est, data = (
        estimator(2, handle_invalid="skip"),
        ds.dataset(tmp_path / "in", partitioning="hive"),
    )
    keep = ["day", "price", "big", "at", "user.id"]
    est.predict(data, feature_cols="x", output_dir=tmp_path / "out", keep_cols=keep)
    found = written(tmp_path / "out")
    assert found.select(keep).to_pylist() == table.flatten().select(keep).to_pylist()
    assert found["at"].type.unit == "us" and found["prediction"].null_count == 3
    np.testing.assert_allclose(found["prediction"][3:], plainly(est)[:3], atol=1e-6)


def test_the_columns_of_frames_lose_nothing(tmp_path):
    from orca.data._local import LocalXShards

    days = [datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 5)]
    frame = pd.DataFrame({"k": [7, 8], "x": list(DATA["x"][:2]), "day": days, "none": np.nan})
    frame = frame.assign(month=pd.period_range("2020-01", periods=2, freq="M"))
    shards = [frame.set_index("k", drop=False).assign(note=each) for each in (np.nan, "a")]
    estimator().predict(LocalXShards(shards), feature_cols="x", output_dir=tmp_path)
    found = written(tmp_path)
    assert found["none"].type == pa.float64() and found["note"].to_pylist() == [
        None,
        None,
        "a",
        "a",
    ]
    assert found["month"][1].as_py() == "2020-02" and found["day"][1].as_py() == days[1]


def test_no_rows_still_show_the_columns(tmp_path):
    pq.write_table(TABLE[:0], tmp_path / "in.parquet")
    data = ds.dataset(tmp_path / "in.parquet")
    shards = estimator().predict(data, feature_cols="x", output_dir=tmp_path / "out")
    assert written(tmp_path / "out").column_names == [*TABLE.column_names, "prediction"]
    assert shards.collect() == []


def test_mistakes_are_refused_and_leave_nothing(tmp_path):
    est, out, data = estimator(), tmp_path / "out", files(tmp_path / "in")
    with pytest.raises(ValueError, match="output_dir"):
        est.predict(DATA, keep_cols="y")
    for taken in tmp_path / "in", tmp_path / "in/00.parquet":
        with pytest.raises(FileExistsError, match="not empty"):
            est.predict(DATA, output_dir=taken)
    with pytest.raises(DataError, match="no column 'nite'"):
        est.predict(data, feature_cols="x", output_dir=out, keep_cols="nite")
    with pytest.raises(DataError, match="two columns named 'Prediction'"):
        est.predict({**DATA, "Prediction": DATA["y"]}, output_dir=out)
    pq.write_table(TABLE.set_column(1, "x", pa.nulls(200, TABLE["x"].type)), data.files[-1])
    with pytest.raises(DataError, match="null"):
        est.predict(ds.dataset(tmp_path / "in"), feature_cols="x", output_dir=out)
    assert os.listdir(tmp_path) == ["in"] and len(os.listdir(tmp_path / "in")) == 5


class DiesOnce(Callback):
    def __init__(self, folder, batch):
        self.folder, self.batch = folder, batch

    def after_pred_iter(self, runner):
        with open(self.folder / "batches", "a") as file:
            file.write(".")
        if (runner.rank, runner.batch_idx) == (1, self.batch):
            if not (self.folder / "died").exists():
                (self.folder / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)


def test_each_row_is_written_once_when_a_worker_dies(backend, tmp_path):
    est, data = estimator(2, backend=backend), files(tmp_path / "in", 20)
    est.predict(data, 5, "x", callbacks=DiesOnce(tmp_path, 15), output_dir=tmp_path / "out")
    table = written(tmp_path / "out")
    assert (tmp_path / "died").exists() and table["id"].to_pylist() == list(range(200))
    np.testing.assert_allclose(table["prediction"], plainly(est), atol=1e-6)
    est.shutdown()


@pytest.mark.cluster
def test_an_object_store(s3, tmp_path):
    est, url = estimator(), f"{s3}/scores [new]"
    shards = est.predict(files(tmp_path / "in", 2), feature_cols="x", output_dir=url)
    names = [each.rpartition("/")[2] for each in fsspec.filesystem("s3").find(url)]
    assert names == ["_SUCCESS", "part-00000.parquet", "part-00001.parquet"]
    np.testing.assert_allclose(predictions(shards), plainly(est), atol=1e-6)
    with pytest.raises(FileExistsError):
        est.predict(DATA, output_dir=url)


def test_a_dataframe_is_written_by_its_tasks_and_not_cached(spark, tmp_path):
    from pyspark.ml.functions import array_to_vector

    df = as_spark(spark, DATA, [120, 0, 80]).withColumn("a.b", array_to_vector("x"))
    df = df.selectExpr("*", "timestamp_seconds(id) at", "map('k', id) m", "struct(id, y) s")
    with beside_spark(2) as est:
        died = DiesOnce(tmp_path, 1)
        spark.catalog.clearCache()
        shards = est.predict(df.repartition(2), 8, "x", callbacks=died, output_dir=tmp_path / "out")
        assert (tmp_path / "died").exists() and len(written(tmp_path / "out")) == 200
        assert spark._jsparkSession.sharedState().cacheManager().isEmpty()
        for result in shards.to_spark_df(), spark.read.parquet(str(tmp_path / "out")):
            assert result.dtypes == [*df.dtypes, ("prediction", "float")]
            rows = sorted(result.collect())
            assert [row[:-1] for row in rows] == df.collect()
            np.testing.assert_allclose([row[-1] for row in rows], plainly(est), atol=1e-6)
        none = est.predict(df.limit(0), 8, "x", output_dir=tmp_path / "none", keep_cols="s.y")
        assert none.to_spark_df().columns == ["s.y", "prediction"] and not none.collect()


def test_shards_in_spark_and_a_ray_dataset(ray_cluster, tmp_path):
    import ray.data

    frame = pd.DataFrame(
        {"id": range(200), "x": list(DATA["x"]), "note": [None] * 150 + ["a"] * 50}
    )
    inputs = {
        "spark": XShards.partition(frame, 3),
        "ray": ray.data.from_arrow([TABLE[:9], TABLE[9:]]),
    }
    with on_ray(2) as est:
        for name, data in inputs.items():
            shards = est.predict(data, 16, "x", output_dir=tmp_path / name)
            assert written(tmp_path / name)["id"].to_pylist() == list(range(200))
            assert not shards.is_cached()
            np.testing.assert_allclose(predictions(shards), plainly(est), atol=1e-6)
