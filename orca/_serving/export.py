"""``export``: builds the model, tries it on some rows, and writes what gives the same answers."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from orca import _files
from orca._columnar import shards
from orca._columnar.selection import Columns
from orca._log import warn, warnings_to
from orca._model import randomness
from orca._model.replica import Replica
from orca._serving import onnx_file
from orca._serving.bundle import Bundle
from orca._serving.frozen import Frozen
from orca._serving.predictor import Predictor
from orca._serving.requests import Request
from orca.errors import CheckpointError

_ROWS = onnx_file.TRACED + max(onnx_file.CHECKED)


@dataclasses.dataclass
class _Trial:
    """A replica in full precision, and rows that it has predicted."""

    replica: Replica
    request: Request
    rows: pa.RecordBatch | None = None
    answer: pa.Array | None = None

    @classmethod
    def of(cls, bundle: Bundle, features: Columns | None, example: Any) -> "_Trial":
        replica = _built(bundle)
        side, encoding = replica.schema.features, replica.recipe.encoding
        if example is not None:
            example = _first_rows(example)
            features = features or _columns_of(example)
        request = Request.of(side, encoding, features)
        if not request.columns:
            raise ValueError(
                "Nothing says which columns this model takes. Call fit first, or pass example: "
                "a few rows with those columns alone."
            )
        trial = cls(replica, request)
        if example is not None:
            trial._try(request.batch(example), settle=side is None)
        else:
            with contextlib.suppress(Exception), warnings_to(lambda _: None):
                trial._try(request.made_up(_ROWS, encoding))  # The model need not take them.
        return trial

    def _try(self, rows: pa.RecordBatch, settle: bool = False) -> None:
        self.answer, self.rows = self.predicted(self.replica, rows), rows
        if settle and self.replica.applied is not None:
            self.replica.schema = self.replica.applied

    def predicted(self, replica: Replica, rows: pa.RecordBatch) -> pa.Array:
        with randomness.TURNS.take(), randomness.seeded(0):
            return Predictor(replica, self.request.selection, _ROWS).predict(rows)


def _built(bundle: Bundle) -> Replica:
    plain = dataclasses.replace(bundle.settings, precision="32", compile=False)
    return dataclasses.replace(bundle, settings=plain).build()


def _first_rows(example: Any) -> Any:
    if hasattr(type(example), "mapInArrow"):
        head = example.limit(_ROWS)
        example = head.toArrow() if hasattr(type(head), "toArrow") else head.toPandas()
    example = [example] if isinstance(example, Mapping) else example
    if not hasattr(example, "__len__") or not len(example):
        raise ValueError("example must have at least one row: a dict, a list of them, or a table.")
    return example.iloc[:_ROWS] if shards.is_frame(example) else example[:_ROWS]


def _columns_of(example: Any) -> Columns:
    names = example.columns if shards.is_frame(example) else getattr(example, "column_names", None)
    return list(map(str, example[0] if names is None else names))


def freeze(bundle: Bundle, features: Columns | None, example: Any = None) -> Frozen:
    """Return the model as ``export`` stores it, checked against the one that was built."""
    trial = _Trial.of(bundle, features, example)
    replica, selection = trial.replica, trial.request.selection
    kind = None if trial.answer is None else trial.answer.type
    if kind is None or pa.types.is_null(kind):
        kind = Predictor(replica, selection, 1).type_for(None)
    if trial.rows is None and replica.overrides.output:
        warn(
            "The model does not take made-up rows, so its export was not tried. Pass example: a "
            "few rows."
        )
    untried = _built(bundle)  # Predicting may leave rows in a model, or move its observers.
    untried.schema = replica.schema
    frozen = Frozen.of(untried, bundle.settings, selection.features, kind)
    if trial.rows is not None and trial.answer is not None:
        copy = dataclasses.replace(frozen.open(), settings=replica.settings).build()
        try:
            with warnings_to(lambda _: None):
                answer = trial.predicted(copy, trial.rows)
            # As text, so that NaN equals NaN.
            if repr(answer.to_pylist()) != repr(trial.answer.to_pylist()):
                raise ValueError("its predictions differ")
        except Exception as error:
            raise CheckpointError(
                f"The model does not work once it is stored, so it was not exported: {error!r}. "
                "Keep all that it needs to predict in attributes that can be pickled."
            ) from error
    return frozen


def to_onnx(
    location: _files.Location, bundle: Bundle, features: Columns | None, example: Any
) -> None:
    """Write the network as an ONNX file."""
    onnx_file.require_packages()
    trial = _Trial.of(bundle, features, example)
    if trial.rows is None or trial.answer is None or trial.answer.null_count == len(trial.answer):
        raise ValueError(
            "ONNX is traced with rows, and this model does not take made-up ones. Pass example: a "
            "few rows."
        )
    usable, batches, start = trial.rows.filter(trial.answer.is_valid()), [], 0
    for size in (onnx_file.TRACED, *onnx_file.CHECKED):
        rows = usable.take(np.arange(start, start + size) % usable.num_rows)
        batches.append(Predictor(trial.replica, trial.request.selection, size).inputs(rows)[0][0])
        start = onnx_file.TRACED
    onnx_file.write(location, trial.replica, batches[0], batches[1:])
