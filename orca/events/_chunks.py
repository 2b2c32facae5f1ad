"""Chunks of whole entities' sorted events, from which the recommender and the forecaster cut rows.

Spark's tasks and a local table give the same chunks, so the code that reads them is written once.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from orca._arrow import hashing
from orca._batches.feeds import times

if TYPE_CHECKING:
    from orca._model.replica import Replica
    from orca._serving.servable import Servable

T = TypeVar("T")
# A chunk ends with the entity that takes it beyond either of these.
CHUNK_EVENTS = 1 << 18
_CHUNK_ENTITIES = 1 << 12
# The columns of a result, and for each of its rows the entity's number in the chunk.
Result = tuple[np.ndarray, list[pa.Array]]


@dataclass(frozen=True)
class Chunk:
    """The events of some entities, by entity. Each one's later events follow its earlier ones."""

    # Where each entity's events begin, and last where they all end.
    offsets: np.ndarray
    # The entity's columns, with a value for each entity.
    ids: list[pa.Array]
    ticks: np.ndarray
    # Whether an event is of the second table, such as the future rows of a forecast.
    is_later: np.ndarray
    columns: dict[str, pa.Array]

    @property
    def entities(self) -> int:
        """The number of entities."""
        return len(self.offsets) - 1

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """The number of each event's entity."""
        return np.repeat(np.arange(self.entities), np.diff(self.offsets))

    @functools.cached_property
    def id_hashes(self) -> np.ndarray:
        """A hash of each entity, which depends neither on its chunk nor on the ids' widths."""
        ids = {str(place): _without_zeros(each) for place, each in enumerate(self.ids)}
        return hashing.of_rows(ids, 0)

    def name_of(self, entity: int) -> str:
        """Return an entity's ids as text for a message."""
        return ", ".join(repr(each[entity].as_py()) for each in self.ids)

    def pieces(self) -> Iterator["Chunk"]:
        """Yield the entities in chunks of bounded size."""
        starts = self.offsets[:-1]
        numbers = starts // CHUNK_EVENTS + np.arange(self.entities) // _CHUNK_ENTITIES
        borders = [*np.flatnonzero(np.diff(numbers, prepend=-1)), self.entities]
        for first, last in itertools.pairwise(borders):
            yield self.slice(first, last)

    def slice(self, first: int, last: int) -> "Chunk":
        """Return the entities from ``first`` up to ``last``."""
        offsets = self.offsets[first : last + 1]
        events = slice(offsets[0], offsets[-1])
        return Chunk(
            offsets - offsets[0],
            [each[first:last] for each in self.ids],
            self.ticks[events],
            self.is_later[events],
            {name: each[events] for name, each in self.columns.items()},
        )


class SortedEvents(Protocol):
    """Applies functions to the chunks of a table, in Spark's tasks or in this process."""

    @property
    def axis(self) -> times.Axis:
        """The time column of the earlier events."""

    @property
    def scale(self) -> pa.DataType:
        """The scale of the chunks' ticks."""

    @property
    def types(self) -> dict[str, pa.DataType]:
        """The type of each of the chunks' columns."""

    def count(self) -> int:
        """Return the number of events."""

    def summaries(self, function: Callable[[Chunk], T]) -> list[T]:
        """Return a small result of each chunk."""

    def rows(self, function: Callable[[Chunk], list[pa.Array]], schema: pa.Schema) -> Any:
        """Return the rows that the chunks give, as data for an estimator."""

    def results(self, function: Callable[[Chunk], Result], schema: pa.Schema) -> Any:
        """Return the chunks' results after the entity's columns, in the user's kind of table."""

    def check(self, function: Callable[[Chunk], object]) -> None:
        """Raise now what ``function`` would raise in ``results``, if those are computed lazily."""

    def share(self, model: "Servable", built: Callable[[], "Replica"]) -> Callable[[], "Replica"]:
        """Return what gives a chunk's function the model. ``built`` gives it in this process."""


def _without_zeros(ids: pa.Array) -> pa.Array:
    """Return whole decimals without their fraction, with which they would be hashed as floats."""
    if pa.types.is_decimal(ids.type):
        with contextlib.suppress(pa.ArrowInvalid):
            return ids.cast(pa.decimal128(38, 0))
    return ids


def share_of(hashes: np.ndarray) -> np.ndarray:
    """Return hashes as numbers that are spread evenly between 0 and 1."""
    shares: np.ndarray = hashes / 2.0**64
    return shares
