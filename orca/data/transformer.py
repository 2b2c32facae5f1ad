"""BigDL's transformers of pandas shards. Fitting sends only counts and moments to the driver.

For new programs, prefer ``orca.table.TableEncoder``: it does more, and is saved with the model.

They differ from BigDL's in a few ways. Its ``StringIndexer`` numbered values in no set order, gave
null for unseen ones, and had ``gen_string_idx``, ``encode_string`` and ``category_encode``. Its
scalers refused nulls, and gave Spark ML's vectors.
"""

from __future__ import annotations

import collections
import datetime
import functools
from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from orca._arrow import arrays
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
        """Change the input columns, and discard the fit.

        Args:
            inputCol: A column name or a list of names.
        """
        self.inputCol = inputCol
        self._fitted = None

    def _names(self) -> list[Any]:
        names = listed(self.inputCol)
        if not names:
            raise ValueError(f"{type(self).__name__} needs inputCol: one column or a list.")
        return names

    def _require_fit(self) -> Any:
        if self._fitted is None:
            raise RuntimeError(f"Call fit_transform before {type(self).__name__}.transform.")
        return self._fitted


class StringIndexer(_Transformer):
    """Replaces the values of columns by integer ids, from 1 for the most frequent value.

    Nulls and values that the fit did not see become 0.

    Args:
        inputCol: A column name or a list of names. Each column gets its own ids.

    Examples:
        >>> from orca import OrcaContext
        >>> from orca.data import SparkXShards
        >>> from orca.data.transformer import StringIndexer
        >>> df = OrcaContext.get_spark_session().sql("select explode(array('a', 'b', 'b')) plan")
        >>> shards = StringIndexer("plan").fit_transform(SparkXShards.from_spark_df(df))
        >>> shards.concat_to_pdf()["plan"].tolist()
        [2, 1, 1]
    """

    def __init__(self, inputCol: Names) -> None:
        super().__init__(inputCol)

    def fit_transform(self, shard: Shards) -> Shards:
        """Learn the ids from the shards, and return the shards with ids in place of the values.

        Args:
            shard: XShards of pandas frames.
        """
        names = list(dict.fromkeys(self._names()))

        def counted(frame: Any) -> list[tuple[Any, _Types, dict[Any, int]]]:
            return [
                (name, _Types.of(name, values), collections.Counter(values.dropna().astype(object)))
                for name, values in _rows.columns(frame, names, "StringIndexer").items()
            ]

        types = dict.fromkeys(names, _Types())
        totals = {name: collections.Counter[Any]() for name in names}
        for found in shard.transform_shard(counted).collect():
            for name, held, counts in found:
                types[name] = types[name].merged(held)
                totals[name].update(counts)
        for name, held in types.items():
            if mixed := held.mixed():
                raise DataError(
                    f"Column {name!r} holds {mixed} values, so one value could get two ids. Cast "
                    "it in transform_shard, or read it with dtype=str."
                )
        self._fitted = {
            name: (types[name], _index(sorted(total, key=lambda v: (-total[v], str(v)))))
            for name, total in totals.items()
        }
        return self.transform(shard)

    def transform(self, shard: Shards) -> Shards:
        """Return the shards with the ids that ``fit_transform`` learned in place of the values.

        Args:
            shard: XShards of pandas frames.
        """
        return shard.transform_shard(_indexed, self._require_fit())


@dataclass(frozen=True)
class _Types:
    """The types found in a column, to detect a mix in which equal values would compare unequal."""

    kinds: frozenset[str] = frozenset()
    # The dtypes of its non-integer values, as 0.1 in float32 differs from 0.1 in float64.
    precisions: frozenset[str] = frozenset()

    @classmethod
    def of(cls, name: Any, column: pd.Series) -> _Types:
        values = column.dropna()
        kinds = set()
        cells = values if values.dtype.name in ("object", "category") else values.iloc[:1]
        for kind, zoned in {(type(v), getattr(v, "tzinfo", None) is not None) for v in cells}:
            if not issubclass(kind, Hashable):
                raise DataError(f"Column {name!r} holds a {kind.__name__} in a row, not one value.")
            known = next((word for base, word in _KINDS if issubclass(kind, base)), kind.__name__)
            kinds.add(f"zoned {known}" if zoned else known)
        if values.dtype.kind == "f":  # pandas 1 would give its nullable floats as objects.
            values = values.astype(getattr(values.dtype, "numpy_dtype", values.dtype))
        numbers = np.asarray(values.infer_objects())
        fractions = numbers.dtype.kind == "f" and (numbers != np.floor(numbers)).any()
        return cls(frozenset(kinds), frozenset([numbers.dtype.name] if fractions else []))

    def merged(self, other: _Types) -> _Types:
        return _Types(self.kinds | other.kinds, self.precisions | other.precisions)

    def mixed(self) -> str:
        """Name the types that cannot be compared, if there are any."""
        for names in (self.kinds, self.precisions):
            if len(names) > 1:
                return " and ".join(sorted(names))
        return ""


def _index(cells: list[Any]) -> pd.Index:
    return pd.Index(arrays.object_array(cells), object, tupleize_cols=False)


def _indexed(frame: Any, fitted: dict[Any, tuple[_Types, pd.Index]]) -> pd.DataFrame:
    columns = _rows.columns(frame, list(fitted), "StringIndexer")
    result = frame.copy(deep=False)
    for name, (held, known) in fitted.items():
        if len(known) and (mixed := held.merged(_Types.of(name, columns[name])).mixed()):
            raise DataError(
                f"Column {name!r} has another type here than in the fit. Between {mixed} values, "
                "none would be known. Cast it in transform_shard."
            )
        cells = _index(list(columns[name].astype(object)))
        result[name] = known.get_indexer(cells).astype(np.int64) + 1
    return result


@dataclass
class _Moments:
    """The count, mean, spread and range of each column of a matrix, ignoring NaN."""

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # The sum of squared distances from the mean.
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, numbers: np.ndarray) -> _Moments:
        count = (~np.isnan(numbers)).sum(0)
        mean = np.nansum(numbers, 0) / np.maximum(count, 1)
        squares = np.nansum((numbers - mean) ** 2, 0)
        return cls(count, mean, squares, np.fmin.reduce(numbers), np.fmax.reduce(numbers))

    def merged(self, other: _Moments) -> _Moments:
        count = self.count + other.count
        gap = other.mean - self.mean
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
        """Change the input and output columns, and discard the fit.

        Args:
            inputCol: A column name or a list of names.
            outputCol: The name of the new column.
        """
        self.setInputCol(inputCol)
        self.outputCol = outputCol

    def _line(self, moments: _Moments) -> tuple[Any, Any, Any]:
        """Return ``(origin, factor, offset)``, to scale as ``(x - origin) * factor + offset``."""
        raise NotImplementedError

    def fit_transform(self, shard: Shards) -> Shards:
        """Learn the scale from the shards, and return them as ``transform`` does.

        Args:
            shard: XShards of pandas frames.
        """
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
        """Scale the input columns with what ``fit_transform`` learned.

        Args:
            shard: XShards of pandas frames.

        Returns:
            The shards with a new column ``outputCol``, which holds each row's scaled numbers as one
                NumPy array. A null gives NaN.
        """
        fitted, widths = self._require_fit()
        names = self._names()
        output = self.outputCol
        width = len(fitted.count)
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
    """Scales each column linearly to a range, as Spark ML's ``MinMaxScaler`` does.

    A constant column becomes the middle of the range.

    Args:
        min: The value that a column's minimum becomes.
        max: The value that a column's maximum becomes.
        inputCol: A column of numbers or of arrays, or a list of such columns.
        outputCol: The name of the new column.

    Examples:
        >>> import pandas as pd
        >>> from orca.data import XShards
        >>> from orca.data.transformer import MinMaxScaler
        >>> shards = XShards.partition(pd.DataFrame({"a": [2, 4, 6]}), 1)
        >>> MinMaxScaler(inputCol="a", outputCol="scaled").fit_transform(shards).first()
           a scaled
        0  2  [0.0]
        1  4  [0.5]
        2  6  [1.0]
    """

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
        self.min = min
        self.max = max

    def _line(self, moments: _Moments) -> tuple[Any, Any, Any]:
        span = moments.high - moments.low
        factor = (self.max - self.min) / np.where(span > 0, span, np.inf)
        return moments.low, factor, np.where(span > 0, self.min, (self.min + self.max) / 2)


class StandardScaler(_Scaler):
    """Standardises each column, as Spark ML's ``StandardScaler`` does.

    Args:
        withMean: Whether to subtract the mean.
        withStd: Whether to divide by the sample standard deviation. A constant column gives 0.
        inputCol: A column of numbers or of arrays, or a list of such columns.
        outputCol: The name of the new column.

    Examples:
        >>> import pandas as pd
        >>> from orca.data import XShards
        >>> from orca.data.transformer import StandardScaler
        >>> shards = XShards.partition(pd.DataFrame({"a": [2, 4, 6]}), 1)
        >>> StandardScaler(withMean=True, inputCol="a", outputCol="z").fit_transform(shards).first()
           a       z
        0  2  [-1.0]
        1  4   [0.0]
        2  6   [1.0]
    """

    def __init__(
        self,
        withMean: bool = False,
        withStd: bool = True,
        inputCol: Names | None = None,
        outputCol: str | None = None,
    ) -> None:
        super().__init__(inputCol, outputCol)
        self.withMean = withMean
        self.withStd = withStd

    def _line(self, moments: _Moments) -> tuple[Any, Any, Any]:
        deviation = np.sqrt(moments.squares / np.maximum(moments.count - 1, 1))
        # Judged by the range, as rounding leaves a constant column a tiny deviation.
        factor = 1 / np.where(moments.high > moments.low, deviation, np.inf)
        origin = moments.mean if self.withMean else 0.0
        if not self.withStd:
            return origin, 1.0, 0.0
        return origin, factor, 0.0
