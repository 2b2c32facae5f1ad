"""The ``orca`` logger, which speaks to stderr until the application configures logging."""

import logging
import sys


class _FallbackHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and logger.handlers == [self]:
            # Looked up each time: notebooks and workers replace sys.stderr.
            print(f"orca: {record.getMessage()}", file=sys.stderr, flush=True)


logger = logging.getLogger("orca")
logger.addHandler(_FallbackHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
