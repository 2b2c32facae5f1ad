"""Shards that the driver holds."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, Self

from orca.data._partitions import LocalPartitions
from orca.data._xshards import XShards


class LocalXShards(XShards):
    """XShards on the driver, which ``predict`` returns for data that is not in Spark.

    Only ``to_spark_df``, and the methods that need it, such as ``merge``, start Spark.

    Examples:
        >>> import pandas as pd
        >>> from torch import nn
        >>> from orca.learn.pytorch import Estimator
        >>> with Estimator.from_torch(model=nn.Linear(1, 1), backend="local") as est:
        ...     shards = est.predict(pd.DataFrame({"x": [0.0, 1.0]}), feature_cols="x")
        >>> list(shards.concat_to_pdf().columns)
        ['x', 'prediction']
    """

    _partitions: LocalPartitions

    def __init__(self, shards: list[Any]) -> None:
        self._partitions = LocalPartitions([shard] for shard in shards)

    def __getstate__(self) -> dict[str, Any]:  # A pickle holds plain lists, in every release.
        return {**vars(self), "_partitions": list(map(list, self._partitions))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _partitions=LocalPartitions(state["_partitions"]))

    def cache(self) -> Self:
        """Read the shards that are in files, and keep them."""
        self._partitions = LocalPartitions(map(list, self._partitions))
        return self

    compute = cache

    def is_cached(self) -> bool:
        """Whether all shards are in memory."""
        return all(isinstance(each, list) for each in self._partitions)

    def transform_shard(self, func: Callable[..., Any], *args: Any) -> Self:
        """Return ``func(shard, *args)`` for each shard. As in Spark, ``func`` gets a copy."""
        return super().transform_shard(lambda shard: func(copy.deepcopy(shard), *args))


def of_files(files: Iterable[Iterable[Any]]) -> LocalXShards:
    """Return shards that are read whenever they are used."""
    return LocalXShards._on(LocalPartitions(files))  # noqa: SLF001
