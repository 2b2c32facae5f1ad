"""Both back ends on separate hosts: with dynamic allocation, a lost host and a blocked port."""

import shutil

import pytest

from tests.support import ROOT, run_program

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not shutil.which("nsenter"), reason="needs nsenter"),
]
LONG = pytest.mark.long
BOTH = ["spark", "torch_distributed"]

START = """
import os, socket, sys, threading, time, pytest
from orca import *
from orca.errors import *
from orca.learn.pytorch.callbacks import Callback
from tests.deployment.hosts import DRIVER, MASTER, Hosts
from tests import support
from tests.support import COLUMNS, assert_same_weights, on_workers, wait_until
import torch
from torch import nn

hosts, backend = Hosts(), sys.argv[1]
x = torch.arange(203.0)[:, None].mul(torch.tensor([1.0, 2, 3, 4])).sin()

def table():
    features = "array(sin(id), sin(2 * id), sin(3 * id), sin(4 * id)) x"
    return OrcaContext.get_spark_session().range(0, 203, 1, 3).selectExpr(features, "sin(id) * 2 y")

def estimator(**options):
    return support.estimator(backend=backend, **options)

def trained(est, epochs=3, batch_size=102, **options):
    expected, _ = support.train_plainly(est.get_model(), [(x, x[:, 0] * 2)] * epochs)
    history = est.fit(table(), epochs, batch_size, **COLUMNS, **options)
    assert [each["batch_count"] for each in history] == [1] * epochs
    assert_same_weights(est.get_model(), expected)
    return est

def places(est):
    return sorted(on_workers(est, lambda _: socket.gethostname()))

class Stalls(Callback):
    def before_train_epoch(self, runner):
        doomed = socket.gethostname() == "host3" and not os.path.exists("/tmp/back")
        if runner.epochs == 1 and doomed:
            time.sleep(600)

def losing_host3(est, returns):
    def disturb():
        wait_until(lambda: est._driver.state.progress[0] == 1, 400)
        hosts.lose(3)
        if returns:
            hosts.start(3, "touch /tmp/back; " + hosts._commands[3])

    threading.Thread(target=disturb, daemon=True).start()
    return trained(est, callbacks=Stalls())

def standalone(count=2, cores=2, nodes=2, **more):
    conf = hosts.spark(count, cores) | {f"spark.{k.replace('_', '.')}": v for k, v in more.items()}
    init_orca_context("standalone", cores, "512m", nodes, master=MASTER, conf=conf)
"""


@pytest.fixture
def on_hosts(tmp_path, isolated):
    def run(program, backend="torch_distributed"):
        return run_program(tmp_path, START + program, backend, prefix=isolated, timeout=850)

    return run


LOST_AND_BACK = """
standalone()
est = losing_host3(estimator(), returns=True)
assert est.num_workers == 2 and set(places(est)) <= {"host2", "host3"}
found = [row.prediction for row in est.predict(table()).to_spark_df().collect()]
torch.testing.assert_close(torch.tensor(found), est.get_model()(x)[:, 0].detach())
assert ("ray" in sys.modules) == (backend != "spark")
"""


@pytest.mark.parametrize("backend", ["spark", pytest.param("torch_distributed", marks=LONG)])
def test_a_lost_host_is_waited_for_and_the_weights_are_those_of_one_process(on_hosts, backend):
    assert "Restarting the workers (1 of 3)" in on_hosts(LOST_AND_BACK, backend).stderr


BLOCKED = """
standalone()
report = check_cluster(backend=backend)
assert report["ok"] and len(report["reach"]) == 3
assert sorted(each["host"] for each in report["workers"]) == ["host2", "host3"]
assert sorted(each["host"] for each in report["executors"]) == ["host2", "host3"]
for target, message in (3, r"another at 10.88.0.3:\\d+"), (1, r"the driver at 10.88.0.1:\\d+"):
    if backend == "spark" or target != 1:
        hosts.block(2, target)
        with pytest.raises(ClusterError, match=f"host2 cannot reach {message}"):
            trained(estimator(num_workers=3 if target == 1 else None, max_retries=0))
        hosts.block(2, target, "del")
with trained(estimator()) as est:
    hosts.block(2, 3)
    with pytest.raises(ClusterError, match=r"cannot reach the worker at grpc://10.88.0.3:\\d+"):
        est.predict(table())
"""


@LONG
def test_a_blocked_port_is_named(on_hosts):
    assert "All is well." in on_hosts(BLOCKED, "spark").stdout


FOR_GOOD = """
standalone()
with pytest.warns(UserWarning, match="Going on with 1. Each step keeps the rows of all 2"):
    est = losing_host3(estimator(min_workers=1, timeout=30), returns=False)
assert places(est) == ["host2"]
"""


@LONG
@pytest.mark.parametrize("backend", BOTH)
def test_min_workers_keeps_the_steps_without_a_host(on_hosts, backend):
    assert "Waiting for" in on_hosts(FOR_GOOD, backend).stderr


DYNAMIC = """
from orca._runtime.cluster import executors
standalone(**SIZE, dynamicAllocation_enabled=True, dynamicAllocation_executorIdleTimeout="5s",
           dynamicAllocation_shuffleTracking_enabled=True)
wait_until(lambda: not executors.live_cores(OrcaContext.get_spark_session()))
assert trained(estimator(num_workers=2)).num_workers == 2
"""


@LONG
@pytest.mark.parametrize("backend", BOTH)
@pytest.mark.parametrize(
    "size",
    [
        {"count": 1, "cores": 3, "nodes": 1},
        {"count": 3, "cores": 2, "nodes": 3, "executor_instances": 1},
    ],
    ids=["one executor at most", "growing"],
)
def test_dynamic_allocation_from_no_executors(on_hosts, backend, size):
    assert "Epoch 3/3" in on_hosts(f"SIZE = {size}{DYNAMIC}", backend).stderr


# gRPC's fork handlers abort some of a head's forks by chance. Here only the first one aborts.
ABORTS = ROOT / "tests/deployment/jobs/abort_once.py"
ELSEWHERE = """
import shlex
os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(16).hex())
node = "/tmp/python-of-$NAME/bin/ray start --num-cpus 1 --object-store-memory 100000000 --block"
head = "--head --port 6379 --include-dashboard false --ray-client-server-port 10001"
site = f"mkdir site; echo {shlex.quote(ABORTS)} >site/sitecustomize.py; PYTHONPATH=/tmp/site"
hosts.start(2, f"{site} GRPC_ENABLE_FORK_SUPPORT=0 {node} {head}")
wait_until(lambda: socket.socket().connect_ex(("10.88.0.2", 10001)) == 0, 120)
hosts.start(3, f"{node} --address 10.88.0.2:6379")
wait_until(lambda: "runtime started" in open("host3.log").read(), 120)
os.environ["PYSPARK_PYTHON"] = sys.executable
init_orca_context(cores=2, ray_address=ADDRESS)
assert places(est := trained(estimator())) == ["host2", "host3"]
assert any(on_workers(est, lambda _: os.path.exists("/tmp/aborted"))) == ("://" in ADDRESS)
stop_orca_context()
note = "/tmp/ray/ray_current_cluster"
assert not os.path.exists(note) or "10.88.0.2" not in open(note).read()
import psutil
lines = lambda: [each.info["cmdline"] or [""] for each in psutil.process_iter(["cmdline"])]
wait_until(lambda: sum(line[0].endswith("/raylet") for line in lines()) == 2)
"""


@LONG
@pytest.mark.parametrize("address", ["ray://10.88.0.2:10001", "10.88.0.2:6379"])
def test_a_driver_that_is_on_no_ray_node(on_hosts, address):
    done = on_hosts(f"ADDRESS, ABORTS = {address!r}, {ABORTS.read_text()!r}{ELSEWHERE}")
    assert f"Using the Ray cluster at {address}" in done.stderr


SEARCH = """
from orca.automl import AutoEstimator, hp
from orca.data import WorkerCache
from orca.learn.pytorch import Estimator
standalone(cores=3)
computed = OrcaContext.get_spark_context().accumulator(0)

def counting(batches):
    for batch in batches:
        computed.add(len(batch))
        yield batch

df = table().mapInArrow(counting, table().schema)
with WorkerCache(df) as rows:
    for count in 2, 1:
        with estimator(num_workers=count) as est:
            expected, _ = support.train_plainly(est.get_model(), [(x, x[:, 0] * 2)])
            est.fit(rows, 1, 203, **COLUMNS)
            assert_same_weights(est.get_model(), expected)
assert computed.value == 203
parts = dict(model=lambda config: nn.Linear(4, 1), loss=nn.MSELoss(), seed=0)
parts["optimizer"] = lambda model, config: torch.optim.SGD(model.parameters(), config["lr"])
search = AutoEstimator.from_torch(**parts, backend=backend, num_workers=2)
space = {"lr": hp.grid_search([0.01, 0.03, 0.1, 0.3])}
search.fit(df, 2, 0.25, search_space=space, **COLUMNS)
assert computed.value == 2 * 203
for trial in search.get_trials().itertuples():
    plain = Estimator.from_torch(**parts, backend="local", config={"lr": trial.lr})
    history = plain.fit(df, 2, validation_data=0.25, **COLUMNS)
    assert trial.score == pytest.approx(min(each["val_loss"] for each in history), rel=1e-5)
"""


@LONG
@pytest.mark.parametrize("backend", BOTH)
def test_a_cache_and_a_search_have_spark_compute_the_rows_once(on_hosts, backend):
    assert "Epoch 1/1" in on_hosts(SEARCH, backend).stderr
