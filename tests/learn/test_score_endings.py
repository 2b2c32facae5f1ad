"""A classifier that ends in a sigmoid or a softmax is read as giving probabilities, or refused."""

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from torch import nn
from torch.nn import functional

from orca.errors import WorkerError
from orca.learn.metrics import Accuracy, OnAllRows
from orca.learn.pytorch import TrainingOperator
from tests.support import assert_same_weights, classes, estimator, in_batches, train_plainly

THREE = classes(48)
TWO = {"x": THREE["x"], "y": (THREE["x"][:, 0] > 0).astype(np.int64)}


class Ends(nn.Linear):
    def __init__(self, outputs, ending):
        super().__init__(4, outputs)
        self.ending = ending

    def forward(self, x):
        return self.ending(super().forward(x))


def classifier(model, workers=1, loss=None, **options):
    return estimator(workers, model=model, task="classification", loss=loss, **options)


def by_class(chances):
    chances = chances.reshape(len(chances), -1)
    return torch.cat([1 - chances, chances], 1) if chances.shape[1] == 1 else chances


def log_loss(chances, labels):
    return functional.nll_loss(by_class(chances).log(), labels.flatten())


def predicted(est, data, key):
    return np.concatenate([shard[key] for shard in est.predict(data).collect()])


@pytest.mark.parametrize(
    ("outputs", "ending"),
    [
        (1, nn.Sigmoid()),
        (1, lambda scores: torch.sigmoid(scores).squeeze(1)),
        (1, lambda scores: scores.sigmoid().clamp(1e-6, 1 - 1e-6).flatten()),
        (2, lambda scores: scores.softmax(1)[:, 1]),
        (2, lambda scores: scores.sigmoid().mean(1)),
        (2, lambda scores: (scores[:, 0].sigmoid() + scores[:, 1].sigmoid()) / 2),
        (2, lambda scores: scores[:, 0].sigmoid() * scores[:, 1].sigmoid()),
        (1, lambda scores: 1 / (1 + torch.exp(-scores))),
        (3, nn.Softmax(1)),
        (3, lambda scores: scores.log_softmax(1).exp()),
        (3, lambda scores: scores.exp() / scores.exp().sum(1, keepdim=True)),
    ],
)
@pytest.mark.filterwarnings("ignore:The y_prob values do not sum")  # In float32.
def test_probabilities_train_score_and_predict_as_such(outputs, ending, tmp_path):
    data = THREE if outputs == 3 else TWO
    model = Ends(outputs, ending)
    est = classifier(model)
    est.fit(data, 2, 8, shuffle=False)
    expected, _ = train_plainly(model, in_batches(data, 8) * 2, log_loss)
    assert_same_weights(est.get_model(), expected)

    chances = by_class(expected(torch.tensor(data["x"]))).detach().numpy()
    other = classifier(model, metrics=[Accuracy(), OnAllRows(reference.log_loss)])
    other.load(est.save(tmp_path / "model.ckpt"))
    np.testing.assert_allclose(predicted(other, data, "probability"), chances, atol=1e-5)
    assert (predicted(other, data, "predicted_label") == chances.argmax(1)).all()
    stats = other.evaluate(data)
    assert stats["Accuracy"] == reference.accuracy_score(data["y"], chances.argmax(1))
    for key in "val_loss", "log_loss":
        assert stats[key] == pytest.approx(reference.log_loss(data["y"], chances), abs=1e-4)


class Subclassed(TrainingOperator):
    def forward_batch(self, batch, batch_info):
        return super().forward_batch(batch, batch_info)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": log_loss},
        {"training_operator_cls": Subclassed},
        {"precision": "bf16"},
        pytest.param({"compile": True}, marks=pytest.mark.long),
        pytest.param(
            {"workers": 2, "ddp_options": {"find_unused_parameters": True}}, marks=pytest.mark.long
        ),
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_sigmoid_is_seen_however_the_model_is_run(options):
    with classifier(nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), **options) as est:
        est.fit(TWO, 1, 48)
        assert "probabilities" in est.describe().to_string()


def test_log_probabilities_are_logits():
    model = Ends(3, nn.LogSoftmax(1))
    est = classifier(model)
    est.fit(THREE, 1, 8, shuffle=False)
    expected, _ = train_plainly(model, in_batches(THREE, 8), functional.nll_loss)
    chances = expected(torch.tensor(THREE["x"])).exp().detach()
    np.testing.assert_allclose(predicted(est, THREE, "probability"), chances, atol=1e-5)


def test_a_sigmoid_within_the_model_leaves_its_scores_logits():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 1))
    est = classifier(model)
    est.fit(TWO)
    chances = by_class(est.get_model()(torch.tensor(TWO["x"])).sigmoid()).detach()
    np.testing.assert_allclose(predicted(est, TWO, "probability"), chances, atol=1e-5)


@pytest.mark.parametrize(
    ("outputs", "ending", "loss", "message"),
    [
        (1, nn.Sigmoid(), nn.BCEWithLogitsLoss(), "BCEWithLogitsLoss takes logits"),
        (3, nn.Softmax(1), nn.CrossEntropyLoss(), "CrossEntropyLoss takes logits"),
        (3, nn.Softmax(1), nn.NLLLoss(), "NLLLoss takes logits"),
        (3, nn.Sigmoid(), None, "do not add up to 1"),
        (3, nn.Softmax(0), None, "do not add up to 1"),
        (1, nn.Softmax(1), None, "softmax of a single score"),
        (1, nn.LogSoftmax(1), None, "never changes its sign"),
        (1, nn.LogSigmoid(), None, "never changes its sign"),
        (1, nn.Softplus(), None, "never changes its sign"),
    ],
)
def test_scores_that_no_reading_suits_are_refused(outputs, ending, loss, message):
    with pytest.raises(WorkerError, match=message):
        classifier(Ends(outputs, ending), loss=loss).fit(THREE if outputs == 3 else TWO)
