"""Groups and sorts local events, in the order that Spark gives them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orca._arrow import arrays


def ranks(column: pa.Array) -> np.ndarray:
    """Return integers that sort as Spark sorts the values: nulls first, and NaN last."""
    column = arrays.whole(column)
    kind = column.type
    if column.null_count == len(column):
        return np.zeros(len(column), np.int64)
    sortable = column
    if pa.types.is_map(kind):
        entry = pa.struct([kind.key_field, kind.item_field])
        return ranks(pa.ListArray.from_arrays(column.offsets, column.values.cast(entry)))
    if pa.types.is_struct(kind):
        sortable = pa.array(joint_ranks(column.flatten()))
    elif arrays.is_list(kind):
        # The ranks of a list's items, as big-endian bytes, sort as the list does.
        items = ranks(column.flatten()).astype(">u8")
        sizes = pc.list_value_length(column).fill_null(0).to_numpy()
        offsets = 8 * np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(items.tobytes())]
        sortable = pa.Array.from_buffers(pa.large_binary(), len(column), buffers)
    elif pa.types.is_float16(kind):
        sortable = pa.array(column.to_numpy(zero_copy_only=False).astype(np.float32))
    found = pc.rank(sortable, tiebreaker="dense").to_numpy().astype(np.int64)
    return np.where(column.is_null().to_numpy(zero_copy_only=False), 0, found)


def _nan_as_null(column: pa.Array) -> pa.Array:
    if not pa.types.is_floating(column.type):
        return column
    return pa.array(column.to_numpy(zero_copy_only=False), from_pandas=True)


def joint_ranks(columns: Sequence[pa.Array]) -> np.ndarray:
    """Return integers that sort as the rows of several columns do, and are equal for equal rows."""
    joint = ranks(columns[0])
    for column in columns[1:]:
        pairs = joint * (len(column) + 1) + ranks(column)
        _, joint = np.unique(pairs, return_inverse=True)
    return joint


def ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the integers of all ranges in one array, and the index of the range of each."""
    sizes = stops - starts
    owners = np.repeat(np.arange(len(sizes)), sizes)
    shifts = stops - np.cumsum(sizes)
    return np.arange(len(owners)) + shifts[owners], owners


class Ordered:
    """Events sorted by entity, then by time, then by their values.

    Attributes:
        rows: The row of the table at each position.
        entities: The entity's number at each position.
        ticks: The time at each position.
    """

    def __init__(self, entities: np.ndarray, ticks: np.ndarray, values: list[pa.Array]) -> None:
        self._distinct, moments = np.unique(ticks, return_inverse=True)
        keys = self._key(entities, moments)
        self.rows = np.argsort(keys)
        self._keys = keys[self.rows]
        self._order_ties(values)
        self.entities = entities[self.rows]
        self.ticks = ticks[self.rows]

    def _key(self, entities: np.ndarray, moments: np.ndarray | int) -> np.ndarray:
        return entities * (len(self._distinct) + 1) + moments

    def _order_ties(self, values: list[pa.Array]) -> None:
        equals_next = self._keys[1:] == self._keys[:-1]
        if not equals_next.any():
            return
        tied = np.flatnonzero(np.append(equals_next, False) | np.append(False, equals_next))
        rows = self.rows[tied]
        held = [column.take(rows) for column in values]
        # NaN sorts as null, and after it only where all else is equal.
        floats = [column for column in held if pa.types.is_floating(column.type)]
        keys = [*map(_nan_as_null, held), *floats]
        by_value = [ranks(column) for column in reversed(keys)]
        self.rows[tied] = rows[np.lexsort([rows, *by_value, self._keys[tied]])]

    def first(self, entities: np.ndarray) -> np.ndarray:
        """Return the position at which each entity's events begin."""
        return np.searchsorted(self._keys, self._key(entities, 0))

    def end_before(self, entities: np.ndarray, ticks: np.ndarray) -> np.ndarray:
        """Return the position after each entity's last event that is strictly before a time."""
        moments = np.searchsorted(self._distinct, ticks)
        return np.searchsorted(self._keys, self._key(entities, moments))
