"""Converts Arrow columns to NumPy arrays or Python lists, and back."""

import datetime
import functools
import math
import os
from typing import Any

import numpy as np
import pyarrow as pa

from orca._arrow import spans, vectors

Shape = tuple[int, ...]
_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType


def is_list(kind: pa.DataType) -> bool:
    """Whether a type is one of Arrow's lists. A map is not."""
    return isinstance(kind, _LISTS) and not isinstance(kind, pa.MapType)


def leaf_type(kind: pa.DataType) -> pa.DataType:
    """Return the type of the innermost values of a list, or the type itself."""
    while is_list(kind):
        kind = kind.value_type
    return kind


@functools.lru_cache(1024)
def number_dtype(kind: pa.DataType) -> np.dtype | None:
    """Return the dtype of a column's numbers, or None if it holds something else."""
    leaf = leaf_type(kind)
    if vectors.is_ml(kind) or pa.types.is_decimal(leaf):
        return np.dtype(np.float64)
    if pa.types.is_boolean(leaf):
        return np.dtype(bool)
    if pa.types.is_floating(leaf):
        return np.dtype(f"f{leaf.bit_width // 8}")
    if pa.types.is_integer(leaf):
        sign = "i" if pa.types.is_signed_integer(leaf) else "u"
        return np.dtype(f"{sign}{leaf.bit_width // 8}")
    return None


def lengths(array: pa.Array) -> np.ndarray:
    """Return the length of each list, 0 for a null."""
    if array.null_count:
        return np.asarray(array.value_lengths().fill_null(0).to_numpy())
    if pa.types.is_fixed_size_list(array.type):  # Inside a struct, where ``whole`` leaves it.
        return np.full(len(array), array.type.list_size)
    return np.diff(array.offsets.to_numpy())


def shapes(array: pa.Array) -> set[Shape]:
    """Return the shapes of a column's rows: one if all agree, two if not, none if all are null."""
    if array.null_count == len(array):
        return set()
    if not pa.types.is_nested(array.type):
        return {()}
    if array.null_count:
        array = array.drop_null()
    if vectors.is_ml(array.type):
        found = vectors.row_shapes(array)
        other = found[(found != found[0]).any(axis=1).argmax()]
        return {tuple(found[0].tolist()), tuple(other.tolist())}
    if not is_list(array.type):
        return {()}
    sizes = lengths(array)
    shortest = int(sizes.min())
    longest = int(sizes.max())
    if shortest != longest or not is_list(array.type.value_type):
        return {(shortest,), (longest,)}
    return {(longest, *inner) for inner in shapes(array.flatten()) or {(0,)}}


def to_dense(array: pa.Array, shape: Shape) -> np.ndarray:
    """Return a numeric column as ``(rows, *shape)``, shared where possible. Null becomes NaN."""
    if vectors.is_ml(array.type):
        return vectors.to_dense(array, shape)
    if array.null_count == len(array):
        return np.full((len(array), *shape), np.nan)
    if not is_list(array.type):
        if pa.types.is_decimal(array.type):
            # Through text, because Arrow's direct cast is not correctly rounded.
            array = array.cast(pa.string()).cast(pa.float64())
        elif array.null_count and pa.types.is_boolean(array.type):
            array = array.cast(pa.float32())
        return np.asarray(array.to_numpy(zero_copy_only=False))
    present = to_dense(array.flatten(), shape[1:]).reshape(len(array) - array.null_count, *shape)
    if not array.null_count:
        return present
    dense = np.full((len(array), *shape), np.nan, np.promote_types(present.dtype, np.float32))
    dense[array.is_valid().to_numpy(zero_copy_only=False)] = present
    return dense


def holds_whole(kind: pa.DataType) -> bool:
    """Whether a column's type allows only whole numbers."""
    leaf = leaf_type(kind)
    return bool(pa.types.is_integer(leaf) or (pa.types.is_decimal(leaf) and leaf.scale == 0))


def to_whole(array: pa.Array, shape: Shape) -> np.ndarray:
    """Return whole numbers as ``to_dense`` does, but as integers, with 0 for null."""
    if not is_list(array.type):
        integers = array.cast(pa.int64()) if pa.types.is_decimal(array.type) else array
        return np.asarray(integers.fill_null(0).to_numpy())
    present = to_whole(array.flatten(), shape[1:])
    dense = np.zeros((len(array), *shape), present.dtype)
    valid = array.is_valid().to_numpy(zero_copy_only=False)
    dense[valid] = present.reshape(len(array) - array.null_count, *shape)
    return dense


def zone_of(kind: pa.DataType) -> str | None:
    """Return the zone of a column's timestamps, if it has any and they have one."""
    return getattr(leaf_type(kind), "tz", None)


def microseconds(array: pa.Array) -> pa.Array:
    """Return timestamps, dates, times of day or durations as 64-bit counts of microseconds."""
    if pa.types.is_date(array.type) or pa.types.is_timestamp(array.type):
        kind = pa.timestamp("us", zone_of(array.type))
    else:
        kind = pa.time64("us") if pa.types.is_time(array.type) else pa.duration("us")
    return array.cast(kind, safe=False).view(pa.int64())


def in_zone(kind: pa.DataType, zone: str) -> pa.DataType:
    """Return a type of timestamps, or of lists of them, with another zone."""
    if is_list(kind):
        return pa.list_(in_zone(kind.value_type, zone))
    return pa.timestamp(kind.unit, zone) if pa.types.is_timestamp(kind) else kind


def to_objects(array: pa.Array) -> list[Any]:
    """Return a column's rows as Python objects, with ML vectors and matrices as dense arrays."""
    if vectors.is_ml(array.type):
        rows = (array.slice(index, 1) for index in range(len(array)))
        return [None if r.null_count else to_dense(r, shapes(r).pop())[0].copy() for r in rows]
    try:
        values = array.to_pylist()
    except OverflowError:
        if not (pa.types.is_timestamp(array.type) and array.type.tz):
            raise
        return _by_local_clock(array)
    if pa.types.is_map(array.type):
        return [None if pairs is None else dict(pairs) for pairs in values]
    return list(values)


def _by_local_clock(array: pa.Array) -> list[datetime.datetime | None]:
    """Convert zoned timestamps to datetimes with fixed offsets, without passing through UTC.

    Arrow converts through UTC, where New York's 9999-12-31 23:59 overflows into the year 10000.
    """
    import pyarrow.compute as pc

    clocks = pc.local_timestamp(array)
    offsets = pc.subtract(clocks, array.view(clocks.type))
    pairs = zip(clocks.to_pylist(), offsets.to_pylist(), strict=True)
    return [clock and clock.replace(tzinfo=datetime.timezone(offset)) for clock, offset in pairs]


def to_numpy(array: pa.Array) -> np.ndarray:
    """Return any column as a writable array without loss, using the object dtype if necessary."""
    dtype = number_dtype(array.type)
    if dtype is not None and not pa.types.is_decimal(leaf_type(array.type)):
        found = shapes(array)
        if len(found) == 1:
            dense = to_dense(array, found.pop())
            if dense.dtype == dtype:
                return np.array(dense)
        elif not len(array):
            return np.empty(0, dtype)
    elif pa.types.is_timestamp(array.type) and not array.type.tz:  # NumPy would drop the zone.
        return np.array(array.to_numpy(zero_copy_only=False))
    return object_array(to_objects(array))


def object_array(cells: list[Any]) -> np.ndarray:
    """Return a 1-D object array of the cells, without letting NumPy unpack nested ones."""
    return np.fromiter(cells, dtype=object, count=len(cells))


def from_objects(
    cells: Any, kind: pa.DataType | None = None, from_pandas: bool = False
) -> pa.Array:
    """Call ``pa.array`` on Python objects, keeping each zoned time at the same instant.

    Under PYARROW_IGNORE_TIMEZONE, which pandas-on-Spark sets, Arrow reads local times as UTC.
    """
    array = pa.array(cells, kind, from_pandas=from_pandas)
    if kind is None and pa.types.is_timestamp(leaf_type(array.type)) and len(_zones(cells)) > 1:
        array = array.cast(in_zone(array.type, "UTC"))  # Arrow takes the first row's zone.
    if os.environ.get("PYARROW_IGNORE_TIMEZONE") and "timestamp" in str(array.type):
        return pa.array(list(map(_in_utc, cells)), array.type, from_pandas=from_pandas)
    return array


def _zones(cells: Any) -> set[str | None]:
    """Return the zones of a column of times, or raise if Arrow would have to guess at a value."""
    zones: set[str | None] = set()
    for cell in cells:
        if isinstance(cell, list | tuple | np.ndarray):
            zones |= _zones(cell)
        elif isinstance(cell, datetime.datetime | np.datetime64):
            if cell == cell:
                zone = getattr(cell, "tzinfo", None)
                zones.add(None if zone is None else str(zone))
        elif isinstance(cell, int | float) and cell == cell:
            raise ValueError(f"it holds both times and numbers, such as {cell}")
    if None in zones and len(zones) > 1:
        raise ValueError("some of its times have a zone, and others have none")
    return zones


def _in_utc(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {key: _in_utc(each) for key, each in cell.items()}
    if isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.dtype == object):
        return (tuple if isinstance(cell, tuple) else list)(map(_in_utc, cell))
    zoned = isinstance(cell, datetime.datetime) and cell.tzinfo is not None
    return cell.astimezone(datetime.UTC) if zoned else cell


def from_numpy(values: np.ndarray) -> pa.Array:
    """Return an array as a column of (nested) lists."""
    if values.dtype == object and values.ndim == 1:
        return _from_cells(values)
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    array = _flat(np.ascontiguousarray(values).reshape(-1))
    lists, index = (
        (pa.ListArray, np.int32) if values.size < 2**31 else (pa.LargeListArray, np.int64)
    )
    for axis in range(values.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(values.shape[:axis]) + 1, dtype=index) * values.shape[axis]
        array = lists.from_arrays(_flat(offsets), array)
    return array


def _flat(values: np.ndarray) -> pa.Array:
    if values.dtype.kind not in "iuf":
        return from_objects(values) if values.dtype == object else pa.array(values)
    # pa.array would import pandas, which costs each worker half a second.
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def _from_cells(cells: np.ndarray) -> pa.Array:
    first = next((cell for cell in cells if cell is not None), None)
    kinds = set(map(type, cells))
    if any(map(spans.is_span, kinds)):
        cells = object_array([spans.plain(cell) for cell in cells])
    if datetime.date in kinds and any(isinstance(c, datetime.datetime) and c == c for c in cells):
        midnight = functools.partial(datetime.datetime.combine, time=datetime.time())
        # Arrow would infer the type from the first cell, and drop the others' times of day.
        cells = object_array([midnight(c) if type(c) is datetime.date else c for c in cells])
    if hasattr(first, "toArray") and not hasattr(first, "numRows"):
        return vectors.from_objects(cells)
    if hasattr(first, "toArray"):
        cells = object_array([cell if cell is None else cell.toArray() for cell in cells])
    elif getattr(first, "ndim", 0) < (2 if isinstance(first, np.ndarray) else 1):
        return whole(from_objects(cells, from_pandas=True))
    if all(cell is not None for cell in cells) and len({np.shape(cell) for cell in cells}) == 1:
        return from_numpy(np.stack(list(cells)))
    return from_objects([cell if cell is None else cell.tolist() for cell in cells])


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return a column in one piece, with dictionary and extension encodings undone."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        return whole(column.dictionary).take(column.indices)
    if isinstance(column, pa.ExtensionArray) and column.type.extension_name in spans.EXTENSIONS:
        return spans.from_extension(column)
    if isinstance(column, pa.FixedShapeTensorArray) and len(column):
        if column.type.value_type != pa.bool_():  # Arrow has no view of those, so they go below.
            return from_numpy(column.to_numpy_ndarray())
    if isinstance(column, pa.ExtensionArray):
        shape = getattr(column.type, "shape", None)  # Ray's tensor columns
        if isinstance(shape, tuple | list) and None not in shape and len(column):
            values = column.storage.flatten().to_numpy(zero_copy_only=False)
            return from_numpy(values.reshape(len(column), *shape))
        varying = column.type.extension_name.endswith("variable_shaped_tensor")
        column = _from_shaped(column.storage) if varying else column.storage
    if "_view" in str(column.type):
        column = column.cast(_without_views(column.type))
    if is_list(column.type) and (plain := _plain_lists(column.type)) != column.type:
        return column.cast(plain)
    return column


def _from_shaped(storage: pa.StructArray) -> pa.Array:
    """Nest Ray's tensors that each have their own shape."""
    fields = vectors.fields_of(storage)
    cells = [
        None if shape is None else data.values.to_numpy(zero_copy_only=False).reshape(shape)
        for data, shape in zip(fields["data"], fields["shape"].to_pylist(), strict=True)
    ]
    return _from_cells(object_array(cells))


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Replace views of text and bytes, as ``DeltaTable.scan`` gives: ``take`` refuses them."""
    if "_view" not in str(kind):
        return kind
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_views(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_without_views(kind.key_type), _without_views(kind.item_type))
    if is_list(kind):
        return pa.list_(_without_views(kind.value_type))
    return {"string_view": pa.string(), "binary_view": pa.binary()}.get(str(kind), kind)


def _plain_lists(kind: pa.DataType) -> pa.DataType:
    """Replace fixed-size list types with ordinary lists.

    Arrow's ``take`` reads the wrong memory from a slice of nested fixed-size lists.
    """
    if not is_list(kind) or "fixed_size_list" not in str(kind):
        return kind
    return pa.list_(_plain_lists(kind.value_type))


def invalid_rows(array: pa.Array) -> np.ndarray | None:
    """Return a mask of the rows that are or hold a null or NaN, or None if there are none."""
    mask = array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None
    inner = None
    if vectors.is_ml(array.type):
        inner = invalid_rows(vectors.stored_values(array))
    elif is_list(array.type):
        items = invalid_rows(array.flatten())
        if items is not None:
            inner = np.zeros(len(array), bool)
            inner[np.repeat(np.arange(len(array)), lengths(array))[items]] = True
    elif pa.types.is_floating(array.type) and len(array):
        values = array.to_numpy(zero_copy_only=False)
        if np.isnan(values.min()):  # NaN spreads through min, which needs no temporary.
            inner = np.isnan(values)
    if mask is None:
        return inner
    if inner is None:
        return mask
    return mask | inner


def lists_of(values: pa.Array, sizes: np.ndarray) -> pa.Array:
    """Return consecutive values as lists of these sizes."""
    offsets = pa.array(np.append(0, np.cumsum(sizes)), pa.int32())
    return pa.ListArray.from_arrays(offsets, values)
