"""An encoder's settings and fitted state, and the transform that encodes raw rows."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from orca._arrow.encoding import counts, histogram, kinds, values, words
from orca._arrow.encoding.counts import Limits, Vocabulary
from orca._arrow.encoding.histogram import Spread
from orca._arrow.encoding.kinds import sequence
from orca._arrow.encoding.kinds.base import Codec, Embedder, FittedColumn, FittedEvents, Kind
from orca._arrow.encoding.labels import Label
from orca._arrow.encoding.places import Places
from orca._arrow.encoding.seen_times import SeenTimes
from orca._arrow.encoding.sizes import require_memory
from orca._arrow.encoding.unseen import Unseen
from orca._arrow.encoding.word_counts import FittedWords
from orca._runtime.migrations.models import upgrade_encoder
from orca.errors import CheckpointError, DataError

VERSION = 2
NUMBERS = "numbers"
CATEGORIES = "categories"
_CACHED_VALUES = 1 << 14


class NotFittedError(ValueError):
    """Raised when the classes or the encoder are needed before they have been fitted."""


@dataclass(frozen=True, eq=False)
class Encoding:
    """Holds an encoder's settings and fitted state, and encodes raw rows with them.

    It is immutable: fitting returns a new Encoding. ``codes`` is None until then.
    """

    given: dict[str, Kind]
    limits: Limits
    codes: tuple[FittedColumn, ...] | None = None
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    labels: tuple[Label, ...] = ()
    # Whether training batches have some known ids replaced by those for unseen and null.
    train_unseen: bool = True
    # Whether a later fit gives ids to values that have become frequent.
    grow: bool = True
    # Whether it is for one of orca's models, for which more kinds are defaults. Fitting keeps
    # this only if a column got such a kind, so that fitting it again chooses alike.
    for_builtin_model: bool = False

    @property
    def fitted(self) -> tuple[FittedColumn, ...]:
        """The fitted feature columns. It raises NotFittedError before fitting."""
        if self.codes is None:
            raise NotFittedError(
                "The encoder is not fitted yet. Call fit, or load a checkpoint that has it."
            )
        return self.codes

    @property
    def names(self) -> list[str]:
        """The names of the feature columns."""
        return [column.name for column in self.fitted]

    @functools.cached_property
    def by_name(self) -> dict[str, FittedColumn]:
        """The feature columns, by name."""
        return {column.name: column for column in self.fitted}

    @functools.cached_property
    def numeric(self) -> list[FittedColumn]:
        """The columns in ``numbers``, which has first their values and then their flags."""
        return [column for column in self.fitted if column.spread is not None]

    @functools.cached_property
    def categories(self) -> list[tuple[FittedColumn, int]]:
        """For each position in ``categories``, its source column and its number of ids."""
        return [
            (column, size)
            for column in self.fitted
            for size in column.codec.id_counts(column, self._vocabulary_of(column))
        ]

    def _vocabulary_of(self, column: FittedColumn) -> Vocabulary | None:
        owner = column.owner
        return None if owner is None else self.vocabularies[owner]

    @functools.cached_property
    def others(self) -> list[FittedColumn]:
        """The columns that the model gets by name."""
        names = {*self.lists, *self.vectors, *self.sequences, *self.passed}
        return [column for column in self.fitted if column.name in names]

    @functools.cached_property
    def lists(self) -> list[str]:
        """The names of the columns that become lists of ids."""
        return [column.name for column in self.fitted if column.codec.gives_id_list]

    @functools.cached_property
    def texts(self) -> list[str]:
        """The names of those lists that hold hashed words, and so have no vocabulary."""
        return [column.name for column in self.fitted if column.words is not None]

    @functools.cached_property
    def list_sizes(self) -> dict[str, int]:
        """The number of ids that each list draws from, with the 0 that pads it, by name."""
        owners = {name: self.by_name[name].owner for name in self.lists}
        return {
            name: words.ID_COUNT if owner is None else self.vocabularies[owner].size
            for name, owner in owners.items()
        }

    @functools.cached_property
    def vectors(self) -> dict[str, int]:
        """The width of each column that becomes a vector of floats, by name."""
        widths = {column.name: column.codec.vector_width(column) for column in self.fitted}
        return {name: width for name, width in widths.items() if width}

    @functools.cached_property
    def sequences(self) -> dict[str, "Encoding"]:
        """For each column of events, the encoding of its fields."""
        return {
            column.name: Encoding({}, self.limits, events.fields, events.vocabularies)
            for column in self.fitted
            if (events := column.events) is not None
        }

    @functools.cached_property
    def all_columns(self) -> dict[str, FittedColumn]:
        """The feature columns and the fields of their events, by name."""
        fields = [field for each in self.sequences.values() for field in each.fitted]
        return self.by_name | {field.name: field for field in fields}

    @functools.cached_property
    def all_vocabularies(self) -> dict[str, Vocabulary]:
        """The vocabularies of the columns and of the fields of their events, by name."""
        vocabularies = dict(self.vocabularies)
        for fields in self.sequences.values():
            vocabularies |= fields.vocabularies
        return vocabularies

    def with_vocabularies(self, vocabularies: Mapping[str, Vocabulary]) -> "Encoding":
        """Return a fitted encoding that has these as ``all_vocabularies``."""
        columns = list(self.fitted)
        for place, column in enumerate(columns):
            if column.events is not None:
                in_fields = {name: vocabularies[name] for name in column.events.vocabularies}
                events = dataclasses.replace(column.events, vocabularies=in_fields)
                columns[place] = dataclasses.replace(column, events=events)
        own = {name: vocabularies[name] for name in self.vocabularies}
        return dataclasses.replace(self, codes=tuple(columns), vocabularies=own)

    @functools.cached_property
    def event_shapes(self) -> dict[str, tuple[int, int]]:
        """The shape of a row of each sequence's floats and of its ids, by the model's names."""
        shapes = {}
        for name, fields in self.sequences.items():
            column = self.by_name[name]
            assert column.events is not None
            times = 0 if sequence.age_of(column) is None else 2
            shapes[name] = (column.events.length, 2 * len(fields.numeric) + times + 1)
            if fields.categories:
                shapes[sequence.ids_name(name)] = (column.events.length, len(fields.categories))
        return shapes

    @property
    def event_bytes(self) -> int:
        """At most how many bytes the encoded events of one row take."""
        return 8 * sum(map(math.prod, self.event_shapes.values()))

    @property
    def embedders(self) -> dict[str, Embedder]:
        """The pretrained models that it holds, by their names."""
        columns = self.codes or ()
        return {str(each.codec.model): each.embedder for each in columns if each.embedder}

    def with_embedders(self, embedders: Mapping[str, Embedder]) -> "Encoding":
        """Return a fitted encoding whose columns hold the pretrained models that they name."""
        if not embedders:
            return self
        columns = list(self.fitted)
        for place, column in enumerate(columns):
            if column.codec.model is not None:
                columns[place] = dataclasses.replace(column, embedder=embedders[column.codec.model])
        return dataclasses.replace(self, codes=tuple(columns))

    @functools.cached_property
    def passed(self) -> list[str]:
        """The names of the columns that are passed through."""
        return [column.name for column in self.fitted if column.codec.passes_through]

    @property
    def made(self) -> list[str]:
        """The keys of the dict that ``apply`` returns."""
        return [NUMBERS, CATEGORIES, *self.lists, *self.vectors, *self.event_shapes]

    @functools.cached_property
    def _codecs(self) -> list[tuple[FittedColumn, Codec[Any], Vocabulary | None]]:
        return [(column, column.codec, self._vocabulary_of(column)) for column in self.fitted]

    def check_type(self, name: str, held: pa.DataType) -> None:
        """Raise if a feature column of this type cannot be encoded."""
        if self.codes is None:
            kinds.kind_for(name, held, self.given.get(name), self.for_builtin_model)
        elif name in self.by_name:
            self.by_name[name].check_type(held)

    def apply(self, batch: pa.RecordBatch, unseen: Unseen) -> dict[str, np.ndarray]:
        """Return ``numbers``, ``categories``, the lists and the vectors, for some raw rows."""
        numbers: list[np.ndarray] = []
        ids: list[np.ndarray] = []
        lists: dict[str, np.ndarray] = {}
        vectors: dict[str, np.ndarray] = {}
        events: dict[str, np.ndarray] = {}
        with_values: list[str] = []
        places = {name: place for place, name in enumerate(batch.schema.names)}
        for column, codec, vocabulary in self._codecs:
            name = column.name
            if name not in places:
                raise DataError(f"There is no column {name!r}, which the encoder was fitted on.")
            raw = batch.column(places[name])
            encoded = codec.encode(column, column.checked(raw), vocabulary)
            if encoded.number is not None:
                numbers.append(encoded.number)
            ids += encoded.ids
            if encoded.id_list is not None:
                lists[name] = encoded.id_list
            if encoded.vector is not None:
                vectors[name] = encoded.vector
            if column.events is not None:
                events |= self._events(column, column.checked(raw), unseen)
            is_named = name in lists or name in vectors or name in events
            if is_named and raw.null_count < batch.num_rows:
                with_values.append(name)
            if column.words is not None:
                unseen.add_cut(name, len(raw) - raw.null_count, encoded.cut_rows)
            if vocabulary is not None:
                unseen.add(name, lists[name] if name in lists else ids[-1])
        rows = batch.num_rows
        joined = np.ascontiguousarray(np.array(ids, np.int64).reshape(len(ids), rows).T)
        scaled = self._scaled(numbers, rows)
        unseen.add_rows(rows, [*with_values, *self._with_values(scaled, joined)])
        return {NUMBERS: scaled, CATEGORIES: joined, **lists, **vectors, **events}

    def _events(
        self, column: FittedColumn, array: pa.Array, unseen: Unseen
    ) -> dict[str, np.ndarray]:
        """Return a sequence's floats and ids.

        An event's floats are its fields' ``numbers``, then any age and gap, and last a 1.
        """
        assert column.events is not None
        require_memory(
            len(array) * self.event_bytes,
            f"{len(array):,} rows of column {column.name!r} with {column.events.length:,} events",
            "Encode fewer rows at a time, or give its Sequence a smaller length.",
        )
        sizes, fields = sequence.fitted_fields(column, array)
        in_fields = Unseen()
        made = self.sequences[column.name].apply(fields, in_fields)
        unseen.add_ids_of(in_fields)
        parts = [made[NUMBERS]]
        if (age := sequence.age_of(column)) is not None:
            parts.append(sequence.timing(age, fields.column(age.name), sizes))
        parts.append(np.ones((fields.num_rows, 1)))
        floats = np.concatenate(parts, 1, dtype=np.float32)
        result = {column.name: sequence.padded(floats, sizes, column.events)}
        if made[CATEGORIES].shape[1]:
            ids = sequence.padded(made[CATEGORIES], sizes, column.events)
            result[sequence.ids_name(column.name)] = ids
        return result

    def _with_values(self, numbers: np.ndarray, categories: np.ndarray) -> list[str]:
        """Return the columns behind ``numbers`` and ``categories`` that are not wholly null."""
        flags = numbers[:, len(self.numeric) :]
        numeric = itertools.compress(self.numeric, np.ravel(~flags.all(0)))
        places = itertools.compress(self.categories, np.ravel(categories.any(0)))
        return [column.name for column in numeric] + [column.name for column, _ in places]

    def warn(self, unseen: Unseen) -> None:
        """Warn of each column that was mostly unseen, or wholly null, unlike in training."""
        for column, codec, vocabulary in self._codecs:
            if vocabulary is not None:
                unseen.warn_if_unseen(column.name, vocabulary.rare_share)
            if column.words is not None:
                unseen.warn_if_cut(column.name, column.words.length)
            if column.events is not None:
                for name, known in column.events.vocabularies.items():
                    unseen.warn_if_unseen(name, known.rare_share)
            if not codec.passes_through:
                unseen.warn_if_null(column.name, column.nulls / column.rows)

    def inspect(self, sample: pa.RecordBatch) -> None:
        """Encode a sample of raw rows, and warn about it as ``warn`` does.

        The driver needs this because warnings in Spark's tasks reach only the tasks' logs.
        """
        unseen = Unseen()
        self.apply(sample, unseen)
        self.warn(unseen)

    def rows_by_id(self, column: FittedColumn, size: int) -> np.ndarray:
        """Return how many training rows had each id of a column that has ``size`` of them.

        It is exact for a vocabulary and for hashed text, and otherwise an estimate. Rows of values
        that have no id are not counted, and neither is the padding of a text.
        """
        if column.words is not None:
            return column.words.rows_by_id.astype(np.float64)
        if column.owner is None:
            rows = np.full(size, (column.rows - column.nulls) / (size - 1))
            rows[counts.NULL] = column.nulls
            return rows
        nulls = sum(each.nulls for each, _ in self.categories if each.owner == column.owner)
        return np.concatenate([[nulls, 0.0], self.vocabularies[column.owner].counts])

    @functools.cached_property
    def _scales(self) -> np.ndarray:
        spreads = [column.spread for column in self.fitted if column.spread is not None]
        return np.array(
            [[[each.quartiles[2]] for each in spreads], [[each.scale] for each in spreads]]
        )

    def _scaled(self, columns: list[np.ndarray], rows: int) -> np.ndarray:
        """Return the scaled values, followed by a flag for each that says if it is missing.

        Columns are processed in blocks that fit in the CPU's cache.
        """
        result = np.empty((2, len(columns), rows), np.float32)
        step = _CACHED_VALUES // (rows or 1) + 1
        for block in (slice(start, start + step) for start in range(0, len(columns), step)):
            raw = values.bounded(columns[block])
            result[1, block] = missing = np.isnan(raw)
            result[0, block] = np.where(missing, 0, histogram.scaled(raw, *self._scales[:, block]))
        return np.ascontiguousarray(result.reshape(2 * len(columns), rows).T)

    def to_state(self) -> dict[str, Any]:
        """Return the encoding as plain data."""
        return {
            "version": VERSION,
            "given": {name: kinds.to_state(kind) for name, kind in self.given.items()},
            **dataclasses.asdict(self.limits),
            "columns": None if self.codes is None else list(map(_column_to_state, self.codes)),
            "vocabularies": {name: each.to_state() for name, each in self.vocabularies.items()},
            "labels": list(map(dataclasses.asdict, self.labels)),
            "train_unseen": self.train_unseen,
            "grow": self.grow,
            "for_builtin_model": self.for_builtin_model,
            "embedders": {name: each.to_state() for name, each in self.embedders.items()},
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], embedder: Callable[..., Embedder]) -> "Encoding":
        """Rebuild an encoding from the result of ``to_state``.

        ``embedder`` rebuilds a pretrained model, and takes its state as keywords.
        """
        if state["version"] > VERSION:
            raise CheckpointError(
                f"The encoder has format version {state['version']}, and this orca reads up to "
                f"{VERSION}. Upgrade orca."
            )
        state = upgrade_encoder(state)
        encoding = cls(
            {name: kinds.from_state(kind) for name, kind in state["given"].items()},
            Limits(state["min_count"], state["max_categories"]),
            None if state["columns"] is None else tuple(map(_column_from_state, state["columns"])),
            {name: Vocabulary.from_state(each) for name, each in state["vocabularies"].items()},
            tuple(Label(**each) for each in state["labels"]),
            state["train_unseen"],
            state["grow"],
            state["for_builtin_model"],
        )
        embedders = {name: embedder(**each) for name, each in state["embedders"].items()}
        return encoding.with_embedders(embedders)


def _column_to_state(column: FittedColumn) -> dict[str, Any]:
    state = {
        **vars(column),
        "kind": kinds.to_state(column.kind),
        "type": values.to_state(pa.nulls(0, column.type)),
        "spread": column.spread and dataclasses.asdict(column.spread),
        "seen": column.seen and dataclasses.asdict(column.seen),
        "words": column.words and dataclasses.asdict(column.words),
        "places": column.places and column.places.to_state(),
        "embedder": None,  # Columns may share one, so it is stored apart from them.
    }
    del state["events"]
    if (events := column.events) is not None:
        state["events"] = {
            "length": events.length,
            "fields": list(map(_column_to_state, events.fields)),
            "vocabularies": {name: each.to_state() for name, each in events.vocabularies.items()},
        }
    return state


def _column_from_state(state: dict[str, Any]) -> FittedColumn:
    kind = kinds.from_state(state["kind"])
    held = values.from_state(state["type"]).type
    spread = state["spread"] and Spread(**state["spread"])
    seen = state["seen"] and SeenTimes(**state["seen"])
    counted = state["words"] and FittedWords(**state["words"])
    places = state["places"] and Places.from_state(state["places"])
    rebuilt: dict[str, Any] = {"kind": kind, "type": held}
    rebuilt |= {"spread": spread, "seen": seen, "words": counted, "places": places}
    if events := state.get("events"):
        rebuilt["events"] = FittedEvents(
            events["length"],
            tuple(map(_column_from_state, events["fields"])),
            {name: Vocabulary.from_state(each) for name, each in events["vocabularies"].items()},
        )
    return FittedColumn(**(state | rebuilt))
