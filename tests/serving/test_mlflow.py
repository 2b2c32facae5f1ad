"""Real MLflow: a tracking server, the registry, pyfunc, spark_udf and the scoring server."""

import contextlib
import datetime
import decimal
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import venv

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import requests
import torch
from packaging.requirements import Requirement

import orca
from orca.events import Events, Forecaster, Recommender
from orca.learn.pytorch.callbacks import MLflowCallback
from tests.serving import models
from tests.serving.models import assert_same
from tests.serving.test_alone import new_environment
from tests.support import (
    ROOT,
    classifier,
    clean_environment,
    estimator,
    regression,
    run,
    wait_until,
)
from tests.table.tables import as_frame, table_estimator

pytestmark = pytest.mark.cluster


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(arguments, folder, python=sys.executable, **variables):
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [python, "-m", "mlflow", *arguments, "--host", "127.0.0.1", "--port", str(port)]
    options = {"cwd": folder, "env": clean_environment(**variables), "start_new_session": True}

    def answers():
        assert server.poll() is None
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"{url}/health", timeout=30).ok

    with subprocess.Popen(command, **options) as server:
        try:
            wait_until(answers, 120)
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
        patch.setattr(sys, "path", list(sys.path))  # Loading a model puts its code first.
        import mlflow

        import orca.mlflow  # noqa: F401

        store = ["server", "--workers", "1", "--backend-store-uri", "sqlite:///mlflow.db"]
        with serving(store, tmp_path_factory.mktemp("mlflow")) as url:
            patch.setenv("MLFLOW_TRACKING_URI", url)
            yield mlflow
            mlflow.set_tracking_uri(None)


@pytest.fixture(scope="module")
def orders(spark):
    start = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)
    rows = [
        (
            n % 4 or None,
            decimal.Decimal(n) / 4,
            start + datetime.timedelta(hours=7 * n),
            [None, True, False][n % 3],
            ["a", "b", None][n % 3],
            ["x", "y"][: n % 3] or None,
            "no" if n % 2 else "yes",
        )
        for n in range(60)
    ]
    kinds = "n long, price decimal(8,2), at timestamp, new boolean, shop string"
    df, est = (
        spark.createDataFrame(rows, f"{kinds}, tags array<string>, y string"),
        table_estimator(),
    )
    est.fit(df, label_cols="y")
    return est, df, pd.DataFrame(row.asDict() for row in est.transform(df).collect())


@pytest.mark.long
def test_the_registry_pyfunc_spark_udf_and_http(mlflow, spark, orders, tmp_path):
    est, df, wanted = orders
    with mlflow.start_run():
        info = orca.mlflow.log_model(
            est, input_example=df.drop("y").toPandas()[:3], registered_model_name="orders"
        )
    assert info.signature.inputs.input_names() == df.columns[:-1]
    assert info.signature.outputs.input_names() == ["prediction", "probability", "predicted_label"]
    uri = "models:/orders/1"
    listed = open(mlflow.pyfunc.get_model_dependencies(uri)).read()  # noqa: SIM115
    assert "torch==" in listed and not any(n in listed for n in ("orca", "ray", "spark", "+cpu"))

    rows = df.drop("y").toPandas()
    assert rows["n"].dtype == float and rows["price"].dtype == object
    assert_same(mlflow.pyfunc.load_model(uri).predict(rows), wanted)

    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    try:
        scored = df.select(mlflow.pyfunc.spark_udf(spark, uri)().alias("s")).select("s.*")
        assert_same(pd.DataFrame(row.asDict() for row in scored.collect()), wanted)
    finally:
        spark.conf.set("spark.sql.session.timeZone", "UTC")

    texts = rows.assign(at=rows["at"].map(str), price=rows["price"].map(str))
    records = json.loads(texts.to_json(orient="records"))
    with serving(["models", "serve", "-m", uri, "--env-manager", "local"], tmp_path) as url:
        for some in records, records[:1], records[2:3]:
            answer = requests.post(
                f"{url}/invocations", json={"dataframe_records": some}, timeout=60
            )
            first = records.index(some[0])
            assert_same(pd.DataFrame(answer.json()["predictions"]), wanted[first:][: len(some)])
        wrong = {"dataframe_records": [records[0] | {"at": "soon"}]}
        refusal = requests.post(f"{url}/invocations", json=wrong, timeout=60)
        assert refusal.status_code == 400 and "'at'" in refusal.text


def test_a_recommenders_pyfunc_recommends(mlflow):
    baskets = pd.DataFrame({"user": np.arange(240) % 20, "day": np.arange(240) // 60})
    # The shelf decides the order within a basket, so MLflow must not drop it.
    baskets = baskets.assign(shelf=-baskets.index, page=baskets.index * 7 % 13)
    with Recommender("page", length=4, backend="local", seed=0) as recommender:
        recommender.fit(Events(baskets, "user", "day"), epochs=2)
    info = orca.mlflow.log_model(recommender)
    assert mlflow.get_run(info.run_id).data.params["length"] == "4"
    served = mlflow.pyfunc.load_model(info.model_uri)
    pd.testing.assert_frame_equal(served.predict(baskets), recommender.recommend(baskets))
    found = served.predict(baskets.to_dict("records"), params={"k": 2, "exclude_seen": False})
    pd.testing.assert_frame_equal(found, recommender.recommend(baskets, 2, exclude_seen=False))


@pytest.mark.parametrize("over_http", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_forecasters_pyfunc_forecasts(mlflow, over_http, tmp_path):
    days = pd.date_range("2026-01-01", periods=63)
    table = pd.DataFrame({"shop": "a", "day": days, "offer": days.day % 3 == 0})
    table["sold"] = 10.0 + 5 * table.offer
    past, future = table[:60], table[60:].drop(columns="sold")
    with Forecaster("sold", 3, known="offer", backend="local", seed=0) as forecaster:
        forecaster.fit(Events(past, "shop", "day"), epochs=1)
    wanted = forecaster.forecast(past, future)
    uri = orca.mlflow.log_model(forecaster).model_uri
    rows = pd.concat([past, future.assign(is_future=True)])
    if not over_http:
        pd.testing.assert_frame_equal(mlflow.pyfunc.load_model(uri).predict(rows), wanted)
        return
    records = json.loads(rows.to_json(orient="records", date_format="iso"))
    with serving(["models", "serve", "-m", uri, "--env-manager", "local"], tmp_path) as url:
        answer = requests.post(
            f"{url}/invocations", json={"dataframe_records": records}, timeout=60
        )
    found = pd.DataFrame(answer.json()["predictions"])
    assert pd.to_datetime(found.day).tolist() == future.day.tolist()
    np.testing.assert_allclose(found.prediction, wanted.prediction)


def scores():
    est = estimator(model=classifier, loss=lambda out, y: out.mean())
    return models.fitted(est, models.numbers(), feature_cols=[list("abcd")], label_cols="y")


@pytest.mark.parametrize(
    "make",
    [
        scores,
        models.custom_predict_batch,
        pytest.param(models.dict_outputs, marks=pytest.mark.long),
        pytest.param(models.tokenized, marks=pytest.mark.long),
    ],
)
def test_a_saved_model_of_any_output(make, mlflow, spark, tmp_path):
    est, rows = make()
    wanted, path = as_frame(est.predict(rows)), str(tmp_path / "saved")
    orca.mlflow.save_model(orca.load_model(est.export(tmp_path / "model")), path)
    assert_same(mlflow.pyfunc.load_model(path).predict(rows), wanted)
    scored = spark.createDataFrame(rows).select(
        mlflow.pyfunc.spark_udf(spark, path)().alias("prediction")
    )
    scored = scored.select("prediction.*") if est.classes else scored
    assert_same(pd.DataFrame(row.asDict(True) for row in scored.collect()), wanted)


@pytest.mark.long
@pytest.mark.parametrize(
    "make", [models.own_table_model, pytest.param(models.of_lightning, marks=pytest.mark.long)]
)
def test_a_model_loads_with_its_requirements_alone(make, mlflow, tmp_path):
    est, rows = make()
    orca.mlflow.save_model(est, tmp_path / "saved")
    listed = (tmp_path / "saved/requirements.txt").read_text().split()
    python = new_environment(tmp_path / "environment", [Requirement(each).name for each in listed])
    shutil.rmtree(next(tmp_path.glob("environment/lib/*/site-packages/orca")))
    rows.to_pickle(tmp_path / "rows")
    run(
        [python, "-P", ROOT / "tests/serving/score.py", "saved", "rows", "found"],
        tmp_path,
        PYTHONPATH="",
    )
    assert_same(pd.read_json(tmp_path / "found"), as_frame(est.predict(rows)))


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_pip_builds_an_environment_that_serves_the_models(mlflow, tmp_path):
    """It needs a package index, which ``ORCA_TEST_PIP=1`` promises."""
    if not os.environ.get("ORCA_TEST_PIP"):
        pytest.skip("Set ORCA_TEST_PIP=1 where pip reaches an index.")
    venv.create(tmp_path / "environment", with_pip=True)
    python = tmp_path / "environment/bin/python"
    path = os.pathsep.join([str(python.parent), os.defpath])
    for make in models.ready_made, models.of_lightning, models.tokenized:
        est, rows = make()
        saved = tmp_path / make.__name__
        orca.mlflow.save_model(est, saved)
        install = [python, "-m", "pip", "install", "--no-compile", "-r", saved / "requirements.txt"]
        run(install, tmp_path, timeout=900, PYTHONPATH="")
        run([python, "-m", "pip", "check"], tmp_path, PYTHONPATH="")
        records = json.loads(rows.to_json(orient="records", date_format="iso"))
        serve = ["models", "serve", "-m", str(saved), "--env-manager", "local"]
        with serving(serve, tmp_path, python, PATH=path, PYTHONPATH="") as url:
            request = {"dataframe_records": records}
            answer = requests.post(f"{url}/invocations", json=request, timeout=60)
        assert answer.ok, answer.text
        assert_same(pd.DataFrame(answer.json()["predictions"]), as_frame(est.predict(rows)))


def test_requirements_have_each_package_once_and_those_of_compiled_functions(mlflow, tmp_path):
    expit = pytest.importorskip("scipy.special").expit

    def squashed(batch):
        return torch.tensor(expit(np.stack([batch[name] for name in "abcd"], 1)))

    est = estimator(preprocess=squashed)
    est.fit(models.numbers(), feature_cols=list("abcd"), label_cols="y")
    orca.mlflow.save_model(est, tmp_path / "saved", extra_pip_requirements=["NumPy<3"])
    listed = (tmp_path / "saved/requirements.txt").read_text().lower().split()
    names = [Requirement(each).name for each in listed]
    assert "scipy" in names and "numpy<3" in listed and len(set(names)) == len(names)
    assert "mlflow-skinny" in names and "mlflow" not in names


def test_structs_bytes_and_one_row_of_lists(mlflow, tmp_path):
    def measured(batch):
        columns = zip(batch["user.age"], batch["photo"], batch["pair"], strict=True)
        return torch.tensor([[age, len(photo), *pair] for age, photo, pair in columns]).float()

    records = [
        {"user": {"age": n}, "photo": b"x" * n, "pair": [n, 1.5], "y": 1.0} for n in range(4)
    ]
    est = estimator(preprocess=measured)
    features = ["user.age", "photo", "pair"]
    est.fit(pa.Table.from_pylist(records), feature_cols=features, label_cols="y")
    example = pd.DataFrame(records)
    orca.mlflow.save_model(est, tmp_path / "saved", input_example=example)
    served = mlflow.pyfunc.load_model(str(tmp_path / "saved"))
    inputs = torch.tensor([[n, n, n, 1.5] for n in range(4)])
    wanted = pd.DataFrame({"prediction": est.get_model()(inputs).detach()[:, 0]})
    assert_same(served.predict(example), wanted)
    assert_same(served.predict(pd.json_normalize(records)), wanted)
    assert_same(served.predict(records[3] | {"photo": "eHh4"}), wanted[3:])


def test_the_callback_logs_parameters_and_skips_those_that_the_run_has(mlflow):
    config = {"lr": 0.1, "net": {"widths": [8, 4]}, "rows": np.ones(9), "a:b": 1, "epochs": "own"}
    config |= {"wandb_token": "abc", "db": "x://me:abc@host/db?password=abc", "max_tokens": 5}
    est = estimator(config=config)
    with mlflow.start_run() as active:
        mlflow.log_param("lr", "mine")
        est.fit(regression(16), 2, 8, callbacks=MLflowCallback())
        est.fit(regression(16), 1, 4, callbacks=MLflowCallback())
    data = mlflow.get_run(active.info.run_id).data
    wanted = {"lr": "mine", "net.widths": "[8, 4]", "rows": "<ndarray>", "a_b": "1", "seed": "0"}
    wanted |= {"epochs": "own", "fit.epochs": "2", "batch_size": "8", "max_tokens": "5"}
    assert data.params.items() >= (wanted | {"model": "mlp"}).items()
    assert "abc" not in str(data.params)
    assert len(mlflow.MlflowClient().get_metric_history(active.info.run_id, "train_loss")) == 3


def test_an_outage_fails_no_fit_and_loses_no_epoch(mlflow, monkeypatch, caplog):
    from orca.learn.pytorch.callbacks import Callback

    url, dead = os.environ["MLFLOW_TRACKING_URI"], f"http://127.0.0.1:{free_port()}"

    class Outage(Callback):
        def after_train_epoch(self, runner):
            mlflow.set_tracking_uri(dead if runner.epochs < 3 else url)

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    history = estimator().fit(regression(16), 3, callbacks=[Outage(), MLflowCallback()])
    logged = mlflow.MlflowClient().get_metric_history(
        mlflow.last_active_run().info.run_id, "train_loss"
    )
    assert [each.value for each in logged] == [each["train_loss"] for each in history]
    assert "MLflow failed" in caplog.text and "lacks" not in caplog.text
    mlflow.set_tracking_uri(dead)
    try:
        assert len(estimator().fit(regression(16), 2, callbacks=MLflowCallback())) == 2
    finally:
        mlflow.set_tracking_uri(url)
    assert "lacks the parameters and 2 epoch(s)" in caplog.text
