"""Converts shards (pandas frames and dicts of arrays) to Arrow batches."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, column_order, nested, spans
from orca._arrow.selection import (
    CATEGORIES_KEY,
    Finder,
    Selection,
    finder_for,
    select,
    with_categories,
)
from orca._arrow.table_stats import STRUCTURE_KEY
from orca.errors import DataError

# The columns that prediction adds: the model's output, and for a classifier the other two.
PREDICTION = "prediction"
ADDED = PREDICTION, "probability", "predicted_label"
# The metadata key that lists which of those columns a shard already has.
REPLACES_KEY = b"orca.replaces"


def is_frame(shard: Any) -> bool:
    """Whether this is a pandas frame. It does not import pandas."""
    return hasattr(type(shard), "iloc") and not is_on_spark(shard) and shard.ndim == 2


def is_dataframe(data: object) -> bool:
    """Whether this is a Spark DataFrame, told without importing pyspark."""
    return hasattr(type(data), "mapInArrow")


def is_on_spark(data: object) -> bool:
    """Whether this is a ``pyspark.pandas`` object, which only looks like pandas."""
    return type(data).__module__.startswith("pyspark.pandas")


def to_column(name: str, values: Any, ordinals: bool = False) -> pa.Array:
    """Return a Series, an array, a tensor or a list as an Arrow column.

    With ``ordinals``, pandas' periods are counted from 1970 and do not become times.
    """
    try:
        if hasattr(values, "iloc") and values.ndim == 1 and values.dtype != object:
            return _from_series(values, ordinals)
        if isinstance(values, np.ma.MaskedArray):
            values = values.tolist()  # With None for what is masked, which asarray would uncover.
        if hasattr(values, "toarray"):
            raise TypeError("it is a SciPy sparse matrix; call toarray(), or use Spark ML vectors")
        array = arrays.object_array(values) if isinstance(values, list) else np.asarray(values)
        if not array.ndim:
            raise TypeError(f"{values!r:.60} is a single value, not one a row")
        if ordinals and array.dtype == object and array.ndim == 1:
            array = arrays.object_array([spans.ordinal(cell) for cell in array])
        if array.dtype == object and array.ndim == 1 and _holds_rows(array):
            array = arrays.object_array([_as_structs(cell) for cell in array])
        return arrays.from_numpy(array)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise DataError(
            f"Column {name!r} cannot be converted: {error}. Give all its rows one type."
        ) from None


def as_struct(item: Any) -> Any:
    """Return a Spark ``Row`` with named fields as a dict, and anything else as it is."""
    return item.asDict(recursive=True) if _is_row(item) else item


def _is_row(item: Any) -> bool:
    return hasattr(item, "asDict") and hasattr(item, "__fields__")


def _is_list(cell: Any) -> bool:
    if isinstance(cell, np.ndarray):
        return cell.dtype == object and cell.ndim == 1
    return isinstance(cell, list | tuple) and not _is_row(cell)


def _holds_rows(cells: np.ndarray) -> bool:
    """Whether the cells are lists of Spark's ``Row``, which Arrow would read as plain tuples."""
    for cell in cells:
        if _is_list(cell):
            for item in cell:
                if item is not None:
                    return _is_row(item)
        elif cell is not None and not isinstance(cell, float):  # NaN stands for null.
            return False
    return False


def _as_structs(cell: Any) -> Any:
    return [as_struct(item) for item in cell] if _is_list(cell) else cell


def _from_series(series: Any, ordinals: bool) -> pa.Array:
    dtype = series.dtype
    if str(dtype).startswith("Sparse"):
        return arrays.from_numpy(np.asarray(series))
    if hasattr(dtype, "categories") and spans.holds_spans(dtype.categories.dtype):
        codes = series.cat.codes.to_numpy()
        categories = _from_series(dtype.categories.to_series(), ordinals)
        return categories.take(pa.array(codes, mask=codes < 0))
    if ordinals and str(dtype).startswith("period"):
        return pa.array(series.array.asi8, mask=series.isna().to_numpy())
    if spans.holds_spans(dtype):
        return spans.to_column(series.array)
    return arrays.whole(pa.array(series, from_pandas=True))


def to_batch(shard: Any, selection: Selection, *, labelled: bool) -> pa.RecordBatch:
    """Convert the columns of a shard that a call uses. ``y`` is included only if ``labelled``."""
    batch = _used(shard, selection, labelled)
    names = shard.schema.names if isinstance(shard, pa.RecordBatch) else shard
    if not labelled and (had := " ".join(each for each in ADDED if each in names)):
        return batch.replace_schema_metadata({**(batch.schema.metadata or {}), REPLACES_KEY: had})
    return batch


def _used(shard: Any, selection: Selection, labelled: bool) -> pa.RecordBatch:
    if isinstance(shard, Mapping) and "x" in shard and not selection.rest:
        named = selection.features is not None and all(n in shard for n in selection.names)
        if selection.features is None or (selection.inherited and not named):
            return _from_x_and_y(shard, selection.extra_columns, labelled, selection.slots)
    if not (isinstance(shard, Mapping | pa.RecordBatch) or is_frame(shard)):
        raise DataError(
            f"A shard must be a pandas frame or a dict with 'x' and 'y', but one is a "
            f"{type(shard).__name__}. Convert it with transform_shard."
        )
    if selection.features is None and not selection.rest:
        raise _no_features()
    if isinstance(shard, pa.RecordBatch):
        return select(shard, selection)
    items = [(str(key), values) for key, values in shard.items()]
    find = Finder(items, keys_of)
    selection = selection.completed(find)
    tops = {find(name)[0] for name in selection.names}
    counted = {find(name)[0] for name in selection.names if name in selection.ordinals}
    used = {items[top][0]: to_column(*items[top], top in counted) for top in sorted(tops)}
    batch = select(_equal_rows(used), selection)
    chosen = {name: items[find(name)[0]][1] for name in selection.names}
    marked = [name for name, each in chosen.items() if hasattr(each, "cat")]
    return with_categories(batch, marked)


def keys_of(values: Any) -> list[tuple[str, Any]]:
    """Return the fields of a column of dicts."""
    first = next(iter(values), None) if np.iterable(values) else None
    return [(str(key), [first[key]]) for key in first] if isinstance(first, Mapping) else []


def slots_of(shard: Any) -> dict[str, list[str]]:
    """Return the columns of each pandas frame in a shard's x and y, by the name of that part."""
    slots = {}
    for key in ("x", "y") if isinstance(shard, Mapping) else ():
        for path, part in _frames_in(shard.get(key)):
            slots[key + path] = list(map(str, part.columns))
    return slots


def _frames_in(part: Any) -> Iterator[tuple[str, Any]]:
    if is_frame(part):
        yield "", part
    elif isinstance(part, Mapping) or _is_several(part):
        for step, child in part.items() if isinstance(part, Mapping) else enumerate(part):
            for path, frame in _frames_in(child):
                yield f"[{step!r}]{path}", frame


def _is_several(part: Any) -> bool:
    """Whether this is a list or tuple of arrays, and not a column given as a list."""
    if not isinstance(part, list | tuple):
        return False
    return any(hasattr(leaf, "shape") and len(leaf.shape) for leaf in nested.leaves(part))


def _from_x_and_y(
    shard: Mapping[str, Any], extra_columns: list[str], labelled: bool, slots: dict[str, list[str]]
) -> pa.RecordBatch:
    columns: dict[str, pa.Array] = {}
    add = functools.partial(_add_columns, columns, slots)
    structure = {"x": add("x", shard["x"])}
    if labelled and shard.get("y") is not None:
        structure["y"] = add("y", shard["y"])
    keys = list(shard)
    for name in extra_columns:
        add(name, shard[keys[Finder([(str(key), None) for key in keys])(name)[0]]])
    return _equal_rows(columns).replace_schema_metadata({STRUCTURE_KEY: json.dumps(structure)})


def _add_columns(
    columns: dict[str, pa.Array], slots: dict[str, list[str]], name: str, part: Any
) -> Any:
    """Add the arrays of ``part`` to ``columns``, and return its structure with their names."""
    add = functools.partial(_add_columns, columns, slots)
    if isinstance(part, Mapping):
        return {str(key): add(f"{name}[{key!r}]", each) for key, each in part.items()}
    if _is_several(part):
        return [add(f"{name}[{index}]", each) for index, each in enumerate(part)]
    if isinstance(part, tuple):
        part = list(part)
    if is_frame(part):
        given = list(map(str, part.columns))
        if places := column_order.places_of(name, given, slots.get(name)):
            part = part.iloc[:, places]
    columns[name] = to_column(name, part)
    return name


def _equal_rows(columns: dict[str, pa.Array]) -> pa.RecordBatch:
    if len({len(column) for column in columns.values()}) > 1:
        counts = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
        raise DataError(
            f"The arrays of a shard differ in their number of rows: {counts}. "
            "Give them equal first axes."
        )
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))


def to_whole_batch(shard: Any, columns: list[str] | None) -> pa.RecordBatch:
    """Convert these columns of a shard, or all, to a batch that ``part`` can select from later."""
    if not (isinstance(shard, Mapping) and "x" in shard and (columns is None or "x" in columns)):
        every = tuple(map(str, shard)) if isinstance(shard, Mapping) or is_frame(shard) else ()
        selection = Selection([*columns] if columns else None, rest=True, described=every)
        return _used(shard, selection, labelled=True)
    batch = _from_x_and_y(shard, [], columns is None or "y" in columns, {})
    others = [str(key) for key in columns or shard if key not in ("x", "y")]
    more = _used(shard, Selection(list(others), rest=True), labelled=True) if others else None
    named = {n: each[n] for each in (batch, more) if each is not None for n in each.schema.names}
    return _equal_rows(named).replace_schema_metadata(batch.schema.metadata)


def part(whole: pa.RecordBatch, selection: Selection) -> pa.RecordBatch:
    """Select from a ``to_whole_batch`` result or a table what ``to_batch`` would have given."""
    notes = whole.schema.metadata or {}
    names = whole.schema.names
    named = selection.features is not None and all(name in names for name in selection.names)
    if STRUCTURE_KEY in notes and not selection.rest:
        if selection.features is None or (selection.inherited and not named):
            own = [*nested.leaves(json.loads(notes[STRUCTURE_KEY])), *selection.extra_columns]
            return select(whole, Selection(own)).replace_schema_metadata(notes)
    if selection.features is None and not selection.rest:
        raise _no_features()
    batch = select(whole, selection)
    find = finder_for(whole.schema)
    categories = json.loads(notes.get(CATEGORIES_KEY, "[]"))
    marked = [name for name in batch.schema.names if names[find(name)[0]] in categories]
    return with_categories(batch, marked)


def _no_features() -> DataError:
    return DataError(
        "This data has named columns and no 'x', so say which the model takes: "
        "pass feature_cols=[...], and label_cols=[...] for the labels."
    )
