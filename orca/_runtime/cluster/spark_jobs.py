"""Runs Python in Spark's tasks: ships the code, cancels jobs, and makes failures readable."""

from __future__ import annotations

import contextlib
import functools
import re
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from orca._runtime.cluster import spark_session
from orca._runtime.cluster.shipping import PickleWithSources
from orca.errors import ClusterError, DataError

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.types import StructType

T = TypeVar("T")
# Maps the pattern of a setup problem in a task's failure to the message to raise.
_FAULTS = {
    r"(?m)^\s*orca\.[\w.]*?(?:Cluster|Unreachable)Error: (.*)": "{}",
    r"ImportError: (A worker on .* another orca .*)": "{}",
    r"ModuleNotFoundError: No module named ('.*?')": "Spark's Python workers lack the module {}. "
    "Install it on the executors, or point PYSPARK_PYTHON at an environment that has it.",
    r"(?m)(Python in worker has different version.*?)(?:, PySpark|$)": "{}. Point PYSPARK_PYTHON "
    "at the same minor version of Python as the driver's.",
    r'Cannot run program (".*?")': "The executors have no Python at {}. "
    "Set PYSPARK_PYTHON to theirs.",
}


@functools.lru_cache(2)  # orca's sources, and the user's.
class _BroadcastBytes:
    """Bytes that are broadcast once, and that a task unpickles as plain bytes.

    Within each job, the sources would take it past 1 MB. pyspark then writes the job to a file,
    which stays on the driver until the application ends.
    """

    def __init__(self, context: SparkContext, content: bytes) -> None:
        self._broadcast = context.broadcast(content)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._broadcast, "value")


def shipped(session: SparkSession, function: Callable) -> Callable:
    """Return a function that also runs where orca and the user's modules are not installed."""
    packed: Any
    if spark_session.is_connect(session):
        packed = PickleWithSources(function)
    else:
        carry = functools.partial(_BroadcastBytes, session.sparkContext)
        packed = PickleWithSources(function, carry)

    def run(batches):  # type: ignore[no-untyped-def]  # Spark would act on annotations.
        return packed(batches)

    return run


def map_batches(frame: DataFrame, function: Callable, schema: StructType | str) -> DataFrame:
    """Return ``frame.mapInArrow`` of a shipped function."""
    return frame.mapInArrow(shipped(frame.sparkSession, function), schema)


def by_position(frame: DataFrame) -> DataFrame:
    """Rename the columns ``c0``, ``c1`` and so on, so that no user's name is ever parsed."""
    return frame.toDF(*(f"c{index}" for index in range(len(frame.columns))))


def task_origin() -> tuple[int, int]:
    """Return the running task's partition, and a number that is unique to its attempt."""
    from pyspark import TaskContext

    context = TaskContext.get()
    assert context is not None
    return context.partitionId(), context.taskAttemptId()


@contextlib.contextmanager
def readable_errors() -> Iterator[None]:
    """Re-raise a task's orca error or setup problem as an orca error, without the JVM's stack."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith(("pyspark", "py4j")):
            raise
        if found := re.search(r"(?m)^\s*orca\.[\w.]*?DataError: (.*)", str(error)):
            raise DataError(found[1]) from None
        for pattern, message in _FAULTS.items():
            if found := re.search(pattern, str(error)):
                raise ClusterError(message.format(found[1])) from None
        raise


@contextlib.contextmanager
def sparing_other_jobs() -> Iterator[None]:
    """Suspend pyspark's Ctrl-C handler, which would cancel every job of the application."""
    handler = signal.getsignal(signal.SIGINT)
    is_pysparks = (getattr(handler, "__module__", None) or "").startswith("pyspark.")
    if not is_pysparks or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def within(session: SparkSession, action: Callable[[], T], seconds: float) -> T:
    """Run a small Spark job and return its result, or raise if it gets no slot in time."""
    job = BackgroundJob(session, action)
    try:
        if wait([job.future], seconds).not_done:
            raise no_slot(seconds)
        return job.future.result()
    finally:
        job.cancel()


def no_slot(seconds: float) -> ClusterError:
    """Return the error for a job that Spark does not start."""
    return ClusterError(
        f"After {seconds:g} s Spark has no free slot for a task: the workers or other jobs hold "
        "all executors, or none has started. Let the application have one more executor, use "
        "fewer workers, or raise timeout."
    )


class BackgroundJob(Generic[T]):
    """Runs Spark actions on a thread, tagged so that cancelling them affects no other job."""

    def __init__(self, session: SparkSession, action: Callable[[], T]) -> None:
        self.future: Future[T] = Future()
        self._tag = f"orca-{uuid.uuid4().hex}"
        thread: Callable[..., threading.Thread]
        self._stop: Callable[[str], object]
        if spark_session.is_connect(session):
            thread = threading.Thread
            self._mark = session.addTag
            self._stop = session.interruptTag
        else:
            from pyspark import InheritableThread

            thread = InheritableThread
            context = session.sparkContext
            self._mark = context.addJobTag
            self._stop = context.cancelJobsWithTag
        thread(target=self._run, args=(action,), daemon=True).start()

    def _run(self, action: Callable[[], T]) -> None:
        try:
            with readable_errors():
                self._mark(self._tag)
                self.future.set_result(action())
        except BaseException as error:
            self.future.set_exception(error)

    def cancel(self) -> None:
        """Stop the job if it still runs."""
        for _ in range(10):  # Retry, as the job may not have been submitted yet.
            if self.future.done():
                return
            with contextlib.suppress(Exception):
                self._stop(self._tag)
            wait([self.future], timeout=0.3)
