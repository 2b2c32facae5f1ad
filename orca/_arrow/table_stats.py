"""Collects each column's dtype and shape, and applies ``handle_invalid`` to nulls and NaNs."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, vectors
from orca._arrow.selection import Selection, names_in
from orca.errors import DataError

POLICIES = ("error", "skip", "keep")
STRUCTURE_KEY = b"orca.structure"
# The column in which the workers number the values of group_col.
GROUP_IDS = "<group ids>"
# A Policy is one of the POLICIES or a fill value. ``handle_invalid`` may give one per column.
Policy = str | bytes | float
HandleInvalid = str | Mapping[str, Policy]
T = TypeVar("T")


def setting_for(settings: Mapping[str, T], name: str, default: T) -> T:
    """Look a column up in a dict by column. In shards, ``"x"`` also stands for ``"x[0]"``."""
    return settings.get(name, settings.get(name.partition("[")[0], default))


def policy_for(handle_invalid: HandleInvalid, name: str) -> Policy:
    """Return one of the ``POLICIES``, or the fill value, for a column."""
    if isinstance(handle_invalid, Mapping):
        return setting_for(handle_invalid, name, "error")
    return str(handle_invalid)


@dataclass
class ColumnStats:
    """The type, the row shapes and the nulls that have been seen in one column."""

    dtype: np.dtype | None = None
    shapes: set[arrays.Shape] = field(default_factory=set)
    # For a column that is not numeric, its type and an example value, for error messages.
    foreign: str | None = None
    # How many numbers its ML vectors store, or None if it has no vectors.
    stored: int | None = None
    # Whether a row is null, and the zone of its timestamps.
    has_null: bool = False
    zone: str | None = None
    # The Arrow type of the last piece that had one.
    type: pa.DataType | None = None

    @classmethod
    def of(cls, array: pa.Array) -> "ColumnStats":
        """Return the statistics of one piece of a column."""
        dtype = arrays.number_dtype(array.type)
        if dtype is not None:
            ml = vectors.is_ml(array.type)
            stored = int(arrays.lengths(vectors.stored_values(array)).sum()) if ml else None
            nulls = array.null_count > 0
            return cls(dtype, arrays.shapes(array), stored=stored, has_null=nulls, type=array.type)
        if pa.types.is_null(arrays.leaf_type(array.type)):
            return cls(shapes=arrays.shapes(array), has_null=True)
        example = f", such as {arrays.to_objects(array[:1])[0]!r:.60}" if len(array) else ""
        return cls(
            foreign=f"{array.type}{example}", zone=arrays.zone_of(array.type), type=array.type
        )

    def merge(self, other: "ColumnStats") -> None:
        """Merge the statistics of another piece into these."""
        if other.dtype is not None:
            known = other.dtype if self.dtype is None else self.dtype
            self.dtype = np.promote_types(known, other.dtype)
        ordered = sorted(self.shapes | other.shapes)
        self.shapes = set(ordered[:1] + ordered[-1:])
        self.foreign = self.foreign or other.foreign
        if other.zone is not None:  # Of several zones none is taken, as their order would decide.
            self.zone = other.zone if self.zone in (None, other.zone) else "UTC"
        self.has_null |= other.has_null
        self.type = self.type if other.type is None else other.type
        if other.stored is not None:
            self.stored = (self.stored or 0) + other.stored


def _example_fill(kind: pa.DataType) -> Policy | None:
    """Return a value that could stand for null in a column, if its type has one."""
    leaf = arrays.leaf_type(kind)
    if arrays.number_dtype(kind) is not None:
        return 0
    type_name = str(leaf)[:12]
    if "string" in type_name:
        return ""
    if "binary" in type_name:
        return b""
    return None


class TableStats:
    """Collects column statistics batch by batch, and applies ``handle_invalid``.

    The statistics of separate sets of rows can be merged.
    """

    def __init__(
        self,
        selection: Selection,
        handle_invalid: HandleInvalid | Callable[[str, pa.DataType], Policy],
    ) -> None:
        self._packed = selection.packed
        self._labels = names_in(selection.labels)
        self._handle_invalid = handle_invalid
        self.columns: dict[str, ColumnStats] = {}
        # How the columns of {"x", "y"} shards nest, as JSON. Empty for a table.
        self.structures: set[bytes] = set()
        self.invalid: Counter[str] = Counter()
        # For the error, a value that would suit each of those columns.
        self.fills: dict[str, Policy | None] = {}
        self.rows = 0
        self.skipped = 0

    def admit(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, np.ndarray | None]:
        """Record a batch. Return the rows to use, and a mask of them if any were skipped."""
        batch, keep = self.screen(batch)
        if batch.num_rows:
            self.rows += batch.num_rows
            self.structures.add((batch.schema.metadata or {}).get(STRUCTURE_KEY, b""))
            for name, array in zip(batch.schema.names, batch.columns, strict=True):
                facts = ColumnStats.of(array)
                known = self.columns.setdefault(name, facts)
                if known is not facts:
                    known.merge(facts)
        return batch, keep

    def screen(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, np.ndarray | None]:
        """Apply the null policies as ``admit`` does, without recording column statistics."""
        keep = None
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            given = self._handle_invalid
            policy = given(name, array.type) if callable(given) else policy_for(given, name)
            if policy in ("error", "skip") and (bad := arrays.invalid_rows(array)) is not None:
                if policy == "skip":
                    keep = ~bad if keep is None else keep & ~bad
                else:
                    self._count_invalid(name, array, bad)
        if keep is not None:
            self.skipped += int((~keep).sum())
            batch = batch.filter(pa.array(keep))
        return batch, keep

    def _count_invalid(self, name: str, array: pa.Array, bad: np.ndarray) -> None:
        if members := self._packed.get(name):
            counts = np.isnan(arrays.to_dense(array, (len(members),))).sum(axis=0)
            self.invalid.update({m: int(n) for m, n in zip(members, counts, strict=True) if n})
        else:
            self.invalid[name] += int(bad.sum())
            # A value in the place of a missing label would be learnt as if it were true.
            self.fills[name] = None if name in self._labels else _example_fill(array.type)

    def findings(self) -> "TableStats":
        """Return a copy for merging that is small to send, as it omits the policy function."""
        found = copy.copy(self)
        found._handle_invalid = "error"  # noqa: SLF001
        return found

    def merge(self, other: "TableStats") -> None:
        """Merge the statistics of other rows into these."""
        for name, facts in other.columns.items():
            self.columns.setdefault(name, ColumnStats()).merge(facts)
        self.structures |= other.structures
        self.invalid.update(other.invalid)
        self.fills |= other.fills
        self.rows += other.rows
        self.skipped += other.skipped

    def check_nulls(self, complete: bool = True) -> None:
        """Raise for nulls under the "error" policy, with a row count if ``complete``."""
        if self.invalid:
            (name, count), *others = self.invalid.items()
            rows = f" in {count:,} row{'s' * (count > 1)}" * complete
            also = f" So has {', '.join(repr(n) for n, _ in others[:5])}." if others else ""
            fill = self.fills.get(name, 0)
            filling = "" if fill is None else f" or handle_invalid={{{name!r}: {fill!r}}}"
            raise DataError(
                f"Column {name!r} has a null or NaN{rows}.{also} "
                f'Fill them in, or pass handle_invalid="skip"{filling}.'
            )

    def check(self, complete: bool = True) -> None:
        """Raise for nulls under the "error" policy, and for shards that differ in structure."""
        self.check_nulls(complete)
        if len(self.structures) > 1:
            first, second = (each.decode() or "a table" for each in sorted(self.structures)[:2])
            raise DataError(
                f"The shards differ in structure: {first} and {second}. "
                "Give every shard the same keys and nesting."
            )
