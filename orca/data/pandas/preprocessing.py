"""BigDL's import path for the readers."""

from orca.data.pandas import read_csv, read_json, read_parquet

__all__ = ["read_csv", "read_json", "read_parquet"]
