"""Implements ``export``: stores the model, and checks the stored copy's predictions."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from orca._arrow import arrays, shards
from orca._arrow.batches import collected
from orca._arrow.selection import Columns
from orca._model.replica import Replica
from orca._runtime import files, randomness
from orca._runtime.log import warnings_to
from orca._runtime.redaction import HiddenSecretError
from orca._serving import folder, onnx_file, requirements
from orca._serving.exported_model import ExportedModel
from orca._serving.predictor import Predictor
from orca._serving.requests import ServingRequest
from orca._serving.servable import SnapshotModel
from orca.errors import CheckpointError

_ROWS = onnx_file.TRACED + max(onnx_file.CHECKED)
# Predictions that differ by less than this share of the largest one count as the same.
_ROUNDING = 1e-5


@dataclasses.dataclass
class _TestRun:
    """A test run: a full-precision replica, some rows, and its predictions for them."""

    replica: Replica
    request: ServingRequest
    rows: pa.RecordBatch | None
    answer: pa.Array | None = None
    # Why there is no answer. An error on the user's example rows is raised instead.
    failure: Exception | None = None

    @classmethod
    def of(cls, model: SnapshotModel, features: Columns | None, example: Any) -> "_TestRun":
        replica = _built(model)
        side = replica.schema.features
        encoding = replica.recipe.encoding
        if example is not None:
            example = _first_rows(example)
            features = features or _columns_of(example)
        request = ServingRequest.of(side, encoding, features)
        if not request.columns:
            raise ValueError(
                "Nothing says which columns this model takes. Call fit first, or pass example: "
                "a few rows with those columns alone."
            )
        if example is None:
            return cls(replica, request, request.made_up(_ROWS, encoding)).repeated_with(replica)
        rows = request.batch(example)
        answer = _predicted(replica, request, rows)
        if side is None and replica.applied is not None:
            replica.settle(replica.applied)
        return cls(replica, request, rows, answer)

    def repeated_with(self, replica: Replica) -> "_TestRun":
        """Return the test run of another replica on the same rows."""
        test_run = _TestRun(replica, self.request, self.rows)
        if self.rows is not None:
            try:
                with warnings_to(lambda _: None):
                    test_run.answer = _predicted(replica, self.request, self.rows)
            except Exception as error:
                test_run.failure = error
        return test_run

    def agrees_with(self, other: "_TestRun") -> bool:
        """Whether both gave the same predictions, or the same kind of error."""
        if self.answer is None or other.answer is None:
            return self.answer is other.answer and type(self.failure) is type(other.failure)
        return _are_alike(self.answer, other.answer)


def _are_alike(first: pa.Array, second: pa.Array) -> bool:
    """Whether two columns are equal but for rounding, which the weights' alignment can change."""
    if first.type != second.type or not first.is_valid().equals(second.is_valid()):
        return False
    if pa.types.is_struct(first.type):
        return all(map(_are_alike, first.flatten(), second.flatten()))
    if arrays.is_list(first.type):
        has_same_lengths = np.array_equal(arrays.lengths(first), arrays.lengths(second))
        return has_same_lengths and _are_alike(first.flatten(), second.flatten())
    if not pa.types.is_floating(first.type):
        return bool(first.equals(second))
    own, other = (each.to_numpy(zero_copy_only=False) for each in (first, second))
    size = np.abs(own[np.isfinite(own)]).max(initial=0)
    return bool(np.allclose(own, other, rtol=0, atol=_ROUNDING * size, equal_nan=True))


def _predicted(replica: Replica, request: ServingRequest, rows: pa.RecordBatch) -> pa.Array:
    with randomness.RNG_LOCK.take(), randomness.seeded(0):
        return Predictor(replica, request.selection, _ROWS).predict(rows)


def _built(model: SnapshotModel) -> Replica:
    plain = dataclasses.replace(model.settings, precision="32", compile=False)
    return dataclasses.replace(model, settings=plain).build()


def _first_rows(example: Any) -> Any:
    if hasattr(type(example), "mapInArrow"):
        head = example.limit(_ROWS)
        example = collected(head)
        if example is None:
            example = head.toPandas()
    example = [example] if isinstance(example, Mapping) else example
    if not hasattr(example, "__len__") or not len(example):
        raise ValueError("example must have at least one row: a dict, a list of them, or a table.")
    return example.iloc[:_ROWS] if shards.is_frame(example) else example[:_ROWS]


def _columns_of(example: Any) -> Columns:
    names = example.columns if shards.is_frame(example) else getattr(example, "column_names", None)
    return list(map(str, example[0] if names is None else names))


def to_folder(
    location: files.Location,
    model: SnapshotModel,
    features: Columns | None,
    example: Any,
    training: dict[str, Any],
) -> None:
    """Write the model in orca's own format, after checking that the copy predicts the same.

    ``training`` is what ``further_training.record`` returned.
    """
    test_run = _TestRun.of(model, features, example)
    if test_run.answer is None and not _rows_are_to_blame(test_run, model):
        reason = "No rows can be made up for it."
        failure = test_run.failure
        if failure is not None:
            reason = f"On made-up rows it fails: {type(failure).__name__}: {failure}"
        raise CheckpointError(
            f"Nothing shows that the model can predict, so it was not exported. {reason}\n"
            "If it needs real rows, pass a few as example."
        ) from test_run.failure
    replica = test_run.replica
    selection = test_run.request.selection
    kind = None if test_run.answer is None else test_run.answer.type
    if kind is None or pa.types.is_null(kind):
        kind = Predictor(replica, selection, 1).type_for(None)
    untried = _built(model)  # Predicting may leave rows in a model, or move its observers.
    untried.settle(replica.schema)
    exported = ExportedModel.of(untried, model.settings, selection.features, kind, training)
    _check_stored(exported, test_run)
    folder.write(location, exported)
    requirements.write(location, exported.packages)


def _rows_are_to_blame(test_run: _TestRun, model: SnapshotModel) -> bool:
    """Whether the test run failed because its rows are synthetic, and not because of the model.

    That is assumed if ``fit`` saw the model give outputs without taking labels, and the same rows
    fail in the same way in training mode.
    """
    schema = test_run.replica.schema
    took_labels = schema.labels and schema.labels.basis and schema.labels.basis.keywords
    if schema.outputs is None or took_labels:
        return False
    training = _built(model)
    training.set_training(True)
    return test_run.repeated_with(training).agrees_with(test_run)


def _check_stored(exported: ExportedModel, test_run: _TestRun) -> None:
    """Raise unless the stored model gives the same outcome as the original on the test rows."""
    try:
        copy = exported.build(settings=test_run.replica.settings)
        repeated = test_run.repeated_with(copy)
        if not repeated.agrees_with(test_run):
            raise repeated.failure or ValueError("its predictions differ")
    except HiddenSecretError as error:
        raise CheckpointError(f"The model was not exported. {error}") from error
    except Exception as error:
        raise CheckpointError(
            f"The model does not work once it is stored, so it was not exported: {error!r}. Keep "
            "all that it needs to predict in attributes that can be pickled. Secrets are not "
            "stored, so have it read those from the environment."
        ) from error


def predicts_alike(model: SnapshotModel, exported: ExportedModel) -> bool:
    """Whether a model gives the same outcome as an exported one, on made-up rows."""
    test_run = _TestRun.of(model, exported.features, None)
    copy = exported.build(settings=test_run.replica.settings)
    return test_run.repeated_with(copy).agrees_with(test_run)


def to_onnx(
    location: files.Location, model: SnapshotModel, features: Columns | None, example: Any
) -> None:
    """Write the network as an ONNX file."""
    onnx_file.require_packages()
    test_run = _TestRun.of(model, features, example)
    answer = test_run.answer
    if test_run.rows is None or answer is None or answer.null_count == len(answer):
        raise ValueError(
            "ONNX is traced with rows, and this model does not take made-up ones. Pass example: a "
            "few rows."
        ) from test_run.failure
    usable = test_run.rows.filter(answer.is_valid())
    batches = []
    start = 0
    for size in (onnx_file.TRACED, *onnx_file.CHECKED):
        rows = usable.take(np.arange(start, start + size) % usable.num_rows)
        inputs, _ = Predictor(test_run.replica, test_run.request.selection, size).inputs(rows)
        batches.append(inputs[0])
        start = onnx_file.TRACED
    onnx_file.write(location, test_run.replica, batches[0], batches[1:])
