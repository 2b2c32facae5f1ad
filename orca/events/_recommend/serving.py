"""Recommends with a trained network. An export uses this, so it imports no estimator."""

import contextlib
import functools
import uuid
from typing import Any

import pyarrow as pa

from orca._arrow.encoding import values
from orca._arrow.shards import is_dataframe
from orca._model.settings import FOUND, Recipe
from orca._runtime.arguments import check_count
from orca.errors import DataError
from orca.events import _columns
from orca.events._chunks import Chunk, SortedEvents
from orca.events._events import Events, as_events, sort_events
from orca.events._model import ExportedFrontEnd, Model
from orca.events._recommend.ranking import Ranker
from orca.events._recommend.rows import ITEMS, has_item

MOST_ITEMS = 2**31 - 3


class _RecommenderModel(ExportedFrontEnd):
    """An exported Recommender."""

    _ANSWERS = "recommend"

    def recommend(self, events: Any, k: int = 10, exclude_seen: bool = True) -> Any:
        """Do what ``Recommender.recommend`` does. It is safe to call this from several threads."""
        return recommend(self._as_model(), events, k, exclude_seen)


def recommend(model: Model, events: Any, k: int, exclude_seen: bool) -> Any:
    check_count("k", k)
    item = model.config["item"]
    events = as_events(events, model.config.get(FOUND))
    check_free(events.entity)
    table = sorted_items(events, item)
    known = require_same_family(model.servable.recipe, item, table)
    kind = _result_type(known, table.types[item])
    ranker = Ranker(table.share(model.servable, model.built), item, capped(k))
    schema = pa.schema({item: kind, "rank": pa.int64(), "score": pa.float32()})
    return table.results(functools.partial(ranker.recommend, bool(exclude_seen), kind), schema)


def check_free(names: list[str]) -> None:
    for name in ("rank", "score"):
        _columns.check_free(name, names, "events", "Rename that column.")


def capped(k: int) -> int:
    """Return a ``k`` that means the same, and that NumPy can add to."""
    return min(int(k), MOST_ITEMS)


def _result_type(known: pa.Array, given: pa.DataType) -> pa.DataType:
    """Return the type that the items were given in, if that holds all known ones exactly."""
    if known.type != given and values.family(known.type) == values.family(given):
        with contextlib.suppress(pa.ArrowException):
            if known.cast(given).cast(known.type).equals(known):
                return given
    return known.type


def sorted_items(events: Events, item: str, later: Events | None = None) -> SortedEvents:
    table = sort_events(events, [item], later, [item])
    if item in (*events.entity, events.time):
        raise DataError(
            f"Column {item!r} is the item, so it cannot be the entity or the time too. Give those "
            "the columns that say who had the item, and when."
        )
    if values.family(table.types[item]) == "bytes" and _holds_uuids(events, item):
        raise DataError(
            f"Column {item!r} holds UUID objects, which would come back as bytes. Convert them to "
            "text."
        )
    if values.family(table.types[item]) not in (*values.SCALARS, "null"):
        raise DataError(
            f"Column {item!r} is of type {table.types[item]}, but an item is a single value. Give "
            "each item a row of its own, as with explode."
        )
    return table


def _holds_uuids(events: Events, item: str) -> bool:
    if is_dataframe(events.data):
        return False
    cells = events.data.rename(columns=str)[item].dropna()
    return isinstance(next(iter(cells), None), uuid.UUID)


def _has_any_item(item: str, chunk: Chunk) -> bool:
    return bool(has_item(item, chunk).any())


def require_same_family(recipe: Recipe, item: str, table: SortedEvents) -> pa.Array:
    """Raise if the items are of another kind than in training. Return the known ones."""
    encoding = recipe.encoding
    assert encoding is not None
    known = encoding.vocabularies[ITEMS].values
    fitted = values.family(known.type)
    given = values.family(table.types[item])
    if given in (fitted, "null"):
        return known
    # pandas gives a column without any value the type of NaN.
    if any(table.summaries(functools.partial(_has_any_item, item))):
        raise DataError(
            f"Column {item!r} held {fitted} in training, and now holds {given}. Cast it."
        )
    return known
