"""Both back ends on separate hosts: with dynamic allocation, a lost host and a blocked port."""

import json
import shutil

import pytest

from tests.deployment.jobs import JOBS
from tests.support import run_program

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not shutil.which("nsenter"), reason="needs nsenter"),
]
LONG = pytest.mark.long
BOTH = ["spark", "torch_distributed"]


@pytest.fixture
def on_hosts(tmp_path, isolated):
    def run(name, *arguments):
        return run_program(tmp_path, JOBS / name, *arguments, prefix=isolated, timeout=850)

    return run


@LONG
@pytest.mark.parametrize("backend", BOTH)
def test_a_lost_host_is_waited_for_and_the_weights_are_those_of_one_process(on_hosts, backend):
    assert "Restarting the workers (1 of 3)" in on_hosts("lost_host.py", backend, "back").stderr


@LONG
def test_a_blocked_port_is_named(on_hosts):
    assert "All is well." in on_hosts("blocked_port.py", "spark").stdout


@LONG
@pytest.mark.parametrize("backend", BOTH)
def test_min_workers_keeps_the_steps_without_a_host(on_hosts, backend):
    assert "Waiting for" in on_hosts("lost_host.py", backend, "for good").stderr


@LONG
@pytest.mark.parametrize("backend", BOTH)
@pytest.mark.parametrize(
    "size",
    [
        {"count": 1, "cores": 3, "nodes": 1},
        {"count": 3, "cores": 2, "nodes": 3, "conf": {"spark.executor.instances": 1}},
    ],
    ids=["one executor at most", "growing"],
)
def test_dynamic_allocation_from_no_executors(on_hosts, backend, size):
    assert "Epoch 3/3" in on_hosts("no_executors.py", backend, json.dumps(size)).stderr


@LONG
@pytest.mark.parametrize("address", ["ray://10.88.0.2:10001", "10.88.0.2:6379"])
def test_a_driver_that_is_on_no_ray_node(on_hosts, address):
    done = on_hosts("driver_elsewhere.py", address)
    assert f"Using the Ray cluster at {address}" in done.stderr


@LONG
@pytest.mark.parametrize("backend", BOTH)
def test_a_cache_and_a_search_have_spark_compute_the_rows_once(on_hosts, backend):
    assert "Epoch 1/1" in on_hosts("cache_and_search.py", backend).stderr
