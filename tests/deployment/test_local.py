"""Local mode: the life of a context, and what it opens."""

import importlib.metadata
import socket
import subprocess
import sys

import nbclient
import nbformat
import pytest

from tests.deployment.jobs import JOBS
from tests.support import ROOT, clean_environment, is_gone, run, run_program, wait_until

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize(
    "life", ["one fit", pytest.param("restarted, with every call", marks=pytest.mark.long)]
)
@pytest.mark.usefixtures("users_modules")
def test_local_mode_stays_on_loopback_contacts_nothing_and_leaves_nothing(
    tmp_path, digits_csv, life
):
    (tmp_path / "home").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as proxy:  # It records, and forwards nothing.
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = {
            name: url for each in ("http_proxy", "https_proxy") for name in (each, each.upper())
        }
        variables = {"HOME": str(tmp_path / "home"), "no_proxy": "", **proxies}
        done = run_program(tmp_path, JOBS / "local_life.py", life, digits_csv, **variables)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    foreign = [line for line in done.stderr.splitlines() if not line.startswith("orca: ")]
    if importlib.metadata.version("ray").startswith(("2.51.", "2.52.", "2.53.")):
        # These wait 30 s for an agent that orca does not start, and no setting stops that.
        foreign = [line for line in foreign if "connection to the metrics exporter" not in line]
    assert not foreign, done.stderr
    assert not done.stdout  # Where Ray would report a worker's end as a crash.
    assert done.stderr.count("Started Ray on this machine") == 1


@pytest.mark.long
def test_memory_and_open_files_stay_flat_over_twenty_fits(tmp_path):
    # malloc_trim misses the freed end of each thread's own arena, which would count as growth.
    run_program(tmp_path, JOBS / "twenty_fits.py", MALLOC_ARENA_MAX="1")


@pytest.mark.long
def test_the_users_spark_and_ray_are_adopted_and_each_worker_gets_a_gpu(tmp_path, isolated):
    done = run_program(tmp_path, JOBS / "adopted_clusters.py", prefix=isolated)
    assert "Using the Ray that is already initialised" in done.stderr


@pytest.mark.long
def test_the_quickstart_is_accurate_and_quiet():
    done = run([sys.executable, ROOT / "examples" / "quickstart.py"])
    assert float(done.stdout.split("Test AUC: ")[1].split()[0]) > 0.6
    assert "'predicted_label': 'yes'" in done.stdout and "epoch 3/3: 100%" in done.stderr
    shown = {line.split(" ")[0] for line in done.stderr.splitlines() if line.strip()}
    stages = {"starting", "moving", "fitting", "building", "preparing"}  # A brief one may not show.
    assert shown <= {"orca:", "epoch", *stages}, done.stderr


@pytest.mark.long
def test_the_notebook_under_a_real_kernel_with_its_cell_run_again(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", 4)
    again = nbformat.v4.new_code_cell("earlier = estimator\n" + notebook.cells[3].source)
    notebook.cells.insert(4, again)
    nbclient.NotebookClient(notebook, timeout=200).execute(env=clean_environment(), cwd=tmp_path)
    training, plot, scores = (cell.outputs for cell in notebook.cells[4:])
    bar, curves = training
    assert "application/vnd.jupyter.widget-view+json" in bar.data and "image/png" in curves.data
    assert ["image/png" in each.data for each in plot] == [True]
    assert "prediction" in scores[0].text


@pytest.mark.long
def test_ray_starts_where_the_console_is_no_file(tmp_path):
    assert run_program(tmp_path, JOBS / "without_fileno.py").stdout == "True\n"


@pytest.mark.long
def test_a_worker_that_is_still_connecting_ends_with_a_killed_driver():
    command = [sys.executable, JOBS / "dies_as_a_worker_connects.py"]
    with subprocess.Popen(command, env=clean_environment(), stdout=subprocess.PIPE) as driver:
        worker = int(driver.stdout.readline())
    wait_until(lambda: is_gone(worker), 20)
