"""The public ``Recommender``, and what ``orca.load_model`` gives for its export."""

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from orca._arrow.encoding import values
from orca._arrow.encoding.kinds import CategoryList
from orca._driver.trained_model import TrainedModel
from orca._runtime.arguments import check_count
from orca._runtime.log import warn
from orca.errors import DataError
from orca.events import _columns
from orca.events._chunks import SortedEvents, share_of
from orca.events._events import Events, as_events, check_names, sort_events
from orca.events._front_end import FOUND, LABELS, FrontEnd, Model, Training
from orca.events._recommend import network
from orca.events._recommend.ranking import Ranker, Scores
from orca.events._recommend.rows import ITEMS, Blocks, Census
from orca.learn.pytorch._history import History
from orca.table._encoder import TableEncoder

_MOST_ITEMS = 2**31 - 3
_MOST_LENGTH = 1024
# A fit keeps the hashes of about this many events, to recognise them in ``evaluate``.
_SAMPLED_EVENTS = 1_000_000
# It holds out this share of the targets, but at most so many. Fewer than the least show nothing.
_HELD_SHARE = 0.1
_HELD_TARGETS = (50, 5000)
# A step has the events for about this many steps an epoch, within these bounds.
_USUAL_STEPS = 32
_STEP_EVENTS = (128, 2048)


class Recommender(FrontEnd):
    """Recommends the items that an entity is likely to have next, from the order of its events.

    It reads an entity's items and not its id, so it also serves entities that training never saw.

    Args:
        item: The column of the events that holds the item. Events without one are passed over.
        length: The most of an entity's last events that the model reads, up to 1,024.
        config: Changes to the network: its ``"width"`` (64), ``"layers"`` (2), ``"dropout"``
            (0.3) and ``"lr"`` (0.005), and the ``"negatives"`` that a step samples (1,024).
        time_limit: The seconds that each ``fit`` may take, with sorting and moving the events.
        **estimator_keywords: Those arguments of ``Estimator.from_torch`` that say where and how to
            train, such as ``backend``, ``num_workers``, ``seed`` and ``model_dir``.

    Examples:
        >>> from orca.events import Events, Recommender
        >>> lessons = ["intro", "loops", "classes", "tests"]
        >>> views = {"user": [7] * 4 + [8] * 4, "day": [1, 2, 3, 4] * 2, "lesson": lessons * 2}
        >>> with Recommender("lesson", backend="local", seed=0) as recommender:
        ...     history = recommender.fit(Events(views, "user", "day"))
        >>> new = Events({"user": [9], "day": [5], "lesson": ["intro"]}, "user", "day")
        >>> recommender.recommend(new, k=1)[["user", "lesson", "rank"]]
           user lesson  rank
        0     9  loops     1
    """

    _CONFIG: ClassVar[dict[str, Any]] = {
        "width": 64,
        "layers": 2,
        "dropout": 0.3,
        "lr": 0.005,
        "negatives": 1024,
    }

    def __init__(
        self,
        item: str,
        *,
        length: int = 50,
        config: Mapping[str, Any] | None = None,
        time_limit: float | None = None,
        **estimator_keywords: Any,
    ) -> None:
        check_names("item", item)
        check_count("length", length)
        if length > _MOST_LENGTH:
            raise ValueError(f"length must be at most {_MOST_LENGTH:,}, not {length:,}.")
        self._item = item
        self._block_size = int(length) + 1
        # For each fit, the share of its events that were sampled, and their hashes.
        self._trained: list[tuple[float, np.ndarray]] = []
        encoder = TableEncoder(
            {ITEMS: CategoryList(self._block_size)},
            min_count=1,
            max_categories=_MOST_ITEMS,
            train_unseen=False,
        )
        settings: dict[str, Any] = self._checked_config(config) | {
            "item": item,
            "length": int(length),
        }
        if settings["width"] % network.HEADS:
            raise ValueError(f'config["width"] must be even, not {settings["width"]}.')
        super().__init__(
            time_limit,
            estimator_keywords,
            model=network._NextItemNetwork,  # noqa: SLF001
            optimizer=network.optimizer,
            encoder=encoder,
            config=settings,
        )

    def fit(self, events: Events, epochs: int | None = None, **fit_keywords: Any) -> History:
        """Learn to predict each item from the entity's strictly earlier ones.

        A second call continues from the first, and learns the items that are new.

        Args:
            events: The events.
            epochs: The number of passes. By default it stops when a few held-out events are no
                longer ranked any better, and keeps the best epoch.
            **fit_keywords: ``batch_size``, ``callbacks``, ``max_steps``, ``profile`` or ``resume``,
                as for an estimator's ``fit``. A row has up to ``length + 1`` events.

        Returns:
            The statistics of each epoch. ``val_loss`` is one minus the held-out events' NDCG.
        """
        began = self._begin_fit(epochs, fit_keywords)
        table = _sorted(events, self._item)
        blocks = Blocks(self._item, self._block_size, table.scale)
        sampled_share = _SAMPLED_EVENTS / max(table.count(), _SAMPLED_EVENTS)
        census = Census.merged(table.summaries(functools.partial(blocks.census, sampled_share)))
        if not census.targets:
            raise DataError(
                f"No entity has items in {self._item!r} at two different times among any "
                f"{self._block_size} events in a row, so there is no order to learn. Pass more "
                "events, a finer time or a greater length."
            )
        if self._is_trained:
            _require_same_family(self._model("fit"), self._item, table)

        least, most = _HELD_TARGETS
        held_share = min(_HELD_SHARE, most / census.targets)
        if held_share * census.targets < least:
            held_share = 0.0
        kinds = {ITEMS: pa.list_(table.types[self._item]), LABELS: pa.list_(pa.int32())}
        rows, validation = (
            table.rows(functools.partial(blocks.rows, held_share, held), pa.schema(kinds))
            for held in (False, True)
        )
        step_events = np.clip(census.events / _USUAL_STEPS, *_STEP_EVENTS)
        step_rows = math.ceil(step_events * census.blocks / census.events)
        training = Training(rows, validation, census.blocks, step_rows)
        found = {"entity": events.entity, "time": events.time}
        progress = self._state.progress
        try:
            return self._train(training, found, epochs, began, fit_keywords)
        finally:
            if self._state.progress != progress:  # Even an interrupted fit has seen them.
                self._trained.append((sampled_share, census.hashes))

    def evaluate(self, events: Events, later: Events, k: int = 10) -> dict[str, float]:
        """Score what ``recommend(events, k)`` gives against the items that came later.

        Each entity with a later item counts once. An item that it had before, or that training
        never saw, cannot be recommended, and counts as missed.

        Args:
            events: The events to recommend from.
            later: The events that followed, such as the second result of ``Events.split``.
            k: The number of recommendations for each entity.

        Returns:
            ``hit_rate``, the share of entities that had a recommended item, and their mean
                ``ndcg``. ``popular_hit_rate`` and ``popular_ndcg`` are the same for the commonest
                training items that an entity has not had.

        Raises:
            DataError: If the model was trained on events of ``later``.
        """
        check_count("k", k)
        model = self._model("evaluate")
        table = _sorted(events, self._item, later)
        _require_same_family(model, self._item, table)
        ranker = Ranker(table.share(model.servable, model.built), self._item, int(k))
        sampled_share = _SAMPLED_EVENTS / max(table.count(), _SAMPLED_EVENTS)
        parts = table.summaries(functools.partial(ranker.evaluate, table.scale, sampled_share))
        entities = sum(each.entities for each in parts)
        if not entities:
            raise DataError("later has no event with an item, so there is nothing to score.")
        self._refuse_trained(parts)
        return {key: sum(each.sums[key] for each in parts) / entities for key in parts[0].sums}

    def _refuse_trained(self, parts: list[Scores]) -> None:
        if not self._trained:
            warn(
                "These weights were loaded, so evaluate cannot tell whether they were trained on "
                "the later events. If they were, the scores are too high."
            )
        hashes = np.concatenate([each.hashes for each in parts])
        repeats_earlier = np.concatenate([each.repeats_earlier for each in parts])
        for share, trained in self._trained:
            was_trained = np.isin(hashes, trained)
            # A split may part two equal events. The item is then a seen one, and cannot be a hit.
            is_leak = (was_trained & ~repeats_earlier).any()
            if is_leak or 0 < was_trained.sum() == (share_of(hashes) <= share).sum():
                raise DataError(
                    "The model was trained on events of later, so their scores would mean nothing. "
                    "Call earlier, later = events.split(), and fit a new Recommender on earlier."
                )

    def recommend(self, events: Any, k: int = 10, exclude_seen: bool = True) -> Any:
        """Return the best items for each entity of the events.

        For a Spark DataFrame the result is lazy, and Spark's tasks compute it.

        Args:
            events: ``Events``, or a list of dicts with the entity, the time and the item. An
                entity with no known item gets the popular ones.
            k: The number of items for each entity.
            exclude_seen: Leave out the items of all the entity's events. Pass False for things
                that are bought again.

        Returns:
            The entity's columns, the item, ``rank`` from 1, and ``score``: the probability that
                the item is the next one.
        """
        return _recommend(self._model("recommend"), events, k, exclude_seen)


class _RecommenderModel(TrainedModel):
    """An exported Recommender."""

    def recommend(self, events: Any, k: int = 10, exclude_seen: bool = True) -> Any:
        """Do what ``Recommender.recommend`` does. It is safe to call this from several threads."""
        return _recommend(
            Model(self._model, lambda: self._replica, self.config), events, k, exclude_seen
        )


def _recommend(model: Model, events: Any, k: int, exclude_seen: bool) -> Any:
    check_count("k", k)
    item = model.config["item"]
    events = as_events(events, model.config.get(FOUND))
    for name in ("rank", "score"):
        _columns.check_free(name, [*events.entity, item], "events", "Rename that column.")
    table = _sorted(events, item)
    known = _require_same_family(model, item, table)
    kind = known.type
    if kind != table.types[item]:
        with contextlib.suppress(pa.ArrowException):  # That type cannot hold all items.
            kind = known.cast(table.types[item]).type
    ranker = Ranker(table.share(model.servable, model.built), item, int(k))
    schema = pa.schema({item: kind, "rank": pa.int64(), "score": pa.float32()})
    return table.results(functools.partial(ranker.recommend, bool(exclude_seen), kind), schema)


def _sorted(events: Events, item: str, later: Events | None = None) -> SortedEvents:
    table = sort_events(events, [item], later, [item])
    if values.family(table.types[item]) not in (*values.SCALARS, "null"):
        raise DataError(
            f"Column {item!r} is of type {table.types[item]}, but an item is a single value. Give "
            "each item a row of its own, as with explode."
        )
    return table


def _require_same_family(model: Model, item: str, table: SortedEvents) -> pa.Array:
    """Raise if the items are of another kind than in training. Return the known ones."""
    encoding = model.servable.recipe.encoding
    assert encoding is not None
    known = encoding.vocabularies[ITEMS].values
    fitted = values.family(known.type)
    given = values.family(table.types[item])
    if given not in (fitted, "null"):
        raise DataError(
            f"Column {item!r} held {fitted} in training, and now holds {given}. Cast it."
        )
    return known
