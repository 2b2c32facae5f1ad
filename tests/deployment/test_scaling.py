"""Clusters that come and go: Ray's autoscaler, a shutdown, and Spark's GPUs."""

import sys

import pytest

from tests.deployment.test_clusters import SPARK
from tests.support import run_program

pytestmark = [pytest.mark.cluster, pytest.mark.long, pytest.mark.timeout(600)]

FROM_ZERO = """
import json, pytest, ray
from orca.errors import ClusterError
from tests.support import *

def kind(most, **resources):
    sizes = {"resources": {**resources, "object_store_memory": 10**8}, "node_config": {}}
    return {**sizes, "min_workers": 0, "max_workers": most}

head = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"
config = {"cluster_name": "fake", "max_workers": 2, "auth": {}}
config["head_node_type"] = "ray.head.default"
# Named as an external one, because Ray's wheel lacks the file with the fake provider's defaults.
fake = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
config["provider"] = {"type": "external", "module": fake, "use_node_id_as_ip": True}
config["provider"]["head_node_id"] = head
config["provider"] |= {"disable_node_updaters": True, "disable_launch_config_check": True}
config["provider"]["launch_multiple"] = sys.argv[1] == "1"
config["available_node_types"] = {"ray.head.default": kind(0, CPU=1), "gpu": kind(2, CPU=1, GPU=1)}
config |= {"file_mounts": {}, "cluster_synced_files": [], "idle_timeout_minutes": 5}
for name in "initialization", "setup", "head_setup", "worker_setup", "head_start_ray":
    config[f"{name}_commands"] = []
config |= {"worker_start_ray_commands": [], "upscaling_speed": 1.0}
Path("cluster.yaml").write_text(json.dumps(config))
os.environ.update(RAY_FAKE_CLUSTER="1", AUTOSCALER_UPDATE_INTERVAL_S="1")
os.environ.update(RAY_enable_autoscaler_v2=sys.argv[1])
start = "ray start --head --num-cpus 1 --include-dashboard false --object-store-memory 100000000"
own = {"RAY_CLOUD_INSTANCE_ID": head, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head}
start += f" --autoscaling-config {os.path.abspath('cluster.yaml')}"
subprocess.run(start.split(), check=True, env=os.environ | (own if sys.argv[1] == "1" else {}))
ray.init("auto")
data = regression(20)
with pytest.raises(ClusterError, match="^9 workers need 9 CPUs"):
    on_ray(num_workers=9).fit(data)
with on_ray(device="auto", num_workers=2, timeout=60) as est:
    expected, _ = train_plainly(est.get_model(), in_batches(data, 20))
    est.fit(data)
    assert on_workers(est, lambda _: len(ray.get_gpu_ids())) == [1, 1]
    assert_same_weights(est.get_model(), expected)
with pytest.warns(UserWarning, match="3 workers need 3 GPUs.*CPUs train instead"):
    assert on_ray(device="auto", num_workers=3).fit(data)[0]["num_samples"] == 20
"""


@pytest.mark.parametrize("version", ["0", "1"], ids=["autoscaler v1", "autoscaler v2"])
def test_rays_autoscaler_brings_workers_and_gpus_from_zero(tmp_path, isolated, version):
    assert (
        "Epoch 1/1"
        in run_program(
            tmp_path, FROM_ZERO, version, prefix=isolated, RAY_AUTH_MODE="disabled"
        ).stderr
    )


IDLE = """
from pyspark.sql import SparkSession
import ray
from tests.support import *

spark = SparkSession.builder.master("local-cluster[1,2,1024]").getOrCreate()
est, data = on_ray(), regression(9)
expected, _ = train_plainly(est.get_model(), in_batches(data, 9) * 2)
est.fit(as_spark(spark, data, [9]), **COLUMNS)
ray.shutdown()
est.fit(data)
assert_same_weights(est.get_model(), expected)
"""


def test_ray_on_spark_starts_again_after_a_shutdown(tmp_path, isolated):
    done = run_program(tmp_path, IDLE, prefix=isolated, PYSPARK_PYTHON=sys.executable, **SPARK)
    assert done.stderr.count("Started Ray on 1 executors") == 2
    assert "on this machine" not in done.stderr


WITH_GPUS = """
import json, pytest
from pyspark.sql import SparkSession
from orca.errors import ClusterError
from tests.support import *

Path("gpus").write_text(f"#!/bin/sh\\necho '{json.dumps(dict(name='gpu', addresses=['4', '5']))}'")
Path("gpus").chmod(0o755)
conf = {f"spark.{who}.resource.gpu.amount": "2" for who in ("worker", "executor")}
conf["spark.worker.resource.gpu.discoveryScript"] = os.path.abspath("gpus")
spark = SparkSession.builder.master("local-cluster[1,4,1024]").config(map=conf).getOrCreate()
data = regression(20)
df, local = as_spark(spark, data, [20]), estimator(2)
est = estimator(2, backend="spark", device="auto")
for each in est, local:
    each.fit(df, 2, 4, **COLUMNS)
assert sorted(on_workers(est, lambda _: os.environ["CUDA_VISIBLE_DEVICES"])) == ["4", "5"]
if not torch.cuda.is_available():
    assert_same_weights(est.get_model(), local.get_model(), tolerance=0)
with pytest.raises(ClusterError, match="a GPU each.*room for 2"):
    estimator(3, backend="spark", device="cuda").fit(data)
"""


def test_workers_in_spark_take_its_gpus_and_give_the_same_bits(tmp_path, isolated):
    done = run_program(tmp_path, WITH_GPUS, prefix=isolated, PYSPARK_PYTHON=sys.executable, **SPARK)
    assert "Epoch 2/2" in done.stderr
