"""Start Spark and Ray, or use running ones, and stop them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from orca._runtime import files
from orca._runtime.arguments import check_choice, check_count, parse_bytes
from orca._runtime.cluster import spark_session
from orca._runtime.cluster.runtime import RUNTIME, RayCluster

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

__all__ = ["OrcaContext", "init_orca_context", "stop_orca_context"]


def init_orca_context(
    cluster_mode: str = "local",
    cores: int | None = None,
    memory: str = "2g",
    num_nodes: int = 1,
    init_ray_on_spark: bool = False,
    *,
    master: str | None = None,
    conf: Mapping[str, object] | None = None,
    ray_address: str | None = None,
    staging_dir: str | os.PathLike[str] | None = None,
) -> SparkContext | None:
    """Start Spark, or use the session that is already running.

    Args:
        cluster_mode: ``local``, ``spark-submit``, ``standalone``, ``yarn`` or ``k8s``. In a program
            launched by spark-submit, its settings take precedence in every mode.
        cores: The number of cores on each node. By default, the CPUs that this process may use.
        memory: The memory of each executor, or of the JVM in local mode.
        num_nodes: The number of executors to ask for.
        init_ray_on_spark: Start Ray now rather than on first use, even if the installed Ray has no
            token authentication.
        master: Spark's master URL, or ``sc://host:port`` for Spark Connect.
        conf: Further Spark settings.
        ray_address: The address of an existing Ray cluster to run the workers on.
        staging_dir: A folder or URL that Spark and the workers both reach. Rows and predictions
            then travel through it as Parquet instead of being streamed.

    Returns:
        The SparkContext, or None on Spark Connect.

    Examples:
        >>> from orca import init_orca_context, stop_orca_context
        >>> sc = init_orca_context(cores=2, memory="1g")
        >>> sc.master
        'local[2]'
        >>> stop_orca_context()
    """
    check_choice("cluster_mode", cluster_mode, spark_session.MODES)
    check_count("cores", cores, optional=True)
    check_count("num_nodes", num_nodes)
    settings = {key: _setting(value) for key, value in (conf or {}).items()}
    master = master or settings.get("spark.master")
    if not spark_session.is_submitted() and spark_session.live_session() is None:
        _check_master(cluster_mode, master, num_nodes)
    RUNTIME.configure(
        spark_session.Options(
            cluster_mode=cluster_mode,
            cores=cores,
            memory=parse_bytes("memory", memory),
            num_nodes=num_nodes,
            master=master,
            conf=settings,
            ray_address=ray_address,
            staging_dir=None if staging_dir is None else files.normalise(staging_dir),
        )
    )
    session = RUNTIME.session()
    if init_ray_on_spark:
        RUNTIME.ray(session)
    return OrcaContext.get_spark_context()


def _setting(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _check_master(mode: str, master: str | None, num_nodes: int) -> None:
    if (master or os.environ.get("SPARK_REMOTE", "")).startswith("sc://"):
        return
    if mode == "spark-submit":
        raise ValueError(
            'cluster_mode="spark-submit" needs a program launched by spark-submit. '
            'Launch it so, or use cluster_mode="local".'
        )
    if mode == "local" and num_nodes != 1:
        raise ValueError(f"Local mode has one node, not {num_nodes}. Choose another cluster_mode.")
    prefix = {"local": "local", "standalone": "spark://", "yarn": "yarn", "k8s": "k8s://"}[mode]
    if not (master or mode).startswith(prefix):
        raise ValueError(
            f"cluster_mode={mode!r} needs a master that starts with {prefix!r}, not {master!r}."
        )
    if mode == "yarn" and not {"HADOOP_CONF_DIR", "YARN_CONF_DIR"} & set(os.environ):
        raise ValueError('cluster_mode="yarn" needs HADOOP_CONF_DIR or YARN_CONF_DIR to be set.')


def stop_orca_context() -> None:
    """Release all workers, and stop Spark and Ray if orca started them.

    It is safe to call more than once, and runs automatically when the program ends.

    Examples:
        >>> from orca import init_orca_context, stop_orca_context
        >>> sc = init_orca_context(cores=2)
        >>> stop_orca_context()
        >>> init_orca_context(cores=1).master  # New settings take effect only after a stop.
        'local[1]'
        >>> stop_orca_context()
    """
    RUNTIME.stop()


class RayContext:
    """Describes the Ray cluster in use. ``OrcaContext.get_ray_context`` returns it."""

    @property
    def num_ray_nodes(self) -> int:
        """The number of nodes that can run workers."""
        return len(RayCluster.nodes())

    @property
    def ray_node_cpu_cores(self) -> int:
        """The number of cores of the smallest node that can run workers."""
        return int(min((node["Resources"]["CPU"] for node in RayCluster.nodes()), default=0))


_RAY_CONTEXT = RayContext()


class _Settings(type):
    @property
    def pandas_read_backend(cls) -> str:
        """How ``orca.data.pandas`` fetches files: ``"spark"`` or ``"pandas"``."""
        return RUNTIME.pandas_read_backend

    @pandas_read_backend.setter
    def pandas_read_backend(cls, value: str) -> None:
        check_choice("pandas_read_backend", value, ("spark", "pandas"))
        RUNTIME.pandas_read_backend = value


class OrcaContext(metaclass=_Settings):
    """Gives access to the Spark session and the Ray cluster, and starts them if necessary.

    Attributes:
        pandas_read_backend (str): How the readers of ``orca.data.pandas`` fetch files. ``"spark"``,
            the default, splits large files and can use Spark's file systems. ``"pandas"`` reads
            each file whole, through fsspec.

    Examples:
        >>> from orca import OrcaContext
        >>> OrcaContext.get_spark_session().range(3).count()
        3
    """

    @staticmethod
    def get_spark_session() -> SparkSession:
        """Return the SparkSession."""
        return RUNTIME.session()

    @staticmethod
    def get_spark_context() -> SparkContext | None:
        """Return the SparkContext, or None on Spark Connect."""
        session = RUNTIME.session()
        return None if spark_session.is_connect(session) else session.sparkContext

    @staticmethod
    def get_ray_context() -> RayContext:
        """Start Ray if necessary, and return its ``num_ray_nodes`` and ``ray_node_cpu_cores``.

        Returns:
            An object with those two attributes.
        """
        RUNTIME.ray()
        return _RAY_CONTEXT
