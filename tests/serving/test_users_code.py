"""What an export makes of code as users lay it out, and of what that code refers to."""

import functools
import importlib
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import orca
from orca.errors import CheckpointError
from orca.learn.pytorch import TrainingOperator
from tests.support import ROOT, estimator, predictions, regression

DATA = regression(32)


def served(est, folder, **options):
    model = orca.load_model(est.export(folder, **options))
    return model.predict([{"x": row} for row in DATA["x"]])["prediction"].to_numpy()


def content(folder):
    return b"".join(each.read_bytes() for each in folder.glob("*.pt"))


def test_two_functions_use_different_parts_of_a_module(tmp_path, monkeypatch):
    for name in ("my_network.py", "my_helpers.py"):
        shutil.copy(ROOT / "tests/serving/programs" / name, tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    network = importlib.import_module("my_network")
    est = estimator(model=network.Net(network.Block(4, 1)))
    est.fit(DATA)
    np.testing.assert_allclose(served(est, tmp_path / "m"), predictions(est.predict(DATA)), 1e-5)
    assert b"private" not in content(tmp_path / "m")
    del sys.modules["my_network"], sys.modules["my_helpers"]


def test_neither_training_rows_nor_the_example_get_in_unsaid(tmp_path):
    splits = {"train": pd.DataFrame({"name": ["private"] * 4})}

    class Keeps(nn.Linear):
        def __init__(self, config):
            super().__init__(len(splits["train"]), 1)

        @functools.cached_property
        def scale(self):
            return 2

        def forward(self, x):
            self.last = x
            return super().forward(x) * self.scale

    est = estimator(model=Keeps)
    est.fit(DATA)
    found = served(est, tmp_path, example={"x": DATA["x"][0]})
    np.testing.assert_allclose(found, predictions(est.predict(DATA)), 1e-5)
    assert b"private" not in content(tmp_path) and DATA["x"][0].tobytes() not in content(tmp_path)


def test_the_configs_rows_are_stored_only_if_predicting_reads_them(tmp_path):
    class Shifts(nn.Linear):
        def __init__(self, config):
            super().__init__(4, 1)
            self.config = config

        def forward(self, x):
            return super().forward(x) + self.config["shifts"]["by"].sum()

    splits = {"train": pd.DataFrame({"name": ["private"] * 4}), "x": np.ones((999, 4)), "n": 4}
    config = {"splits": splits, "shifts": pd.DataFrame({"by": [1.0, 2.0]}), "weights": np.ones(2)}
    est = estimator(model=Shifts, config=config)
    est.fit(DATA)
    with pytest.warns(UserWarning, match=r"holds a table with 2 rows of \['by'\]"):
        found = served(est, tmp_path)
    np.testing.assert_allclose(found, predictions(est.predict(DATA)), 1e-5)
    assert b"private" not in content(tmp_path) and len(splits["train"]) == 4
    stored = orca.load_model(tmp_path).config
    assert stored["splits"] == {"train": None, "x": None, "n": 4}
    assert stored["weights"].tolist() == [1, 1]


def test_an_operators_state_that_no_snapshot_holds_is_warned_of():
    class Averaged(TrainingOperator):
        def setup(self, config):
            self.average, self.same = torch.optim.swa_utils.AveragedModel(self.model), self.model

        def train_batch(self, batch, batch_info):
            self.average.update_parameters(self.model)
            return super().train_batch(batch, batch_info)

        def predict_batch(self, batch):
            return self.average(*batch) + self.same(*batch)

    with pytest.warns(UserWarning, match="state_dict") as said:
        estimator(training_operator_cls=Averaged).fit(DATA, batch_size=8)
    assert ["'average'" in str(each.message) for each in said] == [True]


def test_onnx_of_a_branch_on_a_length_is_not_kept(tmp_path):
    pytest.importorskip("onnxscript")

    class Truncates(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids[:, :16] if ids.size(1) > 16 else ids).sum(1)

    def padded(batch):
        return torch.ones(len(batch["text"]), max(map(len, batch["text"])) % 5 + 3, dtype=int)

    est = estimator(model=Truncates(2, 1), preprocess=padded)
    est.fit(pd.DataFrame({"text": ["a b"], "y": [1.0]}), feature_cols="text", label_cols="y")
    with pytest.raises(CheckpointError, match=r"shape \(1, 40\)"):
        est.export(tmp_path / "model.onnx", "onnx")
