"""Converts rows as a web service receives them to an Arrow batch with the types of training."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from orca._arrow import nested, shards
from orca._arrow.arrays import leaf_type
from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.kinds.base import FittedColumn
from orca._arrow.selection import Columns, Finder, Selection, names_in, select
from orca._arrow.table_stats import STRUCTURE_KEY
from orca._batches.schema import Column, Field, Side
from orca._serving.conforming import Expected
from orca.errors import DataError


@dataclass(frozen=True)
class ServingRequest:
    """Describes the raw columns that a model takes, and builds Arrow batches of them."""

    # Keyed by the internal column name. For a model trained on ``{"x": ...}`` shards, that may
    # differ from the key in a request.
    columns: dict[str, Expected]
    selection: Selection
    metadata: dict[bytes, str] | None = None

    @classmethod
    def of(
        cls, side: Side | None, encoding: Encoding | None, named: Columns | None
    ) -> "ServingRequest":
        """Take the columns from the encoder, or else from the schema's features.

        Without either, the ``named`` columns are used, and their types stay unknown.
        """
        if encoding is not None:
            columns = {fitted.name: _of_fitted(fitted) for fitted in encoding.fitted}
            return cls(columns, Selection(list(encoding.names)))
        if side is not None and side.basis is not None and not side.basis.from_shards:
            fields = nested.leaves(side.tree)
            columns = {c.name: _of_column(c, f, c.name) for f in fields for c in f.columns}
            return cls(columns, Selection(side.basis.columns))
        if side is not None:
            return cls._of_arrays(side)
        return cls({name: Expected(name) for name in names_in(named)}, Selection(named))

    @classmethod
    def _of_arrays(cls, side: Side) -> "ServingRequest":
        """Describe the inputs of a model that was trained on shards or with a data creator.

        A request calls them ``"x"``, ``"x[0]"`` and so on, or uses the keys of the input dict.
        """
        if side.basis is not None:
            structure = side.basis.columns
            found = {c.name: (c, f) for f in nested.leaves(side.tree) for c in f.columns}
        else:
            tree = side.tree[0] if len(side.tree) == 1 else side.tree
            found = {}
            for path, field in nested.paths(tree):
                name = "x" + "".join(f"[{step!r}]" for step in path)
                dtype = str(field.dtype).replace("bfloat16", "float32")
                found[name] = Column(name, dtype, field.shape, "error"), field
            names = iter(found)
            structure = nested.apply(lambda _: next(names), tree)
        columns = {}
        for path, name in nested.paths(structure):
            key = str(path[0]) if len(path) == 1 and isinstance(path[0], str) else name
            columns[name] = _of_column(found[name][0], Field(()), key)
        return cls(columns, Selection(), {STRUCTURE_KEY: json.dumps({"x": structure})})

    @property
    def keys(self) -> list[str]:
        """The names of the columns as they appear in a request."""
        return [each.name for each in self.columns.values()]

    def batch(self, rows: Any) -> pa.RecordBatch:
        """Convert a list of dicts, a pandas frame or an Arrow table to the types of training."""
        expected = self.columns.values()
        if isinstance(rows, pa.Table):
            whole = [each.combine_chunks() for each in rows.columns]
            rows = pa.RecordBatch.from_arrays(whole, rows.column_names)
        if isinstance(rows, pa.RecordBatch):
            found = select(rows, Selection(list(self.keys))).columns
            arrays = [each.conformed(array) for each, array in zip(expected, found, strict=True)]
        elif shards.is_frame(rows):
            arrays = [each.of_series(_series(rows, each.name)) for each in expected]
        elif isinstance(rows, Sequence) and all(isinstance(row, Mapping) for row in rows):
            arrays = [each.of_cells([_cell(row, each.name) for row in rows]) for each in expected]
        else:
            raise TypeError(
                "The rows must be a dict, a list of dicts, a pandas frame or an Arrow table, not "
                f"{rows!r:.60}."
            )
        return pa.RecordBatch.from_arrays(arrays, list(self.columns), metadata=self.metadata)

    def made_up(self, rows: int, encoding: Encoding | None) -> pa.RecordBatch | None:
        """Return fixed synthetic rows to test the model on, or None if a type prevents it."""
        random = np.random.default_rng(0)
        arrays = []
        for name, expected in self.columns.items():
            if expected.type is None and encoding is not None:  # It had only nulls in training.
                arrays.append(pa.nulls(rows))
                continue
            if expected.type is None:
                return None
            known = _known(encoding, encoding.by_name[name]) if encoding else []
            try:
                arrays.append(expected.made_up(rows, known, random))
            except (pa.ArrowException, TypeError, ValueError):
                return None  # No number can be cast to that type.
        return pa.RecordBatch.from_arrays(arrays, list(self.columns), metadata=self.metadata)


def _known(encoding: Encoding, fitted: FittedColumn) -> list[Any]:
    if fitted.events is not None:
        return [_known(encoding.sequences[fitted.name], each) for each in fitted.events.fields]
    if fitted.owner is not None:
        return list(encoding.vocabularies[fitted.owner].values[:100].to_pylist())
    numeric = fitted.codec.gives_number and pa.types.is_floating(fitted.type)
    return fitted.spread.quartiles if numeric and fitted.spread else []


def _of_fitted(fitted: FittedColumn) -> Expected:
    # The encoder has its own way from a float32 to the float64 that it has an id for.
    floats = pa.types.is_floating(leaf_type(fitted.type)) or fitted.places is not None
    codec = fitted.codec
    return Expected(
        fitted.name,
        None if fitted.nulls == fitted.rows else fitted.type,
        fitted.shape,
        as_float=codec.reads_text_as == "numbers" or (floats and not codec.passes_through),
        zone=codec.zone,
        parsed=codec.reads_text_as is not None,
        fields=tuple(map(_of_fitted, fitted.events.fields)) if fitted.events else (),
    )


def _of_column(column: Column, field: Field, key: str) -> Expected:
    kind = column.type
    if kind is None and column.shape is not None and column.dtype != "object":
        kind = pa.from_numpy_dtype(np.dtype(column.dtype))
        for _ in column.shape:
            kind = pa.list_(kind)
    as_float = "float" in str(field.dtype)
    joined = bool(field.dtype) and len(field.columns) > 1
    return Expected(key, kind, column.shape, as_float, column.zone, side_by_side=joined)


def _inside(value: Any) -> list[tuple[str, Any]]:
    return [(str(k), each) for k, each in value.items()] if isinstance(value, Mapping) else []


def _cell(row: Mapping[Any, Any], name: str) -> Any:
    if name in row:
        return row[name]
    value: Any = row
    try:
        path = Finder(_inside(row), _inside)(name)
    except DataError as error:
        steps = name.split(".")
        for step in steps[:-1]:  # A null struct has null fields.
            value = value.get(step, {}) if isinstance(value, Mapping) else {}
            if value is None:
                return None
        raise DataError(f"{error} Every row needs it; give None for a missing value.") from None
    for place in path:
        value = _inside(value)[place][1]
    return value


def _series(frame: Any, name: str) -> Any:
    """Return a column, or a list of the cells that a dotted name reaches."""
    find = Finder([(str(key), None) for key in frame.columns])
    path = find.follow([name], name)
    if path:
        return frame.iloc[:, path[0]]
    top = name.partition(".")[0]
    cells = frame.iloc[:, find(top if find.follow([top], name) else name)[0]]
    return [_cell({top: cell if cell == cell else None}, name) for cell in cells]
