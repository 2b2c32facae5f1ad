"""Turns a long table of events into rows that a model can learn from."""

from orca.events._events import Events

__all__ = ["Events"]
