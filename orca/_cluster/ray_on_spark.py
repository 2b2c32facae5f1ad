"""Ray on Spark's executors, sized so that task slots stay free to feed it."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from orca._cluster import environment, janitor, patches, ray_embedded, spark_jobs, spark_session
from orca._cluster.executors import Executors, await_expected, live_cores
from orca._log import warn
from orca.errors import ClusterError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession
    from ray.util.spark.cluster_init import RayClusterOnSpark

_ELSEWHERE = "pass ray_address for a separate Ray cluster, or use backend='spark'"


@dataclass(frozen=True)
class Size:
    """How many Ray nodes to start, and what each takes from its executor."""

    nodes: int
    cpus: int
    gpus: int
    # How many there may come to be.
    most: int
    # Whether each is a task like any other, which takes one slot on any executor.
    plain: bool = False
    # The bytes that an executor's container leaves to its node, if it is in one.
    allowance: int | None = None


def is_possible(session: SparkSession) -> bool:
    """Whether Ray can run on this session's executors."""
    if spark_session.is_connect(session):
        return False
    return str(session.sparkContext.master).startswith(("spark://", "local-cluster[", "yarn"))


def plan(executors: Executors, cores: list[int]) -> Size:
    """Give each executor's Ray node about three quarters of its cores, and all its GPUs."""
    wanted = executors.expected
    if len(cores) < wanted and not executors.dynamic:
        raise ClusterError(
            f"Spark was asked for {wanted} executors and has {len(cores)}. Add machines to the "
            "cluster, or ask for fewer nodes, cores or memory."
        )
    task, least = executors.task_cpus, min(cores)
    if least <= task and not (executors.dynamic and executors.cap != wanted):
        raise ClusterError(
            f"An executor has {least} core(s) and a task takes {task}, so a Ray node would leave "
            f"no slot for the tasks that feed it. Set spark.executor.cores to {task + 1} or more, "
            f"{_ELSEWHERE}."
        )
    if (gpus := executors.gpus) and executors.task_gpus:
        raise ClusterError(
            f"Ray needs an executor's {gpus} GPU(s), but every Spark task asks for "
            f"{executors.task_gpus:g} too, so none could run to feed it. Set "
            "spark.task.resource.gpu.amount to 0."
        )
    nodes = wanted if executors.dynamic else len(cores)
    most, cpus = max(nodes, executors.most or 0), max(least - max(task, least // 4), 1)
    if not executors.dynamic or executors.cap is None:
        return Size(nodes, cpus, gpus, most)
    # Here a node's executor takes no other tasks, so those that feed it need one more.
    if nodes < executors.cap:
        return Size(nodes, cpus, gpus, min(most, executors.cap - 1))
    if gpus:
        raise ClusterError(
            f"With dynamic allocation Ray would take all {nodes} executor(s), and leave none to "
            "feed it. Raise spark.cores.max by one executor's cores, or turn that off."
        )
    return Size(nodes, cpus, gpus, nodes, plain=True)


def require_free_slot(session: SparkSession, ray_nodes: list[dict[str, Any]]) -> None:
    """Raise if a Ray cluster on the executors holds all of Spark's task slots."""
    resources = (node["Resources"] for node in ray_nodes)
    held = sum(each.get("CPU", 0) for each in resources if each.get("NODE_ID_AS_RESOURCE", 0) > 0)
    if not held or not is_possible(session):
        return
    executors, total = Executors.of(session), sum(live_cores(session))
    if total - held < executors.task_cpus and not executors.most:
        raise ClusterError(
            f"Ray holds {held:g} of the executors' {total} cores, so Spark cannot run the tasks "
            "that feed it. Start Ray with a smaller num_cpus_worker_node, or let orca start it."
        )


def _describe_executor(_: object) -> Iterator[object]:
    import importlib.util

    import pyarrow as pa

    from orca._cluster import memory

    missing = [name for name in ("ray", "torch") if importlib.util.find_spec(name) is None]
    facts = {"memory": min(memory.limits().values()), "missing": " ".join(missing)}
    yield pa.RecordBatch.from_pylist([facts])


class _OwnPath(str):
    """This machine's PATH with its Python's folder first, and when unpickled that machine's."""

    def __reduce__(self) -> tuple[Any, ...]:
        def find() -> str:  # Nested, so that it is pickled whole.
            folder = os.path.dirname(os.path.abspath(sys.executable))
            return os.pathsep.join([folder, os.environ.get("PATH", "")])

        return find, ()


def start(session: SparkSession, timeout: float, stack: contextlib.ExitStack) -> Size:
    """Start Ray on the executors, and leave on ``stack`` what stops it."""
    executors, cores = Executors.of(session), await_expected(session, timeout)
    if not executors.dynamic and not executors.most:
        plan(executors, cores)  # What is wrong shows before any task has to run.
    schema = "memory long, missing string"
    probe = spark_jobs.map_batches(session.range(0, 1, 1, 1), _describe_executor, schema)
    (executor,) = spark_jobs.within(session, probe.collect, timeout)
    if executor.missing:
        raise ClusterError(
            f"Spark's executors lack {executor.missing}. Install it there"
            + ', or pass backend="spark".' * (executor.missing == "ray")
        )
    size = plan(executors, live_cores(session) or cores)
    if size.plain and size.nodes > 1:
        warn(
            "With dynamic allocation and no executor to spare, Ray's nodes may share an executor's "
            'cores. Raise spark.cores.max by one executor\'s cores, or pass backend="spark".'
        )
    allowance = executors.allowance()
    memory = min(executor.memory, allowance or executor.memory)
    shared = {**ray_embedded.secure(stack), **ray_embedded.NO_REPORTS}
    import ray
    from ray.util import spark as launcher

    path = _OwnPath(_OwnPath().__reduce__()[0]())
    globals()["StartHook"] = _start_hook({**shared, "PATH": path}, stack)
    wanted = {
        **ray_embedded.private_home(stack),
        "RAY_ON_SPARK_START_HOOK": f"{__name__}.StartHook",
    }
    chatter = logging.getLogger("ray.util.spark")
    stack.callback(chatter.setLevel, chatter.level)
    chatter.setLevel(logging.ERROR)
    patched = patches.ray_on_spark(session, executors.heap, size.plain)
    try:
        with environment.variables(wanted), patched:
            address, _ = launcher.setup_ray_cluster(
                min_worker_nodes=size.nodes,
                max_worker_nodes=size.most,
                num_cpus_worker_node=size.cpus,
                num_gpus_worker_node=size.gpus,
                memory_worker_node=memory // 4,
                object_store_memory_worker_node=min(max(memory // 16, 80 << 20), 2 << 30),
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
    if joined < size.nodes and not executors.dynamic:
        raise ClusterError(
            f"Only {joined} of {size.nodes} Ray nodes started. Check that no other job holds the "
            "executors' cores, and see the executors' logs."
        )
    return dataclasses.replace(size, allowance=allowance)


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
