"""A trained model of events, as a front end and an export both give it to the code that answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orca._model.replica import Replica
from orca._serving.servable import Servable

# The key of the config under which a fit records what it has found of the events.
FOUND = "events"
LABELS = "labels"


@dataclass(frozen=True)
class Model:
    """A trained model, what builds it in this process, and its config."""

    servable: Servable
    built: Callable[[], Replica]
    config: dict[str, Any]
