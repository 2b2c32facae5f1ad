"""Finds and checks the columns of events and of rows, for Spark and local tables alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from orca._runtime.arguments import suggest
from orca.errors import DataError

AGE = "age"
CUTOFF = "cutoff"
HISTORY = "history"
LABEL = "label"


def place_of(name: str, names: Sequence[str], table: str) -> int:
    """Return the position of a column, or raise. ``table`` is "events" or "rows"."""
    if name not in names:
        raise DataError(f"The {table} have no column {name!r}. {suggest(name, names)}")
    if names.count(name) > 1:
        raise DataError(f"The {table} have several columns called {name!r}. Rename or drop one.")
    return names.index(name)


def check_free(name: str, names: Sequence[str], table: str, remedy: str) -> None:
    """Raise if a column that is to be added exists, in any case, as Spark ignores the case."""
    for taken in names:
        if taken.lower() == name.lower():
            raise DataError(
                f"The {table} have a column {taken!r}, and the result needs the name {name!r}. "
                f"{remedy}"
            )


def check_complete(name: str, missing: int, table: str) -> None:
    """Raise if an entity or time column has missing values."""
    if missing:
        raise DataError(
            f"Column {name!r} of the {table} has {missing:,} null, NaN or infinite values. "
            "Fill them in, or drop those rows."
        )


def check_same_ids(name: str, in_events: str, in_rows: str) -> None:
    """Raise unless an entity column holds the same family of values in both tables."""
    if in_events != in_rows and "null" not in (in_events, in_rows):
        raise DataError(
            f"Column {name!r} holds {in_events} in the events, but {in_rows} in the rows. "
            "Cast one to the type of the other."
        )


def inexact_ids(name: str, in_events: str, in_rows: str) -> DataError:
    """Return the error for ids that would be rounded to compare them."""
    return DataError(
        f"Column {name!r} is of type {in_events} in the events and {in_rows} in the "
        "rows, and no type holds both exactly. Cast one to the type of the other."
    )


def check_summable(name: str, holds: str) -> None:
    """Raise unless a label can be computed from a column of this family."""
    if holds not in ("numbers", "booleans"):
        raise DataError(f"A label needs numbers, but column {name!r} holds {holds}. Cast it.")


@dataclass(frozen=True)
class Layout:
    """The names of an event table's columns, and the positions of those with each role."""

    names: list[str]
    entity: list[int]
    time: int
    values: list[int]

    @classmethod
    def of(cls, names: list[str], entity: list[str], time: str) -> "Layout":
        """Find the entity and the time. All other columns are values."""
        ids = [place_of(name, names, "events") for name in entity]
        clock = place_of(time, names, "events")
        values = [place_of(name, names, "events") for name in names if name not in (*entity, time)]
        return cls(names, ids, clock, values)

    @property
    def entity_names(self) -> list[str]:
        """The names of the entity's columns."""
        return [self.names[place] for place in self.entity]

    @property
    def time_name(self) -> str:
        """The name of the time column."""
        return self.names[self.time]

    @property
    def value_names(self) -> list[str]:
        """The names of the columns that a history holds."""
        return [self.names[place] for place in self.values]
