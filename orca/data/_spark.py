"""What goes with SparkXShards: the user's shared values, and the estimator's way in and out."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from orca._runtime.cluster.runtime import RUNTIME
from orca._runtime.cluster.spark_jobs import by_position
from orca._runtime.cluster.spark_session import require_context
from orca.data import _frames
from orca.data._partitions import Decoder, SparkPartitions
from orca.data._xshards import SparkXShards  # Older pickles look for it here.

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def plan_of(shards: SparkXShards) -> tuple[DataFrame, Decoder]:
    """Return the DataFrame under some shards, and what makes shards of a partition's batches."""
    return shards.__orca_plan__()


def of_predictions(df: DataFrame) -> SparkXShards:
    """Return a dict shard for each partition of a DataFrame with predictions."""
    decode = functools.partial(_frames.to_dict, df.columns)
    return SparkXShards(SparkPartitions(by_position(df), decode, df=df, caches_df=True))


class SharedValue:
    """A value that is sent to each executor once, for use in ``transform_shard``."""

    def __init__(self, data: Any) -> None:
        self._broadcast = require_context(RUNTIME.session(), "SharedValue").broadcast(data)

    @property
    def value(self) -> Any:
        """The value."""
        return self._broadcast.value

    def unpersist(self) -> None:
        """Free the executors' copies."""
        self._broadcast.unpersist()
