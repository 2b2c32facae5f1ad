"""BigDL's import path for the shards."""

from orca.data import SharedValue, SparkXShards, XShards

__all__ = ["SharedValue", "SparkXShards", "XShards"]
