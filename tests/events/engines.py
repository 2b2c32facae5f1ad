"""Turns a pandas frame into a local table or a Spark DataFrame, and a result into dicts."""

import datetime

import pandas as pd
import pyarrow as pa
import pyspark
import pytest


class Local:
    def table(self, frame):
        return frame

    def records(self, frame):
        return pa.Table.from_pandas(frame, preserve_index=False).to_pylist()


def without_pandas(value):
    """Spark 3.5 takes a datetime, but not its subclass in pandas."""
    return value.to_pydatetime() if isinstance(value, pd.Timestamp) else value


class OnSpark:
    def __init__(self, spark):
        self.spark = spark

    def table(self, frame):
        from pyspark.sql.pandas.types import from_arrow_schema

        table = pa.Table.from_pandas(frame, preserve_index=False)
        schema = from_arrow_schema(table.schema, prefer_timestamp_ntz=True)
        if pyspark.__version__ >= "4":
            return self.spark.createDataFrame(table, schema).repartition(3)
        rows = [tuple(map(without_pandas, row.values())) for row in table.to_pylist()]
        return self.spark.createDataFrame(rows, schema).repartition(3)

    def records(self, df):
        records = [row.asDict(recursive=True) for row in df.collect()]
        for name in [name for name, kind in df.dtypes if kind == "timestamp"]:
            for record in records:
                record[name] = record[name].astimezone(datetime.UTC)
        return records


def on_both(names, cases):
    """Run each case on both engines. On Spark all but the first are long."""
    params = [pytest.param("local", *case) for case in cases]
    params.append(pytest.param("spark", *cases[0], marks=pytest.mark.cluster))
    slow = [pytest.mark.cluster, pytest.mark.long]
    params += [pytest.param("spark", *case, marks=slow) for case in cases[1:]]
    return pytest.mark.parametrize(f"engine, {names}", params, indirect=["engine"])
