"""All that touches private parts of Ray, pyspark and py4j. Look here first after an upgrade.

A patch lasts for one ``with`` block, and only ever replaces a name that exists.
"""

from __future__ import annotations

import contextlib
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orca._runtime.cluster import environment
from orca._runtime.log import logger

if TYPE_CHECKING:
    from py4j.java_gateway import JavaGateway
    from pyspark import SparkConf, SparkContext
    from pyspark.sql import DataFrame, SparkSession

_NODE = "ray._private.node:Node"
_CONSTANTS = "ray._private.ray_constants"


@contextlib.contextmanager
def _patched(owner: object, name: str, wrap: Callable, loss: str = "") -> Iterator[None]:
    """Replace an attribute with ``wrap(original)`` for a block.

    If the attribute does not exist, nothing is patched, and a warning gives ``loss`` as the
    consequence. Leave ``loss`` empty if only speed is lost.
    """
    with contextlib.ExitStack() as stack:
        try:
            target = pkgutil.resolve_name(owner) if isinstance(owner, str) else owner
            original = getattr(target, name)
        except (ImportError, AttributeError):
            if loss:
                logger.warning("%s has no %s, so %s. Upgrade orca.", owner, name, loss)
        else:
            setattr(target, name, wrap(original))
            stack.callback(setattr, target, name, original)
        yield


@contextlib.contextmanager
def embedded_ray(home: str, on_network: bool = False) -> Iterator[None]:
    """Have ``ray.init`` start only what is used, and give workers this HOME.

    It stays on loopback, unless it is to be ``on_network``.
    """
    # Workers inherit the raylet's HOME. A runtime_env would cost each one more start of Python.
    at_home = environment.variables({"HOME": home})
    with (
        # Ray has read the variables for these two at import.
        _patched(_CONSTANTS, "ENABLE_RAY_CLUSTER", lambda _: on_network, "Ray may leave loopback"),
        _patched(_CONSTANTS, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", lambda _: False),
        # These would only report usage, autoscale and forward logs, at a second's start each.
        _patched(_NODE, "start_api_server", _skipped),
        _patched(_NODE, "start_monitor", _skipped),
        _patched(_NODE, "start_log_monitor", _skipped),
        _patched(_NODE, "start_raylet", at_home, "workers get a temporary HOME"),
        minimal_agent(),
        _patched("py4j.clientserver", "quiet_shutdown", _not_in_forks, "Spark calls may break")
        if "py4j.clientserver" in sys.modules
        else contextlib.nullcontext(),
    ):
        yield


def minimal_agent() -> contextlib.AbstractContextManager[None]:
    """Have a node start its dashboard agent as a Ray without extras does, with no server.

    The full agent takes seconds to load. It also runs the jobs that it is sent, and in Ray 2.52
    it asks for no token.
    """
    return _patched(
        "ray._private.utils", "get_dashboard_dependency_error", lambda _: lambda: ImportError()
    )


def _skipped(_: object) -> Callable[..., None]:
    return lambda *arguments, **keywords: None


def _not_in_forks(shut: Callable[[object], object]) -> Callable[[object], object]:
    """Wrap py4j's socket shutdown so that it does nothing in a forked child.

    Ray forks, and in the child py4j would shut the sockets of the parent's other threads.
    """
    parent = os.getpid()
    return lambda socket: os.getpid() == parent and shut(socket)


def reload_ray_token() -> None:
    """Have Ray read its variables for authentication again, as it keeps what it first found."""
    # Ray's own processes read them when they start, so without this the driver is locked out.
    with contextlib.suppress(ImportError, AttributeError):
        from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()


def executor_cores(session: SparkSession) -> list[int]:
    """Return the cores of each live executor."""
    executors = session.sparkContext._jsc.sc().statusStore().executorList(True)
    summaries = (executors.apply(index) for index in range(executors.size()))
    return [each.totalCores() for each in summaries if each.id() != "driver"]


def local_cores(session: SparkSession) -> int:
    """Return the threads of local mode, whatever ``spark.default.parallelism`` says."""
    threads = str(session.sparkContext.master).removeprefix("local").strip("[]").partition(",")[0]
    jvm: Any = session._jvm
    return int(jvm.Runtime.getRuntime().availableProcessors() if threads == "*" else threads or 1)


def collect_garbage(session: SparkSession) -> None:
    """Have the driver's JVM free the broadcasts that nothing uses."""
    jvm: Any = session._jvm
    jvm.System.gc()


def file_remover(session: SparkSession, broadcast: Any) -> Callable[[], bool]:
    """Return a function that removes a broadcast's file if the JVM has freed the broadcast.

    The function returns whether the broadcast was freed.
    """
    jvm: Any = session._jvm
    reference = jvm.java.lang.ref.WeakReference(broadcast._jbroadcast)
    path = Path(broadcast._path)

    def remove() -> bool:
        if unused := reference.get() is None:
            path.unlink(missing_ok=True)
        return unused

    return remove


def is_running(context: SparkContext) -> bool:
    """Whether a SparkContext has not been stopped."""
    return context._jsc is not None


def spark_state(name: str) -> Any:
    """Return pyspark's ``gateway`` to its JVM or its ``active_spark_context``, or else None."""
    return getattr(getattr(sys.modules["pyspark"], "SparkContext", None), f"_{name}", None)


def forget_gateway(gateway: JavaGateway) -> None:
    """Close the link to pyspark's JVM, so that the next session starts another."""
    from pyspark import SparkContext

    gateway.shutdown()
    SparkContext._gateway = SparkContext._jvm = None


def submitted_conf() -> SparkConf:
    """Return the settings that spark-submit was given."""
    from pyspark import SparkConf, SparkContext

    SparkContext._ensure_initialized()
    return SparkConf()


def partitions_and_bytes(frame: DataFrame) -> tuple[int, int] | None:
    """Return a DataFrame's partitions and Spark's estimate of its size, if its plan tells both."""
    with contextlib.suppress(Exception):  # Spark Connect has no plan here.
        query = frame._jdf.queryExecution()
        size = int(str(query.optimizedPlan().stats().sizeInBytes()))
        node = query.sparkPlan()
        while (name := node.nodeName()) in ("Project", "Filter"):
            node = node.child()
        if name == "Exchange" and str(node.shuffleOrigin().toString()) == "REPARTITION_BY_NUM":
            return node.outputPartitioning().numPartitions(), size
        if name == "InMemoryTableScan":
            cache = node.relation().cacheBuilder()
            loaded = cache.isCachedColumnBuffersLoaded()
            return (cache.cachedColumnBuffers().getNumPartitions(), size) if loaded else None
        if name == "Range":
            return node.numSlices(), size
        # Spark packs small files itself, so it takes many to make many partitions.
        if name.startswith("Scan ") and len(node.relation().location().inputFiles()) > 200:
            return node.inputRDD().getNumPartitions(), size
    return None
