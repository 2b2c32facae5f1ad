"""The methods of XShards that look at pandas shards as one table."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

from orca.data import _matrices, _relational, _rows
from orca.data._relational import Aggregates, Names, listed

if TYPE_CHECKING:
    import pandas as pd
    from pyspark.sql import DataFrame

    from orca.data._partitions import Held, Plan


class TableMethods:
    """The half of XShards that treats pandas shards as one table. None collects the shards."""

    _partitions: Held | Plan

    @classmethod
    def _on(cls, partitions: Held | Plan) -> Self:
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

    def _of_each(self, function: Callable[[Any], Any]) -> Held | Plan:
        return self._partitions.map(lambda _, shards: map(function, shards))

    def merge(self, right: TableMethods, how: str = "inner", on: Names | None = None) -> Any:
        """Join with other pandas shards, as Spark's ``join`` does: null keys match nothing."""
        if not isinstance(right, TableMethods):
            raise TypeError(
                f"merge takes XShards, not a {type(right).__name__}. See XShards.partition and "
                "SparkXShards.from_spark_df."
            )
        return self._in_spark(_relational.join(self.to_spark_df(), right.to_spark_df(), how, on))

    def group_by(self, columns: Names = (), agg: Aggregates = "count", join: bool = False) -> Any:
        """Aggregate by group, as Spark's ``groupBy().agg()`` does, with its names: ``sum(price)``.

        Args:
            columns: The keys. With none, all rows are one group.
            agg: The name of a Spark function, or a list of them, for all other columns; or a dict
                of either by column, where ``{"*": "count"}`` counts rows.
            join: Add the results to the original rows, which then come in no set order.
        """
        return self._in_spark(_relational.group(self.to_spark_df(), columns, agg, join))

    def sort_values(
        self, col_names: Names | None = None, ascending: bool | Sequence[bool] = True
    ) -> Any:
        """Sort all rows by these columns, or by all. As in Spark, null is the smallest value."""
        return self._in_spark(_relational.sort(self.to_spark_df(), col_names, ascending))

    def deduplicates(self) -> Any:
        """Keep one of each set of equal rows, in no set order."""
        return self._in_spark(_relational.distinct(self.to_spark_df()))

    def describe(self, cols: Names | None = None) -> pd.DataFrame:
        """Return Spark's count, mean, stddev, min and max of columns, as a frame of text."""
        return _relational.describe(self.to_spark_df(), cols)

    def max_values(self, col_name: str) -> Any:
        """Return the largest value of a column, or NaN if it has only nulls."""

        def largest(shard: Any) -> list[Any]:
            values = _rows.columns(shard, [col_name], "max_values").iloc[:, 0].dropna()
            return [values.max()] if len(values) else []

        found = (value for each in self._of_each(largest).take() for value in each)
        return max(found, default=float("nan"))

    def get_null_sum(self) -> pd.DataFrame:
        """Return each column's name, ``col``, and its ``total`` of nulls in all shards."""
        import pandas as pd

        def counted(shard: Any) -> tuple[int, dict[Any, int]]:
            return len(_rows.as_frame(shard, "get_null_sum")), shard.count().to_dict()

        rows, present = 0, collections.Counter[Any]()
        for length, counts in self._of_each(counted).take():
            rows += length
            present.update(counts)
        return pd.DataFrame({"col": list(present), "total": [rows - n for n in present.values()]})

    def drop_missing_value(self) -> Self:
        """Drop the *columns* that hold a null in any shard."""
        gaps = self.get_null_sum().query("total > 0")["col"].tolist()
        return self._on(self._of_each(lambda shard: shard.drop(columns=gaps, errors="ignore")))

    def assembleFeatureLabelCols(self, featureCols: Names, labelCols: Names) -> Self:
        """Return ``{"x", "y"}`` shards, each a matrix of its columns side by side.

        A column of arrays takes as many places as its arrays have numbers.
        """
        parts = {"x": listed(featureCols), "y": listed(labelCols)}
        if not all(parts.values()):
            raise ValueError("featureCols and labelCols must each name at least one column.")

        def assemble(_: int, shards: Iterator[Any]) -> Iterator[dict[str, Any]]:
            for shard in shards:
                frames = {
                    k: _rows.columns(shard, parts[k], "assembleFeatureLabelCols") for k in parts
                }
                if len(shard):
                    yield {key: _matrices.side_by_side(frame) for key, frame in frames.items()}

        return self._on(self._partitions.map(assemble))
