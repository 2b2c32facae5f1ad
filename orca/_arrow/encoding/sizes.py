"""Checks that an array fits in this machine's memory before it is allocated."""

import os

from orca.errors import DataError


def require_memory(size: int, what: str, remedy: str) -> None:
    """Raise if ``what`` takes more bytes than the machine has."""
    if size < 1 << 28:  # Asking the system would slow a served row down.
        return
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")  # Serving needs no psutil.
    if size > memory:
        raise DataError(
            f"{what} would take about {size / 2**30:,.1f} GiB, and this machine has "
            f"{memory / 2**30:,.1f} GiB. {remedy}"
        )
