"""TableNet's output has the scale in which its loss reads its own labels."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score
from torch import nn
from torch.nn import functional

import orca
from orca.errors import DataError, WorkerError
from orca.table import TableEncoder, TableNet
from tests.support import ROOT, assert_same_weights
from tests.table.tables import SMALL, as_frame, table_estimator

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SIZES = np.random.default_rng(0).uniform(1, 5, 1000)
PRICES = pd.DataFrame({"size": SIZES, "price": 100_000 * SIZES})
LOGS = PRICES.assign(price=np.log(PRICES.price))


def regressor(**options):
    return table_estimator(task="regression", **options)


def fitted(rows, label="price", **options):
    est = regressor(**options)
    est.fit(rows, 4, label_cols=label)
    return est


def predicted(est, rows):
    return as_frame(est.predict(rows)).prediction.to_numpy("f8")


def test_a_reused_encoder_trains_the_model_that_a_new_one_does():
    reused = fitted(LOGS, encoder=fitted(PRICES).encoder)
    assert_same_weights(reused.get_model(), fitted(LOGS).get_model(), tolerance=0)
    assert r2_score(LOGS.price, predicted(reused, LOGS)) > 0.95


def test_an_instance_that_was_built_for_other_labels_takes_those_of_its_fit():
    encoder = TableEncoder().fit(PRICES, label_cols="price")
    est = fitted(LOGS, encoder=encoder, model=TableNet({"encoder": encoder, **SMALL}))
    assert r2_score(LOGS.price, predicted(est, LOGS)) > 0.95


def test_weights_bring_their_scale_to_an_encoder_that_saw_other_labels(tmp_path):
    est = fitted(PRICES)
    torch.save(est.get_model().state_dict(), tmp_path / "bare")
    other = regressor(encoder=TableEncoder().fit(LOGS, label_cols="price"))
    other.load(tmp_path / "bare")
    np.testing.assert_array_equal(predicted(other, PRICES), predicted(est, PRICES))


def test_a_second_fit_keeps_the_scale_for_like_labels_and_takes_that_of_others():
    est = fitted(PRICES)
    est.fit(PRICES[PRICES["size"] < 2], max_steps=1)
    est.fit(PRICES[:1])
    assert r2_score(PRICES.price, predicted(est, PRICES)) > 0.9
    est.fit(LOGS, 4)
    assert r2_score(LOGS.price, predicted(est, LOGS)) > 0.95
    est.fit(LOGS.assign(rooms=3 * SIZES + 20), 4, label_cols="rooms")
    assert r2_score(3 * SIZES + 20, predicted(est, LOGS)) > 0.95


def tweedie(output, target):
    return (2 * target * (-output / 2).exp() + 2 * (output / 2).exp()).mean()


def log_error(output, target):
    return functional.mse_loss(output.log1p(), target.log1p())


def pinball(output, target):
    return (target - output).abs().mean() / 2


@pytest.mark.parametrize("mean", [0.5, 300])
@pytest.mark.parametrize(
    ("loss", "to_rate"),
    [
        (nn.PoissonNLLLoss(), np.exp),
        (lambda output, target: functional.poisson_nll_loss(output, target), np.exp),
        (tweedie, np.exp),
        (nn.PoissonNLLLoss(log_input=False), np.asarray),
        (lambda output, target: functional.mse_loss(output, target / 1000), lambda x: x * 1000),
    ],
)
def test_tablenet_learns_a_rate_however_the_loss_reads_its_output(loss, to_rate, mean):
    rates = mean * np.exp(0.5 * (SIZES - 3))
    rows = PRICES.assign(price=np.random.default_rng(1).poisson(rates))
    found = to_rate(predicted(fitted(rows, loss=loss), rows))
    assert np.abs(found / rates - 1).mean() < 0.25


@pytest.mark.parametrize("loss", [log_error, pinball, nn.HuberLoss()])
def test_a_loss_in_the_labels_units_gives_predictions_in_those(loss):
    assert r2_score(PRICES.price, predicted(fitted(PRICES, loss=loss), PRICES)) > 0.9


def test_an_export_and_a_checkpoint_keep_an_output_that_must_be_positive(tmp_path):
    loss = nn.PoissonNLLLoss(log_input=False)
    rows = PRICES.assign(price=(SIZES > 4) * 3)
    est = fitted(rows, loss=loss)
    expected = predicted(est, rows)
    assert expected.min() > 0
    loaded = regressor(loss=loss)
    loaded.load(est.save(tmp_path / "file"))
    np.testing.assert_array_equal(predicted(loaded, rows), expected)
    served = orca.load_model(est.export(tmp_path / "model")).predict(rows).prediction
    np.testing.assert_allclose(served, expected, 1e-4)


def test_logits_for_several_labels_are_not_scaled_to_them():
    rows = PRICES[["size"]].assign(large=(SIZES > 4.8) * 1.0, small=(SIZES < 3) * 1.0)
    est = regressor(loss=nn.BCEWithLogitsLoss())
    assert est.fit(rows, 6, label_cols=["large", "small"])[-1]["train_loss"] < 0.08


def test_a_loss_that_takes_log_probabilities_is_refused():
    with pytest.raises((ValueError, WorkerError), match=r"NLLLoss takes.*TableNet gives logits"):
        table_estimator(loss=nn.NLLLoss()).fit(PRICES.assign(price=SIZES > 3), label_cols="price")


def test_labels_that_float32_would_ruin_are_refused_by_all_their_rows():
    with pytest.raises(DataError, match="'price' as float32, which rounds them"):
        fitted(PRICES.assign(price=1.7e9 + SIZES))
    close_at_first = np.concatenate([1.7e9 + np.arange(5000) / 7, np.linspace(0, 1e9, 100)])
    rows = pd.DataFrame({"size": np.linspace(0, 1, 5100), "price": close_at_first})
    assert regressor().fit(rows, label_cols="price", max_steps=1)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_regression_scores_as_it_did(version):
    folder = ROOT / f"tests/formats/table-regression-v{version}"
    rows = pd.read_parquet(folder / "rows.parquet")
    expected = rows.pop("expected")
    est = regressor()
    est.load(folder / "model.ckpt")
    bare = regressor(encoder=est.encoder)
    bare.load(folder / "weights.pt")
    served = orca.load_model(folder / "export")
    for found in predicted(est, rows), predicted(bare, rows), served.predict(rows).prediction:
        np.testing.assert_allclose(found, expected, 1e-5)
    est.get_model().load_state_dict(served.module.state_dict())
    est.fit(rows[rows["size"] < 2], max_steps=1)
    np.testing.assert_allclose(predicted(est, rows), expected, atol=expected.std() / 2)
