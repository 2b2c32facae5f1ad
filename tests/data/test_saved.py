"""Saved shards show damage, and a save cleans up after itself and after killed ones."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from orca.data import XShards, _saved
from orca.data._local import LocalXShards
from orca.data._partitions import LocalPartitions, SparkPartitions
from orca.errors import DataError
from tests.support import ROOT

SHARDS = LocalXShards([np.arange(4), np.arange(4, 8)])


@pytest.fixture(autouse=True)
def on_the_driver(monkeypatch):
    monkeypatch.setattr(SparkPartitions, "of", LocalPartitions)


def load(folder):
    return np.concatenate(_saved.load(folder).take()).tolist()


def test_a_flipped_bit_in_any_place_is_seen(tmp_path):
    SHARDS.save_pickle(tmp_path)
    assert load(tmp_path) == list(range(8))
    for file in tmp_path.iterdir():
        content = file.read_bytes()
        for place in range(len(content)):
            file.write_bytes(content[:place] + bytes([content[place] ^ 3]) + content[place + 1 :])
            with pytest.raises(DataError, match=r"damaged|Upgrade"):
                load(tmp_path)
        file.write_bytes(content)


def test_a_later_save_removes_what_a_killed_one_left_and_nothing_else(tmp_path):
    killed = subprocess.run([sys.executable, "-m", "tests.data.killed_save", tmp_path], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    left = set(os.listdir(tmp_path))
    assert len(left) == 3
    with pytest.raises(DataError, match="did not finish"):
        XShards.load_pickle(tmp_path)
    (tmp_path / "part-00000.pickle").write_text("the user's own")
    with pytest.raises(FileExistsError):
        SHARDS.save_pickle(tmp_path)
    (tmp_path / "part-00000.pickle").unlink()
    SHARDS.save_pickle(tmp_path)
    assert len(os.listdir(tmp_path)) == 3 and not left & set(os.listdir(tmp_path))
    assert load(tmp_path) == list(range(8))


def test_a_save_that_fails_leaves_nothing(tmp_path):
    with pytest.raises(TypeError, match="generator"):
        LocalXShards([1, (each for each in ())]).save_pickle(tmp_path)
    assert not os.listdir(tmp_path)


def test_of_two_saves_to_one_folder_only_one_succeeds(tmp_path):
    class Interrupted:
        def __reduce__(self):
            SHARDS.save_pickle(tmp_path)
            return int, ()

    with pytest.raises(FileExistsError, match="Another job"):
        LocalXShards([1, Interrupted()]).save_pickle(tmp_path)
    assert len(os.listdir(tmp_path)) == 3
    assert load(tmp_path) == list(range(8))
