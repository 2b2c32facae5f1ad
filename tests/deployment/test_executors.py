"""What orca launches on executors, and who can get into a Ray that it has started."""

import sys
from pathlib import Path

import pytest

from orca._runtime.cluster import ray_token
from tests.deployment.test_clusters import NOTHING_IS_LEFT, SPARK
from tests.support import run

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]
LONG = pytest.mark.long


@pytest.fixture
def job(tmp_path, isolated):
    def run_job(name, *arguments, prefix=(), **variables):
        program = [sys.executable, "-m", f"tests.deployment.jobs.{name}", *arguments]
        variables |= {"PYSPARK_PYTHON": sys.executable, **SPARK}
        return run([*isolated, *prefix, *program], tmp_path, 850, **variables)

    return run_job


@pytest.mark.skipif(not ray_token.exists(), reason="this Ray has no token")
@pytest.mark.parametrize("where", ["on this machine", pytest.param("on executors", marks=LONG)])
def test_a_process_without_the_token_runs_no_task_and_starts_no_node(job, where):
    said = job("guarded_ray", where).stderr
    assert ("Started Ray on 1 executors" in said) == (where == "on executors")


@LONG
def test_nodes_grow_are_replaced_shrink_and_end_with_a_killed_driver(job):
    script = '"$@"; echo "status $?"; sleep 5; "$1" "$AFTERWARDS"'
    afterwards = str(NOTHING_IS_LEFT)
    done = job("lasting_nodes", prefix=["bash", "-c", script, "bash"], AFTERWARDS=afterwards)
    assert "status 137" in done.stdout, done.stderr
    folders = done.stdout.split("folders ")[1].splitlines()[0].split()
    assert len(folders) == 3
    assert not any(Path(folder).exists() for folder in folders)


@LONG
def test_a_limit_on_address_space_is_named(job):
    assert "Epoch" not in job("limited_addresses").stderr


@LONG
@pytest.mark.parametrize("backend", ["spark", "torch_distributed"])
def test_workers_get_gpus_under_dynamic_allocation(job, backend):
    assert "CPUs train instead" not in job("dynamic_gpus", backend).stderr
