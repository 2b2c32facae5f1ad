"""Adds prediction columns to a DataFrame, for both ``predict`` and ``transform``."""

import functools
import gc
import hashlib
import os
import tempfile
import weakref
from collections.abc import Callable

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession, functions, types
from pyspark.sql.pandas.types import from_arrow_type

from orca._arrow import batches, predictions
from orca._arrow.selection import Selection
from orca._driver.sources.spark import tasks
from orca._driver.sources.spark.columns import Projection, arrow_type, project
from orca._model.settings import Recipe, Settings
from orca._runtime.cluster import patches, shipping, spark_jobs, spark_session, unpicklable
from orca._runtime.log import warn
from orca._serving.predictor import Predictor
from orca._serving.servable import Servable
from orca.errors import DataError

_INLINE_BYTES = 1 << 20
_COLLECT_BYTES = 8 << 20
_SAMPLE_ROWS = 2
# Enough rows to warn of a column of mostly unseen values. The tasks' warnings stay in their logs.
_ENCODED_SAMPLE_ROWS = 200


class _Broadcasts:
    """Reuses a session's latest model broadcast, and removes the files of unused ones.

    Each broadcast is a file on the driver, which Spark 4 keeps until the application ends.
    """

    def __init__(self) -> None:
        self._last: tasks.Shipment | None = None
        self._uncollected = 0
        self._removers: list[Callable[[], bool]] = []

    def of(self, session: SparkSession, key: str, content: bytes) -> tasks.Shipment:
        last = self._last
        if last is None or last.key != key:
            last = self._last = None
            if self._uncollected > _COLLECT_BYTES:  # Spark itself collects only every half hour.
                self._uncollected = 0
                gc.collect()
                patches.collect_garbage(session)
                self._removers = [remove for remove in self._removers if not remove()]
            last = tasks.Shipment(key, broadcast=session.sparkContext.broadcast(content))
            self._removers.append(patches.file_remover(session, last.broadcast))
            self._last = last
            self._uncollected += len(content)
        return last


_broadcasts: weakref.WeakKeyDictionary[SparkSession, _Broadcasts] = weakref.WeakKeyDictionary()


def ship(session: SparkSession, model: Servable) -> tasks.Shipment:
    """Send a model to Spark's tasks: as a broadcast, or under Connect in the job or as a file."""
    unpicklable.require_picklable(vars(model.recipe))
    content = shipping.dumps(model)  # The job itself brings the sources.
    digest = hashlib.sha256(content)
    digest.update(shipping.pack(None))  # After an edit of the sources, tasks must build it anew.
    key = digest.hexdigest()
    if not spark_session.is_connect(session):
        return _broadcasts.setdefault(session, _Broadcasts()).of(session, key, content)
    if len(content) <= _INLINE_BYTES:
        return tasks.Shipment(key, inline=content)
    with tempfile.TemporaryDirectory(prefix="orca-") as folder:
        name = f"orca-model-{key}.bin"
        path = os.path.join(folder, name)
        with open(path, "wb") as file:
            file.write(content)
        session.addArtifact(path, file=True)
    return tasks.Shipment(key, file=name)


def require_new_column(df: DataFrame, *names: str) -> None:
    """Raise if adding these columns would shadow one of the user's."""
    for name in (new for new in names if new.lower() in map(str.lower, df.columns)):
        raise DataError(
            f"The DataFrame has a column {name!r} already. Drop or rename it, or call transform "
            "with another output_col."
        )


def sample(projection: Projection, recipe: Recipe, settings: Settings) -> pa.RecordBatch:
    """Return a few rows that ``handle_invalid`` keeps, if any, to infer the output's type from."""
    frame = projection.select()
    names = projection.names
    table_stats = recipe.preparation(projection.selection, settings).table_stats()
    count = _SAMPLE_ROWS if recipe.encoding is None else _ENCODED_SAMPLE_ROWS
    usable = functools.partial(tasks.first_usable, names, table_stats, count)
    columns = [pa.array([], arrow_type(field.dataType)) for field in frame.schema]
    empty = pa.RecordBatch.from_arrays(columns, names)
    with spark_jobs.readable_errors():
        table = batches.collected(frame.limit(2 * count))
        if table is not None:  # This way needs no Python worker.
            head = table.combine_chunks().to_batches()
            found = [batch.column(0)[0].as_py() for batch in usable(head)]
            if found or not head:
                return batches.from_bytes(found[0]) if found else empty
        rows = spark_jobs.map_batches(frame, usable, "sample binary").take(1)
    return batches.from_bytes(bytes(rows[0][0])) if rows else empty


def spark_type(kind: pa.DataType | None) -> types.DataType:
    """Return the Spark type for the predictions' Arrow type. If it is None, warn and use float."""
    if kind is None:
        warn(
            "There are no rows to learn the prediction's type from, so the column is of floats. "
            "For another type use transform with output_type."
        )
    return types.FloatType() if kind is None else from_arrow_type(kind)


def with_predictions(
    df: DataFrame,
    projection: Projection,
    scorer: Callable[[pa.RecordBatch], pa.Array],
    names: list[str],
    kind: types.DataType,
) -> DataFrame:
    """Return the DataFrame with one more column, or with one for each field of a struct.

    No row leaves its task, so nothing is joined.
    """
    score = tasks.ColumnScorer(scorer, projection.names, arrow_type(kind))
    frame = projection.frame
    # With an Arrow UDF the other columns stay in the JVM. The server's version is checked too,
    # as a Connect client may be newer than its server.
    if hasattr(functions, "arrow_udf") and spark_session.release(df.sparkSession.version) >= (4, 1):
        shipped = spark_jobs.shipped(df.sparkSession, score)
        predict = functions.arrow_udf(lambda *columns: shipped(columns), kind)  # type: ignore[call-overload]
        result = frame.select("*", predict(*projection.columns))
    else:
        features = (each.alias(f"s{i}") for i, each in enumerate(projection.columns))
        added = types.StructField(f"c{len(df.columns)}", kind)
        schema = types.StructType([*frame.schema.fields, added])
        result = spark_jobs.map_batches(frame.select("*", *features), score.append, schema)
    if len(names) > 1 and isinstance(kind, types.StructType):
        result = spark_jobs.by_position(result)
        *kept, last = result.columns
        result = result.select(*kept, *(functions.col(last)[each.name] for each in kind))
    return result.toDF(*df.columns, *names)


def warn_without_gpus(session: SparkSession, settings: Settings) -> None:
    """Warn, for a model that runs on GPUs, if Spark gives its tasks none."""
    if not float(spark_session.setting(session, "spark.task.resource.gpu.amount", "0")):
        half = ', in precision="16", which is slow there' * (settings.precision == "16")
        warn(
            f"Spark's tasks have no GPU, so transform runs on the executors' CPUs{half}. To use "
            "the workers' GPUs, call predict."
        )


def _known_type(
    session: SparkSession, model: Servable, asked: types.DataType | str | None
) -> types.DataType | None:
    """Return the predictions' type if the user has given it or the model has stored it."""
    if asked is None:
        return None if model.output_type is None else spark_type(model.output_type)
    kind = session.range(0).select(functions.lit(None).cast(asked)).schema[0].dataType
    task = model.recipe.task
    if task is None or not task.classifies:
        return kind
    kinds = kind, types.ArrayType(types.FloatType()), spark_type(task.classes.type)
    return types.StructType(list(map(types.StructField, predictions.SEVERAL, kinds)))


def _sampled_type(
    df: DataFrame, projection: Projection, model: Servable, batch_size: int
) -> types.DataType:
    """Predict a few rows on the driver, and return the predictions' type."""
    rows = None if df.isStreaming else sample(projection, model.recipe, model.settings)
    found = Predictor(model.build(), projection.selection, batch_size).type_for(rows)
    if found is None:
        raise ValueError(
            f"{'A stream' if df.isStreaming else 'This DataFrame'} has no rows to learn the "
            'output\'s type from. Pass output_type, such as "float" or "array<float>".'
        )
    return spark_type(found)


def transform(
    df: DataFrame,
    model: Servable,
    selection: Selection,
    batch_size: int,
    name: str,
    output_type: types.DataType | str | None,
) -> DataFrame:
    """Return a lazy DataFrame with predictions, which Spark's tasks compute without workers."""
    if selection.features is None:
        raise DataError("Say which columns the model takes: pass feature_cols=[...].")
    names = predictions.names_for(name, model.recipe.classifies)
    require_new_column(df, *names)
    projection = project(df, selection, model.recipe, model.settings)
    kind = _known_type(df.sparkSession, model, output_type)
    if kind is None:
        kind = _sampled_type(df, projection, model, batch_size)
    elif model.recipe.encoding is not None and not df.isStreaming:
        # Only on the driver does the user see a warning of a null or unseen column.
        preparation = model.recipe.preparation(projection.selection, model.settings)
        raw = sample(projection, model.recipe, model.settings)
        model.recipe.encoding.inspect(preparation.filled(raw))
    scorer = tasks.Scorer(projection.selection, batch_size, ship(df.sparkSession, model))
    return with_predictions(df, projection, scorer, names, kind)
