"""Cuts series into the rows that the forecaster's network takes.

A row has a place for each period of a stretch, oldest first. It serves ``context`` consecutive
*cuts*, each with a context before it and a horizon from it on, and the network draws its windows
from those. So a value is stored about twice, and not once for each window that it is in.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, hashing
from orca._arrow.encoding.kinds.sequence import AGE
from orca.events._chunks import Chunk, share_of
from orca.events._forecast.series import Series, SeriesReader

VALUES = "values"
KNOWN = "known"
# Each stretch of time is held out of one member of the network, which is validated on it.
MEMBERS = 4
# A training row's labels are its first cut, its number of cuts, and the number that gives a row the
# weight 1. Then follows, for each place, the member that it is held out of.
CUT_LABELS = 3


def known_name(name: str) -> str:
    """Return a known column's name in the rows. An encoder reads ``age`` as an event's."""
    return f"{name} (known)" if name == AGE else name


def static_name(name: str) -> str:
    """Return the name that a static column has in the rows."""
    return f"static {name}"


@dataclass(frozen=True)
class RowLayout:
    """The sizes and the columns of the rows."""

    context: int
    horizon: int
    known: list[str]
    static: list[str]

    @property
    def size(self) -> int:
        """The number of places in a row."""
        return 2 * self.context + self.horizon - 1

    def schema(self, types: dict[str, pa.DataType]) -> pa.Schema:
        """Return the rows' features, given the types of the events' columns."""
        kinds = {VALUES: pa.list_(pa.float64())}
        if self.known:
            fields = [(known_name(name), types[name]) for name in self.known]
            kinds[KNOWN] = pa.list_(pa.struct(fields))
        return pa.schema(kinds | {static_name(name): types[name] for name in self.static})

    def _features(self, series: Series, owners: np.ndarray, ages: np.ndarray) -> list[pa.Array]:
        events = series.events_at(owners[:, None], ages)
        values = series.values_of(events)
        is_future = np.broadcast_to(ages < 0, events.shape)
        values[is_future] = np.nan  # A backtest's later rows have theirs.
        columns = [arrays.from_numpy(values)]
        if self.known:
            # A row without a value is as a missing one.
            shown = np.where(np.isnan(values) & ~is_future, -1, events).ravel()
            fields = [series.column_of(name, shown) for name in self.known]
            known = pa.StructArray.from_arrays(fields, list(map(known_name, self.known)))
            columns.append(arrays.lists_of(known, np.full(len(owners), self.size)))
        return columns + [
            series.column_of(name, series.last_events[owners]) for name in self.static
        ]

    def to_forecast(self, series: Series, owners: np.ndarray) -> pa.RecordBatch:
        """Return a row for each of these series, whose last places are its horizon."""
        ages = self.size - 1 - self.horizon - np.arange(self.size)
        types = {name: each.type for name, each in series.chunk.columns.items()}
        return pa.record_batch(self._features(series, owners, ages), self.schema(types).names)

    def to_train(
        self, reader: SeriesReader, share: float, repeats: int, chunk: Chunk
    ) -> list[pa.Array]:
        """Return the features and the labels of a share of a chunk's rows, ``repeats`` times."""
        series = Series(reader, chunk)
        observed = series.observed
        oldest = np.zeros(chunk.entities, np.int64)
        np.maximum.at(oldest, chunk.owners[observed], series.ages[observed])
        targets = observed[series.ages[observed] < oldest[chunk.owners[observed]]]
        pairs = np.column_stack([chunk.owners[targets], series.ages[targets] // self.context])
        pairs = pairs[np.diff(pairs, axis=0, prepend=-1).any(1)]
        hashes = hashing.mix(chunk.id_hashes[pairs[:, 0]] + pairs[:, 1].astype(np.uint64))
        owners, blocks = np.repeat(pairs[share_of(hashes) <= share], repeats, 0).T

        latest = blocks * self.context
        ages = (latest + 2 * self.context - 1)[:, None] - np.arange(self.size)
        cuts = np.minimum(oldest[owners] - latest, self.context)
        # A short series weighs as much as a whole row, and the rest of a long one weighs less.
        whole = np.minimum(oldest[owners], self.context)
        stretches = (series.last[owners, None] - ages) // self.horizon
        members = hashing.mix(stretches.astype(np.uint64)) % np.uint64(MEMBERS)
        labels = np.column_stack([2 * self.context - cuts, cuts, whole, members.astype(np.int64)])
        return [*self._features(series, owners, ages), arrays.from_numpy(labels.astype(np.int32))]
