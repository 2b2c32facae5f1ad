"""Describes the executors of a classic Spark session, from its settings and its scheduler."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orca._runtime.arguments import parse_bytes
from orca._runtime.cluster import patches, spark_session
from orca._runtime.log import warn

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_WAIT_SECONDS = 60
# Stands for no limit.
_MANY = 1000
# A worker's process takes about half of this before it holds a row.
_LEAST_BYTES = 1 << 30


@dataclass(frozen=True)
class Executors:
    """A read-only view of the Spark settings that concern executors."""

    conf: dict[str, str]

    @classmethod
    def of(cls, session: SparkSession) -> Executors:
        """Read a session's settings."""
        return cls(dict(session.sparkContext.getConf().getAll()))

    def _number(self, key: str, default: float = 0) -> float:
        return float(self.conf.get(f"spark.{key}", default))

    def _bytes(self, key: str, default: str = "0") -> int:
        text = self.conf.get(f"spark.{key}", default)
        return 0 if text == "0" else parse_bytes(f"spark.{key}", text + "m" * text.isdigit())

    @property
    def dynamic(self) -> bool:
        """Whether Spark asks for executors as tasks wait, and gives idle ones back."""
        enabled = self.conf.get("spark.dynamicAllocation.enabled", "").lower() == "true"
        return enabled and self.conf["spark.master"].partition("[")[0] != "local"

    @property
    def task_cpus(self) -> int:
        """The cores of one task."""
        return int(self._number("task.cpus", 1))

    @property
    def gpus(self) -> int:
        """The GPUs of one executor."""
        return int(self._number("executor.resource.gpu.amount"))

    @property
    def task_gpus(self) -> float:
        """The GPUs that every task takes."""
        return self._number("task.resource.gpu.amount")

    @property
    def heap(self) -> int:
        """The size of an executor's JVM heap, in bytes."""
        return self._bytes("executor.memory", "1g")

    @property
    def cap(self) -> int | None:
        """How many executors of all kinds the application may have, if that is known."""
        master = self.conf["spark.master"]
        if master.startswith("local-cluster["):
            return int(master.split("[")[1].split(",")[0])
        total = self._number("cores.max")
        each = self._number("executor.cores")
        known = master.startswith("spark://") and total and each
        return max(1, int(total // each)) if known else None

    @property
    def expected(self) -> int:
        """How many executors the settings ask for, at least one."""
        keys = ["executor.instances"]
        if self.dynamic:
            keys += ["dynamicAllocation.initialExecutors", "dynamicAllocation.minExecutors"]
        named = int(max(map(self._number, keys)))
        if self.dynamic and named:
            return min(named, self.cap or named)
        return self.cap or named or 1

    @property
    def most(self) -> int | None:
        """The most executors that the cluster can grow to, or None if it does not grow."""
        if self.dynamic:
            limit = self._number("dynamicAllocation.maxExecutors", _MANY)
            return int(min(limit, self.cap or _MANY))
        return int(self._number("databricks.clusterUsageTags.clusterMaxWorkers")) or None

    @property
    def address_limit(self) -> str:
        """A sentence for errors if Spark limits the address space of its tasks, or else ""."""
        total = self._bytes("executor.pyspark.memory")
        if not total:
            return ""
        return (
            f"spark.executor.pyspark.memory divides {total >> 20} MiB of address space among an "
            "executor's cores, and torch maps several GiB that it never uses. Leave that setting "
            "out, and give the memory as spark.executor.memoryOverhead."
        )

    def allowance(self) -> int | None:
        """Return the bytes that a YARN or Kubernetes container leaves to Python, or else None.

        The container is killed if it exceeds them, so this warns if they are too few for a worker.
        """
        master = self.conf["spark.master"]
        if not master.startswith(("yarn", "k8s")):
            return None
        share = self._number("kubernetes.memoryOverheadFactor", 0.1) if "k8s" in master else 0.1
        share = self._number("executor.memoryOverheadFactor", share)
        usual = max(int(self.heap * share), self._bytes("executor.minMemoryOverhead", "384m"))
        allowed = self._bytes("executor.memoryOverhead") or usual
        if allowed < _LEAST_BYTES:
            warn(
                f"An executor's container leaves Python {allowed >> 20} MiB, and is killed if its "
                "workers take more. Set spark.executor.memoryOverhead to 2g or more a worker."
            )
        return allowed


def live_cores(session: SparkSession) -> list[int]:
    """Return the core count of each live executor. In local mode that is the driver."""
    if spark_session.is_local(session):
        return [int(patches.local_cores(session))]
    return patches.executor_cores(session)


def await_expected(session: SparkSession, timeout: float) -> list[int]:
    """Wait a limited time for the executors that Spark asked for, and return their core counts."""
    executors = Executors.of(session)
    deadline = time.monotonic() + min(timeout, _WAIT_SECONDS)
    expected = 0 if executors.dynamic or spark_session.is_local(session) else executors.expected
    while len(cores := live_cores(session)) < expected and time.monotonic() < deadline:
        time.sleep(0.2)
    return cores
