"""Trains on the Ray at the address in its argument, from a host that is none of its nodes."""

import os
import shlex
import socket
import sys
from pathlib import Path

import psutil

from orca import init_orca_context, stop_orca_context
from tests.deployment.hosts import Hosts
from tests.deployment.jobs import JOBS
from tests.deployment.jobs.on_hosts import places, trained
from tests.support import on_ray, on_workers, wait_until


def raylets():
    lines = [each.info["cmdline"] or [""] for each in psutil.process_iter(["cmdline"])]
    return sum(line[0].endswith("/raylet") for line in lines)


address = sys.argv[1]
hosts = Hosts()
os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(16).hex())
node = "/tmp/python-of-$NAME/bin/ray start --num-cpus 1 --object-store-memory 100000000 --block"
head = "--head --port 6379 --include-dashboard false --ray-client-server-port 10001"
# gRPC's fork handlers abort some of a head's forks by chance. Here only the first one aborts.
aborts = (JOBS / "abort_once.py").read_text()
site = f"mkdir site; echo {shlex.quote(aborts)} >site/sitecustomize.py; PYTHONPATH=/tmp/site"
hosts.start(2, f"{site} GRPC_ENABLE_FORK_SUPPORT=0 {node} {head}")
wait_until(lambda: socket.socket().connect_ex(("10.88.0.2", 10001)) == 0, 120)
hosts.start(3, f"{node} --address 10.88.0.2:6379")
wait_until(lambda: "runtime started" in Path("host3.log").read_text(), 120)
os.environ["PYSPARK_PYTHON"] = sys.executable
init_orca_context(cores=2, ray_address=address)
est = trained(on_ray())
assert places(est) == ["host2", "host3"]
assert any(on_workers(est, lambda _: os.path.exists("/tmp/aborted"))) == ("://" in address)
stop_orca_context()
note = Path("/tmp/ray/ray_current_cluster")
assert not note.exists() or "10.88.0.2" not in note.read_text()
wait_until(lambda: raylets() == 2)
