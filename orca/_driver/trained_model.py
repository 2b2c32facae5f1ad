"""An exported model as users know it."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from orca._arrow import predictions, shards
from orca._arrow.encoding import fitting
from orca._arrow.selection import Selection, parse_columns
from orca._runtime import files
from orca._runtime.arguments import check_count
from orca._runtime.placement import Placement
from orca._serving import folder, named
from orca._serving.frozen import Frozen
from orca._serving.per_row import RowParts
from orca._serving.predictor import Predictor
from orca._serving.requests import ServingRequest
from orca.errors import DataError
from orca.table._encoder import TableEncoder, as_encoder

_BATCH_SIZE = 1024


def load_model(path: files.Location) -> "TrainedModel":
    """Read what ``export`` wrote. It runs the code that is stored there, so trust the folder."""
    frozen = folder.read(path)
    with folder.opening(frozen, path):
        return TrainedModel(frozen)


class TrainedModel:
    """Scores raw rows on the CPU, without Spark or Ray. ``orca.load_model`` gives one."""

    def __init__(self, frozen: Frozen) -> None:
        if not isinstance(frozen, Frozen):
            raise TypeError("Call orca.load_model(path) to get a TrainedModel.")
        self._frozen = frozen
        self._model = frozen.open()
        self._model.recipe.initialise(Placement())
        self._replica = self._model.build()
        recipe = self._model.recipe
        self._request = ServingRequest.of(
            self._model.schema.features, recipe.encoding, self._model.features
        )
        self._names = predictions.names_for(predictions.KEY, recipe.classifies)
        self._row_parts = RowParts()
        # Tokenizers, and models that keep a state, are not safe from several threads.
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainedModel, (self._frozen,)

    def __repr__(self) -> str:
        return f"<TrainedModel, from {self._request.keys} to {self._names}>"

    @property
    def module(self) -> Any:
        """The module in evaluation mode, or all the modules."""
        modules = self._replica.modules
        container = self._replica.container
        return modules[0] if container is None else container(modules)

    @property
    def config(self) -> dict[str, Any]:
        """The estimator's config."""
        return self._replica.recipe.config

    @property
    def encoder(self) -> TableEncoder | None:
        """The fitted encoder, if there is one."""
        encoding = self._model.recipe.encoding
        return None if encoding is None else as_encoder(encoding)

    @property
    def classes(self) -> list[Any] | None:
        """The classes in the order of ``probability``, if there are any."""
        task = self._model.recipe.task
        return None if task is None or task.found is None else list(task.found.to_pylist())

    def predict(self, rows: Any, *, batch_size: int = _BATCH_SIZE) -> Any:
        """Return the outputs of raw rows: ``prediction``, and with classes also the other two.

        A dict is one row, and gives a dict of plain values. A list of dicts, a pandas frame or an
        Arrow table gives a pandas frame. Any thread may call this.
        """
        check_count("batch_size", batch_size)
        if isinstance(rows, Mapping):
            outputs = self._outputs([rows], batch_size).items()
            return {name: predictions.to_plain(each[0].as_py()) for name, each in outputs}
        import pandas

        column = self._predict(rows, batch_size)
        index = rows.index if shards.is_frame(rows) else range(len(column))
        return predictions.attach(pandas.DataFrame(index=index), column)

    def _outputs(self, rows: Any, batch_size: int) -> dict[str, pa.Array]:
        column = self._predict(rows, batch_size)
        parts = column.flatten() if len(self._names) > 1 else [column]
        return dict(zip(self._names, parts, strict=True))

    def _predict(self, rows: Any, batch_size: int) -> pa.Array:
        batch = self._request.batch(rows)
        with self._lock:
            selection = self._request.selection
            predictor = Predictor(self._replica, selection, batch_size, row_parts=self._row_parts)
            column = predictor.predict(batch)
        kind = self._model.output_type
        return pa.nulls(len(column), kind) if pa.types.is_null(column.type) else column

    def encode(self, rows: Any) -> dict[str, np.ndarray]:
        """Return the model's inputs for raw rows, as one batch of NumPy arrays by name."""
        batch = self._request.batch([rows] if isinstance(rows, Mapping) else rows)
        with self._lock:
            predictor = Predictor(self._replica, self._request.selection, max(batch.num_rows, 1))
            batches, kept = predictor.inputs(batch)
        if kept is not None or not batches:
            raise DataError(
                "There are no rows to encode."
                if kept is None
                else f"Row {np.argmin(kept)} has a null that handle_invalid skips, so the arrays "
                "would not line up with the rows. Leave such rows out."
            )
        tensors = named.inputs(self._replica, batches[0])
        return {
            n: (t.float() if t.dtype == torch.bfloat16 else t).numpy() for n, t in tensors.items()
        }

    def transform(
        self,
        df: Any,
        feature_cols: Any = None,
        *,
        batch_size: int = _BATCH_SIZE,
        output_col: str = "prediction",
        output_type: Any = None,
    ) -> Any:
        """Return a lazy Spark DataFrame, or a stream, with predictions from the exported weights.

        The arguments are those of the estimator's ``transform``.
        """
        from orca._driver.sources.choice import require_dataframe

        check_count("batch_size", batch_size)
        df = require_dataframe(df)
        given = parse_columns("feature_cols", feature_cols)
        selection = Selection(given or self._model.features)
        if (encoding := self._model.recipe.encoding) is not None:
            selection = fitting.features_for(encoding, Selection(given))
        from orca._driver.sources.spark import scoring

        return scoring.transform(df, self._model, selection, batch_size, output_col, output_type)


def frozen_of(model: TrainedModel) -> Frozen:
    """Return what a model was loaded from."""
    return model._frozen  # noqa: SLF001


def request_of(model: TrainedModel) -> ServingRequest:
    """Return the columns that a model takes."""
    return model._request  # noqa: SLF001


def outputs_of(model: TrainedModel, rows: Any) -> dict[str, pa.Array]:
    """Return what ``predict`` does, as Arrow columns by name."""
    return model._outputs(rows, _BATCH_SIZE)  # noqa: SLF001
