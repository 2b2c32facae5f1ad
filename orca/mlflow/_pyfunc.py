"""Builds a model's MLflow signature, and wraps the model as an MLflow pyfunc."""

import base64
import sys
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Object, Property, Schema

from orca._arrow import arrays, predictions
from orca._arrow.encoding import values
from orca._driver.trained_model import TrainedModel, export_of, outputs_of, request_of
from orca._serving.exported_model import ExportedModel
from orca.errors import DataError


def _signature_of(model: TrainedModel) -> ModelSignature:
    """Return the MLflow signature: the model's input and output columns."""
    stored = export_of(model)
    kind = stored.output_type
    if kind is None:
        raise ValueError(
            "The type of this model's output is not known, so it has no signature. Log the "
            "estimator with input_example: a few rows."
        )
    names = predictions.names_for(predictions.KEY, stored.recipe.classifies)
    kinds = [field.type for field in kind] if len(names) > 1 else [kind]
    outputs = [ColSpec(_output(each), name) for name, each in zip(names, kinds, strict=True)]
    return ModelSignature(Schema(_inputs(model, stored)), Schema(outputs))


def _inputs(model: TrainedModel, stored: ExportedModel) -> list[ColSpec]:
    """Return the input columns with the type ``any``, so that orca checks the types itself.

    MLflow's own types reject valid input: nulls, decimals, time zones, pandas categories, and an
    empty column of text, which pandas reads as floats.
    """
    specs = {}
    for name, column in request_of(model).columns.items():
        # Only where a column is an Array does MLflow take a dict with a list in it for one row.
        is_array = _is_tensor(column.type) and not _takes_nulls(stored, name)
        struct, dot, _ = column.name.partition(".")
        kind = Array(AnyType()) if is_array else AnyType()
        specs[column.name] = ColSpec(kind, column.name, required=not dot)
        if dot and struct:  # A field may come by its dotted name, or inside its struct.
            specs.setdefault(struct, ColSpec(AnyType(), struct, required=False))
    return list(specs.values())


def _is_tensor(kind: pa.DataType | None) -> bool:
    if kind is None or not arrays.is_list(kind):
        return False
    return values.family(arrays.leaf_type(kind)) != "text"


def _takes_nulls(stored: ExportedModel, name: str) -> bool:
    """Whether a column's values may be missing. MLflow's Array refuses pandas' NaN for that."""
    if stored.recipe.encoding is None:
        return stored.settings.handle_invalid != "error"
    return bool(stored.recipe.encoding.by_name[name].nulls)


def _output(kind: pa.DataType) -> Any:
    if arrays.is_list(kind):
        return Array(_output(kind.value_type))
    if pa.types.is_struct(kind):
        return Object([Property(field.name, _output(field.type)) for field in kind])
    if pa.types.is_floating(kind):
        return DataType.double if kind == pa.float64() else DataType.float
    if pa.types.is_integer(kind):
        return DataType.long
    if pa.types.is_binary(kind):
        return DataType.binary
    return DataType.boolean if pa.types.is_boolean(kind) else DataType.string


def _cells(column: pa.Array) -> Any:
    if _output(column.type) == DataType.string:  # Also classes that JSON has no type for.
        return arrays.object_array(column.cast(pa.string()).to_pylist())
    plain = pa.types.is_floating(column.type) or not column.null_count
    if plain and not pa.types.is_nested(column.type):
        return column.to_numpy(zero_copy_only=False)
    return arrays.object_array(column.to_pylist())


class Pyfunc:
    """The object that MLflow calls to predict. It wraps a TrainedModel."""

    def __init__(self, model: TrainedModel) -> None:
        self._model = model
        self._float_categories = _float_categories(export_of(model))

    def signature(self) -> ModelSignature:
        """Return the model's input and output columns."""
        return _signature_of(self._model)

    def get_raw_model(self) -> TrainedModel:
        """Return the TrainedModel, for MLflow's method of this name."""
        return self._model

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """Return the model's outputs as a pandas frame."""
        if isinstance(model_input, pd.DataFrame):
            model_input = self._restored(model_input)
        if (task := spark_task()) is not None:
            return self._in_udf(model_input, task.getLocalProperty("spark.sql.session.timeZone"))
        return _frame(outputs_of(self._model, model_input), getattr(model_input, "index", None))

    def _restored(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Undo what JSON and MLflow's check of the signature do to values."""
        rows = rows.copy(deep=False)
        for each in request_of(self._model).columns.values():
            if each.type is None or each.name not in rows:
                continue
            if pa.types.is_binary(each.type) or pa.types.is_large_binary(each.type):
                rows[each.name] = rows[each.name].map(_as_bytes)
        for name, categories in self._float_categories.items():
            if name in rows and _was_float32(rows[name], categories):
                rows[name] = rows[name].astype(np.float32)
        return rows

    def _in_udf(self, rows: pd.DataFrame, zone: str | None) -> Any:
        """Predict inside ``spark_udf``: restore time zones, and return a shape that it accepts."""
        for each in request_of(self._model).columns.values():
            zoned = each.type is not None and getattr(each.type, "tz", None)
            if zoned and each.name in rows and rows[each.name].dtype.kind == "M":
                rows = rows.assign(**{each.name: _in_zone(rows[each.name], zone)})
        outputs = outputs_of(self._model, rows)
        frame = _frame(outputs)
        last = list(outputs.values())[-1]
        if last.null_count and _output(last.type) not in (DataType.float, DataType.double):
            raise DataError(
                "handle_invalid skips a row, and MLflow's spark_udf cannot give it a null of "
                "this type. Leave such rows out, or use the model's transform."
            )
        if len(outputs) > 1 or not pa.types.is_nested(last.type):
            return frame
        # For a single nested output, spark_udf expects its fields or items as the frame's columns.
        if pa.types.is_struct(last.type):
            fields = dict(zip((field.name for field in last.type), last.flatten(), strict=True))
            return _frame(outputs | fields)
        if arrays.is_list(last.type.value_type):
            return last.to_pylist()
        shapes = arrays.shapes(last)
        if len(shapes) != 1:
            return frame
        return pd.concat([frame, pd.DataFrame(arrays.to_dense(last, shapes.pop()))], axis=1)


def spark_task() -> Any:
    """Return the context of the Spark task that this runs in, if any, without importing pyspark."""
    context = getattr(sys.modules.get("pyspark"), "TaskContext", None)
    return None if context is None else context.get()


def _as_bytes(cell: object) -> object:
    """Decode a cell of bytes, which a request to MLflow's server sends as Base64."""
    return base64.b64decode(cell) if isinstance(cell, str) else cell


def _float_categories(stored: ExportedModel) -> dict[str, np.ndarray]:
    """Return the known values of each categorical column of float64."""
    encoding = stored.recipe.encoding
    if encoding is None:
        return {}
    return {
        column.name: np.array(encoding.vocabularies[column.owner].values.to_pylist())
        for column in encoding.fitted
        if column.owner is not None and column.type == pa.float64()
    }


def _was_float32(column: pd.Series, categories: np.ndarray) -> bool:
    """Whether MLflow widened a float32 column, so that its values miss their categories."""
    if column.dtype != np.float64:
        return False
    wide = column.dropna().to_numpy()
    with np.errstate(over="ignore"):
        return bool((wide.astype(np.float32) == wide).all() and not np.isin(wide, categories).all())


def _in_zone(times: pd.Series, zone: str | None) -> pd.Series:
    """Attach the session's time zone, which Spark strips from the times that a UDF gets."""
    if times.dt.tz is not None:
        return times
    import dateutil.tz

    local = zone or dateutil.tz.tzlocal()
    return times.dt.tz_localize(local, ambiguous=True, nonexistent="shift_forward")


def _frame(columns: dict[str, pa.Array], index: Any = None) -> pd.DataFrame:
    index = index if isinstance(index, pd.Index) else None
    return pd.DataFrame({name: _cells(each) for name, each in columns.items()}, index)
