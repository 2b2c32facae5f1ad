"""Numbers the rows that share a hash, across all ranks."""

import numpy as np

from orca._parallel.collective import Collective


def numbered(hashes: np.ndarray, least: int, group: Collective) -> np.ndarray:
    """Return each row's hash plus its number among the rows that have it, if ``least`` or more do.

    ``hashes`` has two columns: that hash, and one that orders the rows which share it. All ranks
    call this together.
    """
    # Equal hashes meet on one rank, which counts them.
    owners = hashes[:, 0] % np.uint64(group.size)
    places = [np.flatnonzero(owners == rank) for rank in range(group.size)]
    asked = group.exchange([hashes[each] for each in places])
    bounds = np.cumsum([len(each) for each in asked])[:-1]
    answers = group.exchange(np.split(_numbered_here(np.concatenate(asked), least), bounds))
    keys = np.empty(len(hashes), np.uint64)
    keys[np.concatenate(places)] = np.concatenate(answers)
    return keys


def _numbered_here(hashes: np.ndarray, least: int) -> np.ndarray:
    shared, within = hashes.T
    order = np.lexsort([within, shared])
    ordered = shared[order]
    starts = np.searchsorted(ordered, ordered)
    sizes = np.searchsorted(ordered, ordered, "right") - starts
    numbers = np.where(sizes >= least, np.arange(len(order)) - starts, 0)
    keys = np.empty_like(shared)
    keys[order] = ordered + numbers.astype(np.uint64)
    return keys
