"""Each metric against scikit-learn or a direct formula, on uneven splits."""

import numpy as np
import pytest
import torch
import torchmetrics
from scipy import special, stats
from sklearn import metrics as sk
from torch import nn

from orca.errors import WorkerError
from orca.learn import metrics as m
from tests.support import Echo, estimator

ROWS = 101
RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(size=(ROWS, 7)).round(1).astype(np.float32)
CLASSES = np.sort(RANDOM.integers(0, 7, ROWS))  # Sorted, so that a worker sees one class only.
BINARY = (CLASSES > 3).astype(np.int64)
SOFT = special.softmax(LOGITS.astype(np.float64), 1)
CHOSEN, SCORE = LOGITS.argmax(1), LOGITS[:, 0].astype(np.float64)
CHANCE = special.expit(SCORE)


def evaluate(workers, output, target, metrics, loss):
    """Evaluate with eleven rows on rank 0, the rest on rank 1, and none on a third."""

    def creator(config):
        rank = torch.distributed.get_rank() if workers > 1 else None
        part = {None: slice(None), 0: slice(11), 1: slice(11, None), 2: slice(0)}[rank]
        x, y = torch.as_tensor(output[part]), torch.as_tensor(target[part])
        return list(zip(x.split(16), y.split(16), strict=True))

    result = estimator(workers + (workers > 1), model=Echo(), loss=loss, metrics=metrics).evaluate(
        creator
    )
    assert result.pop("num_samples") == len(target)
    result.pop("val_loss", None)
    return result


def check(workers, output, target, loss, expected):
    found = evaluate(
        workers, output, target, {str(i): k for i, (k, _) in enumerate(expected)}, loss
    )
    assert list(found.values()) == pytest.approx([value for _, value in expected], rel=1e-6)
    assert all(type(value) is float for value in found.values())


def test_several_scores_a_row(workers):
    macro = {"average": "macro", "zero_division": 0}
    area = sk.roc_auc_score(CLASSES, SOFT, multi_class="ovr")
    expected = [
        (m.Accuracy(), sk.accuracy_score(CLASSES, CHOSEN)),
        (m.SparseCategoricalAccuracy(), sk.accuracy_score(CLASSES, CHOSEN)),
        (m.Top5Accuracy(), sk.top_k_accuracy_score(CLASSES, LOGITS, k=5)),
        (m.SparseCategoricalCrossEntropy(), sk.log_loss(CLASSES, SOFT)),
        (m.Precision(), sk.precision_score(CLASSES, CHOSEN, **macro)),
        (m.Recall(), sk.recall_score(CLASSES, CHOSEN, **macro)),
        (m.F1Score(), sk.f1_score(CLASSES, CHOSEN, **macro)),
        (m.AUC(), area),
        (
            torchmetrics.CohenKappa("multiclass", num_classes=7),
            sk.cohen_kappa_score(CLASSES, CHOSEN),
        ),
        (
            lambda output, target: (output.argmax(1) == target).double().mean(),
            np.mean(CHOSEN == CLASSES),
        ),
    ]
    check(workers, LOGITS, CLASSES, nn.CrossEntropyLoss(), expected)


def test_one_hot_labels_and_probabilities(workers):
    hot, soft = np.eye(7)[CLASSES], SOFT[::-1].copy()
    expected = [
        (m.CategoricalAccuracy(), sk.accuracy_score(CLASSES, CHOSEN)),
        (m.CategoricalCrossEntropy(from_logits=False), sk.log_loss(CLASSES, SOFT)),
    ]
    check(workers, SOFT, hot, None, expected)
    divergence = stats.entropy(soft, SOFT, axis=1).mean()
    check(workers, SOFT, soft, None, [(m.KLDivergence(from_logits=False), divergence)])


@pytest.mark.parametrize("form", ["logits", "probabilities", "two scores"])
def test_binary(workers, form):
    output, loss = {
        "logits": (SCORE[:, None], nn.BCEWithLogitsLoss()),
        "probabilities": (CHANCE, nn.BCELoss()),
        "two scores": (np.stack([0 * SCORE, SCORE], 1), nn.CrossEntropyLoss()),
    }[form]
    expected = [
        (m.Accuracy(), sk.accuracy_score(BINARY, CHANCE > 0.5)),
        (m.Precision(threshold=0.7), sk.precision_score(BINARY, CHANCE > 0.7)),
        (m.Recall(), sk.recall_score(BINARY, CHANCE > 0.5)),
        (m.F1Score(), sk.f1_score(BINARY, CHANCE > 0.5)),
        (m.AUC(), sk.roc_auc_score(BINARY, SCORE)),
    ]
    if form != "two scores":
        expected += [
            (m.BinaryAccuracy(), sk.accuracy_score(BINARY, CHANCE > 0.5)),
            (m.BinaryCrossEntropy(), sk.log_loss(BINARY, CHANCE)),
            (torchmetrics.AUROC("binary"), sk.roc_auc_score(BINARY, SCORE)),
        ]
    check(workers, output, BINARY, loss, expected)


def test_regression(workers):
    target = CLASSES + SCORE**2
    expected = [
        (m.MAE(), sk.mean_absolute_error(target, CHANCE)),
        (m.MSE(), sk.mean_squared_error(target, CHANCE)),
        (m.Poisson(), np.mean(CHANCE - target * np.log(CHANCE))),
        (torchmetrics.R2Score(), sk.r2_score(target, CHANCE)),
        (
            torchmetrics.PearsonCorrCoef().set_dtype(torch.float64),
            stats.pearsonr(target, CHANCE)[0],
        ),
    ]
    check(workers, CHANCE[:, None], target, nn.MSELoss(), expected)


def test_logits_are_never_guessed():
    with pytest.raises(WorkerError, match=r"Accuracy\(from_logits=True\)"):
        evaluate(1, CHANCE, BINARY, m.Accuracy(), lambda output, target: output.mean())
    assert set(evaluate(1, CHANCE, BINARY, [m.AUC(), m.Accuracy(from_logits=True)], None)) == {
        "AUC",
        "Accuracy",
    }


def test_ignored_labels_do_not_count():
    labels = np.where(CLASSES == 2, -100, CLASSES)
    accuracy = np.mean((CHOSEN == CLASSES)[CLASSES != 2])
    check(1, LOGITS, labels, nn.CrossEntropyLoss(), [(m.Accuracy(), accuracy)])


@pytest.mark.parametrize("given", [m.Accuracy, "accuracy", [m.MAE(), m.MAE()]])
def test_wrong_metrics_are_refused_at_once(given):
    with pytest.raises((TypeError, ValueError), match="metrics"):
        estimator(metrics=given)


@pytest.mark.parametrize("outputs", [1, 3])
def test_rmse_r2_and_a_function_of_all_rows_equal_scikit_learn(workers, outputs):
    random = np.random.default_rng(0)
    y = 1e9 + random.normal(size=(41, outputs)) * np.arange(1, outputs + 1)
    x = y + random.normal(size=y.shape) / 2
    own = [m.RMSE(), m.R2(), m.OnAllRows(sk.median_absolute_error)]
    est = estimator(workers, model=Echo().double(), loss=None, optimizer=None, metrics=own)
    found = est.evaluate({"x": x, "y": y}, 7)
    assert found["RMSE"] == pytest.approx(sk.root_mean_squared_error(y, x))
    assert found["R2"] == pytest.approx(sk.r2_score(y, x))
    assert found["median_absolute_error"] == sk.median_absolute_error(y, x)


def test_a_function_of_all_rows_gets_indices_and_probabilities():
    from tests.table.tables import as_frame, customers, stacked, table_estimator

    raw, est = customers(), table_estimator(metrics=m.OnAllRows(sk.brier_score_loss))
    est.fit(raw, label_cols="churned")
    wanted = sk.brier_score_loss(
        raw.churned == "yes", stacked(as_frame(est.predict(raw)).probability)[:, 1]
    )
    assert est.evaluate(raw)["brier_score_loss"] == pytest.approx(wanted, rel=1e-5)
