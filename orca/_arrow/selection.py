"""Describes the columns that a call uses, and finds them by name in a table."""

import json
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import pyarrow as pa

from orca._arrow import arrays, nested, stored_index
from orca._runtime.arguments import suggest
from orca.errors import DataError

Kind = TypeVar("Kind")
Group = str | list[str]
Columns = list[Group] | dict[str, Group]
# Lists the columns that were categories in pandas or Arrow, and now are plain values.
CATEGORIES_KEY = b"orca.categories"
# The column that marks the rows on which an ensemble chooses its members.
MARK = "<marked>"


@dataclass(frozen=True)
class Selection:
    """The feature, label, weight, group and time columns, named as the user named them."""

    features: Columns | None = None
    labels: Columns | None = None
    weight: str | None = None
    # Whether the names come from the last fit. Data with its own x and y may then ignore them.
    inherited: bool = False
    # Scalar columns that are packed into one array column: maps its name to their names.
    packed: dict[str, list[str]] = field(default_factory=dict)
    # Whether the features are all the columns that have no other role.
    rest: bool = False
    # The columns that an encoder made.
    encoded: tuple[str, ...] = ()
    # Whether it is a mistake for a label to be a feature too.
    apart: bool = False
    group: str | None = None
    # The columns declared to the encoder. With ``rest`` they are features even if they are an
    # index.
    described: tuple[str, ...] = ()
    # The columns that the model knows as integers. A pandas period there stays its ordinal.
    ordinals: tuple[str, ...] = ()
    # The names of the values inside a column, in the order of training: those of an assembled ML
    # vector, or the columns of a pandas frame that is a shard's x or y.
    slots: dict[str, list[str]] = field(default_factory=dict)
    # The column by which the rows are cut in time. Once they are cut, it is None.
    time: str | None = None
    # The column whose values a report measures apart.
    segment: str | None = None
    # Whether the workers have added the column MARK.
    is_marked: bool = False

    @property
    def extra_columns(self) -> list[str]:
        """The columns, such as the weights, that stay with the rows but need not be inputs."""
        mark = MARK if self.is_marked else None
        return names_in([self.weight, self.group, self.time, self.segment, mark])

    @property
    def names(self) -> list[str]:
        """The names of all selected columns, in order and without duplicates."""
        return names_in([self.features, self.labels, self.extra_columns])

    def uses(self, name: str) -> bool:
        """Whether a delivered column is selected, also where only shards name the features."""
        if self.features is None and (self.rest or name in ("x", "y")):
            return True
        return name in self.names

    def completed(self, find: "Finder[Any]") -> "Selection":
        """Check the selection against a table, and fill in the features if ``rest`` is set."""
        self._check_labels(find)
        if not self.rest or self.features is not None:
            return self
        names = [name for name, _ in find.fields]
        taken = {names[find(name)[0]] for name in replace(self, time=None).names}
        # Row numbers often follow the label, as when the positives were appended to the negatives.
        index = stored_index.by_name(names)
        if find.schema is not None:
            index |= stored_index.by_metadata(find.schema)
        taken |= index.difference(self.described)
        return replace(self, features=[name for name in names if name not in taken])

    def _check_labels(self, find: "Finder[Any]") -> None:
        """Raise if a label is also a feature, where the names alone show it to be a mistake.

        A name that is spelled identically in both may be an autoencoder's, so the Binding decides.
        """
        spellings = set(names_in(self.labels))
        if not spellings:
            return
        labels = {tuple(find(name)) for name in spellings}
        features = names_in(self.features)
        shared = [name for name in features if tuple(find(name)) in labels]
        for name in shared:
            if self.apart or (name not in spellings and shared != features):
                raise DataError(told_the_answer(name))


def told_the_answer(name: str) -> str:
    """Return the message for a label that is a feature too."""
    return (
        f"Column {name!r} is both a feature and a label, so the model would be told the answer. "
        "Leave it out of the features."
    )


def names_in(columns: nested.Tree) -> list[str]:
    """Return each name in a nested choice of columns once, in order."""
    return list(dict.fromkeys(name for name in nested.leaves(columns) if name is not None))


def is_name(value: object) -> bool:
    """Whether a value can name a column. pandas also has whole numbers, which go by their text."""
    return isinstance(value, str | numbers.Integral) and not isinstance(value, bool)


def parse_columns(argument: str, value: Any) -> Columns | None:
    """Check ``feature_cols`` or ``label_cols`` and return it as plain lists and dicts."""

    def parse(item: Any, depth: int) -> Any:
        if is_name(item):
            return str(item)
        if depth < 2 and hasattr(item, "__len__") and not isinstance(item, Mapping | set | bytes):
            if not len(item):
                raise ValueError(f"{argument} holds an empty list. Name at least one column.")
            return [parse(each, depth + 1) for each in item]
        raise TypeError(
            f'{argument} takes column names, as "a", ["a", "b"], [["a", "b"], "c"] or '
            f'{{"keyword": "a"}}, but holds {item!r}.'
        )

    if value is None:
        return None
    if isinstance(value, Mapping) and value:
        return {str(key): parse(group, 1) for key, group in value.items()}
    columns: Columns = parse([value] if is_name(value) else value, 0)
    return columns


class Finder(Generic[Kind]):
    """Looks up columns by name among ``(name, type)`` pairs, in constant time.

    A column with exactly that name wins. Otherwise dots step into structs and backticks quote, as
    in Spark.
    """

    def __init__(
        self,
        fields: Sequence[tuple[str, Kind]],
        children: Callable[[Kind], Sequence[tuple[str, Kind]]] = lambda kind: [],
        case_sensitive: bool = False,
        schema: pa.Schema | None = None,
    ) -> None:
        self.schema = schema
        self.fields = fields
        self._children = children
        self._case_sensitive = case_sensitive
        self._exact: dict[str, list[int]] = {}
        self._folded: dict[str, list[int]] = {}
        self._inner: dict[int, Finder[Kind]] = {}
        for position, (name, _) in enumerate(fields):
            self._exact.setdefault(name, []).append(position)
            if not case_sensitive:
                self._folded.setdefault(name.lower(), []).append(position)

    def __call__(self, name: str) -> list[int]:
        """Return a column's position at each struct level."""
        quoted = re.findall(r"`((?:[^`]|``)*)`|([^.]+)", name)
        parts = [bare or inside.replace("``", "`") for inside, bare in quoted]
        if path := self.follow([name], name) or self.follow(parts, name):
            return path
        known = [top for top, _ in self.fields]
        for top, kind in self.fields if "." in name else ():
            known += [f"{top}.{child}" for child, _ in self._children(kind)]
        raise DataError(f"There is no column {name!r}. {suggest(name, known)}")

    def follow(self, parts: list[str], name: str) -> list[int] | None:
        """Return the positions that the parts of a name lead through, if they all exist."""
        if not parts or not (
            found := self._exact.get(parts[0], self._folded.get(parts[0].lower()))
        ):
            return None
        if len(found) > 1:
            raise DataError(
                f"Column {name!r} is ambiguous: {len(found)} columns have that name. "
                "Rename or drop all but one."
            )
        position = found[0]
        if len(parts) == 1:
            return [position]
        if position not in self._inner:
            inner = self._children(self.fields[position][1])
            self._inner[position] = Finder(inner, self._children, self._case_sensitive)
        rest = self._inner[position].follow(parts[1:], name)
        return rest and [position, *rest]


def arrow_fields(kind: pa.Schema | pa.DataType) -> list[tuple[str, pa.DataType]]:
    """Return the ``(name, type)`` pairs of an Arrow schema or struct; none for other types."""
    nests = isinstance(kind, pa.Schema) or pa.types.is_struct(kind)
    return [(each.name, each.type) for each in kind] if nests else []


def finder_for(schema: pa.Schema) -> Finder[pa.DataType]:
    """Return a Finder for the columns of an Arrow schema."""
    return Finder(arrow_fields(schema), arrow_fields, schema=schema)


def select(batch: pa.RecordBatch, selection: Selection) -> pa.RecordBatch:
    """Return the selected columns of a batch, under the names that the user gave them."""
    find = finder_for(batch.schema)
    names = selection.completed(find).names
    columns = []
    categories = []
    for name in names:
        top, *steps = find(name)
        column = batch.column(top)
        for step in steps:
            column = column.flatten()[step]
        if pa.types.is_dictionary(column.type):
            categories.append(name)
        if name in selection.ordinals and isinstance(column, pa.ExtensionArray):
            if column.type.extension_name == "pandas.period":
                column = column.storage
        columns.append(arrays.whole(column))
    return with_categories(pa.RecordBatch.from_arrays(columns, names), categories)


def with_categories(batch: pa.RecordBatch, names: list[str]) -> pa.RecordBatch:
    """Return the batch with metadata that marks these columns as categorical."""
    if not names:
        return batch
    return batch.replace_schema_metadata({CATEGORIES_KEY: json.dumps(names)})
