"""Ray on Spark's executors, sized so that task slots stay free to feed it."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from orca._arguments import parse_bytes
from orca._cluster import environment, janitor, patches, ray_embedded, spark_jobs, spark_session
from orca.errors import ClusterError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession
    from ray.util.spark.cluster_init import RayClusterOnSpark

_EXECUTOR_WAIT_SECONDS = 60
_ELSEWHERE = "pass ray_address for a separate Ray cluster, or use backend='local'"


@dataclass(frozen=True)
class Size:
    """How many Ray nodes to start, and what each takes from its executor."""

    nodes: int
    cpus: int
    gpus: int


def is_possible(session: SparkSession) -> bool:
    """Whether Ray can run on this session's executors."""
    if spark_session.is_connect(session):
        return False
    return str(session.sparkContext.master).startswith(("spark://", "local-cluster[", "yarn"))


def expected_executors(conf: dict[str, str]) -> int:
    """Return how many executors Spark's settings ask for, at least one."""
    master = conf["spark.master"]
    if master.startswith("local-cluster["):
        return int(master.split("[")[1].split(",")[0])
    if master.startswith("spark://") and {"spark.cores.max", "spark.executor.cores"} <= set(conf):
        return max(1, int(conf["spark.cores.max"]) // int(conf["spark.executor.cores"]))
    return max(1, int(conf.get("spark.executor.instances", 1)))


def plan(conf: dict[str, str], cores: list[int]) -> Size:
    """Give each executor's Ray node about three quarters of its cores, and all its GPUs."""
    wanted = expected_executors(conf)
    if len(cores) < wanted:
        raise ClusterError(
            f"Spark was asked for {wanted} executors and has {len(cores)}. Add machines to the "
            "cluster, or ask for fewer nodes, cores or memory."
        )
    task, least = int(conf.get("spark.task.cpus", 1)), min(cores)
    if least <= task:
        raise ClusterError(
            f"An executor has {least} core(s) and a task takes {task}, so a Ray node would leave "
            f"no slot for the tasks that feed it. Set spark.executor.cores to {task + 1} or more, "
            f"{_ELSEWHERE}."
        )
    gpus = int(float(conf.get("spark.executor.resource.gpu.amount", 0)))
    if gpus and (share := float(conf.get("spark.task.resource.gpu.amount", 0))):
        raise ClusterError(
            f"Ray needs an executor's {gpus} GPU(s), but every Spark task asks for {share:g} too, "
            "so none could run to feed it. Set spark.task.resource.gpu.amount to 0."
        )
    return Size(len(cores), least - max(task, least // 4), gpus)


def require_free_slot(session: SparkSession, ray_nodes: list[dict[str, Any]]) -> None:
    """Raise if a Ray cluster on the executors holds all of Spark's task slots."""
    resources = (node["Resources"] for node in ray_nodes)
    held = sum(each.get("CPU", 0) for each in resources if each.get("NODE_ID_AS_RESOURCE", 0) > 0)
    if not held or not is_possible(session):
        return
    conf = session.sparkContext.getConf()
    total = sum(patches.executor_cores(session))
    elastic = conf.get("spark.dynamicAllocation.enabled", "false").lower() == "true"
    if total - held < int(conf.get("spark.task.cpus", "1")) and not elastic:
        raise ClusterError(
            f"Ray holds {held:g} of the executors' {total} cores, so Spark cannot run the tasks "
            "that feed it. Start Ray with a smaller num_cpus_worker_node, or let orca start it."
        )


def _describe_executor(_: object) -> Iterator[object]:
    import importlib.util

    import psutil
    import pyarrow as pa

    missing = [name for name in ("ray", "torch") if importlib.util.find_spec(name) is None]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    facts = {"path": path, "memory": psutil.virtual_memory().total, "missing": " ".join(missing)}
    yield pa.RecordBatch.from_pylist([facts])


def start(session: SparkSession, timeout: float, stack: contextlib.ExitStack) -> Size:
    """Start Ray on the executors, and leave on ``stack`` what stops it."""
    conf = dict(session.sparkContext.getConf().getAll())
    deadline = time.monotonic() + min(timeout, _EXECUTOR_WAIT_SECONDS)
    expected = expected_executors(conf)
    while len(cores := patches.executor_cores(session)) < expected and time.monotonic() < deadline:
        time.sleep(0.2)
    size = plan(conf, cores)
    with spark_jobs.readable_errors():
        schema = "path string, memory long, missing string"
        probe = spark_jobs.map_batches(session.range(0, 1, 1, 1), _describe_executor, schema)
        (executor,) = probe.collect()
    if executor.missing:
        raise ClusterError(f"Spark's executors lack {executor.missing}. Install it there.")
    shared = {**ray_embedded.secure(stack), **ray_embedded.NO_REPORTS}
    path = os.pathsep.join([os.path.dirname(sys.executable), executor.path])
    import ray
    from ray.util import spark as launcher

    globals()["StartHook"] = _start_hook({**shared, "PATH": path}, stack)
    wanted = {
        **ray_embedded.private_home(stack),
        "RAY_ON_SPARK_START_HOOK": f"{__name__}.StartHook",
    }
    text = conf.get("spark.executor.memory", "1g")
    memory = parse_bytes("spark.executor.memory", text + "m" * text.isdigit())
    chatter = logging.getLogger("ray.util.spark")
    stack.callback(chatter.setLevel, chatter.level)
    chatter.setLevel(logging.ERROR)
    try:
        with environment.variables(wanted), patches.ray_on_spark(session, memory):
            address, _ = launcher.setup_ray_cluster(
                max_worker_nodes=size.nodes,
                num_cpus_worker_node=size.cpus,
                num_gpus_worker_node=size.gpus,
                memory_worker_node=executor.memory // 4,
                object_store_memory_worker_node=min(executor.memory // 16, 2 << 30),
                head_node_options={"include_dashboard": False},
                ray_temp_root_dir=None,
            )
    except Exception as error:
        raise ClusterError(
            f"Ray did not start on the executors: {error.__cause__ or error}\n"
            f"Install 'ray[default]' on the driver and the executors, {_ELSEWHERE}."
        ) from error
    ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    joined = sum(node["Alive"] for node in ray.nodes()) - 1
    if joined < size.nodes:
        raise ClusterError(
            f"Only {joined} of {size.nodes} Ray nodes started. Check that no other job holds the "
            "executors' cores, and see the executors' logs."
        )
    return size


def _start_hook(variables: dict[str, str], stack: contextlib.ExitStack) -> type:
    """Return Ray's hook. It takes variables to the nodes, which a command line would show."""
    from ray.util.spark import shutdown_ray_cluster
    from ray.util.spark.databricks_hook import DefaultDatabricksRayOnSparkStartHook
    from ray.util.spark.start_hook_base import RayOnSparkStartHook

    on_databricks = "DATABRICKS_RUNTIME_VERSION" in os.environ
    base: Any = DefaultDatabricksRayOnSparkStartHook if on_databricks else RayOnSparkStartHook

    class StartHook(base):
        def __init__(self) -> None:
            super().__init__(False)

        def custom_environment_variables(self) -> dict[str, str]:
            return {**super().custom_environment_variables(), **variables}

        def on_cluster_created(self, cluster: RayClusterOnSpark) -> None:
            super().on_cluster_created(cluster)
            stack.enter_context(janitor.ending(cluster.head_proc))  # Ray does not wait for it.
            stack.callback(lambda: cluster.is_shutdown or shutdown_ray_cluster())

    return StartHook
