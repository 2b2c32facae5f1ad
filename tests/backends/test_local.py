"""Several workers as processes of this machine."""

import os
import signal
import sys
import threading

import nbclient
import nbformat
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from orca.errors import ClusterError, WorkerError
from tests.support import (
    COLUMNS,
    ROOT,
    adam,
    as_spark,
    assert_same_weights,
    clean_environment,
    estimator,
    is_gone,
    noisy_mlp,
    on_ray,
    on_workers,
    predictions,
    regression,
    run_program,
    wait_until,
)

DATA = regression(100)
PROGRAM = ROOT / "tests/backends/programs/unguarded_script.py"


def pids_in(folder):
    return [int(path.name[4:]) for path in folder.glob("pid-*")]


def test_a_script_needs_no_guard_and_no_ray_and_leaves_nothing(tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    (tmp_path / "ray.py").write_text("raise SystemExit('Ray was imported')")
    done = run_program(tmp_path, PROGRAM, TMPDIR=str(scratch))
    assert done.stdout == "the script runs\nrows 16 False\n"
    assert len(pids_in(tmp_path)) == 2
    wait_until(lambda: all(map(is_gone, pids_in(tmp_path))))
    assert not list(scratch.glob("orca-*"))


@pytest.mark.long
def test_a_killed_driver_takes_its_workers_along_even_stopped_ones(tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    command = [sys.executable, "-c", PROGRAM.read_text() + "print('idle', flush=True); input()"]
    pipes = {"stdin": -1, "stdout": -1, "text": True}
    with psutil.Popen(
        command, cwd=tmp_path, env=clean_environment(TMPDIR=str(scratch)), **pipes
    ) as driver:
        assert "idle\n" in driver.stdout
        started = [each.pid for each in driver.children(recursive=True)]
        os.kill(pids_in(tmp_path)[0], signal.SIGSTOP)
        driver.kill()
    assert len(started) == 3
    wait_until(lambda: all(map(is_gone, started)) and not list(scratch.glob("orca-*")))


@pytest.mark.long
@pytest.mark.cluster
def test_in_a_notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(PROGRAM.read_text())])
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert "rows 16 False" in "".join(each.get("text", "") for each in notebook.cells[0].outputs)
    wait_until(lambda: all(map(is_gone, pids_in(tmp_path))))


@pytest.mark.variants
@pytest.mark.parametrize("count", [2, 3])
def test_the_weights_and_predictions_are_those_of_ray(spark, count):
    df, results = as_spark(spark, DATA, [37, 0, 63]), []
    for make in (estimator, on_ray):
        with make(count, model=noisy_mlp, optimizer=adam) as est:
            history = est.fit(df, 2, 8, validation_data=df, **COLUMNS)
            results.append((history, predictions(est.predict(df)).tolist(), est.get_model()))
    assert results[0][:2] == results[1][:2]
    assert_same_weights(results[0][2], results[1][2], tolerance=0)


def test_workers_see_the_drivers_surroundings_as_they_are_now(tmp_path, monkeypatch):
    def look(operator):
        on_main = threading.current_thread() is threading.main_thread()
        return os.getcwd(), os.environ.get("ORCA_TEST"), on_main

    on_workers(estimator(2), look)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORCA_TEST", "new")
    assert on_workers(estimator(2), look) == [(str(tmp_path), "new", True)] * 2


def test_unseeded_estimators_differ_although_they_are_forks():
    def drawn():
        est = estimator(2, seed=None)
        return on_workers(est, lambda op: (op.model[0].bias.tolist(), np.random.rand()))[0]

    first, second = drawn(), drawn()
    assert first[0] != second[0] and first[1] != second[1]


def test_a_dead_rank_is_noticed_and_its_loaders_processes_end(tmp_path):
    def creator(config, batch_size):
        def collate(rows):
            (tmp_path / f"pid-{os.getpid()}").touch()
            os.kill(os.getppid(), signal.SIGKILL)
            signal.pause()

        rows = TensorDataset(*map(torch.as_tensor, DATA.values()))
        return DataLoader(rows, batch_size, num_workers=1, collate_fn=collate)

    with pytest.raises(WorkerError, match=r"\(pid \d+\) died"):
        estimator(2, max_retries=0).fit(creator)
    assert pids_in(tmp_path)
    wait_until(lambda: all(map(is_gone, pids_in(tmp_path))))


def test_released_workers_close_the_users_files_and_end(tmp_path):
    def write(operator):
        operator.log = open(tmp_path / f"pid-{os.getpid()}", "w")  # noqa: SIM115
        operator.log.write("buffered")

    with estimator(2) as est:
        on_workers(est, write)
    wait_until(lambda: all(map(is_gone, pids_in(tmp_path))))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["buffered"] * 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without GPUs")
def test_more_gpus_than_the_machine_has():
    with pytest.raises(ClusterError, match="2 workers need 2 GPUs, but this machine has 0"):
        estimator(2, device="cuda").fit(DATA)


@pytest.mark.long
def test_ranks_inherit_the_compiler_that_optimizers_import(tmp_path):
    program = ROOT / "tests/backends/programs/inherited_compiler.py"
    assert run_program(tmp_path, program).stdout == "[True, True]\n"
