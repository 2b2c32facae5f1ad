"""Programs that the tests run, as copies or with ``python -m``, and the modules they share."""

from pathlib import Path

JOBS = Path(__file__).parent
