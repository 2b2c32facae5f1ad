"""Columns of dates and times."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.encoding import counts, values
from orca._arrow.encoding.counts import Vocabulary
from orca._arrow.encoding.kinds.base import Codec, Encoded, FittedColumn, Kind, codec_for


@dataclass(frozen=True)
class Calendar(Kind):
    """Encodes a date or time as one number, plus ids for its calendar parts.

    The parts are the month, the day, the weekday, the day of the year and, except for dates, the
    hour.

    Args:
        zone: The time zone. None uses the Spark session's zone when the encoder is fitted.

    Examples:
        >>> import pandas as pd
        >>> from orca.table import Calendar, TableEncoder
        >>> rows = pd.DataFrame({"at": pd.date_range("2026-01-01", periods=3, tz="UTC")})
        >>> TableEncoder({"at": Calendar("Asia/Tokyo")}).fit(rows).cardinalities
        [13, 32, 8, 367, 25]
    """

    zone: str | None = None

    def __post_init__(self) -> None:
        if self.zone is not None:
            object.__setattr__(self, "zone", values.zone_name(str(self.zone)))


@codec_for(Calendar)
class _CalendarCodec(Codec[Calendar]):
    takes = ("times", "text")
    reads_text_as = "times"
    gives_number = True

    @property
    def zone(self) -> str | None:
        return self.kind.zone

    def in_zone(self, zone: str) -> Calendar:
        return Calendar(self.kind.zone or zone)

    def numbers(self, name: str, array: pa.Array) -> np.ndarray:
        return values.seconds(name, array, str(self.kind.zone))

    def id_counts(self, column: FittedColumn, vocabulary: Vocabulary | None) -> list[int]:
        return [1 + values.CALENDAR[part] for part in _parts_of(column)]

    def encode(
        self, column: FittedColumn, array: pa.Array, vocabulary: Vocabulary | None
    ) -> Encoded:
        seconds = self.numbers(column.name, array)
        parts = _parts_of(column)
        if "hour" not in parts and arrays.zone_of(array.type):
            values.require_one_day(column.name, array, seconds)
        calendar = values.calendar(seconds)
        is_null = np.isnan(seconds)
        ids = tuple(np.where(is_null, counts.NULL, calendar[part] + 1) for part in parts)
        return Encoded(seconds, ids)


def _parts_of(column: FittedColumn) -> list[str]:
    """Return the parts of the calendar that a column has ids for."""
    if column.only_dates or pa.types.is_date(column.type):
        return [part for part in values.CALENDAR if part != "hour"]
    return list(values.CALENDAR)
