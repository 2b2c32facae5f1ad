"""A trained model of events, as a front end and an export both give it to the code that answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

from orca._driver.trained_model import TrainedModel
from orca._model.replica import Replica
from orca._serving.servable import Servable

LABELS = "labels"


@dataclass(frozen=True)
class Model:
    """A trained model, what builds it in this process, and its config."""

    servable: Servable
    built: Callable[[], Replica]
    config: dict[str, Any]


class ExportedFrontEnd(TrainedModel):
    """An exported Recommender or Forecaster. Its network's own inputs are not for users."""

    # The method that answers in the place of ``predict``.
    _ANSWERS: ClassVar[str]

    def __repr__(self) -> str:
        return f"<TrainedModel, with {self._ANSWERS}>"

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(f"This is a model of events. Call its {self._ANSWERS}(events).")

    predict = _refuse
    encode = _refuse
    transform = _refuse
    report = _refuse

    def _as_model(self) -> Model:
        return Model(self._model, lambda: self._replica, self.config)
