"""Searches that share a folder: each resumes only its own job, and leaves the others whole."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from orca.automl import AutoEstimator, hp
from orca.automl._folder import SearchFile, saved_searches
from orca.errors import CheckpointError
from orca.learn.pytorch.callbacks import Callback, DriverCallback
from orca.table import TableEncoder, TableNet
from tests.released import parts
from tests.support import ROOT, regression
from tests.table.tables import SMALL, customers

DATA = regression(64)
HELD = regression(32, 1)
FORMATS = ROOT / "tests/formats"
SPACE = {"lr": hp.uniform(0.01, 0.1), "act": hp.choice([nn.Tanh, nn.ReLU])}


def network(config, width=4):
    return nn.Sequential(nn.Linear(4, width), config["act"](), nn.Linear(width, 1))


def run(folder, made=None, **given):
    """Resume a search. Return it, and how many epochs that has trained."""
    usual = {"model": network, "optimizer": "SGD", "loss": "MSELoss", "seed": 0}
    search = AutoEstimator.from_torch(
        **{**usual, **(made or {})}, logs_dir=folder, backend="local", num_workers=1, device="cpu"
    )
    epochs = []
    callbacks = [DriverCallback(epochs.append), *given.pop("callbacks", [])]
    arguments = {"data": DATA, "validation_data": HELD, "n_sampling": 2, "search_space": SPACE}
    search.fit(**{**arguments, **given}, callbacks=callbacks, resume=True)
    return search, len(epochs)


def files_in(folder):
    return {each.name: each.read_bytes() for each in (folder / "search").iterdir()}


def with_noise(data):
    noise = np.random.default_rng(0).normal(0, 10, data["y"].shape)
    return {"x": data["x"], "y": noise.astype(np.float32)}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(folder)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "logs")


class Doubled(nn.Sequential):
    def forward(self, x):
        return 2 * super().forward(x)


# To a checksum of the layers it is the same model.
Doubled.__name__ = "Sequential"
OTHER_JOBS = {
    "data": ({}, {"data": with_noise(DATA)}),
    "validation_data": ({}, {"validation_data": with_noise(HELD)}),
    "model": ({"model": lambda config: network(config, 5)}, {}),
    "optimizer": ({"optimizer": "Adam"}, {}),
    "loss": ({"loss": "L1Loss"}, {}),
    "the data or the code": ({"model": lambda config: Doubled(*network(config))}, {}),
    "config['note']": ({"config": {"note": 1}}, {}),
    "metric": ({}, {"metric": "mae"}),
    "batch_size": ({}, {"batch_size": 8}),
    "search_space['act']": ({}, {"search_space": {**SPACE, "act": hp.choice([nn.Tanh, nn.ELU])}}),
}
QUICK = ("data", "the data or the code")


@pytest.mark.parametrize(
    "part",
    [each if each in QUICK else pytest.param(each, marks=pytest.mark.long) for each in OTHER_JOBS],
)
def test_another_job_begins_anew_beside_the_earlier_one(part, folder, caplog):
    before = files_in(folder)
    made, given = OTHER_JOBS[part]
    _, epochs = run(folder, made, **given)
    assert epochs == 2
    assert f"these differ: {part}" in caplog.text
    after = files_in(folder)
    assert len(after) == 4 and before.items() <= after.items()


def test_each_night_finds_its_own_search_and_seed(tmp_path):
    nights = [{"data": DATA}, {"data": with_noise(DATA)}]
    scores = []
    for seed, night in enumerate(nights):
        search, _ = run(tmp_path, {"seed": seed + 5}, validation_data=0.3, **night)
        scores.append(list(search.get_trials().score))
    assert min(scores[1]) > 10 * max(scores[0])
    before = files_in(tmp_path)
    search, epochs = run(tmp_path, {"seed": None}, validation_data=0.3, **nights[0])
    assert epochs == 0 and list(search.get_trials().score) == scores[0]
    assert files_in(tmp_path) == before


def test_a_finished_search_on_a_data_creator_runs_again_and_an_unfinished_one_goes_on(tmp_path):
    def rows(config, batch_size):
        return TensorDataset(*(torch.from_numpy(DATA[key]) for key in "xy"))

    given = {"data": rows, "validation_data": rows}
    epochs = [run(tmp_path, **given, n_sampling=trials)[1] for trials in (2, 3, 3)]
    assert epochs == [2, 1, 3]


@pytest.mark.long
def test_a_search_on_a_dataframe_resumes_whatever_its_partitions(spark, tmp_path):
    table = spark.range(200).selectExpr(*(f"sin({k} * id) x{k}" for k in range(1, 6)))
    columns = {"feature_cols": ["x1", "x2", "x3", "x4"], "label_cols": "x5"}
    given = {"validation_data": 0.25, **columns}
    tables = (table, table.repartition(3), table.where("x1 < 0.9"))
    epochs = [run(tmp_path, {"seed": None}, data=each, **given)[1] for each in tables]
    assert epochs == [2, 0, 2]


def test_a_search_with_an_encoder_and_classes_resumes(tmp_path):
    made = {"model": TableNet, "optimizer": None, "loss": None, "config": SMALL}
    made |= {"encoder": TableEncoder(), "task": "classification"}
    given = {"data": customers(), "validation_data": 0.3, "label_cols": "churned", "metric": "auc"}
    given["search_space"] = {"lr": SPACE["lr"], "batch_size": hp.choice([16, 64])}
    epochs = [run(tmp_path, made, **given, n_sampling=trials)[1] for trials in (2, 3)]
    assert epochs == [2, 1]


def test_searches_that_overlap_keep_their_own_files(folder):
    (earlier,) = saved_searches(str(folder / "search"))
    checkpoint = earlier.checkpoint()
    files = [SearchFile(earlier.folder, each) for each in (earlier, earlier, None, None)]
    for slot in 7, 8:
        for place, file in enumerate(files):
            file.write({"trials": [place], "best": slot}, slot, {**checkpoint, "epoch": place})
    found = list(saved_searches(earlier.folder))
    assert sorted(each.record["trials"] for each in found) == [[0], [1], [2], [3]]
    assert all([each.checkpoint()["epoch"]] == each.record["trials"] for each in found)
    assert len(files_in(folder)) == 8


def test_no_flipped_bit_goes_unseen(folder):
    file = folder / "search/search-1.json"
    whole = file.read_bytes()
    damaged = [whole[: len(whole) // 2], b"", whole.replace(b'version": 2', b'version": 1')]
    for place in range(len(whole)):
        damaged.append(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    for content in damaged:
        file.write_bytes(content)
        try:
            (saved,) = saved_searches(str(file.parent))
        except CheckpointError:
            continue
        assert saved.record == json.loads(whole)  # Such as a float's seventeenth digit.
    file.write_bytes(whole.replace(b"complete", b"complets"))
    with pytest.raises(CheckpointError, match=r"search-1\.json is damaged"):
        run(folder)


def test_a_sample_from_that_has_changed_is_another_job(tmp_path):
    def space(rate):
        return {"act": nn.Tanh, "lr": hp.sample_from(lambda: hp.choice([rate, 2 * rate]))}

    rates = (0.01, 0.01, 0.03)
    epochs = [run(tmp_path, search_space=space(rate))[1] for rate in rates]
    assert epochs == [2, 0, 2]


class Connects(Callback):
    def before_run(self, runner):
        if "backup" in runner.config["db"]["url"]:
            raise ConnectionError(
                f"{runner.config['db']['url']} refuses {runner.config['api_key']}"
            )


def test_secrets_stay_out_of_the_file_the_table_and_the_log(tmp_path, caplog):
    def searched(secret):
        urls = [f"postgresql://me:{secret}-pw@{host}/db" for host in ("main", "backup")]
        space = {**SPACE, "db": {"url": hp.grid_search(urls)}, "hf_token": f"{secret}-token"}
        made = {"config": {"api_key": f"{secret}-key"}}
        return run(tmp_path, made, search_space=space, n_sampling=1, callbacks=[Connects()])

    search, _ = searched("s3cr3t")
    trials = search.get_trials()
    assert "@backup/db refuses (hidden)" in trials.error[1]
    written = [
        trials.to_json(default_handler=str),
        caplog.text,
        *map(str, files_in(tmp_path).values()),
    ]
    assert not any("s3cr3t" in each for each in written)
    assert search.get_best_config()["hf_token"] == "s3cr3t-token"
    search, epochs = searched("r0tated")
    assert epochs == 0 and "r0tated" in search.get_best_config()["db"]["url"]


def test_the_second_format_of_a_search_still_resumes(tmp_path):
    shutil.copytree(FORMATS / "search-v2", tmp_path / "search")
    stored = json.loads((tmp_path / "search/search-1.json").read_text())["trials"]
    search, epochs = run(tmp_path, n_sampling=3)
    assert epochs == 1
    assert list(search.get_trials().score[:2]) == [each["score"] for each in stored]


@pytest.mark.parametrize("is_same", [True, False])
def test_a_search_of_the_first_format_is_told_by_its_best_score(is_same, tmp_path, caplog):
    shutil.copytree(FORMATS / "release-0.2.0/search", tmp_path / "search")
    data = parts.regression(40)
    made = {"model": lambda config: nn.Linear(4, 1)}
    given = {"epochs": 2, "validation_data": 0.25, "search_space": {"lr": SPACE["lr"]}}
    given["data"] = data if is_same else with_noise(data)
    epochs = [run(tmp_path, made, **given, n_sampling=trials)[1] for trials in (2, 3, 3)]
    assert epochs == [0 if is_same else 4, 2, 0]
    assert bool(re.search(r"scored 1\.06281 and now", caplog.text)) != is_same
