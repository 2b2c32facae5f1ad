"""Sorts a local table's events into chunks."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from orca._arrow import arrays
from orca.data._frames import to_series
from orca.events import _ticks
from orca.events._chunks import Chunk, Result
from orca.events._local import LocalEvents, joined
from orca.events._order import Ordered, joint_ranks

if TYPE_CHECKING:
    from orca._model.replica import Replica
    from orca._serving.servable import Servable

T = TypeVar("T")


class LocalChunks:
    """Implements ``SortedEvents`` in this process."""

    def __init__(self, events: LocalEvents, names: list[str], later: LocalEvents | None) -> None:
        """Sort the events, and after them any later ones, which may lack some named columns."""
        self._events = events
        self.axis = events.axis
        self.scale = _ticks.scale_of(events.axis.type)
        tables = [events]
        if later is not None:
            self.scale = _ticks.common_scale(events.axis, later.axis)
            tables.append(later)

        ids = []
        for place, name in enumerate(events.layout.entity_names):
            ids.append(joined(name, [each.columns[each.layout.entity[place]] for each in tables]))
        entities = joint_ranks(ids)
        ticks = np.concatenate([each.ticks_on(self.scale) for each in tables])
        size = len(events.data)
        values = [events.columns[place] for place in events.layout.values]
        rows = Ordered(entities[:size], ticks[:size], values).rows
        if later is not None:
            rows = np.append(rows, size + np.argsort(ticks[size:], kind="stable"))
            rows = rows[np.argsort(entities[rows], kind="stable")]

        starts = np.flatnonzero(np.diff(entities[rows], prepend=-1))
        self._first_rows = rows[starts]
        columns = {name: joined(name, [_named(each, name) for each in tables]) for name in names}
        self.types = {name: each.type for name, each in columns.items()}
        self._whole = Chunk(
            np.append(starts, len(rows)),
            [each.take(self._first_rows) for each in ids],
            ticks[rows],
            rows >= size,
            {name: each.take(rows) for name, each in columns.items()},
        )

    def count(self) -> int:
        """Return the number of events."""
        return len(self._whole.ticks)

    def summaries(self, function: Callable[[Chunk], T]) -> list[T]:
        """Return the result of each chunk."""
        return list(map(function, self._whole.pieces()))

    def rows(self, function: Callable[[Chunk], list[pa.Array]], schema: pa.Schema) -> pa.Table:
        """Return the rows that the chunks give."""
        parts = [pa.record_batch(each, schema=schema) for each in self.summaries(function)]
        return pa.Table.from_batches(parts, schema)

    def results(self, function: Callable[[Chunk], Result], schema: pa.Schema) -> pd.DataFrame:
        """Return the chunks' results, after the entity's columns in the dtypes that they had."""
        owners = [np.zeros(0, np.int64)]
        parts = []
        first = 0
        for chunk in self._whole.pieces():
            numbers, columns = function(chunk)
            owners.append(first + numbers)
            parts.append(pa.record_batch(columns, schema=schema))
            first += chunk.entities
        rows = self._first_rows[np.concatenate(owners)]
        table = pa.Table.from_batches(parts, schema)
        result = {}
        for place in self._events.layout.entity:
            given = self._events.data.iloc[:, place]
            result[given.name] = pd.Series(given.array.take(rows), dtype=given.dtype)
        for name in table.column_names:
            result[name] = to_series(table[name])
        return pd.DataFrame(result)

    def check(self, function: Callable[[Chunk], object]) -> None:
        """Do nothing, as ``results`` raises at once."""

    def share(self, model: "Servable", built: Callable[[], "Replica"]) -> Callable[[], "Replica"]:
        """Return ``built``, as the chunks are in this process."""
        return built


def _named(table: LocalEvents, name: str) -> pa.Array:
    if name not in table.layout.names:
        return pa.nulls(len(table.data))
    return arrays.whole(table.columns[table.layout.names.index(name)])
