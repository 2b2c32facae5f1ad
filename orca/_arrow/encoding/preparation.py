"""Prepares raw rows for binding to a Schema: encodes the features and numbers the classes."""

import dataclasses
import functools
import json
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from orca._arrow import arrays
from orca._arrow.encoding import kinds, values
from orca._arrow.encoding.encoding import CATEGORIES, NUMBERS, Encoding
from orca._arrow.encoding.kinds.base import codec_of
from orca._arrow.encoding.task import Task
from orca._arrow.encoding.unseen import Unseen
from orca._arrow.selection import Selection, names_in
from orca._arrow.table_stats import (
    POLICIES,
    STRUCTURE_KEY,
    HandleInvalid,
    Policy,
    TableStats,
    policy_for,
)
from orca.errors import DataError


def encoded_name(name: str) -> str:
    """Return the column name for one of the encoder's results, set apart from the user's names."""
    return f"<{name}>"


class Preparation:
    """Applies the encoder and the class indices to the raw rows of one call.

    Without an encoder or classes it changes nothing, and ``acts`` is False.
    """

    def __init__(
        self,
        encoding: Encoding | None,
        task: Task | None,
        selection: Selection,
        handle_invalid: HandleInvalid,
    ) -> None:
        self._encoding = encoding
        self._selection = selection
        self._given = handle_invalid
        self._task = task if task is not None and task.classifies else None
        self._labels = names_in(selection.labels)
        self.acts = encoding is not None or self._task is not None
        self.unseen = Unseen()
        self._fitted_policies: dict[str, Policy] = {}

    def table_stats(self) -> TableStats:
        """Return a new TableStats that applies the null policies of the raw rows."""
        return TableStats(self._selection, self._raw_policy if self.acts else self._given)

    def _raw_policy(self, name: str, held: pa.DataType) -> Policy:
        """Return a raw column's null policy. By default the encoder handles nulls itself."""
        if self._encoding is None or self._encoding.codes is None:
            return self._find_policy(name, held)
        if name not in self._fitted_policies:  # Once fitted, it does not depend on the type.
            self._fitted_policies[name] = self._find_policy(name, held)
        return self._fitted_policies[name]

    def _find_policy(self, name: str, held: pa.DataType) -> Policy:
        policy = policy_for(self._given, name)
        if self._is_class(name):
            return "error" if policy == "keep" else policy
        named = isinstance(self._given, Mapping) and name in self._given
        return "keep" if self._is_encoded(name, held) and not named else policy

    def _is_class(self, name: str) -> bool:
        return self._task is not None and name in (self._labels or ["y"] * self._has_x_and_y)

    @property
    def _has_x_and_y(self) -> bool:
        selection = self._selection
        return self._encoding is None and (selection.features is None or selection.inherited)

    def _is_encoded(self, name: str, held: pa.DataType) -> bool:
        encoding = self._encoding
        if encoding is None or name in self._labels or name == self._selection.weight:
            return False
        if name == self._selection.group and name not in names_in(self._selection.features):
            return False
        if encoding.codes is None:
            kind = kinds.kind_for(name, held, encoding.given.get(name), encoding.for_builtin_model)
            return not codec_of(kind).passes_through
        return name not in encoding.passed

    def label_in(self, nesting: bytes) -> str | None:
        """Return the name of the column of classes, given how the columns of shards nest."""
        structure = json.loads(nesting or b"null")
        if self._task is None or not structure:
            return next(iter(self._labels), None) if self._task else None
        if not isinstance(structure.get("y", ""), str):
            raise DataError('task="classification" needs one array of labels as the shards\' y.')
        return structure.get("y")

    def filled(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return raw rows with ``handle_invalid``'s fill values in the columns to be encoded."""
        label = self.label_in(_nesting(batch))
        # The shards' y may be a column vector.
        is_vector = label and _nesting(batch) and arrays.shapes(_by_name(batch)[label]) == {(1,)}
        if not is_vector and not isinstance(self._given, Mapping):
            return batch
        columns = _by_name(batch)
        if label and is_vector:
            columns[label] = columns[label].flatten()
        for name, array in columns.items():
            fill = policy_for(self._given, name)
            if fill not in POLICIES and (name == label or self._is_encoded(name, array.type)):
                columns[name] = values.filled(name, array, fill)
        return _like(batch, columns)

    @functools.cached_property
    def selection(self) -> Selection:
        """The columns of the prepared rows."""
        if self._encoding is None:
            return self._selection
        features = {name: encoded_name(name) for name in (NUMBERS, CATEGORIES)}
        for code in self._encoding.others:
            passed = code.codec.passes_through
            features[code.name] = code.name if passed else encoded_name(code.name)
        features |= {name: encoded_name(name) for name in self._encoding.event_shapes}
        encoded = tuple(column for name, column in features.items() if column != name)
        return dataclasses.replace(self._selection, features=dict(features), encoded=encoded)

    @property
    def handle_invalid(self) -> HandleInvalid:
        """The null policies that apply to the prepared rows."""
        if not isinstance(self._given, Mapping):
            return self._given
        return {name: each for name, each in self._given.items() if not self._is_class(name)}

    def apply(self, raw: pa.RecordBatch) -> pa.RecordBatch:
        """Encode raw rows that have passed the null checks of ``table_stats``."""
        raw = self.filled(raw)
        columns = _by_name(raw)
        if self._encoding is not None:
            made = self._encoding.apply(raw, self.unseen)
            for name, each in made.items():  # Ids are held narrow, and widened batch by batch.
                narrow = each.astype(np.int32) if each.dtype.kind == "i" else each
                columns[encoded_name(name)] = arrays.from_numpy(narrow)
            columns = {name: columns[name] for name in self.selection.names}
        if self._task is not None and (label := self.label_in(_nesting(raw))):
            columns[label] = self._task.indices(label, columns[label])
        return _like(raw, columns)

    @property
    def added_bytes(self) -> int:
        """The size of a prepared row's vectors, texts and events. A raw row may be far smaller."""
        if self._encoding is None:
            return 0
        lengths = [column.words.length for column in self._encoding.fitted if column.words]
        values_a_row = sum(self._encoding.vectors.values()) + sum(lengths)
        return 4 * values_a_row + self._encoding.event_bytes

    @property
    def scaled_labels(self) -> list[str]:
        """The label columns whose scale a model on encoded rows may want to know."""
        if self._encoding is None or self._task is not None:
            return []
        return self._labels

    def warn(self, unseen: Unseen) -> None:
        """Warn of the columns that are mostly unseen or wholly null."""
        if self._encoding is not None:
            self._encoding.warn(unseen)


def _nesting(batch: pa.RecordBatch) -> bytes:
    return bytes((batch.schema.metadata or {}).get(STRUCTURE_KEY, b""))


def _by_name(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    return dict(zip(batch.schema.names, batch.columns, strict=True))


def _like(batch: pa.RecordBatch, columns: dict[str, pa.Array]) -> pa.RecordBatch:
    return pa.record_batch(list(columns.values()), list(columns), metadata=batch.schema.metadata)
