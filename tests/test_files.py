"""Paths mean what they say, and what a killed process left is removed by the next."""

import os
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

from orca._arrow.transport.staging import staging_folder
from orca._runtime import files, leftovers
from tests.support import estimator, noisy_mlp, predictions, regression


@pytest.mark.parametrize("relative", [False, True])
def test_a_local_path_with_two_colons_names_its_own_file(tmp_path, monkeypatch, relative):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sales").write_text("notes")
    path = "sales::emea.ckpt" if relative else tmp_path / "sales::emea.ckpt"
    estimator().load(estimator().save(path))
    assert sorted(os.listdir(tmp_path)) == ["sales", "sales::emea.ckpt"]
    assert (tmp_path / "sales").read_text() == "notes"


@pytest.mark.parametrize("url", ["memory://sales::emea.ckpt", "file:///tmp/sales::emea.ckpt"])
def test_a_url_with_two_colons_in_its_path_is_refused(url):
    with pytest.raises(ValueError, match="without '::'"):
        estimator().save(url)


def test_a_chain_of_file_systems_is_still_a_url():
    assert files.normalise("simplecache::s3://bucket/m") == "simplecache::s3://bucket/m"


def test_dbfs_goes_through_its_mount(monkeypatch):
    monkeypatch.setattr(os.path, "isdir", lambda path: path in ("/dbfs", "/Volumes"))
    assert files.normalise("dbfs:/models/m") == "/dbfs/models/m"
    for path in ("dbfs:/Volumes/c/s/v", "/Volumes/c/s/v"):
        assert files.normalise(path) == "/Volumes/c/s/v"


def test_dbfs_without_its_mount_is_refused(monkeypatch):
    monkeypatch.setattr(os.path, "isdir", lambda path: False)
    with pytest.raises(ValueError, match="needs the mount /dbfs"):
        estimator(model_dir="dbfs:/models/m")


def name_from_a_dead_process():
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        pass
    return leftovers.new_name().replace(f"-{os.getpid()}-", f"-{process.pid}-")


def name_from_another_machine():
    return "orca-" + "0" * 12 + leftovers.new_name()[len("orca-") + 12 :]


def test_a_save_removes_the_drafts_of_dead_processes_and_no_others(tmp_path):
    left = [name_from_a_dead_process(), name_from_another_machine()]
    in_use = [leftovers.new_name(), name_from_another_machine(), "notes"]
    for name in left + in_use:
        (tmp_path / f".{name}.tmp").write_bytes(b"half")
    two_days_ago = time.time() - 2 * 24 * 3600
    for name in left[1], "notes":
        os.utime(tmp_path / f".{name}.tmp", (two_days_ago, two_days_ago))
    estimator().save(tmp_path / "model.ckpt")
    assert set(os.listdir(tmp_path)) == {"model.ckpt", *(f".{name}.tmp" for name in in_use)}


@pytest.mark.parametrize("store", ["local", "s3"])
def test_a_job_removes_the_staged_rows_of_a_dead_driver_and_no_others(tmp_path, request, store):
    parent = str(tmp_path) if store == "local" else request.getfixturevalue("s3") + "/staging"
    filesystem, path = files.locate(parent)
    kept = [leftovers.new_name(), name_from_another_machine(), "orca-results"]
    for name in (*kept, name_from_a_dead_process()):
        filesystem.makedirs(f"{path}/{name}/0", exist_ok=True)
        filesystem.pipe_file(f"{path}/{name}/0/rows.parquet", b"rows")
    with staging_folder(parent, workers=1):
        pass
    filesystem.invalidate_cache()
    assert {each.split("/")[-3] for each in filesystem.find(path)} == set(kept)


@pytest.mark.parametrize("store", ["local", "s3"])
def test_a_write_that_must_not_replace_leaves_the_file(tmp_path, request, monkeypatch, store):
    folder = tmp_path if store == "local" else request.getfixturevalue("s3")
    filesystem, path = files.locate(location := files.join(folder, "taken"))
    files.write_whole(location, b"first", replace=False)
    monkeypatch.setattr(filesystem, "exists", lambda path: False)  # Another writer was faster.
    with pytest.raises(FileExistsError):
        files.write_whole(location, b"second", replace=False)
    assert filesystem.cat_file(path) == b"first"


def test_saving_an_entire_model_points_to_export(tmp_path):
    with pytest.raises(ValueError, match="export"):
        estimator(model=nn.Linear(4, 1)).save(tmp_path / "model.pth", entire=True)
    assert not os.listdir(tmp_path)


def test_get_model_predicts_what_the_estimator_does():
    data = regression(64)
    est = estimator(model=noisy_mlp)
    est.fit(data)
    with torch.no_grad():
        found = est.get_model()(torch.from_numpy(data["x"]))
    torch.testing.assert_close(found.ravel(), torch.tensor(predictions(est.predict(data))).ravel())
