"""Pairs the predictions for a rank's raw rows with their labels."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from orca._arrow import nested, predictions
from orca._arrow.encoding.task import SMALLEST_PROBABILITY, logits_of
from orca._arrow.selection import Selection, names_in
from orca._arrow.table_stats import GROUP_IDS, STRUCTURE_KEY, TableStats
from orca._batches.binding import Binding
from orca._batches.converter import BatchExtras, Converter
from orca._batches.feeds import identity
from orca._batches.feeds.dataset import Dataset
from orca._model.replica import Replica
from orca._serving.predictor import Predictor
from orca.errors import DataError
from orca.learn import _losses

_BATCH_SIZE = 256
# The most probabilities that are worked on at once.
_PIECE_VALUES = 1 << 20


@dataclass(frozen=True)
class Scored:
    """The model's answers for some rows."""

    # The model's own output, as NumPy arrays.
    output: Any
    # A column for each class's ``probability``, or for each value of a regression.
    predicted: np.ndarray


class Scorer:
    """Predicts labelled rows, which have passed the null checks, and reads their labels."""

    def __init__(self, replica: Replica, selection: Selection, nesting: bytes) -> None:
        """``nesting`` says how the columns of ``{"x", "y"}`` shards nest. A table has none."""
        self.replica = replica
        self.selection = selection
        self._nesting = nesting
        self._structure = json.loads(nesting or b"null")
        self.preparation = replica.recipe.preparation(selection, replica.settings)
        self.task = replica.recipe.task if replica.recipe.classifies else None
        named = self._structure or {"x": selection.features, "y": selection.labels}
        self.feature_names = names_in(named["x"])
        self.label_names = names_in(named.get("y"))
        if not self.label_names:
            raise DataError(
                "The data has no labels. Give the shards a 'y', or fit with label_cols first."
            )
        features = dataclasses.replace(selection, labels=None, group=None)
        processes = replica.settings.preprocess_workers
        self._predictor = Predictor(replica, features, _BATCH_SIZE, self._step, processes)
        self._gives_one_column = False
        self._link = _losses.link_of(replica.objective.loss)

    def unpacked(self) -> "Scorer":
        """Return a scorer for rows in which each feature is a column of its own."""
        return Scorer(self.replica, dataclasses.replace(self.selection, packed={}), self._nesting)

    def pieces(self, dataset: Dataset) -> Iterator[pa.RecordBatch]:
        """Yield a dataset's rows in pieces that are worth a pass, but whose scores fit memory."""
        width = 1 if self.task is None else len(self.task.classes)
        size = max(_PIECE_VALUES // width, _BATCH_SIZE)
        for batch in identity.in_large_batches(dataset):
            for start in range(0, batch.num_rows, size):
                yield batch.slice(start, size)

    def features(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the feature columns, as ``predict`` would get them."""
        wanted = {*self.feature_names, *self.selection.packed}
        kept = [place for place, name in enumerate(batch.schema.names) if name in wanted]
        features = batch.select(kept)
        if self._structure is None:
            return features
        return features.replace_schema_metadata(_notes({"x": self._structure["x"]}))

    def _step(self, features: Any) -> Any:
        output = self.replica.operator.predict_batch(features)
        self._gives_one_column = torch.is_tensor(output) and output.shape[1:] == (1,)
        return output

    def score(self, features: pa.RecordBatch) -> Scored:
        """Predict some rows."""
        column = self._predictor.predict(features)
        if self.task is None:
            output = predictions.from_column(column)
            predicted = _side_by_side(self._heads(output))
            if self._link == "log":
                predicted = np.exp(predicted)
            elif self._link == "logit":
                predicted = np.exp(-np.logaddexp(0, -predicted))
        else:
            output, predicted = map(predictions.from_column, column.flatten()[:2])
        if not np.isfinite(predicted).all():
            raise DataError(
                "The model predicts NaN or infinity for some rows. Check that training did not "
                'diverge, and that no null reaches the model through handle_invalid="keep".'
            )
        if self._gives_one_column:  # A prediction lacks that axis, and a metric may expect it.
            output = output.reshape(-1, 1)
        return Scored(output, predicted)

    def _heads(self, output: Any) -> list[np.ndarray]:
        """Return the arrays of an output that predict the labels, in the labels' order."""
        output = _losses.scores_of(output)
        if not isinstance(output, Mapping):
            return list(nested.leaves(output))
        named = self._structure and isinstance(self._structure["y"], Mapping)
        keys = list(self._structure["y"]) if named else self.label_names
        if not output.keys() >= set(keys):
            raise DataError(
                f"The model returns {list(output)}, and the labels are {keys}. A report needs "
                "one tensor, or a dict with a tensor for each label."
            )
        return [output[key] for key in keys]

    def raw_logits(self, scored: Scored) -> np.ndarray:
        """Return a classifier's logits before any calibration, with a column for each class."""
        return logits_of(_losses.scores_of(scored.output), self.replica.schema.probabilities)

    def output_for(self, predicted: np.ndarray, like: Any) -> Any:
        """Return the output, nested and shaped as ``like``, that would predict these values."""
        heads = self._heads(like)
        if self.task is not None:
            predicted = self._as_scores(predicted, single=heads[0][0].size == 1)
        elif self._link == "log":
            predicted = np.log(predicted.clip(SMALLEST_PROBABILITY))
        elif self._link == "logit":
            rest = (1 - predicted).clip(SMALLEST_PROBABILITY)
            predicted = np.log(predicted.clip(SMALLEST_PROBABILITY) / rest)
        ends = np.cumsum([head[0].size for head in heads])
        replacements = {}
        for head, part in zip(heads, np.split(predicted, ends[:-1], axis=1), strict=True):
            dtype = np.promote_types(head.dtype, np.float32)
            replacements[id(head)] = part.reshape(head.shape).astype(dtype)
        return nested.apply(lambda leaf: replacements.get(id(leaf), leaf), like)

    def _as_scores(self, probabilities: np.ndarray, single: bool) -> np.ndarray:
        if self.replica.gives_probabilities:
            return probabilities[:, 1:] if single else probabilities
        logits = logits_of(probabilities, are_probabilities=True)
        return logits[:, 1:] - logits[:, :1] if single else logits

    def observed(self, batch: pa.RecordBatch) -> np.ndarray:
        """Return each row's class index, or a float64 column for each value of a regression."""
        if self.task is not None:
            return self._labels(batch)[self.label_names[0]].to_numpy().astype(np.int64)
        target, _ = self.target(batch, exact=True)
        observed = _side_by_side([np.asarray(leaf) for leaf in nested.leaves(target)])
        if not np.isfinite(observed).all():
            raise DataError(
                f"The labels {self.label_names} hold a null, NaN or infinity. Leave such rows out."
            )
        return observed

    def _labels(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        """Return the label columns, with classes as their indices."""
        if self.task is None:
            return {name: batch.column(name) for name in self.label_names}
        name = self.label_names[0]
        filled = self.preparation.filled(batch.select([name]))
        return {name: self.task.indices(name, filled.column(name))}

    def target(self, batch: pa.RecordBatch, exact: bool = False) -> tuple[Any, BatchExtras | None]:
        """Return the labels as ``evaluate`` gives them to metrics or, if ``exact``, as float64."""
        columns = self._labels(batch)
        if GROUP_IDS in batch.schema.names:
            columns[GROUP_IDS] = batch.column(GROUP_IDS)
        notes = self._structure and _notes({"x": [], "y": self._structure["y"]})
        labels = pa.record_batch(list(columns.values()), list(columns), metadata=notes)

        handle_invalid = self.preparation.handle_invalid
        rules = self.replica.rules
        rules = dataclasses.replace(rules, preprocess=None, handle_invalid=handle_invalid)
        if exact and rules.preprocess_labels is None:
            rules = dataclasses.replace(rules, dtypes=dict.fromkeys(columns, torch.float64))
        groups = self.selection.labels
        if isinstance(groups, Mapping):  # The model gets these by keyword, and metrics in order.
            groups = list(groups.values())
        selection = Selection([], groups)
        table_stats = TableStats(selection, handle_invalid)
        table_stats.admit(labels)

        binding = Binding(rules, selection, table_stats)
        known = dataclasses.replace(self.replica.schema, features=None)
        schema = binding.settle(known, lambda: [labels])
        rows = labels.num_rows
        converter = Converter(schema, binding, rows, "validation")
        held = converter.hold([labels], rows)
        (target,), extras = next(converter.cut(held, np.arange(rows), [rows]))
        return target, extras

    def value_names(self, width: int) -> list[str]:
        """Return a name for each of the ``width`` columns of a regression's ``observed``."""
        if width == len(self.label_names):
            return self.label_names
        return [f"{'/'.join(self.label_names)}[{place}]" for place in range(width)]


def _notes(structure: dict[str, Any]) -> dict[bytes, str]:
    return {STRUCTURE_KEY: json.dumps(structure)}


def _side_by_side(parts: list[np.ndarray]) -> np.ndarray:
    """Return arrays with one entry a row as the float64 columns of one matrix."""
    if any(part.dtype.kind not in "biuf" for part in parts):
        raise DataError("A report needs predictions and labels of one length in every row.")
    return np.hstack([part.reshape(len(part), -1) for part in parts], dtype=np.float64)
