"""What happens when Ray has moved a name that orca patches."""

import os

import pytest
from ray._private import ray_constants
from ray._private.node import Node

from orca._runtime.cluster import patches


def test_patches_last_for_one_block(monkeypatch):
    monkeypatch.setattr(Node, "start_raylet", lambda node: os.environ["HOME"])
    before, on_network = dict(vars(Node)), ray_constants.ENABLE_RAY_CLUSTER
    with pytest.raises(ZeroDivisionError), patches.embedded_ray("/users/home"):
        assert Node.start_raylet(None) == "/users/home" != os.environ["HOME"]
        assert not ray_constants.ENABLE_RAY_CLUSTER
        raise ZeroDivisionError
    assert (dict(vars(Node)), ray_constants.ENABLE_RAY_CLUSTER) == (before, on_network)


@pytest.mark.parametrize(
    ("owner", "name", "loss"),
    [
        (Node, "start_monitor", ""),
        (Node, "start_raylet", "temporary HOME"),
        (ray_constants, "ENABLE_RAY_CLUSTER", "leave loopback"),
    ],
)
def test_a_name_that_is_gone_is_not_created(monkeypatch, caplog, owner, name, loss):
    monkeypatch.delattr(owner, name)
    with patches.embedded_ray("/users/home"):
        assert not hasattr(owner, name)
    assert not hasattr(owner, name)
    assert loss in caplog.text and (name in caplog.text) == bool(loss)
