"""Models with several outputs, and losses that are reported in parts."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional

from orca.errors import DataError
from orca.learn.metrics import AUC, MAE, Accuracy, OnAllRows
from tests.support import (
    assert_same_weights,
    estimator,
    in_batches,
    mlp,
    regression,
    train_plainly,
)

WEIGHTS = torch.tensor([1.0, 5.0, 0.5])
LOSSES = {
    "churn": nn.BCEWithLogitsLoss(),
    "spend": nn.MSELoss,
    "plan": nn.CrossEntropyLoss(WEIGHTS),
}


class ThreeHeads(nn.Module):
    def __init__(self, config=None):
        super().__init__()
        self.net = mlp(outputs=5)

    def forward(self, x):
        out = self.net(x)
        return {"spend": out[:, :1], "plan": out[:, 2:], "churn": out[:, 1]}


def table(rows=48):
    x = regression(rows)["x"]
    data = {"x": x, "plan": x[:, :3].argmax(1), "churn": x[:, 0] > 0, "spend": x[:, 1] * 3}
    return data, pd.DataFrame({**data, "x": list(x)})


def parts(output, plan, churn, spend):
    return {
        "churn": functional.binary_cross_entropy_with_logits(output["churn"], churn.float()),
        "spend": functional.mse_loss(output["spend"][:, 0], spend),
        "plan": functional.cross_entropy(output["plan"], plan, WEIGHTS),
    }


@pytest.mark.parametrize("labels", [None, ["plan", "spend", "churn"]])
def test_the_sum_is_trained_and_each_head_is_reported_and_measured(workers, labels):
    data, frame = table()
    metrics = [AUC(output="churn"), MAE(output="spend"), Accuracy(output="plan")]
    metrics.append(OnAllRows(sk.r2_score, output="spend"))
    with estimator(workers, model=ThreeHeads, loss=LOSSES, metrics=metrics) as est:
        batches = in_batches(data, 12)
        wanted, _ = train_plainly(est.get_model(), batches, lambda *a: sum(parts(*a).values()))
        columns = {"feature_cols": "x", "label_cols": labels, "validation_data": frame}
        (stats,) = est.fit(frame, 1, 12 // workers, shuffle=False, **columns)
        assert_same_weights(est.get_model(), wanted)
    x, *targets = map(torch.as_tensor, data.values())
    with torch.no_grad():
        losses = parts(output := wanted(x), *targets)
    expected = {f"val_{name}_loss": each.item() for name, each in losses.items()} | {
        "val_loss": sum(losses.values()).item(),
        "train_loss": sum(stats[f"train_{name}_loss"] for name in LOSSES),
        "val_churn_auc": sk.roc_auc_score(data["churn"], output["churn"]),
        "val_spend_mae": sk.mean_absolute_error(data["spend"], output["spend"]),
        "val_spend_r2_score": sk.r2_score(data["spend"], output["spend"]),
        "val_plan_accuracy": sk.accuracy_score(data["plan"], output["plan"].argmax(1)),
    }
    assert {key: stats[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_accumulation_is_exact_unless_the_heads_count_differently_which_it_says():
    data, frame = table()
    plain = {**LOSSES, "plan": nn.CrossEntropyLoss()}
    whole = estimator(model=ThreeHeads, loss=plain)
    halves = estimator(model=ThreeHeads, loss=plain, accumulate_steps=2)
    whole.fit(frame, 1, 20, feature_cols="x", shuffle=False)
    shards = {"x": data.pop("x"), "y": data}
    halves.fit(shards, 1, 10, shuffle=False)
    assert_same_weights(whole.get_model(), halves.get_model())
    with pytest.warns(UserWarning, match="means over different things"):
        estimator(model=ThreeHeads, loss=LOSSES, accumulate_steps=2).fit(shards, 1, 10)


def test_any_loss_may_return_its_parts(workers):
    def loss(output, target):
        error, size = (output - target).square().mean(), output.abs().mean()
        return {"loss": error + size / 10, "error": error, "size": size}

    with estimator(workers, loss=loss) as est:
        (stats,) = est.fit(data := regression(30), 1, 4, validation_data=data)
        outputs = est.get_model()(torch.as_tensor(data["x"])).detach().numpy()
    assert stats["train_loss"] == pytest.approx(stats["train_error"] + stats["train_size"] / 10)
    assert stats["val_size"] == pytest.approx(np.abs(outputs).mean())


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({"loss": {"chrun": nn.MSELoss()}}, ["churn"], "head 'chrun'.*Did you mean 'churn'"),
        ({"loss": {"spent": nn.MSELoss()}}, ["spent"], "output 'spent'.*Did you mean 'spend'"),
        ({"metrics": AUC(output="chrun")}, None, "output 'chrun'.*Did you mean 'churn'"),
        (
            {"metrics": AUC(output="churn"), "loss": {"spend": nn.MSELoss()}},
            ["spend", "plan"],
            "needs a label called 'churn'",
        ),
    ],
)
def test_an_unknown_head_is_refused_before_training(options, labels, message):
    frame, est = (
        table()[1].assign(spent=1.0),
        estimator(**{"model": ThreeHeads, "loss": LOSSES} | options),
    )
    with pytest.raises(DataError, match=message):
        est.fit(frame, feature_cols="x", label_cols=labels, validation_data=frame)
    assert est.get_state_dict()["global_step"] == 0
