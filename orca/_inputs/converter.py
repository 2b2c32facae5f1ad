"""The one conversion from Arrow rows to batches, for training, evaluation and prediction."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from orca._columnar import nested
from orca._columnar.selection import Selection
from orca._columnar.survey import Survey
from orca._inputs.binding import Binding, RawPlan
from orca._inputs.calling import Keywords
from orca._inputs.tensors import HeldColumns, HeldTensor, TensorPlan
from orca._model.replica import Replica
from orca.errors import DataError

MAX_BATCH_BYTES = 8 << 30
# Rows for many batches are gathered at once, up to what the processor's cache holds.
_SLAB_BYTES = 1 << 19


class Converter:
    """Knows how to turn rows that one survey covers into batches for one model."""

    def __init__(
        self,
        replica: Replica,
        selection: Selection,
        survey: Survey,
        batch_size: int,
        labelled: bool,
    ) -> None:
        self._replica = replica
        self._labelled = labelled
        self._surveyed_rows = survey.rows
        self._binding = binding = Binding(replica, selection, survey)
        leaves = nested.leaves([binding.features, binding.labels, binding.weight])
        self._plans = [plan for plan in leaves if plan is not None]
        tensors = [plan for plan in self._plans if isinstance(plan, TensorPlan)]
        self._row_bytes = sum(plan.width * plan.dtype.itemsize for plan in tensors)
        self._has_raw = len(tensors) < len(self._plans)
        # The usual batch: plain tensors, and the label last.
        self._flat = (
            isinstance(binding.features, tuple)
            and all(isinstance(each, TensorPlan) for each in binding.features)
            and (isinstance(binding.labels, TensorPlan) or not labelled)
            and binding.weight is None
        )
        if self._row_bytes * min(batch_size, survey.rows) > MAX_BATCH_BYTES:
            widest = max(tensors, key=lambda plan: plan.width)
            raise DataError(
                f"Column {widest.parts[0].names[0]!r} has {widest.width:,} values a row, so a "
                f"dense batch of {batch_size:,} rows would exceed the limit of "
                f"{MAX_BATCH_BYTES:,} bytes. Lower batch_size, or reduce the width."
            )

    def hold(self, batches: Iterable[pa.RecordBatch], rows: int) -> list[Any]:
        """Convert ``rows`` rows, one Arrow batch at a time, into what ``cut`` takes."""
        held: list[Any] = [
            HeldColumns(plan.parts)
            if isinstance(plan, RawPlan)
            else HeldTensor(plan, rows, self._surveyed_rows)
            for plan in self._plans
        ]
        for batch in batches:
            for each in held:
                each.append(batch)
        weight = self._binding.weight  # Its plan is the last.
        if rows and weight is not None and (least := held[-1].dense.min()) < 0:
            raise DataError(
                f"weight_col {weight.parts[0].names[0]!r} holds {least}. "
                "Weights must not be negative."
            )
        return held

    def label_range(self, held: list[Any]) -> tuple[str, int, int] | None:
        """Return the name, and the least and greatest value, of a column of class labels."""
        objective, plan = self._replica.objective, self._binding.labels
        if objective.kind != "index" or not isinstance(plan, TensorPlan):
            return None
        labels = next(each.dense for each in held if getattr(each, "plan", None) is plan)
        labels = labels[labels != np.int64(getattr(objective.criterion, "ignore_index", -100))]
        if plan.dtype.is_floating_point or not labels.size:
            return None
        return plan.parts[0].names[0], int(labels.min()), int(labels.max())

    def cut(
        self, held: list[Any], order: np.ndarray, sizes: Sequence[int]
    ) -> Iterator[tuple[Any, torch.Tensor | None]]:
        """Yield a batch and its row weights for each of ``sizes``, taking rows in ``order``."""
        batch_bytes = max(self._row_bytes * max(sizes, default=1), 1)
        count = 1 if self._has_raw else max(_SLAB_BYTES // batch_bytes, 1)
        at = 0
        for first in range(0, len(sizes), count):
            group = list(sizes[first : first + count])
            rows = order[at : at + sum(group)]
            at += len(rows)
            slabs = [each.take(rows) for each in held]
            pieces = [[slab] if count == 1 else slab.split_with_sizes(group) for slab in slabs]
            for values in zip(*pieces, strict=True):
                yield (values, None) if self._flat else self._assemble(values)

    def _assemble(self, values: tuple[Any, ...]) -> tuple[Any, torch.Tensor | None]:
        binding, remaining = self._binding, iter(values)

        def fill(plan: Any) -> Any:
            if plan is None:
                return None
            value = next(remaining)
            return self._preprocess(plan, value) if isinstance(plan, RawPlan) else value

        features, target, weights = nested.apply(
            fill, [binding.features, binding.labels, binding.weight]
        )
        if isinstance(binding.features, RawPlan):
            features = (Keywords(features),) if isinstance(features, Mapping) else features
            features = tuple(features) if isinstance(features, list | tuple) else (features,)
        if not self._labelled:
            return features, None
        if binding.labels_go_to_model:
            features, target = self._with_labels(features, target)
        if target is None and len(features) == 1 and not isinstance(features[0], list | tuple):
            return features[0], weights
        if len(features) == 1 and isinstance(features[0], list | tuple):
            features = (features,)  # Or it would be read as ([features], target).
        return (*features, target), weights

    def _with_labels(self, features: tuple[Any, ...], labels: Any) -> tuple[tuple[Any, ...], Any]:
        if not isinstance(labels, Mapping):
            labels = {self._binding._label_keywords[0]: labels}
        if isinstance(features[0], Keywords):
            named = dict(features[0])
        else:
            free = [n for n in self._replica.traits.signature.positional if n not in labels]
            named = dict(zip(free[: len(features)], features, strict=True))
        targets = tuple(labels.values())
        return (Keywords({**named, **labels}),), targets[0] if len(targets) == 1 else targets

    def _preprocess(self, plan: RawPlan, columns: dict[str, Any]) -> Any:
        rows = len(next(iter(columns.values())))
        result = plan.function(columns)
        name = "preprocess" if plan is self._binding.features else "preprocess_labels"
        if result is None:
            raise TypeError(f"{name} returned None. It must return a tensor, a tuple or a mapping.")
        if isinstance(result, Mapping):
            result = dict(result)
        elif isinstance(result, list) and not any(hasattr(each, "shape") for each in result):
            result = np.array(result)
        result = nested.apply(self._as_tensor, result)
        if name == "preprocess_labels" and torch.is_tensor(result) and len(result) != rows:
            raise DataError(f"{name} returned {len(result)} labels for {rows} rows.")
        return result

    def _as_tensor(self, leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biuf":
            return leaf
        tensor = torch.from_numpy(np.array(leaf))
        return tensor.to(self._replica.traits.float_dtype) if leaf.dtype == np.float64 else tensor
