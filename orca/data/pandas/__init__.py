"""Read CSV, JSON and Parquet files into pandas shards, detecting how each file is written."""

from orca.data.pandas._readers import read_csv, read_json, read_parquet

__all__ = ["read_csv", "read_json", "read_parquet"]
