"""Converts Arrow rows to batches. Training, evaluation and prediction all use this code."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from orca._arrow import nested
from orca._arrow.encoding.encoding import CATEGORIES, NUMBERS
from orca._arrow.encoding.histogram import Histogram
from orca._batches import masking
from orca._batches.binding import Binding
from orca._batches.calling import Keywords
from orca._batches.masking import Draw, Mask, MaskedTensor
from orca._batches.raw_columns import HeldColumns
from orca._batches.schema import Field, Schema
from orca._batches.tensors import HeldTensor, TensorPart, TensorPlan
from orca._runtime.arguments import suggest
from orca._runtime.log import warn
from orca.errors import DataError

MAX_BATCH_BYTES = 8 << 30
# Rows for many batches are gathered at once, up to what the processor's cache holds.
_SLAB_BYTES = 1 << 19
# Converted rows, with one entry for each field.
Held = list[HeldTensor | HeldColumns | MaskedTensor]
# Rounding errors as a share of the labels' spread: the first shows in a metric, and the second
# harms training.
_NOTICEABLE = 1e-5
_HARMFUL = 1e-2


class BatchExtras(NamedTuple):
    """Data that accompanies a batch but is not part of it, such as the rows' weights."""

    weights: torch.Tensor | None
    # The original float64 values of labels that the batch holds in a narrower dtype, and whether
    # the rounding is noticeable.
    given: tuple[torch.Tensor, ...]
    rounded: bool
    groups: torch.Tensor | None = None
    marks: torch.Tensor | None = None


def require_digits(name: str, labels: Histogram) -> None:
    """Raise if float32 rounds a column's labels by much of their spread."""
    values = torch.from_numpy(labels.low)
    change = float((values.float() - values).abs().max())
    if math.inf > change > _HARMFUL * labels.spread().deviation > 0:
        raise DataError(_rounded(name))


def _rounded(name: str) -> str:
    return (
        f"The loss gets the labels of {name!r} as float32, which rounds them by much of their "
        "spread. Subtract their mean, or pass dtypes with torch.float64 or torch.int64 for them."
    )


class Converter:
    """Converts a table's Arrow rows to tensors as a ``Schema`` says, and cuts them into batches."""

    def __init__(self, schema: Schema, binding: Binding, batch_size: int, role: str) -> None:
        """``role`` is ``"train"``, ``"validation"`` or ``"predict"``."""
        assert schema.features is not None
        self._binding = binding
        self._rules = binding.rules
        self._labelled = role != "predict"
        self._features = schema.features.tree
        self._encoded = schema.features.basis is not None and schema.features.basis.encoded
        self._labels = schema.labels.tree if schema.labels else None
        self._keywords = (
            schema.labels.basis.keywords if schema.labels and schema.labels.basis else []
        )
        self._weight = binding.weight
        self._groups = binding.groups
        self._narrowed = list(filter(self._is_narrowed, nested.leaves(self._labels or ())))
        self._trains = role == "train"
        self._masks: dict[str, list[Mask]] = {}
        if self._trains and self._encoded and self._rules.encoding is not None:
            self._masks = masking.masks_for(self._rules.encoding)
        self._rounded: bool | None = None
        self.by_length = self._rules.by_length
        measured = self._narrowed if role == "validation" and self._rules.has_metrics else []
        self._given = tuple(dataclasses.replace(field, dtype="float64") for field in measured)
        extras = [self._weight, self._given, self._groups, binding.marks]
        self._has_extras = any(extras)
        self._tree = [self._features, self._labels, *extras]
        self._fields: list[Field] = list(filter(None, nested.leaves(self._tree)))
        self._plans = [
            TensorPlan(binding.parts(field), getattr(torch, field.dtype), field.shape or ())
            for field in self._fields
            if field.dtype is not None
        ]
        self._row_bytes = sum(plan.width * plan.dtype.itemsize for plan in self._plans)
        # The usual batch: plain tensors, and the label last.
        self._flat = (
            len(self._plans) == len(self._fields)
            and isinstance(self._features, tuple)
            and all(isinstance(each, Field) for each in self._features)
            and (isinstance(self._labels, Field) or not self._labelled)
            and not (self._has_extras or self._rules.preprocess or self._keywords)
        )
        if self._row_bytes * min(batch_size, binding.table_stats.rows) > MAX_BATCH_BYTES:
            widest = max(self._plans, key=lambda plan: plan.width)
            raise DataError(
                f"Column {widest.parts[0].names[0]!r} has {widest.width:,} values a row, so a "
                f"dense batch of {batch_size:,} rows would exceed the limit of "
                f"{MAX_BATCH_BYTES:,} bytes. Lower batch_size, or reduce the width."
            )

    @property
    def way(self) -> str:
        """A cache key that is equal for converters whose ``hold`` gives the same result."""
        return repr((self._fields, sorted(self._rules.dtypes.items())))

    def _is_narrowed(self, field: Field) -> bool:
        doubles = any(column.dtype == "float64" for column in field.columns)
        return doubles and field.dtype == "float32" and not self._binding.is_asked(field)

    @property
    def _narrowed_parts(self) -> list[TensorPart]:
        return [part for field in self._narrowed for part in self._binding.parts(field)]

    def _roundings(self, batch: pa.RecordBatch) -> Iterator[tuple[str, float, float]]:
        """Yield the name, rounding error and spread of each narrowed label, from the first rows."""
        for part in self._narrowed_parts:
            first = batch[: max(4096 // max(part.width, 1), 2)]
            yield part.column, *part.rounding(first, torch.float32)

    def _shows_rounding(self, batch: pa.RecordBatch) -> bool:
        if not self._trains:  # Training checks all its rows, and refuses such labels.
            for name in self.coarse_labels(batch):
                warn(_rounded(name))
        return any(
            change >= 0.5 or change > _NOTICEABLE * spread > 0
            for _, change, spread in self._roundings(batch)
        )

    def coarse_labels(self, batch: pa.RecordBatch) -> list[str]:
        """Return the label columns whose first rows float32 rounds by much of their spread."""
        return [
            name
            for name, change, spread in self._roundings(batch)
            if math.inf > change > _HARMFUL * spread > 0
        ]

    def label_histogram(self, name: str, batches: Iterable[pa.RecordBatch]) -> Histogram:
        """Return a histogram of the unrounded values of a column that ``coarse_labels`` named."""
        parts = [part for part in self._narrowed_parts if part.column == name]
        histogram = Histogram.of(np.zeros(0))
        for batch in batches:
            for part in parts:
                values = part.read(batch, torch.float64).astype(np.float64)
                histogram = histogram.merged(Histogram.of(values[np.isfinite(values)]))
        return histogram

    def hold(self, batches: Iterable[pa.RecordBatch], rows: int) -> Held:
        """Convert ``rows`` rows, one Arrow batch at a time, into what ``cut`` takes."""
        binding = self._binding
        plans = iter(self._plans)
        growing: list[HeldTensor | HeldColumns] = [
            HeldColumns(binding.parts(field))
            if field.dtype is None
            else HeldTensor(next(plans), rows, binding.table_stats.rows)
            for field in self._fields
        ]
        held: Held = [*growing]
        for batch in batches:
            for each in growing:
                each.append(batch)
            if self._rounded is None:
                self._rounded = self._shows_rounding(batch)
        if rows and self._weight and (least := self._values(held, self._weight).min()) < 0:
            raise DataError(
                f"weight_col {self._weight.columns[0].name!r} holds {least}. "
                "Weights must not be negative."
            )
        return held

    def _values(self, held: Held, field: Field) -> np.ndarray:
        tensor = next(each for each, own in zip(held, self._fields, strict=True) if own is field)
        assert isinstance(tensor, HeldTensor)
        return tensor.dense

    def label_range(self, held: Held) -> tuple[str, int, int] | None:
        """Return the name, and the least and greatest value, of a column of class labels."""
        field = self._labels
        if self._rules.label_kind != "index" or not (
            isinstance(field, Field) and "int" in str(field.dtype)
        ):
            return None
        labels = self._values(held, field)
        labels = labels[labels != np.int64(self._rules.ignored_class)]
        if not labels.size:
            return None
        return field.columns[0].name, int(labels.min()), int(labels.max())

    @property
    def runs_users_code(self) -> bool:
        """Whether cutting a batch calls ``preprocess`` or ``preprocess_labels``."""
        return bool(self._rules.preprocess) or len(self._plans) < len(self._fields)

    def on(self, device: torch.device, held: Held, room: int) -> Held | None:
        """Return the rows on a device, or None unless they are plain tensors that fit ``room``."""
        dense = [each for each in held if isinstance(each, HeldTensor) and each.is_dense]
        fits = len(dense) == len(held) and sum(each.dense.nbytes for each in dense) <= room
        return [each.on(device) for each in dense] if fits and not self.runs_users_code else None

    def masked(self, held: Held, draw: Draw) -> Held:
        """Wrap the encoded columns, so that in training ``cut`` gives some values as unknown."""
        masked = list(held)
        for place, each in enumerate(held):
            name = self._fields[place].columns[0].name
            if name in self._masks and isinstance(each, HeldTensor):
                masked[place] = MaskedTensor(each, self._masks[name], draw)
        return masked

    def lengths(self, held: Held) -> np.ndarray | None:
        """Return each row's length in the column of ``group_by_length``, if there is one."""
        if (name := self.by_length) is None:
            return None
        raw = [each for each in held if isinstance(each, HeldColumns)]
        for each in (each for each in raw if name in each.names):
            return each.lengths(name)
        raise DataError(
            f"group_by_length names {name!r}, which is not among the columns that preprocess "
            f"gets. {suggest(name, [own for each in raw for own in each.names])}"
        )

    def cut(
        self, held: Held, order: np.ndarray | torch.Tensor, sizes: Sequence[int]
    ) -> Iterator[tuple[Any, BatchExtras | None]]:
        """Yield a batch and its extras for each of ``sizes``, taking the rows in ``order``."""
        batch_bytes = max(self._row_bytes * max(sizes, default=1), 1)
        count = max(_SLAB_BYTES // batch_bytes, 1) if len(self._plans) == len(held) else 1
        at = 0
        for first in range(0, len(sizes), count):
            group = list(sizes[first : first + count])
            rows: Any = order[at : at + sum(group)]
            at += len(rows)
            slabs = (each.take(rows) for each in held)
            pieces = [[s] if isinstance(s, dict) or count == 1 else s.split(group) for s in slabs]
            for values in zip(*pieces, strict=True):
                yield (values, None) if self._flat else self._assemble(values)

    def _assemble(self, values: tuple[Any, ...]) -> tuple[Any, BatchExtras | None]:
        remaining = iter(values)

        def fill(field: Field | None) -> Any:
            value: Any = field and next(remaining)
            whole = field is self._features or field is self._labels
            if field and whole and field.dtype is None:
                return self._preprocess(value, labels=field is self._labels)
            return value

        features, target, weights, given, groups, marks = nested.apply(fill, self._tree)
        extras = None
        if self._has_extras:
            extras = BatchExtras(weights, given, bool(self._rounded), groups, marks)
        features = self._from_encoder(*features) if self._encoded else features
        features = (Keywords(features),) if isinstance(features, Mapping) else features
        features = tuple(features) if nested.is_sequence(features) else (features,)
        if not self._labelled:
            return features, None
        if self._keywords:
            features, target = self._with_labels(features, target)
        if target is None and len(features) == 1 and not nested.is_sequence(features[0]):
            return features[0], extras
        if len(features) == 1 and nested.is_sequence(features[0]):
            features = (features,)  # Otherwise it would be read as ([features], target).
        return (*features, target), extras

    def _from_encoder(
        self, numbers: torch.Tensor, categories: torch.Tensor, others: dict[str, Any] | None = None
    ) -> Any:
        if self._rules.preprocess is None:
            return (numbers, categories, Keywords(others)) if others else (numbers, categories)
        given = {NUMBERS: numbers, CATEGORIES: categories, **(others or {})}
        columns = {
            name: each[name] if isinstance(each, dict) else _as_array(each)
            for name, each in given.items()
        }
        return self._preprocess(columns, labels=False)

    def _with_labels(self, features: tuple[Any, ...], labels: Any) -> tuple[tuple[Any, ...], Any]:
        if not isinstance(labels, Mapping):
            labels = {self._keywords[0]: labels}
        targets = tuple(labels.values())
        target = targets[0] if len(targets) == 1 else targets
        if isinstance(features[-1], Keywords):
            return (*features[:-1], Keywords({**features[-1], **labels})), target
        free = [n for n in self._rules.traits.signature.positional if n not in labels]
        named = dict(zip(free[: len(features)], features, strict=True))
        return (Keywords({**named, **labels}),), target

    @property
    def functions(self) -> list[Any]:
        """The user's ``preprocess`` and ``preprocess_labels``."""
        return [self._rules.preprocess, self._rules.preprocess_labels]

    def _preprocess(self, columns: dict[str, Any], labels: bool) -> Any:
        rows = len(next(iter(columns.values())))
        name = "preprocess_labels" if labels else "preprocess"
        result = getattr(self._rules, name)(columns)
        if result is None:
            raise TypeError(f"{name} returned None. It must return a tensor, a tuple or a mapping.")
        if isinstance(result, Mapping):
            result = dict(result)
        elif isinstance(result, list) and not any(hasattr(each, "shape") for each in result):
            result = np.array(result)
        result = nested.apply(lambda leaf: self._as_tensor(leaf, labels), result)
        if labels and torch.is_tensor(result) and len(result) != rows:
            raise DataError(f"{name} returned {len(result)} labels for {rows} rows.")
        return result

    def _as_tensor(self, leaf: Any, label: bool) -> Any:
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biuf":
            return leaf
        tensor = torch.from_numpy(np.array(leaf))
        if leaf.dtype != np.float64:
            return tensor
        cast = tensor.to(self._rules.traits.float_dtype)
        return tensor.float() if label and cast.itemsize < 4 and (cast != tensor).any() else cast


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
