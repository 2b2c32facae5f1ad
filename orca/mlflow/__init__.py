"""Store a trained model as an MLflow pyfunc, together with its signature and orca's code.

The model's requirements pin the installed versions of ``mlflow-skinny`` and of the packages that it
uses. A line of ``extra_pip_requirements`` adds a package, or replaces its pin.

The signature covers inputs and outputs, as Unity Catalog demands. It gives the inputs the type
``any``, because MLflow's own types refuse nulls, decimals, zones and pandas categories. orca checks
the columns itself.

In Python, pass the pyfunc a pandas frame or a list of dicts, with the names spelt as in training.
Over HTTP, send bytes as Base64. MLflow turns integers beside a None into floats, so give a column
of large ones pandas' type ``Int64``. Classes that are neither numbers nor booleans come back as
text.

The pyfunc of a ``Recommender`` or a ``Forecaster`` takes a table of events, and returns what their
``recommend`` or ``forecast`` does. The recommender's takes the params ``k`` and ``exclude_seen``.
If the forecaster has ``known`` columns, add the rows of the horizon, with ``is_future`` true.
Neither works in ``spark_udf``, which splits an entity's events.

``mlflow.pyfunc.spark_udf`` works, but is less exact than a model's ``transform``. It hands over
integers with nulls as floats, and times by the session's clock, on which one hour of the year is
ambiguous. It also fails on a row that ``handle_invalid`` skips.
"""

import contextlib
import importlib.util
import inspect
import tempfile
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

if importlib.util.find_spec("mlflow") is None:
    raise ImportError("orca.mlflow needs the extra mlflow: pip install mlflow", name="mlflow")

import pandas as pd
from mlflow import active_run, pyfunc, start_run

from orca._arrow import arrays, nested, shards
from orca._driver.trained_model import TrainedModel, export_of, load_model
from orca._runtime import files
from orca._runtime.cluster import shipping
from orca._serving import folder
from orca.mlflow._events import EventsPyfunc, ForecasterPyfunc, RecommenderPyfunc
from orca.mlflow._pyfunc import Pyfunc
from orca.mlflow._requirements import requirements

__all__ = ["log_model", "save_model"]


def log_model(model: Any, name: str = "model", **keywords: Any) -> Any:
    """Log a model with its config and its history, in the active MLflow run or else in a new one.

    The config becomes parameters, without its secrets, and an estimator's history becomes metrics.
    What the run has already, as from ``MLflowCallback``, is not logged again.

    If the run has other values under these names, as of a second model, the new ones get the
    model's name as a prefix: ``second.lr`` and ``second/train_loss``.

    Args:
        model: An estimator, a ``Recommender``, a ``Forecaster`` or a ``TrainedModel``.
        name: The model's name within the run. MLflow 2 calls it ``artifact_path``.
        **keywords: Keywords of ``mlflow.pyfunc.log_model``, such as ``registered_model_name``.

    Returns:
        MLflow's ``ModelInfo``.

    Examples:
        >>> import mlflow
        >>> import pandas as pd
        >>> from torch import nn
        >>> from orca.learn.pytorch import Estimator
        >>> from orca.mlflow import log_model
        >>> rows = pd.DataFrame({"x": [0.0, 1.0], "y": [1.0, 3.0]})
        >>> est = Estimator.from_torch(model=nn.Linear(1, 1), task="regression", backend="local")
        >>> history = est.fit(rows, feature_cols="x", label_cols="y")
        >>> with mlflow.start_run():
        ...     logged = log_model(est)  # mlflow.pyfunc.load_model(logged.model_uri) loads it.
        >>> logged.signature.inputs.input_names()
        ['x']
        >>> est.shutdown()
    """
    name = keywords.pop("artifact_path", name)  # As MLflow 2 calls it.
    key = "name" if "name" in inspect.signature(pyfunc.log_model).parameters else "artifact_path"
    with _prepared(model, keywords) as given, _run() as run:
        _log_training(run.info.run_id, name, model)
        return pyfunc.log_model(**{key: name}, **given)


def _run() -> contextlib.AbstractContextManager[Any]:
    """Return the active run, which is left open, or else a new one."""
    run = active_run()
    return start_run() if run is None else contextlib.nullcontext(run)


def _log_training(run_id: str, name: str, model: Any) -> None:
    # A served model imports this package, and has no use for these modules.
    from orca._driver.estimator import PyTorchRayEstimator
    from orca.events._front_end import FrontEnd
    from orca.mlflow import _tracking

    if isinstance(model, FrontEnd):
        model = model.estimator
    if isinstance(model, TrainedModel):  # An export has no history.
        _tracking.log_config(run_id, name, model.config)
    elif isinstance(model, PyTorchRayEstimator):
        _tracking.log_config(run_id, name, model._driver.state.recipe.config)  # noqa: SLF001
        _tracking.log_history(run_id, name, model.history)


def save_model(model: Any, path: files.Location, **keywords: Any) -> None:
    """Write a model to a local folder, in MLflow's format.

    Args:
        model: An estimator, a ``Recommender``, a ``Forecaster`` or a ``TrainedModel``.
        path: The folder, which must be new.
        **keywords: Keywords of ``mlflow.pyfunc.save_model``, such as ``input_example``.

    Examples:
        >>> import os
        >>> import pandas as pd
        >>> from torch import nn, optim
        >>> from orca.learn.pytorch import Estimator
        >>> from orca.mlflow import save_model
        >>> estimator = Estimator.from_torch(
        ...     model=nn.Linear(1, 1),
        ...     optimizer=lambda model, config: optim.SGD(model.parameters(), lr=0.1),
        ...     loss=nn.MSELoss(),
        ...     backend="local",
        ... )
        >>> rows = pd.DataFrame({"x": [0.0, 1.0], "y": [1.0, 3.0]})
        >>> _ = estimator.fit(rows, feature_cols="x", label_cols="y")
        >>> save_model(estimator, "model")
        >>> os.path.exists("model/MLmodel")
        True
    """
    with _prepared(model, keywords) as given:
        pyfunc.save_model(str(path), **given)


def _load_pyfunc(path: str) -> Pyfunc | EventsPyfunc:
    """Load a stored model. MLflow calls this function by name, so it must not be renamed."""
    return _pyfunc_of(load_model(path))


def _pyfunc_of(model: TrainedModel) -> Pyfunc | EventsPyfunc:
    if hasattr(model, "recommend"):
        return RecommenderPyfunc(model)
    if hasattr(model, "forecast"):
        return ForecasterPyfunc(model)
    return Pyfunc(model)


@contextlib.contextmanager
def _prepared(model: Any, keywords: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Export the model and orca's code to a temporary folder, and yield MLflow's keywords."""
    with tempfile.TemporaryDirectory(prefix="orca-") as temporary:
        data = Path(temporary, "model")
        code = Path(temporary, "orca")
        if isinstance(model, TrainedModel):
            folder.write(data, export_of(model))
        elif hasattr(model, "recommend") or hasattr(model, "forecast"):
            model = load_model(model.export(data))
        elif hasattr(model, "export") and hasattr(model, "fit"):
            model.export(data, example=keywords.get("input_example"))
            model = load_model(data)
        else:
            raise TypeError(
                f"model must be an estimator or a TrainedModel, not a {type(model).__name__}."
            )
        for name, text in shipping.own_files().items():
            (code / name).parent.mkdir(parents=True, exist_ok=True)
            (code / name).write_bytes(text)
        given = {key: each for key, each in keywords.items() if each is not None}
        given["code_paths"] = [*given.get("code_paths", ()), str(code)]
        if "input_example" in given:
            given["input_example"] = _for_json(given["input_example"])
        if "signature" not in given:
            given["signature"] = _pyfunc_of(model).signature()
        if not {"pip_requirements", "conda_env"} & set(given):
            extra = given.pop("extra_pip_requirements", ())
            if isinstance(extra, str):  # The path of a requirements file.
                extra = [f"-r {extra}"]
            given["pip_requirements"] = requirements(export_of(model).packages, extra)
        yield {"loader_module": __name__, "data_path": str(data), **given}


def _cells_for_json(column: pd.Series) -> pd.Series:
    if not (column.dtype == object or isinstance(column.dtype, pd.ArrowDtype)):
        return column
    cells = arrays.object_array([_for_json(cell) for cell in column])
    return pd.Series(cells, column.index)


def _for_json(example: Any) -> Any:
    """Replace an input example's decimals by strings, because MLflow stores it as JSON."""
    if shards.is_frame(example):
        return example.apply(_cells_for_json)
    return nested.apply(lambda leaf: str(leaf) if isinstance(leaf, Decimal) else leaf, example)
