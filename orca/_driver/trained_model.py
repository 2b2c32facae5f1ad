"""Loads an exported model, and predicts with it."""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch

from orca._arrow import predictions, shards
from orca._runtime import files
from orca._runtime.arguments import check_count
from orca._runtime.placement import Placement
from orca._serving import folder, from_mlflow, named
from orca._serving.exported_model import ExportedModel
from orca._serving.predictor import Predictor
from orca._serving.requests import ServingRequest
from orca.errors import DataError
from orca.table._encoder import TableEncoder, as_encoder

if TYPE_CHECKING:
    from orca._report.report import Report

_BATCH_SIZE = 1024


def load_model(path: files.Location) -> "TrainedModel":
    """Load a model that an estimator's ``export`` wrote, or that ``orca.mlflow`` logged.

    Loading runs the code that is stored in the folder, so load only folders that you trust.

    MLflow's URIs are resolved with its current tracking and registry URIs.
    ``models:/churn/latest``, and a logged model's id as in ``models:/m-...``, work too. Only a
    sharded model's download is kept, until the process ends.

    Args:
        path: The export's folder, as a path or an fsspec URL. Or one of MLflow's URIs, such as
            ``models:/churn/3``, ``models:/churn@champion`` or ``runs:/<run id>/model``.

    Returns:
        The model, ready to predict without Spark or Ray. That of a ``Recommender`` also has its
            ``recommend``, and that of a ``Forecaster`` its ``forecast`` and ``plot``.

    Examples:
        >>> import pandas as pd
        >>> import orca
        >>> from orca.learn.pytorch import Estimator
        >>> from orca.table import TableEncoder, TableNet
        >>> rows = pd.DataFrame({"age": [20, 30, 40, 50], "buys": ["no", "no", "yes", "yes"]})
        >>> with Estimator.from_torch(
        ...     model=TableNet, encoder=TableEncoder(), task="classification", backend="local"
        ... ) as est:
        ...     history = est.fit(rows, label_cols="buys")
        ...     folder = est.export("model")
        >>> model = orca.load_model(folder)
        >>> model.classes
        ['no', 'yes']
        >>> sorted(model.predict({"age": 35}))
        ['predicted_label', 'prediction', 'probability']
    """
    read = from_mlflow.read if from_mlflow.is_uri(path) else folder.read
    exported = read(path)
    with folder.opening(exported, path):
        model: TrainedModel = (exported.served_by or TrainedModel)(exported)
        return model


class TrainedModel:
    """An exported model, which predicts raw rows on the CPU without Spark or Ray.

    Get one from ``orca.load_model``.

    No creator and no operator's ``setup`` runs at loading, but ``initialization_hook`` does. The
    model is not compiled. Of a custom operator, the export keeps what ``predict_batch`` uses. What
    training changes of that must be in the operator's ``state_dict``, and ``fit`` warns if it is
    not.

    Your own code is stored with the values that it uses, such as a tokenizer. A table, a torch
    Dataset or an array of over 1,024 values in the config is stored as None, unless the model's
    code names its key outside ``__init__``. ``export`` warns of each table that it does store.

    The config's secrets are stored as ``(hidden)``, while training gets the real values. These
    count as secrets:

    - Text under a name that says so, at any depth, such as ``db_password``, ``hf_token``,
      ``apiKey`` or anything under ``credentials``.
    - The credential inside other text, such as a URL's password, ``password=...``, ``?sig=...``,
      ``Bearer ...`` or a PEM private key.
    - A copy of one of those, as in ``self.config`` or a module's ``hparams``. A short plain word
      such as ``admin`` is not looked for in copies.

    Names such as ``pad_token``, ``max_tokens`` and ``password_col`` are not secrets. Under a name
    such as ``sort_key``, only a value that looks random is one. If ``export`` takes a harmless
    value for a secret, rename its key.

    Examples:
        >>> import pandas as pd
        >>> from torch import nn
        >>> import orca
        >>> from orca.learn.pytorch import Estimator
        >>> rows = pd.DataFrame({"x": [0.0, 1.0], "y": [1.0, 3.0]})
        >>> est = Estimator.from_torch(model=nn.Linear(1, 1), task="regression", backend="local")
        >>> history = est.fit(rows, feature_cols="x", label_cols="y")
        >>> model = orca.load_model(est.export("linear"))
        >>> len(model.predict([{"x": 2.0}, {"x": 3.0}])["prediction"])
        2
        >>> est.shutdown()
    """

    def __init__(self, exported: ExportedModel) -> None:
        if not isinstance(exported, ExportedModel):
            raise TypeError("Call orca.load_model(path) to get a TrainedModel.")
        self._model = exported
        self._model.recipe.initialise(Placement())
        self._replica = self._model.build()
        recipe = self._model.recipe
        for embedder in recipe.encoding.embedders.values() if recipe.encoding else ():
            embedder.embed(["a"])  # It loads now, so that no request waits for it or fails on it.
        self._request = ServingRequest.of(
            self._model.schema.features, recipe.encoding, self._model.features
        )
        self._names = predictions.names_for(predictions.KEY, recipe.classifies)
        self._predictor = Predictor(self._replica, self._request.selection, _BATCH_SIZE)
        # Tokenizers, and models that keep a state, are not safe from several threads.
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model,)

    def __repr__(self) -> str:
        return f"<TrainedModel, from {self._request.keys} to {self._names}>"

    @property
    def module(self) -> Any:
        """The PyTorch module in evaluation mode, or all modules if there are several."""
        modules = self._replica.modules
        container = self._replica.container
        return modules[0] if container is None else container(modules)

    @property
    def config(self) -> dict[str, Any]:
        """The config of the estimator that exported the model."""
        return self._replica.recipe.config

    @property
    def encoder(self) -> TableEncoder | None:
        """The fitted encoder, if there is one."""
        encoding = self._model.recipe.encoding
        return None if encoding is None else as_encoder(encoding)

    @property
    def classes(self) -> list[Any] | None:
        """The class labels in the order of ``probability``, or None if there are no classes."""
        task = self._model.recipe.task
        return None if task is None or task.found is None else list(task.found.to_pylist())

    @property
    def data_versions(self) -> list[dict[str, Any]]:
        """The ``location`` and ``version`` of each DeltaTable that was trained on, oldest first."""
        versions = self._model.data_versions
        return [{"location": location, "version": version} for location, version in versions]

    def predict(self, rows: Any, *, batch_size: int = _BATCH_SIZE) -> Any:
        """Predict raw rows. It is safe to call this from several threads.

        The outputs are ``prediction`` and, for a classification, ``probability`` and
        ``predicted_label``.

        Keys may come in any order, and extra ones are ignored. Times and decimals may be text, and
        an integer may be a whole float. A model that was trained on ``{"x": ...}`` shards or by a
        data creator takes the key ``"x"``, or ``"x[0]"`` and ``"x[1]"`` for several inputs.

        Args:
            rows: One row as a dict, or many as a list of dicts, a pandas frame or an Arrow table.
            batch_size: The number of rows that the model gets at a time.

        Returns:
            The outputs, as a dict of plain values for one dict, and otherwise as a pandas frame.
        """
        check_count("batch_size", batch_size)
        if isinstance(rows, Mapping):
            outputs = self._outputs([rows], batch_size).items()
            return {name: predictions.to_plain(each[0].as_py()) for name, each in outputs}
        import pandas

        column = self._predict(rows, batch_size)
        index = rows.index.copy() if shards.is_frame(rows) else range(len(column))
        return pandas.DataFrame(predictions.frame_columns(column), index=index, copy=False)

    def _outputs(self, rows: Any, batch_size: int) -> dict[str, pa.Array]:
        column = self._predict(rows, batch_size)
        parts = column.flatten() if len(self._names) > 1 else [column]
        return dict(zip(self._names, parts, strict=True))

    def _predict(self, rows: Any, batch_size: int) -> pa.Array:
        batch = self._request.batch(rows)
        with self._lock:
            self._predictor.restart(batch_size)
            column = self._predictor.predict(batch)
        kind = self._model.output_type
        return pa.nulls(len(column), kind) if pa.types.is_null(column.type) else column

    def encode(self, rows: Any) -> dict[str, np.ndarray]:
        """Turn raw rows into the model's inputs, for example to feed an ONNX export.

        Args:
            rows: The rows, in any form that ``predict`` accepts.

        Returns:
            One batch, as a dict from input name to NumPy array.

        Raises:
            DataError: If there are no rows, or if ``handle_invalid`` would skip one.
        """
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
        """Add predictions to a Spark DataFrame lazily, using the exported weights.

        Args:
            df: A Spark DataFrame, which may be a stream.
            feature_cols: The model's input columns. The default is those that it was trained on.
            batch_size: The number of rows that the model gets at a time.
            output_col: The name of the new column.
            output_type: The Spark type of the new column. The default is the type that
                ``export`` stored.

        Returns:
            A lazy DataFrame with the columns of ``df`` and the predictions.
        """
        from orca._driver import columns
        from orca._driver.sources.choice import require_dataframe

        check_count("batch_size", batch_size)
        df = require_dataframe(df)
        selection = columns.select_features(columns.state_of(self._model), feature_cols)
        from orca._driver.sources.spark import scoring

        return scoring.transform(df, self._model, selection, batch_size, output_col, output_type)

    def report(self, data: Any, *, by: str | None = None) -> "Report":
        """Measure a model that has a task, as an estimator's ``report`` does.

        Local rows are predicted in this process, and Spark's on one worker of the default back
        end. An export holds none of the estimator's own metrics. For those, or for other workers,
        use ``Estimator.from_trained(model, ...).report(data)``.

        Args:
            data: Rows with the feature and label columns that the model was trained on, such as a
                pandas frame or a Spark DataFrame.
            by: A column with at most 1,000 values, each of which gets metrics of its own.

        Returns:
            An ``orca.Report``, which shows itself in a notebook and can be saved as HTML.
        """
        from orca._driver import decisions

        return decisions.report_exported(self._model, data, by)


def export_of(model: TrainedModel) -> ExportedModel:
    """Return the export that a model was loaded from."""
    return model._model  # noqa: SLF001


def request_of(model: TrainedModel) -> ServingRequest:
    """Return the description of a model's input columns."""
    return model._request  # noqa: SLF001


def outputs_of(model: TrainedModel, rows: Any) -> dict[str, pa.Array]:
    """Predict the rows, and return the outputs as Arrow columns by name."""
    return model._outputs(rows, _BATCH_SIZE)  # noqa: SLF001
