"""A ``deltalake.DeltaTable`` as data, and the versions that a model was trained on."""

import contextlib
import datetime
import json
import logging
import pickle
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import requests
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import orca
from orca.automl import AutoEstimator, hp
from orca.data import Latest
from orca.data._delta import _public_location
from orca.errors import DataError
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback
from orca.table import TableEncoder
from tests.data.delta_logs import commit, delete_rows, first_action
from tests.support import (
    COLUMNS,
    ROOT,
    assert_same_weights,
    estimator,
    mlp,
    predictions,
    regression,
    sgd,
    train_plainly,
    wait_until,
)
from tests.table.tables import customers, learnt, table_estimator

deltalake = pytest.importorskip("deltalake")
DeltaTable = deltalake.DeltaTable
VECTORS = {"delta.enableDeletionVectors": "true"}
MAPPING = {"delta.columnMapping.mode": "name"}


def as_arrow(data):
    return pa.table({"id": range(len(data["y"])), "x": data["x"].tolist(), "y": data["y"]})


def written(folder, rows=20, **options):
    deltalake.write_deltalake(folder, as_arrow(regression(rows)), **options)
    return DeltaTable(folder)


def identity():
    model = nn.Linear(1, 1)
    nn.init.ones_(model.weight)
    nn.init.zeros_(model.bias)
    return estimator(model=model)


def rows_read(table, output):
    """Return the rows that ``predict`` writes, after checking that each has its own prediction."""
    with identity() as est:
        held = predictions(est.predict(table, feature_cols="id"))
        est.predict(table, feature_cols="id", output_dir=output)
    rows = pq.read_table(output).sort_by("id")
    assert rows["prediction"].to_pylist() == rows["id"].to_pylist() == sorted(held)
    return rows.drop_columns("prediction").to_pylist()


def check_a_step_on_the_live_rows(est, folder):
    groups = deltalake.WriterProperties(max_row_group_size=8)
    written(folder, configuration=VECTORS, writer_properties=groups)
    deleted = [1, *range(8, 16), 19]
    delete_rows(folder, 1, deleted)
    data = {key: np.delete(values, deleted, 0) for key, values in regression(20).items()}
    with est:
        expected, losses = train_plainly(est.get_model(), [(data["x"], data["y"])])
        assert est.evaluate(DeltaTable(folder), **COLUMNS)["val_loss"] == pytest.approx(losses[0])
        history = est.fit(DeltaTable(folder), validation_data=DeltaTable(folder, 0), **COLUMNS)
    assert (history[0]["num_samples"], history[0]["val_num_samples"]) == (10, 20)
    assert_same_weights(est.get_model(), expected)
    assert est.data_versions == [{"location": str(folder), "version": 1}]


def test_the_workers_train_on_the_live_rows(tmp_path, workers):
    check_a_step_on_the_live_rows(estimator(workers), tmp_path / "a table é")


@pytest.mark.long
@pytest.mark.parametrize(("backend", "count"), [("spark", 1), ("torch_distributed", 2)])
def test_so_do_those_on_spark_and_on_ray(ray_cluster, tmp_path, backend, count):
    check_a_step_on_the_live_rows(estimator(count, backend=backend), tmp_path)


def test_deleted_rows_in_later_batches_of_a_file(tmp_path):
    deltalake.write_deltalake(
        tmp_path / "t", pa.table({"id": range(40_000)}), configuration=VECTORS
    )
    deleted = [0, 16_383, 16_384, 20_000, 39_999]
    delete_rows(tmp_path / "t", 1, deleted)
    with identity() as est:
        found = predictions(est.predict(DeltaTable(tmp_path / "t"), 8192, "id"))
    assert found.tolist() == np.delete(np.arange(40_000), deleted).tolist()


def test_partition_values_added_columns_and_time_travel(tmp_path):
    noon = datetime.datetime(2026, 1, 2, 12, 0, 0, 5, datetime.UTC)
    first = [
        {"id": 0, "shop": "007", "day": datetime.date(9999, 12, 31), "at": noon, "n": 7},
        {"id": 1, "shop": "a/b %=é", "day": None, "at": None, "n": None},
        {"id": 2, "shop": None, "day": datetime.date(2026, 1, 2), "at": noon, "n": -1},
    ]
    folder = tmp_path / "a table"
    keys = ["shop", "day", "at", "n"]
    deltalake.write_deltalake(folder, pa.Table.from_pylist(first), partition_by=keys)
    later = first[0] | {"id": 3, "note": "new"}
    rows = pa.Table.from_pylist([later])
    deltalake.write_deltalake(folder, rows, mode="append", schema_mode="merge")
    DeltaTable(folder).delete("id = 0")
    assert rows_read(DeltaTable(folder, version=0), tmp_path / "old") == first
    expected = [*(row | {"note": None} for row in first[1:]), later]
    assert rows_read(DeltaTable(folder), tmp_path / "new") == expected


def test_a_call_that_needs_only_partition_values(tmp_path):
    rows = pa.table({"id": [0, 1, 2], "n": [1, 1, 2], "m": [3, 3, 3]})
    deltalake.write_deltalake(tmp_path, rows, partition_by=["n", "m"])
    with identity() as est:
        stats = est.evaluate(DeltaTable(tmp_path), feature_cols="n", label_cols="m")
    assert (stats["num_samples"], stats["val_loss"]) == (3, pytest.approx(3))


def test_renamed_dropped_and_nested_columns(tmp_path):
    folder = tmp_path / "t"
    info = [{"size": 3, "parts": [{"part": 1}]}, None]
    rows = pa.table({"key": [1, 2], "shop": ["007", None], "gone": [5, 6], "info": info})
    deltalake.write_deltalake(folder, rows, partition_by="shop", configuration=MAPPING)
    metadata = first_action(folder, "metaData")
    text = metadata["schemaString"]
    for old, new in {"key": "id", "size": "area", "part": "piece", "shop": "store"}.items():
        text = text.replace(f'"{old}"', f'"{new}"')
    schema = json.loads(text)
    # The column is dropped, and another of that name is added.
    schema["fields"][2]["metadata"] = {
        "delta.columnMapping.id": 99,
        "delta.columnMapping.physicalName": "col-new",
    }
    metadata["configuration"]["delta.columnMapping.maxColumnId"] = "99"
    metadata |= {"schemaString": json.dumps(schema), "partitionColumns": ["store"]}
    commit(folder, 1, {"metaData": metadata})
    assert rows_read(DeltaTable(folder), tmp_path / "out") == [
        {"id": 1, "store": "007", "gone": None, "info": {"area": 3, "parts": [{"piece": 1}]}},
        {"id": 2, "store": None, "gone": None, "info": None},
    ]
    with identity() as est:
        old = est.predict(DeltaTable(folder, version=0), feature_cols="gone")
        assert sorted(predictions(old)) == [5, 6]
        with pytest.raises(DataError, match="'key'"):
            est.predict(DeltaTable(folder), feature_cols="key")
    metadata["configuration"]["delta.columnMapping.mode"] = "id"
    commit(folder, 2, {"metaData": metadata})
    with pytest.raises(DataError, match="column mapping by id"):
        identity().predict(DeltaTable(folder), feature_cols="id")


def test_an_unknown_feature_is_refused_by_name(tmp_path):
    written(tmp_path)
    names = ["variantType", "variantShredding"]
    features = {"readerFeatures": names, "writerFeatures": names}
    commit(tmp_path, 1, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(DataError, match="uses variantShredding"):
        estimator().fit(DeltaTable(tmp_path), **COLUMNS)


def test_vacuumed_files_are_a_clear_error(tmp_path, workers):
    written(tmp_path)
    table = written(tmp_path, mode="overwrite")
    table.vacuum(retention_hours=0, dry_run=False, enforce_retention_duration=False)
    with estimator(workers) as est:
        with pytest.raises(DataError, match=r"missing.*version 0 of the Delta table.*VACUUM"):
            est.fit(DeltaTable(tmp_path, version=0), **COLUMNS)
        assert est.data_versions == []
        assert est.fit(table, **COLUMNS)[0]["num_samples"] == 20


def test_a_table_without_rows(tmp_path):
    table = written(tmp_path / "t")
    table.delete()
    with estimator() as est:
        with pytest.raises(DataError, match="no rows"):
            est.fit(table, **COLUMNS)
        assert est.data_versions == []
        est.predict(table, feature_cols="x", output_dir=tmp_path / "out")
    assert pq.read_table(tmp_path / "out").column_names == ["id", "x", "y", "prediction"]


def test_an_encoder_learns_what_it_learns_from_pandas(tmp_path):
    frame = customers().drop(columns="tags").replace({"plan": {"": "none"}})
    deltalake.write_deltalake(tmp_path, frame, partition_by="plan")
    found = TableEncoder().fit(DeltaTable(tmp_path), label_cols="churned")
    np.testing.assert_equal(learnt(found), learnt(TableEncoder().fit(frame, label_cols="churned")))


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 18, reason="Arrow cannot cast views")
def test_the_rows_of_a_scan_whose_text_comes_as_views(tmp_path):
    frame = customers()
    deltalake.write_deltalake(tmp_path, frame)
    scanned = pa.table(DeltaTable(tmp_path).scan())
    assert scanned["plan"].type == pa.string_view()
    with table_estimator() as est, table_estimator() as from_pandas:
        est.fit(scanned, label_cols="churned")
        from_pandas.fit(frame, label_cols="churned")
        expected = np.stack(predictions(from_pandas.predict(frame)))
        np.testing.assert_equal(predictions(est.predict(scanned)), expected)
    assert_same_weights(est.get_model(), from_pandas.get_model(), tolerance=0)


def test_latest_a_report_and_a_backtest_on_a_table(tmp_path):
    frame = customers().drop(columns="tags").assign(shop=["a", "b"] * 150)
    deltalake.write_deltalake(tmp_path, frame, partition_by="shop")
    with table_estimator() as est:
        held_out = Latest("joined", since="2025-06-01")
        features = {"feature_cols": ["age", "plan"], "label_cols": "churned"}
        (stats,) = est.fit(DeltaTable(tmp_path), validation_data=held_out, **features)
        metrics = est.report(DeltaTable(tmp_path), by="shop").metrics
        folds = est.backtest(DeltaTable(tmp_path), "joined", 2, **features)
        counts = [(frame["joined"] < pd.Timestamp(cut).date()).sum() for cut in folds["cutoff"]]
        assert folds["train_rows"].tolist() == counts
        scores = np.stack(est.predict(frame).concat_to_pdf()["probability"])[:, 1]
    assert stats["val_num_samples"] == (frame["joined"] >= datetime.date(2025, 6, 1)).sum()
    assert metrics["rows"].to_dict() == {"all": 300, "a": 150, "b": 150}
    assert metrics["auc"]["all"] == pytest.approx(roc_auc_score(frame["churned"], scores), abs=1e-3)


class Fails(Callback):
    def before_train_iter(self, runner):
        raise RuntimeError("before the step")


def test_versions_are_listed_once_and_are_stored(tmp_path):
    folder = tmp_path / "t"
    first = written(folder)
    second = written(folder, mode="append")
    expected = [{"location": str(folder), "version": version} for version in (0, 1)]
    with estimator(model_dir=tmp_path / "run") as est:
        with pytest.raises(Exception, match="before the step"):
            est.fit(second, callbacks=[Fails()], **COLUMNS)
        assert est.data_versions == []
        for data in (first, second, regression(4), DeltaTable(folder.as_uri(), version=0)):
            est.fit(data, max_steps=1, **COLUMNS)
        assert est.data_versions == expected
        model = orca.load_model(est.export(tmp_path / "export"))
    assert model.data_versions == pickle.loads(pickle.dumps(model)).data_versions == expected
    with Estimator.from_trained(model, backend="local", optimizer=sgd) as later:
        later.fit(written(folder, mode="append"), max_steps=1)
        assert later.data_versions == [*expected, {"location": str(folder), "version": 2}]
    with estimator() as other:
        other.load(Estimator.latest_checkpoint(tmp_path / "run"))
        assert other.data_versions == expected
        torch.save(mlp().state_dict(), tmp_path / "weights.pt")
        other.load(tmp_path / "weights.pt")
        assert other.data_versions == []
    assert orca.load_model(ROOT / "tests/formats/model-v1").data_versions == []


def test_a_search_trains_on_a_table(tmp_path):
    search = AutoEstimator.from_torch(
        model=mlp,
        optimizer=lambda model, config: torch.optim.SGD(model.parameters(), config["lr"]),
        loss=nn.MSELoss(),
        backend="local",
        resources_per_trial={"cpu": 1},
    )
    space = {"lr": hp.grid_search([0.01])}
    table = written(tmp_path)
    search.fit(table, validation_data=table, metric="loss", search_space=space, **COLUMNS)
    with search.get_best_estimator() as best:
        assert best.history[0]["num_samples"] == 20
        assert best.data_versions == [{"location": str(tmp_path), "version": 0}]


@pytest.mark.parametrize(
    ("uri", "location"),
    [
        ("s3://me:hunter2@bucket/a%20b/", "s3://bucket/a b"),
        ("https://account.example/lake/t?sig=hunter2", "https://account.example/lake/t"),
        ("abfss://lake:hunter2@account.example/t/", "abfss://lake@account.example/t"),
    ],
)
def test_a_location_has_no_credentials(uri, location):
    assert _public_location(uri) == location


@pytest.fixture
def endpoint(monkeypatch):
    """An S3 server on loopback. It needs a process of its own: deltalake waits with the GIL."""
    pytest.importorskip("moto")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def makes_a_bucket():
        with contextlib.suppress(requests.ConnectionError):
            return requests.put(f"{url}/bucket", timeout=30).ok

    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(makes_a_bucket)
            yield url
        finally:
            server.kill()


@pytest.mark.cluster
def test_storage_options_reach_the_workers_and_are_not_stored(endpoint, tmp_path, caplog):
    secret = "s3cr3t-Of-The-Lake"
    options = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_REGION": "us-east-1",
        "AWS_ALLOW_HTTP": "true",
    }
    url = "s3://bucket/lake/a table"
    rows = as_arrow(regression(20)).append_column("shop", [["a/b %", None] * 10])
    deltalake.write_deltalake(url, rows, partition_by="shop", storage_options=options)
    table = DeltaTable(url, storage_options=options)
    caplog.set_level(logging.DEBUG, "orca")
    with estimator(2, model_dir=tmp_path / "run") as est:
        assert est.fit(table, **COLUMNS)[0]["num_samples"] == 20
        assert est.data_versions == [{"location": url, "version": 0}]
        assert rows_read(table, tmp_path / "out") == rows.to_pylist()
        est.export(tmp_path / "export")
        newer = DeltaTable(url, storage_options=options)
        newer.delete()
        newer.vacuum(retention_hours=0, dry_run=False, enforce_retention_duration=False)
        with pytest.raises(DataError, match="VACUUM") as raised:
            est.evaluate(table)
    assert secret not in caplog.text + str(raised.value)
    stored = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert stored and not any(secret.encode() in content for content in stored)
