"""The table models, exports and searches that a release wrote give what they gave then."""

import functools
import json
import pickle
import shutil
import sys

import pytest

import orca
from orca.errors import CheckpointError
from orca.learn.pytorch.callbacks import Callback
from tests.released import products
from tests.released.recordings import assert_matches, formats_of, read_entry, releases_with

TOLERANCE = 1e-5
recorded = functools.partial(read_entry, "products.json")


@pytest.fixture(params=releases_with("products.json"))
def release(request):
    return request.param


@pytest.mark.parametrize("task", products.LABELS)
def test_a_checkpoint_with_an_encoder_predicts_the_same(release, task):
    estimator = products.table_estimator(task)
    estimator.load(formats_of(release) / f"{task}.ckpt")
    found = products.outputs(estimator.predict(products.requests()).concat_to_pdf())
    assert_matches(found, recorded(release, task)["outputs"], TOLERANCE)
    assert list(estimator.history) == recorded(release, task)["history"]


@pytest.mark.parametrize("task", products.LABELS)
@pytest.mark.parametrize("resume", [False, True], ids=["load", "resume"])
def test_a_checkpoint_goes_on_holding_out_its_own_rows(release, task, resume, tmp_path):
    """At a rate that changes no weight, the same rows give the same validation loss."""
    path = shutil.copy(formats_of(release) / f"{task}.ckpt", tmp_path / "checkpoint-000002.ckpt")
    estimator = products.table_estimator(task, model_dir=tmp_path)
    if not resume:
        estimator.load(path)
    epochs = 3 if resume else 1
    last = products.fit_table(estimator, task, epochs, resume=resume, callbacks=Still())[-1]
    before = recorded(release, task)["history"][-1]
    assert last["epoch"] == 3
    assert last["num_samples"] == before["num_samples"]
    assert last["val_loss"] == pytest.approx(before["val_loss"], TOLERANCE)


class Still(Callback):
    def before_train_iter(self, runner):
        for group in runner.optimizer.param_groups:
            group["lr"] = 0.0


def test_a_pickled_encoder_encodes_the_same(release):
    encoder = pickle.loads((formats_of(release) / "encoder.pickle").read_bytes())
    encoded = encoder.transform(products.requests())
    found = {name: [each.tolist() for each in encoded[name]] for name in encoded}
    assert_matches(found, recorded(release, "encoder"), TOLERANCE)


@pytest.mark.parametrize("name", ["export-regression", "export-classification", "export-own-class"])
def test_an_export_predicts_the_same(release, name):
    folder = formats_of(release) / name
    python = json.loads((folder / "orca-model.json").read_text())["python"]
    if python not in (None, "{}.{}".format(*sys.version_info)):
        with pytest.raises(CheckpointError, match=f"Python {python}"):
            orca.load_model(folder)
        return
    found = products.outputs(orca.load_model(folder).predict(products.requests()))
    assert_matches(found, recorded(release, name), TOLERANCE)


def test_a_search_keeps_its_trials_and_runs_more(release, tmp_path):
    shutil.copytree(formats_of(release) / "search", tmp_path / "search")
    search = products.searched(tmp_path, trials=3, resume=True)
    trials = search.get_trials()
    assert list(trials["state"]) == ["complete"] * 3
    assert trials[["lr", "score"]][:2].to_dict("list") == recorded(release, "search")
    assert search.get_best_estimator().history[-1]["val_loss"] == trials["score"].min()
