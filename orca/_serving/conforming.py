"""Converts one column of a request to its type in training, or raises an error that names it."""

import contextlib
import datetime
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orca._arrow import arrays, casting, shards, spans, vectors
from orca._arrow.encoding import values
from orca._arrow.encoding.kinds import sequence
from orca.errors import DataError

_WRONG = (pa.ArrowException, ValueError, TypeError, OverflowError)
# For the most common Arrow types, the Python type that converts to it without further checks.
_PLAIN = {"string": str, "double": float, "bool": bool}
_PLAIN |= dict.fromkeys(["int8", "int16", "int32", "int64"], int)


@dataclass(frozen=True)
class Expected:
    """Describes a raw column that the model expects, and converts a request's values to it.

    If ``type`` is None, the values are accepted as they are.
    """

    name: str
    type: pa.DataType | None = None
    shape: arrays.Shape | None = None
    # Whether its numbers become floats anyway, so that any number will do.
    as_float: bool = False
    # The zone of the times that come without one.
    zone: str | None = None
    # Whether the encoder reads text in it as numbers or times.
    parsed: bool = False
    # Whether it shares a tensor with other columns, which a row of another length would shift.
    side_by_side: bool = False
    # For a column of events, its fields in the order of ``type``.
    fields: tuple["Expected", ...] = ()

    @functools.cached_property
    def _plain(self) -> set[Any]:
        return {_PLAIN.get(str(self.type)), type(None)}

    def of_cells(self, cells: list[Any]) -> pa.Array:
        """Convert a list of Python values to an Arrow column of the expected type."""
        if self.fields:
            return self._events_of_cells(cells)
        kind = self.type
        try:
            if kind is not None and self._plain.issuperset(map(type, cells)):
                # An integer that does not fit is left to the checks below.
                with contextlib.suppress(pa.ArrowInvalid, OverflowError):
                    return pa.array(cells, kind, from_pandas=False)
            if kind is not None and values.family(kind) == "times":
                return self._times(cells, kind)
            if kind is not None and pa.types.is_map(kind):
                return arrays.from_objects(cells, kind, from_pandas=True)
            if kind is not None and values.family(kind) == "numbers":
                _require_numbers(cells)
        except _WRONG as error:
            raise self._error(str(error)) from None
        # An empty NumPy array defaults to floats, whatever the other rows hold.
        cells = [[] if getattr(cell, "shape", None) == (0,) else cell for cell in cells]
        return self._converted(cells)

    def _events_of_cells(self, cells: list[Any]) -> pa.Array:
        """Convert lists of dicts, with each field converted as a column is."""
        events: list[Any] = []
        sizes = []
        is_null = [_is_missing(cell) for cell in cells]
        for cell, missing in zip(cells, is_null, strict=True):
            if not (missing or isinstance(cell, list | tuple | np.ndarray)):
                raise self._error(f"{cell!r:.60} is no list of dicts")
            own = [] if missing else [event for event in cell if event is not None]
            events += own
            sizes.append(len(own))
        events = [shards.as_struct(event) for event in events]
        for event in events:
            if not isinstance(event, Mapping):
                raise self._error(f"the event {event!r:.60} is no dict")
        fields = []
        for key, field in self._fields_by_key.items():
            if any(key not in event for event in events):
                raise _missing_field(field.name)
            fields.append(field.of_cells([event[key] for event in events]))
        return self._events(fields, np.array(sizes), pa.array(is_null, pa.bool_()))

    def _conformed_events(self, array: pa.Array) -> pa.Array:
        events = array.flatten()
        found = dict(zip((each.name for each in events.type), events.flatten(), strict=True))
        fields = []
        for key, field in self._fields_by_key.items():
            if key not in found:
                raise _missing_field(field.name)
            fields.append(field.conformed(arrays.whole(found[key])))
        return self._events(fields, arrays.lengths(array), array.is_null(), events.is_null())

    @functools.cached_property
    def _fields_by_key(self) -> dict[str, "Expected"]:
        return {sequence.own_name(self.name, each.name): each for each in self.fields}

    def _events(
        self,
        fields: list[pa.Array],
        sizes: np.ndarray,
        is_null: pa.Array | None = None,
        is_null_event: pa.Array | None = None,
    ) -> pa.Array:
        events = pa.StructArray.from_arrays(fields, list(self._fields_by_key), mask=is_null_event)
        offsets = np.append(0, np.cumsum(sizes)).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, events, mask=is_null)

    def of_series(self, series: Any) -> pa.Array:
        """Convert a pandas Series, or a list, to an Arrow column of the expected type."""
        if isinstance(series, list) or series.dtype == object:
            return self.of_cells(list(series))
        return self._converted(series)

    def _converted(self, cells: Any) -> pa.Array:
        # Where the model expects integers, pandas' periods count as their ordinals.
        return self.conformed(shards.to_column(self.name, cells, ordinals=self.type == pa.int64()))

    def conformed(self, array: pa.Array) -> pa.Array:
        """Return an Arrow column with the expected type, or one that is used in the same way."""
        if self.type is None:
            return array
        if self.fields and values.is_empty(array):
            return array
        if self.fields and sequence.holds_events(values.family(array.type)):
            return self._conformed_events(array)
        try:
            array = self._as(array, self.type)
        except _WRONG as error:
            raise self._error(str(error)) from None
        if self.side_by_side:
            others = arrays.shapes(array) - {self.shape}
            if others:
                raise self._error(f"a row has shape {others.pop()} and not {self.shape}")
        return array

    def _error(self, reason: str) -> DataError:
        return DataError(
            f"Column {self.name!r} must hold {values.family(self.type)} ({self.type}), as in "
            f"training: {reason.rstrip('.')}. Give it one such value a row, or None."
        )

    def _as(self, array: pa.Array, kind: pa.DataType) -> pa.Array:
        """Convert ``array`` to ``kind`` or to an equivalent type, or raise with the reason."""
        if array.type == kind:
            return array
        wanted = values.family(kind)
        found = values.family(array.type)
        if found == wanted == "numbers" and self.as_float:
            return array
        if not arrays.is_list(array.type) and values.is_empty(array):
            return pa.nulls(len(array), kind)
        if arrays.is_list(array.type) and (arrays.is_list(kind) or vectors.is_ml(kind)):
            return self._lists(array, kind)
        if wanted == "times" and found in ("times", "text"):
            zoned = bool(arrays.zone_of(kind)) == bool(arrays.zone_of(array.type))
            same = pa.types.is_timestamp(kind) and pa.types.is_timestamp(array.type) and zoned
            return array if same else self._times(array.to_pylist(), kind)
        if wanted == "times of day" and found == "text":
            texts = array.to_pylist()
            return pa.array([each and datetime.time.fromisoformat(each) for each in texts], kind)
        if pa.types.is_duration(kind) and found == "text":
            import pandas

            texts = array.to_pylist()
            bare = [each for each in texts if each and each[-1].isdigit() and ":" not in each]
            if bare:
                raise ValueError(f"{bare[0]!r} has no unit")
            return pa.array(pandas.to_timedelta(array.to_pandas())).cast(kind)
        if pa.types.is_decimal(kind) and found in ("text", "numbers"):  # JSON has no decimals.
            text = values.plain(array).cast(pa.string())
            return text.cast(pa.float64() if self.as_float else kind)
        if found == wanted == "numbers":
            return _numbers(array, kind)
        if self.parsed and wanted == "text" and found == ("times" if self.zone else "numbers"):
            return array.cast(pa.string())
        if found == wanted:
            return array
        if pa.types.is_nested(kind) and pa.types.is_struct(array.type):
            return arrays.from_objects(array.to_pylist(), kind)
        raise TypeError(f"it holds {found}, such as {array.drop_null()[0].as_py()!r:.60}")

    def _lists(self, array: pa.Array, kind: pa.DataType) -> pa.Array:
        if vectors.is_ml(kind):
            if kind.num_fields > vectors.VECTOR.num_fields:
                return array
            rows = self._lists(array, pa.list_(pa.float64())).to_pylist()
            dense = [None if row is None else {"type": 1, "values": row} for row in rows]
            return pa.array(dense, vectors.VECTOR)
        offsets = np.append(0, np.cumsum(arrays.lengths(array))).astype(np.int32)
        items = self._as(array.flatten(), kind.value_type)
        return pa.ListArray.from_arrays(offsets, items, mask=array.is_null())

    def _times(self, cells: list[Any], kind: pa.DataType) -> pa.Array:
        """Convert times or ISO strings to ``kind``. Naive times are read in the column's zone."""
        times = list(map(_time, cells))
        if pa.types.is_date(kind):
            for each in times:
                if each is not None and each.time() != datetime.time():
                    raise ValueError(f"{each} has a time of day")
            return pa.array([each and each.date() for each in times], kind)
        zone = self.zone or kind.tz
        aware = [each if each and each.tzinfo else None for each in times]
        local = pa.array(
            [None if a else t for t, a in zip(times, aware, strict=True)], "timestamp[us]"
        )
        if kind.tz is not None:
            local = pc.assume_timezone(local, zone, ambiguous="earliest", nonexistent="latest")
        if any(aware):
            if zone is None:
                raise ValueError(f"{next(filter(None, aware))} has a zone, and those had none")
            given = arrays.from_objects(aware, pa.timestamp("us", zone))
            local = pc.coalesce(local, given if kind.tz else pc.local_timestamp(given))
        return local.cast(pa.timestamp("us", kind.tz))

    def made_up(self, rows: int, known: list[Any], random: np.random.Generator) -> pa.Array:
        """Return synthetic values of the column's type, drawn from ``known`` if it has any.

        For a column of events, ``known`` has such a list for each field.
        """
        if self.fields:
            sizes = random.integers(1, 5, rows)
            count = int(sizes.sum())
            fields = [
                pa.nulls(count) if each.type is None else each.made_up(count, own, random)
                for each, own in zip(self.fields, known, strict=True)
            ]
            for place, key in enumerate(self._fields_by_key):
                if key == sequence.AGE:
                    fields[place] = fields[place].sort("descending")  # The oldest comes first.
            return self._events(fields, sizes)

        def cell(kind: pa.DataType, shape: arrays.Shape) -> Any:
            if vectors.is_ml(kind):
                return {"type": 1, "values": random.normal(size=shape[:1] or 2).tolist()}
            if arrays.is_list(kind):
                return [cell(kind.value_type, shape[1:]) for _ in range(shape[0] if shape else 3)]
            if known:
                return known[random.integers(len(known))]
            if pa.types.is_floating(kind):
                return random.normal()
            if values.family(kind) == "text" and not self.parsed:
                return " ".join(random.choice(["a", "good", "day"], random.integers(1, 6)))
            if values.family(kind) == "text" and self.zone:
                return "2020-01-01"
            number = int(random.integers(2))
            if pa.types.is_decimal(kind):
                return number
            integer = pa.int32() if pa.types.is_date32(kind) else pa.int64()
            return pa.scalar(number, integer).cast(kind).as_py()

        return pa.array([cell(self.type, self.shape or ()) for _ in range(rows)], self.type)


def _is_missing(cell: Any) -> bool:
    return cell is None or type(cell).__name__ == "NAType" or (type(cell) is float and cell != cell)


def _missing_field(name: str) -> DataError:
    return DataError(
        f"An event lacks the field {name!r}. Every event needs it; give None for a missing value."
    )


def _require_numbers(cells: list[Any]) -> None:
    """Raise for a boolean, which Arrow would silently read as a number next to a float."""
    for cell in cells:
        if isinstance(cell, bool | np.bool_):
            raise TypeError(f"it holds booleans, such as {cell}")


def _numbers(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast numbers to ``kind``. Raise for an overflow, or a float that is no exact integer."""
    dtype = arrays.number_dtype(kind)
    assert dtype is not None
    if pa.types.is_floating(kind):
        wide = arrays.to_dense(array, ())
        # Checked as floats, because an integer may be rounded here.
        wrong = wide[casting.misfits(wide.astype(np.float64), dtype)]
        if len(wrong):
            raise ValueError(f"{wrong[0]} is too large for that")
        return pa.array(wide.astype(dtype), mask=array.is_null().to_numpy(zero_copy_only=False))
    if pa.types.is_floating(array.type):
        array = values.plain(array)
        floats = array.drop_null().to_numpy()
        wrong = floats[casting.may_be_rounded(floats)]
        if len(wrong):
            raise ValueError(f"the float {wrong[0]:.0f} may have lost digits")
        wrong = floats[casting.misfits(floats, dtype)]
        if len(wrong):
            raise ValueError(f"{wrong[0]} is not a whole number that fits that type")
    return array.cast(kind)


def _time(cell: Any) -> datetime.datetime | None:
    cell = spans.plain(cell)
    if isinstance(cell, np.datetime64):
        cell = cell.astype("M8[us]").item()
    if cell is None or type(cell).__name__ == "NAType" or cell != cell:
        return None
    if isinstance(cell, str):
        return datetime.datetime.fromisoformat(cell)
    if isinstance(cell, datetime.datetime):
        return cell
    if isinstance(cell, datetime.date):
        return datetime.datetime.combine(cell, datetime.time())
    raise TypeError(f"{cell!r:.60} is neither a time nor text such as '2026-03-01T14:30:00'")
