"""Workers in Spark's tasks, on the shared session, and the signatures that guard them."""

import os
import pickle
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import orca
from orca._runtime.cluster.connections import SignedLink
from orca._runtime.cluster.executors import Executors
from orca._workers.backends.spark.backend import slots_of
from orca.errors import ClusterError, WorkerError
from tests.support import (
    COLUMNS,
    as_spark,
    assert_same_weights,
    estimator,
    is_gone,
    on_workers,
    regression,
    wait_until,
)


def test_one_worker_leaves_a_slot_gives_way_and_is_replaced(spark):
    df = as_spark(spark, regression(40), [30, 10])
    first, second, local = estimator(backend="spark"), estimator(backend="spark"), estimator()
    for each in first, local, second:
        each.fit(df, **COLUMNS)
    assert first._driver.supervisor.group is None
    (pid,) = on_workers(second, lambda _: os.getpid())
    os.kill(pid, signal.SIGKILL)
    for each in second, local:
        each.fit(df, **COLUMNS)
    assert_same_weights(second.get_model(), local.get_model(), tolerance=0)
    (pid,) = on_workers(second, lambda _: os.getpid())
    second.shutdown()
    wait_until(lambda: is_gone(pid) and not spark.sparkContext.statusTracker().getActiveJobsIds())
    with pytest.raises(ClusterError, match=r"one slot must stay free.*room for 1"):
        estimator(2, backend="spark").fit(df, **COLUMNS)


def test_check_cluster_reports_and_gives_remedies(spark, capsys):
    report = orca.check_cluster(backend="local")
    assert report["ok"] and report["fit"]["difference"] < 1e-5
    assert report["workers"][0]["torch"] == torch.__version__
    assert report["executors"][0]["pyspark"] == spark.version
    report = orca.check_cluster(backend="spark", num_workers=5)
    assert not report["ok"] and "Use fewer workers" in capsys.readouterr().out


def test_slots_that_spark_has_for_workers():
    def slots(gpu, **conf):
        named = {f"spark.{key}.resource.gpu.amount": str(each) for key, each in conf.items()}
        return slots_of(Executors(named), [4, 4], gpu)

    assert slots(False) == slots(False, executor=2) == 7
    assert slots(True, executor=2) == 4
    assert slots(True, executor=2, task=1) == slots(True, executor=2, task=0.5) == 3


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def ends():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), 10) as near,
        listener.accept()[0] as far,
    ):
        far.settimeout(10)
        yield near, far


def test_a_link_needs_the_token(ends):
    with ThreadPoolExecutor() as pool:
        other = pool.submit(SignedLink, ends[0], b"another", False)
        with pytest.raises(ConnectionRefusedError, match="signature"):
            SignedLink(ends[1], b"token", True)
        assert isinstance(other.exception(), OSError)


def test_a_link_unpickles_nothing_unsigned(ends, tmp_path):
    with ThreadPoolExecutor() as pool:
        rank = pool.submit(SignedLink, ends[0], b"token", False)
        driver = SignedLink(ends[1], b"token", True)
    rank.result().send("hello", 1)
    assert driver.receive() == ("hello", 1)
    content = pickle.dumps(Runs(tmp_path / "ran"))
    ends[0].sendall(struct.pack("<Q", len(content)) + bytes(32) + content + bytes(32))
    with pytest.raises(ConnectionRefusedError):
        driver.receive()
    assert not os.listdir(tmp_path)


def test_ranks_unpickle_nothing_unsigned(tmp_path):
    def without_the_secret(operator):
        collective = operator._services.collective
        if collective.rank:
            object.__setattr__(collective.place, "secret", b"another")
        collective.gather(Runs(tmp_path / "ran") if collective.rank else None)

    with pytest.raises(WorkerError, match="does not carry the group's signature"):
        on_workers(estimator(2), without_the_secret)
    assert not os.listdir(tmp_path)
