"""One SparkSession and one Ray cluster serve all the tests that need them."""

import gc
import importlib.util
from unittest import mock

import pytest

from orca import OrcaContext, init_orca_context, stop_orca_context
from orca._runtime.cluster import environment
from orca._runtime.cluster.runtime import RUNTIME
from orca._workers.backends.local import backend as local
from tests.generated import harness
from tests.support import QUICK_JVM


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked long")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    seen = set()
    for item in items:
        if item.get_closest_marker("variants"):
            if item.function in seen:
                item.add_marker(pytest.mark.long)
            seen.add(item.function)
        if "spark" in item.fixturenames:
            item.add_marker(pytest.mark.cluster)
        if item.get_closest_marker("long") and not config.getoption("--all"):
            item.add_marker(pytest.mark.skip(reason="runs with --all"))


def pytest_configure(config):
    harness.SHARE_OF_CASES = 1.0 if config.getoption("--all") else 0.5


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection visits all that has been imported.


@pytest.fixture(scope="session")
def spark():
    # A task may fail once, and Ray has room for four workers.
    conf = {"spark.sql.shuffle.partitions": 2, "spark.sql.session.timeZone": "UTC"}
    with environment.variables(QUICK_JVM):
        init_orca_context(cores=4, master="local[2,2]", conf=conf)
    # Released workers wait for the next test that needs some, however far off that is.
    with mock.patch("orca._workers.backends.ray.pool._WARM_SECONDS", 3600):
        yield OrcaContext.get_spark_session()
    stop_orca_context()


@pytest.fixture(scope="session")
def ray_cluster(spark):
    return RUNTIME.ray()


@pytest.fixture(scope="session", autouse=True)
def warm_fork_server():
    """Local workers come from one fork server, which has imported what the test files import."""
    others = "hypothesis, pandas, pytest, scipy.stats, sklearn.metrics, torchmetrics"
    others += ", lightning" * bool(importlib.util.find_spec("lightning"))
    imports = f"import {others}, orca._driver.estimator, orca.learn.metrics\nmain("
    with mock.patch.multiple(
        local, _WARM_SECONDS=3600, _PROGRAM=local._PROGRAM.replace("main(", imports)
    ):
        yield


@pytest.fixture(params=[1, 2], ids=["in-process", "2-workers"])
def workers(request):
    """Runs a test in this process, and again on two workers."""
    return request.param


@pytest.fixture(
    params=["local", pytest.param("torch_distributed", marks=pytest.mark.cluster, id="ray")]
)
def backend(request):
    """Runs a test on local processes, and again on Ray."""
    if request.param != "local":
        request.getfixturevalue("ray_cluster")
    return request.param


@pytest.fixture(scope="session")
def s3():
    """The URL of a bucket on an S3 server on loopback."""
    pytest.importorskip("s3fs")
    import fsspec
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    fsspec.config.conf["s3"] = {"endpoint_url": endpoint, "key": "test", "secret": "test"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        fsspec.filesystem("s3").mkdir("bucket")
        yield "s3://bucket"
    server.stop()
