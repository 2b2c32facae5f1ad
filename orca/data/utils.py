"""BigDL's name for turning a DataFrame into shards."""

from __future__ import annotations

from typing import TYPE_CHECKING

from orca.data._xshards import SparkXShards

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

__all__ = ["spark_df_to_pd_sparkxshards"]


def spark_df_to_pd_sparkxshards(df: DataFrame) -> SparkXShards:
    """Return ``SparkXShards.from_spark_df(df)``."""
    return SparkXShards.from_spark_df(df)
