"""The methods of XShards that look at pandas shards as one table."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

from orca.data import _matrices, _relational, _rows
from orca.data._relational import Aggregates, Names, listed
from orca.errors import DataError

if TYPE_CHECKING:
    import pandas as pd
    from pyspark.sql import DataFrame

    from orca.data._partitions import LocalPartitions, SparkPartitions


class TableMethods:
    """The half of XShards that treats pandas shards as one table. None collects the shards."""

    _partitions: LocalPartitions | SparkPartitions

    @classmethod
    def _on(cls, partitions: LocalPartitions | SparkPartitions) -> Self:
        made = super().__new__(cls)
        made._partitions = partitions
        return made

    @staticmethod
    def _in_spark(df: DataFrame) -> Any:
        """Return a DataFrame as SparkXShards, which stand above this file."""
        raise NotImplementedError

    def to_spark_df(self) -> DataFrame:
        """Return pandas or dict shards as a Spark DataFrame."""
        return self._partitions.to_spark_df()

    def _of_each(self, function: Callable[[Any], Any]) -> LocalPartitions | SparkPartitions:
        return self._partitions.map(lambda _, shards: map(function, shards))

    def _through_spark(self, method: str, operation: Callable[..., DataFrame], *given: Any) -> Any:
        with _relational.explained(df := self.to_spark_df(), method):
            return self._in_spark(operation(df, *given))

    def _steadied(self) -> None:
        """Cache the shards where Spark can, so that each use of them sees the same ones."""

    def merge(self, right: TableMethods, how: str = "inner", on: Names | None = None) -> Any:
        """Join with other pandas shards, as Spark's ``join`` does: null keys match nothing."""
        if not isinstance(right, TableMethods):
            raise TypeError(
                f"merge takes XShards, not a {type(right).__name__}. See XShards.partition and "
                "SparkXShards.from_spark_df."
            )
        return self._through_spark("merge", _relational.join, right.to_spark_df(), how, on)

    def group_by(self, columns: Names = (), agg: Aggregates = "count", join: bool = False) -> Any:
        """Aggregate by group, as Spark's ``groupBy().agg()`` does, with its names: ``sum(price)``.

        Args:
            columns: The keys. With none, all rows are one group.
            agg: The name of a Spark function, or a list of them, for all other columns; or a dict
                of either by column, where ``{"*": "count"}`` counts rows.
            join: Add the results to the original rows, which then come in no set order. It caches
                these shards, so that the results are those of the rows beside them.
        """
        if join:
            self._steadied()
        return self._through_spark("group_by", _relational.group, columns, agg, join)

    def sort_values(
        self, col_names: Names | None = None, ascending: bool | Sequence[bool] = True
    ) -> Any:
        """Sort all rows by these columns, or by all. As in Spark, null is the smallest value.

        The result is cached, as Spark would cut it into other shards for each use.
        """
        names = listed(col_names)
        from_pandas = getattr(self._partitions, "df", None) is None
        # A shard without rows may have lost its dtypes.
        found = self._partitions.map(
            lambda _, shards: (_ranked(shard, names) for shard in shards if _rows.count(shard))
        )
        for ranked in filter(None, found.take(1) if from_pandas else []):
            raise DataError(
                f"Spark would sort {ranked} by value, not in the order of the categories. Sort by "
                "a column of their .cat.codes."
            )
        result = self._through_spark("sort_values", _relational.sort, col_names, ascending)
        result._steadied()  # noqa: SLF001
        return result

    def deduplicates(self) -> Any:
        """Keep one of each set of equal rows, in no set order."""
        return self._through_spark("deduplicates", _relational.distinct)

    def describe(self, cols: Names | None = None) -> pd.DataFrame:
        """Return Spark's count, mean, stddev, min and max of columns, as a frame of text."""
        with _relational.explained(df := self.to_spark_df(), "describe"):
            return _relational.describe(df, cols)

    def max_values(self, col_name: str) -> Any:
        """Return the largest value of a column, or NaN if it has only nulls."""

        def largest(shard: Any) -> list[pd.Series]:
            values = _rows.columns(shard, [col_name], "max_values").iloc[:, 0].dropna()
            return [_largest(col_name, [values])] if len(values) else []

        found = [each for some in self._of_each(largest).take() for each in some]
        return _largest(col_name, found).iloc[0] if found else float("nan")

    def get_null_sum(self) -> pd.DataFrame:
        """Return each column's name, ``col``, and its ``total`` of nulls in all shards."""
        import pandas as pd

        def counted(shard: Any) -> tuple[int, dict[Any, int]]:
            if not _rows.as_frame(shard, "get_null_sum").columns.is_unique:
                raise DataError(f"A shard repeats a column name: {list(shard)}. Rename one.")
            return len(shard), shard.count().to_dict()

        rows = 0
        present = collections.Counter[Any]()
        for length, counts in self._of_each(counted).take():
            rows += length
            present.update(counts)
        return pd.DataFrame({"col": list(present), "total": [rows - n for n in present.values()]})

    def drop_missing_value(self) -> Self:
        """Drop the *columns* that hold a null in any shard."""
        gaps = self.get_null_sum().query("total > 0")["col"].tolist()
        return self._on(self._of_each(lambda shard: shard.drop(columns=gaps, errors="ignore")))

    def _widths(self, names: list[Any], method: str) -> dict[Any, int]:
        """Return how many numbers each column has in a row, which a shard of nulls cannot show."""
        each = self._of_each(lambda shard: _matrices.widths(_rows.columns(shard, names, method)))
        return _matrices.agreed(each.take())

    def assembleFeatureLabelCols(self, featureCols: Names, labelCols: Names) -> Self:
        """Return ``{"x", "y"}`` shards, each a matrix of its columns side by side.

        A column of arrays takes as many places as its arrays have numbers. Integers beside floats
        become floats, so keep ids apart with ``fit``'s ``feature_cols``.
        """
        parts = {"x": listed(featureCols), "y": listed(labelCols)}
        if not all(parts.values()):
            raise ValueError("featureCols and labelCols must each name at least one column.")
        widths = self._widths([*parts["x"], *parts["y"]], "assembleFeatureLabelCols")

        def assemble(_: int, shards: Iterator[Any]) -> Iterator[dict[str, Any]]:
            for shard in shards:
                frames = {
                    k: _rows.columns(shard, parts[k], "assembleFeatureLabelCols") for k in parts
                }
                if len(shard):
                    yield {
                        key: _matrices.side_by_side(each, widths) for key, each in frames.items()
                    }

        return self._on(self._partitions.map(assemble))


def _is_ranked(values: Any) -> bool:
    return bool(getattr(getattr(values, "dtype", None), "ordered", False))


def _ranked(shard: Any, names: list[Any]) -> list[Any]:
    """Return those of these columns, or of all, whose categories have an order of their own."""
    return [
        name
        for name, values in getattr(shard, "items", tuple)()
        if (name in names or not names) and _is_ranked(values)
    ]


def _largest(name: str, parts: list[pd.Series]) -> pd.Series:
    """Return the largest value as a Series, which keeps the order of its categories."""
    import pandas as pd

    kind = parts[0].dtype
    # As objects, numbers of different dtypes are compared exactly.
    alike = all(each.dtype == kind for each in parts) and (kind != "category" or kind.ordered)
    if not alike and any(map(_is_ranked, parts)):
        raise DataError(f"The shards order the categories of {name!r} differently. Give them one.")
    values = pd.concat(parts if alike else [each.astype(object) for each in parts])
    try:
        return pd.Series([values.max()], dtype=values.dtype)
    except TypeError as error:
        raise DataError(f"Column {name!r} has no largest value: {error}. Cast it first.") from None
