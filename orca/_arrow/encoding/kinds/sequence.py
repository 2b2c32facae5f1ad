"""Columns that hold an array of events in each row."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.encoding import values
from orca._arrow.encoding.kinds.base import (
    Codec,
    FittedColumn,
    FittedEvents,
    Kind,
    codec_for,
    codec_of,
)
from orca._arrow.encoding.kinds.calendar import Calendar
from orca._arrow.encoding.kinds.categorical import Categorical
from orca._arrow.encoding.kinds.hashed import Hashed
from orca._arrow.encoding.kinds.numeric import Numeric
from orca._runtime.arguments import check_count
from orca.errors import DataError

# The field that says how long ago an event happened.
AGE = "age"
# Ages and gaps are cut off at this many times the upper quartile of the ages.
_OLDEST = 100.0


@dataclass(frozen=True)
class Sequence(Kind):
    """Encodes an array of structs, oldest first, as its last ``length`` events.

    Each field is encoded as a column is, but never as a ``Text``, and with a vocabulary of its own.
    Fields must hold single values, and are matched by name. A field of numbers is ``Numeric`` even
    if it was a pandas category, so name codes in ``columns``. A numeric field named ``age`` says
    how long ago the event happened, in any unit, so it must not rise within a row.

    Only a row's last ``length`` events count, also for scales and vocabularies. Null events are
    left out, and a null history is an empty one. Every row is padded to ``length``, at 8 bytes an
    event for a number and 4 for an id. A later ``fit`` gives ids to a field's new values. It keeps
    the length, and the fields' scales and range of times.

    ``TableInput`` turns the events into one vector. A model of your own gets them newest first,
    padded with 0. For a column ``history`` it gets these keywords:

    - ``history``, floats of shape ``(rows, length, width)``. Each event has its fields' values and
      flags, as in ``numbers``. With ``age``, the age and the gap to the event before follow,
      divided by the ages' upper quartile. The last value is 1.
    - ``history_ids``, int64 of shape ``(rows, length, ids)``, if a field has ids. They are as in
      ``categories``, with the fields sorted by name.

    Args:
        length: The most events of a row that count. It is lowered to the longest training row's.
        columns: A dict from field name to kind: ``Numeric``, ``Categorical``, ``Hashed`` or
            ``Calendar``. Other fields get the default kind for their type.

    Examples:
        >>> import pandas as pd
        >>> from orca.table import Categorical, Sequence, TableEncoder
        >>> visits = [{"shop": 7, "age": 9.5}, {"shop": 7, "age": 2.0}]
        >>> rows = pd.DataFrame({"history": [visits, []]})
        >>> kind = Sequence(columns={"shop": Categorical(min_count=2)})
        >>> TableEncoder({"history": kind}).fit(rows).vocabulary("history.shop")
        {7: 2}
    """

    length: int = 256
    columns: Mapping[str, Kind] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        check_count("length", self.length)
        if self.columns is None:
            return
        if not isinstance(self.columns, Mapping):
            raise TypeError(
                'columns takes kinds by field, as in {"shop": Categorical()}, not '
                f"{self.columns!r}."
            )
        for name, kind in self.columns.items():
            if not isinstance(kind, Numeric | Categorical | Hashed | Calendar):
                raise TypeError(
                    f"The field {name!r} of a Sequence cannot be {kind!r}. Make it Numeric(), "
                    "Categorical(), Hashed(buckets) or Calendar(), or drop it from the events."
                )
            if codec_of(kind).vocabulary_owner(name) not in (None, name):
                raise ValueError(
                    f"The field {name!r} of a Sequence cannot share a vocabulary. Leave share out."
                )
        object.__setattr__(self, "columns", dict(self.columns))


@codec_for(Sequence)
class _SequenceCodec(Codec[Sequence]):
    """``Encoding`` encodes the events, as the rows of a table of their own."""

    takes = ("arrays of structs",)

    def accepts(self, family: str) -> bool:
        return holds_events(family)


def holds_events(family: str) -> bool:
    """Whether a family of types is that of arrays of structs."""
    return family.startswith("arrays of struct<")


def field_name(column: str, name: str) -> str:
    """Return the name under which a column's field is fitted."""
    return f"{column}.{name}"


def own_name(column: str, fitted_name: str) -> str:
    """Return the name that a fitted field has within its column's events."""
    return fitted_name.removeprefix(f"{column}.")


def ids_name(column: str) -> str:
    """Return the name by which the model gets the ids of a column's events."""
    return f"{column}_ids"


def last_events(name: str, array: pa.Array, length: int) -> tuple[np.ndarray, dict[str, pa.Array]]:
    """Return how many events each row keeps, and their fields, with each row's newest first.

    The fields are keyed by ``field_name``. Null events are left out.
    """
    sizes = arrays.lengths(array).astype(np.int64)
    events = array.flatten()
    if events.null_count:
        rows = np.repeat(np.arange(len(array)), sizes)
        is_valid = events.is_valid().to_numpy(zero_copy_only=False)
        sizes = np.bincount(rows[is_valid], minlength=len(array))
        events = events.drop_null()
    kept = np.minimum(sizes, length)
    events = events.take(np.repeat(np.cumsum(sizes) - 1, kept) - _positions(kept))
    fields = {}
    for declared, column in zip(events.type, events.flatten(), strict=True):
        fields[field_name(name, declared.name)] = arrays.whole(column)
    return kept, fields


def _positions(sizes: np.ndarray) -> np.ndarray:
    """Return each event's position in its row."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def require_scalar(name: str, held: pa.DataType) -> None:
    """Raise unless a field holds single values."""
    if values.family(held) not in (*values.SCALARS, "null"):
        raise DataError(
            f"The field {name!r} is of type {held}, but a Sequence takes only single values. "
            "Drop it from the events, or replace it by fields of numbers, text or times."
        )


def fitted_fields(column: FittedColumn, array: pa.Array) -> tuple[np.ndarray, pa.RecordBatch]:
    """Return what ``last_events`` does, with the fitted fields as a batch."""
    assert column.events is not None
    names = [each.name for each in column.events.fields]
    if not arrays.is_list(array.type):  # No row has an event.
        return np.zeros(len(array), np.int64), pa.record_batch([pa.nulls(0)] * len(names), names)
    sizes, fields = last_events(column.name, array, column.events.length)
    for name in names:
        if name not in fields:
            raise DataError(
                f"The events lack the field {name!r}, which the encoder was fitted on. Add it, "
                "with null for a missing value."
            )
    return sizes, pa.record_batch([fields[name] for name in names], names)


def age_of(column: FittedColumn) -> FittedColumn | None:
    """Return the field of a fitted sequence that holds the events' ages, if it has one."""
    assert column.events is not None
    for each in column.events.fields:
        is_age = each.name == field_name(column.name, AGE)
        if is_age and isinstance(each.kind, Numeric) and each.nulls < each.rows:
            return each
    return None


def timing(age: FittedColumn, array: pa.Array, sizes: np.ndarray) -> np.ndarray:
    """Return each event's age, and its gap to the one before, in upper quartiles of the ages."""
    assert age.spread is not None
    _, _, median, upper, greatest = age.spread.quartiles
    unit = next(each for each in (upper, greatest, 1.0) if each > 0)
    ages = values.numbers(age.name, age.checked(array))
    _require_oldest_first(age.name, ages, sizes)
    ages = np.nan_to_num(ages, nan=median)
    gaps = np.abs(np.roll(ages, -1) - ages)
    gaps[np.cumsum(sizes)[sizes > 0] - 1] = 0  # A row's oldest event has none before it.
    return np.column_stack([ages, gaps]).clip(0, _OLDEST * unit) / unit


def _require_oldest_first(name: str, ages: np.ndarray, sizes: np.ndarray) -> None:
    """Raise if a row's events were given in another order. Here they are newest first."""
    is_wrong = (ages[1:] < ages[:-1]) & (_positions(sizes)[1:] > 0)
    if is_wrong.any():
        place = is_wrong.argmax()
        raise DataError(
            f"A history must have its oldest event first, but in {name!r} the age "
            f"{ages[place + 1]:g} comes before {ages[place]:g}. Sort each row's events by falling "
            "age. If that field does not say how long ago an event happened, rename it."
        )


def padded(events: np.ndarray, sizes: np.ndarray, fitted: FittedEvents) -> np.ndarray:
    """Return a matrix with a row for each event as ``(rows, length, width)``, filled up with 0."""
    result = np.zeros((len(sizes), fitted.length, events.shape[1]), events.dtype)
    result[np.arange(fitted.length) < sizes[:, None]] = events
    return result
