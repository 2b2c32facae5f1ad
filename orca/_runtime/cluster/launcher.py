"""Launches processes on Spark's executors, each within one long task.

These are ordinary tasks. Unlike a barrier stage, they work under dynamic allocation.
"""

from __future__ import annotations

from concurrent.futures import wait
from typing import TYPE_CHECKING

from orca._runtime.cluster import spark_session
from orca._runtime.cluster.executors import Executors
from orca._runtime.cluster.long_task import RankLaunchSpec, Role, task_for
from orca._runtime.cluster.rank_listener import RankListener
from orca._runtime.cluster.spark_jobs import BackgroundJob
from orca.errors import ClusterError

if TYPE_CHECKING:
    from pyspark.resource import ResourceProfile
    from pyspark.sql import SparkSession


class LongTasks:
    """A Spark job whose long-running tasks each start one process.

    The processes connect to the driver, because executors can always reach it.
    """

    def __init__(
        self,
        session: SparkSession,
        role: Role,
        count: int,
        cpus: int,
        gpus: int,
        own_executors: bool = False,
    ) -> None:
        """Start the job.

        Args:
            session: A classic session.
            role: What each process does. It travels in the task, which no log or UI shows.
            count: The number of tasks.
            cpus: The cores that each task holds.
            gpus: The GPUs that each task holds.
            own_executors: Under dynamic allocation, keep other tasks off their executors even if
                these ask for no more than others do.
        """
        self.count = count
        self._executors = executors = Executors.of(session)
        public = bound = "127.0.0.1"
        if not spark_session.is_local(session):
            public = executors.conf["spark.driver.host"]
            bound = executors.conf.get("spark.driver.bindAddress", public)
        self.listener = RankListener(bound, count)
        try:
            launch_spec = RankLaunchSpec(
                (public.strip("[]"), self.listener.port), self.listener.token, role, gpus
            )
            numbers = session.sparkContext.parallelize(range(count), count)
            tasks = numbers.mapPartitions(task_for(launch_spec))
            if own_executors or cpus != executors.task_cpus or gpus > executors.task_gpus:
                tasks = tasks.withResources(profile_for(executors, cpus, gpus))
            self._job = BackgroundJob(session, tasks.collect)
        except BaseException:
            self.listener.close()
            raise

    def have_ended(self) -> bool:
        """Whether the job is over, so that no more processes will arrive."""
        return self._job.future.done()

    def raise_failure(self) -> None:
        """Raise the error that ended the job, if there was one."""
        try:
            self._job.future.result()
        except Exception as error:
            if not self._executors.address_limit:
                raise
            reason = str(error).strip().partition("\n")[0]
            raise ClusterError(f"{reason} {self._executors.address_limit}") from None

    def cancel(self, after: float = 0) -> None:
        """Give the job ``after`` seconds to end, then cancel the tasks that still run or wait."""
        wait([self._job.future], after)
        self._job.cancel()


def profile_for(executors: Executors, cpus: int, gpus: int) -> ResourceProfile:
    """Return the resource profile for tasks that each hold ``cpus`` cores and ``gpus`` GPUs."""
    from pyspark import resource

    task = resource.TaskResourceRequests().cpus(cpus)
    if gpus:
        task.resource("gpu", gpus)
    builder = resource.ResourceProfileBuilder().require(task)
    if gpus and executors.dynamic:
        # Spark starts new executors for a profile. They inherit cores and memory, but no GPUs.
        conf = executors.conf
        executor = resource.ExecutorResourceRequests().resource(
            "gpu",
            executors.gpus,
            conf.get("spark.executor.resource.gpu.discoveryScript", ""),
            conf.get("spark.executor.resource.gpu.vendor", ""),
        )
        if "spark.executor.cores" in conf:
            executor.cores(int(conf["spark.executor.cores"]))
        builder.require(executor)
    return builder.build
