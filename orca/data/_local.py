"""Shards that the driver holds."""

import copy
from collections.abc import Callable
from typing import Any, Self

from orca.data._partitions import Held
from orca.data._xshards import XShards


class LocalXShards(XShards):
    """What ``predict`` returns for data that is not in Spark. Only ``to_spark_df`` starts Spark."""

    _partitions: Held

    def __init__(self, shards: list[Any]) -> None:
        self._partitions = Held([shard] for shard in shards)

    def __getstate__(self) -> dict[str, Any]:  # A pickle holds plain lists, in every release.
        return {**vars(self), "_partitions": list(self._partitions)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _partitions=Held(state["_partitions"]))

    def transform_shard(self, func: Callable[..., Any], *args: Any) -> Self:
        """Return ``func(shard, *args)`` of each shard. As in Spark, it gets a copy."""
        return super().transform_shard(lambda shard: func(copy.deepcopy(shard), *args))
