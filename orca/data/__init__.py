"""XShards: data as a collection of Python objects, in Spark or on the driver."""

from typing import TYPE_CHECKING

from orca._runtime import lazy

if TYPE_CHECKING:
    from orca._batches.feeds.latest import Latest
    from orca.data._cache import WorkerCache
    from orca.data._spark import SharedValue, SparkXShards
    from orca.data._xshards import XShards

__all__ = ["Latest", "SharedValue", "SparkXShards", "WorkerCache", "XShards"]
_HOMES = {
    "Latest": "orca._batches.feeds.latest",
    "SharedValue": "._spark",
    "SparkXShards": "._spark",
    "WorkerCache": "._cache",
    "XShards": "._xshards",
}
__getattr__, __dir__ = lazy.exports(__name__, _HOMES)
