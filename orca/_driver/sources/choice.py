"""Chooses the Source class for a ``data`` argument."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from orca._arrow import shards
from orca._arrow.encoding.encoding import Encoding
from orca._arrow.selection import Finder, Selection
from orca._driver.sources import restoring
from orca._driver.sources.sources import CreatorSource, FileSource, HeldSource, RaySource, Source
from orca._model.settings import Recipe, Settings
from orca.data._cache import WorkerCache
from orca.data._local import LocalXShards
from orca.data._xshards import XShards
from orca.errors import DataError


def as_dataframe(data: Any) -> Any:
    """Unwrap a WorkerCache or a ``pyspark.pandas`` frame. Return other data unchanged."""
    data = data.data if isinstance(data, WorkerCache) else data
    return data.spark.frame() if shards.is_on_spark(data) and data.ndim == 2 else data


def require_dataframe(data: Any) -> Any:
    """Return the DataFrame that ``transform`` was given, or raise."""
    if not shards.is_dataframe(df := as_dataframe(data)):
        kind = f"{type(df).__module__.partition('.')[0]} {type(df).__name__}"
        raise TypeError(
            f"transform takes a Spark DataFrame, not a {kind.removeprefix('builtins ')}. "
            "Use predict."
        )
    return df


def for_encoding(selection: Selection, encoding: Encoding) -> Selection:
    """Return the selection with the columns that an encoder was given or fitted as integers."""
    integers = (code.name for code in encoding.codes or () if code.type == pa.int64())
    return dataclasses.replace(selection, described=tuple(encoding.given), ordinals=tuple(integers))


def source_for(
    data: Any, selection: Selection, recipe: Recipe, settings: Settings, labelled: bool
) -> Source:
    """Return the Source for a ``data`` argument.

    It imports Spark, Ray, ``deltalake`` or ``pyarrow.dataset`` only if the user has done so.
    """
    if isinstance(data, Source):
        return data
    if recipe.encoding is not None:
        selection = for_encoding(selection, recipe.encoding)
    if isinstance(data, WorkerCache) and labelled:
        return _cached(data, selection, recipe, settings)
    data = as_dataframe(data)
    given = (selection, recipe, settings)
    if isinstance(data, LocalXShards):
        return HeldSource(data.collect(), *given).converted(labelled)
    if isinstance(data, Mapping) or shards.is_frame(data):
        return HeldSource([data], *given).converted(labelled)
    if isinstance(data, pa.Table):
        return HeldSource(restoring.batches_of(data), *given).converted(labelled)
    kind: type[Source]
    if shards.is_dataframe(data) or isinstance(data, XShards):
        from orca._driver.sources.spark.delivery import FrameSource, ShardSource

        kind = ShardSource if isinstance(data, XShards) else FrameSource
    elif isinstance(data, getattr(sys.modules.get("pyarrow.dataset"), "Dataset", ())):
        kind = FileSource
    elif isinstance(data, getattr(sys.modules.get("ray.data"), "Dataset", ())):
        kind = RaySource
    elif isinstance(data, getattr(sys.modules.get("deltalake"), "DeltaTable", ())):
        from orca._driver.sources.delta import DeltaSource

        kind = DeltaSource
    elif data is None or (callable(data) and not isinstance(data, type)):
        return CreatorSource(data, *given)
    else:
        wrap = " Wrap it: lambda config, batch_size: data." * ("torch" in str(type(data).__mro__))
        raise TypeError(
            "data must be a Spark DataFrame, XShards, a pandas frame, a dict of arrays, a pyarrow "
            "or Ray Dataset, a DeltaTable, or a function that returns a DataLoader, not a "
            f"{type(data).__name__}.{wrap}"
        )
    if selection.features is None and not (kind.is_shards or selection.rest):
        raise DataError(
            "This data has named columns, so say which the model takes: pass feature_cols=[...], "
            "and label_cols=[...] for the labels."
        )
    return kind(data, *given)


def _cached(cache: WorkerCache, selection: Selection, recipe: Recipe, settings: Settings) -> Source:
    """Return the source for a WorkerCache, after checking that it keeps the selected columns."""
    if cache.columns is not None:
        kept = Finder([(name, None) for name in cache.columns])
        for name in () if selection.inherited else selection.names:
            steps = (name, name.partition(".")[0], name.strip("`"))
            if not any(kept.follow([step], name) for step in steps):
                raise DataError(
                    f"The WorkerCache keeps only {cache.columns}. Add {name!r} to its columns."
                )
        selection = selection.completed(kept) if selection.rest else selection
    source = source_for(cache.data, selection, recipe, settings, labelled=True)
    if source.session is None or source.reorders:
        return source
    from orca._driver.sources.spark.cached import CachedSource

    return CachedSource(cache, source)  # type: ignore[arg-type]
