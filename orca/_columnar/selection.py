"""Which columns a call uses, and how their names are found in a table."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pyarrow as pa

from orca._arguments import suggest
from orca._columnar import arrays, nested
from orca.errors import DataError

Kind = TypeVar("Kind")
Group = str | list[str]
Columns = list[Group] | dict[str, Group]


@dataclass(frozen=True)
class Selection:
    """The feature, label and weight columns, named as the user named them."""

    features: Columns | None = None
    labels: Columns | None = None
    weight: str | None = None
    # Taken over from the last fit, so data that brings its own x and y may ignore it.
    inherited: bool = False
    # Scalar columns that travel side by side as one array column: its name to theirs.
    packed: dict[str, list[str]] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """Each column once, in order."""
        return names_in([self.features, self.labels, self.weight])


def names_in(columns: nested.Tree) -> list[str]:
    """Return each name in a nested choice of columns once, in order."""
    return list(dict.fromkeys(name for name in nested.leaves(columns) if name is not None))


def parse_columns(argument: str, value: Any) -> Columns | None:
    """Check ``feature_cols`` or ``label_cols`` and return it as plain lists and dicts."""

    def parse(item: Any, depth: int) -> Any:
        if isinstance(item, str):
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
    columns: Columns = parse([value] if isinstance(value, str) else value, 0)
    return columns


def resolve(
    name: str,
    fields: Sequence[tuple[str, Kind]],
    children: Callable[[Kind], Sequence[tuple[str, Kind]]],
    case_sensitive: bool = False,
) -> list[int]:
    """Find a column among ``(name, type)`` pairs, and return its position at each struct level.

    A column that is called exactly ``name`` wins. Otherwise dots step into structs, and
    backticks quote, as in Spark.
    """

    def find(part: str, among: Sequence[tuple[str, Kind]]) -> int | None:
        found = [i for i, (each, _) in enumerate(among) if each == part]
        if not found and not case_sensitive:
            found = [i for i, (each, _) in enumerate(among) if each.lower() == part.lower()]
        if len(found) > 1:
            raise DataError(
                f"Column {name!r} is ambiguous: {len(found)} columns have that name. "
                "Rename or drop all but one."
            )
        return found[0] if found else None

    if (position := find(name, fields)) is not None:
        return [position]
    path: list[int] = []
    level = fields
    for quoted, bare in re.findall(r"`((?:[^`]|``)*)`|([^.]+)", name):
        if (position := find(bare or quoted.replace("``", "`"), level)) is None:
            break
        path.append(position)
        level = children(level[position][1])
    else:
        if path:
            return path
    inner = [f"{top}.{child}" for top, kind in fields for child, _ in children(kind)]
    known = [top for top, _ in fields] + (inner if "." in name else [])
    raise DataError(f"There is no column {name!r}. {suggest(name, known)}")


def arrow_fields(kind: pa.Schema | pa.DataType) -> list[tuple[str, pa.DataType]]:
    """Return the ``(name, type)`` pairs of an Arrow schema or struct; none for other types."""
    nests = isinstance(kind, pa.Schema) or pa.types.is_struct(kind)
    return [(each.name, each.type) for each in kind] if nests else []


def select(batch: pa.RecordBatch, names: list[str]) -> pa.RecordBatch:
    """Return the named columns of a batch, under those names."""
    fields = arrow_fields(batch.schema)
    columns = []
    for name in names:
        top, *steps = resolve(name, fields, arrow_fields)
        column = batch.column(top)
        for step in steps:
            column = column.flatten()[step]
        columns.append(arrays.whole(column))
    return pa.RecordBatch.from_arrays(columns, names)
