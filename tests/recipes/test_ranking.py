"""The ranking metrics, beside scikit-learn, torchmetrics and every order of the ties."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torchmetrics import retrieval

from orca._parallel.collective import Collective
from orca.errors import DataError
from orca.learn.metrics import MRR, NDCG, AveragePrecision, HitRate
from orca.learn.pytorch.callbacks import Callback
from orca.table import TableEncoder, TableNet
from tests.support import Echo, beside_spark, estimator

COLUMNS = {"feature_cols": "score", "label_cols": "gain"}
IDS = {
    "int64": lambda n: 2**62 + n,  # As floats they would all be equal.
    "uint64": lambda n: np.uint64(2**63) + n.astype(np.uint64),
    "text": lambda n: [f"query é{each}" for each in n],
}


def table(ids="int64", ties=True, groups=30):
    random = np.random.default_rng(0)
    group = random.permutation(np.arange(groups).repeat(random.integers(2, 7, groups)))
    score = random.integers(1, 4, len(group)) if ties else random.random(len(group)) + 0.1
    gain = random.choice(3, len(group), p=[0.65, 0.2, 0.15])
    return pd.DataFrame({"query": IDS[ids](group), "score": score.astype("f"), "gain": gain})


def over_all_orders(scores, gains, k):
    """Return the mean reciprocal rank and hit of every order that the scores allow."""
    found = []
    for order in map(list, itertools.permutations(range(len(scores)))):
        if (np.diff(scores[order]) <= 0).all():
            places = np.flatnonzero(gains[order][:k])
            found.append((1 / (places[0] + 1), 1) if len(places) else (0, 0))
    return np.mean(found, 0)


def wanted(groups, k):
    ndcg = np.mean([sk.ndcg_score([gains], [scores], k=k) for scores, gains in groups])
    mrr, hits = np.mean([over_all_orders(*each, k) for each in groups], 0)
    return {"NDCG": ndcg, "MRR": mrr, "HitRate": hits}


def groups_of(frame):
    return [(each.score.to_numpy(), each.gain.to_numpy()) for _, each in frame.groupby("query")]


def scorer(workers=1, metrics=None, k=2, make=estimator):
    metrics = metrics or [NDCG(k), MRR(k), HitRate(k)]
    return make(workers, model=Echo(), loss=None, optimizer=None, metrics=metrics)


def assert_has(found, expected):
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(
    ("ids", "workers", "k"), [("int64", 1, None), ("uint64", 2, 1), ("text", 3, 3)]
)
def test_they_are_exact_with_ties_and_with_groups_on_several_workers(ids, workers, k):
    with scorer(workers, k=k) as est:
        for frame in table(ids), table(ids, groups=1):
            found = est.evaluate(frame, 7, group_col="query", **COLUMNS)
            assert_has(found, wanted(groups_of(frame), k))


def test_from_spark_too(spark):
    frame = table("text")
    with scorer(2, make=beside_spark) as est:
        found = est.evaluate(
            spark.createDataFrame(frame).repartition(3), group_col="query", **COLUMNS
        )
    assert_has(found, wanted(groups_of(frame), 2))


def test_they_equal_those_of_torchmetrics_which_get_the_groups_too(workers):
    frame = table("text", ties=False)
    theirs = {
        "NDCG": retrieval.RetrievalNormalizedDCG(top_k=3),
        "MRR": retrieval.RetrievalMRR(top_k=3),
        "HitRate": retrieval.RetrievalHitRate(top_k=3),
    }
    frame["gain"] = frame.gain.clip(0, 1)
    given = [torch.tensor(x) for x in (frame.score, frame.gain, frame["query"].factorize()[0])]
    expected = {name: each.clone()(*given).item() for name, each in theirs.items()}
    for metrics in (theirs, None):
        with scorer(workers, metrics, k=3) as est:
            found = est.evaluate(frame, 7, group_col="query", **COLUMNS)
        assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-6)


class CountsRows(Callback):
    def before_run(self, runner):
        exchange, self.received = Collective.exchange, []

        def counted(collective, values):
            self.received += (got := exchange(collective, values))
            return got

        Collective.exchange = counted

    def after_run(self, runner):
        print("received", sum(len(each[0]) for each in self.received))


def test_each_worker_gets_only_its_share_of_the_rows(capsys):
    frame = table(groups=2000)
    with scorer(3, NDCG(2)) as est:
        est.evaluate(frame, 999, group_col="query", callbacks=CountsRows(), **COLUMNS)
    shares = [int(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert sum(shares) == len(frame) and max(shares) < 0.4 * len(frame)


def test_several_of_a_kind_are_told_apart_by_their_k():
    found = scorer(metrics=[NDCG(1), NDCG(3)]).evaluate(
        frame := table(), group_col="query", **COLUMNS
    )
    assert_has(found, {f"NDCG_{k}": wanted(groups_of(frame), k)["NDCG"] for k in (1, 3)})


def test_many_rows_are_sorted_in_parts(monkeypatch):
    monkeypatch.setattr("orca.learn._ranking._SORTED_ROWS", 3)
    found = scorer().evaluate(frame := table(), group_col="query", **COLUMNS)
    assert_has(found, wanted(groups_of(frame), 2))


@pytest.mark.parametrize("graded", [False, True])
def test_without_a_group_each_row_scores_all_items(graded):
    random = np.random.default_rng(1)
    scores, index = random.integers(3, size=(40, 5)).astype("f"), random.integers(5, size=40)
    gains = random.integers(3, size=(40, 5)) // 2 * 3 if graded else np.eye(5)[index]
    found = scorer(k=3).evaluate({"x": scores, "y": gains if graded else index}, 7)
    assert_has(found, wanted(list(zip(scores, gains, strict=True)), 3))


@pytest.mark.parametrize("classes", [1, 4])
def test_average_precision_is_scikit_learns(workers, classes):
    random = np.random.default_rng(2)
    scores, y = (
        random.integers(9, size=(99, classes)) / 9,
        random.integers(max(classes, 2), size=99),
    )
    with scorer(workers, AveragePrecision(from_logits=False)) as est:
        found = est.evaluate({"x": scores, "y": y}, 8)["AveragePrecision"]
    assert found == pytest.approx(sk.average_precision_score(y, scores))


def test_a_share_holds_out_whole_groups_and_later_calls_keep_the_column(tmp_path):
    frame = table("text", groups=400).groupby("query").head(2)
    parts = {"model": TableNet, "encoder": TableEncoder(), "task": "regression", "metrics": NDCG()}
    est = estimator(loss=None, optimizer=None, **parts)
    first = est.fit(frame, validation_data=0.5, label_cols="gain", group_col="query")[0]
    assert est.get_state_dict()["columns"]["feature_cols"] == ["score"]
    assert first["val_num_samples"] % 2 == 0 and 300 < first["val_num_samples"] < 500
    assert est.fit(frame, validation_data=0.5)[0]["val_num_samples"] == first["val_num_samples"]
    (other := estimator(loss=None, optimizer=None, **parts)).load(est.save(tmp_path / "m.ckpt"))
    frame["score2"] = est.predict(frame).collect()[0]["prediction"].to_numpy()
    groups = groups_of(frame.assign(score=frame.score2))
    assert other.evaluate(frame)["NDCG"] == pytest.approx(wanted(groups, None)["NDCG"])


def test_mistakes_are_refused_before_training():
    frame = table()
    for metric, columns, message in (
        (NDCG(), {}, "NDCG got an output of shape.*Pass group_col"),
        (retrieval.RetrievalMRR(), {}, "RetrievalMRR ranks the rows of each group. Pass group_col"),
        (NDCG(), {"group_col": "querry"}, "no column 'querry'. Did you mean 'query'"),
        (NDCG(), {"group_col": "holed"}, "'holed' has a null"),
    ):
        est = estimator(model=nn.Linear(1, 1), metrics=metric)
        data = frame.assign(holed=frame.score.where(frame.index > 0))
        with pytest.raises(DataError, match=message):
            est.fit(data, validation_data=data, **COLUMNS, **columns)
        assert est.get_state_dict()["global_step"] == 0
