"""Read files into pandas shards, as people, Windows and spreadsheets save them."""

from orca.data.pandas._readers import read_csv, read_json, read_parquet

__all__ = ["read_csv", "read_json", "read_parquet"]
