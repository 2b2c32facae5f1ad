"""The ``Schema``, which records how columns map to a model's inputs, labels and outputs."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa

from orca._arrow import nested
from orca._arrow.arrays import Shape
from orca._arrow.encoding import values
from orca._arrow.nested import Tree
from orca._arrow.table_stats import Policy

_LABEL_USES = {"index": "to the loss, as classes", "float": "to the loss, as values"}


@dataclass(frozen=True)
class Column:
    """Describes one of the user's columns. Text and rows of varying length have no shape."""

    name: str
    dtype: str
    shape: Shape | None
    nulls: Policy
    # The zone that its timestamps are shown in.
    zone: str | None = None
    # The Arrow type, where the dtype and the shape do not determine it. An exported model needs it.
    type: pa.DataType | None = dataclasses.field(default=None, compare=False)

    def to_state(self) -> dict[str, Any]:
        """Return the column as plain data."""
        state = {key: value for key, value in vars(self).items() if key != "type"}
        if self.type is None:
            return state
        return state | {"type": values.to_state(pa.nulls(0, self.type))}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Column":
        """Rebuild a column from what ``to_state`` returned."""
        kind = values.from_state(state["type"]).type if "type" in state else None
        return cls(**{key: each for key, each in state.items() if key != "type"}, type=kind)


@dataclass(frozen=True)
class Field:
    """Describes one tensor, and the columns that it is made of.

    A field without a dtype is the set of columns that is passed to one of the user's functions.
    """

    columns: tuple[Column, ...]
    dtype: str | None = None
    # The shape of one row.
    shape: Shape | None = None


@dataclass(frozen=True)
class Basis:
    """The conditions under which a ``Side`` was bound. It is valid only while they are the same."""

    # The names as the user nested them, and whether they are those of {"x", "y"} shards.
    columns: Tree
    from_shards: bool
    preprocessed: bool
    float_dtype: str
    # For features, the parameters of ``forward``. For labels, what the loss wants them to be.
    parameters: tuple[str, ...] = ()
    loss: str | None = None
    # Whether an encoder made the features: two by position, and a dict of those by keyword.
    encoded: bool = False

    @property
    def keywords(self) -> list[str]:
        """The keywords by which the user asked to pass these columns to the model."""
        named = isinstance(self.columns, Mapping) and not (self.from_shards or self.encoded)
        return list(self.columns) if named else []


@dataclass(frozen=True)
class Side:
    """Describes the features, the labels or the output, as Fields nested like their tensors.

    Features are a tuple if they are passed by position, and a dict if by keyword.
    """

    tree: Tree
    # None if the side was described from a batch's tensors, and not bound from columns.
    basis: Basis | None = None

    @classmethod
    def seen(cls, batch: Any) -> "Side":
        """Describe the tensors or arrays of one batch."""

        def describe(part: Any) -> Tree:
            if isinstance(part, Mapping):
                return {str(key): describe(each) for key, each in part.items()}
            if nested.is_sequence(part):
                if any(hasattr(leaf, "dtype") for leaf in nested.leaves(part)):
                    return tuple(map(describe, part))
            elif hasattr(part, "dtype") and hasattr(part, "shape"):
                return Field((), str(part.dtype).removeprefix("torch."), tuple(part.shape[1:]))
            return Field((), "object")

        return cls(describe(batch))

    def to_state(self) -> dict[str, Any]:
        """Return the side as plain data: a list of fields, and a tree of indices into it."""
        numbers = itertools.count()
        basis = self.basis and asdict(self.basis)
        if basis and not basis["encoded"]:
            del basis["encoded"]
        return {
            "layout": nested.apply(lambda _: next(numbers), self.tree),
            "fields": [
                {**vars(field), "columns": tuple(each.to_state() for each in field.columns)}
                for field in nested.leaves(self.tree)
            ],
            "basis": basis,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Side":
        """Rebuild a side from what ``to_state`` returned."""
        fields = [
            Field(tuple(map(Column.from_state, saved["columns"])), saved["dtype"], saved["shape"])
            for saved in state["fields"]
        ]
        tree = nested.apply(fields.__getitem__, state["layout"])
        return cls(tree, state["basis"] and Basis(**state["basis"]))


@dataclass(frozen=True)
class Schema:
    """Describes a model's features, labels and outputs, and the columns that they come from.

    ``fit`` settles it, snapshots keep it, and scoring applies it.
    """

    features: Side | None = None
    labels: Side | None = None
    outputs: Side | None = None
    # Whether the loss took the scores of the classes for probabilities, rather than logits.
    probabilities: bool = False
    # What the first batch showed of the loss: the shape of its labels, and its denominator.
    loss: dict[str, Any] | None = None

    @property
    def label_names(self) -> tuple[str, ...]:
        """The names of the target's parts, where each is a column or has a keyword."""
        basis = self.labels and self.labels.basis
        if not basis or basis.from_shards or basis.preprocessed:
            return ()
        return tuple(each if isinstance(each, str) else "" for each in basis.columns)

    @property
    def integer_features(self) -> tuple[str, ...]:
        """The feature columns that arrived as 64-bit integers."""
        fields = nested.leaves(self.features.tree) if self.features else ()
        columns = (column for field in fields for column in field.columns)
        return tuple(column.name for column in columns if column.dtype == "int64")

    def to_state(self) -> dict[str, Any] | None:
        """Return the schema as plain data for a checkpoint, or None if it is empty."""
        known = {name: each for name, each in vars(self).items() if each}
        return {k: v.to_state() if isinstance(v, Side) else v for k, v in known.items()} or None

    @classmethod
    def from_state(cls, state: dict[str, Any] | None) -> "Schema":
        """Rebuild a schema from what ``to_state`` returned."""
        sides = dict(state or {})
        probabilities = sides.pop("probabilities", False)
        loss = sides.pop("loss", None)
        made = {name: Side.from_state(side) for name, side in sides.items()}
        return cls(**made, probabilities=probabilities, loss=loss)

    def describe(self) -> Iterator[dict[str, object]]:
        """Yield a row for each input, label and output."""
        for role, side in (
            ("input", self.features),
            ("label", self.labels),
            ("output", self.outputs),
        ):
            for path, field in nested.paths(side.tree) if side else ():
                name, passed = self._place(role, side.basis if side else None, path)
                nulls = {each.name: _null_action(each.nulls) for each in field.columns}
                alike = len(set(nulls.values())) < 2
                yield {
                    "role": role,
                    "name": name,
                    "columns": [each.name for each in field.columns],
                    "dtype": field.dtype,
                    "shape": field.shape,
                    "nulls": next(iter(nulls.values()), None) if alike else nulls,
                    "passed": passed,
                }

    def _place(self, role: str, basis: Basis | None, path: list[int | str]) -> tuple[str, str]:
        """Return what a field is called, and how it is passed."""
        name = {"input": "input", "label": "target", "output": "prediction"}[role]
        passed = {"input": "as it comes", "output": "from the model"}.get(role, "to the loss")
        if basis is not None and basis.encoded:
            name = str(path[1]) if path[1:] else list(basis.columns)[int(path[0])]
            way = "to the model, by keyword" if path[1:] else "to the model, by position"
            passed = "to preprocess" if basis.preprocessed else way
            path = []
        elif basis is not None and basis.preprocessed:
            passed = "to preprocess" + "_labels" * (role == "label")
        elif basis is not None and basis.keywords:
            name = str(path[0])
            passed = "to the model, by keyword"
            path = []
        elif basis is not None and role == "input":
            taken = self.labels.basis.keywords if self.labels and self.labels.basis else []
            free = [each for each in basis.parameters if each not in taken]
            passed = "to the model, by position"
            if int(path[0]) < len(free):
                name = free[int(path[0])]
                path = path[1:]
        elif basis is not None:
            passed = _LABEL_USES.get(basis.loss or "", passed)
        return name + "".join(f"[{step!r}]" for step in path), passed


def _null_action(policy: Policy) -> str:
    actions: dict[Policy, str] = {"error": "raise", "skip": "skip the row", "keep": "keep"}
    return actions.get(policy, f"fill with {policy!r}")
