"""Starts Ray on Spark's executors, sized so that task slots stay free to feed it."""

from __future__ import annotations

import contextlib
import dataclasses
import socket
from typing import TYPE_CHECKING, Any

from orca._runtime.cluster import ray_embedded, spark_jobs, spark_session
from orca._runtime.cluster.executors import Executors, await_expected, live_cores
from orca._runtime.cluster.ray_nodes import Nodes, Size
from orca._runtime.log import warn
from orca.errors import ClusterError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_ELSEWHERE = "pass ray_address for a separate Ray cluster, or use backend='spark'"
_DYNAMIC_SECONDS = 120


def plan(executors: Executors, cores: list[int]) -> Size:
    """Give each executor's Ray node about three quarters of its cores, and all its GPUs."""
    wanted = executors.expected
    if not cores or (len(cores) < wanted and not executors.dynamic):
        raise ClusterError(
            f"Spark was asked for {wanted} executors and has {len(cores)}. Add machines to the "
            "cluster, or ask for fewer nodes, cores or memory."
        )
    task = executors.task_cpus
    least = min(cores)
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
    most = max(nodes, executors.most or 0)
    cpus = max(least - max(task, least // 4), 1)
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
    if not held or not spark_session.has_executors(session):
        return
    executors = Executors.of(session)
    total = sum(live_cores(session))
    if total - held < executors.task_cpus and not executors.most:
        raise ClusterError(
            f"Ray holds {held:g} of the executors' {total} cores, so Spark cannot run the tasks "
            "that feed it. Start Ray with a smaller num_cpus_worker_node, or let orca start it."
        )


def start(
    session: SparkSession, token: dict[str, str], timeout: float, stack: contextlib.ExitStack
) -> Nodes:
    """Start a head here and nodes on the executors, and push their cleanup onto ``stack``.

    Args:
        session: The session whose executors run the nodes.
        token: The variables that hold Ray's token.
        timeout: The seconds to wait for executors, and for their nodes.
        stack: What is unwound when the context stops.
    """
    executors = Executors.of(session)
    size = plan(executors, _cores(session, executors, timeout))
    size = dataclasses.replace(size, allowance=executors.allowance())
    if size.plain and size.nodes > 1:
        warn(
            "With dynamic allocation and no executor to spare, Ray's nodes may share an executor's "
            'cores. Raise spark.cores.max by one executor\'s cores, or pass backend="spark".'
        )
    # The tasks start, and import Ray, while the head does.
    nodes = Nodes(session, size, token)
    stack.callback(nodes.end)  # After the head, which would report each node as lost.
    head = ray_embedded.start_head(_driver_address(executors), stack)
    stack.enter_context(nodes.joining(head))
    if executors.dynamic:  # Nodes may still come while a group waits for its resources.
        nodes.wait(min(timeout, _DYNAMIC_SECONDS))
    elif (joined := nodes.wait(timeout)) < size.nodes:
        remedy = "Check that no other job holds the executors' cores, and see the executors' logs."
        raise ClusterError(
            f"After {timeout:g} s only {joined} of {size.nodes} Ray nodes have started. "
            f"{executors.address_limit or remedy}"
        )
    return nodes


def _cores(session: SparkSession, executors: Executors, timeout: float) -> list[int]:
    """Return the core count of each executor. If there is none yet, try to get one started."""
    if cores := await_expected(session, timeout):
        return cores
    if executors.dynamic and "spark.executor.cores" in executors.conf:
        return [int(executors.conf["spark.executor.cores"])]
    if executors.most:  # A task that waits makes the cluster add an executor.
        spark_jobs.within(session, session.range(0, 1, 1, 1).collect, timeout)
    return live_cores(session)


def _driver_address(executors: Executors) -> str:
    """Return the IP address at which the executors reach the driver."""
    host = executors.conf["spark.driver.host"].strip("[]")
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    # Like the JVM, it prefers IPv4.
    preferred = min(found, key=lambda each: each[0] != socket.AF_INET)
    return str(preferred[4][0])
