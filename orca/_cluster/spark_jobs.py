"""Running Python in Spark's tasks: shipping the code, cancelling, and readable failures."""

import contextlib
import re
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from orca._cluster import spark_session
from orca._cluster.shipping import Parcel
from orca.errors import ClusterError, DataError


def is_dataframe(data: Any) -> bool:
    """Whether this is a Spark DataFrame, told without importing pyspark."""
    return hasattr(type(data), "mapInArrow")


def shipped(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a function that also runs where orca and the user's modules are not installed."""
    parcel: Any = Parcel(function)

    def run(batches):  # type: ignore[no-untyped-def]  # Spark would act on annotations.
        return parcel(batches)

    return run


def map_batches(frame: Any, function: Callable[[Any], Any], schema: Any) -> Any:
    """Return ``frame.mapInArrow`` of a shipped function."""
    return frame.mapInArrow(shipped(function), schema)


def by_position(frame: Any) -> Any:
    """Rename the columns ``c0``, ``c1`` and so on, so that no user's name is ever parsed."""
    return frame.toDF(*(f"c{index}" for index in range(len(frame.columns))))


def task_origin() -> tuple[int, int]:
    """In a task: its partition, and a number that no other attempt has."""
    from pyspark import TaskContext

    context = TaskContext.get()
    assert context is not None
    return context.partitionId(), context.taskAttemptId()


@contextlib.contextmanager
def readable_errors() -> Iterator[None]:
    """Raise what a task raised, where that is orca's or the set-up's, without the JVM's stack."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith(("pyspark", "py4j")):
            raise
        text = str(error)
        if found := re.search(
            r"^\s*orca\.[\w.]*?(Data|Cluster|Unreachable)Error: (.*)", text, re.M
        ):
            raise (DataError if found[1] == "Data" else ClusterError)(found[2]) from None
        if found := re.search(r"ModuleNotFoundError: No module named ('.*?')", text):
            raise ClusterError(
                f"Spark's Python workers lack the module {found[1]}. Install it on the executors, "
                "or point PYSPARK_PYTHON at an environment that has it."
            ) from None
        if found := re.search(r"Python in worker has different version.*", text):
            raise ClusterError(
                f"{found[0].partition(', PySpark')[0]}. Point PYSPARK_PYTHON at the same minor "
                "version of Python as the driver's."
            ) from None
        if found := re.search(r'Cannot run program (".*?")', text):
            raise ClusterError(
                f"The executors have no Python at {found[1]}. Set PYSPARK_PYTHON to theirs."
            ) from None
        raise


@contextlib.contextmanager
def sparing_other_jobs() -> Iterator[None]:
    """Set aside pyspark's handler of Ctrl-C, which would cancel every job of the application."""
    handler = signal.getsignal(signal.SIGINT)
    sparks = (getattr(handler, "__module__", None) or "").startswith("pyspark.")
    if not sparks or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


class BackgroundJob:
    """Spark actions on a thread of their own, which can be cancelled without touching others."""

    def __init__(self, session: Any, action: Callable[[], Any]) -> None:
        self.future: Future[Any] = Future()
        self._session = session
        self._tag = f"orca-{uuid.uuid4().hex}"
        self._connect = spark_session.is_connect(session)
        if self._connect:
            thread = threading.Thread(target=self._run, args=(action,), daemon=True)
        else:
            from pyspark import InheritableThread

            thread = InheritableThread(target=self._run, args=(action,), daemon=True)
        thread.start()

    def _run(self, action: Callable[[], Any]) -> None:
        try:
            with readable_errors():
                if self._connect:
                    self._session.addTag(self._tag)
                else:
                    self._session.sparkContext.addJobTag(self._tag)
                self.future.set_result(action())
        except BaseException as error:
            self.future.set_exception(error)

    def cancel(self) -> None:
        """Stop the job if it still runs."""
        for _ in range(10):  # Again and again, as it may not have been submitted yet.
            if self.future.done():
                return
            with contextlib.suppress(Exception):
                if self._connect:
                    self._session.interruptTag(self._tag)
                else:
                    self._session.sparkContext.cancelJobsWithTag(self._tag)
            wait([self.future], timeout=0.3)
