"""BigDL's transformers of pandas shards. Only counts and moments come to the driver.

For new programs ``orca.table.TableEncoder`` does more, and is saved with the model.
"""

from __future__ import annotations

import collections
import datetime
import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from orca._columnar import arrays
from orca.data import _matrices, _rows
from orca.data._relational import Names, listed
from orca.data._xshards import XShards
from orca.errors import DataError

__all__ = ["MinMaxScaler", "StandardScaler", "StringIndexer"]
Shards = TypeVar("Shards", bound=XShards)
_KINDS = (str, "text"), (Real | np.bool_, "numeric"), (datetime.datetime, "timestamp")


class _Transformer:
    def __init__(self, inputCol: Names | None) -> None:
        self.inputCol = inputCol
        self._fitted: Any = None

    def setInputCol(self, inputCol: Names) -> None:
        """Name other columns, and forget what was fitted."""
        self.inputCol, self._fitted = inputCol, None

    def _names(self) -> list[Any]:
        if not (names := listed(self.inputCol)):
            raise ValueError(f"{type(self).__name__} needs inputCol: one column or a list.")
        return names

    def _require_fit(self) -> Any:
        if self._fitted is None:
            raise RuntimeError(f"Call fit_transform before {type(self).__name__}.transform.")
        return self._fitted


class StringIndexer(_Transformer):
    """Replaces each named column by ids from 1, the most frequent value first.

    Nulls and values that the fit did not see become 0.
    """

    def __init__(self, inputCol: Names) -> None:
        super().__init__(inputCol)

    def fit_transform(self, shard: Shards) -> Shards:
        """Learn the columns' values from the shards, and return them transformed."""
        names = self._names()

        def counted(frame: Any) -> list[dict[Any, int]]:
            columns = _rows.columns(frame, names, "StringIndexer").astype(object)
            for name, values in columns.items():
                _kinds(name, values)  # It refuses what cannot be counted.
            return [collections.Counter(values.dropna()) for _, values in columns.items()]

        totals = [collections.Counter[Any]() for _ in names]
        for found in shard.transform_shard(counted).collect():
            for total, counts in zip(totals, found, strict=True):
                total.update(counts)
        for name, total in zip(names, totals, strict=True):
            if len(kinds := _kinds(name, total)) > 1:
                raise DataError(
                    f"Column {name!r} holds {' and '.join(kinds)} values, so one value could get "
                    "two ids. Cast it in transform_shard, or read it with dtype=str."
                )
        self._fitted = {
            name: pd.Index(sorted(total, key=lambda v: (-total[v], str(v))), object)
            for name, total in zip(names, totals, strict=True)
        }
        return self.transform(shard)

    def transform(self, shard: Shards) -> Shards:
        """Return the shards with the ids of the fit."""
        return shard.transform_shard(_indexed, self._require_fit())


def _kinds(name: Any, values: Iterable[Any]) -> list[str]:
    """Return the kinds of some values. No value is equal to one of another kind."""
    found = set()
    for kind, zoned in {(type(v), getattr(v, "tzinfo", None) is not None) for v in values}:
        if not issubclass(kind, Hashable):
            raise DataError(f"Column {name!r} holds a {kind.__name__} in a row, not one value.")
        known = next((word for base, word in _KINDS if issubclass(kind, base)), kind.__name__)
        found.add("zoned " * zoned + known)
    return sorted(found)


def _indexed(frame: Any, vocabularies: dict[Any, pd.Index]) -> pd.DataFrame:
    columns = _rows.columns(frame, list(vocabularies), "StringIndexer").astype(object)
    result = frame.copy(deep=False)
    for name, known in vocabularies.items():
        held, holds = _kinds(name, known[:1]), _kinds(name, columns[name].dropna())
        if held and (others := [kind for kind in holds if kind not in held]):
            raise DataError(
                f"Column {name!r} held {held[0]} values in the fit and holds {others[0]} ones "
                "here, so none would be known. Cast it in transform_shard."
            )
        result[name] = known.get_indexer(pd.Index(columns[name], object)).astype(np.int64) + 1
    return result


@dataclass
class _Moments:
    """What is known of each place of the numbers, leaving out NaN."""

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # Of the distances from the mean.
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, numbers: np.ndarray) -> _Moments:
        count = (~np.isnan(numbers)).sum(0)
        mean = np.nansum(numbers, 0) / np.maximum(count, 1)
        squares = np.nansum((numbers - mean) ** 2, 0)
        return cls(count, mean, squares, np.fmin.reduce(numbers), np.fmax.reduce(numbers))

    def merged(self, other: _Moments) -> _Moments:
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        return _Moments(
            count,
            self.mean + gap * share,
            self.squares + other.squares + gap**2 * self.count * share,
            np.fmin(self.low, other.low),
            np.fmax(self.high, other.high),
        )


def _numbers(frame: Any, names: list[Any], widths: dict[Any, int]) -> np.ndarray | None:
    columns = _rows.columns(frame, names, "A scaler")
    if not len(columns):
        return None
    blocks = _matrices.blocks(columns, widths)
    for name, block in zip(names, blocks, strict=True):
        if np.isinf(block).any():
            raise DataError(f"Column {name!r} has infinite values. Replace them first.")
    return np.hstack(blocks, dtype=np.float64)


class _Scaler(_Transformer):
    def __init__(self, inputCol: Names | None, outputCol: str | None) -> None:
        super().__init__(inputCol)
        self.outputCol = outputCol

    def setInputOutputCol(self, inputCol: Names, outputCol: str) -> None:
        """Name other columns, and forget what was fitted."""
        self.setInputCol(inputCol)
        self.outputCol = outputCol

    def _line(self, moments: _Moments) -> tuple[Any, Any, Any]:
        """Return what to subtract, what to multiply by, and what to add."""
        raise NotImplementedError

    def fit_transform(self, shard: Shards) -> Shards:
        """Learn the scale from the shards, and return them transformed."""
        names = self._names()
        if self.outputCol is None:
            raise ValueError(f"{type(self).__name__} needs outputCol: the name of the new column.")
        widths = shard._widths(names, "A scaler")  # noqa: SLF001

        def moments(frame: Any) -> _Moments | None:
            numbers = _numbers(frame, names, widths)
            return None if numbers is None else _Moments.of(numbers)

        found = list(filter(None, shard.transform_shard(moments).collect()))
        if not found:
            raise DataError("The shards have no rows to fit the scaler to.")
        self._fitted = functools.reduce(_Moments.merged, found), widths
        return self.transform(shard)

    def transform(self, shard: Shards) -> Shards:
        """Return the shards with the scaled numbers as one column of arrays. Null gives NaN."""
        fitted, widths = self._require_fit()
        names, output, width = self._names(), self.outputCol, len(fitted.count)
        origin, factor, offset = self._line(fitted)

        def scale(frame: Any) -> pd.DataFrame:
            numbers = _numbers(frame, names, widths)
            numbers = np.empty((0, width)) if numbers is None else numbers
            if output in frame:
                raise DataError(f"The shards have a column {output!r}. Name another outputCol.")
            result = frame.copy(deep=False)
            result[output] = arrays.object_array(list((numbers - origin) * factor + offset))
            return result

        return shard.transform_shard(scale)


class MinMaxScaler(_Scaler):
    """Scales numbers to a range, as Spark ML's does. A constant column goes to its middle."""

    def __init__(
        self,
        min: float = 0.0,
        max: float = 1.0,
        inputCol: Names | None = None,
        outputCol: str | None = None,
    ) -> None:
        if not min < max:
            raise ValueError(f"min must be below max, but they are {min} and {max}.")
        super().__init__(inputCol, outputCol)
        self.min, self.max = min, max

    def _line(self, moments: _Moments) -> tuple[Any, Any, Any]:
        span = moments.high - moments.low
        factor = (self.max - self.min) / np.where(span > 0, span, np.inf)
        return moments.low, factor, np.where(span > 0, self.min, (self.min + self.max) / 2)


class StandardScaler(_Scaler):
    """Divides by the sample's standard deviation, as Spark ML's does. A constant column gives 0."""

    def __init__(
        self,
        withMean: bool = False,
        withStd: bool = True,
        inputCol: Names | None = None,
        outputCol: str | None = None,
    ) -> None:
        super().__init__(inputCol, outputCol)
        self.withMean, self.withStd = withMean, withStd

    def _line(self, moments: _Moments) -> tuple[Any, Any, Any]:
        deviation = np.sqrt(moments.squares / np.maximum(moments.count - 1, 1))
        # Judged by the range, as rounding leaves a constant column a tiny deviation.
        factor = 1 / np.where(moments.high > moments.low, deviation, np.inf)
        return moments.mean if self.withMean else 0.0, factor if self.withStd else 1.0, 0.0
