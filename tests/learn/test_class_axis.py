"""Metrics read a model's output in the one way that fits, or refuse it."""

import math

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional

from orca.errors import DataError
from orca.learn import metrics
from orca.learn.pytorch import TrainingOperator
from tests.support import Echo, estimator

RANDOM = torch.Generator().manual_seed(0)
# Three classes for 3 x 3 pixels.
SCORES = torch.randn(20, 3, 3, 3, generator=RANDOM)
LABELS = torch.randint(3, (20, 3, 3), generator=RANDOM)
BY_INDEX = ["Accuracy", "Precision", "Recall", "F1Score", "AUC", "AveragePrecision"]


def evaluated(metric, scores=SCORES, labels=LABELS, loss=None, **options):
    est = estimator(model=Echo(), loss=loss, metrics={"it": metric}, **options)
    return est.evaluate({"x": scores, "y": labels}, 4)["it"]


@pytest.mark.parametrize("name", [*BY_INDEX, "SparseCategoricalCrossEntropy"])
def test_an_axis_that_could_be_either_is_refused(name):
    with pytest.raises(DataError, match=rf"Write {name}\(class_axis=1\) or class_axis=-1"):
        evaluated(getattr(metrics, name)(from_logits=True))


@pytest.mark.parametrize("axis", [1, 2, 3, -1])
def test_the_named_axis_holds_the_classes(axis):
    expected = functional.cross_entropy(SCORES.movedim(axis, 1), LABELS).item()
    metric = metrics.SparseCategoricalCrossEntropy(from_logits=True, class_axis=axis)
    assert evaluated(metric) == pytest.approx(expected)


def test_torchs_loss_names_the_axis_unless_a_custom_step_calls_it():
    class ClassesLast(TrainingOperator):
        def forward_batch(self, batch, batch_info):
            output = self.model(batch[0])
            return output, batch[1], self.criterion(output.movedim(-1, 1), batch[1])

    loss = nn.CrossEntropyLoss()
    found = evaluated(metrics.SparseCategoricalCrossEntropy(), loss=loss)
    assert found == pytest.approx(loss(SCORES, LABELS).item())
    with pytest.raises(DataError, match="cannot tell"):
        evaluated(metrics.Accuracy(), loss=loss, training_operator_cls=ClassesLast)


def test_a_class_axis_that_cannot_take_effect_is_refused():
    for axis in 0, "last":
        with pytest.raises(ValueError, match="class_axis is an axis"):
            metrics.Accuracy(class_axis=axis)
    with pytest.raises(ValueError, match="has no class_axis"):
        metrics.BinaryAccuracy(class_axis=1)
    with pytest.raises(DataError, match=r"class_axis=4, but the output has shape \(4, 3, 3, 3\)"):
        evaluated(metrics.Accuracy(class_axis=4))


def test_logits_that_first_look_like_probabilities_all_count_as_logits(workers):
    scores = torch.cat([torch.linspace(0.1, 0.9, 15), torch.tensor([-2.0])])
    labels = (scores > 0).long()
    metric = torchmetrics.Accuracy("binary")
    assert evaluated(metric, scores, labels, workers=workers) == 1
    found = evaluated(metric, scores[:12], labels[:12], workers=workers)
    assert found == pytest.approx((scores[:12] > 0.5).float().mean().item())


def test_a_function_does_not_hide_a_nan_score():
    def accuracy(output, target):
        return (output.argmax(1) == target).float().mean()

    scores = SCORES.clone()
    scores[7, 0, 0, 0] = math.nan
    assert math.isnan(evaluated(accuracy, scores, handle_invalid="keep"))
