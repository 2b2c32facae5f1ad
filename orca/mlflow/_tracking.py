"""Adds a model's config and history to an MLflow run, which may have some of them already."""

import collections
import math
import statistics
import time
from collections.abc import Mapping
from typing import Any

import mlflow
from mlflow.entities import Metric, Param

from orca._runtime import redaction
from orca.learn.pytorch.callbacks._loggers import numbers_in
from orca.learn.pytorch.callbacks._mlflow import as_parameters, valid_key

# The values of each metric, by epoch.
Curves = dict[str, dict[int, float]]


def log_config(run_id: str, name: str, config: Mapping[str, Any]) -> None:
    """Log the config as parameters. A key that the run has with another value gets a prefix."""
    client = mlflow.MlflowClient()
    logged = client.get_run(run_id).data.params
    new = []
    for key, text in as_parameters(redaction.hide(config)):
        if logged.get(key, text) != text:  # MLflow refuses to change a parameter.
            key = valid_key(f"{name}.{key}")
        if key not in logged:
            new.append(Param(key, text))
    client.log_batch(run_id, params=new)


def log_history(run_id: str, name: str, history: list[Any]) -> None:
    """Log the epochs that the run lacks. If it has another model's, these get a prefix."""
    client = mlflow.MlflowClient()
    curves = _curves(history)
    logged = _logged(client, run_id, curves)
    if any(_differ(curves[key], logged[key]) for key in curves):
        curves = {valid_key(f"{name}/{key}"): curve for key, curve in curves.items()}
        logged = _logged(client, run_id, curves)
    now = int(1000 * time.time())
    new = []
    for key, curve in curves.items():
        for epoch, value in curve.items():
            if epoch not in logged[key]:
                new.append(Metric(key, value, now, epoch))
    client.log_batch(run_id, metrics=new)


def _curves(history: list[Any]) -> Curves:
    """Return a history's numbers. Where it has them for each worker, return their mean."""
    values = collections.defaultdict(list)
    for entry in history:
        for stats in entry if isinstance(entry, list) else [entry]:
            for key, value in numbers_in(stats).items():
                values[valid_key(key), stats["epoch"]].append(value)
    curves: Curves = collections.defaultdict(dict)
    for (key, epoch), of_workers in values.items():
        curves[key][epoch] = statistics.mean(of_workers)
    return curves


def _logged(client: mlflow.MlflowClient, run_id: str, curves: Curves) -> Curves:
    """Return what the run has under the names of these curves."""
    logged = {}
    for key in curves:
        logged[key] = {each.step: each.value for each in client.get_metric_history(run_id, key)}
    return logged


def _differ(own: dict[int, float], logged: dict[int, float]) -> bool:
    for epoch in own.keys() & logged.keys():
        # Some stores keep single precision, or the largest float in the place of infinity.
        if math.isfinite(own[epoch]) and not math.isclose(own[epoch], logged[epoch], rel_tol=1e-6):
            return True
    return False
