"""SharedValue, and the conversions between SparkXShards and DataFrames that the estimator uses."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from orca._runtime.cluster.runtime import RUNTIME
from orca._runtime.cluster.spark_jobs import by_position
from orca._runtime.cluster.spark_session import require_context
from orca.data import _frames
from orca.data._partitions import Decoder, SparkPartitions
from orca.data._xshards import SparkXShards

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def plan_of(shards: SparkXShards) -> tuple[DataFrame, Decoder]:
    """Return the shards' DataFrame, and the function that decodes its batches into shards."""
    return shards.__orca_plan__()


def of_predictions(df: DataFrame) -> SparkXShards:
    """Return a dict shard for each partition of a DataFrame with predictions."""
    decode = functools.partial(_frames.to_dict, df.columns)
    return SparkXShards(SparkPartitions(by_position(df), decode, df=df, caches_df=True))


class SharedValue:
    """A Spark broadcast: a value that is sent to each executor once, for ``transform_shard``.

    It is not available on Spark Connect.

    Args:
        data: Any object that can be pickled.

    Examples:
        >>> from orca import OrcaContext
        >>> from orca.data import SharedValue, SparkXShards
        >>> shards = SparkXShards.from_spark_df(OrcaContext.get_spark_session().range(1))
        >>> names = SharedValue({0: "zero"})
        >>> shards.transform_shard(lambda shard: shard["id"].map(names.value)).first().tolist()
        ['zero']
    """

    def __init__(self, data: Any) -> None:
        self._broadcast = require_context(RUNTIME.session(), "SharedValue").broadcast(data)

    @property
    def value(self) -> Any:
        """The object that was passed as ``data``."""
        return self._broadcast.value

    def unpersist(self) -> None:
        """Free the executors' copies."""
        self._broadcast.unpersist()
