"""Readers and exporters share a folder, and each step of one may fall between two of another."""

import os
import subprocess
import sys
import threading

import pytest

from orca._runtime import files, leftovers
from orca._serving import folder, publishing
from orca._serving.exported_model import ExportedModel


def model(name):
    return ExportedModel(b"about", name.encode(), [], None)


def before_call(monkeypatch, owner, name, number, action):
    """Run an action once, just before a function's call of that number."""
    function = getattr(owner, name)
    calls = []

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == number + 1:
            action()
        return function(*arguments)

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize("read", [1, 2])
@pytest.mark.parametrize("exports", [["new"], ["new", "old"]])
def test_a_reader_gets_a_whole_model_while_others_are_exported(
    read, exports, tmp_path, monkeypatch
):
    def export():
        for name in exports:
            folder.write(tmp_path, model(name))

    folder.write(tmp_path, model("old"))
    before_call(monkeypatch, folder, "_read", read, export)
    assert folder.read(tmp_path) == model(exports[-1])


@pytest.mark.parametrize("write", range(3))
@pytest.mark.parametrize("own", ["old", "own"])
def test_an_export_outlives_another_in_its_midst(write, own, tmp_path, monkeypatch):
    def export():
        monkeypatch.setattr(publishing, "_turn", threading.Lock())  # As in another process.
        folder.write(tmp_path, model("other"))
        assert folder.read(tmp_path) == model("other")

    folder.write(tmp_path, model("old"))
    before_call(monkeypatch, files, "write_whole", write, export)
    folder.write(tmp_path, model(own))
    assert folder.read(tmp_path) == model(own)


def test_an_export_removes_what_dead_ones_left_and_nothing_else(tmp_path):
    with subprocess.Popen([sys.executable, "--version"]) as ended:
        pass
    stem = "module-" + "0" * 32
    live = leftovers.new_name()
    dead = live.replace(f"-{os.getpid()}-", f"-{ended.pid}-")
    kept = {f"{stem}-{live}.pt", "module-mine.pt", "model.ckpt", f"notes-{dead}.pt"}
    for name in kept | {f"{stem}-{dead}.pt", f"{stem}.pt"}:
        (tmp_path / name).write_text("")
    for name in f"{stem}.pt", "module-mine.pt":
        os.utime(tmp_path / name, (0, 0))
    folder.write(tmp_path, model("first"))
    folder.write(tmp_path, model("second"))
    names = set(os.listdir(tmp_path))
    assert kept <= names and len(names - kept) == 3
