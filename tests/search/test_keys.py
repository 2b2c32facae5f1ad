"""A search refuses a key that nothing reads, and no key that anything may read."""

import copy
import json
import pickle
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from orca._workers.jobs.reads import Rehearse, WatchedRecipe
from orca._workers.worker import Worker
from orca.automl import AutoEstimator, hp
from orca.automl._space import Space
from orca.automl._unread import UnreadKeys
from orca.learn.pytorch.callbacks import Callback
from orca.table import TableEncoder, TableNet
from tests.support import estimator, regression
from tests.table.tables import customers

DATA = regression(32)
TWO = hp.choice([2, 3])


def left_after_rehearsals(read, space):
    """Check a space in this process, with a creator that calls ``read(config)``."""

    def model(config):
        layer = nn.Linear(4, 1)
        layer.kept = read(config)
        return layer

    def rehearse(config, paths):
        state = estimator(model=model, config=config)._driver.state
        job = Rehearse(WatchedRecipe.of(state.recipe, paths), state.settings)
        try:
            return job.run(Worker(print), None)
        except TypeError:
            return None

    unread = UnreadKeys(Space(space), [], [model], reads_later=False)
    unread.check_creators(rehearse)
    return unread.paths


@pytest.mark.parametrize(
    "read",
    [
        lambda config: config.get("net", {}).pop("depth"),
        lambda config: SimpleNamespace(**config["net"]),
        lambda config: dict(config)["net"].copy()["depth"],
        lambda config: {**copy.deepcopy(config)["net"]},
        lambda config: ({"depth": 1} | config["net"])["depth"],
        lambda config: list(config["net"].values()),
        lambda config: json.dumps(config),
        lambda config: pickle.dumps(config),
        lambda config: 2 * dict.get(config["net"], "depth"),  # As compiled code reads a dict.
    ],
)
def test_each_way_of_reading_counts(read):
    assert left_after_rehearsals(read, {"net": {"depth": TWO}}) == []


def rare(config):
    values = [config[key] for key in "abcdef"]
    return config["extra"] if values == [2, 3, 2, 3, 3, 4] else None


@pytest.mark.variants
@pytest.mark.parametrize(
    ("read", "space"),
    [
        (
            lambda config: config["kind"] == "c" and config["extra"],
            {"kind": hp.choice(list("abcd")), "extra": TWO},
        ),
        (
            lambda config: config["p"] > 0.99 and config["extra"],
            {"p": hp.uniform(0, 1), "extra": TWO},
        ),
        (
            lambda config: [config[f"width{layer}"] for layer in range(config["depth"])],
            {"depth": hp.randint(1, 4), "width0": TWO, "width1": TWO, "width2": TWO},
        ),
        (
            lambda config: dict(config[config["kind"]]),
            {"kind": hp.choice(["cnn", "rnn"]), "cnn": {"size": TWO}, "rnn": {"size": TWO}},
        ),
        (rare, {**dict.fromkeys("abcdef", hp.choice([2, 3, 4])), "extra": TWO}),
        (
            lambda config: config["width"],
            {"depth": TWO, "width": hp.sample_from(lambda spec: 2 * spec.config.depth)},
        ),
        (lambda config: None, {"fixed": 1, "only": hp.choice([1])}),
    ],
    ids=["choice", "range", "numbered", "by kind", "rare", "sample_from", "not searched"],
)
def test_a_key_that_only_some_configs_read_is_accepted(read, space):
    assert left_after_rehearsals(read, space) == []


@pytest.mark.variants
@pytest.mark.parametrize(
    ("read", "space", "message"),
    [
        (lambda c: c.get("width"), {"widht": TWO}, "'widht', which.*Did you mean 'width'"),
        (lambda c: c["net"]["a"], {"net": {"a": TWO, "b": TWO}}, "has 'net.b', which"),
        (lambda c: c["net"][0]["a"], {"net": [{"a": TWO}, {"a": TWO}]}, "has 'net.1.a', which"),
        (lambda c: c.get("depth"), {"net": {"depth": TWO}}, "has 'net.depth', which"),
        (lambda c: copy.deepcopy(c).copy()["a"], {"a": TWO, "b": TWO}, "has 'b', which"),
        (lambda c: c["kind"] == "b" and c["extra"], {"kind": "a", "extra": TWO}, "'extra'"),
        (lambda c: None, {"a": hp.sample_from(random.random)}, "has 'a', which"),
        (lambda c: None, {"a": hp.sample_from(lambda: TWO)}, "has 'a', which"),
    ],
)
def test_a_key_that_no_config_reads_is_refused(read, space, message):
    with pytest.raises(ValueError, match=message):
        left_after_rehearsals(read, space)


def test_a_model_that_keeps_the_config_is_left_to_a_trial():
    assert left_after_rehearsals(lambda config: config, {"unnamed": TWO}) == [("unnamed",)]


def search(**options):
    usual = {"optimizer": "SGD", "loss": "MSELoss", "backend": "local", "seed": 0}
    return AutoEstimator.from_torch(**{**usual, "num_workers": 1, **options})


def test_the_refusal_comes_before_any_trial():
    found = search(
        model=TableNet, optimizer=None, loss=None, encoder=TableEncoder(), task="classification"
    )
    space = {"hidden": TWO, "width": TWO, "lr": hp.uniform(0.001, 0.01), "batch_size": TWO}
    with pytest.raises(ValueError, match="has 'hidden', which"):
        found.fit(customers(), 1, 0.3, n_sampling=9, search_space=space, label_cols="churned")
    assert found.get_trials().empty


class Lazy(nn.Linear):
    def __init__(self, config):
        super().__init__(4, 1)
        self.config = config

    def forward(self, x):
        return super().forward(x) / self.config["elacs"[::-1]]


class OnPlateau(Callback):
    def after_train_epoch(self, runner):
        if runner.epochs > 100:
            runner.optimizer.param_groups[0]["lr"] /= runner.config["factor"]


class Shifted(Dataset):
    def __init__(self, config, batch_size):
        self.config = config

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.ones(4) * self.config["tfihs"[::-1]], torch.ones(1)


def loader(config, batch_size):
    return DataLoader(Shifted(config, batch_size), batch_size, num_workers=1)


def test_keys_that_are_read_in_training_are_told_from_those_that_are_not():
    found = search(model=Lazy, workers_per_trial=2, num_workers=2)
    space = {"scale": TWO, "factor": TWO, "shift": TWO, "misspelt": TWO}
    given = {"n_sampling": 3, "search_space": space, "callbacks": OnPlateau()}
    with pytest.raises(ValueError, match="has 'misspelt', which"):
        found.fit(loader, 1, loader, **given)
    assert len(found.get_trials()) == 1
    del space["misspelt"]
    found.fit(loader, 1, loader, **given)
    assert list(found.get_trials().state) == ["complete"] * 3
