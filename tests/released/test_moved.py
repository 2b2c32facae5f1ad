"""Pickles open whatever private paths of a release they name."""

import pickle

import pytest

import orca
from orca._serving.exported_model import ExportedModel
from orca._training.lightning.results import ResultCollection
from orca.table import Categorical


@pytest.mark.parametrize(
    ("module", "name", "expected"),
    [
        ("orca._encoding.kinds", "Categorical", Categorical),
        ("orca._serving.frozen", "Frozen", ExportedModel),
        ("orca._lightning.logbook", "Logbook", ResultCollection),
        ("orca._trained", "TrainedModel", orca.TrainedModel),
    ],
)
def test_a_class_is_found_under_its_old_path(module, name, expected):
    assert pickle.loads(f"c{module}\n{name}\n.".encode()) is expected
