"""Refuses an array that this machine cannot hold, before it is made."""

import psutil

from orca.errors import DataError


def require_memory(size: int, what: str, remedy: str) -> None:
    """Raise if ``what`` takes more bytes than the machine has."""
    if size < 1 << 28:  # Asking the system would slow a served row down.
        return
    memory = psutil.virtual_memory().total
    if size > memory:
        raise DataError(
            f"{what} would take about {size / 2**30:,.1f} GiB, and this machine has "
            f"{memory / 2**30:,.1f} GiB. {remedy}"
        )
