"""The ways in which a column can be encoded."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.encoding import values
from orca._runtime.arguments import check_count
from orca.errors import DataError

# Without a length of the user's, an array of strings keeps at most so many.
LONGEST_LIST = 32
# Beyond these, one embedding table or one batch of lists takes tens of gigabytes.
_MOST_BUCKETS = 1 << 30
_MOST_IDS_A_ROW = 1 << 20


@dataclass(frozen=True)
class Numeric:
    """A number, centred on the median, divided by the interquartile range and smoothly clipped.

    Null, NaN and infinity become 0, and set a flag.
    """


@dataclass(frozen=True)
class Categorical:
    """An id: 0 for null, 1 for a rare or unseen value, and from 2 on by falling count.

    Args:
        min_count: Values that are rarer get no id of their own. None is the encoder's setting.
        max_categories: How many values get one at most. None is the encoder's setting.
        share: Another column, whose vocabulary is counted over both and serves both.
    """

    min_count: int | None = None
    max_categories: int | None = None
    share: str | None = None

    def __post_init__(self) -> None:
        check_count("min_count", self.min_count, optional=True)
        check_count("max_categories", self.max_categories, optional=True)
        if self.share is not None and (self.min_count or self.max_categories):
            raise ValueError(
                f"With share={self.share!r}, min_count and max_categories are those of that "
                "column. Set them there."
            )


@dataclass(frozen=True)
class Hashed:
    """An id from 1 to ``buckets``, by a hash that is the same everywhere, and 0 for null."""

    buckets: int

    def __post_init__(self) -> None:
        check_count("buckets", self.buckets)
        if self.buckets > _MOST_BUCKETS:
            raise ValueError(
                f"Hashed takes at most {_MOST_BUCKETS:,} buckets, not {self.buckets:,}, as a "
                "model holds an embedding for each in memory. Pass fewer buckets."
            )


@dataclass(frozen=True)
class Calendar:
    """The time as a number, and ids for its month, day, weekday, day of the year and hour.

    Args:
        zone: The time zone. None is that of the Spark session when the encoder is fitted.
    """

    zone: str | None = None

    def __post_init__(self) -> None:
        if self.zone is not None:
            object.__setattr__(self, "zone", values.zone_name(str(self.zone)))


@dataclass(frozen=True)
class CategoryList:
    """The ids of an array's last ``length`` values, filled up at the end with 0.

    Args:
        length: How many ids a row has.
        share: Another column, whose vocabulary is counted over both and serves both.
    """

    length: int
    share: str | None = None

    def __post_init__(self) -> None:
        check_count("length", self.length)
        if self.length > _MOST_IDS_A_ROW:
            raise ValueError(
                f"CategoryList takes a length of at most {_MOST_IDS_A_ROW:,}, not {self.length:,}, "
                "as every row is filled up to it in memory. Pass the length of the longest row."
            )


@dataclass(frozen=True)
class Passthrough:
    """The column as the model would get it without an encoder, passed by its name."""


Kind = Numeric | Categorical | Hashed | Calendar | CategoryList | Passthrough
_BY_NAME = {kind.__name__: kind for kind in Kind.__args__}
_TAKES = {
    Numeric: ("numbers", "booleans", "text", "durations", "times of day"),
    Categorical: values.SCALARS,
    Hashed: values.SCALARS,
    Calendar: ("times", "text"),
    CategoryList: tuple(f"arrays of {each}" for each in values.SCALARS),
}
_DEFAULTS: dict[str, Kind] = {
    **dict.fromkeys(("numbers", "durations", "times of day"), Numeric()),
    "times": Calendar(),
    **dict.fromkeys(("text", "booleans", "null"), Categorical()),
    **dict.fromkeys(("arrays of text", "arrays of null"), CategoryList(LONGEST_LIST)),
}


def kind_for(name: str, held: pa.DataType, given: Kind | None) -> Kind:
    """Return the kind that the user gave a column, or else that of its type, or raise."""
    family = values.family(held)
    if given is not None:
        if family not in _TAKES.get(type(given), (family,)) and not family.endswith("null"):
            raise DataError(
                f"Column {name!r} is of type {held}, but {given} takes "
                f"{' or '.join(_TAKES[type(given)])}. Cast it, or give it another kind."
            )
        return given
    if family in _DEFAULTS:
        return _DEFAULTS[family]
    if family.startswith("arrays") and arrays.number_dtype(held) is not None:
        return Passthrough()
    fields = f' name its fields, as in "{name}.{held[0].name}",' if family[:6] == "struct" else ""
    raise DataError(
        f"Column {name!r} is of type {held}, which the encoder has no kind for. Leave it out of "
        f"feature_cols,{fields} cast it, or hand it to preprocess with "
        f"columns={{{name!r}: Passthrough()}}."
    )


def owner(name: str, kind: Kind) -> str | None:
    """Return the column whose vocabulary a column uses, if it uses any."""
    return (kind.share or name) if isinstance(kind, Categorical | CategoryList) else None


def to_state(kind: Kind) -> dict[str, Any]:
    """Return a kind as plain data."""
    return {"kind": type(kind).__name__, **dataclasses.asdict(kind)}


def from_state(state: dict[str, Any]) -> Kind:
    """Take back what ``to_state`` returned."""
    # Not by the constructor, whose limits were wider in the release that may have stored it.
    kind: Kind = object.__new__(_BY_NAME[state["kind"]])
    vars(kind).update({key: each for key, each in state.items() if key != "kind"})
    return kind
