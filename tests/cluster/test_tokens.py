"""Which workers the default gets from a Ray without tokens, and when the token is on."""

import contextlib
import os
from types import SimpleNamespace

import pytest

from orca._model.settings import Recipe, Settings
from orca._runtime.cluster import ray_token, spark_session
from orca._runtime.cluster.runtime import RUNTIME
from orca._workers.backends import choice
from orca.learn.pytorch import TrainingOperator
from tests.support import (
    assert_same_weights,
    in_batches,
    on_ray,
    on_workers,
    regression,
    train_plainly,
)


@pytest.fixture
def old_ray(monkeypatch):
    monkeypatch.setattr(ray_token, "version", lambda: "2.51.1")
    monkeypatch.setattr("orca._runtime.cluster.runtime._ray_identity", lambda: None)
    monkeypatch.setattr(RUNTIME, "_ray", None)
    monkeypatch.setattr(spark_session, "live_session", lambda: None)
    choice._say_once.cache_clear()


def kind(**settings):
    return choice.backend_for(Recipe(TrainingOperator), Settings(**settings)).kind


def test_the_default_trains_without_a_ray_that_has_no_token_and_says_so_once(old_ray, caplog):
    data = regression(20)
    with on_ray() as estimator:
        expected, _ = train_plainly(estimator.get_model(), in_batches(data, 20))
        estimator.fit(data)
        assert_same_weights(estimator.get_model(), expected)
        assert on_workers(estimator, lambda _: os.getpid()) != [os.getpid()]
    assert RUNTIME.would_start_ray()
    assert caplog.text.count("Ray 2.51.1 has no token, so orca does not start it") == 1


@pytest.mark.parametrize(
    ("master", "expected"),
    [("local[2]", "local"), ("yarn", "spark"), ("spark://h:1", "spark"), ("k8s://h", "spark")],
)
def test_on_a_cluster_sparks_tasks_stand_in(old_ray, monkeypatch, master, expected):
    session = SimpleNamespace(sparkContext=SimpleNamespace(master=master))
    monkeypatch.setattr(spark_session, "live_session", lambda: session)
    assert kind() == expected


def test_an_old_ray_is_used_if_it_is_named_or_is_the_users(old_ray, monkeypatch):
    assert kind(ray_by_name=True) == "ray"
    monkeypatch.setenv("RAY_ADDRESS", "head:6379")
    assert kind() == "ray"
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert kind() == "local"
    monkeypatch.setattr("orca._runtime.cluster.runtime._ray_identity", lambda: ("node", "job"))
    assert kind() == "ray"


def test_the_token_is_on_for_orcas_ray_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(ray_token, "version", lambda: "2.52.0")
    modes = []
    monkeypatch.setattr(
        ray_token.patches, "reload_ray_token", lambda: modes.append(os.environ["RAY_AUTH_MODE"])
    )
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    (tmp_path / "token").write_text("the user's\n")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    with contextlib.ExitStack() as stack:
        assert ray_token.turn_on(stack)["RAY_AUTH_TOKEN"] == "the user's"
    assert modes == ["token", "disabled"]
    assert "RAY_AUTH_TOKEN" not in os.environ
