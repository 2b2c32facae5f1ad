"""Compares rows with what the encoder stored of its training rows, column by column."""

import math

import numpy as np
import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.encoding import counts, places, values, words
from orca._arrow.encoding.counts import Vocabulary
from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.histogram import Spread
from orca._arrow.encoding.kinds.base import FittedColumn
from orca._arrow.encoding.word_counts import FittedWords
from orca._batches.feeds import identity
from orca._parallel.collective import Collective
from orca._report.scoring import Scorer

COLUMNS = ["distance", "null_share", "unseen_share", "train_null_share", "train_unseen_share"]
# A category is compared by itself if it is among the commonest, or is expected in this many rows.
# The others are pooled, as their shares would differ mostly by chance.
_COMMONEST = 20
_EXPECTED_ROWS = 50
# Sparse vectors are made dense in pieces of this many values.
_DENSE_VALUES = 1 << 22


class _Column:
    """Counts the nulls of a column. Of this kind, nothing else is known from training."""

    def __init__(self, fitted: FittedColumn | None, counters: int = 0) -> None:
        self._fitted = fitted
        # The rows, the nulls, and what a subclass counts. Ranks add these up.
        self.totals = np.zeros(2 + counters, np.int64)

    def add(self, column: pa.Array) -> None:
        """Count some rows."""
        self.totals[0] += len(column)
        self.totals[1] += self._count(column)

    def _count(self, column: pa.Array) -> int:
        """Count a column's values, and return its number of nulls."""
        if pa.types.is_floating(column.type):
            return int(np.isnan(arrays.to_dense(column, ())).sum())
        return int(column.null_count)

    def _compare(self, counted: np.ndarray) -> dict[str, float]:
        """Return what is known of the values. ``distance`` is left out if it cannot be known."""
        return {}

    def figures(self, totals: np.ndarray) -> dict[str, float]:
        """Return the column's row of the table, from all ranks' totals."""
        figures = dict.fromkeys(COLUMNS, math.nan)
        figures["null_share"] = totals[1] / totals[0]
        if self._fitted is None:
            return figures
        figures["train_null_share"] = self._fitted.nulls / self._fitted.rows
        compared = self._compare(totals[2:])
        if "distance" in compared:
            nulls = abs(figures["null_share"] - figures["train_null_share"])
            compared["distance"] = float(np.fmax(compared["distance"], nulls))
        return figures | compared


class _Numbers(_Column):
    """Counts numbers or times below and up to each value whose rank in training is known."""

    _fitted: FittedColumn

    def __init__(self, fitted: FittedColumn, spread: Spread) -> None:
        self._spread = spread
        self._points = np.array(spread.knots if spread.shares_below else spread.quartiles)
        super().__init__(fitted, 1 + 2 * len(self._points))

    def _count(self, column: pa.Array) -> int:
        if values.is_empty(column):
            return len(column)
        return self.count_numbers(
            self._fitted.codec.numbers(self._fitted.name, column), column.type
        )

    def count_numbers(self, numbers: np.ndarray, held: pa.DataType) -> int:
        """Count numbers that came from a column of this type, and return how many are NaN."""
        present = np.sort(numbers[~np.isnan(numbers)])
        points = self._points
        types = map(arrays.leaf_type, (held, self._fitted.type))
        if pa.float32() in types:  # Its 0.7 is less than float64's.
            with np.errstate(over="ignore"):
                present = present.astype(np.float32)
                points = points.astype(np.float32)
        below = np.searchsorted(present, points, side="left")
        up_to = np.searchsorted(present, points, side="right")
        self.totals[2:] += np.concatenate([[len(present)], below, up_to])
        return len(numbers) - len(present)

    def _compare(self, counted: np.ndarray) -> dict[str, float]:
        return {"distance": self.distance(counted)}

    def distance(self, counted: np.ndarray) -> float:
        """Return the Kolmogorov-Smirnov distance, as far as the stored ranks show it."""
        if not counted[0]:
            return math.nan
        below, up_to = np.split(counted[1:] / counted[0], 2)
        if self._spread.shares_below:
            least_below = most_below = np.array(self._spread.shares_below)
            least_up_to = np.append(least_below[:-1], 1)
            if self._spread.discrete:  # Training had no value between two knots.
                least_up_to = np.append(least_below[1:], 1)
        else:  # A quartile may be a value that many rows have, so it gives only bounds.
            most_below = least_up_to = np.linspace(0, 1, len(below))
            least_below = np.zeros(len(below))
        gaps = [below - most_below, least_below - below, least_up_to - up_to]
        return float(np.max(gaps))


class _Places(_Column):
    """Counts each place of an array as a column of numbers, and gives the greatest distance."""

    _fitted: FittedColumn

    def __init__(self, fitted: FittedColumn, spreads: list[Spread]) -> None:
        self._places = [_Numbers(fitted, spread) for spread in spreads]
        self._ends = np.cumsum([len(each.totals) for each in self._places])
        super().__init__(fitted, int(self._ends[-1]))

    def _count(self, column: pa.Array) -> int:
        assert self._fitted.shape is not None
        nulls = 0
        step = _DENSE_VALUES // len(self._places)
        for start in range(0, len(column), step):
            rows = self._fitted.checked(column.slice(start, step))
            dense = arrays.to_dense(rows, self._fitted.shape).reshape(len(rows), -1)
            nulls += len(rows) - int(np.isfinite(dense).any(1).sum())
            for place, numbers in zip(self._places, places.each_place(dense), strict=True):
                place.count_numbers(numbers, column.type)
        self.totals[2:] = np.concatenate([each.totals for each in self._places])
        return nulls

    def _compare(self, counted: np.ndarray) -> dict[str, float]:
        pairs = zip(self._places, np.split(counted, self._ends[:-1]), strict=True)
        distances = [place.distance(totals[2:]) for place, totals in pairs]
        return {"distance": float(np.fmax.reduce(distances))}


class _Categories(_Column):
    """Counts the ids of a column that has a vocabulary."""

    _fitted: FittedColumn

    def __init__(self, fitted: FittedColumn, vocabulary: Vocabulary, is_shared: bool) -> None:
        super().__init__(fitted, vocabulary.size)
        self._vocabulary = vocabulary
        self._is_shared = is_shared

    def _count(self, column: pa.Array) -> int:
        if not values.is_empty(column):
            self.totals[2:] += np.bincount(self._ids(column), minlength=self._vocabulary.size)
        return super()._count(column)

    def _ids(self, column: pa.Array) -> np.ndarray:
        counted = self._fitted.codec.counted_values(column)
        return self._vocabulary.lenient_ids(self._fitted.name, counted)

    def _compare(self, counted: np.ndarray) -> dict[str, float]:
        """Return the total variation distance, and the shares of the values that have no id."""
        vocabulary = self._vocabulary
        present = counted[counts.UNSEEN :].sum()
        unseen = counted[counts.UNSEEN] / present if present else math.nan
        if self._is_shared:  # The vocabulary's counts mix this column with others.
            return {"unseen_share": unseen}
        if not present or not vocabulary.total:
            return {"distance": math.nan, "unseen_share": unseen}
        order = np.argsort(-vocabulary.counts, kind="stable")
        trained = vocabulary.counts[order] / vocabulary.total
        changes = counted[counts.FIRST :][order] / present - trained
        is_frequent = trained * min(present, vocabulary.total) >= _EXPECTED_ROWS
        alone = max(_COMMONEST, int(is_frequent.sum()))
        pooled = abs(changes[alone:].sum()) + abs(unseen - vocabulary.rare_share)
        return {
            "distance": float(np.abs(changes[:alone]).sum() + pooled) / 2,
            "unseen_share": unseen,
            "train_unseen_share": vocabulary.rare_share,
        }


class _Words(_Categories):
    """Counts the words of hashed text as categories. A word of one training row is unseen."""

    def __init__(self, fitted: FittedColumn, counted: FittedWords) -> None:
        rows = counted.rows_by_id[: words.FIRST_PAIR].astype(np.int64)
        known = np.flatnonzero(rows > 1)
        distinct = int(np.count_nonzero(rows))
        vocabulary = Vocabulary(pa.array(known), rows[known], distinct, int(rows.sum()))
        super().__init__(fitted, vocabulary, is_shared=False)

    def _ids(self, column: pa.Array) -> np.ndarray:
        found = [bags.ids[bags.ids < words.FIRST_PAIR] for bags in words.bags(column)]
        return self._vocabulary.ids(self._fitted.name, pa.array(np.concatenate(found)))


def _column_for(name: str, encoding: Encoding | None) -> _Column:
    if encoding is None:
        return _Column(None)
    fitted = encoding.by_name[name]
    if fitted.nulls == fitted.rows:  # The model ignores it, whatever its type is now.
        return _Column(fitted)
    if fitted.owner is not None:
        users = sum(each.owner == fitted.owner for each in encoding.fitted)
        return _Categories(fitted, encoding.vocabularies[fitted.owner], users > 1)
    if fitted.words is not None:
        return _Words(fitted, fitted.words)
    if fitted.spread is not None:
        return _Numbers(fitted, fitted.spread)
    if fitted.places is not None:
        return _Places(fitted, fitted.places.spreads)
    return _Column(fitted)


class Drift:
    """Accumulates the table of drift. Whatever the encoder did not store is NaN in it."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        encoding = scorer.replica.recipe.encoding
        self._columns = {name: _column_for(name, encoding) for name in scorer.feature_names}

    def add(self, features: pa.RecordBatch) -> None:
        """Count some rows, with ``handle_invalid``'s fill values, as the encoder's were counted."""
        filled = self._scorer.preparation.filled(features)
        for name, column in identity.columns_of(filled, self._scorer.selection).items():
            self._columns[name].add(column)

    def table(self, collective: Collective) -> dict[str, dict[str, float]]:
        """Return, on rank 0, each column's figures."""
        ranks = collective.gather([column.totals for column in self._columns.values()])
        if not ranks:
            return {}
        return {
            name: column.figures(np.add.reduce([rank[place] for rank in ranks]))
            for place, (name, column) in enumerate(self._columns.items())
        }
