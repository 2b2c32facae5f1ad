"""Logs to MLflow on the driver, for MLflowCallback. A failing server never stops training."""

import contextlib
import dataclasses
import datetime
import enum
import numbers
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from orca._runtime import redaction
from orca._runtime.cluster import environment
from orca._runtime.log import logger
from orca.learn.pytorch.callbacks._base import DriverHandler, Save

# By default, MLflow's client retries a dead server for minutes.
_SHORT_TIMEOUTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
# Environment variables are global to the process, and a search's trials log from several threads.
_variables = threading.RLock()
_PAUSE_SECONDS = 30.0
_SHOWN = str | numbers.Number | os.PathLike | enum.Enum | datetime.date | datetime.timedelta
_KEY_LENGTH = 250
_VALUE_LENGTH = 500


def _unset(variables: dict[str, str]) -> dict[str, str]:
    """Return the variables that the user has not set."""
    return {name: value for name, value in variables.items() if name not in os.environ}


def valid_key(name: str) -> str:
    """Return a name as a valid MLflow key: only allowed characters, and no ``..`` path step."""
    steps = re.sub(r"[^\w\-. /]", "_", name)[:_KEY_LENGTH].split("/")
    return "/".join(step if step.strip(".") and step[:2] != ".." else f"_{step}" for step in steps)


def as_parameters(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the key and the text of a parameter for each value of a nested, redacted config."""
    for key, value in values.items():
        name = f"{prefix}{key}"
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        if isinstance(value, Mapping) and 0 < len(value) <= 50 and name.count(".") < 4:
            yield from as_parameters(value, f"{name}.")
        else:
            yield valid_key(name), _text(value)[:_VALUE_LENGTH]


def _text(value: Any) -> str:
    """Format a plain value. Others may be data or hold a secret, so show only their type."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value[:_VALUE_LENGTH]))}]"
    if value is None or isinstance(value, _SHOWN):
        return redaction.Secrets().in_text(str(value))
    if getattr(value, "shape", None) == () or type(value).__name__ in ("dtype", "device"):
        return str(value)
    return getattr(value, "__name__", f"<{type(value).__name__}>")


class MLflowHandler(DriverHandler):
    """Sends parameters and metrics to MLflow. What fails is retried later, and at the end."""

    def __init__(self, mlflow: ModuleType, new_run: dict[str, Any] | None = None) -> None:
        """``new_run`` has the arguments of ``start_run``, for when no run is active."""
        self._mlflow = mlflow
        self._own_run = mlflow.active_run() is None
        self._new_run = new_run or {}
        self._parameters: dict[str, str] = {}
        self._metrics: list[tuple[int, dict[str, float]]] = []
        self._next_try = 0.0
        self._warned = False

    def begin(self, config: dict[str, Any], arguments: dict[str, Any]) -> None:
        """Log the parameters. An argument named like a config key gets the prefix ``fit.``."""
        named = {}
        for key, value in arguments.items():
            if value is not None:
                name = f"fit.{key}" if key in config else key
                named[name] = value
        with self._tolerating_failure():
            self._parameters = dict(as_parameters(redaction.hide(named | config)))
        self._send()

    def receive(self, message: tuple[int, dict[str, float]], save: Save) -> None:
        """Log an epoch."""
        self._metrics.append(message)
        if time.monotonic() >= self._next_try:
            self._send()

    @contextlib.contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        """Call MLflow with short timeouts, and turn a failure into one warning."""
        try:
            with _variables, environment.variables(_unset(_SHORT_TIMEOUTS)):
                yield
        except Exception as error:
            self._next_try = time.monotonic() + _PAUSE_SECONDS
            if not self._warned:
                logger.warning("MLflow failed, and is tried again later: %.300s", error)
            self._warned = True

    def _send(self) -> None:
        mlflow = self._mlflow
        with self._tolerating_failure():
            run = mlflow.active_run() or mlflow.start_run(**self._new_run)
            while self._metrics:
                step, values = self._metrics[0]
                mlflow.log_metrics(
                    {valid_key(name): each for name, each in values.items()}, step=step
                )
                del self._metrics[0]
            if self._parameters:
                had = mlflow.get_run(run.info.run_id).data.params
                mlflow.log_params({k: v for k, v in self._parameters.items() if k not in had})
                self._parameters = {}

    def close(self, succeeded: bool) -> None:
        """Retry once more, warn of anything unsent, and end the run if this call started it."""
        self._send()
        lacking = []
        if self._parameters:
            lacking.append("the parameters")
        if self._metrics:
            lacking.append(f"{len(self._metrics)} epoch(s)")
        if lacking:
            logger.warning("The MLflow run lacks %s. The result is whole.", " and ".join(lacking))
        if self._own_run:
            with self._tolerating_failure():
                self._mlflow.end_run("FINISHED" if succeeded else "FAILED")
