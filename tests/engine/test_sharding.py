import random

import pytest

from orca._batches.feeds import sharding


@pytest.mark.parametrize("seed", range(5))
def test_every_row_gets_one_place_and_all_ranks_take_the_same_steps(seed):
    draw = random.Random(seed)
    for _ in range(400):
        rows, ranks, size = draw.randint(1, 300), draw.randint(1, 9), draw.randint(1, 40)
        shares = sharding.shares(rows, ranks, size)
        plans = [sharding.schedule(shares, rank, size) for rank in range(ranks)]
        totals = plans[0][1]
        assert [sum(sizes) for sizes, _ in plans] == shares
        assert sum(shares) == rows
        assert len(totals) == -(-rows // (ranks * size))
        assert [sum(step) for step in zip(*(s for s, _ in plans), strict=True)] == totals
        assert min(totals) > 0
        every = [each for sizes, _ in plans for each in sizes]
        assert max(every) <= size
        if size >= 3 and rows > 1:
            assert 1 not in every


@pytest.mark.parametrize("seed", range(5))
def test_transfers_even_out_any_skew_and_move_no_row_twice(seed):
    draw = random.Random(seed)
    for _ in range(200):
        held = [draw.choice([0, draw.randint(0, 99)]) for _ in range(draw.randint(1, 12))]
        wanted = sharding.shares(sum(held), len(held), 8)
        moves = sharding.transfers(held, wanted)
        for sender, receiver, rows in moves:
            held[sender] -= rows
            held[receiver] += rows
        assert held == wanted
        assert not {move[0] for move in moves} & {move[1] for move in moves}
        assert len(moves) < len(held)


def test_drop_last_leaves_only_full_batches():
    assert sharding.schedule([11, 10], 0, 4, drop_last=True) == ([4, 4], [8, 8])
