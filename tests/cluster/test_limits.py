"""Clusters that give less than was asked: fewer workers, little memory, a store that is out."""

import psutil
import pytest
import torch
from torch.utils.data import TensorDataset

from orca._model.settings import Recipe, Settings
from orca._runtime import files
from orca._runtime.cluster import memory, spark_session
from orca._runtime.cluster.executors import Executors
from orca._workers.backends.base import GroupSize
from orca._workers.backends.local.backend import LocalProcesses
from orca.errors import CheckpointError
from orca.learn.pytorch import Estimator, TrainingOperator
from tests.support import (
    assert_same_weights,
    estimator,
    in_batches,
    on_ray,
    regression,
    train_plainly,
)


@pytest.mark.parametrize("created", [False, True], ids=["rows", "creator"])
def test_two_workers_take_the_steps_of_three(created, monkeypatch):
    launch = LocalProcesses.launch

    def one_short(self, *arguments):
        places, self.full = launch(self, *arguments), GroupSize(3, False)
        return places

    monkeypatch.setattr(LocalProcesses, "launch", one_short)
    data, est = regression(87), estimator(2)
    expected, _ = train_plainly(est.get_model(), in_batches(data, 15))
    tensors = TensorDataset(*map(torch.as_tensor, data.values()))
    est.fit((lambda config, size: tensors) if created else data, batch_size=5, shuffle=False)
    assert_same_weights(est.get_model(), expected)


def test_a_group_that_has_lost_nodes_keeps_the_rows_of_its_steps():
    backend = LocalProcesses(Recipe(TrainingOperator), Settings())
    backend.full = GroupSize(3, False)
    assert not backend.settles_for(2, "A node is gone.")
    backend.earlier = backend.full
    with pytest.warns(UserWarning, match="Going on with 2. Each step keeps the rows of all 3"):
        assert backend.settles_for(2, "A node is gone.")
    assert backend.full == GroupSize(3, False)


def test_min_workers_on_a_ray_that_is_too_small(ray_cluster):
    data = regression(30)
    with on_ray(num_workers=5, min_workers=3) as est:
        expected, _ = train_plainly(est.get_model(), in_batches(data, 10))
        with pytest.warns(UserWarning, match="need 5 CPUs.*Going on with 4"):
            est.fit(data, batch_size=2, shuffle=False)
        assert est.num_workers == 4
        assert_same_weights(est.get_model(), expected)
    with pytest.raises(ValueError, match="min_workers is 3"):
        estimator(2, min_workers=3)


@pytest.mark.parametrize(
    ("line", "folder", "file"),
    [("0::/yarn/one", "", "memory.max"), ("4:memory:/yarn/one", "memory", "memory.limit_in_bytes")],
)
def test_the_limits_of_all_groups_around_a_process_count(tmp_path, line, folder, file):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpu:/other\n{line}\n")
    (group := tmp_path / "sys/fs/cgroup" / folder / "yarn/one").mkdir(parents=True)
    for each, limit in (group, "3000"), (group.parent, "4000"), (group.parent.parent, "max"):
        (each / file).write_text(limit)
    found = memory.limits(tmp_path)
    assert sorted(found.values())[:-1] == [3000, 4000]
    neighbour = {name: size for name, size in found.items() if size != 3000}
    assert memory.shares([found]) == [3000] and memory.shares([found, neighbour]) == [2000, 2000]


def test_a_container_leaves_python_its_overhead():
    options = spark_session.Options("yarn", cores=4, memory=2 << 30)
    assert Executors(spark_session.settings_for(options)).allowance() == 4 << 30
    conf = {"spark.master": "yarn", "spark.executor.memory": "8g"}
    with pytest.warns(UserWarning, match="819 MiB.*memoryOverhead"):
        Executors(conf).allowance()
    assert Executors(conf | {"spark.master": "spark://h:1"}).allowance() is None


def test_a_limit_on_address_space_is_no_room(monkeypatch):
    conf = {"spark.master": "yarn", "spark.executor.memoryOverhead": "2g"}
    assert Executors(conf | {"spark.executor.pyspark.memory": "8g"}).allowance() == 2 << 30
    limit = psutil.Process().memory_info().vms + (300 << 20)
    monkeypatch.setattr(memory.resource, "getrlimit", lambda kind: (limit, limit))
    assert min(memory.limits().values()) == pytest.approx(300 << 20, rel=0.2)


def test_a_pyspark_of_another_release_is_named(tmp_path, monkeypatch, caplog):
    (tmp_path / "jars").mkdir()
    (tmp_path / "jars/spark-core_2.12-3.4.1-amzn-2.jar").touch()
    monkeypatch.setenv("SPARK_HOME", str(tmp_path))
    spark_session.warn_of_mismatch()
    assert "Spark is 3.4.1, but pyspark is" in caplog.text


@pytest.mark.parametrize("failures", [2, 3, 99])
def test_an_outage_of_the_store_ends_no_training(failures, tmp_path, monkeypatch, caplog):
    write, tries = files.write_whole, []

    def out_at_first(location, *arguments):
        tries.extend([location] * location.endswith(".ckpt"))
        if 0 < len(tries) <= failures:
            raise OSError("The store is out")
        write(location, *arguments)

    monkeypatch.setattr(files, "write_whole", out_at_first)
    est = estimator(model_dir=tmp_path, timeout=0.1)
    if failures < 99:
        est.fit(regression(9), 3)
        assert torch.load(Estimator.latest_checkpoint(tmp_path))["epoch"] == 3
    else:
        with pytest.raises(CheckpointError, match="estimator holds the weights"):
            est.fit(regression(9), 3)
    assert est.get_state_dict()["epoch"] == 3 and caplog.text.count("Training goes on") == 1
