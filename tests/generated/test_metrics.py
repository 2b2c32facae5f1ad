"""Every metric on every layout of scores and labels, against scikit-learn."""

import dataclasses
import math
import warnings

import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import metrics as sk
from torch import nn

from orca.errors import DataError
from orca.learn import metrics
from tests import support
from tests.generated import harness
from tests.generated.harness import RIGHT, explore, flag, one_of, orcas_warnings


@dataclasses.dataclass
class Rows:
    """Flat ``(N, classes)`` or ``(N, 1)`` arrays, as scikit-learn is given them."""

    chances: np.ndarray
    labels: np.ndarray
    # "index", "one-hot", "soft", "binary" or "multi-hot".
    kind: str

    @property
    def classes(self):
        return self.labels[:, 0] if self.kind == "binary" else self.labels.argmax(1)

    @property
    def chosen(self):
        return self.chances[:, 0] > 0.5 if self.kind == "binary" else self.chances.argmax(1)

    @property
    def all_classes(self):
        return np.arange(self.chances.shape[1])


def by_counts(score):
    def reference(rows):
        average = "binary" if rows.chances.shape[1] <= 2 else "macro"
        return score(rows.classes, rows.chosen * 1, average=average, zero_division=0)

    return reference


def area(rows, score=sk.roc_auc_score, most=1):
    pairs = zip(rows.all_classes, rows.chances.T, strict=True)
    pairs = [(1, rows.chances[:, -1])] if rows.chances.shape[1] <= 2 else pairs
    both = [(rows.classes == k, s) for k, s in pairs if 0 < np.mean(rows.classes == k) < most]
    return np.mean([score(*each) for each in both]) if both else math.nan


def top_five(rows):
    if len(rows.all_classes) <= 5:
        return 1.0
    return sk.top_k_accuracy_score(rows.classes, rows.chances, k=5, labels=rows.all_classes)


def accuracy(rows):
    return sk.accuracy_score(rows.classes, rows.chosen)


def binary_entropy(rows):
    labels, chances = rows.labels.ravel(), rows.chances.ravel()
    weights = np.concatenate([1 - labels, labels])  # So scikit-learn takes soft labels.
    return sk.log_loss(np.repeat([0, 1], len(labels)), np.tile(chances, 2), sample_weight=weights)


SINGLE = {"index", "one-hot", "soft"}
# The reference, and the kinds of labels that a metric must take. It must refuse the others.
CLASSIFIERS = {
    "Accuracy": (accuracy, {*SINGLE, "binary"}),
    "SparseCategoricalAccuracy": (accuracy, {*SINGLE, "binary"}),
    "CategoricalAccuracy": (accuracy, {*SINGLE, "binary"}),
    "Top5Accuracy": (top_five, SINGLE),
    "Precision": (by_counts(sk.precision_score), {*SINGLE, "binary"}),
    "Recall": (by_counts(sk.recall_score), {*SINGLE, "binary"}),
    "F1Score": (by_counts(sk.f1_score), {*SINGLE, "binary"}),
    "AUC": (area, {*SINGLE, "binary"}),
    "AveragePrecision": (
        lambda rows: area(rows, sk.average_precision_score, most=2),
        {*SINGLE, "binary"},
    ),
    "SparseCategoricalCrossEntropy": (
        lambda rows: sk.log_loss(rows.classes, rows.chances, labels=rows.all_classes),
        SINGLE,
    ),
    "CategoricalCrossEntropy": (
        lambda rows: -(rows.labels * np.log(rows.chances)).sum(1).mean(),
        {"one-hot", "soft"},
    ),
    "KLDivergence": (
        lambda rows: stats.entropy(rows.labels, rows.chances, axis=1).mean(),
        {"one-hot", "soft"},
    ),
    "BinaryAccuracy": (
        lambda rows: sk.accuracy_score(rows.labels.ravel(), rows.chances.ravel() > 0.5),
        {"binary", "multi-hot"},
    ),
    "BinaryCrossEntropy": (binary_entropy, {"binary", "multi-hot"}),
}
REGRESSORS = {
    "MAE": sk.mean_absolute_error,
    "MSE": sk.mean_squared_error,
    "Poisson": lambda labels, output: np.mean(output - labels * np.log(output)),
}


class Gives(support.Echo):
    def __init__(self, squeezes):
        super().__init__()
        self.squeezes = squeezes
        self.double()

    def forward(self, x):
        return x.squeeze() if self.squeezes else x


def measure(draw, metric, output, labels, squeezes=False):
    workers = one_of(draw, "workers", 1, 1, 1, 1, 1, 1, 2, 3)
    options = {"optimizer": None, "loss": None, "handle_invalid": "keep"}
    est = support.estimator(workers, model=Gives(squeezes), metrics={"it": metric}, **options)
    with est, orcas_warnings() as said:
        found = est.evaluate({"x": output, "y": labels}, draw(st.integers(1, 6), "batch"))
    assert found["num_samples"] == len(output)
    return found["it"], said


def test_every_metric_has_a_reference():
    elsewhere = {"RMSE", "R2", "OnAllRows", "NDCG", "MRR", "HitRate"}  # In learn/ and recipes/.
    assert {*CLASSIFIERS, *REGRESSORS, *elsewhere} == set(metrics.__all__)


def draw_rows(draw, kind, count, random):
    classes = 1 if kind == "binary" else one_of(draw, "classes", 3, 2, 7)
    logits = random.normal(size=(count, classes))
    alone = kind in ("binary", "multi-hot")
    if alone:
        logits = logits.round(one_of(draw, "digits", 9, 1))  # Ties, and scores on the threshold.
        labels = random.integers(0, 2, logits.shape)
        labels[0] = labels[0] if kind == "binary" else 1
    elif kind == "soft":
        labels = random.dirichlet(np.ones(classes), count)
    else:
        labels = np.eye(classes, dtype=int)[random.integers(0, classes, count)]
    return logits, Rows(
        special.expit(logits) if alone else special.softmax(logits, 1), labels, kind
    )


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifiers_metric_is_scikit_learns(name):
    reference, taken = CLASSIFIERS[name]
    # One-hot labels are multi-hot too, and to a cross-entropy multi-hot ones are as to torch's.
    unclear = (
        {"one-hot", "soft"} if "Binary" in name else set() if "index" in taken else {"multi-hot"}
    )
    others = sorted({*SINGLE, "binary", "multi-hot"} - taken - unclear)

    def case(draw):
        kind = one_of(draw, "labels", *sorted(taken) * 3, *others)
        random = np.random.default_rng(draw(harness.seeds, "seed"))
        count, axis = (
            one_of(draw, "rows", 9, 1, 2, 3, 7, 20),
            one_of(draw, "axis", None, None, 1, -1),
        )
        axis = None if kind == "multi-hot" and kind not in taken else axis
        length = one_of(draw, "tokens", 4, 2, 3, 7) if axis else 1
        logits, rows = draw_rows(draw, kind, count * length, random)
        as_logits, classes = flag(draw, "logits"), logits.shape[1]

        def laid_out(flat):
            return np.moveaxis(flat.reshape(count, length, -1), -1, axis) if axis else flat

        output, labels = (
            laid_out(logits if as_logits else rows.chances).copy(),
            laid_out(rows.labels),
        )
        if kind == "index" or (kind == "binary" and flag(draw, "without the unit axis")):
            labels = rows.classes.reshape((count, length) if axis else (count,))
            labels = (
                labels[..., None]
                if kind == "index" and not axis and flag(draw, "column")
                else labels
            )
        if kind != "soft":
            labels = labels.astype(one_of(draw, "dtype", "i8", "f8", "u1"))
        if poisoned := draw(st.integers(0, 7), "a NaN score") == 7:
            output.flat[random.integers(output.size)] = math.nan
        squeezes = not axis and flag(draw, "squeezes")
        named = axis and kind in taken and "Binary" not in name and flag(draw, "class_axis")
        metric = getattr(metrics, name)(from_logits=as_logits, class_axis=axis if named else None)
        try:
            found, said = measure(draw, metric, output, labels, squeezes)
        except DataError as error:
            if "cannot tell" in str(error):
                assert axis and not named and (length == classes or kind == "binary")
                return "refused: either axis could hold the classes"
            assert kind not in taken, error
            return f"refused: {kind} labels"
        if kind == "binary" and kind not in taken and axis == 1:
            assert (labels.reshape(count, -1).sum(1) <= 1).all()
            return "taken: each row's tokens happen to be one-hot"
        assert kind in taken and not said
        with warnings.catch_warnings(action="ignore"):
            expected = math.nan if poisoned else reference(rows)
        assert found == pytest.approx(expected, abs=1e-9, nan_ok=True)
        return RIGHT

    explore(case, 10, right=0.3)


@pytest.mark.parametrize("name", REGRESSORS)
def test_a_regressors_metric_is_scikit_learns_on_the_labels_as_given(name):
    def case(draw):
        random = np.random.default_rng(draw(harness.seeds, "seed"))
        count = one_of(draw, "rows", 9, 1, 2, 3)
        shape = (count, *one_of(draw, "shape", (1,), (), (count,), (2, 3)))
        offset = one_of(draw, "offset", 1, 1e4, 1e9)
        output, labels = offset + random.random(shape), offset + random.random(shape)
        given = labels.reshape(count, -1)[:, 0] if flag(draw, "one label a row") else labels
        dtype = one_of(draw, "dtype", "f8", "f4")
        model = nn.Sequential() if dtype == "f4" else Gives(False)
        output, metric = output.astype(dtype), getattr(metrics, name)()
        est = support.estimator(model=model, optimizer=None, loss=None, metrics={"it": metric})
        try:
            with orcas_warnings():
                found = est.evaluate({"x": output, "y": given}, draw(st.integers(1, 6), "batch"))
        except DataError:
            assert given.size != labels.size
            return "refused: the shapes differ"
        expected = REGRESSORS[name](labels.ravel(), output.ravel().astype("f8"))
        assert found["it"] == pytest.approx(expected, rel=1e-9)
        return RIGHT

    explore(case, 15, right=0.4)
