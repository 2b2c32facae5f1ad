"""A report's figures, against scikit-learn's, SciPy's and pandas'."""

import dataclasses
import decimal
import html.parser
import pickle
import warnings

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
import scipy.special
import scipy.stats
import torch
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve
from torch import nn

import orca
from orca._driver.driver import Driver
from orca._driver.trained_model import export_of
from orca._model.objective import Objective
from orca._parallel.collective import Collective
from orca._report import sampling
from orca._runtime.placement import Placement
from orca.data._local import LocalXShards
from orca.errors import DataError
from orca.learn.metrics import AUC, MAE, NDCG, Accuracy, BinaryCrossEntropy, OnAllRows, Poisson
from orca.learn.pytorch import Estimator, TrainingOperator
from orca.table import Categorical, Hashed, TableEncoder
from tests.report.tables import (
    FEATURES,
    Given,
    customers,
    given,
    predicted,
    scored,
    table_estimator,
    trained,
)
from tests.support import ROOT, estimator, regression, sgd

FRAMES = ("metrics", "thresholds", "calibration", "importance", "drift")
ROWS = customers(900)


@pytest.fixture(scope="module")
def churn():
    with trained(metrics=[AUC(), Accuracy()]) as est:
        yield est


def segments(rows, by):
    yield "all", np.full(len(rows), True)
    for value in sorted(rows[by].dropna().unique()):
        yield '"all"' if value == "all" else value, (rows[by] == value).to_numpy()
    if rows[by].isna().any():
        yield None, rows[by].isna().to_numpy()


def assert_same_report(first, second, names=FRAMES):
    for name in names:
        pd.testing.assert_frame_equal(getattr(first, name), getattr(second, name), atol=1e-6)


@pytest.mark.parametrize("by", ["plan", "day", "size"])
def test_the_metrics_of_two_classes(churn, by):
    metrics = churn.report(ROWS, by=by).metrics
    chance = predicted(churn, ROWS)[:, 1]
    left = (ROWS["left"] == "yes").to_numpy()
    constant = np.full(len(ROWS), left.mean())
    assert list(metrics.index) == [name for name, _ in segments(ROWS, by)]
    assert metrics.index.name == by
    for name, rows in segments(ROWS, by):
        expected = {"rows": rows.sum()}
        for prefix, guess in (("", chance), ("baseline_", constant)):
            expected[f"{prefix}auc"] = sk.roc_auc_score(left[rows], guess[rows])
            expected[f"{prefix}log_loss"] = sk.log_loss(left[rows], guess[rows])
            expected[f"{prefix}accuracy"] = sk.accuracy_score(left[rows], guess[rows] > 0.5)
        assert metrics.loc[name].to_dict() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([True, None, False]),
        pd.Series([2**60 + 1, None, 2**60], dtype="Int64"),
        pd.Series(["b", None, "a"], dtype="category"),
        pd.Series(pd.to_datetime(["2026-02-01", None, "2026-01-01"]).tz_localize("Asia/Tokyo")),
        pd.Series([decimal.Decimal("1.5"), None, decimal.Decimal("0.5")]),
    ],
    ids=["booleans", "large integers", "categories", "times", "decimals"],
)
def test_segments_keep_their_values_also_across_shards(churn, column):
    shards = [
        ROWS[:size].assign(part=column.iloc[[place] * size].array)
        for place, size in enumerate([1, 2, 3])
    ]
    rows = churn.report(LocalXShards(shards), by="part").metrics["rows"]
    assert list(rows.items()) == [("all", 6), (column[2], 3), (column[0], 1), (None, 2)]


def test_text_features_and_files(tmp_path):
    def lengths(batch):
        return torch.tensor([[len(text) - 4.0] for text in batch["word"]])

    rows = pd.DataFrame({"word": ["no", "indeed", "nay"] * 20, "left": [False, True, False] * 20})
    rows.assign(shop=[1, 2] * 30).to_parquet(tmp_path / "rows.parquet")
    with table_estimator(model=Given(), encoder=None, preprocess=lengths) as est:
        est.fit(rows, feature_cols="word", label_cols="left")
        report = est.report(pyarrow.dataset.dataset(tmp_path), by="shop")
    assert report.metrics["auc"].to_dict() == {"all": 1, 1: 1, 2: 1}
    assert report.importance["loss_increase"]["word"] > 0.3


def test_a_segment_of_one_class_has_no_auc():
    def strict(labels, chances):
        return sk.log_loss(labels, chances)  # It raises for one class.

    rows = scored(200)
    est = given(rows, metrics=[OnAllRows(strict)])
    with est, pytest.warns(UserWarning, match="strict is NaN for some segments"):
        metrics = est.report(rows, by="y").metrics
    assert list(metrics.index) == ["all", 0, 1]
    assert metrics[["auc", "baseline_auc", "strict"]].isna().sum(axis=1).tolist() == [0, 3, 3]
    assert metrics["log_loss"].notna().all()


def test_thresholds_and_calibration_with_probabilities_on_the_cuts():
    random = np.random.default_rng(0)
    chance = np.float32(random.integers(0, 101, 3000) / 100)
    rows = {"x": chance[:, None], "y": (random.random(3000) < chance**2).astype(int)}
    with given(rows, loss=nn.BCELoss()) as est:
        report = est.report(rows)
        assert report.thresholds["threshold"].tolist() == [step / 100 for step in range(101)]
        for threshold, *found in report.thresholds.to_numpy()[::5].tolist():
            flagged = chance >= threshold
            figures = sk.precision_recall_fscore_support(rows["y"], flagged, average="binary")
            assert found == pytest.approx([*figures[:2], flagged.mean()])
        for step in (0, 30, 70, 100):
            est.threshold = step / 100
            share = predicted(est, rows, "predicted_label").mean()
            assert share == report.thresholds["share"][step]
    observed, mean = calibration_curve(rows["y"], chance, n_bins=10)
    np.testing.assert_allclose(report.calibration[["predicted", "observed"]].T, [mean, observed])
    assert report.calibration["rows"].sum() == 3000
    assert report.metrics["auc"]["all"] == pytest.approx(sk.roc_auc_score(rows["y"], chance))


def test_many_classes():
    with trained("tier") as est:
        report = est.report(ROWS, by="day")
        chances = predicted(est, ROWS)
    tier = ROWS["tier"].to_numpy()
    shares = np.tile(np.bincount(tier) / len(tier), (len(tier), 1))
    for name, rows in segments(ROWS, "day"):
        found = report.metrics.loc[name, ["auc", "log_loss", "baseline_log_loss"]].tolist()
        auc = sk.roc_auc_score(tier[rows], chances[rows], multi_class="ovr")
        losses = [sk.log_loss(tier[rows], each[rows]) for each in (chances, shares)]
        assert found == pytest.approx([auc, *losses], abs=1e-6)
    observed, _ = calibration_curve(chances.argmax(1) == tier, chances.max(1), n_bins=10)
    np.testing.assert_allclose(report.calibration["observed"], observed)
    assert report.thresholds.empty
    assert "3 classes" in report._repr_html_()


@pytest.mark.parametrize("labels", [["spend"], ["spend", "visits"]])
def test_regression(labels):
    def worst(labels, values):
        return abs(labels - values).max()

    with trained(labels, "regression", metrics=[MAE(), OnAllRows(worst)]) as est:
        report = est.report(ROWS, by="plan")
        values = predicted(est, ROWS, "prediction").reshape(len(ROWS), -1).astype(float)
    truth = ROWS[labels].to_numpy()
    constant = np.tile(truth.mean(0), (len(truth), 1))
    functions = {"rmse": sk.root_mean_squared_error, "mae": sk.mean_absolute_error}
    functions |= {"r2": sk.r2_score, "worst": worst}
    for name, rows in segments(ROWS, "plan"):
        expected = {"rows": rows.sum()}
        for prefix, guess in (("", values), ("baseline_", constant)):
            expected |= {prefix + key: f(truth[rows], guess[rows]) for key, f in functions.items()}
        assert report.metrics.loc[name].to_dict() == pytest.approx(expected, rel=1e-5, abs=1e-6)
    first = pd.DataFrame({"predicted": values[:, 0], "observed": truth[:, 0]})
    deciles = first.groupby(pd.qcut(first["predicted"], 10), observed=True).mean()
    np.testing.assert_allclose(report.calibration[list(first)][:10], deciles, atol=0.5)
    assert report.calibration["rows"].sum() == len(ROWS) * len(labels)
    assert report._repr_html_().count('role="img"') == len(labels)


def test_a_regression_is_measured_in_the_units_that_it_predicts():
    logs = np.linspace(0, 2, 50, dtype=np.float32)
    rows = {"x": logs[:, None], "y": np.exp(logs) + 1}
    with given(rows, "regression", preprocess_labels=lambda batch: np.log(batch["y"] - 1)) as est:
        assert est.report(rows).metrics["rmse"]["all"] == pytest.approx(0, abs=1e-6)
    with given(rows, "regression", loss=nn.PoissonNLLLoss(), metrics=[Poisson()]) as est:
        found = est.report(rows).metrics.loc["all"]
        assert found["poisson"] == pytest.approx(est.evaluate(rows)["Poisson"])
    mean = rows["y"].mean()
    assert found["rmse"] == pytest.approx(1)
    assert found["baseline_poisson"] == pytest.approx(mean - mean * np.log(mean))


def test_a_regression_on_logits_is_measured_in_shares(tmp_path):
    logits = np.linspace(-2, 3, 50, dtype=np.float32)
    shares = scipy.special.expit(logits)
    rows = {"x": logits[:, None], "y": shares * 0.9}
    options = {"loss": lambda config: nn.BCEWithLogitsLoss(), "optimizer": sgd}
    with given(rows, "regression", metrics=[BinaryCrossEntropy()], **options) as est:
        found = est.report(rows).metrics.loc["all"]
        exported = orca.load_model(est.export(tmp_path / "model")).report(rows).metrics.loc["all"]
    mean = rows["y"].mean()
    entropy = scipy.stats.entropy([mean, 1 - mean])
    assert found["r2"] == pytest.approx(sk.r2_score(rows["y"], shares), rel=1e-5)
    assert found["baseline_binarycrossentropy"] == pytest.approx(entropy, rel=1e-5)
    assert exported["r2"] == pytest.approx(found["r2"])


class Halved(TrainingOperator):
    def predict_batch(self, batch):
        return super().predict_batch(batch) / 2


@pytest.mark.parametrize(
    "options",
    [
        {"loss": nn.PoissonNLLLoss()},
        {"loss": lambda config: nn.PoissonNLLLoss(), "optimizer": sgd},
        {"loss": nn.functional.poisson_nll_loss, "optimizer": sgd},
        {"loss": lambda output, target: (output - target).abs().mean(), "optimizer": sgd},
        {"training_operator_cls": Halved},
    ],
    ids=["poisson", "poisson creator", "poisson function", "own loss", "own operator"],
)
def test_an_export_gives_the_estimators_report_without_its_code(options, tmp_path):
    rows = scored(100)
    with given(rows, "regression", **options) as est:
        model = orca.load_model(est.export(tmp_path / "model"))
        with warnings.catch_warnings(action="error"):
            assert_same_report(model.report(rows), est.report(rows))


def test_an_export_refuses_a_report_if_nothing_says_what_its_own_loss_took(monkeypatch, tmp_path):
    rows = scored(100)
    loss = {"loss": lambda config: nn.PoissonNLLLoss(), "optimizer": sgd}
    # As in a checkpoint of an earlier release.
    monkeypatch.setattr(Objective, "state_dict", lambda self: None)
    with given(rows, "regression", **loss) as est:
        model = orca.load_model(est.export(tmp_path / "model"))
        with pytest.raises(ValueError, match=r"from_trained\(model, loss="):
            model.report(rows)
        with Estimator.from_trained(model, backend="local", **loss) as again:
            assert_same_report(again.report(rows), est.report(rows))


def test_an_export_of_an_earlier_release_reports():
    folder = ROOT / "tests/formats/table-regression-v1"
    model = orca.load_model(folder / "export")
    rows = pd.read_parquet(folder / "rows.parquet")
    (label,) = export_of(model).schema.label_names
    error = sk.mean_absolute_error(rows[label], model.predict(rows)["prediction"])
    with pytest.warns(UserWarning, match="does not say which loss"):
        report = model.report(rows)
    assert report.metrics["mae"]["all"] == pytest.approx(error, rel=1e-4)


def test_a_dict_of_outputs_is_matched_to_the_labels_by_name():
    class Heads(Given):
        def forward(self, x):
            return {"visits": 3 * super().forward(x), "spend": 1000 + 20 * x}

    loss = {"spend": nn.MSELoss(), "visits": nn.L1Loss()}
    options = {"model": Heads(), "encoder": None, "loss": loss, "metrics": [MAE(output="visits")]}
    with table_estimator("regression", **options) as est:
        est.fit(ROWS, batch_size=900, feature_cols="usage")
        found = est.report(ROWS).metrics.loc["all"]
    visits = (ROWS["visits"] - 3 * ROWS["usage"]).abs().mean()
    spend = (ROWS["spend"] - 1000 - 20 * ROWS["usage"]).abs().mean()
    constant = (ROWS["visits"] - ROWS["visits"].mean()).abs().mean()
    names = ["mae", "visits_mae", "baseline_visits_mae"]
    assert found[names].tolist() == pytest.approx(
        [(visits + spend) / 2, visits, constant], rel=1e-4
    )


def test_own_metrics_get_what_evaluate_gives_them():
    def first_column(output, target):
        return (output[:, 0] * target.flatten()).mean()

    rows = scored(300) | {"query": np.arange(300) % 20}
    est = table_estimator(model=nn.Linear(1, 1), encoder=None, metrics=[first_column, NDCG(3)])
    with est:
        est.fit(rows, group_col="query")
        stats = est.evaluate(rows)
        found = est.report(rows, by="query").metrics
    assert found["first_column"]["all"] == pytest.approx(stats["first_column"])
    assert found["ndcg"]["all"] == pytest.approx(stats["NDCG"])
    assert found["ndcg"].iloc[1:].mean() == pytest.approx(stats["NDCG"])


@pytest.mark.long
def test_three_workers_give_the_report_of_one(churn, tmp_path):
    many = customers(12_000)  # More than the sample.
    with table_estimator(workers=3, metrics=[AUC(), Accuracy()]) as est:
        est.load(churn.save(tmp_path / "churn.ckpt"))
        assert_same_report(est.report(many[::-1], by="plan"), churn.report(many, by="plan"))
        # One worker has no row.
        assert_same_report(est.report(ROWS[:2], by="day"), churn.report(ROWS[:2], by="day"))
        est.calibrate(many)
        with table_estimator() as alone:
            alone.load(tmp_path / "churn.ckpt")
            alone.calibrate(many)
            np.testing.assert_allclose(predicted(est, ROWS), predicted(alone, ROWS), atol=1e-5)


def test_two_workers_give_the_report_of_one():
    rows = scored(12_000) | {"part": np.arange(12_000) % 3}  # More rows than the sample.
    backwards = {name: column[::-1] for name, column in rows.items()}
    with given(rows, workers=2) as est, given(rows) as alone:
        est.calibrate(backwards)
        alone.calibrate(rows)
        assert_same_report(est.report(backwards, by="part"), alone.report(rows, by="part"))


def test_what_reaches_the_driver_does_not_grow_with_the_rows(churn, monkeypatch):
    sizes = []
    run = Driver.run_on_rows

    def measured(*arguments):
        result = run(*arguments)
        sizes.append(len(pickle.dumps(result)))
        return result

    monkeypatch.setattr(Driver, "run_on_rows", measured)
    churn.report(ROWS, by="plan")
    churn.report(pd.concat([ROWS] * 5), by="plan")
    assert sizes[1] <= sizes[0] + 16


def test_importance_is_the_rise_of_the_loss():
    model = nn.Linear(4, 1, bias=False)
    model.weight.data = torch.tensor([[1, -2, 0.5, 0]])
    data = regression(4000)
    rows = pd.DataFrame(data["x"], columns=list("abcd")).assign(y=data["y"])
    with estimator(model=model, task="regression") as est:
        est.fit(rows, batch_size=4000, feature_cols=[list("abcd")], label_cols="y")
        report = est.report(rows)
    # Two independent draws of a standard normal value differ by 2 in the mean square.
    increases = report.importance["loss_increase"]
    assert list(increases.index) == list("bacd")
    assert increases.tolist() == pytest.approx([8, 2, 0.5, 0], rel=0.1, abs=1e-6)
    assert report.drift["null_share"].tolist() == [0] * 4
    assert report.drift.drop(columns="null_share").isna().all(axis=None)
    assert "no encoder" in report._repr_html_()


def test_the_sample_draws_equal_rows_one_by_one():
    rows = pa.record_batch([np.arange(50_000) % 10 // 7], ["value"])
    alone = Collective(Placement())
    drawn = sampling.sample(lambda: [rows[:10], rows[10:]], 2000, alone)["value"].to_numpy()
    assert len(drawn) == 2000
    assert drawn.mean() == pytest.approx(0.3, abs=0.04)
    assert np.corrcoef(drawn[1:], drawn[:-1])[0, 1] == pytest.approx(0, abs=0.08)


def drifting(count, seed, shift):
    random = np.random.default_rng(seed)
    colours = random.choice(["red", "blue", "new"], count, p=[0.7 - shift, 0.3, shift])
    return pd.DataFrame(
        {
            "same": random.normal(size=count),
            "moved": random.normal(2 * shift, size=count),
            "flag": (random.random(count) < 0.1 + shift / 3).astype(int),
            "sparse": random.exponential(size=count) * (random.random(count) < 0.2 + shift),
            "tenths": random.integers(0, 10, count) / 10,
            "gaps": np.where(random.random(count) < shift, np.nan, random.normal(size=count)),
            "colour": colours,
            "tags": [[colour] for colour in colours],
            "shop": random.integers(0, 300, count).astype(str).astype(object) + "x",
            "hashed": colours,
            "home": colours,
            "away": colours[::-1],
            "y": random.normal(size=count),
        }
    )


class Blind(Given):
    def forward(self, numbers, categories, tags):
        return super().forward(numbers[:, 0])


def test_drift():
    before = drifting(3000, 0, 0.0)
    after = drifting(2000, 1, 0.3).astype({"tenths": "float32"})
    kinds = {"hashed": Hashed(8), "home": Categorical(), "away": Categorical(share="home")}
    with table_estimator("regression", model=Blind(), encoder=TableEncoder(kinds)) as est:
        est.fit(before, batch_size=3000, label_cols="y")
        drift = est.report(after).drift
        assert est.report(before).drift["distance"].max() < 0.001

        # An encoder that 0.2 stored has no ranks but those of the quartiles.
        state = est._driver.state
        codes = [
            dataclasses.replace(
                code, spread=code.spread and dataclasses.replace(code.spread, shares_below=None)
            )
            for code in state.recipe.encoding.codes
        ]
        state.settle(None, dataclasses.replace(state.recipe.encoding, codes=tuple(codes)))
        coarse = est.report(after).drift["distance"]
    distance = drift["distance"]
    for name in ("same", "moved", "flag", "sparse", "tenths"):
        exact = scipy.stats.ks_2samp(before[name].astype("f4"), after[name].astype("f4")).statistic
        assert distance[name] == pytest.approx(exact, abs=0.01)
        assert coarse[name] <= exact + 0.001
    assert coarse["moved"] == pytest.approx(distance["moved"], abs=0.03)
    shares = [each["colour"].value_counts(normalize=True) for each in (before, after)]
    variation = shares[0].sub(shares[1], fill_value=0).abs().sum() / 2
    assert distance[["colour", "tags"]].tolist() == pytest.approx([variation] * 2)
    assert drift["unseen_share"][["colour", "tags", "away"]].tolist() == [shares[1]["new"]] * 3
    assert distance["gaps"] == drift["null_share"]["gaps"] == after["gaps"].isna().mean()
    assert distance["shop"] < 0.1
    assert distance[["hashed", "home", "away"]].isna().all()
    assert distance.dropna().is_monotonic_decreasing


def test_skipped_rows_count_nowhere():
    rows = ROWS.assign(left=ROWS["left"].mask(ROWS["plan"] == "pro"))
    with trained(handle_invalid="skip") as est, pytest.warns(UserWarning, match="Skipped"):
        assert_same_report(
            est.report(rows, by="plan"), est.report(rows.dropna(subset="left"), by="plan")
        )


@pytest.mark.parametrize(
    ("rows", "by", "error", "message"),
    [
        (ROWS, "plans", DataError, "Did you mean 'plan'"),
        (ROWS, ["plan"], TypeError, "one column's name"),
        (customers(1001), "noise", DataError, "more than 1,000 distinct values"),
        (ROWS.assign(tags=[[1]] * len(ROWS)), "tags", DataError, "one value a row"),
        (ROWS.drop(columns="left"), None, DataError, "no column 'left'"),
        (ROWS.assign(left="maybe"), None, DataError, "not among the classes"),
        (ROWS[:0], "plan", DataError, "no rows"),
        (lambda config, batch_size: [], None, TypeError, "rows with columns"),
    ],
)
def test_bad_input_is_refused(churn, rows, by, error, message):
    with pytest.raises(error, match=message):
        churn.report(rows, by=by)
    assert churn.report(ROWS[:50]).metrics["rows"]["all"] == 50


def test_a_report_needs_a_fitted_task_and_labels():
    with pytest.raises(ValueError, match="needs a model with a task"):
        estimator().report(regression(10))
    with pytest.raises(ValueError, match="Call fit first"):
        table_estimator().report(ROWS)
    rows = scored(20)
    with given(rows, handle_invalid="keep") as est:
        with pytest.raises(DataError, match="no labels"):
            est.report({"x": rows["x"]})
        with pytest.raises(DataError, match="predicts NaN"):
            est.report(rows | {"x": rows["x"] * np.nan})


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_stands_alone_and_shows_names_as_text(tmp_path):
    odd = ["<u>a & b</u>", "x < $1 $2", "Zürich </table>", '"<em>']
    rows = ROWS.assign(left=ROWS["left"].map({"no": odd[1], "yes": odd[3]}), day=odd[2])
    rows = rows.rename(columns={"usage": odd[0]})
    with table_estimator() as est, warnings.catch_warnings(action="error"):
        est.fit(rows, feature_cols=[odd[0], *FEATURES[1:]], label_cols="left")
        report = est.report(rows, by="day")
    assert report.save("memory://reports/a.html") == "memory://reports/a.html"
    text = fsspec.filesystem("memory").cat("reports/a.html").decode()
    fsspec.filesystem("memory").rm("reports", recursive=True)
    for page in map(Page, (text, report._repr_html_())):
        assert set(odd) <= set(page.texts)
        assert "polyline" in page.tags
        assert not page.tags & {"u", "em", "script", "link", "img"}
        assert not page.attributes & {"src", "href"}
    style = report._repr_html_().partition("<style>")[2].partition("</style>")[0]
    for rule in style.split("}")[:-1]:
        selectors = rule.partition("{")[0].split(",")
        assert all(each.strip().startswith(".orca-report") for each in selectors)
    assert "url(" not in text
    with pytest.raises(IsADirectoryError, match="Name a file"):
        report.save(tmp_path)
    assert isinstance(report, orca.Report)
    assert_same_report(pickle.loads(pickle.dumps(report)), report)
