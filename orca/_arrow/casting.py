"""Decides whether numbers survive a cast to another dtype."""

import numpy as np


def misfits(values: np.ndarray, dtype: np.dtype | str) -> np.ndarray:
    """Return a mask of the values that ``dtype`` cannot hold.

    An integer must stay exact. A float may be rounded by a narrower float, but must not become
    infinite. For integers ``dtype`` may also be ``"bfloat16"``, which NumPy lacks.
    """
    if values.dtype.kind not in "biuf":  # Such as Python's decimals.
        values = values.astype(np.float64)
    if isinstance(dtype, str) and dtype == "bfloat16":  # It is the upper half of a float32.
        lower_half = values.astype(np.float32).view(np.uint32) & 0xFFFF
        return np.asarray(misfits(values, "float32") | (lower_half != 0))
    dtype = np.dtype(dtype)
    if values.dtype == dtype or values.dtype.kind == "b":
        return np.zeros(values.shape, bool)
    if dtype.kind != "f":
        return _outside_integers(values, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype)
        if values.dtype.kind == "f":
            return np.asarray(np.isinf(cast) & np.isfinite(values))
        # Casting back is undefined for a float that has been rounded out of the integers' range.
        out_of_range = _outside_integers(cast, values.dtype)
        return np.asarray(out_of_range | (cast.astype(values.dtype) != values))


def may_be_rounded(floats: np.ndarray) -> np.ndarray:
    """Return a mask of the floats that are so large that several integers round to each."""
    limit = 2.0 ** (np.finfo(floats.dtype).nmant + 1)
    return np.asarray(np.isfinite(floats) & (np.abs(floats) >= limit))


def _outside_integers(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return a mask of the values that are not whole numbers within the range of ``dtype``."""
    least, greatest = _range_of(dtype)
    if values.dtype.kind == "f":
        # A float holds the power of two above the greatest integer, but not that integer itself.
        inside = (values >= np.float64(least)) & (values < np.float64(greatest + 1))
        return np.asarray(~inside | (values != np.trunc(values)))
    own_least, own_greatest = _range_of(values.dtype)
    return np.asarray((values < max(least, own_least)) | (values > min(greatest, own_greatest)))


def _range_of(dtype: np.dtype) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
