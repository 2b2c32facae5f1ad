"""Computes how many rows each rank holds, and how many it takes in each step."""

import itertools
from collections import Counter

import numpy as np

# The least and the greatest number of batches that are sorted by length together.
_SORTED_STEPS = 8, 50


def shares(rows: int, ranks: int, batch_size: int) -> list[int]:
    """Return how many rows each rank holds: evenly, but none alone with a single row."""
    holders = max(1, min(ranks, rows // 2)) if batch_size >= 3 else ranks
    return [rows // holders + (r < rows % holders) if r < holders else 0 for r in range(ranks)]


def transfers(held: list[int], wanted: list[int]) -> list[tuple[int, int, int]]:
    """Return the ``(sender, receiver, rows)`` that turn one set of counts into another."""
    balance = [have - want for have, want in zip(held, wanted, strict=True)]
    moves = []
    receiver = 0
    for sender in range(len(balance)):
        while balance[sender] > 0:
            while balance[receiver] >= 0:
                receiver += 1
            rows = min(balance[sender], -balance[receiver])
            moves.append((sender, receiver, rows))
            balance[sender] -= rows
            balance[receiver] += rows
    return moves


def batch_sizes(rows: int, usual: list[int]) -> list[int]:
    """Return one rank's batch size for each step. ``usual`` gives the sizes if rows were ample."""
    starts = itertools.accumulate(usual, initial=0)
    sizes = [max(0, min(size, rows - start)) for size, start in zip(usual, starts, strict=False)]
    # BatchNorm refuses a single row, and an empty step would have to borrow a batch.
    if len(sizes) > 1 and sizes[-1] < 2 and sizes[-2] + sizes[-1] >= 4:
        sizes[-2:] = [sizes[-2] + sizes[-1] - 2, 2]
    return sizes


def schedule(
    held: list[int],
    rank: int,
    batch_size: int,
    drop_last: bool = False,
    step_rows: int | None = None,
) -> tuple[list[int], list[int]]:
    """Return a rank's rows for each step of an epoch, and all ranks' rows together.

    ``step_rows`` need not be a multiple of the ranks, which then take the odd rows in turn.
    """
    if step_rows is not None:
        return _dealt(held, rank, step_rows, drop_last)
    steps = min(held) // batch_size if drop_last else -(-max(held) // batch_size)
    totals = [0] * steps
    usual = [batch_size] * steps
    for rows, ranks in Counter(held).items():
        sizes = batch_sizes(rows, usual)
        totals = [total + ranks * size for total, size in zip(totals, sizes, strict=True)]
    return batch_sizes(held[rank], usual), totals


def _dealt(held: list[int], rank: int, rows: int, drop_last: bool) -> tuple[list[int], list[int]]:
    steps = sum(held) // rows if drop_last else -(-sum(held) // rows)
    ranks = sum(map(bool, held))
    sizes = []
    for number, own in enumerate(held):
        ends = [(rows * step + ranks - 1 - number) // ranks for step in range(steps + 1)]
        sizes.append(batch_sizes(own, [end - start for start, end in itertools.pairwise(ends)]))
    return sizes[rank], list(map(sum, zip(*sizes, strict=True)))


def by_length(
    order: np.ndarray, lengths: np.ndarray, sizes: list[int], steps: int, seed: int | None
) -> np.ndarray:
    """Return an order in which each batch has rows of similar length.

    ``steps`` is the number of steps in an epoch. The seed decides which step gets the shortest
    rows, and so on. If all ranks use the same seed, none waits for another's long rows.
    """
    span = min(max(steps // 4, _SORTED_STEPS[0]), _SORTED_STEPS[1])
    starts = [0, *itertools.accumulate(sizes)]
    result = np.empty_like(order)
    random = np.random.default_rng(seed)
    for first in range(0, len(sizes), span):
        count = min(span, len(sizes) - first)
        rows = order[starts[first] : starts[first + count]]
        rows = rows[np.argsort(lengths[rows], kind="stable")]
        turns = np.arange(count) if seed is None else random.random(span)[:count].argsort()
        for step in first + turns:
            result[starts[step] : starts[step + 1]] = rows[: sizes[step]]
            rows = rows[sizes[step] :]
    return result
