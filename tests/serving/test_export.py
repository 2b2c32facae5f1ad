"""An exported model gives the estimator's numbers, takes rows as they come, and lasts."""

import datetime
import decimal
import json
import os
import pickle
import shutil
import sys
import threading
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import yaml
from torch import nn

import orca
from orca._arrow import shards
from orca._runtime import files
from orca._serving import onnx_file
from orca.errors import CheckpointError, DataError
from orca.learn.pytorch import Estimator, TrainingOperator
from orca.table import Categorical, Hashed, TableEncoder
from tests.serving import models
from tests.serving.models import assert_same
from tests.support import ROOT, estimator, regression
from tests.table.tables import as_frame, table_estimator

FORMATS = ROOT / "tests/formats"
KINDS = [
    models.ready_made,
    models.own_table_model,
    models.dict_outputs,
    models.custom_predict_batch,
    pytest.param(models.tokenized, marks=pytest.mark.long),
]


@pytest.mark.parametrize("make", KINDS)
def test_every_form_of_rows_gives_the_estimators_numbers(make, tmp_path):
    est, rows = make()
    wanted, model = as_frame(est.predict(rows)), orca.load_model(est.export(tmp_path))
    records = rows[rows.columns[::-1]].assign(extra=1).to_dict("records")
    for given in rows, pa.Table.from_pandas(rows), records:
        assert_same(model.predict(given), wanted)
    with ThreadPoolExecutor(4) as pool:
        assert_same(pd.DataFrame(pool.map(model.predict, records)), wanted)
    assert_same(pickle.loads(pickle.dumps(model)).predict(rows), wanted)
    assert list(model.predict(rows[:0]).columns) == list(model.predict(rows).columns)
    assert list(model.predict(rows[::-1]).index) == list(rows.index[::-1])
    assert not model.module.training and model.classes == est.classes
    torch.testing.assert_close(model.module.state_dict(), est.get_model().state_dict())
    for name in tmp_path.glob("*.pt"):
        with zipfile.ZipFile(name) as archive:
            content = archive.read(next(n for n in archive.namelist() if n.endswith("data.pkl")))
        assert b"orca._" not in content and b"._operator" not in content
        assert b"orca.table._" not in content and b"torch.optim" not in content


@pytest.mark.parametrize("make", KINDS)
def test_transform_gives_the_same(make, spark, tmp_path):
    est, rows = make()
    df = spark.createDataFrame(rows.replace({np.nan: None}).to_dict("records"))
    model, wanted = orca.load_model(est.export(tmp_path)), as_frame(est.predict(rows))
    found = pd.DataFrame(row.asDict(True) for row in model.transform(df).collect())
    assert_same(found.drop(columns=list(rows)), wanted)


def test_a_stream_needs_no_output_type(spark, tmp_path):
    est, rows = models.custom_predict_batch()
    (tmp_path / "in").mkdir()
    rows.to_parquet(tmp_path / "in/rows.parquet")
    stream = spark.readStream.schema("a float, b float, c float, d float").parquet(f"{tmp_path}/in")
    scored = orca.load_model(est.export(tmp_path / "model")).transform(stream)
    sink = scored.writeStream.format("memory").queryName("served").trigger(availableNow=True)
    sink.start().awaitTermination()
    found = pd.DataFrame(row.asDict(True) for row in spark.table("served").collect())
    assert_same(found[["prediction"]], as_frame(est.predict(rows)))


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    start = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)
    table = pa.table(
        {
            "count": [None, 1, 2, 3] * 10,
            "price": [decimal.Decimal(n) / 4 for n in range(40)],
            "at": [start + datetime.timedelta(hours=7 * n) for n in range(40)],
            "shop": ["a", "b"] * 20,
            "y": np.arange(40.0),
        }
    )
    est = table_estimator(task="regression")
    est.fit(table, label_cols="y")
    model = orca.load_model(est.export(tmp_path_factory.mktemp("orders")))
    return model, est.predict(table).first()["prediction"]


ORDER = {"shop": "b", "at": "2026-01-01T16:00:00+09:00", "price": "0.25", "count": 1.0}


def test_rows_as_a_web_service_gets_them(orders):
    model, wanted = orders
    assert model.predict(ORDER) == {"prediction": pytest.approx(wanted[1], rel=1e-5)}
    first = {"shop": "a", "at": "2026-01-01", "price": 0, "count": None}
    assert json.loads(json.dumps(model.predict(first)))["prediction"] == pytest.approx(
        wanted[0], 1e-5
    )


def test_a_zone_counts_where_pandas_on_spark_has_told_arrow_to_ignore_it(orders, monkeypatch):
    model, wanted = orders
    monkeypatch.setenv("PYARROW_IGNORE_TIMEZONE", "1")
    time = datetime.datetime.fromisoformat(ORDER["at"])
    for at in ORDER["at"], time, pd.Timestamp(time):
        assert model.predict(ORDER | {"at": at})["prediction"] == pytest.approx(wanted[1], 1e-5)
    for cell in time, [time, None], {"at": time}, np.array([[time]]):
        found = shards.to_column("at", [cell, None])[0].as_py()
        assert found == (cell.tolist() if isinstance(cell, np.ndarray) else cell)


@pytest.mark.parametrize(
    "change", [{"count": "one"}, {"count": True}, {"at": "soon"}, {"at": 5}, {"shop": 3}]
)
def test_a_wrong_type_or_a_missing_column_is_named(orders, change):
    (name,) = change
    for row in ORDER | change, {key: each for key, each in ORDER.items() if key != name}:
        with pytest.raises(DataError, match=repr(name)):
            orders[0].predict(row)


def test_a_period_is_served_as_the_time_of_its_start(tmp_path):
    rows = pd.DataFrame(
        {"month": pd.period_range("2025-01", periods=12, freq="M"), "y": [0, 1] * 6}
    )
    est = table_estimator()
    est.fit(rows, label_cols="y")
    model = orca.load_model(est.export(tmp_path))
    wanted = as_frame(est.predict(rows.assign(month=rows["month"].dt.start_time)))
    for given in rows, rows.to_dict("records"), pa.Table.from_pandas(rows):
        assert_same(model.predict(given), wanted)


def test_a_model_of_arrays_and_one_that_was_never_fitted(tmp_path):
    est, data = estimator(), regression(16)
    with pytest.raises(ValueError, match="example"):
        est.export(tmp_path)
    row = {"x": data["x"][0].tolist()}
    for example in row, None:
        model = orca.load_model(est.export(tmp_path, example=example))
        wanted = est.get_model()(torch.tensor(row["x"])).item()
        assert model.predict(row) == {"prediction": pytest.approx(wanted, abs=1e-6)}
        est.fit(data)
    assert len(os.listdir(tmp_path)) == 4


def test_an_export_pins_its_packages_and_spares_the_users_own_requirements(tmp_path):
    est = estimator(preprocess=lambda columns: yaml.safe_load("1") * torch.tensor(columns["x"]))
    est.fit(pd.DataFrame({"x": [[1.0] * 4] * 2, "y": 1.0}), feature_cols="x", label_cols="y")
    file = est.export(tmp_path) / "requirements.txt"
    _, *lines = file.read_text().splitlines()
    needed = ["torch", "numpy", "pandas", "pyarrow", "cloudpickle", "fsspec", "PyYAML"]
    assert [line.partition("==")[0] for line in lines] == needed
    assert f"PyYAML=={yaml.__version__}" in lines

    file.write_text("flask\n")
    with pytest.warns(UserWarning, match="orca-requirements.txt"):
        est.export(tmp_path)
    assert file.read_text() == "flask\n"
    assert (tmp_path / "orca-requirements.txt").read_text().splitlines()[1:] == lines


def test_a_torn_folder_is_a_checkpoint_error(tmp_path):
    whole = models.dict_outputs()[0].export(tmp_path / "whole")
    for name in set(os.listdir(whole)) - {"requirements.txt"}:
        for harm in os.remove, lambda path: os.truncate(path, os.path.getsize(path) // 2):
            torn = shutil.copytree(whole, tmp_path / "torn", dirs_exist_ok=True)
            harm(torn / name)
            with pytest.raises(CheckpointError, match=name):
                orca.load_model(torn)
    (whole / "orca-model.json").write_text('{"format_version": 99}')
    with pytest.raises(CheckpointError, match="Upgrade orca"):
        orca.load_model(whole)


@pytest.mark.parametrize("failing", range(3))
def test_a_failed_export_leaves_the_earlier_one_whole(failing, tmp_path, monkeypatch):
    est, rows = models.dict_outputs()
    wanted, before = as_frame(est.predict(rows)), sorted(os.listdir(est.export(tmp_path)))
    est.fit(models.numbers())
    calls, write = iter(range(3)), files.write_whole

    def fill_up(*arguments):
        if next(calls) == failing:
            raise OSError("No space left on device")
        write(*arguments)

    monkeypatch.setattr(files, "write_whole", fill_up)
    with pytest.raises(CheckpointError, match="No space"):
        est.export(tmp_path)
    assert sorted(os.listdir(tmp_path)) == before
    assert_same(orca.load_model(tmp_path).predict(rows), wanted)


def test_a_model_that_cannot_predict_is_not_exported(tmp_path):
    class Pools(nn.Linear):
        def forward(self, x):
            return super().forward(x) if self.training else super().forward(x).mean()

    class Mistyped(nn.Linear):
        def forward(self, x):
            return super().forward(x) if self.training else self.hed(x)

    class Broken(TrainingOperator):
        def predict_batch(self, batch):
            return self.model(*batch)[:, 5]

    rows = [{"x": [1.0] * 4}]
    good = estimator()
    good.fit(regression(16))
    wanted = orca.load_model(good.export(tmp_path)).predict(rows)
    cases = {
        "one entry a row": {"model": Pools(4, 1)},
        "'hed'": {"model": Mistyped(4, 1)},
        "IndexError": {"training_operator_cls": Broken},
    }
    for message, options in cases.items():
        est = estimator(**options)
        est.fit(regression(16))
        with pytest.raises(CheckpointError, match=message):
            est.export(tmp_path)
    assert_same(orca.load_model(tmp_path).predict(rows), wanted)


def test_a_model_that_takes_only_real_rows_needs_no_example(tmp_path):
    def parsed(batch):
        return torch.tensor([json.loads(each)["x"] for each in batch["text"]])

    data = regression(16)
    texts = [json.dumps({"x": each}) for each in data["x"].tolist()]
    rows = pd.DataFrame({"text": texts, "y": data["y"]})
    est = estimator(preprocess=parsed)
    est.fit(rows, feature_cols="text", label_cols="y")
    assert_same(orca.load_model(est.export(tmp_path)).predict(rows), as_frame(est.predict(rows)))


def test_code_that_could_not_run_elsewhere_is_refused(tmp_path):
    class Lazy(nn.Linear):
        def forward(self, x):
            from tests.serving.models import SCALE

            return super().forward(x) * SCALE

    class Locked(nn.Linear):
        def __init__(self, config):
            super().__init__(4, 1)
            self.lock = threading.Lock()

    for model, message in (Lazy(4, 1), "top of the file"), (Locked, "lock"):
        with pytest.raises(TypeError, match=message):
            estimator(model=model).export(tmp_path, example={"x": [0.0] * 4})
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["model-v1", "model-v1-own-code", "model-v2"])
def test_every_format_still_opens(name):
    python = json.loads((FORMATS / name / "orca-model.json").read_text())["python"]
    if python not in (None, "{}.{}".format(*sys.version_info)):
        with pytest.raises(CheckpointError, match=f"Python {python}"):
            orca.load_model(FORMATS / name)
        return
    recorded = json.loads((FORMATS / name / "recorded.json").read_text())
    found = orca.load_model(FORMATS / name).predict(recorded["rows"])
    assert_same(found, pd.DataFrame(recorded["outputs"]))


@pytest.mark.parametrize("make", [KINDS[0], KINDS[2], KINDS[4]])
def test_onnxruntime_gives_the_same_from_encode(make, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    est, rows = make()
    model = orca.load_model(est.export(tmp_path / "model"))
    session = onnxruntime.InferenceSession(est.export(tmp_path / "model.onnx", "onnx"))
    names = [each.name for each in session.get_outputs()]
    for some in rows, rows[:1]:
        found = dict(zip(names, session.run(None, model.encode(some)), strict=True))
        for row, wanted in enumerate(est.predict(some).first()["prediction"]):
            for name, each in (wanted if isinstance(wanted, dict) else {names[0]: wanted}).items():
                np.testing.assert_allclose(found[name][row], each, atol=1e-5)


def test_large_onnx_has_its_weights_beside_it_and_no_source(tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")

    class Wide(nn.Linear):
        def forward(self, x):
            return super().forward(x).sum(1)  # A remark of the author's.

    est = estimator(model=Wide(4, 500), loss=lambda output, y: output.mean())
    data = regression(16)
    path = tmp_path / "model.onnx"
    (tmp_path / "other.onnx.data").write_text("someone else's")
    for limit, count in (0, 3), (0, 3), (2**20, 2):
        monkeypatch.setattr(onnx_file, "_INLINE_BYTES", limit)
        est.fit(data, epochs=1)
        session = onnxruntime.InferenceSession(est.export(path, "onnx"))
        wanted = est.get_model()(torch.tensor(data["x"])).detach()
        np.testing.assert_allclose(session.run(None, {"x": data["x"]})[0], wanted, 1e-3)
        assert len(os.listdir(tmp_path)) == count
        assert b"remark" not in path.read_bytes() and b"test_export.py" not in path.read_bytes()


def test_onnx_that_would_differ_is_not_kept(tmp_path):
    pytest.importorskip("onnxscript")

    class Counts(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2 if len(x) == 1 else 1)

    est = estimator(model=Counts(4, 1))
    est.fit(regression(16))
    with pytest.raises(CheckpointError, match="no faithful ONNX form"):
        est.export(tmp_path / "model.onnx", "onnx")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("kind", [Categorical(min_count=1), Hashed(50)])
def test_float32_finds_the_categories_that_were_float64(kind, tmp_path):
    rows = pd.DataFrame({"c": [0.1, 0.3, 0.5, 2.0] * 5, "y": [0, 1] * 10})
    est = table_estimator(encoder=TableEncoder({"c": kind}))
    est.fit(rows, label_cols="y")
    model = orca.load_model(est.export(tmp_path))
    assert_same(model.predict(rows.astype({"c": "float32"})), as_frame(est.predict(rows)))


@pytest.mark.parametrize("kind", ["int8", "int64"])
def test_python_integers_are_served_if_they_fit(kind, tmp_path):
    rows = pd.DataFrame({"id": np.array([0, 1], kind), "y": [0.0, 1.0]})
    with estimator(model=nn.Sequential(nn.Embedding(2, 1), nn.Flatten(0))) as est:
        est.fit(rows, feature_cols="id", label_cols="y")
        model = orca.load_model(est.export(tmp_path / "model"))
    assert model.predict({"id": 1})["prediction"] == model.module[0].weight[1].item()
    for wrong in (np.iinfo(kind).max + 1, 2**70, True):
        with pytest.raises(DataError, match="Column 'id'"):
            model.predict({"id": wrong})


def test_requests_do_not_add_up_to_a_warning(tmp_path):
    rows = pd.DataFrame({"city": ["a", "b"] * 20, "y": [0.0, 1.0] * 20})
    with Estimator.from_table("regression", backend="local") as est:
        est.fit(rows, label_cols="y", max_steps=1)
        model = orca.load_model(est.export(tmp_path / "model"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for city in ["unseen"] * 20 + [None] * 20:
            model.predict({"city": city})
    with pytest.warns(match="unseen"):
        model.predict([{"city": "unseen"}] * 20)


class Rounds(nn.Linear):
    """It rounds otherwise once it is stored, as a kernel does for weights at another alignment."""

    error = 0.0

    def forward(self, x):
        return super().forward(x) * (1 + self.error)

    def __getstate__(self):
        return {**vars(self), "error": self.once_stored}


def test_a_stored_model_may_round_otherwise_but_not_predict_otherwise(tmp_path):
    def export(once_stored):
        def model(config):
            made = Rounds(1, 1)
            made.once_stored = once_stored
            return made

        return estimator(model=model).export(tmp_path / "model", example={"x": 1.0})

    assert orca.load_model(export(1e-6)).module.error == 1e-6
    with pytest.raises(CheckpointError, match="its predictions differ"):
        export(1e-3)
