"""The arithmetic of sharing rows out among ranks and steps."""

from collections import Counter


def shares(rows: int, ranks: int, batch_size: int) -> list[int]:
    """Return how many rows each rank holds: evenly, but none alone with a single row."""
    holders = max(1, min(ranks, rows // 2)) if batch_size >= 3 else ranks
    return [rows // holders + (r < rows % holders) if r < holders else 0 for r in range(ranks)]


def transfers(held: list[int], wanted: list[int]) -> list[tuple[int, int, int]]:
    """Return the ``(sender, receiver, rows)`` that turn one set of counts into another."""
    balance = [have - want for have, want in zip(held, wanted, strict=True)]
    moves, receiver = [], 0
    for sender in range(len(balance)):
        while balance[sender] > 0:
            while balance[receiver] >= 0:
                receiver += 1
            rows = min(balance[sender], -balance[receiver])
            moves.append((sender, receiver, rows))
            balance[sender] -= rows
            balance[receiver] += rows
    return moves


def batch_sizes(rows: int, steps: int, batch_size: int) -> list[int]:
    """Return one rank's rows for each step."""
    sizes = [max(0, min(batch_size, rows - step * batch_size)) for step in range(steps)]
    # BatchNorm refuses a single row, and an empty step would have to borrow a batch.
    if steps > 1 and sizes[-1] < 2 and sizes[-2] + sizes[-1] >= 4:
        sizes[-2:] = [sizes[-2] + sizes[-1] - 2, 2]
    return sizes


def schedule(
    held: list[int], rank: int, batch_size: int, drop_last: bool = False
) -> tuple[list[int], list[int]]:
    """Return a rank's rows for each step of an epoch, and all ranks' rows together."""
    steps = min(held) // batch_size if drop_last else -(-max(held) // batch_size)
    totals = [0] * steps
    for rows, ranks in Counter(held).items():
        sizes = batch_sizes(rows, steps, batch_size)
        totals = [total + ranks * size for total, size in zip(totals, sizes, strict=True)]
    return batch_sizes(held[rank], steps, batch_size), totals
