"""The checkpoints and pickles that a release wrote still open, and go on as they would have."""

import pickle
import shutil
import sys

import pytest
import torch

from orca.learn.pytorch import AverageMeter, AverageMeterCollection, TrainingOperator
from orca.learn.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from tests.released import runs, stored
from tests.released.recordings import (
    RECORDING_TORCH,
    assert_matches,
    formats_of,
    read,
    tolerance_for,
)

RANKS = list(stored.STOPS)


@pytest.fixture
def memory():
    with stored.folder() as filesystem:
        yield filesystem


def unpickled(release, name):
    return pickle.loads((formats_of(release) / f"{name}.pickle").read_bytes())


def assert_as_recorded(found, release, name):
    assert_matches(found, read(release, "outcomes")[name], tolerance_for(release))


@pytest.mark.filterwarnings("error:.*starts from its beginning")
@pytest.mark.parametrize("ranks", RANKS)
def test_a_checkpoint_from_the_middle_of_an_epoch_resumes(release, ranks, memory, tmp_path):
    name = f"mid-epoch-{ranks}"
    path = shutil.copy(formats_of(release) / f"{name}.ckpt", tmp_path / "checkpoint-000001.ckpt")
    saved = torch.load(path, weights_only=True)
    if saved.get("run") and torch.__version__ < RECORDING_TORCH:
        saved["run"]["structure"] = {}  # An older torch describes its layers otherwise.
        torch.save(saved, path)
    for epoch in (2, 3):  # The best two when it was taken. The fifth is to displace the third.
        memory.pipe(f"{stored.FOLDER}/best/epoch={epoch}.ckpt", b"written earlier")
    found = stored.watched_fit(memory, ranks, tmp_path)
    assert_as_recorded(found, release, name)
    # Training from the start would give the same result, and write the earlier steps too.
    written = stored.names_in(memory, "steps")
    steps = [int(each[len("iter=") : -len(".ckpt")]) for each in written if each != "last.ckpt"]
    assert min(steps) == stored.STOPS[ranks] + 1


@pytest.mark.cluster
def test_a_raysgd_checkpoint_goes_on_from_its_place_in_the_data(release):
    trainer = runs.raysgd_trainer(2)
    try:
        trainer.load(formats_of(release) / "raysgd.ckpt")
        assert_as_recorded(stored.train_on(trainer), release, "raysgd")
    finally:
        trainer.shutdown()


def test_pickled_subclasses_of_the_operator_and_of_callbacks_train(release):
    python = read(release, "outcomes")["python"]
    if sys.version_info[:2] != python:
        pytest.skip(f"the pickle holds bytecode of Python {python[0]}.{python[1]}")
    classes = unpickled(release, "subclasses")
    assert issubclass(classes["operator"], TrainingOperator)
    assert issubclass(classes["stopper"], EarlyStopping)
    assert isinstance(classes["callback"], Callback)
    assert_as_recorded(stored.use_classes(classes), release, "subclasses")


def test_pickled_callbacks_that_have_seen_a_fit_serve_another(release, memory):
    stopper, saver = unpickled(release, "callbacks")
    assert type(stopper) is EarlyStopping and type(saver) is ModelCheckpoint
    assert (stopper.monitor, stopper.patience, stopper.min_delta) == ("score", 2, 0.125)
    assert (saver.filepath, saver.keep) == (f"{stored.FOLDER}/best/{{epoch}}", 2)
    assert_as_recorded(stored.use_callbacks(memory, [stopper, saver]), release, "callbacks")


def test_pickled_metrics_keep_their_totals_and_take_more(release):
    by_name = unpickled(release, "metrics")
    assert list(map(type, by_name.values())) == list(map(type, stored.new_metrics().values()))
    assert_as_recorded(stored.use_metrics(by_name), release, "metrics")


def test_pickled_meters_keep_their_sums_and_take_more(release):
    meter, collection = unpickled(release, "meters")
    assert type(meter) is AverageMeter and type(collection) is AverageMeterCollection
    assert (meter.val, meter.sum, meter.count, meter.avg) == (5, 8, 4, 2)
    meter.update(8, 4)
    assert meter.avg == 5
    collection.update({"loss": 4.0, "new": 1.0}, 2)
    assert collection.summary() == {
        **{"batch_count": 2, "num_samples": 8, "note": "first"},
        **{"loss": 2.5, "last_loss": 4.0, "new": 1.0, "last_new": 1.0},
    }


def test_a_pickled_history_is_what_fit_returns(release):
    history, recorded = unpickled(release, "history"), read(release, "outcomes")["history"]
    with runs.estimator(1) as est:
        assert type(history) is type(est.fit({"x": torch.zeros(1, 4), "y": torch.zeros(1)}))
    assert history == recorded
    assert history.to_pandas().to_dict("records") == recorded
