"""Shards that the driver holds."""

import copy
import itertools
from typing import Any, Self

from orca.data._xshards import PartitionFunction, XShards


class LocalXShards(XShards):
    """What ``predict`` returns for data that is not in Spark. Only ``to_spark_df`` starts Spark."""

    def __init__(self, shards: list[Any]) -> None:
        self._partitions = [[shard] for shard in shards]

    def _with(self, partitions: list[list[Any]]) -> Self:
        made = type(self)([])
        made._partitions = partitions
        return made

    def _map(self, function: PartitionFunction) -> Self:
        return self._with(
            [list(function(i, iter(each))) for i, each in enumerate(self._partitions)]
        )

    def transform_shard(self, func: Any, *args: Any) -> Self:
        """Return ``func(shard, *args)`` of each shard. As in Spark, it gets a copy."""
        return super().transform_shard(lambda shard: func(copy.deepcopy(shard), *args))

    def _regroup(self, deal: PartitionFunction, partitions: int, *others: Any) -> Self:
        regrouped: list[list[Any]] = [[] for _ in range(partitions)]
        for source in (self, *others):
            for target, piece in source._map(deal).collect():
                regrouped[target].append(piece)
        return self._with(regrouped)

    def collect(self) -> list[Any]:
        """Return all shards."""
        return [shard for partition in self._partitions for shard in partition]

    def take(self, n: int) -> list[Any]:
        """Return the first ``n`` shards."""
        return self.collect()[:n]

    def num_partitions(self) -> int:
        """Return how many partitions there are."""
        return len(self._partitions)

    def to_spark_df(self) -> Any:
        """Return pandas or dict shards as a Spark DataFrame."""
        from orca.data import _rows
        from orca.data._spark import SparkXShards, default_partitions

        shards = self.collect()
        ends = _rows.bounds(len(shards), max(min(default_partitions(), len(shards)), 1))
        runs = [shards[start:stop] for start, stop in itertools.pairwise(ends)]
        return SparkXShards._of(runs).to_spark_df()
