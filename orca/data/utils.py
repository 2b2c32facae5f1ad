"""BigDL's name for turning a DataFrame into shards."""

from __future__ import annotations

from typing import TYPE_CHECKING

from orca.data._xshards import SparkXShards

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

__all__ = ["spark_df_to_pd_sparkxshards"]


def spark_df_to_pd_sparkxshards(df: DataFrame) -> SparkXShards:
    """Convert a Spark DataFrame to pandas shards. It is ``SparkXShards.from_spark_df``.

    Args:
        df: The Spark DataFrame.

    Returns:
        SparkXShards with one pandas frame for each partition that has rows.

    Examples:
        >>> from orca import OrcaContext
        >>> from orca.data.utils import spark_df_to_pd_sparkxshards
        >>> len(spark_df_to_pd_sparkxshards(OrcaContext.get_spark_session().range(3)))
        3
    """
    return SparkXShards.from_spark_df(df)
