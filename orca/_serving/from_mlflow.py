"""Reads the export inside a model that was logged to MLflow."""

import atexit
import contextlib
import importlib.util
import os
import tempfile

from orca._runtime import files, redaction
from orca._serving import folder
from orca._serving.exported_model import ExportedModel
from orca.errors import CheckpointError

# What an MLmodel file names as the loader of orca's models, in every release.
_LOADER = "orca.mlflow"


def is_uri(location: files.Location) -> bool:
    """Whether a location is in MLflow's registry, or in one of its runs."""
    return os.fspath(location).startswith(("models:/", "runs:/"))


def read(location: files.Location) -> ExportedModel:
    """Download a model to a temporary folder, and read its export into memory."""
    uri = os.fspath(location)
    if importlib.util.find_spec("mlflow") is None:
        raise ImportError(f"{uri} needs the extra mlflow: pip install mlflow", name="mlflow")
    import mlflow.artifacts

    with contextlib.ExitStack() as stack:
        temporary = stack.enter_context(tempfile.TemporaryDirectory(prefix="orca-"))
        try:
            download = mlflow.artifacts.download_artifacts(uri, dst_path=temporary)
        except Exception as error:  # Each kind of store raises errors of its own.
            message = (
                f"MLflow cannot fetch {uri}: {error}\nCheck the URI, and that MLflow's tracking "
                f"URI is the one that has the model. It is {mlflow.get_tracking_uri()}"
            )
            raise CheckpointError(redaction.Secrets().in_text(message)) from error
        export = _export_in(download, uri)
        try:
            model = folder.read(export)
        except CheckpointError as error:
            raise CheckpointError(str(error).replace(export, uri)) from None
        if model.weights:  # They stay on the disk.
            atexit.register(stack.pop_all().close)
        return model


def _export_in(download: str, uri: str) -> str:
    """Return the folder of the export in a download, or raise if it is not orca's model."""
    from mlflow.models import Model

    download = files.normalise(download)
    if os.path.isfile(os.path.join(download, folder.MANIFEST)):  # Logged as plain artifacts.
        return download
    if not os.path.isfile(os.path.join(download, "MLmodel")):
        raise CheckpointError(
            f"{uri} is not a model: it has no MLmodel file. Pass the model_uri that log_model "
            "returned."
        )
    flavors = Model.load(download).flavors
    pyfunc = flavors.get("python_function", {})
    if pyfunc.get("loader_module") != _LOADER:
        raise CheckpointError(
            f"{uri} is not a model that orca.mlflow logged: its flavors are {sorted(flavors)}. "
            "Load it with MLflow's own load_model."
        )
    return os.path.join(download, pyfunc["data"])
