"""The ``orca`` logger, which prints to stderr until logging is configured, and orca's warnings."""

import contextlib
import inspect
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar


class _FallbackHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and logger.handlers == [self]:
            # Looked up each time: notebooks and workers replace sys.stderr.
            print(f"orca: {record.getMessage()}", file=sys.stderr, flush=True)


logger = logging.getLogger("orca")
logger.addHandler(_FallbackHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def warn_here(text: str) -> None:
    """Issue a warning in this process, attributed to the user's calling line."""
    frames = traceback.walk_stack(inspect.currentframe())
    names = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    ours = ("orca.", "contextlib")
    level = next((level for level, name in enumerate(names, 1) if not name.startswith(ours)), 1)
    warnings.warn(text, stacklevel=level)


_listener: ContextVar[Callable[[str], None]] = ContextVar("listener", default=warn_here)


def warn(text: str) -> None:
    """Warn the user. From a worker's job, the warning goes to the driver."""
    _listener.get()(text)


@contextlib.contextmanager
def warnings_to(listener: Callable[[str], None]) -> Iterator[None]:
    """Send the block's ``warn`` calls to ``listener``, each distinct text once."""
    said: set[str] = set()

    def once(text: str) -> None:
        if text not in said:
            said.add(text)
            listener(text)

    token = _listener.set(once)
    try:
        yield
    finally:
        _listener.reset(token)
