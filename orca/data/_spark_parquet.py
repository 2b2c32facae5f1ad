"""Reads Spark's Parquet files as Spark does, where Arrow alone would give other types or values."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from orca.errors import DataError

_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
_DAY = 86_400_000_000
# In days since 1970: when the Gregorian calendar began, and since when time zones are agreed on.
_GREGORIAN_START = -141_427
_YEAR_1900 = -25_567
_UTC = {b"UTC", b"Etc/UTC", b"GMT", b"Etc/GMT", b"Z", b"+00:00"}


def written_schema(stored: pa.Schema) -> pa.Schema:
    """Return a file's schema with the types that Spark wrote, if Spark wrote it.

    Parquet has an instant (INT96) without a zone, and an interval as a plain integer.
    """
    notes = stored.metadata or {}
    if _SCHEMA not in notes:
        return stored
    try:
        spark_type = json.loads(notes[_SCHEMA])
    except ValueError:  # Spark 1 wrote another notation.
        return stored
    return pa.schema(list(_written_type(pa.struct(stored), spark_type)), notes)


def _written_type(kind: pa.DataType, spark_type: Any) -> pa.DataType:
    if spark_type == "timestamp" and pa.types.is_timestamp(kind):
        return pa.timestamp(kind.unit, kind.tz or "UTC")
    if isinstance(spark_type, str) and spark_type.startswith("interval") and kind == pa.int64():
        return pa.duration("us")
    if not isinstance(spark_type, dict):
        return kind

    def written(field: pa.Field, inner: Any) -> pa.Field:
        return field.with_type(_written_type(field.type, inner))

    if pa.types.is_struct(kind):
        types = {field["name"]: field["type"] for field in spark_type.get("fields", ())}
        return pa.struct([written(field, types.get(field.name)) for field in kind])
    if pa.types.is_map(kind):
        key = written(kind.key_field, spark_type.get("keyType"))
        return pa.map_(key, written(kind.item_field, spark_type.get("valueType")))
    if pa.types.is_list(kind):
        return pa.list_(written(kind.value_field, spark_type.get("elementType")))
    return kind


@dataclass(frozen=True)
class JulianDates:
    """Converts dates before 1582 in a file that uses the Julian calendar, as Spark 2 did.

    Later versions do so with ``spark.sql.parquet.datetimeRebaseModeInWrite=LEGACY``.
    """

    location: str
    in_dates: bool
    in_int96: bool
    zone: bytes | None

    @classmethod
    def of(cls, location: str, notes: Mapping[bytes, bytes]) -> "JulianDates | None":
        """Return the converter that a file's metadata calls for, or None if it needs none."""
        version = notes.get(b"org.apache.spark.version", b"9")
        in_dates = version < b"3.0.0" or b"org.apache.spark.legacyDateTime" in notes
        in_int96 = version < b"3.1.0" or b"org.apache.spark.legacyINT96" in notes
        if not in_dates and not in_int96:
            return None
        return cls(location, in_dates, in_int96, notes.get(b"org.apache.spark.timeZone"))

    def cast(self, stored: pa.Array, kind: pa.DataType) -> pa.Array:
        """Cast a column that is not nested, and move its Julian dates to the Gregorian calendar."""
        if pa.types.is_date32(stored.type) and self.in_dates:
            days = stored.view(pa.int32()).fill_null(0).to_numpy()
            moved = _gregorian(days.astype(np.int64)).astype(np.int32)
            return pa.array(moved, pa.date32(), mask=_nulls(stored)).cast(kind)
        if pa.types.is_timestamp(stored.type) and getattr(kind, "tz", None):
            is_int96 = stored.type.tz is None
            is_julian = self.in_int96 if is_int96 else self.in_dates
            if is_julian:
                return self._instants(stored.cast(pa.timestamp("us", "UTC"))).cast(kind)
        return stored.cast(kind)

    def _instants(self, stored: pa.Array) -> pa.Array:
        days, times = np.divmod(stored.view(pa.int64()).fill_null(0).to_numpy(), _DAY)
        if self.zone not in _UTC and (days < _YEAR_1900).any():
            raise DataError(
                f"{self.location} has timestamps before 1900 in Spark's legacy calendar, which "
                "depend on Java's old time zones. Read it with spark.read, and use that DataFrame."
            )
        return pa.array(_gregorian(days) * _DAY + times, stored.type, mask=_nulls(stored))


def _nulls(array: pa.Array) -> np.ndarray:
    return np.asarray(array.is_null())


def _gregorian(days: np.ndarray) -> np.ndarray:
    """Convert day numbers so that each keeps its year, month and day in the Gregorian calendar."""
    # The Julian calendar repeats every 1461 days. Years begin in March here, so leap days are last.
    since_year_0 = days + 719_470
    year = (4 * since_year_0 + 3) // 1461
    day_of_year = since_year_0 - 1461 * year // 4
    month = (5 * day_of_year + 2) // 153
    day_of_month = day_of_year - (153 * month + 2) // 5
    months = ((year - 1970) * 12 + month + 2).astype("datetime64[M]")
    moved = months.astype("datetime64[D]").astype(np.int64) + day_of_month
    return np.where(days < _GREGORIAN_START, moved, days)


@dataclass(frozen=True)
class Conversion:
    """Converts a file's columns to the table's types. A field that the file lacks becomes null."""

    # Whether the file stores fields under the physical names of Delta's column mapping.
    maps_columns: bool = False
    julian: JulianDates | None = None

    @property
    def is_plain(self) -> bool:
        """Whether names and values need no conversion, so filters can use the file's statistics."""
        return not self.maps_columns and self.julian is None

    def stored_name(self, field: pa.Field) -> str:
        """Return the name that a field of the table has in the file."""
        if self.maps_columns:
            return str(field.metadata[_PHYSICAL_NAME].decode())
        return str(field.name)

    def column(self, stored: pa.Table, field: pa.Field) -> pa.ChunkedArray:
        """Return one of the table's columns."""
        name = self.stored_name(field)
        if name not in stored.column_names:
            return pa.chunked_array([pa.nulls(stored.num_rows, field.type)])
        chunks = [self._array(chunk, field.type) for chunk in stored[name].chunks]
        return pa.chunked_array(chunks, field.type)

    def _array(self, stored: pa.Array, kind: pa.DataType) -> pa.Array:
        def both(test: Callable[[pa.DataType], bool]) -> bool:
            return test(stored.type) and test(kind)

        if self.is_plain and stored.type == kind:
            return stored
        if both(pa.types.is_struct):
            children = [self._child(stored, field) for field in kind]
            return pa.StructArray.from_arrays(children, fields=list(kind), mask=stored.is_null())
        if both(pa.types.is_map):
            keys = self._array(stored.values.field(0), kind.key_type)
            items = self._array(stored.values.field(1), kind.item_type)
            fields = [kind.key_field, kind.item_field]
            return _with_values(
                stored, kind, pa.StructArray.from_arrays([keys, items], fields=fields)
            )
        if both(pa.types.is_list):
            return _with_values(stored, kind, self._array(stored.values, kind.value_type))
        if self.julian is not None:
            return self.julian.cast(stored, kind)
        return stored.cast(kind)

    def _child(self, stored: pa.StructArray, field: pa.Field) -> pa.Array:
        place = stored.type.get_field_index(self.stored_name(field))
        if place < 0:
            return pa.nulls(len(stored), field.type)
        return self._array(stored.field(place), field.type)


def _with_values(lists: pa.Array, kind: pa.DataType, values: pa.Array) -> pa.Array:
    """Return lists with the same nulls and lengths, and other values."""
    own_buffers = lists.buffers()[:2]
    return pa.Array.from_buffers(
        kind, len(lists), own_buffers, offset=lists.offset, children=[values]
    )
