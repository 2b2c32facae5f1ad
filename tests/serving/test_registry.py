"""``load_model`` with MLflow's URIs, and what ``log_model`` adds to a run, on SQLite."""

import sys
import tempfile

import pandas as pd
import pytest

import orca
from orca.errors import CheckpointError
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import MLflowCallback
from tests.support import (
    COLUMNS,
    ROOT,
    as_pandas,
    assert_same_weights,
    estimator,
    predictions,
    regression,
)

pytest.importorskip("sqlalchemy")
ROWS = as_pandas(regression(8))
OLD_EXPORT = ROOT / "tests/formats/table-regression-v1"


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
        patch.chdir(folder)
        import mlflow

        import orca.mlflow  # noqa: F401

        yield mlflow


def trained(epochs=2, callbacks=None, **options):
    with estimator(**options) as est:
        est.fit(ROWS, epochs, validation_data=ROWS, callbacks=callbacks, **COLUMNS)
    return est


def curve(mlflow, run, key):
    logged = mlflow.MlflowClient().get_metric_history(run.info.run_id, key)
    return sorted((each.step, each.value) for each in logged)


def losses(est, key="train_loss"):
    return [(stats["epoch"], stats[key]) for stats in est.history]


def test_each_kind_of_uri_loads_its_model(mlflow, tmp_path, monkeypatch):
    first = trained()
    second = trained(seed=1)
    with mlflow.start_run() as run:
        logged = orca.mlflow.log_model(first, registered_model_name="m")
        mlflow.log_artifacts(second.export(tmp_path / "export"), "plain")
    orca.mlflow.log_model(second, registered_model_name="m")
    assert mlflow.active_run() is None
    mlflow.MlflowClient().set_registered_model_alias("m", "champion", 1)
    uris = {
        logged.model_uri: first,  # MLflow 3 names the model's id here.
        "models:/m/1": first,
        "models:/m@champion": first,
        "models:/m/latest": second,
        f"runs:/{run.info.run_id}/model": first,
        f"runs:/{run.info.run_id}/plain": second,
    }
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    for uri, est in uris.items():
        found = orca.load_model(uri).predict(ROWS)["prediction"]
        assert found.tolist() == pytest.approx(predictions(est.predict(ROWS)).tolist())
    with Estimator.from_trained("models:/m@champion", backend="local") as later:
        assert_same_weights(later.get_model(), first.get_model())
    for uri in ("models:/m/3", "models:/m@nobody", "models:/other/1", "runs:/nothing/model"):
        with pytest.raises(CheckpointError, match=f"MLflow cannot fetch {uri}"):
            orca.load_model(uri)
    assert list(scratch.iterdir()) == []


def test_a_model_of_0_2_loads_and_another_librarys_is_refused(mlflow):
    plain = {"pip_requirements": [], "data_path": str(OLD_EXPORT / "export")}
    with mlflow.start_run() as run:
        old = mlflow.pyfunc.log_model("old", loader_module="orca.mlflow", **plain)
        other = mlflow.pyfunc.log_model("other", loader_module="another_library", **plain)
        mlflow.log_text("hello", "notes/a.txt")
    rows = pd.read_parquet(OLD_EXPORT / "rows.parquet")
    expected = orca.load_model(OLD_EXPORT / "export").predict(rows)
    pd.testing.assert_frame_equal(orca.load_model(old.model_uri).predict(rows), expected)
    with pytest.raises(CheckpointError, match=r"not a model that orca\.mlflow logged"):
        orca.load_model(other.model_uri)
    for path in ("notes", "notes/a.txt"):
        with pytest.raises(CheckpointError, match="has no MLmodel file"):
            orca.load_model(f"runs:/{run.info.run_id}/{path}")


def test_a_uri_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(ImportError, match="needs the extra mlflow"):
        orca.load_model("models:/m/1")


def test_the_config_and_the_history_are_logged_once(mlflow):
    config = {"width": 8, "db": {"password": "Tr0ub4dor&3"}}
    with mlflow.start_run() as run:
        est = trained(config=config, callbacks=[MLflowCallback()])
        est.fit(ROWS, **COLUMNS)  # The callback does not see this epoch.
        orca.mlflow.log_model(est)
        other = trained(config={"width": 4, "token": "hf_" + "A1" * 20}, seed=1)
        orca.mlflow.log_model(other, "other")
    parameters = mlflow.get_run(run.info.run_id).data.params
    expected = {"width": "8", "db.password": "(hidden)", "other.width": "4", "token": "(hidden)"}
    assert expected.items() <= parameters.items()
    assert not any(key.startswith("model.") for key in parameters)
    assert len(losses(est)) == 3
    assert curve(mlflow, run, "train_loss") == losses(est)
    assert curve(mlflow, run, "model/train_loss") == []
    assert curve(mlflow, run, "other/val_loss") == losses(other, "val_loss")


def test_a_loaded_model_logs_its_config(mlflow, tmp_path):
    est = trained(config={"width": 8, "password": "Tr0ub4dor&3"})
    with mlflow.start_run() as run:
        orca.mlflow.log_model(orca.load_model(est.export(tmp_path)))
    logged = mlflow.get_run(run.info.run_id).data
    assert (logged.params, logged.metrics) == ({"width": "8", "password": "(hidden)"}, {})
