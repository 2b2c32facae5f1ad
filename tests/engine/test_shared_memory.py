import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from orca._parallel.shared_memory import HostGroup, Invitation, PeerLostError


@contextlib.contextmanager
def host_of(size):
    invitation = Invitation(size)
    pairs = [socket.socketpair() for _ in range(size - 1)]
    links = [[first for first, _ in pairs], *([second] for _, second in pairs)]
    with invitation.cleanup:
        assert os.fstat(invitation.memory).st_mode & 0o077 == 0
        assert os.stat(os.path.dirname(invitation.path)).st_mode & 0o077 == 0
        groups = [
            HostGroup(index, size, own, invitation.memory, False, contextlib.nullcontext)
            for index, own in enumerate(links)
        ]
    assert not os.path.exists(invitation.path)
    with ThreadPoolExecutor(size) as threads:
        yield groups, threads
    for group in groups:
        group.close()


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("count", [1, 1000, 700_001])
def test_every_rank_gets_the_weighted_sum_in_rank_order(size, count):
    torch.manual_seed(count)
    tensors, weights = list(torch.randn(size, count)), [0.25, 0.0, 0.5, 1.0, 2.0][:size]
    expected = sum(tensor * weight for tensor, weight in zip(tensors, weights, strict=True))
    tensors[1][0] = float("nan")  # From a borrowed batch, so it must not count.
    with host_of(size) as (groups, threads):
        list(threads.map(HostGroup.sum_, groups, tensors, weights))
        numbers = list(threads.map(lambda g: g.sum_numbers([g.index, 1.5]), groups))
    assert all(torch.equal(tensor, expected) for tensor in tensors)
    assert numbers == [[sum(range(size)), 1.5 * size]] * size


def test_a_dead_peer_is_noticed():
    with host_of(2) as (groups, _):
        groups[1].close()
        with pytest.raises(PeerLostError):
            groups[0].sum_(torch.ones(3), 1.0)


def test_ranks_that_come_for_different_things_are_told():
    with host_of(2) as (groups, threads):
        other = threads.submit(groups[1].sum_numbers, [1.0])
        with pytest.raises(RuntimeError, match="out of step"):
            groups[0].sum_(torch.ones(3), 1.0)
        assert "ddp_options" in str(other.exception())
