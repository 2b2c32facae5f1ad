"""Columns of dates and times."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.encoding import counts, values
from orca._arrow.encoding.counts import Vocabulary
from orca._arrow.encoding.kinds.base import Codec, Encoded, FittedColumn, Kind, codec_for
from orca._arrow.encoding.seen_times import DAY, SeenTimes


@dataclass(frozen=True)
class Calendar(Kind):
    """Encodes a date or time as one number, plus ids for its calendar parts.

    The parts are the month, the day, the weekday, the day of the year and, except for dates, the
    hour. Their ids start at 1. A timestamp without a zone is taken to be in the encoder's zone,
    which is stored with it. Without a Spark session, the default zone is the column's own, or UTC.

    The encoder records the range of times that it was fitted on, and a later ``fit`` extends that
    range unless ``grow=False``. Outside the range, and in gaps of over 31 days within it, a part's
    id is 0 unless training saw that value often enough:

    - an hour on 3 days;
    - a weekday in 3 weeks;
    - a day of the month in 12 months;
    - a month in 2 years;
    - a day of the year in 3 years.

    The number then becomes the middle of the nearest trained year, with years counted back from the
    last time. So a trend is not continued. Later rows score at the level of the last trained year,
    or of all rows if they span under 18 months. An estimator hides the day in the same way in a
    quarter of the training rows, so that the model learns what to predict without it.

    With ``TableEncoder(train_unseen=False)`` no day is hidden. A time outside the range then takes
    its number and its unlearnt parts from a trained day, a whole number of weeks away, and inherits
    what happened on that day. Choose this if you train on the result of the encoder's
    ``transform``, as only an estimator hides days.

    An encoder that orca 0.2 fitted has no range, and gives every date all its ids. Fit a new one.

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
        ids = _ids(seconds, parts)
        if column.seen is None:
            return Encoded(seconds, ids)
        outside = column.seen.is_outside(seconds if "hour" in parts else seconds // DAY * DAY)
        if outside.any():
            seconds[outside], stand_ins = _stand_ins(column.seen, seconds[outside], parts)
            for own, learnt, stand_in in zip(ids, learnt_ids(column), stand_ins, strict=True):
                own[outside] = np.where(learnt[own[outside]], own[outside], stand_in)
        return Encoded(seconds, ids)

    def grown(self, old: FittedColumn, new: FittedColumn) -> FittedColumn:
        if old.seen is None or new.seen is None:
            return old
        return replace(old, seen=old.seen.merged(new.seen))


def learnt_ids(column: FittedColumn) -> list[np.ndarray]:
    """Return for each part of a column whether each id is kept outside the trained range."""
    assert column.seen is not None
    return [np.append(False, column.seen.learnt[part]) for part in _parts_of(column)]


def _ids(seconds: np.ndarray, parts: list[str]) -> tuple[np.ndarray, ...]:
    calendar = values.calendar(seconds)
    is_null = np.isnan(seconds)
    return tuple(np.where(is_null, counts.NULL, calendar[part] + 1) for part in parts)


def _stand_ins(
    seen: SeenTimes, seconds: np.ndarray, parts: list[str]
) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """Return the numbers for times outside the trained range, and the ids for unlearnt parts."""
    if seen.trains_unknown:
        unknown = np.full(len(seconds), counts.NULL)
        return seen.middle_of_year(seconds), (unknown,) * len(parts)
    # The model has never met an unknown day, so it gets a like day that it has met.
    moved = seen.moved_inside(seconds)
    return moved, _ids(moved, parts)


def _parts_of(column: FittedColumn) -> list[str]:
    """Return the parts of the calendar that a column has ids for."""
    if column.only_dates or pa.types.is_date(column.type):
        return [part for part in values.CALENDAR if part != "hour"]
    return list(values.CALENDAR)
