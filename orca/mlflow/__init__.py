"""A trained model as an MLflow pyfunc, with its signatures and with orca's code inside."""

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

from mlflow import pyfunc

from orca._arrow import nested, shards
from orca._driver.trained_model import TrainedModel, frozen_of, load_model
from orca._runtime import files
from orca._runtime.cluster import shipping
from orca._serving import folder
from orca.mlflow._pyfunc import Pyfunc, signature_of
from orca.mlflow._requirements import requirements

__all__ = ["log_model", "save_model"]


def log_model(model: Any, name: str = "model", **keywords: Any) -> Any:
    """Log an estimator or a TrainedModel in the active run, and return MLflow's ModelInfo.

    The keywords are those of ``mlflow.pyfunc.log_model``, such as ``registered_model_name``.
    """
    name = keywords.pop("artifact_path", name)  # As MLflow 2 calls it.
    key = "name" if "name" in inspect.signature(pyfunc.log_model).parameters else "artifact_path"
    with _prepared(model, keywords) as given:
        return pyfunc.log_model(**{key: name}, **given)


def save_model(model: Any, path: files.Location, **keywords: Any) -> None:
    """Write an estimator or a TrainedModel to a new local folder, as an MLflow model."""
    with _prepared(model, keywords) as given:
        pyfunc.save_model(str(path), **given)


def _load_pyfunc(path: str) -> Pyfunc:
    """MLflow calls this by its name, which stored models keep."""
    return Pyfunc(load_model(path))


@contextlib.contextmanager
def _prepared(model: Any, keywords: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory(prefix="orca-") as temporary:
        data = Path(temporary, "model")
        code = Path(temporary, "orca")
        if isinstance(model, TrainedModel):
            folder.write(data, frozen_of(model))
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
            given["signature"] = signature_of(model)
        if not {"pip_requirements", "conda_env"} & set(given):
            extra = given.pop("extra_pip_requirements", ())
            extra = [f"-r {extra}"] if isinstance(extra, str) else extra
            given["pip_requirements"] = requirements(frozen_of(model).packages, extra)
        yield {"loader_module": __name__, "data_path": str(data), **given}


def _for_json(example: Any) -> Any:
    """MLflow stores an example as JSON, which has no decimals."""
    if shards.is_frame(example):
        return example.apply(lambda each: each.map(_for_json) if each.dtype == object else each)
    return nested.apply(lambda leaf: str(leaf) if isinstance(leaf, Decimal) else leaf, example)
