"""The methods of XShards that treat pandas shards as one table."""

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
    """The table operations of XShards. None of them collects the shards on the driver."""

    _partitions: LocalPartitions | SparkPartitions

    @classmethod
    def _on(cls, partitions: LocalPartitions | SparkPartitions) -> Self:
        made = super().__new__(cls)
        made._partitions = partitions
        return made

    @staticmethod
    def _in_spark(df: DataFrame) -> Any:
        """Return a DataFrame as SparkXShards, which this module cannot import."""
        raise NotImplementedError

    def to_spark_df(self) -> DataFrame:
        """Return the rows of pandas or dict shards as a Spark DataFrame.

        Examples:
            >>> from orca import OrcaContext
            >>> from orca.data import SparkXShards
            >>> shards = SparkXShards.from_spark_df(OrcaContext.get_spark_session().range(2))
            >>> shards.transform_shard(lambda shard: shard + 1).to_spark_df().collect()
            [Row(id=1), Row(id=2)]
        """
        return self._partitions.to_spark_df()

    def _of_each(self, function: Callable[[Any], Any]) -> LocalPartitions | SparkPartitions:
        return self._partitions.map(lambda _, shards: map(function, shards))

    def _through_spark(self, method: str, operation: Callable[..., DataFrame], *given: Any) -> Any:
        df = self.to_spark_df()
        with _relational.explained(df, method):
            return self._in_spark(operation(df, *given))

    def _cache_if_possible(self) -> None:
        """Cache the shards where Spark can, so that each use of them sees the same ones."""

    def merge(self, right: TableMethods, how: str = "inner", on: Names | None = None) -> Any:
        """Join with other pandas shards, as Spark's ``join`` does. Null keys match nothing.

        Unlike BigDL's, it refuses to repeat a column name. It also refuses keys of two types if
        converting one could change it.

        Args:
            right: The other XShards. Apart from the keys, their column names must differ.
            how: One of Spark's join types, such as ``"inner"``, ``"left"`` or ``"outer"``.
            on: The key column, or a list of key columns. Without it, every row is paired with every
                row of ``right``.

        Returns:
            SparkXShards of pandas frames.

        Examples:
            >>> import pandas as pd
            >>> from orca.data import XShards
            >>> users = XShards.partition(pd.DataFrame({"id": [1, 2], "age": [30, 40]}), 1)
            >>> orders = XShards.partition(pd.DataFrame({"id": [2], "price": [5]}))
            >>> users.merge(orders, on="id").concat_to_pdf()
               id  age  price
            0   2   40      5
        """
        if not isinstance(right, TableMethods):
            raise TypeError(
                f"merge takes XShards, not a {type(right).__name__}. See XShards.partition and "
                "SparkXShards.from_spark_df."
            )
        return self._through_spark("merge", _relational.join, right.to_spark_df(), how, on)

    def group_by(self, columns: Names = (), agg: Aggregates = "count", join: bool = False) -> Any:
        """Aggregate the rows of each group, as Spark's ``groupBy().agg()`` does.

        Unlike in BigDL, ``join=True`` keeps the order of the columns, and treats null as a group.

        Args:
            columns: The key column, or a list of key columns. With none, all rows are one group.
            agg: The name of a Spark function, or a list of names, to apply to all other columns. A
                dict gives them by column, and ``{"*": "count"}`` counts rows.
            join: Add the results to the original rows, which then come in no particular order. It
                caches these shards, so that the results are computed from the same rows.

        Returns:
            SparkXShards of pandas frames. The new columns have Spark's names, like ``sum(price)``.

        Examples:
            >>> import pandas as pd
            >>> from orca.data import XShards
            >>> orders = XShards.partition(pd.DataFrame({"user": [1, 1], "price": [2, 3]}), 1)
            >>> orders.group_by("user", {"price": "sum"}).concat_to_pdf()
               user  sum(price)
            0     1           5
        """
        if join:
            self._cache_if_possible()
        return self._through_spark("group_by", _relational.group, columns, agg, join)

    def sort_values(
        self, col_names: Names | None = None, ascending: bool | Sequence[bool] = True
    ) -> Any:
        """Sort the rows across all shards. As in Spark, null is the smallest value.

        With Spark 3.5 the result has a shard for each shuffle partition, however small.

        Args:
            col_names: The column to sort by, or a list of columns. By default, all columns.
            ascending: The direction, or a list with one direction for each column.

        Returns:
            SparkXShards of pandas frames. They are cached, because Spark would otherwise divide the
                rows into different shards on each use.

        Examples:
            >>> import pandas as pd
            >>> from orca.data import XShards
            >>> shards = XShards.partition(pd.DataFrame({"a": [2, 3, 1]}), 1)
            >>> shards.sort_values("a").concat_to_pdf()["a"].tolist()
            [1, 2, 3]
        """
        names = listed(col_names)
        if getattr(self._partitions, "df", None) is None:  # A DataFrame has no categories.
            self._refuse_ordered_categories(names)
        result = self._through_spark("sort_values", _relational.sort, col_names, ascending)
        result._cache_if_possible()  # noqa: SLF001
        return result

    def _refuse_ordered_categories(self, names: list[Any]) -> None:
        # A shard without rows may have lost its dtypes.
        by_shard = self._partitions.map(
            lambda _, shards: (
                _ordered_columns(shard, names) for shard in shards if _rows.count(shard)
            )
        )
        first = by_shard.take(1)
        if first and first[0]:
            raise DataError(
                f"Spark would sort {first[0]} by value, not in the order of the categories. Sort "
                "by a column of their .cat.codes."
            )

    def deduplicates(self) -> Any:
        """Return SparkXShards without duplicate rows, in no particular order.

        Examples:
            >>> import pandas as pd
            >>> from orca.data import XShards
            >>> len(XShards.partition(pd.DataFrame({"a": [1, 2, 1]}), 2).deduplicates())
            2
        """
        return self._through_spark("deduplicates", _relational.distinct)

    def describe(self, cols: Names | None = None) -> pd.DataFrame:
        """Compute the count, mean, stddev, min and max of columns, as Spark's ``describe`` does.

        Args:
            cols: A column or a list of columns. By default, all that hold numbers or text.

        Returns:
            A pandas frame of strings, whose column ``summary`` names the statistic in each row.

        Examples:
            >>> import pandas as pd
            >>> from orca.data import XShards
            >>> XShards.partition(pd.DataFrame({"a": [1, 3]}), 1).describe().head(2)
              summary    a
            0   count    2
            1    mean  2.0
        """
        df = self.to_spark_df()
        with _relational.explained(df, "describe"):
            return _relational.describe(df, cols)

    def max_values(self, col_name: str) -> Any:
        """Return the largest value of a column, or NaN if it has only nulls.

        Args:
            col_name: The name of the column.

        Examples:
            >>> import pandas as pd
            >>> from orca.data import XShards
            >>> print(XShards.partition(pd.DataFrame({"a": [1, 3, 2]}), 2).max_values("a"))
            3
        """

        def largest(shard: Any) -> list[pd.Series]:
            values = _rows.columns(shard, [col_name], "max_values").iloc[:, 0].dropna()
            return [_largest(col_name, [values])] if len(values) else []

        found = [each for some in self._of_each(largest).take() for each in some]
        return _largest(col_name, found).iloc[0] if found else float("nan")

    def get_null_sum(self) -> pd.DataFrame:
        """Count the nulls of each column in all shards.

        Each name appears once, whereas BigDL repeated it for each partition.

        Returns:
            A pandas frame with each column's name in ``col``, and its count in ``total``.

        Examples:
            >>> import pandas as pd
            >>> from orca.data import XShards
            >>> XShards.partition(pd.DataFrame({"a": [1, None]}), 1).get_null_sum()
              col  total
            0   a      1
        """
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
        """Return the shards without the *columns* that have a null in any shard.

        Examples:
            >>> import pandas as pd
            >>> from orca.data import XShards
            >>> shards = XShards.partition(pd.DataFrame({"a": [1, None], "b": [3, 4]}), 1)
            >>> list(shards.drop_missing_value().first().columns)
            ['b']
        """
        gaps = self.get_null_sum().query("total > 0")["col"].tolist()
        return self._on(self._of_each(lambda shard: shard.drop(columns=gaps, errors="ignore")))

    def _widths(self, names: list[Any], method: str) -> dict[Any, int]:
        """Return each column's numbers per row. All shards are read, as some may be all null."""
        each = self._of_each(lambda shard: _matrices.widths(_rows.columns(shard, names, method)))
        return _matrices.agreed(each.take())

    def assembleFeatureLabelCols(self, featureCols: Names, labelCols: Names) -> Self:
        """Convert pandas shards to a matrix of features and a matrix of labels.

        A column of arrays contributes all its numbers. Integers next to floats become floats, so to
        keep ids as integers, pass the pandas shards to ``fit`` with ``feature_cols``.

        A float32 model rounds integers above 16,777,216. BigDL kept a column of arrays as objects.

        Args:
            featureCols: The column or columns that form ``"x"``.
            labelCols: The column or columns that form ``"y"``.

        Returns:
            XShards of dicts ``{"x": ..., "y": ...}``.

        Examples:
            >>> import pandas as pd
            >>> from orca.data import XShards
            >>> shards = XShards.partition(pd.DataFrame({"a": [1], "b": [2], "label": [0]}))
            >>> shards.assembleFeatureLabelCols(["a", "b"], "label").first()
            {'x': array([[1, 2]]), 'y': array([[0]])}
        """
        parts = {"x": listed(featureCols), "y": listed(labelCols)}
        if not all(parts.values()):
            raise ValueError("featureCols and labelCols must each name at least one column.")
        widths = self._widths([*parts["x"], *parts["y"]], "assembleFeatureLabelCols")

        def assemble(_: int, shards: Iterator[Any]) -> Iterator[dict[str, Any]]:
            for shard in shards:
                features = _rows.columns(shard, parts["x"], "assembleFeatureLabelCols")
                labels = _rows.columns(shard, parts["y"], "assembleFeatureLabelCols")
                if len(shard):
                    yield {
                        "x": _matrices.side_by_side(features, widths),
                        "y": _matrices.side_by_side(labels, widths),
                    }

        return self._on(self._partitions.map(assemble))


def _is_ordered(values: Any) -> bool:
    return bool(getattr(getattr(values, "dtype", None), "ordered", False))


def _ordered_columns(shard: Any, names: list[Any]) -> list[Any]:
    """Return the ordered categorical columns among ``names``, or among all if it is empty."""
    if not hasattr(shard, "items"):
        return []
    ordered = [name for name, values in shard.items() if _is_ordered(values)]
    return [name for name in ordered if not names or name in names]


def _largest(name: str, parts: list[pd.Series]) -> pd.Series:
    """Return the largest value as a Series, which keeps the order of its categories."""
    import pandas as pd

    kind = parts[0].dtype
    # As objects, numbers of different dtypes are compared exactly.
    alike = all(each.dtype == kind for each in parts) and (kind != "category" or kind.ordered)
    if not alike and any(map(_is_ordered, parts)):
        raise DataError(f"The shards order the categories of {name!r} differently. Give them one.")
    values = pd.concat(parts if alike else [each.astype(object) for each in parts])
    try:
        return pd.Series([values.max()], dtype=values.dtype)
    except TypeError as error:
        raise DataError(f"Column {name!r} has no largest value: {error}. Cast it first.") from None
