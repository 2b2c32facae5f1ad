"""Has orca start Ray, and checks that only a process with the token gets in."""

import http.client
import os
import subprocess
import sys
from pathlib import Path

import psutil
import ray  # Before orca, so that Ray has read its settings by the time that orca starts it.
from pyspark.sql import SparkSession

from tests.support import on_ray, regression


def attempt(module, *arguments, **variables):
    """Return whether a Python module succeeds in an environment without the token."""
    clean = {key: value for key, value in os.environ.items() if not key.startswith("RAY_AUTH")}
    # Or a Ray that is refused would ask again for minutes.
    clean |= {"RAY_NUM_REDIS_GET_RETRIES": "1", "RAY_py_gcs_connect_timeout_s": "5"}
    clean["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, env=clean | variables, capture_output=True, timeout=200)
    print(module, done.stderr.decode()[-400:])
    return done.returncode == 0


def runs_a_task(**variables):
    file = Path("ran").absolute()
    attempt("tests.deployment.jobs.stranger", address, str(file), **variables)
    return file.exists()


def starts_a_node(**variables):
    before = len(ray.nodes())
    options = [f"--address={address}", "--num-cpus=0", "--object-store-memory=100000000"]
    attempt("ray.scripts.scripts", "start", *options, **variables)
    return len(ray.nodes()) > before


def rays_processes():
    """Return the servers of this program's Ray."""
    family = [each for each in psutil.Process().children(recursive=True) if each.name() != "java"]
    return [each for each in family if each.status() != "zombie" and each.net_connections()]


def http_status(host, port):
    """Return the status of a request without the token, or None if the port is not HTTP's."""
    connection = http.client.HTTPConnection(host, port, timeout=3)
    try:
        connection.request("GET", "/api/job_agent/jobs/")
        return connection.getresponse().status
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()


if sys.argv[1] == "on executors":
    SparkSession.builder.master("local-cluster[1,2,1024]").getOrCreate()
estimator = on_ray()
assert estimator.fit(regression(9))[0]["num_samples"] == 9
address = ray.get_runtime_context().gcs_address

for credentials in {"RAY_AUTH_MODE": "disabled"}, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0"}:
    assert not runs_a_task(**credentials)
    assert not starts_a_node(**credentials)

statuses = []
for process in rays_processes():
    assert not {"ray.util.client.server", "dashboard.py"} & {
        Path(word).name for word in process.cmdline()
    }
    for each in process.net_connections():
        if each.status == "LISTEN":
            statuses.append(http_status("127.0.0.1", each.laddr.port))
# Each node's runtime environment agent speaks HTTP, and nothing else does.
assert [each for each in statuses if each is not None] == [401] * len(ray.nodes()), statuses

right = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.environ["RAY_AUTH_TOKEN"]}
assert runs_a_task(**right)
assert starts_a_node(**right)
