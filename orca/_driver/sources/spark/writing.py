"""Runs ``predict(output_dir=...)`` in Spark: tasks write the rows, and later tasks read them."""

import functools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, types

from orca._arrow.transport.output_files import Output, OutputFile
from orca._driver.sources.restoring import SPARK_SCHEMA
from orca._driver.sources.spark import tasks
from orca._driver.sources.spark.columns import Projection, arrow_type, kept_columns
from orca._runtime.cluster import spark_jobs
from orca.data import _written
from orca.data._partitions import Decoder, SparkPartitions
from orca.data._spark import of_predictions
from orca.data._xshards import SparkXShards


@dataclass(frozen=True)
class Writing:
    """A lazy job that writes predictions, and a function that reads its published files."""

    receipts: DataFrame
    read: Callable[[list[_written.File]], SparkXShards]
    schema: pa.Schema | None = None

    def run(self) -> dict[int, list[OutputFile]]:
        """Run the job, and return the draft files of the successful attempts, by partition."""
        return {row.partition: pickle.loads(row.parts) for row in self.receipts.collect()}


def _receipts(frame: DataFrame, write: Callable[[tasks.Batches], list[OutputFile]]) -> DataFrame:
    task = functools.partial(tasks.with_receipt, write)
    return spark_jobs.map_batches(frame, task, "partition long, parts binary")


def of_frame(
    df: DataFrame,
    projection: Projection,
    scorer: tasks.Scorer,
    kind: types.DataType,
    output: Output,
) -> Writing:
    """Return the job that writes a DataFrame with its predictions.

    The files record their Spark schema, so that Spark reads back types such as ML vectors.
    """
    kept = kept_columns(df, output)
    session = df.sparkSession
    chosen = [*kept.values(), *projection.columns]
    frame = projection.frame.select(*(each.alias(f"s{i}") for i, each in enumerate(chosen)))
    several = len(output.added) > 1 and isinstance(kind, types.StructType)
    added = [each.dataType for each in kind] if several else [kind]  # type: ignore[attr-defined]
    kinds = [*(each.dataType for each in frame.schema.fields[: len(kept)]), *added]
    names = [*kept, *output.added]
    note = {SPARK_SCHEMA: types.StructType(list(map(types.StructField, names, kinds))).json()}
    score = tasks.ColumnScorer(scorer, projection.names, arrow_type(kind))
    schema = pa.schema(zip(names, map(arrow_type, kinds), strict=True), note)

    def read(files: list[_written.File]) -> SparkXShards:
        places = session.range(0, len(files), 1, len(files))
        plain = types.StructType([types.StructField(f"c{i}", k) for i, k in enumerate(kinds)])
        task = functools.partial(tasks.read_files, [each.location for each in files], schema)
        return of_predictions(spark_jobs.map_batches(places, task, plain).toDF(*names))

    write = functools.partial(tasks.write_rows, output, score, list(kept), note)
    return Writing(_receipts(frame, write), read, schema)


def of_shards(frame: DataFrame, decode: Decoder, scorer: tasks.Scorer, output: Output) -> Writing:
    """Return the job that writes SparkXShards with their predictions."""
    session = frame.sparkSession

    def read(files: list[_written.File]) -> SparkXShards:
        def shards_in(rows: tasks.Batches) -> Iterator[Any]:
            return (shard for each in rows for i in each["id"].to_pylist() for shard in files[i])

        return SparkXShards(
            SparkPartitions(session.range(0, len(files), 1, len(files)), shards_in, len(files))
        )

    return Writing(
        _receipts(frame, functools.partial(tasks.write_shards, output, decode, scorer)), read
    )
