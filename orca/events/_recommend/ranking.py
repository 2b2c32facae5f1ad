"""Ranks the items for the entities of a chunk, and scores such rankings against later events."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from orca._arrow import arrays, hashing
from orca._arrow.encoding import counts
from orca._arrow.encoding.counts import Vocabulary
from orca._arrow.encoding.unseen import Unseen
from orca._arrow.selection import Selection
from orca._model.replica import Replica
from orca._serving.predictor import Predictor
from orca.events._chunks import Chunk, Result
from orca.events._order import ranges
from orca.events._recommend.leaks import Sample, Sampler, event_hashes
from orca.events._recommend.rows import ITEMS, has_item

# Scores are computed for so many entities and items at a time.
_BLOCK_ENTITIES = 256
_BLOCK_ITEMS = 1 << 14


class Pairs(NamedTuple):
    """Entities' numbers and items' ids, in ascending order of the entities."""

    owners: np.ndarray
    ids: np.ndarray

    def keys(self, size: int) -> np.ndarray:
        """Return one number for each pair, given the number of ids."""
        keys: np.ndarray = self.owners * size + self.ids
        return keys

    def where(self, kept: Any) -> "Pairs":
        """Return some of the pairs."""
        return Pairs(self.owners[kept], self.ids[kept])

    @property
    def ranks(self) -> np.ndarray:
        """Each pair's place among those of its entity, from 0."""
        ranks: np.ndarray = np.arange(len(self.owners)) - np.searchsorted(self.owners, self.owners)
        return ranks


@dataclass(frozen=True)
class Scores:
    """The sums that ``evaluate`` needs of one chunk."""

    entities: int
    sums: dict[str, float]
    # How many later events are not among the earlier ones too, and a sample of those.
    new_events: int
    sample: Sample
    # An entity with a later event before one of its earlier ones, if there is any.
    out_of_order: str | None


@dataclass(frozen=True)
class Ranker:
    """Finds each entity's ``k`` best items."""

    replica: Callable[[], Replica]
    item: str
    k: int

    @property
    def _vocabulary(self) -> Vocabulary:
        encoding = self.replica().recipe.encoding
        assert encoding is not None
        return encoding.vocabularies[ITEMS]

    def recommend(self, exclude_seen: bool, kind: pa.DataType, chunk: Chunk) -> Result:
        """Return the item as a value of ``kind``, the rank and the score."""
        history = self._history(chunk, self._ids(chunk))
        seen = history if exclude_seen else history.where(slice(0))
        best, scores = self._best(np.arange(chunk.entities), history, seen)
        items = self._vocabulary.values.take(best.ids - counts.FIRST).cast(kind)
        return best.owners, [items, pa.array(best.ranks + 1), pa.array(scores, pa.float32())]

    def evaluate(self, sampler: Sampler, chunk: Chunk) -> Scores:
        """Score the model and the popular items, for the entities that have a later item."""
        ids = self._ids(chunk)
        is_later = chunk.is_later & (ids != counts.NULL)
        later = Pairs(chunk.owners[is_later], ids[is_later])
        # Items that training never saw share an id, so they are told apart by their values.
        hashes = hashing.of_values(chunk.columns[self.item])[is_later]
        distinct = np.unique(np.column_stack([later.owners.astype(np.uint64), hashes]), axis=0)
        entities, relevant = np.unique(distinct[:, 0].astype(np.int64), return_counts=True)
        ideal = np.cumsum(_gains(np.arange(min(self.k, relevant.max(initial=1)))))
        ideal = ideal[np.minimum(relevant, self.k) - 1]

        history = self._history(chunk, ids)
        history = history.where(np.isin(history.owners, entities))
        rankings = {
            "": self._best(entities, history, history)[0],
            "popular_": self._popular(entities, history)[0],
        }
        size = self._vocabulary.size
        sums = {}
        for prefix, ranking in rankings.items():
            gains = _gains(ranking.ranks) * np.isin(ranking.keys(size), later.keys(size))
            found = np.bincount(ranking.owners, gains, chunk.entities)[entities]
            sums[f"{prefix}hit_rate"] = float((found > 0).sum())
            sums[f"{prefix}ndcg"] = float((found / ideal).sum())
        sums["cold_share"] = float(len(entities) - len(np.unique(history.owners)))

        # A split may part two equal events. The item is then a seen one, and cannot be a hit.
        events = event_hashes(chunk, self.item, sampler.scale)
        is_new = is_later & ~np.isin(events, events[~chunk.is_later])
        sample = sampler.of_later(chunk, is_new)
        out_of_order = _out_of_order(chunk, ids != counts.NULL)
        return Scores(len(entities), sums, int(is_new.sum()), sample, out_of_order)

    def _ids(self, chunk: Chunk) -> np.ndarray:
        column = chunk.columns[self.item]
        if not has_item(self.item, chunk).any():
            return np.full(len(column), counts.NULL)
        ids = self._vocabulary.lenient_ids(self.item, column)
        unseen = Unseen()
        unseen.add(self.item, ids[~chunk.is_later])
        unseen.warn_if_unseen(self.item, self._vocabulary.rare_share)
        return ids

    def _history(self, chunk: Chunk, ids: np.ndarray) -> Pairs:
        """Return the earlier events whose items the model knows."""
        return Pairs(chunk.owners, ids).where(~chunk.is_later & (ids >= counts.FIRST))

    def _best(self, entities: np.ndarray, history: Pairs, seen: Pairs) -> tuple[Pairs, np.ndarray]:
        """Return the best items and their scores. Without a history, those are the popular ones."""
        known, sizes = np.unique(history.owners, return_counts=True)
        parts = [self._popular(np.setdiff1d(entities, known, assume_unique=True), seen)]
        if len(known):
            vectors = self._vectors(history, sizes)
            for start in range(0, len(known), _BLOCK_ENTITIES):
                block = slice(start, start + _BLOCK_ENTITIES)
                parts.append(self._top(known[block], vectors[block], seen))
        best = Pairs(*np.concatenate([pairs for pairs, _ in parts], 1))
        order = np.argsort(best.owners, kind="stable")
        return best.where(order), np.concatenate([scores for _, scores in parts])[order]

    def _vectors(self, history: Pairs, sizes: np.ndarray) -> torch.Tensor:
        replica = self.replica()
        kept = np.minimum(sizes, replica.recipe.config["length"])
        ends = np.cumsum(sizes)
        latest, _ = ranges(ends - kept, ends)
        items = self._vocabulary.values.take(history.ids[latest] - counts.FIRST)
        rows = pa.record_batch([arrays.lists_of(items, kept)], [ITEMS])
        vectors = Predictor(replica, Selection([ITEMS]), _BLOCK_ENTITIES).predict(rows)
        dense = arrays.to_dense(vectors, (replica.recipe.config["width"],))
        return torch.tensor(dense, device=replica.device)

    @torch.no_grad()
    def _top(
        self, entities: np.ndarray, vectors: torch.Tensor, seen: Pairs
    ) -> tuple[Pairs, np.ndarray]:
        """Return some entities' best items, and the probability that each comes next."""
        network: Any = self.replica().modules[0]
        seen = seen.where(slice(*np.searchsorted(seen.owners, [entities[0], entities[-1] + 1])))
        seen_rows = np.searchsorted(entities, seen.owners)
        best = vectors.new_zeros(len(vectors), 0)
        ids = best.long()
        log_total = vectors.new_full((len(vectors),), -math.inf)
        for start in range(counts.FIRST, self._vocabulary.size, _BLOCK_ITEMS):
            scores = network.scores(vectors, start, start + _BLOCK_ITEMS)
            log_total = torch.logaddexp(log_total, scores.logsumexp(1))
            within = (start <= seen.ids) & (seen.ids < start + _BLOCK_ITEMS)
            scores[seen_rows[within], seen.ids[within] - start] = -math.inf
            top, places = scores.topk(min(self.k, scores.shape[1]))
            best = torch.cat([best, top], 1)
            best, kept = best.topk(min(self.k, best.shape[1]))
            ids = torch.cat([ids, places + start], 1).gather(1, kept)
        rows, ranks = np.nonzero(best.isfinite().numpy(force=True))
        probabilities = (best - log_total[:, None]).exp().numpy(force=True)
        return Pairs(entities[rows], ids.numpy(force=True)[rows, ranks]), probabilities[rows, ranks]

    def _popular(self, entities: np.ndarray, seen: Pairs) -> tuple[Pairs, np.ndarray]:
        """Return the commonest items of training but those seen, and their shares of its events."""
        if not len(entities):
            return Pairs(entities, entities), np.zeros(0)
        vocabulary = self._vocabulary
        by_count = np.argsort(-vocabulary.counts, kind="stable") + counts.FIRST
        excluded = np.bincount(seen.owners, minlength=entities[-1] + 1)[entities]
        places, rows = ranges(np.zeros_like(entities), np.minimum(excluded + self.k, len(by_count)))
        popular = Pairs(entities[rows], by_count[places])
        popular = popular.where(~np.isin(popular.keys(vocabulary.size), seen.keys(vocabulary.size)))
        popular = popular.where(popular.ranks < self.k)
        return popular, vocabulary.counts[popular.ids - counts.FIRST] / vocabulary.total


def _out_of_order(chunk: Chunk, is_counted: np.ndarray) -> str | None:
    """Name an entity whose time runs backwards, as it can only where its later events begin."""
    owners = chunk.owners[is_counted]
    ticks = chunk.ticks[is_counted]
    backwards = owners[1:][(owners[1:] == owners[:-1]) & (ticks[1:] < ticks[:-1])]
    return chunk.name_of(backwards[0]) if len(backwards) else None


def _gains(ranks: np.ndarray) -> np.ndarray:
    gains: np.ndarray = 1 / np.log2(ranks + 2)
    return gains
