"""The ensembles, models of events and sharded models of a release give what they gave then."""

import functools
import shutil

import pytest

import orca
from tests.released.models import MODELS, estimator_of
from tests.released.recordings import assert_matches, formats_of, read_entry, releases_with

TOLERANCE = 1e-4
recorded = functools.partial(read_entry, "models.json")


@pytest.fixture(params=releases_with("models.json"))
def release(request):
    return request.param


@pytest.mark.parametrize("name", MODELS)
def test_an_export_answers_the_same(release, name, tmp_path):
    shutil.unpack_archive(formats_of(release) / f"export-{name}.zip", tmp_path)
    model = orca.load_model(tmp_path)
    assert_matches(MODELS[name].answer(model), recorded(release, name), TOLERANCE)


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_answers_the_same_and_trains_on(release, name, tmp_path):
    with MODELS[name].make(tmp_path) as model:
        estimator = estimator_of(model)
        estimator.load(formats_of(release) / f"{name}.ckpt")
        assert_matches(MODELS[name].answer(model), recorded(release, name), TOLERANCE)
        assert MODELS[name].fit(model)[0]["epoch"] == 3 + (name == "ensemble")
