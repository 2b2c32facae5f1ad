"""``calibrate`` and ``threshold``: what they fit, and everywhere that they must hold."""

import warnings

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import torch
from sklearn import metrics as sk
from torch import nn

import orca
from orca.errors import DataError
from orca.learn.metrics import Accuracy, BinaryCrossEntropy
from orca.learn.pytorch import Estimator
from tests.report.tables import (
    FEATURES,
    customers,
    given,
    predicted,
    scored,
    sigmoid,
    table_estimator,
    trained,
)
from tests.report.test_report import assert_same_report
from tests.support import estimator

ROWS = customers(400)
TRUTHS = {
    "right": lambda score: score,
    "shifted": lambda score: score - 2.5,
    "overconfident": lambda score: score / 4,
    "bent": lambda score: np.where(score > 0, 2.5 * score, 0.3 * score) - 1,
}


def excess_loss(chance, true):
    """Return by how much the expected log loss exceeds that of the true probabilities."""
    return (
        scipy.special.rel_entr(true, chance) + scipy.special.rel_entr(1 - true, 1 - chance)
    ).mean()


@pytest.mark.parametrize("truth", TRUTHS.values(), ids=TRUTHS)
def test_two_classes_get_their_true_probabilities_and_keep_their_order(truth):
    later = scored(2000, truth, seed=9)
    scores = later["x"][:, 0]
    with given(later) as est:
        for count, tolerance in ((300, 0.025), (20_000, 0.002)):
            est.calibrate(scored(count, truth))
            chance = predicted(est, later)[:, 1]
            assert (
                excess_loss(chance.astype(float), sigmoid(truth(scores.astype(float)))) < tolerance
            )
            assert (np.diff(chance[np.argsort(scores)]) >= 0).all()
            auc = sk.roc_auc_score(later["y"], scores)
            assert sk.roc_auc_score(later["y"], chance) == pytest.approx(auc, abs=1e-5)
        np.testing.assert_array_equal(predicted(est, later, "predicted_label"), chance > 0.5)
        np.testing.assert_array_equal(predicted(est, later, "prediction"), scores)


@pytest.mark.parametrize(
    "truth",
    [lambda score: 20 * np.sign(score), lambda score: -score],
    ids=["separable", "reversed"],
)
def test_the_map_stays_finite_and_increasing(truth):
    rows = scored(2000, truth)
    with given(rows) as est:
        est.calibrate(rows)
        metrics = est.report(rows).metrics.loc["all"]
    assert metrics["auc"] == pytest.approx(sk.roc_auc_score(rows["y"], rows["x"]), abs=1e-4)
    assert metrics["log_loss"] < metrics["baseline_log_loss"] + 0.01


def test_a_model_that_gives_probabilities_even_of_0_and_1():
    rows = scored(5000, TRUTHS["shifted"])
    rows["x"][:3, 0] = -200, 200, -np.inf
    rows["y"][:3] = 0, 1, 0
    metrics = [BinaryCrossEntropy(), Accuracy()]
    with given(scored(50), ending=nn.Sigmoid(), metrics=metrics) as est:
        est.calibrate(rows)
        est.threshold = 0.2
        chance = predicted(est, rows)[:, 1]
        found = est.report(rows).metrics.loc["all"]
    assert chance.mean() == pytest.approx(rows["y"].mean(), abs=0.002)
    assert found["log_loss"] == pytest.approx(sk.log_loss(rows["y"], chance), abs=1e-6)
    assert found["binarycrossentropy"] == pytest.approx(found["log_loss"], abs=1e-6)
    assert found["accuracy"] == pytest.approx(sk.accuracy_score(rows["y"], chance >= 0.2))


@pytest.mark.variants
def test_many_classes_get_the_best_temperature(workers):
    random = np.random.default_rng(0)
    logits = random.normal(size=(3000, 4))
    rows = {"x": np.float32(5 * logits), "y": (logits + random.gumbel(size=(3000, 4))).argmax(1)}

    def loss_at(temperature):
        return sk.log_loss(rows["y"], scipy.special.softmax(5 * logits / temperature, axis=1))

    best = scipy.optimize.minimize_scalar(loss_at, bounds=(1, 20))
    with given(rows, workers=workers) as est:
        est.calibrate(rows)
        assert sk.log_loss(rows["y"], predicted(est, rows)) == pytest.approx(best.fun, abs=1e-5)
        np.testing.assert_array_equal(predicted(est, rows, "predicted_label"), logits.argmax(1))
        with pytest.raises(ValueError, match="between two classes, and there are 4"):
            est.threshold = 0.3


def test_calibrating_again_starts_from_the_raw_scores():
    rows = scored(500, TRUTHS["bent"])
    with given(rows) as est:
        est.calibrate(rows)
        once = predicted(est, rows)
        est.calibrate(scored(500, TRUTHS["shifted"]))
        est.calibrate(rows)
        with pytest.raises(DataError, match="All rows have the class 1"):
            est.calibrate(rows | {"y": np.ones(500, int)})
        np.testing.assert_array_equal(predicted(est, rows), once)


def test_bad_thresholds_and_models_are_refused():
    with given(scored(20)) as est:
        assert est.threshold is None
        est.threshold = np.float32(0.25)
        for bad in (-0.1, 30, np.nan):
            with pytest.raises(ValueError, match="from 0 to 1"):
                est.threshold = bad
        for bad in ("0.3", True):
            with pytest.raises(TypeError, match="from 0 to 1"):
                est.threshold = bad
        assert est.threshold == 0.25
        est.threshold = None
        assert est.threshold is None
    for est, message in (
        (estimator(), 'task="classification"'),
        (table_estimator("regression"), 'task="classification"'),
        (table_estimator(), "Call fit first"),
    ):
        est.threshold = None
        with pytest.raises(ValueError, match=message):
            est.threshold = 0.3
        with pytest.raises(ValueError, match=message):
            est.calibrate(ROWS)


def decided():
    est = trained()
    est.calibrate(ROWS.assign(left=ROWS["left"].mask(ROWS["noise"] > 0, "no")))
    est.threshold = 0.3
    return est


def assert_decides(frame, chances):
    np.testing.assert_allclose(np.stack(frame["probability"]), chances, atol=1e-6)
    assert list(frame["predicted_label"]) == list(np.where(chances[:, 1] >= 0.3, "yes", "no"))


def test_checkpoints_and_exports_keep_both(tmp_path):
    with decided() as est, table_estimator() as loaded:
        chances = predicted(est, ROWS)
        assert chances[:, 1].mean() < 0.35
        loaded.load(est.save(tmp_path / "model.ckpt"))
        model = orca.load_model(est.export(tmp_path / "model"))
        assert loaded.threshold == 0.3
        assert_decides(est.predict(ROWS).concat_to_pdf(), chances)
        assert_decides(loaded.predict(ROWS).concat_to_pdf(), chances)
        assert_decides(model.predict(ROWS), chances)
        assert_same_report(model.report(ROWS, by="day"), est.report(ROWS, by="day"))
        with Estimator.from_trained(model, backend="local") as later:
            assert_decides(later.predict(ROWS).concat_to_pdf(), chances)
        with pytest.warns(UserWarning, match="so is the threshold of 0.3"):
            loaded.fit(ROWS)


@pytest.mark.long
def test_onnx_gives_raw_scores_and_says_so(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    rows = scored(50, TRUTHS["shifted"])
    with given(rows) as est:
        est.calibrate(rows)
        with pytest.warns(UserWarning, match="raw scores, without the calibration"):
            path = est.export(str(tmp_path / "model.onnx"), format="onnx")
    (scores,) = onnxruntime.InferenceSession(path).run(None, {"x": rows["x"]})
    np.testing.assert_array_equal(scores, rows["x"])


@pytest.mark.long
def test_mlflow_serves_both(tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    import orca.mlflow

    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    with decided() as est:
        orca.mlflow.save_model(est, str(tmp_path / "model"))
        served = mlflow.pyfunc.load_model(str(tmp_path / "model"))
        assert_decides(served.predict(ROWS[FEATURES]), predicted(est, ROWS))


def test_a_later_fit_drops_the_map_and_a_threshold_that_was_set_on_it(tmp_path):
    rows = scored(300, TRUTHS["shifted"])
    with given(rows, model_dir=tmp_path) as est:
        raw = predicted(est, rows)
        est.calibrate(rows)
        est.threshold = 0.3
        calibrated = predicted(est, rows)
        with warnings.catch_warnings(action="error"), pytest.raises(DataError):
            est.fit(rows | {"y": rows["y"] + 5})
        assert est.threshold == 0.3
        np.testing.assert_array_equal(predicted(est, rows), calibrated)

        with pytest.warns(UserWarning, match="calibration is dropped, and so is the threshold"):
            est.fit(rows)
        assert est.threshold is None
        np.testing.assert_array_equal(predicted(est, rows), raw)
        est.load(Estimator.latest_checkpoint(tmp_path))
        np.testing.assert_array_equal(predicted(est, rows), raw)


@pytest.mark.parametrize("then", ["fit", "resume", "load weights"])
def test_a_threshold_that_was_set_without_a_map_stays(then, tmp_path):
    rows = scored(300, TRUTHS["shifted"])
    with given(rows, model_dir=tmp_path) as est:
        est.threshold = 0.3
        raw = predicted(est, rows)
        est.calibrate(rows)
        with pytest.warns(UserWarning, match=r"the calibration is dropped\. "):
            if then == "load weights":
                torch.save(est.get_model().state_dict(), tmp_path / "weights.pt")
                est.load(tmp_path / "weights.pt")
            else:
                est.fit(rows, 2, 1 << 16, resume=then == "resume")
        assert est.threshold == 0.3
        np.testing.assert_array_equal(predicted(est, rows, "predicted_label"), raw[:, 1] >= 0.3)


@pytest.fixture
def df(spark, tmp_path):
    ROWS.drop(columns="size").reset_index(names="id").to_parquet(tmp_path / "rows.parquet")
    return spark.read.parquet(str(tmp_path / "rows.parquet")).repartition(2)


def test_spark_gives_the_same_report_and_the_same_decisions(df):
    with decided() as est:
        assert_same_report(est.report(df, by="day"), est.report(ROWS, by="day"))
        assert_decides(est.transform(df).toPandas().sort_values("id"), predicted(est, ROWS))


@pytest.mark.long
def test_an_export_reports_on_columns_that_spark_packs(df, ray_cluster, tmp_path):
    numbers = ["usage", "noise", "visits", "spend"]
    with table_estimator(model=nn.Linear(4, 2), encoder=None) as est:
        est.fit(ROWS, feature_cols=[numbers], label_cols="left")
        est.calibrate(df)
        model = orca.load_model(est.export(tmp_path / "model"))
        assert_same_report(model.report(df, by="plan"), est.report(ROWS, by="plan"))
