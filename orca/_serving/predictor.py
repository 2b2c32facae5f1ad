"""Runs inference on Arrow batches. Every way of predicting goes through this module."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from orca._arrow import arrays, nested, predictions, shards, vectors
from orca._arrow.encoding.unseen import Unseen
from orca._arrow.selection import Selection
from orca._arrow.table_stats import ColumnStats, TableStats
from orca._batches import ahead
from orca._batches.binding import Binding
from orca._batches.converter import Converter
from orca._model.replica import Replica
from orca._runtime import randomness
from orca._runtime.log import warn
from orca._serving import per_row
from orca._serving.operators import predicts_by_forward
from orca.learn import _losses

# Sparse vectors grow as they are encoded, so at most about this much is encoded at once.
_VECTOR_BYTES = 64 << 20


class Predictor:
    """Predicts Arrow batches with a replica that is in evaluation mode."""

    def __init__(
        self,
        replica: Replica,
        selection: Selection,
        batch_size: int,
        step: Callable[[Any], Any] | None = None,
        preprocess_workers: int = 0,
    ) -> None:
        self.selection = selection
        self.batch_size = batch_size
        self._row_parts = per_row.RowParts()
        self._processes = preprocess_workers
        self._batches_so_far = 0
        self._generators: list[Any] | None = None
        self._replica = replica
        self._schema = replica.schema
        preparation = replica.recipe.preparation(selection, replica.settings)
        self._preparation = preparation
        self._rules = dataclasses.replace(replica.rules, handle_invalid=preparation.handle_invalid)
        self._prepared = preparation.selection
        self._task = replica.recipe.task if replica.recipe.classifies else None
        self._by_forward = predicts_by_forward(replica.operator)
        self._step = step or replica.operator.predict_batch
        # Shapes so far, so that rows of another length are noticed whichever batch they are in.
        self._seen: dict[str, ColumnStats] = {}
        # The types and shapes for which the schema is settled, whatever the values are.
        self._settled_for: object = None

    def restart(self, batch_size: int) -> None:
        """Forget the rows so far, so that the next ones are predicted as by a new Predictor."""
        self.batch_size = batch_size
        self._preparation.unseen = Unseen()
        self._seen = {}
        if self._schema.features != self._replica.schema.features:  # Those rows were bound afresh.
            self._schema = self._replica.schema
            self._settled_for = None

    def predict(self, batch: pa.RecordBatch) -> pa.Array:
        """Return one prediction a row: null where ``handle_invalid`` skips the row."""
        batch_bytes = self.batch_size * max(self._preparation.added_bytes, 1)
        step = self.batch_size * max(_VECTOR_BYTES // batch_bytes, 1)
        if batch.num_rows <= step:
            return self._predict(batch)
        pieces = [self._predict(batch.slice(start, step)) for start in range(0, len(batch), step)]
        # A piece whose rows were all skipped has no type.
        kind = max(pieces, key=lambda piece: len(piece) - piece.null_count).type
        return pa.concat_arrays([piece.cast(kind) for piece in pieces])

    def _predict(self, batch: pa.RecordBatch) -> pa.Array:
        batches, sizes, mask, order = self._batches(batch, sort=True)
        if not sizes:
            return pa.nulls(batch.num_rows, self.type_for(None) if self._task else None)
        column = self._column([self.run(*each) for each in zip(batches, sizes, strict=True)])
        if order is not None:
            column = column.take(np.argsort(order))
        if mask is None:
            return column
        return column.take(pa.array(np.cumsum(mask) - 1, mask=~mask))

    def inputs(self, batch: pa.RecordBatch) -> tuple[list[Any], np.ndarray | None]:
        """Return what the model would get, and a mask of the rows if any are skipped."""
        batches, _, mask, _ = self._batches(batch, sort=False)
        return list(batches), mask

    def _batches(
        self, batch: pa.RecordBatch, sort: bool
    ) -> tuple[Iterable[Any], list[int], np.ndarray | None, np.ndarray | None]:
        """Validate, encode and convert rows into the model's input batches.

        Returns the batches, their sizes, a mask of the rows that were kept, and the order in which
        the rows were taken. The mask is None if no row was skipped, and the order is None unless
        the rows were sorted by length.
        """
        preparation = self._preparation
        table_stats = preparation.table_stats()
        kept, mask = table_stats.screen(batch) if preparation.acts else table_stats.admit(batch)
        table_stats.check(complete=False)
        had = (batch.schema.metadata or {}).get(shards.REPLACES_KEY, b"").decode().split()
        for name in set(had) & set(predictions.names_for(predictions.KEY, bool(self._task))):
            warn(
                f"The data has a {name!r} already, which the result replaces. Rename it to keep it."
            )
        if not kept.num_rows:
            return [], [], mask, None
        if preparation.acts:
            table_stats = TableStats(self._prepared, self._rules.handle_invalid)
            kept, _ = table_stats.admit(preparation.apply(kept))
            preparation.warn(preparation.unseen)
        for name, column_stats in table_stats.columns.items():
            seen = self._seen.setdefault(name, ColumnStats())
            seen.merge(column_stats)
            column_stats.shapes = seen.shapes
            column_stats.has_null = seen.has_null
        rows = kept.num_rows
        size = self.batch_size
        binding = Binding(self._rules, self._prepared, table_stats)
        self._settle(binding, kept)
        converter = Converter(self._schema, binding, size, "predict")
        self._replica.follow(self._schema)
        sizes = [min(size, rows - start) for start in range(0, rows, size)]
        held = converter.hold([kept], rows)
        lengths = converter.lengths(held)
        order = np.argsort(lengths, kind="stable") if sort and lengths is not None else None
        taken = np.arange(rows) if order is None else order
        batches = converter.cut(held, taken, sizes)
        if self._processes and converter.runs_users_code:
            key = self._replica.seed, randomness.PREPROCESS, self._replica.rank
            if self._generators is None:
                self._generators = ahead.generators_of(converter)
            batches = ahead.cut(
                converter,
                held,
                taken,
                sizes,
                self._processes,
                key,
                self._batches_so_far,
                self._generators,
            )
            self._batches_so_far += len(sizes)
        return (features for features, _ in batches), sizes, mask, order

    def _settle(self, binding: Binding, rows: pa.RecordBatch) -> None:
        """Settle the schema for the first rows, and again only for rows that could change it.

        Rows that do not fit the model's schema are bound afresh, for the rest of this call.
        """
        stats = binding.table_stats
        columns = {name: (c.type, c.shapes, c.has_null) for name, c in stats.columns.items()}
        layout = (stats.structures, columns)
        if layout == self._settled_for:
            return
        self._schema = binding.settle(self._schema, lambda: [rows])
        self._settled_for = None if binding.depends_on_values(self._schema) else layout

    def _column(self, outputs: list[Any]) -> pa.Array:
        """Join the batches' outputs, adding probabilities and classes for a classifier."""
        if self._task is None:
            return _join(outputs)
        scores = list(map(_losses.scores_of, outputs))
        joined = np.concatenate(scores) if isinstance(scores[0], np.ndarray) else None
        decided = self._task.decide(joined, self._schema.probabilities)
        return pa.StructArray.from_arrays([_join(outputs), *decided], predictions.SEVERAL)

    def run(self, features: Any, rows: int) -> Any:
        """Return the output for one batch as NumPy arrays."""
        operator = self._replica.operator
        with torch.no_grad():
            features = self._replica.upload(features)
            output = self._step(features)
            if self._by_forward:  # Other code returns just what it means to.
                output = self._row_parts.select(output, features, rows, operator.predict_batch)
            return tidy(output, rows)

    def type_for(self, sample: pa.RecordBatch | None) -> pa.DataType | None:
        """Return the Arrow type of the predictions, or None if it cannot be determined.

        A sample with rows is predicted. Otherwise the type comes from the outputs that ``fit``
        recorded, or failing that from synthetic rows with the column types of the empty sample.
        """
        if sample is not None and sample.num_rows:
            return self.predict(sample).type
        if self._schema.outputs is None:
            return None if sample is None else self._type_by_trial(sample.schema)
        empty = nested.apply(lambda f: np.zeros((0, *f.shape), f.dtype), self._schema.outputs.tree)
        return self._column([empty]).type

    def _type_by_trial(self, schema: pa.Schema) -> pa.DataType | None:
        layers = self._replica.parts().layers.values()
        width = next((each.in_features for each in layers if isinstance(each, nn.Linear)), 2)
        widths = {name: len(members) for name, members in self._prepared.packed.items()}
        with contextlib.suppress(Exception):  # The model need not take made-up rows.
            cells = [_made_up(each.type, widths.get(each.name, width)) for each in schema]
            rows = [
                pa.array([cell] * 2, each.type) for cell, each in zip(cells, schema, strict=True)
            ]
            return self.predict(pa.record_batch(rows, schema=schema)).type
        return None


def _made_up(kind: pa.DataType, width: int) -> Any:
    if vectors.is_ml(kind):
        return {"type": 1, "values": [0.0] * width}
    if arrays.is_list(kind):
        return [_made_up(kind.value_type, width)] * width
    return pa.scalar(0, pa.int32() if pa.types.is_date(kind) else pa.int64()).cast(kind).as_py()


def tidy(output: Any, rows: int) -> Any:
    """Return a model's output as NumPy arrays with one entry a row, or raise."""
    found = per_row.arrays_of(output)
    if found is None:
        if isinstance(output, Mapping):
            what = f"has only {list(output)}"
        else:
            what = f"is a {type(output).__name__}"
        raise TypeError(
            f"The model's output {what}, which cannot be a prediction. "
            "Override predict_batch in a TrainingOperator to return tensors."
        )
    return _as_numpy(found, rows)


def _as_numpy(output: Any, rows: int) -> Any:
    if isinstance(output, torch.Tensor):
        narrow = output.dtype in (torch.bfloat16, torch.float16)
        # A copy, as the model may reuse that memory.
        output = (output.float() if narrow else output).numpy(force=True).copy()
    elif isinstance(output, Mapping):
        return {key: _as_numpy(each, rows) for key, each in output.items()}
    elif per_row.is_column(output):
        output = arrays.object_array(list(output))
    elif nested.is_sequence(output):
        return [_as_numpy(each, rows) for each in output]
    if rows == 1 and output.shape[:1] != (1,):  # A squeeze() has taken the batch axis too.
        output = output[None]
    if output.shape[:1] != (rows,):
        raise ValueError(
            f"The model's output has shape {output.shape} for a batch of {rows} rows. Predictions "
            "need one entry a row: override predict_batch in a TrainingOperator to return that."
        )
    return output.reshape(rows) if output.size == rows else output


def _join(outputs: list[Any]) -> pa.Array:
    def alike(*pieces: np.ndarray) -> list[np.ndarray]:
        # A batch of length 1 among longer ones has lost that axis.
        axes = max(piece.ndim for piece in pieces)
        return [piece.reshape(piece.shape + (1,) * (axes - piece.ndim)) for piece in pieces]

    def join(*pieces: np.ndarray) -> pa.Array:
        if len({piece.shape[1:] for piece in pieces}) == 1:
            return predictions.to_column(np.concatenate(pieces))
        return pa.concat_arrays([predictions.to_column(piece) for piece in alike(*pieces)])

    return predictions.to_column(nested.apply(join, *outputs))
