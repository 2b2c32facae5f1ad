"""Decides which tensors a model gets from which columns, and in which dtypes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from orca._columnar import nested
from orca._columnar.selection import Columns, Group, Selection, names_in
from orca._columnar.survey import POLICIES, Survey, policy_for, setting_for
from orca._inputs.calling import Keywords
from orca._inputs.tensors import Part, TensorPlan, torch_dtype
from orca._model.replica import Replica
from orca.errors import DataError
from orca.learn.pytorch._operator import TrainingOperator


@dataclass
class RawPlan:
    """Columns that go through one of the user's functions."""

    parts: list[Part]
    function: Any


def needs_preprocess(name: str, kind: str, label: bool) -> DataError:
    """Return the error for a column that does not hold numbers."""
    remedy = (
        "Turn classes into numbers from 0 (as StringIndexer does), or pass preprocess_labels"
        if label
        else "Encode it as numbers, or pass preprocess"
    )
    return DataError(
        f"Column {name!r} is of type {kind}, which is not numeric. {remedy}: a function that "
        "turns a batch's columns into tensors."
    )


class Binding:
    """``features``, ``labels`` and ``weight`` are nested like the batch, with plans as leaves."""

    def __init__(self, replica: Replica, selection: Selection, survey: Survey) -> None:
        self._replica, self._survey = replica, survey
        self._traits = replica.traits
        self._packed = {
            name: (column, index)
            for column, members in selection.packed.items()
            for index, name in enumerate(members)
        }
        structure = json.loads(next(iter(survey.structures)) or "null")
        self._keeps_dtypes = structure is not None
        features = structure["x"] if structure else selection.features
        labels = structure.get("y") if structure else selection.labels
        self.labels_go_to_model = not structure and isinstance(labels, Mapping)
        self._label_keywords = list(labels or ()) if self.labels_go_to_model else []
        self.features = self._bind_features(features)
        self.labels = None if labels is None else self._bind_labels(labels)
        self.weight = self._tensor(selection.weight, "weight") if selection.weight else None

    def _bind_features(self, columns: Any) -> Any:
        if preprocess := self._replica.recipe.preprocess:
            return RawPlan([self._part(name) for name in names_in(columns)], preprocess)
        if self._keeps_dtypes:
            tree = nested.apply(lambda name: self._tensor(name, "feature"), columns)
            return tuple(tree) if isinstance(tree, list) else (tree,)
        signature = self._traits.signature
        if isinstance(columns, Mapping):
            keys = [*columns, *self._label_keywords]
            if self._is_default() and not signature.is_named_by(keys):
                raise DataError(
                    f"feature_cols names the inputs {keys}, but the model's forward takes "
                    f"{list(signature.names)} and requires {list(signature.required)}."
                )
            return (Keywords({k: self._tensor(g, "feature") for k, g in columns.items()}),)
        plans = tuple(self._tensor(group, "feature") for group in self._arguments(columns))
        if len(plans) == 1 and plans[0].shape == () and self._traits.starts_with_one_feature:
            plans[0].shape = (1,) if plans[0].dtype.is_floating_point else ()
        return plans

    def _is_default(self) -> bool:
        return self._replica.recipe.operator is TrainingOperator

    def _arguments(self, columns: list[Group]) -> list[Group]:
        """Return the positional arguments that a list of columns stands for."""
        signature, count = self._traits.signature, len(columns)
        required = [name for name in signature.required if name not in self._label_keywords]
        positional = [name for name in signature.positional if name not in self._label_keywords]
        fits = len(required) <= count and (signature.takes_args or count <= len(positional))
        flat = names_in(columns) if all(isinstance(each, str) for each in columns) else None
        if flat and count > 1 and len(required) <= 1 and positional:
            if not fits:
                return [[str(each) for each in columns]]
            keywords = dict(zip(positional, flat, strict=False))
            raise DataError(
                f"The model's forward({', '.join(positional[:6])}) could take these columns as one "
                f"input or as {count}. Say which: feature_cols={[flat]} puts them side by side, "
                f"and feature_cols={keywords} passes them one by one."
            )
        if not fits and self._is_default():
            raise DataError(
                f"feature_cols gives {count} input(s), but the model's forward takes "
                f"({', '.join(positional)}). An inner list joins columns into one input: "
                '[["a", "b"], "c"].'
            )
        return columns

    def _bind_labels(self, columns: Columns) -> Any:
        if function := self._replica.recipe.preprocess_labels:
            return RawPlan([self._part(name) for name in names_in(columns)], function)
        if self._keeps_dtypes:
            return nested.apply(lambda name: self._tensor(name, "label"), columns)
        if isinstance(columns, Mapping):
            return {key: self._tensor(group, "label") for key, group in columns.items()}
        plans = tuple(self._tensor(group, "label") for group in columns)
        return plans[0] if len(plans) == 1 else plans

    def _part(self, name: str) -> Part:
        settings = self._replica.settings
        column, start = self._packed.get(name, (name, None))
        policy = policy_for(settings.handle_invalid, name)
        facts = self._survey.columns[column]
        if isinstance(policy, str | bytes) and policy not in POLICIES and facts.dtype is not None:
            raise ValueError(
                f"handle_invalid gives the numeric column {name!r} {policy!r}. "
                f"Give it a number or one of {POLICIES}."
            )
        return Part(column, [name], facts, start, policy, setting_for(settings.dtypes, name))

    def _tensor(self, group: Group, role: str) -> TensorPlan:
        parts: list[Part] = []
        for part in map(self._part, [group] if isinstance(group, str) else group):
            _require_regular(part, role)
            last = parts[-1] if parts else None
            if last and last.start is not None and last.column == part.column:
                if part.start == last.start + len(last.names) and part.asked == last.asked:
                    last.names += part.names
                    continue
            parts.append(part)
        if isinstance(group, str):
            return TensorPlan(parts, self._dtype(parts, role), parts[0].shape)
        for part in parts:
            if len(part.shape) > 1:
                raise DataError(
                    f"Column {part.names[0]!r} has shape {part.shape}, so it cannot go side by "
                    "side with others. Make it an input of its own, or use preprocess."
                )
        return TensorPlan(parts, self._dtype(parts, role), (sum(part.width for part in parts),))

    def _dtype(self, parts: list[Part], role: str) -> torch.dtype:
        asked = {part.asked for part in parts if part.asked is not None}
        if len(asked) > 1:
            raise DataError(
                f"dtypes asks for {' and '.join(sorted(map(str, asked)))} in one input, that of "
                f"{parts[0].names[0]!r}. Give its columns one dtype, or make them separate inputs."
            )
        if asked:
            return asked.pop()
        floats, first = self._traits.float_dtype, parts[0]
        integers = all(part.dtype.kind in "biu" for part in parts)
        wanted = self._replica.objective.kind if role == "label" else None
        if role == "weight" or wanted == "float":
            return floats
        if wanted == "index" and (integers or sum(part.width for part in parts) == 1):
            return torch.int64
        if self._keeps_dtypes:
            return floats if first.dtype.name == "float64" else torch_dtype(first.dtype)
        return (
            torch.int64 if integers and (role == "label" or self._traits.has_embedding) else floats
        )


def _require_regular(part: Part, role: str) -> None:
    name = part.names[0]
    if part.facts.foreign:
        raise needs_preprocess(name, part.facts.foreign, role == "label")
    if len(part.facts.shapes) > 1:
        raise ragged(name, part.facts.shapes, role == "label")
    if role == "weight" and part.shape != ():
        raise DataError(f"weight_col {name!r} must hold one number a row, not {part.shape}.")


def ragged(name: str, shapes: set[tuple[int, ...]], label: bool) -> DataError:
    """Return the error for a column whose rows differ in length."""
    lengths = " and ".join("x".join(map(str, shape)) or "a scalar" for shape in sorted(shapes))
    return DataError(
        f"Column {name!r} has rows of different lengths: {lengths}. Give them one length, or pass "
        f"preprocess{'_labels' * label}: a function that pads a batch's rows into a tensor."
    )
