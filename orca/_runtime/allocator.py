"""Tells glibc whether to keep the memory that a worker's process frees."""

import contextlib
import ctypes

# The values of M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD.
_KEEPING = {-1: 256 << 20, -2: 64 << 20, -3: 32 << 20}
_RETURNING = {-1: 4 << 20, -2: 1 << 20, -3: 1 << 20}


def keep_freed_memory(keeps: bool) -> None:
    """Keep freed tensors' pages for the next step, which spares a fault each, or return them."""
    with contextlib.suppress(AttributeError, OSError):  # Other C libraries have no such call.
        for setting, value in (_KEEPING if keeps else _RETURNING).items():
            ctypes.CDLL(None).mallopt(setting, value)
