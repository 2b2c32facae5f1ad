"""An encoder's settings and what it has learnt, and the one transform of raw rows."""

import dataclasses
import functools
import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, hashing
from orca._arrow.encoding import counts, histogram, kinds, values
from orca._arrow.encoding.counts import Limits, Vocabulary
from orca._arrow.encoding.histogram import Spread
from orca._arrow.encoding.kinds import (
    Calendar,
    Categorical,
    CategoryList,
    Hashed,
    Kind,
    Numeric,
    Passthrough,
)
from orca._arrow.encoding.labels import Label
from orca._arrow.encoding.sizes import require_memory
from orca._arrow.encoding.unseen import Unseen
from orca.errors import CheckpointError, DataError

VERSION = 2
NUMBERS, CATEGORIES = "numbers", "categories"
_CACHED_VALUES = 1 << 14
# A column that was fitted as text may come converted later.
_TEXT_READ_AS = {Numeric: "numbers", Calendar: "times"}
# Making a list's ids takes a few arrays of int64 at once.
_BYTES_AN_ID = 32


class NotFittedError(ValueError):
    """The classes or the encoder are needed before anything has fitted them."""


@dataclass(frozen=True)
class FittedColumn:
    """One feature column, as ``fit`` found it."""

    name: str
    kind: Kind
    type: pa.DataType
    rows: int
    nulls: int
    spread: Spread | None = None
    # Of an array that is passed through, if all its rows have the same.
    shape: arrays.Shape | None = None
    # Whether it is text that was found to hold dates without a time of day.
    only_dates: bool = False

    @property
    def owner(self) -> str | None:
        """The column whose vocabulary it uses, if it uses any."""
        return kinds.owner(self.name, self.kind)

    @property
    def parts(self) -> list[str]:
        """The parts of the calendar that it has ids for."""
        if not isinstance(self.kind, Calendar):
            return []
        if self.only_dates or pa.types.is_date(self.type):
            return [part for part in values.CALENDAR if part != "hour"]
        return list(values.CALENDAR)

    def check_type(self, now: pa.DataType) -> None:
        """Raise unless values of this type can stand for those that ``fit`` saw."""
        families = values.family(self.type), values.family(now)
        if families == ("text", _TEXT_READ_AS.get(type(self.kind))):
            return
        if families[0] != families[1] and self.nulls < self.rows and "null" not in families[1]:
            raise DataError(
                f"Column {self.name!r} held {families[0]} ({self.type}) when the encoder was "
                f"fitted, and now holds {families[1]} ({now}). Cast it back, or fit a new encoder."
            )

    def checked(self, array: pa.Array) -> pa.Array:
        """Return a column that is known to be like the one that ``fit`` saw."""
        if array.type == self.type and self.nulls < self.rows and self.shape is None:
            return array
        if isinstance(self.kind, Passthrough):
            if self.shape is not None and (others := arrays.shapes(array) - {self.shape}):
                raise DataError(
                    f"Column {self.name!r} had rows of shape {self.shape} when the encoder was "
                    f"fitted, and now has one of {others.pop()}. Give them the same shape."
                )
        elif self.nulls == self.rows or values.is_empty(array):
            return pa.nulls(len(array))
        if not values.is_empty(array):
            self.check_type(array.type)
        return array


@dataclass(frozen=True, eq=False)
class Encoding:
    """It never changes: fitting gives a new one."""

    given: dict[str, Kind]
    limits: Limits
    codes: tuple[FittedColumn, ...] | None = None
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    labels: tuple[Label, ...] = ()
    # Whether training batches have some known ids replaced by those for unseen and null.
    train_unseen: bool = True

    @property
    def fitted(self) -> tuple[FittedColumn, ...]:
        """The feature columns."""
        if self.codes is None:
            raise NotFittedError(
                "The encoder is not fitted yet. Call fit, or load a checkpoint that has it."
            )
        return self.codes

    @property
    def names(self) -> list[str]:
        """The names of the feature columns."""
        return [code.name for code in self.fitted]

    @functools.cached_property
    def by_name(self) -> dict[str, FittedColumn]:
        """The feature columns, by name."""
        return {code.name: code for code in self.fitted}

    @functools.cached_property
    def numeric(self) -> list[FittedColumn]:
        """The columns in ``numbers``, which has first their values and then their flags."""
        return [code for code in self.fitted if code.spread is not None]

    @functools.cached_property
    def categories(self) -> list[tuple[FittedColumn, int]]:
        """The column behind each place in ``categories``, and how many ids that place has."""
        places: list[tuple[FittedColumn, int]] = []
        for code in self.fitted:
            if isinstance(code.kind, Categorical):
                places.append((code, self.vocabularies[code.kind.share or code.name].size))
            elif isinstance(code.kind, Hashed):
                places.append((code, 1 + code.kind.buckets))
            places += [(code, 1 + values.CALENDAR[part]) for part in code.parts]
        return places

    @functools.cached_property
    def others(self) -> list[FittedColumn]:
        """The columns that the model gets by name."""
        return [code for code in self.fitted if isinstance(code.kind, CategoryList | Passthrough)]

    @property
    def passed(self) -> list[str]:
        """The names of the columns that are passed through."""
        return [code.name for code in self.others if isinstance(code.kind, Passthrough)]

    @property
    def made(self) -> list[str]:
        """The names of what ``apply`` returns."""
        lists = (code.name for code in self.others if isinstance(code.kind, CategoryList))
        return [NUMBERS, CATEGORIES, *lists]

    def check_type(self, name: str, held: pa.DataType) -> None:
        """Raise if a feature column of this type cannot be encoded."""
        if self.codes is None:
            kinds.kind_for(name, held, self.given.get(name))
        elif name in self.by_name:
            self.by_name[name].check_type(held)

    def apply(self, batch: pa.RecordBatch, unseen: Unseen) -> dict[str, np.ndarray]:
        """Return ``numbers``, ``categories`` and each list, for rows with the feature columns."""
        numbers: list[np.ndarray] = []
        ids: list[np.ndarray] = []
        lists: dict[str, np.ndarray] = {}
        with_values: list[str] = []
        places = {name: place for place, name in enumerate(batch.schema.names)}
        for code in self.fitted:
            name, kind = code.name, code.kind
            if name not in places:
                raise DataError(f"There is no column {name!r}, which the encoder was fitted on.")
            array = code.checked(batch.column(places[name]))
            if isinstance(kind, Calendar):
                times = values.seconds(name, array, str(kind.zone))
                if "hour" not in code.parts and arrays.zone_of(array.type):
                    values.require_one_day(name, array, times)
                parts = values.calendar(times)
                numbers.append(times)
                ids += [np.where(np.isnan(times), counts.NULL, parts[p] + 1) for p in code.parts]
            elif code.spread is not None:
                numbers.append(values.floats(name, array))
            elif isinstance(kind, Hashed):
                ids.append(_hashed(code, kind.buckets, array))
            elif isinstance(kind, Categorical):
                ids.append(self.vocabularies[kind.share or name].lenient_ids(name, array))
                unseen.add(name, ids[-1])
            elif isinstance(kind, CategoryList):
                lists[name] = _last(name, array, kind.length, self.vocabularies[kind.share or name])
                unseen.add(name, lists[name])
                if batch.column(places[name]).null_count < batch.num_rows:
                    with_values.append(name)
        rows = batch.num_rows
        joined = np.ascontiguousarray(np.array(ids, np.int64).reshape(len(ids), rows).T)
        scaled = self._scaled(numbers, rows)
        unseen.add_rows(rows, [*with_values, *self._with_values(scaled, joined)])
        return {NUMBERS: scaled, CATEGORIES: joined, **lists}

    def _with_values(self, numbers: np.ndarray, categories: np.ndarray) -> list[str]:
        """Return the columns behind ``numbers`` and ``categories`` that are not wholly null."""
        flags = numbers[:, len(self.numeric) :]
        numeric = itertools.compress(self.numeric, np.ravel(~flags.all(0)))
        places = itertools.compress(self.categories, np.ravel(categories.any(0)))
        return [code.name for code in numeric] + [code.name for code, _ in places]

    def warn(self, unseen: Unseen) -> None:
        """Warn of each column that was mostly unseen, or wholly null, unlike in training."""
        for code in self.fitted:
            if code.owner is not None:
                unseen.warn_if_unseen(code.name, self.vocabularies[code.owner].rare_share)
            if not isinstance(code.kind, Passthrough):
                unseen.warn_if_null(code.name, code.nulls / code.rows)

    def inspect(self, sample: pa.RecordBatch) -> None:
        """Warn as ``warn`` does, by some raw rows. Spark's tasks warn only in their own logs."""
        unseen = Unseen()
        self.apply(sample, unseen)
        self.warn(unseen)

    def rows_by_id(self, code: FittedColumn, size: int) -> np.ndarray:
        """Return how many training rows had each id of a column that has ``size`` of them.

        Without a vocabulary that is an estimate. Rows of values that have no id are not counted.
        """
        if code.owner is None:
            rows = np.full(size, (code.rows - code.nulls) / (size - 1))
            rows[counts.NULL] = code.nulls
            return rows
        nulls = sum(each.nulls for each, _ in self.categories if each.owner == code.owner)
        return np.concatenate([[nulls, 0.0], self.vocabularies[code.owner].counts])

    @functools.cached_property
    def _scales(self) -> np.ndarray:
        spreads = [code.spread for code in self.fitted if code.spread is not None]
        return np.array(
            [[[each.quartiles[2]] for each in spreads], [[each.scale] for each in spreads]]
        )

    def _scaled(self, columns: list[np.ndarray], rows: int) -> np.ndarray:
        """Return the values and then their flags, for as many columns at once as fit a cache."""
        result, step = (
            np.empty((2, len(columns), rows), np.float32),
            _CACHED_VALUES // (rows or 1) + 1,
        )
        for block in (slice(start, start + step) for start in range(0, len(columns), step)):
            raw = values.bounded(columns[block])
            result[1, block] = missing = np.isnan(raw)
            result[0, block] = np.where(missing, 0, histogram.scaled(raw, *self._scales[:, block]))
        return np.ascontiguousarray(result.reshape(2 * len(columns), rows).T)

    def to_state(self) -> dict[str, Any]:
        """Return it as plain data."""
        return {
            "version": VERSION,
            "given": {name: kinds.to_state(kind) for name, kind in self.given.items()},
            **dataclasses.asdict(self.limits),
            "columns": None if self.codes is None else list(map(_code_to_state, self.codes)),
            "vocabularies": {name: each.to_state() for name, each in self.vocabularies.items()},
            "labels": list(map(dataclasses.asdict, self.labels)),
            "train_unseen": self.train_unseen,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Encoding":
        """Take back what ``to_state`` returned."""
        if state["version"] > VERSION:
            raise CheckpointError(
                f"The encoder has format version {state['version']}, and this orca reads up to "
                f"{VERSION}. Upgrade orca."
            )
        return cls(
            {name: kinds.from_state(kind) for name, kind in state["given"].items()},
            Limits(state["min_count"], state["max_categories"]),
            None if state["columns"] is None else tuple(map(_code_from_state, state["columns"])),
            {name: Vocabulary.from_state(each) for name, each in state["vocabularies"].items()},
            tuple(Label(**each) for each in state["labels"]),
            state.get("train_unseen", True),  # Version 1 lacks it.
        )


def _hashed(code: FittedColumn, buckets: int, array: pa.Array) -> np.ndarray:
    def ids(distinct: pa.Array) -> np.ndarray:
        distinct = counts.as_fitted(code.name, distinct, code.type)
        return (hashing.of_values(distinct) % np.uint64(buckets)).astype(np.int64) + 1

    return values.by_distinct(array, ids)


def _last(name: str, array: pa.Array, length: int, vocabulary: Vocabulary) -> np.ndarray:
    require_memory(
        len(array) * length * _BYTES_AN_ID,
        f"{len(array):,} rows of column {name!r} as CategoryList({length})",
        "Give it a smaller length.",
    )
    if not arrays.is_list(array.type):
        return np.zeros((len(array), length), np.int64)
    ids, sizes = vocabulary.lenient_ids(name, array.flatten()), arrays.lengths(array)
    kept, places = np.minimum(sizes, length)[:, None], np.arange(length)
    sources = np.where(places < kept, np.cumsum(sizes)[:, None] - kept + places, -1)
    return np.append(ids, counts.NULL)[sources]


def _code_to_state(code: FittedColumn) -> dict[str, Any]:
    return {
        **vars(code),
        "kind": kinds.to_state(code.kind),
        "type": values.to_state(pa.nulls(0, code.type)),
        "spread": code.spread and dataclasses.asdict(code.spread),
    }


def _code_from_state(state: dict[str, Any]) -> FittedColumn:
    kind, held = kinds.from_state(state["kind"]), values.from_state(state["type"]).type
    spread = state["spread"] and Spread(**state["spread"])
    return FittedColumn(**{**state, "kind": kind, "type": held, "spread": spread})
