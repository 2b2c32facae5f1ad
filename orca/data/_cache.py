"""Data whose rows stay beside the workers."""

import threading
from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar

from orca._arrow.selection import is_name


class Holding(Protocol):
    """What the engine keeps for a cache."""

    def close(self) -> None:
        """Free the rows."""


Held = TypeVar("Held", bound=Holding)


class WorkerCache:
    """Pass it in the place of ``data`` or ``validation_data``, and Spark computes the rows once.

    They move at the first ``fit`` or ``evaluate``, and stay until ``release()``, the end of a
    ``with`` block or the end of the context. Any estimator may use them, with any of the columns.

    Args:
        data: A Spark DataFrame or SparkXShards. Other tables are taken too, and read each time.
        columns: The top-level columns to keep. By default all are kept.
    """

    def __init__(self, data: Any, columns: Any = None) -> None:
        if isinstance(data, WorkerCache) or data is None or callable(data):
            raise TypeError(f"WorkerCache takes a table or shards, not a {type(data).__name__}.")
        if columns is not None:
            columns = [columns] if is_name(columns) else list(columns)
            if not columns or not all(map(is_name, columns)):
                raise TypeError(f"columns takes a name or a list of names, not {columns!r}.")
        self.data = data
        self.columns: list[str] | None = columns and list(dict.fromkeys(map(str, columns)))
        self._holding: Any = None
        self._lock = threading.Lock()

    def __orca_holding__(self, make: Callable[[], Held]) -> Held:
        with self._lock:
            self._holding = self._holding or make()
            return self._holding

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerCache, (self.data, self.columns)

    def release(self) -> None:
        """Free the rows' memory and files. If it is used again, they move again."""
        with self._lock:
            holding = self._holding
            self._holding = None
        if holding is not None:
            holding.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
