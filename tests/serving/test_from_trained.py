"""An estimator trains on from an exported model."""

import logging

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import orca
from orca.learn.pytorch import Estimator, TrainingOperator
from orca.table import TableNet
from tests.support import ROOT
from tests.table.tables import SMALL, customers, table_estimator
from tests.table.test_growth import (
    LATER,
    PROBE,
    OneTable,
    Separate,
    predicted,
    regressor,
    sales,
    sequential,
)

pytestmark = pytest.mark.filterwarnings("ignore:Most values", "ignore:In column")

HERE = {"backend": "local", "device": "cpu"}
LINE = pd.DataFrame({"x": np.linspace(-1, 1, 8), "y": np.linspace(-1, 5, 8)})


def sgd(rate):
    return lambda model, config: torch.optim.SGD(model.parameters(), rate)


def exported(estimator, folder, rows=LINE, **columns):
    estimator.fit(rows, **(columns or {"feature_cols": "x", "label_cols": "y"}))
    return orca.load_model(estimator.export(folder))


def test_it_scores_as_the_model_and_keeps_its_classes_columns_and_split(tmp_path):
    rows = customers()
    first = table_estimator(config=SMALL | {"db_password": "hunter2-hunter2"})
    model = exported(first, tmp_path / "a", rows, label_cols="churned", validation_data=0.2)
    answers = model.predict(rows)

    est = Estimator.from_trained(model, seed=5, model_dir=tmp_path / "runs", **HERE)
    assert est.classes == ["no", "yes"]
    assert est.evaluate(rows) == first.evaluate(rows)
    np.testing.assert_array_equal(np.stack(predicted(est, rows)), np.stack(predicted(first, rows)))
    state = est.get_state_dict()
    assert state["optimizers"][0]["state"] == {}
    assert not len(state["split"]["trained"]["hashes"])

    history = est.fit(rows, validation_data=0.2)
    assert history[0]["num_samples"] == first.history[0]["num_samples"]
    assert est.get_state_dict()["split"]["seed"] == first.get_state_dict()["split"]["seed"]
    pd.testing.assert_frame_equal(model.predict(rows), answers)
    again = Estimator.from_trained(est.export(tmp_path / "b"), **HERE)
    assert again.evaluate(rows) == est.evaluate(rows)


def test_training_on_equals_plain_pytorch(tmp_path):
    first = Estimator.from_torch(
        model=nn.Linear(1, 1),
        optimizer=sgd(0.1),
        loss=nn.HuberLoss(delta=0.3),
        preprocess=lambda columns: torch.tensor(columns["x"]).float()[:, None] * 2,
        **HERE,
    )
    model = exported(first, tmp_path)
    est = Estimator.from_trained(model, optimizer=sgd(0.5), **HERE)
    est.fit(LINE)

    plain = first.get_model()
    x, y = torch.tensor(LINE.to_numpy()).float().split(1, 1)
    nn.HuberLoss(delta=0.3)(plain(2 * x), y).backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()
    torch.testing.assert_close(est.get_model().state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("creator", "keywords", "size"),
    [(sequential, {}, 7), (Separate, {}, 5), (Separate, {"model": Separate}, 7)],
)
def test_table_input_grows_by_itself_and_own_embeddings_with_their_creator(
    creator, keywords, size, tmp_path, caplog
):
    first = regressor(creator)
    model = exported(first, tmp_path / "a", sales(), label_cols="y")
    est = Estimator.from_trained(model, optimizer=sgd(0.0), **keywords, **HERE)
    with caplog.at_level(logging.INFO, "orca"):
        est.fit(LATER)
    assert est.encoder.cardinalities == [size, size]
    assert ("to from_trained as model=" in caplog.text) == (size == 5)
    assert model.encoder.cardinalities == [5, 5]
    np.testing.assert_array_equal(predicted(est), predicted(first))
    served = orca.load_model(est.export(tmp_path / "b"))
    pd.testing.assert_frame_equal(served.predict(PROBE), model.predict(PROBE))


def test_a_creator_of_another_model_is_noticed(tmp_path):
    class Doubled(OneTable):
        def forward(self, numbers, categories, seen):
            return 2 * super().forward(numbers, categories, seen)

    model = exported(regressor(OneTable), tmp_path, sales(), label_cols="y")
    with pytest.warns(match="does not predict as"):
        Estimator.from_trained(model, model=Doubled, **HERE)
    with pytest.raises(TypeError, match="takes no task"):
        Estimator.from_trained(model, task="classification")


def test_an_estimator_is_refused_in_the_place_of_its_export():
    with pytest.raises(TypeError, match="Export an estimator first"):
        Estimator.from_trained(regressor(OneTable))


class Operator(TrainingOperator):
    pass


@pytest.mark.parametrize(
    "own",
    [
        {"loss": lambda output, target: (output - target).abs().mean()},
        {"training_operator_cls": Operator},
        {"preprocess_labels": lambda columns: torch.tensor(columns["y"]).float()[:, None] / 2},
    ],
)
def test_code_that_an_export_lacks_is_asked_for(own, tmp_path):
    first = Estimator.from_torch(model=nn.Linear(1, 1), task="regression", **own, **HERE)
    model = exported(first, tmp_path)
    with pytest.raises(ValueError, match=f"its own {next(iter(own))}"):
        Estimator.from_trained(model, **HERE)
    assert Estimator.from_trained(model, **own, **HERE).evaluate(LINE) == first.evaluate(LINE)


def test_a_frozen_norm_stays_frozen_and_another_goes_on_learning(tmp_path):
    frozen = nn.BatchNorm1d(1).requires_grad_(False).eval()
    layers = nn.Sequential(nn.Linear(1, 1), frozen, nn.BatchNorm1d(1, affine=False))
    model = exported(Estimator.from_torch(model=layers, task="regression", **HERE), tmp_path)
    est = Estimator.from_trained(model, **HERE)
    est.fit(LINE)
    assert [int(layer.num_batches_tracked) for layer in est.get_model()[1:]] == [0, 2]


def test_an_export_of_0_2_trains_on_with_label_cols():
    folder = ROOT / "tests/formats/table-regression-v1"
    rows = pd.read_parquet(folder / "rows.parquet")
    with pytest.warns(match="does not say which loss"):
        est = Estimator.from_trained(folder / "export", optimizer=sgd(0.0), **HERE)
    np.testing.assert_allclose(predicted(est, rows), rows["expected"], 1e-5)
    name = next(name for name in rows if pd.api.types.is_string_dtype(rows[name]))
    later = pd.concat([rows, rows.assign(**{name: "brand new"})])
    est.fit(later, label_cols="expected")
    assert "brand new" in est.encoder.vocabulary(name)
    np.testing.assert_allclose(predicted(est, rows), rows["expected"], 1e-5)


@pytest.mark.long
def test_a_lightning_module_goes_on_with_its_own_steps(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)

        def forward(self, x):
            return self.layer(x)

        def training_step(self, batch, index):
            return (self(batch[0]).flatten() - batch[1].flatten()).abs().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    first = Estimator.from_lightning(Module(), **HERE)
    est = Estimator.from_trained(exported(first, tmp_path), **HERE)
    for each in (first, est):
        each.fit(LINE)
    torch.testing.assert_close(est.get_model().state_dict(), first.get_model().state_dict())
    with pytest.raises(ValueError, match=r"'lr'.* would have no effect"):
        Estimator.from_trained(tmp_path, config={"lr": 1e-4}, **HERE)


def test_a_setting_of_the_module_needs_its_creator(tmp_path):
    model = exported(table_estimator(), tmp_path, customers(), label_cols="churned")
    with pytest.raises(ValueError, match=r"'dropout'.* pass its creator as model="):
        Estimator.from_trained(model, config={"dropout": 0.4}, **HERE)
    est = Estimator.from_trained(model, model=TableNet, config={"dropout": 0.4}, **HERE)
    assert est.get_model().dropout.p == 0.4


def test_the_calibration_and_the_threshold_carry_over(tmp_path):
    rows = customers()
    first = table_estimator()
    first.fit(rows, label_cols="churned")
    first.calibrate(customers(seed=1))
    first.threshold = 0.2
    est = Estimator.from_trained(first.export(tmp_path), **HERE)
    assert est.threshold == 0.2
    found, expected = (each.predict(rows).concat_to_pdf() for each in (est, first))
    pd.testing.assert_frame_equal(found, expected)
