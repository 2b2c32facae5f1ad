"""Wraps an exported Recommender or Forecaster as an MLflow pyfunc."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, ColSpec, DataType, ParamSchema, ParamSpec, Schema

from orca._model.settings import FOUND
from orca.errors import DataError
from orca.events._forecast.serving import added_columns
from orca.mlflow._pyfunc import spark_task

# A pyfunc takes one table, so this column marks the rows that ``forecast`` takes as ``future``.
_IS_FUTURE = "is_future"


class EventsPyfunc:
    """The base class of the objects that MLflow calls with a table of events."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._config = model.config
        self._entity = self._config[FOUND]["entity"]
        self._time = self._config[FOUND]["time"]

    def signature(self) -> ModelSignature:
        """Return the model's input and output columns."""
        raise NotImplementedError

    def get_raw_model(self) -> Any:
        """Return the TrainedModel, for MLflow's method of this name."""
        return self._model

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Return the answer for each entity of the events."""
        if spark_task() is not None:
            raise TypeError(
                "A model of events needs each entity's events together, which a UDF does not give "
                "it. Pass the DataFrame to the recommend or forecast of orca.load_model(uri)."
            )
        return self._answer(pd.DataFrame(model_input), params or {})

    def _answer(self, events: pd.DataFrame, params: dict[str, Any]) -> pd.DataFrame:
        raise NotImplementedError


class RecommenderPyfunc(EventsPyfunc):
    """Answers with each entity's best items."""

    def signature(self) -> ModelSignature:
        """Return the columns of training. MLflow drops others, and they order a basket."""
        item = self._config["item"]
        needed = [*self._entity, self._time, item]
        columns = self._config[FOUND]["columns"]
        inputs = [ColSpec(AnyType(), name, required=name in needed) for name in columns]
        outputs = _of_any_type([*self._entity, item])
        outputs += [ColSpec(DataType.long, "rank"), ColSpec(DataType.float, "score")]
        params = [ParamSpec("k", "long", 10), ParamSpec("exclude_seen", "boolean", True)]
        return ModelSignature(Schema(inputs), Schema(outputs), ParamSchema(params))

    def _answer(self, events: pd.DataFrame, params: dict[str, Any]) -> pd.DataFrame:
        return self._model.recommend(events, **params)


class ForecasterPyfunc(EventsPyfunc):
    """Answers with each series' next periods."""

    def signature(self) -> ModelSignature:
        """Return the columns that a forecast reads and gives."""
        config = self._config
        keys = [*self._entity, self._time]
        names = [*keys, config["target"], *config["known"], *config["static"]]
        if config["known"]:
            if _IS_FUTURE in names:
                raise DataError(f"The pyfunc needs the name {_IS_FUTURE!r}. Rename that column.")
            names.append(_IS_FUTURE)
        inputs = _of_any_type(list(dict.fromkeys(names)))
        added = added_columns(config)
        outputs = _of_any_type(keys) + [ColSpec(DataType.double, name) for name in added]
        return ModelSignature(Schema(inputs), Schema(outputs))

    def _answer(self, events: pd.DataFrame, params: dict[str, Any]) -> pd.DataFrame:
        if not self._config["known"]:
            return self._model.forecast(events)
        marks = events[_IS_FUTURE]
        if not marks.dropna().isin([True, False]).all():
            raise DataError(f"Column {_IS_FUTURE!r} must be true, false or null.")
        is_future = marks.isin([True])
        rows = events.drop(columns=_IS_FUTURE)
        return self._model.forecast(rows[~is_future], future=rows[is_future])


def _of_any_type(names: Sequence[str]) -> list[ColSpec]:
    return [ColSpec(AnyType(), name) for name in names]
