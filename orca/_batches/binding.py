"""Decides which tensors a model gets from which columns, and their dtypes: the ``Schema``."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from orca._arrow import arrays, nested
from orca._arrow.arrays import Shape
from orca._arrow.encoding import values
from orca._arrow.encoding.encoding import Encoding
from orca._arrow.encoding.task import Task
from orca._arrow.nested import Tree
from orca._arrow.selection import MARK, Group, Selection, names_in, told_the_answer
from orca._arrow.table_stats import (
    GROUP_IDS,
    POLICIES,
    ColumnStats,
    HandleInvalid,
    TableStats,
    policy_for,
    setting_for,
)
from orca._batches import raw_columns
from orca._batches.calling import Traits
from orca._batches.schema import Basis, Column, Field, Schema, Side
from orca._batches.tensors import TensorPart, torch_dtype
from orca.errors import DataError


@dataclass(frozen=True)
class Rules:
    """What the model, the loss and the user's settings require of the columns."""

    traits: Traits
    # What the loss wants as labels, and the class that it ignores.
    label_kind: str | None
    ignored_class: int
    dtypes: Mapping[str, torch.dtype]
    handle_invalid: HandleInvalid
    preprocess: Callable[[dict[str, Any]], Any] | None
    preprocess_labels: Callable[[dict[str, Any]], Any] | None
    # Whether the features must suit ``forward``. A custom operator may use them as it likes.
    strict: bool
    has_metrics: bool
    encoding: Encoding | None
    task: Task | None
    # The column by whose length rows are grouped into batches.
    by_length: str | None = None
    # Whether the loss is a dict with one loss for each label.
    by_heads: bool = False


def needs_preprocess(kinds: Mapping[str, str], label: bool) -> DataError:
    """Return the error for columns that do not hold numbers, given their types by name."""
    remedy = (
        'For classes pass task="classification", or else pass preprocess_labels'
        if label
        else "Pass encoder=TableEncoder(), or pass preprocess"
    )
    (name, kind), *others = kinds.items()
    more = f" and {len(others) - 20} more" * (len(others) > 20)
    also = f" Nor is {', '.join(repr(n) for n, _ in others[:20])}{more}." * bool(others)
    return DataError(
        f"Column {name!r} is of type {kind}, which is not numeric.{also} {remedy}: a function "
        "that turns a batch's columns into tensors."
    )


def _columns(side: Side | None) -> dict[str, Column]:
    fields = nested.leaves(side.tree) if side else ()
    return {column.name: column for field in fields for column in field.columns}


def _is_reconstructed(column: Column, field: Field, targets: set[str]) -> bool:
    """Whether a label is a whole input of several values, as a language model's tokens are."""
    if field.dtype is None:  # It goes to preprocess, which makes the inputs.
        return column.shape != ()
    return field.shape not in ((), (1,)) and all(each.name in targets for each in field.columns)


class Binding:
    """Matches a table's columns to one model's inputs and labels, using the table's statistics."""

    def __init__(self, rules: Rules, selection: Selection, table_stats: TableStats) -> None:
        self.rules = rules
        self.table_stats = table_stats
        self._weight = selection.weight
        self._is_marked = selection.is_marked
        self._packed = {
            name: (column, index)
            for column, members in selection.packed.items()
            for index, name in enumerate(members)
        }
        structure = json.loads(next(iter(table_stats.structures)) or "null")
        self._from_shards = shards = structure is not None
        named = structure or {"x": selection.features, "y": selection.labels}
        floats = _name(rules.traits.float_dtype)
        parameters = rules.traits.signature.positional
        self._encoded = selection.encoded
        preprocessed = bool(rules.preprocess)
        self._features = Basis(
            named["x"], shards, preprocessed, floats, parameters, encoded=bool(self._encoded)
        )
        self._labels = Basis(
            named.get("y"), shards, bool(rules.preprocess_labels), floats, (), rules.label_kind
        )

    def settle(
        self,
        known: Schema,
        rows: Callable[[], Iterable[pa.RecordBatch]],
        agree: Callable[[bool], bool] = bool,
    ) -> Schema:
        """Return the known schema where these rows fit it, and bind the rest afresh.

        ``rows()`` yields the batches on which values are checked. ``agree`` takes this rank's
        result, and returns whether the check passed on all ranks.
        """

        def settled(side: Side | None, basis: Basis, bind: Callable[[Tree], Tree]) -> Side:
            if basis.preprocessed:
                if basis.encoded:
                    tree = self._bind_encoded(basis.columns, side)
                else:
                    tree = self._raw_field(names_in(basis.columns), side)
                trained = functools.partial(raw_columns.as_trained, _columns(side), rows, agree)
                return Side(nested.apply(trained, tree), basis)
            if side and side.basis == basis and all(map(self._fits, nested.leaves(side.tree))):
                changed = list(filter(self._has_other_dtypes, nested.leaves(side.tree)))
                if not changed or agree(self._values_fit(changed, rows())):
                    return Side(nested.apply(self._with_own_policies, side.tree), basis)
            foreign = {n: kind for n in names_in(basis.columns) if (kind := self._facts(n).foreign)}
            if foreign:
                raise needs_preprocess(foreign, label=basis is self._labels)
            return Side(bind(basis.columns), basis)

        def unrounded(field: Field) -> Field:
            # The loss must see the labels as given, not rounded to a 16-bit model's dtype.
            if field.dtype not in ("bfloat16", "float16") or self.is_asked(field):
                return field
            dtype = getattr(torch, field.dtype)
            parts = self.parts(field)
            exact = not any(part.rounding(batch, dtype)[0] for batch in rows() for part in parts)
            return field if agree(exact) else dataclasses.replace(field, dtype="float32")

        features = settled(known.features, self._features, self._bind_features)
        labels = None
        if self._labels.columns is not None:
            labels = settled(known.labels, self._labels, self._bind_labels)
            labels = Side(nested.apply(unrounded, labels.tree), labels.basis)
            self._check_leak(features, labels)
        return dataclasses.replace(known, features=features, labels=labels)

    def depends_on_values(self, schema: Schema) -> bool:
        """Whether a feature has another dtype than in ``schema``, so that its values must fit."""
        fields = nested.leaves(schema.features.tree) if schema.features else ()
        return any(map(self._has_other_dtypes, fields))

    def _check_leak(self, features: Side, labels: Side) -> None:
        """Raise for a label among the features, unless the model is to reconstruct its input."""
        inputs = set(_columns(features))
        targets = set(_columns(labels))
        if inputs <= targets:
            return
        # The user's own code may take some labels as context only, such as an exposure.
        rules = self.rules
        own_loss = not (rules.label_kind or rules.by_heads)
        if (own_loss or rules.preprocess_labels) and not targets <= inputs:
            return
        for field in nested.leaves(features.tree):
            for column in field.columns:
                if column.name in targets and not _is_reconstructed(column, field, targets):
                    raise DataError(
                        f"{told_the_answer(column.name)} If the model is meant to see it, give "
                        "the features a copy of it under another name."
                    )

    @property
    def weight(self) -> Field | None:
        """The field for the rows' weights. It belongs to one call, so no schema holds it."""
        return self._field(self._weight, "weight") if self._weight else None

    @property
    def marks(self) -> Field | None:
        """The field that is 0 for the rows on which an ensemble's search trains."""
        return self._field(MARK, "weight") if self._is_marked else None

    @property
    def groups(self) -> Field | None:
        """The field for the ids of the rows' groups, if the groups were numbered."""
        known = GROUP_IDS in self.table_stats.columns
        return Field((Column(GROUP_IDS, "int64", (), "error"),), "int64", ()) if known else None

    def parts(self, field: Field) -> list[TensorPart]:
        """Return the parts of the Arrow batches that a field's columns are read from."""
        parts: list[TensorPart] = []
        for column in field.columns:
            source, start = self._packed.get(column.name, (column.name, None))
            facts = self._facts(column.name)
            asked = self._asked(column.name)
            if not facts.shapes and column.shape:  # Nulls alone show no shape.
                facts = dataclasses.replace(facts, shapes={column.shape})
            if field.dtype is None and facts.dtype is not None and raw_columns.is_number(column):
                facts = dataclasses.replace(facts, dtype=np.dtype(column.dtype))
            last = parts[-1] if parts and parts[-1].column == source else None
            if last and last.start is not None and last.asked == asked:
                if start == last.start + len(last.names):
                    last.names.append(column.name)
                    continue
            objects = column.dtype == "object"
            parts.append(
                TensorPart(
                    source, [column.name], facts, start, column.nulls, asked, column.zone, objects
                )
            )
        return parts

    def is_asked(self, field: Field) -> bool:
        """Whether the user chose a field's dtype."""
        return any(self._asked(column.name) is not None for column in field.columns)

    def _raw_field(self, names: list[str], known: Side | None) -> Field:
        """Return the field of columns for a user's function, typed as ``known`` had them."""
        earlier = _columns(known)
        columns = []
        for name in names:
            column = self._column(name)
            facts = self._facts(name)
            before = earlier.get(name, column)
            whole = facts.dtype is not None and facts.dtype.kind in "biu" and column.shape == ()
            if whole and column.nulls == "keep" and (facts.has_null or before.dtype == "object"):
                column = dataclasses.replace(column, dtype="object", type=facts.type)
            columns.append(dataclasses.replace(column, zone=before.zone or column.zone))
        return Field(tuple(columns))

    def _facts(self, name: str) -> ColumnStats:
        return self.table_stats.columns[self._packed[name][0] if name in self._packed else name]

    def _asked(self, name: str) -> torch.dtype | None:
        return setting_for(self.rules.dtypes, name, None)

    def _column(self, name: str) -> Column:
        facts = self._facts(name)
        policy = policy_for(self.rules.handle_invalid, name)
        if isinstance(policy, str | bytes) and policy not in POLICIES and facts.dtype is not None:
            raise ValueError(
                f"handle_invalid gives the numeric column {name!r} {policy!r}. "
                f"Give it a number or one of {POLICIES}."
            )
        if facts.foreign:
            kind = values.plain_type(facts.type)
            return Column(
                name, facts.foreign.partition(", such as")[0], None, policy, facts.zone, kind
            )
        shapes = {()} if name in self._packed else facts.shapes or {()}
        shape = next(iter(shapes)) if len(shapes) == 1 else None
        dtype = "float32" if facts.dtype is None else facts.dtype.name
        kind = facts.type
        # The dtype alone does not describe rows without a fixed shape, decimals or vectors.
        told = shape is not None and (kind is None or pa.types.is_primitive(arrays.leaf_type(kind)))
        if told or kind is None:
            return Column(name, dtype, shape, policy)
        kind = arrays.leaf_type(kind) if name in self._packed else kind
        return Column(name, dtype, shape, policy, type=values.plain_type(kind))

    def _fits(self, field: Field) -> bool:
        for known in field.columns:
            now = self._column(known.name)
            facts = self._facts(known.name)
            if now.shape != known.shape and (facts.shapes or facts.foreign):
                return False
            if self._asked(known.name) not in (None, getattr(torch, str(field.dtype))):
                return False
        # The arrays of shards keep their dtypes, because a model may depend on them.
        return not (self._from_shards and self._has_other_dtypes(field))

    def _has_other_dtypes(self, field: Field) -> bool:
        return any(self._column(each.name).dtype != each.dtype for each in field.columns)

    def _values_fit(self, fields: list[Field], rows: Iterable[pa.RecordBatch]) -> bool:
        wanted = [
            (part, getattr(torch, str(field.dtype)))
            for field in map(self._with_own_policies, fields)
            for part in self.parts(field)
        ]
        try:
            for batch in rows:
                for part, dtype in wanted:
                    part.read(batch, dtype)
        except DataError:
            return False
        return True

    def _with_own_policies(self, field: Field) -> Field:
        columns = (
            dataclasses.replace(each, nulls=policy_for(self.rules.handle_invalid, each.name))
            for each in field.columns
        )
        return dataclasses.replace(field, columns=tuple(columns))

    def _bind_encoded(self, columns: dict[str, str], known: Side | None = None) -> Tree:
        raw = self.rules.preprocess is not None
        (_, numbers), (_, categories), *others = (
            (key, self._raw_field([name], known))
            if raw and name not in self._encoded
            else (key, self._field(name, "feature"))
            for key, name in columns.items()
        )
        traits = self.rules.traits
        keywords = [*list(columns)[2:], *self._labels.keywords]
        signature = traits.signature
        named = [*traits.signature.positional[:2], *keywords]
        takes_two = signature.takes_args or len(signature.positional) > 1
        fits = signature.is_named_by(named) if takes_two else traits.has_table_input
        if self.rules.strict and not (raw or fits):
            raise DataError(
                f"With an encoder the model is called as forward(numbers, categories"
                f"{''.join(f', {each}=...' for each in keywords)}), but its forward takes "
                f"({', '.join(signature.names)}). Change that, begin an nn.Sequential with "
                "TableInput(config['encoder']), or pass preprocess."
            )
        return (numbers, categories, dict(others)) if others else (numbers, categories)

    def _bind_features(self, columns: Tree) -> Tree:
        traits = self.rules.traits
        if columns == []:  # A report converts the labels apart from the features.
            return ()
        if self._encoded:
            return self._bind_encoded(columns)
        if self._from_shards:
            tree = nested.apply(lambda name: self._field(name, "feature"), columns)
            return tuple(tree) if isinstance(tree, list) else (tree,)
        if isinstance(columns, Mapping):
            keys = [*columns, *self._labels.keywords]
            signature = traits.signature
            if self.rules.strict and not signature.is_named_by(keys):
                raise DataError(
                    f"feature_cols names the inputs {keys}, but the model's forward takes "
                    f"{list(signature.names)} and requires {list(signature.required)}."
                )
            return {key: self._field(group, "feature") for key, group in columns.items()}
        first, *others = (self._field(group, "feature") for group in self._arguments(columns))
        if not others and first.shape == () and traits.starts_with_one_feature:
            if getattr(torch, str(first.dtype)).is_floating_point:
                first = dataclasses.replace(first, shape=(1,))
        return (first, *others)

    def _arguments(self, columns: list[Group]) -> list[Group]:
        """Return the positional arguments that a list of columns stands for."""
        signature = self.rules.traits.signature
        count = len(columns)
        required = [name for name in signature.required if name not in self._labels.keywords]
        positional = [name for name in signature.positional if name not in self._labels.keywords]
        fits = len(required) <= count and (signature.takes_args or count <= len(positional))
        flat = names_in(columns) if all(isinstance(each, str) for each in columns) else None
        if flat and count > 1 and len(required) <= 1 and positional:
            if not fits:
                return [[str(each) for each in columns]]
            if self.rules.traits.wrapped:  # The wrapper's own forward takes them one by one.
                return columns
            keywords = dict(zip(positional, flat, strict=False))
            raise DataError(
                f"The model's forward({', '.join(positional[:6])}) could take these columns as one "
                f"input or as {count}. Say which: feature_cols={[flat]} puts them side by side, "
                f"and feature_cols={keywords} passes them one by one."
            )
        if not fits and self.rules.strict:
            raise DataError(
                f"feature_cols gives {count} input(s), but the model's forward takes "
                f"({', '.join(positional)}). An inner list joins columns into one input: "
                '[["a", "b"], "c"].'
            )
        return columns

    def _bind_labels(self, columns: Tree) -> Tree:
        if self._from_shards:
            return nested.apply(lambda name: self._field(name, "label"), columns)
        if isinstance(columns, Mapping):
            return {key: self._field(group, "label") for key, group in columns.items()}
        fields = tuple(self._field(group, "label") for group in columns)
        return fields[0] if len(fields) == 1 else fields

    def _field(self, group: Group, role: str) -> Field:
        columns = tuple(map(self._column, [group] if isinstance(group, str) else group))
        shapes = [self._regular_shape(column, role) for column in columns]
        for column, shape in zip(columns, shapes, strict=True):
            if len(shape) > 1 and not isinstance(group, str):
                raise DataError(
                    f"Column {column.name!r} has shape {shape}, so it cannot go side by "
                    "side with others. Make it an input of its own, or use preprocess."
                )
        width = sum(int(np.prod(shape)) for shape in shapes)
        dtype = _name(self._dtype(columns, width, role))
        return Field(columns, dtype, shapes[0] if isinstance(group, str) else (width,))

    def _regular_shape(self, column: Column, role: str) -> Shape:
        name = column.name
        facts = self._facts(column.name)
        label = role == "label"
        if facts.foreign:
            raise needs_preprocess({name: facts.foreign}, label)
        if column.shape is None:
            lengths = ("x".join(map(str, shape)) or "a scalar" for shape in sorted(facts.shapes))
            raise DataError(
                f"Column {name!r} has rows of different lengths: {' and '.join(lengths)}. Give "
                f"them one length, or pass preprocess{'_labels' * label}: a function that pads a "
                "batch's rows into a tensor."
            )
        if role == "weight" and column.shape != ():
            raise DataError(f"weight_col {name!r} must hold one number a row, not {column.shape}.")
        return column.shape

    def _dtype(self, columns: tuple[Column, ...], width: int, role: str) -> torch.dtype:
        asked = {dtype for each in columns if (dtype := self._asked(each.name)) is not None}
        if len(asked) > 1:
            raise DataError(
                f"dtypes asks for {' and '.join(sorted(map(str, asked)))} in one input, that of "
                f"{columns[0].name!r}. Give its columns one dtype, or make them separate inputs."
            )
        if asked:
            return asked.pop()
        traits = self.rules.traits
        first = np.dtype(columns[0].dtype)
        integers = all(np.dtype(each.dtype).kind in "biu" for each in columns)
        wanted = self.rules.label_kind if role == "label" else None
        if role == "weight":
            return torch.promote_types(traits.float_dtype, torch.float32)
        if wanted == "float":
            return traits.float_dtype
        if wanted == "index" and (integers or width == 1):
            return torch.int64
        if self._from_shards:
            return traits.float_dtype if first == np.float64 else torch_dtype(first)
        whole = integers and (
            role == "label" or traits.has_embedding or columns[0].name in self._encoded
        )
        return torch.int64 if whole else traits.float_dtype


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
