"""Trains on a Ray that starts with no worker nodes. The argument 1 selects autoscaler v2."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import ray

from orca.errors import ClusterError
from tests.support import (
    assert_same_weights,
    in_batches,
    on_ray,
    on_workers,
    regression,
    train_plainly,
)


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
with pytest.raises(ClusterError, match=r"^9 workers need 9 CPUs"):
    on_ray(num_workers=9).fit(data)
with on_ray(device="auto", num_workers=2, timeout=60) as est:
    expected, _ = train_plainly(est.get_model(), in_batches(data, 20))
    est.fit(data)
    assert on_workers(est, lambda _: len(ray.get_gpu_ids())) == [1, 1]
    assert_same_weights(est.get_model(), expected)
with pytest.warns(UserWarning, match="3 workers need 3 GPUs.*Going on with 2"):
    assert on_ray(device="auto", num_workers=3).fit(data)[0]["num_samples"] == 20
