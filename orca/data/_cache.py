"""WorkerCache, which keeps a DataFrame's rows on the workers' machines between calls."""

import threading
from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar

from orca._arrow.selection import is_name


class Holding(Protocol):
    """The cached rows, which the driver attaches to a WorkerCache on its first use."""

    def close(self) -> None:
        """Free the rows."""


Held = TypeVar("Held", bound=Holding)


class WorkerCache:
    """Keeps data on the workers' machines, so that Spark computes and sends it only once.

    Pass it as ``data`` or ``validation_data``. The rows are sent at the first ``fit`` or
    ``evaluate``, and stay until ``release()``, the end of a ``with`` block or
    ``stop_orca_context()``. Any estimator may use them, with any of the columns.

    Workers on one host share one copy, and what exceeds ``worker_memory`` goes to a file. Lost rows
    are computed again, with a warning if they have changed. A seed gives the same weights as
    without the cache, except that spilled rows may be shuffled differently.

    Args:
        data: A Spark DataFrame or SparkXShards. Other tables are accepted, but read on each use.
        columns: The top-level columns to keep. By default all are kept.

    Examples:
        >>> from torch import nn
        >>> from orca import OrcaContext
        >>> from orca.data import WorkerCache
        >>> from orca.learn.pytorch import Estimator
        >>> df = OrcaContext.get_spark_session().range(8).selectExpr("sin(id) x", "cos(id) y")
        >>> model = nn.Linear(1, 1)
        >>> estimator = Estimator.from_torch(model=model, loss=nn.MSELoss, backend="local")
        >>> with WorkerCache(df) as cached, estimator:
        ...     for _ in range(2):  # Only the first call reads from Spark.
        ...         stats = estimator.evaluate(cached, feature_cols="x", label_cols="y")
        >>> stats["num_samples"]
        8
    """

    def __init__(self, data: Any, columns: Any = None) -> None:
        if isinstance(data, WorkerCache) or data is None or callable(data):
            raise TypeError(f"WorkerCache takes a table or shards, not a {type(data).__name__}.")
        if columns is not None:
            columns = [columns] if is_name(columns) else list(columns)
            if not columns or not all(map(is_name, columns)):
                raise TypeError(f"columns takes a name or a list of names, not {columns!r}.")
            columns = list(dict.fromkeys(map(str, columns)))
        self.data = data
        self.columns: list[str] | None = columns
        self._holding: Any = None
        self._lock = threading.Lock()

    def __orca_holding__(self, make: Callable[[], Held]) -> Held:
        with self._lock:
            self._holding = self._holding or make()
            return self._holding

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerCache, (self.data, self.columns)

    def release(self) -> None:
        """Free the rows' memory and files. The next use sends the rows again."""
        with self._lock:
            holding = self._holding
            self._holding = None
        if holding is not None:
            holding.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
