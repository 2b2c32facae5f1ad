"""The public ``Recommender``."""

import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from orca._arrow.encoding.kinds import CategoryList
from orca._runtime.arguments import check_count
from orca.errors import DataError
from orca.events._chunks import SortedEvents
from orca.events._events import Events, check_names
from orca.events._front_end import FrontEnd, Training
from orca.events._model import LABELS
from orca.events._recommend import network, serving
from orca.events._recommend.leaks import Fit, Sample, Sampler, TrainedEvents
from orca.events._recommend.ranking import Ranker, Scores
from orca.events._recommend.rows import ITEMS, Blocks, Census
from orca.learn.pytorch._history import History
from orca.table._encoder import TableEncoder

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

    The network is a small causal transformer, after SASRec. Each step scores a sample of the items
    and updates only those, so its cost does not grow with the catalogue. A task holds at least one
    entity's events in memory.

    Events at one time, such as a basket, are each predicted from the earlier ones, and never from
    each other. Other columns only decide the order within a basket, so serve the model the columns
    that it was trained with. Training cuts a history into stretches of ``length + 1`` events, so
    keep ``length`` above the size of a few baskets.

    Text that differs from a known item only in case or spaces counts as that item, unless two items
    of the first ``fit`` differ in that way.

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
        serving.check_free([item])
        check_count("length", length)
        if length > _MOST_LENGTH:
            raise ValueError(f"length must be at most {_MOST_LENGTH:,}, not {length:,}.")
        self._item = item
        self._block_size = int(length) + 1
        self._trained = TrainedEvents()
        encoder = TableEncoder(
            {ITEMS: CategoryList(self._block_size)},
            min_count=1,
            max_categories=serving.MOST_ITEMS,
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

        A second call continues from the first. It learns the items that are new, unless the model
        is sharded.

        To know when to stop, it holds out a tenth of the events that follow an earlier one, up to
        5,000. With under 500 of those it holds out none.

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
        table = serving.sorted_items(events, self._item)
        blocks = Blocks(self._item, self._block_size, table.scale)
        sampler = _sampler(table, self._item)
        census = Census.merged(table.summaries(functools.partial(blocks.census, sampler)))
        if not census.targets:
            raise DataError(
                f"No entity has items in {self._item!r} at two different times among any "
                f"{self._block_size} events in a row, so there is no order to learn. Pass more "
                "events, a finer time or a greater length."
            )
        if self._is_trained:
            serving.require_same_family(self._state.recipe, self._item, table)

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
        columns = list(map(str, events.data.columns))
        found = {"entity": events.entity, "time": events.time, "columns": columns}
        progress = self._state.progress
        fits = self._trained.fits_of(self._state.run, progress[1]) if self._is_trained else []
        try:
            return self._train(training, found, epochs, began, fit_keywords)
        finally:
            if self._state.progress != progress:  # Even an interrupted fit has seen them.
                fits = [*fits, Fit(progress[1], Sample.merged(census.samples))]
            if self._is_trained:
                self._trained.record(self._state.run, fits)

    def evaluate(self, events: Events, later: Events, k: int = 10) -> dict[str, float]:
        """Score what ``recommend(events, k)`` gives against the items that came later.

        Each entity with a later item counts once. An item that it had before, or that training
        never saw, cannot be recommended, and counts as missed.

        To recognise trained events, the recommender remembers the hashes of a million from each
        ``fit``, so beyond that it may miss a few. Checkpoints and exports do not hold them, so it
        warns if it has loaded another's weights.

        Args:
            events: The events to recommend from.
            later: The events that followed, such as the second result of ``Events.split``.
            k: The number of recommendations for each entity.

        Returns:
            ``hit_rate``, the share of entities that had a recommended item, and their mean
                ``ndcg``. ``popular_hit_rate`` and ``popular_ndcg`` are the same for the commonest
                training items that an entity has not had. ``cold_share`` is the share of entities
                without a known earlier item, to which the model recommends those too.

        Raises:
            DataError: If the model was trained on events of ``later``, or if those do not follow
                the ones in ``events``.
        """
        check_count("k", k)
        if later is None:
            raise TypeError("later must be Events, such as the second result of events.split().")
        model = self._model("evaluate")
        table = serving.sorted_items(events, self._item, later)
        serving.require_same_family(model.servable.recipe, self._item, table)
        ranker = Ranker(table.share(model.servable, model.built), self._item, serving.capped(k))
        parts = table.summaries(functools.partial(ranker.evaluate, _sampler(table, self._item)))
        entities = sum(each.entities for each in parts)
        if not entities:
            raise DataError("later has no event with an item, so there is nothing to score.")
        sample = Sample.merged([each.sample for each in parts])
        self._trained.refuse(self._state.run, self._state.progress[1], sample)
        _require_later(parts)
        return {key: sum(each.sums[key] for each in parts) / entities for key in parts[0].sums}

    def recommend(self, events: Any, k: int = 10, exclude_seen: bool = True) -> Any:
        """Return the best items for each entity of the events.

        For a Spark DataFrame the result is lazy, and Spark's tasks compute it.

        To ask for an entity without events, give it one event whose item is None.

        Args:
            events: ``Events``, or a list of dicts with the entity, the time and the item. An
                entity with no known item gets the popular ones.
            k: The number of items for each entity. It gets fewer if no more are left.
            exclude_seen: Leave out the items of all the entity's events. Pass False for things
                that are bought again.

        Returns:
            The entity's columns, the item, ``rank`` from 1, and ``score``: the probability that
                the item is the next one.
        """
        return serving.recommend(self._model("recommend"), events, k, exclude_seen)


def _sampler(table: SortedEvents, item: str) -> Sampler:
    return Sampler(item, table.scale, _SAMPLED_EVENTS / max(table.count(), _SAMPLED_EVENTS))


def _require_later(parts: list[Scores]) -> None:
    """Raise unless the later events follow the ones that are recommended from."""
    remedy = "Call earlier, later = events.split(), and pass earlier first."
    if not any(each.new_events for each in parts):
        raise DataError(
            "Each event of later is in events too, so its item counts as seen and every score "
            f"would be 0. {remedy} If the table has each row twice, drop the copies."
        )
    for each in parts:
        if each.out_of_order is not None:
            raise DataError(
                f"The entity {each.out_of_order} has an event in later that is before one in "
                f"events, so it would be predicted from its future. {remedy}"
            )
