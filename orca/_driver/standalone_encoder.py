"""Fits and applies an encoding without an estimator: in this process, or in Spark's tasks."""

import functools
from typing import Any

import pyarrow as pa

from orca._arrow import arrays, shards
from orca._arrow.encoding import fitting, in_tasks
from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.summary import EncoderFitRequest, Findings, summarise
from orca._arrow.encoding.unseen import Unseen
from orca._arrow.selection import Finder, Selection, names_in
from orca._driver.sources.choice import as_dataframe, for_encoding, source_for
from orca._driver.sources.sources import HeldSource, TableSource
from orca._model.settings import Recipe, Settings
from orca._runtime.cluster import spark_jobs, spark_session
from orca.errors import DataError
from orca.learn.pytorch._operator import TrainingOperator
from orca.table import _text_model


def _recipe(encoding: Encoding) -> Recipe:
    # With preprocess_labels set, labels of any type are accepted.
    return Recipe(TrainingOperator, encoding=encoding, preprocess_labels=dict)


def fit(encoding: Encoding, data: Any, selection: Selection) -> Encoding:
    """Fit an encoding on ``data``, and return the fitted encoding."""
    embedders = _text_model.fetch_all(encoding)
    return _fit_columns(encoding, data, selection).with_embedders(embedders)


def _fit_columns(encoding: Encoding, data: Any, selection: Selection) -> Encoding:
    if data is None or callable(data):
        raise TypeError("An encoder is fitted on named columns, which a data creator lacks.")
    source: Any = source_for(data, selection, _recipe(encoding), Settings(), labelled=True)
    source = getattr(source, "inner", source)  # There are no workers here to keep rows.
    request = EncoderFitRequest(
        encoding, names_in(selection.labels), spark_session.time_zone(source.session)
    )
    if isinstance(source, TableSource):
        source.warm_up(cold=False)
    if isinstance(source, HeldSource | TableSource):
        pieces = summarise(request, source.selected(), in_tasks.MEMORY)
        return fitting.fitted(Findings(request).add_all(pieces))
    frame, convert = source.rows()
    mapped = functools.partial(in_tasks.summarised, request, convert)
    shuffled = spark_jobs.map_batches(frame, mapped, in_tasks.PIECES).repartition("key")
    reduced = functools.partial(in_tasks.reduced, request)
    with spark_jobs.readable_errors():
        rows = spark_jobs.map_batches(shuffled, reduced, in_tasks.PIECES).collect()
    return fitting.fitted(in_tasks.findings(request, (row.piece for row in rows)))


def transform(encoding: Encoding, data: Any) -> Any:
    """Return a table of the same kind, with the raw columns replaced by the encoded ones."""
    selection = for_encoding(Selection(list(encoding.names)), encoding)
    data = as_dataframe(data)
    if shards.is_dataframe(data):
        return _transform_lazily(encoding, data, selection)
    if not (shards.is_frame(data) or isinstance(data, pa.Table)):
        raise TypeError(
            "transform takes a Spark DataFrame, a pandas frame or an Arrow table, not a "
            f"{type(data).__name__}."
        )
    table = isinstance(data, pa.Table)
    unseen = Unseen()
    names = list(map(str, data.column_names if table else data.columns))
    kept = _kept(encoding, names)
    pieces = (data.to_batches() or [_no_rows(data.schema)]) if table else [data]
    rows = (shards.to_batch(each, selection, labelled=True) for each in pieces)
    made = pa.chunked_array([in_tasks.encoded(encoding, each, unseen) for each in rows])
    encoding.warn(unseen)
    added = dict(zip((each.name for each in made.type), made.flatten(), strict=True))
    if table:
        columns = [*(data.column(place) for place in kept), *added.values()]
        return pa.table(columns, [*(names[place] for place in kept), *added])
    cells = {k: list(arrays.to_numpy(arrays.whole(each))) for k, each in added.items()}
    return data.iloc[:, kept].assign(**{k: arrays.object_array(v) for k, v in cells.items()})


def _no_rows(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_pylist([], schema)


def _kept(encoding: Encoding, names: list[str]) -> list[int]:
    """Return the indices of the columns that ``transform`` keeps.

    A struct is kept even if one of its fields is encoded.
    """
    find = Finder([(name, None) for name in names])
    made = encoding.made
    passed = set(encoding.passed)
    found = (find.follow([name], name) for name in encoding.names if name not in passed)
    used = {path[0] for path in found if path}
    kept = [place for place in range(len(names)) if place not in used]
    for name in (names[place] for place in kept if names[place] in made):
        raise DataError(f"The data has a column {name!r}, which transform would add. Rename it.")
    return kept


def _transform_lazily(encoding: Encoding, df: Any, selection: Selection) -> Any:
    from orca._driver.sources.spark import scoring
    from orca._driver.sources.spark.columns import project

    projection = project(df, selection, _recipe(encoding), Settings())
    kept = _kept(encoding, df.columns)
    count = len(df.columns)
    if not df.isStreaming:
        with_nulls = Settings(handle_invalid="keep")
        encoding.inspect(scoring.sample(projection, _recipe(encoding), with_nulls))
    blank = pa.record_batch([pa.nulls(0)] * len(encoding.names), encoding.names)
    kind = scoring.spark_type(in_tasks.encoded(encoding, blank).type)
    encode = functools.partial(in_tasks.encoded, encoding)
    wide = scoring.with_predictions(df, projection, encode, encoding.made, kind)
    places = [*kept, *range(count, len(wide.columns))]
    chosen = spark_jobs.by_position(wide).select(*(f"c{place}" for place in places))
    return chosen.toDF(*(wide.columns[place] for place in places))
