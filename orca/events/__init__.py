"""Learns from a long table of events: a label from their history, the next item, or a forecast."""

from typing import TYPE_CHECKING

from orca._runtime import lazy

if TYPE_CHECKING:
    from orca.events._events import Events
    from orca.events._forecast.forecaster import Forecaster
    from orca.events._recommend.recommender import Recommender

__all__ = ["Events", "Forecaster", "Recommender"]
# Spark's tasks import this package to cut the events into rows, and need no torch for that.
_HOMES = {
    "Events": "orca.events._events",
    "Forecaster": "orca.events._forecast.forecaster",
    "Recommender": "orca.events._recommend.recommender",
}
__getattr__, __dir__ = lazy.exports(__name__, _HOMES)
