"""Read CSV, JSON and Parquet files into pandas shards, detecting how each file is written.

Empty files, and names that begin with ``.`` or ``_``, are passed over. Files are matched by column
name, and must have the same columns. ``nrows`` and ``skiprows`` apply to each file. In the output
of a Spark stream, only the files that its ``_spark_metadata`` names are read.

Folders named ``key=value``, below the one that you name, become columns of numbers, dates or text,
as in Spark. Codes such as ``007`` stay text. In CSV and JSON, integers beside gaps become floats,
or a nullable ``Int64`` if that would round one of them.

``OrcaContext.pandas_read_backend`` says how bytes are fetched, and does not change the values:

- ``"spark"``, the default, cuts files above ``spark.sql.files.maxPartitionBytes`` into several
  shards, where their form allows. ``hdfs``, ``s3a``, ``abfss`` and schemes that fsspec lacks go
  through Spark's own file systems, up to 2 GiB a text file and in no set order.
- ``"pandas"`` reads each file as one shard, through fsspec.
"""

from orca.data.pandas._readers import read_csv, read_json, read_parquet

__all__ = ["read_csv", "read_json", "read_parquet"]
