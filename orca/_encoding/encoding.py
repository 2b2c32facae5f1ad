"""An encoder's settings and what it has learnt, and the one transform of raw rows."""

import collections
import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from orca._columnar import arrays, hashing
from orca._encoding import counts, histogram, kinds, values
from orca._encoding.counts import Limits, Vocabulary
from orca._encoding.histogram import Spread
from orca._encoding.kinds import Calendar, Categorical, CategoryList, Hashed, Kind, Passthrough
from orca._log import warn
from orca.errors import CheckpointError, DataError

VERSION = 1
NUMBERS, CATEGORIES = "numbers", "categories"
# From so many values on, a column can be called mostly unseen.
_ENOUGH_VALUES = 10
_CACHED_VALUES = 1 << 14


class NotFittedError(ValueError):
    """The classes or the encoder are needed before anything has fitted them."""


@dataclass(frozen=True)
class Code:
    """One feature column, as ``fit`` found it."""

    name: str
    kind: Kind
    type: pa.DataType
    rows: int
    nulls: int
    spread: Spread | None = None
    # Of an array that is passed through, if all its rows have the same.
    shape: arrays.Shape | None = None

    @property
    def owner(self) -> str | None:
        """The column whose vocabulary it uses, if it uses any."""
        return kinds.owner(self.name, self.kind)

    @property
    def parts(self) -> list[str]:
        """The parts of the calendar that it has ids for."""
        if not isinstance(self.kind, Calendar):
            return []
        return [p for p in values.CALENDAR if p != "hour" or not pa.types.is_date(self.type)]

    def check_type(self, now: pa.DataType) -> None:
        """Raise unless values of this type can stand for those that ``fit`` saw."""
        families = values.family(self.type), values.family(now)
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


@dataclass(frozen=True)
class Label:
    """A label column of numbers, with how many a row has."""

    name: str
    width: int
    mean: float
    deviation: float


class Unseen:
    """Counts the values that have no id, to warn of a column that is mostly so."""

    def __init__(self) -> None:
        self.unseen = collections.Counter[str]()
        self.present = collections.Counter[str]()

    def add(self, name: str, ids: np.ndarray) -> None:
        """Count some ids of a column."""
        self.unseen[name] += int(np.count_nonzero(ids == counts.UNSEEN))
        self.present[name] += int(np.count_nonzero(ids))

    @staticmethod
    def merged(parts: list["Unseen"]) -> "Unseen":
        """Return the counts of several together."""
        whole = Unseen()
        for part in parts:
            whole.unseen.update(part.unseen)
            whole.present.update(part.present)
        return whole

    def warn(self, encoding: "Encoding") -> None:
        """Warn of each column in which that is much more common than it was in training."""
        for code in encoding.fitted:
            if (present := self.present.get(code.name, 0)) >= _ENOUGH_VALUES and code.owner:
                usual = encoding.vocabularies[code.owner].rare_share
                if self.unseen[code.name] / present > max(0.5, usual + 0.25):
                    warn(
                        f"Most values of column {code.name!r} are unseen: the encoder has no id "
                        "for them, so they all score alike. Spell them as at fit (see "
                        "encoder.vocabulary), or fit a new estimator on newer rows."
                    )


@dataclass(frozen=True, eq=False)
class Encoding:
    """It never changes: fitting gives a new one."""

    given: dict[str, Kind]
    limits: Limits
    codes: tuple[Code, ...] | None = None
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    labels: tuple[Label, ...] = ()

    @property
    def fitted(self) -> tuple[Code, ...]:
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
    def by_name(self) -> dict[str, Code]:
        """The feature columns, by name."""
        return {code.name: code for code in self.fitted}

    @property
    def numeric(self) -> list[Code]:
        """The columns in ``numbers``, which has first their values and then their flags."""
        return [code for code in self.fitted if code.spread is not None]

    @property
    def categories(self) -> list[tuple[Code, int]]:
        """The column behind each place in ``categories``, and how many ids that place has."""
        places: list[tuple[Code, int]] = []
        for code in self.fitted:
            if isinstance(code.kind, Categorical):
                places.append((code, self.vocabularies[code.kind.share or code.name].size))
            elif isinstance(code.kind, Hashed):
                places.append((code, 1 + code.kind.buckets))
            places += [(code, 1 + values.CALENDAR[part]) for part in code.parts]
        return places

    @functools.cached_property
    def others(self) -> list[Code]:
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
        places = {name: place for place, name in enumerate(batch.schema.names)}
        for code in self.fitted:
            name, kind = code.name, code.kind
            if name not in places:
                raise DataError(f"There is no column {name!r}, which the encoder was fitted on.")
            array = code.checked(batch.column(places[name]))
            if isinstance(kind, Calendar):
                times = values.seconds(name, array, str(kind.zone))
                if pa.types.is_date(code.type) and arrays.zone_of(array.type):
                    values.require_one_day(name, array, times)
                parts = values.calendar(times)
                numbers.append(times)
                ids += [np.where(np.isnan(times), counts.NULL, parts[p] + 1) for p in code.parts]
            elif code.spread is not None:
                numbers.append(values.floats(name, array))
            elif isinstance(kind, Hashed):
                ids.append(_hashed(code, kind.buckets, array))
            elif isinstance(kind, Categorical):
                ids.append(self.vocabularies[kind.share or name].ids(name, array))
                unseen.add(name, ids[-1])
            elif isinstance(kind, CategoryList):
                lists[name] = _last(name, array, kind.length, self.vocabularies[kind.share or name])
                unseen.add(name, lists[name])
        rows = batch.num_rows
        joined = np.ascontiguousarray(np.array(ids, np.int64).reshape(len(ids), rows).T)
        return {NUMBERS: self._scaled(numbers, rows), CATEGORIES: joined, **lists}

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
        )


def _hashed(code: Code, buckets: int, array: pa.Array) -> np.ndarray:
    def ids(distinct: pa.Array) -> np.ndarray:
        distinct = counts.as_fitted(code.name, distinct, code.type)
        return (hashing.of_values(distinct) % np.uint64(buckets)).astype(np.int64) + 1

    return values.by_distinct(array, ids)


def _last(name: str, array: pa.Array, length: int, vocabulary: Vocabulary) -> np.ndarray:
    if not arrays.is_list(array.type):
        return np.zeros((len(array), length), np.int64)
    ids, sizes = vocabulary.ids(name, array.flatten()), arrays.lengths(array)
    kept, places = np.minimum(sizes, length)[:, None], np.arange(length)
    sources = np.where(places < kept, np.cumsum(sizes)[:, None] - kept + places, -1)
    return np.append(ids, counts.NULL)[sources]


def _code_to_state(code: Code) -> dict[str, Any]:
    return {
        **vars(code),
        "kind": kinds.to_state(code.kind),
        "type": values.to_state(pa.nulls(0, code.type)),
        "spread": code.spread and dataclasses.asdict(code.spread),
    }


def _code_from_state(state: dict[str, Any]) -> Code:
    kind, held = kinds.from_state(state["kind"]), values.from_state(state["type"]).type
    spread = state["spread"] and Spread(**state["spread"])
    return Code(**{**state, "kind": kind, "type": held, "spread": spread})
