"""What orca takes a loss, a batch or a model's arguments to be, and when it cannot tell."""

import functools
import math
import random
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from orca.errors import DataError
from orca.learn import metrics
from orca.learn.pytorch import TrainingOperator
from tests.support import (
    Echo,
    assert_same_weights,
    classes,
    classifier,
    estimator,
    in_batches,
    on_workers,
    predictions,
    regression,
    train_plainly,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
DATA = regression(24)


class Priced(nn.Linear):
    def forward(self, x):
        return {"price": super().forward(x)}


@pytest.mark.parametrize(
    "compare",
    [
        lambda output, target: (output["price"] - target).square().mean(),
        lambda output, target: (torch.sub(target, output["price"].exp()) * 2).abs().mean(),
    ],
)
def test_a_loss_or_metric_that_broadcasts_is_warned_of(compare):
    with pytest.warns(UserWarning, match=r"The loss broadcasts shape \(8,.*gives \(8, 8\)"):
        estimator(model=Priced(4, 1), loss=compare).fit(DATA, batch_size=8)
    with pytest.warns(UserWarning, match="The metric <lambda> broadcasts"):
        estimator(model=Priced(4, 1), loss=None, metrics=compare).evaluate(DATA)


def test_pairs_of_equal_rank_and_a_constant_as_long_as_the_batch_are_no_broadcast():
    def loss(output, target):
        return (output - output.T).abs().mean() + (output * torch.ones(len(output))).mean()

    assert estimator(loss=loss).fit(DATA, batch_size=8)[0]["batch_count"] == 3


def test_a_custom_loss_that_is_no_mean_is_warned_of_on_several_workers():
    def loss(output, target):
        return functional.cross_entropy(output, target, torch.tensor([1.0, 9.0, 3.0]))

    estimator(model=classifier, loss=loss).fit(classes(24))
    with pytest.warns(UserWarning, match="not a mean over rows"):
        estimator(2, model=classifier, loss=loss).fit(classes(24))


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.draws = []

    def forward(self, output, target):
        self.draws.append((random.random(), np.random.rand(), torch.rand(()).item()))
        return (output - target).square().mean()


class CallsItself(TrainingOperator):
    def forward_batch(self, batch, batch_info):
        output = self.model(batch[0])
        return output, batch[1], self.criterion(output, batch[1][:, None])


def test_the_trial_of_a_loss_leaves_no_trace():
    draws = []
    for operator in (TrainingOperator, CallsItself):  # Only the first is tried.
        est = estimator(2, loss=Restless(), training_operator_cls=operator)
        est.fit(DATA, batch_size=4)
        draws.append(on_workers(est, lambda operator: operator.criterion.draws))
    assert draws[0] == draws[1] and len(draws[0][0]) == 3


@pytest.mark.parametrize("function", [functional.cross_entropy, nn.CrossEntropyLoss])
def test_a_partial_of_torchs_loss_is_exact_on_several_workers(function):
    weight, data = torch.tensor([1.0, 9.0, 3.0]), classes(24)
    est = estimator(2, model=classifier, loss=functools.partial(function, weight=weight))
    expected, _ = train_plainly(est.get_model(), in_batches(data, 8), nn.CrossEntropyLoss(weight))
    est.fit(data, batch_size=4, shuffle=False)
    assert_same_weights(est.get_model(), expected)


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, target=None: output.square().mean(),
        lambda scores, unused=None: (scores**2).mean(),
        lambda config, power=2: lambda output, target: output.pow(power).mean(),
        lambda settings, power=2: lambda output, target: output.pow(power).mean(),
    ],
)
def test_a_default_does_not_decide_between_a_loss_and_its_creator(loss):
    found = estimator(model=Echo(), loss=loss).evaluate({"x": DATA["x"]})["val_loss"]
    assert found == pytest.approx(np.mean(DATA["x"] ** 2))


def test_a_custom_step_may_call_the_criterion_with_keywords():
    class Keywords(TrainingOperator):
        def forward_batch(self, batch, batch_info):
            output, target = self.model(batch[0])[:, :1], batch[1]
            return output, target, self.criterion(output, target=target, var=output.exp())

    x, y = map(torch.as_tensor, DATA.values())
    est = estimator(model=Echo(), loss=nn.GaussianNLLLoss(), training_operator_cls=Keywords)
    expected = functional.gaussian_nll_loss(x[:, 0], y, x[:, 0].exp())
    assert est.evaluate(DATA)["val_loss"] == pytest.approx(expected.item())


def test_a_figure_over_nothing_is_nan(workers):
    data = {"x": DATA["x"], "y": np.full(24, -100)}
    named = {"a": metrics.Accuracy(), "p": metrics.Precision(), "auc": metrics.AUC()}
    est = estimator(workers, model=classifier, loss=nn.CrossEntropyLoss(), metrics=named)
    found = est.evaluate(data) | est.fit(data)[0]
    assert all(math.isnan(found[k]) for k in (*named, "val_loss", "train_loss", "last_train_loss"))


def test_torchmetrics_neither_hide_nan_nor_truncate_labels():
    options = {"model": Echo(), "loss": nn.BCEWithLogitsLoss(), "handle_invalid": "keep"}
    est = estimator(**options, metrics={"it": torchmetrics.Accuracy("binary")})
    assert math.isnan(est.evaluate({"x": np.array([1, np.nan]), "y": np.ones(2)})["it"])
    with pytest.raises(DataError, match=r"whole numbers as labels, but got 0.75"):
        est.evaluate({"x": np.ones(2), "y": np.full(2, 0.75)})


def test_torchmetrics_are_not_left_to_guess_logits_from_each_batch():
    est = estimator(model=Echo(), loss=None, metrics={"it": torchmetrics.Accuracy("binary")})
    assert est.evaluate({"x": np.array([3, -3, 0.2]), "y": np.array([1, 0, 1])}, 2)["it"] == 1


def test_the_poisson_metric_follows_a_loss_on_log_rates():
    est = estimator(model=Echo(), loss=nn.PoissonNLLLoss(), metrics=metrics.Poisson())
    found = est.evaluate({"x": np.linspace(0.1, 2, 5), "y": np.arange(5.0)})
    assert found["Poisson"] == pytest.approx(found["val_loss"])


def test_a_metric_never_replaces_another_statistic():
    named = {"loss": metrics.MAE(), "mae": metrics.MAE(), "MAE": metrics.MSE()}
    with pytest.warns(UserWarning, match=r"would replace 'val_(loss|mae)'"):
        stats = estimator(metrics=named).fit(DATA, validation_data=DATA)[0]
    assert stats["val_loss"] == pytest.approx(stats["val_mae_metric"])
    assert stats["val_loss_metric"] == stats["val_mae"] != stats["val_loss"]


class Recurrent(nn.GRU):
    def forward(self, x):
        output, last = super().forward(x)
        return output if torch.is_tensor(x) else last[0]


@pytest.mark.parametrize("split", [True, False], ids=["loader", "own batches"])
def test_batches_with_time_first_are_weighted_by_their_rows(workers, split):
    x = torch.randn(7, 5, 1) * torch.arange(7.0)[:, None, None]
    rows, model = TensorDataset(x, x.cumsum(1)), Recurrent(1, 1)

    def creator(config, size):
        loader = DataLoader(
            rows, 3, collate_fn=lambda r: [torch.stack(p, 1) for p in zip(*r, strict=True)]
        )
        return loader if split else list(loader)[torch.distributed.get_rank() :: workers]

    found = estimator(workers, model=model).evaluate(creator)
    expected = functional.mse_loss(model(x.transpose(0, 1)), x.cumsum(1).transpose(0, 1))
    assert found["val_loss"] == pytest.approx(expected.item(), 1e-5)
    assert found["num_samples"] == 7 or not split


def test_rows_that_a_collate_function_drops_do_not_count():
    def collate(rows):
        return torch.utils.data.default_collate([each for each in rows if each[1] > -1])

    rows, est = TensorDataset(*map(torch.as_tensor, DATA.values())), estimator(2)
    steps = [(x[y > -1], y[y > -1]) for x, y in in_batches(DATA, 12)]
    expected, _ = train_plainly(est.get_model(), steps)
    history = est.fit(lambda config: DataLoader(rows, 6, collate_fn=collate))
    assert history[0]["num_samples"] == (DATA["y"] > -1).sum()
    assert_same_weights(est.get_model(), expected)


def test_a_packed_sequence_is_one_input():
    sequences, model = [torch.randn(1 + row % 3, 1) for row in range(9)], Recurrent(1, 1)
    pack = functools.partial(nn.utils.rnn.pack_sequence, enforce_sorted=False)
    batches = [
        (pack(sequences[at : at + 4]), torch.ones(len(sequences[at : at + 4]))) for at in (0, 4, 8)
    ]
    est, expected = estimator(model=model), model(pack(sequences)).detach()[:, 0]
    assert est.evaluate(lambda config: batches)["val_loss"] == pytest.approx(
        (expected - 1).square().mean()
    )
    for given in (batches, [each[0] for each in batches]):
        found = predictions(est.predict(lambda config, given=given: given))
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert est.fit(lambda config: batches)[0]["num_samples"] == 9


class Shifted(Echo):
    def forward(self, x, shift=0):
        return x + shift + self.unused


def test_predict_passes_a_creators_optional_inputs_but_never_its_last_item():
    x, est = torch.ones(3), estimator(model=Shifted())
    assert predictions(est.predict(lambda config: [(x, x * 2, x * 7)])).tolist() == [3] * 3
    assert predictions(est.predict(lambda config: [(x, x * 7)])).tolist() == [1] * 3
    est.fit(lambda config: [(x, x * 2, x * 3)])
    with pytest.raises(DataError, match="trained with 2 inputs"):
        est.predict(lambda config: [(x, x * 2)])
    assert predictions(est.predict(lambda config: [([x, x * 2], None)])).tolist() == [3] * 3


@pytest.mark.parametrize(
    "wrap", [functools.partial(torch.compile, backend="eager"), nn.DataParallel, torch.jit.script]
)
def test_columns_are_joined_for_a_model_inside_a_wrapper(wrap):
    model, frame = nn.Linear(4, 1), pd.DataFrame(DATA["x"])
    with warnings.catch_warnings(action="ignore"):
        shards = estimator(model=wrap(model)).predict(frame, feature_cols=[0, 1, 2, 3])
    expected = model(torch.as_tensor(DATA["x"])).detach()[:, 0]
    np.testing.assert_allclose(predictions(shards), expected, atol=1e-6)
