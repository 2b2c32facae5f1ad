"""Trains in local mode, and checks what is open meanwhile and what is left afterwards."""

import functools
import glob
import ipaddress
import os
import sys
from pathlib import Path

import psutil
import torch
from digits import digits_job, ray_token
from networks import Digits
from torch import nn

from orca import OrcaContext, init_orca_context, stop_orca_context
from orca._runtime.cluster.runtime import RUNTIME
from orca.learn.pytorch import Estimator
from tests.support import is_gone


def family():
    return [p for p in psutil.Process().children(True) if not is_gone(p.pid)]


def adam(model, config):
    return torch.optim.Adam(model.parameters())


def one_fit(spark, **options):
    est = Estimator.from_torch(model=Digits, optimizer=adam, loss=nn.CrossEntropyLoss(), **options)
    df = spark.range(10).selectExpr("array_repeat(id / 10, 64) x", "id")
    assert est.fit(df, feature_cols="x", label_cols="id")[0]["num_samples"] == 10
    return est


life, csv = sys.argv[1:]
job = one_fit
if life == "restarted, with every call":
    job = functools.partial(digits_job, csv=csv)
    init_orca_context(cores=2)
    stop_orca_context()
    assert not family()
context = init_orca_context(cores=2, init_ray_on_spark=True)
assert context is OrcaContext.get_spark_context() and context.master == "local[2]"
ray = OrcaContext.get_ray_context()
assert (ray.num_ray_nodes, ray.ray_node_cpu_cores) == (1, 2)
est = job(OrcaContext.get_spark_session(), workers_per_node=2)
assert est._driver.apply(lambda _: os.environ["HOME"]) == [os.environ["HOME"]] * 2

processes, token = family(), ray_token()
pids = {os.getpid(), *(p.pid for p in processes)}
sockets = [each for each in psutil.net_connections("inet") if each.pid in pids]
assert sum(each.status == "LISTEN" for each in sockets) > 8
for address in [end.ip for each in sockets for end in (each.laddr, each.raddr) if end]:
    assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback, address
commands = [p.info["cmdline"] or [] for p in psutil.process_iter(["cmdline"]) if p.pid in pids]
assert commands and not any(token in " ".join(each) for each in commands)
folder = RUNTIME.ray().folder
assert os.stat(folder).st_mode & 0o077 == 0
logs = [name for name in glob.glob(f"{folder}/**", recursive=True) if os.path.isfile(name)]
assert logs and not any(token.encode() in Path(name).read_bytes() for name in logs)
stop_orca_context()
stop_orca_context()
alive = psutil.wait_procs(processes, 10)[1]
assert not [p for p in alive if not is_gone(p.pid)], alive
assert not os.path.exists(folder) and not os.listdir(os.environ["HOME"])
assert "RAY_AUTH_TOKEN" not in os.environ
