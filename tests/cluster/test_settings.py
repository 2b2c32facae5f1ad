"""What is decided before anything starts."""

import os
import pickle
import sys
import sysconfig

import pytest

from orca import init_orca_context
from orca._model.settings import Settings
from orca._runtime.cluster import environment, ray_on_spark, shipping, spark_session
from orca._runtime.cluster.executors import Executors
from orca._runtime.cluster.spark_session import Options
from orca._runtime.cluster.task_path.orca_spark_daemon import without_archives
from orca._workers.backends.base import GroupSize
from orca._workers.backends.ray.demand import Demand, suited
from orca.errors import ClusterError, WorkerError
from tests.support import ROOT, run

STANDALONE = {"spark.master": "spark://h:1", "spark.cores.max": "16", "spark.executor.cores": "8"}


@pytest.mark.parametrize(
    ("mode", "master"), [("standalone", "spark://h:1"), ("yarn", None), ("k8s", "k8s://h")]
)
def test_cluster_modes_size_the_executors_and_conf_wins(mode, master):
    options = Options(mode, 4, 3 << 30, 5, master, {"spark.app.name": "mine"})
    settings = spark_session.settings_for(options)
    expected = {"master": master or "yarn", "app.name": "mine", "executor.memory": "3072m"}
    expected |= {"executor.cores": "4", "executor.instances": "5"}
    assert {key: settings[f"spark.{key}"] for key in expected} == expected
    assert Executors(settings).expected == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cluster_mode": "mesos"}, "must be one of"),
        ({"cluster_mode": "standalone"}, "spark://"),
        ({"cluster_mode": "k8s", "master": "yarn"}, "k8s://"),
        ({"cluster_mode": "yarn"}, "HADOOP_CONF_DIR"),
        ({"cluster_mode": "spark-submit"}, "launched by spark-submit"),
        ({"num_nodes": 2}, "one node"),
        ({"memory": "much"}, "memory"),
    ],
)
def test_wrong_arguments(arguments, message, monkeypatch):
    monkeypatch.setattr(spark_session, "live_session", lambda: None)
    with pytest.raises(ValueError, match=message):
        init_orca_context(**arguments)


@pytest.mark.parametrize(("version", "message"), [(None, "none was found"), ("1.8.0_392", "not 8")])
def test_a_missing_or_old_java_gets_one_line(tmp_path, monkeypatch, version, message):
    if version:
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin" / "java").write_text(
            f"#!/bin/sh\necho 'openjdk version \"{version}\"' >&2"
        )
        (tmp_path / "bin" / "java").chmod(0o755)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(
        ClusterError, match=f"^Spark needs Java 17 or later.*{message}.*JAVA_HOME.$"
    ):
        environment.require_java(17)


def test_tasks_drop_only_the_archives_of_the_installed_pyspark(tmp_path):
    (tmp_path / "pyspark").mkdir()
    own, other = str(tmp_path / "pyspark/python/lib/pyspark.zip"), "/opt/spark/pyspark.zip"
    assert without_archives([own, str(tmp_path)]) == [own, str(tmp_path)]
    (tmp_path / "pyspark" / "__init__.py").touch()
    assert without_archives([own, str(tmp_path)]) == [str(tmp_path)]
    assert without_archives([other, str(tmp_path)]) == [other, str(tmp_path)]


@pytest.mark.skipif("SPARK_HOME" in os.environ, reason="Spark is not the installed pyspark's")
def test_tasks_in_local_mode_run_the_drivers_pyspark(spark):
    import pyspark

    rdd = spark.sparkContext.parallelize([0], 1).map(lambda _: pyspark.__file__)
    assert rdd.collect() == [pyspark.__file__]


def test_ray_on_spark_leaves_task_slots_free():
    assert ray_on_spark.plan(Executors(STANDALONE), [8, 8]) == ray_on_spark.Size(2, 6, 0, 2)
    gpus = {**STANDALONE, "spark.task.cpus": "4", "spark.executor.resource.gpu.amount": "2"}
    assert ray_on_spark.plan(Executors(gpus), [8, 8]) == ray_on_spark.Size(2, 4, 2, 2)
    dynamic = {"spark.master": "yarn", "spark.dynamicAllocation.enabled": "true"}
    dynamic |= {"spark.executor.instances": "3", "spark.dynamicAllocation.maxExecutors": "9"}
    assert ray_on_spark.plan(Executors(dynamic), [8]) == ray_on_spark.Size(3, 6, 0, 9)
    for conf, cores, message in [
        (STANDALONE, [8], "asked for 2 executors and has 1"),
        (STANDALONE, [1, 1], "spark.executor.cores to 2"),
        ({**gpus, "spark.task.resource.gpu.amount": "0.5"}, [8, 8], "gpu.amount to 0"),
    ]:
        with pytest.raises(ClusterError, match=message):
            ray_on_spark.plan(Executors(conf), cores)


def test_workers_are_spread_over_the_nodes_that_suit_them():
    nodes = [{"Resources": {"CPU": 4, "GPU": gpus}} for gpus in (0, 2, 2)]

    def demand(workers, gpu, **settings):
        own = suited(nodes, gpu)
        found = Demand.of(Settings(**settings), GroupSize(workers, gpu), len(own))
        return found.need, found.bundles, found.spread, found.lacking(own)

    assert demand(4, True, workers_per_node=2) == ({"CPU": 1, "GPU": 1}, [2, 2], True, None)
    assert demand(9, False, workers_per_node=3) == ({"CPU": 1}, [3, 3, 3], True, None)
    assert demand(3, True, num_workers=3) == ({"CPU": 1, "GPU": 1}, [1, 1, 1], False, None)
    lack = "6 workers need 6 GPUs, but the Ray cluster has 4 on 2 node(s)."
    assert demand(6, True, workers_per_node=3)[3] == ("GPU", lack)
    assert "need 3 with room for 1" in demand(3, True)[3][1]


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(WorkerError("text", 3)))
    assert (str(error), error.rank) == ("text", 3)


def test_a_parcel_brings_orca_and_the_users_modules_and_their_edits(tmp_path, monkeypatch):
    home = tmp_path / "home"
    (home / "mine").mkdir(parents=True)
    (home / "mine" / "__init__.py").write_text(
        "def answer():\n    from . import deep\n    return deep.N"
    )
    monkeypatch.syspath_prepend(home)
    import mine

    for number in (1, 2):
        (home / "mine" / "deep.py").write_text(f"import orca.errors\nN = {number}")
        (tmp_path / str(number)).write_bytes(shipping.pack(mine.answer))
    del sys.modules["mine"]
    os.rename(home, tmp_path / "gone")
    program = (ROOT / "tests/cluster/programs/parcels_on_another_host.py").read_text()
    assert (
        run(
            [sys.executable, "-I", "-S", "-c", program, sysconfig.get_paths()["purelib"]], tmp_path
        ).stdout
        == "[1, 2]\n"
    )
