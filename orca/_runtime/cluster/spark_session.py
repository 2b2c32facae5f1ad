"""Finds, starts and stops the SparkSession."""

from __future__ import annotations

import contextlib
import glob
import importlib.util
import itertools
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from orca._runtime.cluster import environment, janitor, patches
from orca._runtime.log import logger
from orca.errors import ClusterError

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import DataFrame, SparkSession

MODES = ("local", "spark-submit", "standalone", "yarn", "k8s")
_TASK_PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "task_path")
_caching: weakref.WeakSet[SparkSession] = weakref.WeakSet()


@dataclass(frozen=True)
class Options:
    """The arguments of ``init_orca_context``."""

    cluster_mode: str = "local"
    cores: int | None = None
    memory: int = 2 << 30
    num_nodes: int = 1
    master: str | None = None
    conf: dict[str, str] = field(default_factory=dict)
    ray_address: str | None = None
    staging_dir: str | None = None


def is_connect(session: SparkSession | DataFrame) -> bool:
    """Whether a session, or a DataFrame, belongs to Spark Connect."""
    return any(each.__module__.startswith("pyspark.sql.connect") for each in type(session).__mro__)


def is_local(session: SparkSession) -> bool:
    """Whether a session's tasks are known to run on this machine."""
    return not is_connect(session) and str(session.sparkContext.master).split("[")[0] == "local"


def has_executors(session: SparkSession) -> bool:
    """Whether a session has a cluster's executors, on which orca can launch processes."""
    return not is_connect(session) and not is_local(session)


def is_alive(session: SparkSession) -> bool:
    """Whether a session has not been stopped."""
    if is_connect(session):
        return not session.is_stopped  # type: ignore[attr-defined]
    return patches.is_running(session.sparkContext)


def require_context(session: SparkSession, feature: str) -> SparkContext:
    """Return the SparkContext that a feature needs."""
    if is_connect(session):
        raise ClusterError(f"{feature} needs a SparkContext, and Spark Connect has none.")
    return session.sparkContext


def live_session() -> SparkSession | None:
    """Return the session that this process already has, or None. Starts nothing."""
    if sys.modules.get("pyspark") is None:
        return None
    from pyspark import sql
    from pyspark.errors import PySparkException

    for module in (sql, sys.modules.get("pyspark.sql.connect.session")):
        with contextlib.suppress(PySparkException):
            if module is not None and is_alive(session := module.SparkSession.active()):
                return session
    context = patches.spark_state("active_spark_context")
    return None if context is None else sql.SparkSession(context)


def setting(session: SparkSession, key: str, default: str) -> str:
    """Return a session's setting, or Spark's default where it may not be read, as on serverless."""
    from pyspark.errors import AnalysisException

    try:
        return str(session.conf.get(key, default))
    except AnalysisException:
        return default


def can_cache(session: SparkSession) -> bool:
    """Whether a session caches. Serverless compute refuses each such call."""
    from pyspark.errors import PySparkException

    if is_connect(session) and session not in _caching:
        try:
            session.range(0).cache().unpersist()
        except PySparkException as error:
            if "support" not in str(error).lower():
                raise
            return False
        _caching.add(session)
    return True


@contextlib.contextmanager
def coalescing_caches(session: SparkSession) -> Iterator[None]:
    """Let DataFrames cached in the block merge small partitions, as uncached ones do."""
    key = "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning"
    before = str(session.conf.get(key))
    session.conf.set(key, "true")
    try:
        yield
    finally:
        session.conf.set(key, before)


def require_connect() -> None:
    """Raise unless Spark Connect's client can run."""
    if not importlib.util.find_spec("grpc_status"):
        raise ImportError('Spark Connect needs the extra connect: pip install "pyspark[connect]"')


def release(version: str) -> tuple[int, ...]:
    """Return the first two numbers of a version."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def warn_of_mismatch(jvm: str | None = None) -> None:
    """Warn if pyspark's release differs from ``jvm``, or else from the Spark in SPARK_HOME."""
    import pyspark

    home = glob.escape(os.environ.get("SPARK_HOME", os.devnull))
    jars = [] if jvm else glob.glob(f"{home}/jars/spark-core_*-[0-9]*.jar")
    jvm = jvm or next(
        (os.path.basename(each).split("-")[2].removesuffix(".jar") for each in jars), None
    )
    if jvm and release(jvm) != release(pyspark.__version__):
        logger.warning(
            "Spark is %s, but pyspark is %s, from %s. They must be of one release: pip uninstall "
            "pyspark, and install orca with --no-deps to use the platform's own.",
            jvm,
            pyspark.__version__,
            os.path.dirname(pyspark.__file__),
        )


def time_zone(session: SparkSession | None) -> str | None:
    """Return the time zone of this session, or else of the live session, or else None."""
    session = session or live_session()
    return None if session is None else session.conf.get("spark.sql.session.timeZone")


def is_submitted() -> bool:
    """Whether spark-submit launched this program, and so has a JVM waiting for it."""
    return "PYSPARK_GATEWAY_PORT" in os.environ


def settings_for(options: Options) -> dict[str, str]:
    """Return the Spark settings of a cluster mode."""
    mode = options.cluster_mode
    master = options.master
    cores = options.cores or environment.usable_cpus()
    memory = f"{max(options.memory >> 20, 1)}m"
    settings = {"spark.app.name": "orca", "spark.ui.showConsoleProgress": "false"}
    if mode == "spark-submit" or is_submitted():
        return dict(options.conf)
    if mode == "local":
        settings |= {"spark.master": master or f"local[{cores}]", "spark.driver.memory": memory}
        settings |= {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
        return {**settings, "spark.ui.enabled": "false", **options.conf}
    settings |= {
        "spark.master": master or "yarn",
        "spark.executor.cores": str(cores),
        "spark.executor.memory": memory,
        "spark.executor.instances": str(options.num_nodes),
    }
    if mode == "standalone":
        settings["spark.cores.max"] = str(cores * options.num_nodes)
    elif not any(key.endswith("emoryOverheadFactor") for key in options.conf):
        # The workers live in the container, outside the JVM.
        settings["spark.executor.memoryOverhead"] = f"{max(options.memory >> 20, 1024 * cores)}m"
    return {**settings, **options.conf}


def start(options: Options) -> SparkSession:
    """Start a session."""
    import pyspark
    from pyspark.sql import SparkSession

    builder = SparkSession.builder
    remote = options.master if (options.master or "").startswith("sc://") else None
    if remote or os.environ.get("SPARK_REMOTE"):
        require_connect()
        builder = builder.remote(remote) if remote else builder
        return builder.config(map=dict(options.conf)).getOrCreate()
    warn_of_mismatch()
    settings = settings_for(options)
    local = options.cluster_mode == "local" and not is_submitted()
    wanted = {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "localhost"} if local else {}
    if is_submitted():
        submitted = patches.submitted_conf()
        settings = {key: value for key, value in settings.items() if not submitted.contains(key)}
    else:
        environment.require_java(17 if int(pyspark.__version__.split(".")[0]) >= 4 else 8)
        if options.cluster_mode in ("local", "standalone", "spark-submit"):
            wanted["PYSPARK_PYTHON"] = settings.get("spark.pyspark.python", sys.executable)
    variables = {name: value for name, value in wanted.items() if name not in os.environ}
    # A JVM that is up already would not see the path, and a zipped orca has no such folder.
    if local and patches.spark_state("gateway") is None and os.path.isdir(_TASK_PATH):
        settings.setdefault("spark.python.daemon.module", "orca_spark_daemon")
        paths = [os.environ.get("PYTHONPATH"), _TASK_PATH]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    quiet = local and "spark.log.level" not in settings
    try:
        with (
            environment.variables(variables),
            _without_banner() if quiet else contextlib.nullcontext(),
        ):
            session = builder.config(map=dict(settings)).getOrCreate()
            if quiet:  # Failures reach the caller as exceptions; the log would only repeat them.
                session.sparkContext.setLogLevel("FATAL")
    except Exception as error:
        _stop_jvm()
        cause = str(getattr(error, "java_exception", error)).strip().partition("\n")[0]
        raise ClusterError(
            f"Spark did not start in {options.cluster_mode} mode: {cause}"
        ) from error
    return session


@contextlib.contextmanager
def _without_banner() -> Iterator[None]:
    """Hide what a JVM writes to stderr while it starts, unless it fails. Later output shows."""
    original = os.dup(2)
    terminal = os.dup(2)
    reading, writing = os.pipe()
    end_of_banner = b"\0orca: started\n"

    def relay() -> None:
        with open(reading, "rb") as lines, open(terminal, "wb", buffering=0) as sink:
            held = list(itertools.takewhile(lambda line: not line.endswith(end_of_banner), lines))
            sink.writelines(held if failed else [])
            passed.set()
            sink.writelines(lines)

    failed = True
    passed = threading.Event()
    threading.Thread(target=relay, name="orca-jvm-stderr", daemon=True).start()
    os.dup2(writing, 2)
    try:
        yield
        failed = False
    finally:
        os.dup2(original, 2)
        os.write(writing, end_of_banner)
        passed.wait(1)
        os.close(writing)
        os.close(original)


def stop(session: SparkSession) -> None:
    """Stop a session that orca started, and its JVM."""
    with contextlib.suppress(Exception):  # The JVM may be gone already.
        session.stop()
    if not is_connect(session):
        _stop_jvm()


def _stop_jvm() -> None:
    # pyspark keeps its JVM until Python exits, with the first session's memory and class path.
    gateway = patches.spark_state("gateway")
    if process := getattr(gateway, "proc", None):
        with janitor.ending(process):
            patches.forget_gateway(gateway)
            process.stdin.close()  # The JVM's sign to exit.
