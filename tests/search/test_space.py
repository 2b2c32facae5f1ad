"""What a search draws, and what it refuses before any row moves."""

import itertools
from types import SimpleNamespace

import optuna
import pytest
import torch
from torch import nn

from orca.automl import AutoEstimator, hp
from orca.automl._space import Space
from tests.support import mlp


def drawn(space, count=300):
    study, whole = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)), Space(space)
    return [whole.config(study.ask(), seed) for seed in range(count)]


@pytest.mark.parametrize(
    ("domain", "values"),
    [
        (hp.randint(2, 5), {2, 3, 4}),
        (hp.qrandint(1, 10, 5), {5, 10}),
        (hp.quniform(0.05, 0.3, 0.1), {0.1, 0.2, 0.3}),
        (hp.quniform(16, 48, 16), {16, 32, 48}),
        (hp.qloguniform(0.001, 0.0045, 0.002), {0.002, 0.004}),
        (hp.qrandn(10, 0.2, 5), {10}),
        (hp.choice([nn.ReLU, None, (1, 2)]), {nn.ReLU, None, (1, 2)}),
    ],
    ids=repr,
)
def test_the_values_of_a_domain(domain, values):
    found = {each["key"] for each in drawn({"key": domain})}
    assert found == values and set(map(type, found)) == set(map(type, values))


def test_distributions_nesting_and_values_that_follow_from_others():
    space = {"twice": hp.sample_from(lambda spec: 2 * spec.config.late), "fixed": [1, {"a": 2}]}
    space |= {"late": hp.sample_from(lambda spec: spec.config["net"].widths[1] + torch.rand(()))}
    space |= {"net": {"widths": [8, hp.randint(1, 9)], "lr": hp.loguniform(1e-4, 1)}}
    space |= {
        "noise": hp.randn(3, 2),
        "some": hp.choice_n(list("abcd"), 1, 3),
        "u": hp.uniform(1, 2),
    }
    configs = drawn(space)
    assert configs == drawn(space) and type(configs[0]["net"]) is dict
    assert all(c["twice"] == 2 * c["late"] and c["fixed"] == [1, {"a": 2}] for c in configs)
    assert all(int(c["late"]) == c["net"]["widths"][1] and 1 <= c["u"] <= 2 for c in configs)
    assert 0.4 < sum(c["net"]["lr"] < 1e-2 for c in configs) / 300 < 0.6
    noise = torch.tensor([c["noise"] for c in configs])
    assert abs(noise.mean() - 3) < 0.3 and abs(noise.std() - 2) < 0.3
    assert {len(c["some"]) for c in configs} == {1, 2, 3}
    assert len({tuple(c["some"]) for c in configs}) == 14


@pytest.mark.parametrize(
    "net",
    [
        {"blocks": [{"depth": 3}]},
        {"blocks": [{"depth": hp.choice([3])}]},
        {"blocks": [{"depth": hp.sample_from(lambda: 3)}]},
        hp.choice([{"blocks": [{"depth": 3}]}]),
        hp.sample_from(lambda: {"blocks": [{"depth": hp.choice([3])}]}),
    ],
    ids=["fixed", "drawn", "computed", "chosen whole", "computed whole"],
)
def test_sample_from_reads_nested_keys_as_attributes(net):
    space = {
        "width": hp.sample_from(lambda spec: 2 * spec.config.net.blocks[0].depth),
        "twin": hp.sample_from(lambda spec: spec.config.net),
        "net": net,
    }
    (config,) = drawn(space, 1)
    plain = {"blocks": [{"depth": 3}]}
    assert config == {"width": 6, "twin": plain, "net": plain}
    assert type(config["twin"]) is type(config["twin"]["blocks"][0]) is dict


def test_sample_from_sees_the_values_of_other_sample_froms_by_every_route():
    space = {
        "total": hp.sample_from(lambda spec: sum(spec.config.widths)),
        "widths": [hp.choice([2]), hp.sample_from(lambda spec: 3 * spec.config.widths[0])],
        "net": {"a": hp.sample_from(lambda: 1), "b": 2},
        "unpacked": hp.sample_from(lambda spec: dict(**spec.config.net)),
        "summed": hp.sample_from(lambda spec: sum(spec.config.net.values())),
        "others": hp.sample_from(lambda spec: len(spec.config.items())),
    }
    (config,) = drawn(space, 1)
    assert config["total"] == 8 and config["widths"] == [2, 6]
    assert config["unpacked"] == {"a": 1, "b": 2} and config["summed"] == 3
    assert config["others"] == 5


def test_what_sample_from_returns_is_drawn():
    def width(spec):
        return hp.choice([64, 128] if spec.config.wide else [4, 8])

    def rates(spec):
        return {"first": hp.loguniform(0.1, 1) if spec.config.wide else hp.randint(5, 7)}

    space = {"wide": hp.choice([True, False]), "width": hp.sample_from(width)}
    configs = drawn({**space, "rates": hp.sample_from(rates)}, 60)
    pairs = {(each["wide"], each["width"]) for each in configs}
    assert pairs == {(True, 64), (True, 128), (False, 4), (False, 8)}
    assert {each["rates"]["first"] for each in configs if not each["wide"]} == {5, 6}
    assert all(0.1 <= each["rates"]["first"] <= 1 for each in configs if each["wide"])


def test_a_point_of_the_grid_is_found_without_listing_the_others():
    small = Space({"a": hp.grid_search([1, 2]), "b": hp.grid_search([3, 4, 5])})
    points = [small.fixed(slot) for slot in range(12)]
    assert [(p["a"], p["b"]) for p in points] == 2 * list(itertools.product([1, 2], [3, 4, 5]))
    huge = Space({f"key{place}": hp.grid_search(range(10)) for place in range(30)})
    assert set(huge.fixed(huge.points - 1).values()) == {9}


@pytest.mark.parametrize(
    "make",
    [
        lambda: hp.uniform(2, 1),
        lambda: hp.loguniform(-4, -1),
        lambda: hp.randint(3, 3),
        lambda: hp.randint(1.5, 3),
        lambda: hp.quniform(1, 2, 5),
        lambda: hp.choice([]),
        lambda: hp.choice("abc"),
        lambda: hp.choice([hp.randn()]),
        lambda: hp.choice_n([1], 1, 2),
        lambda: hp.grid_search(range(10**12)),
    ],
)
def test_an_ill_formed_domain_is_refused(make):
    with pytest.raises((ValueError, TypeError)):
        make()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metric": "acuracy"}, "Did you mean 'accuracy'"),
        ({"metric": lambda y_true, y_pred: 0}, "metric_mode"),
        ({"validation_data": None}, "needs validation_data"),
        ({"search_alg": "bayesopt"}, "'tpe', 'random'"),
        ({"scheduler": "pbt"}, "'asha', 'async_hyperband', 'hyperband', 'median'"),
        ({"scheduler": "asha", "scheduler_params": {"eta": 3}}, "SuccessiveHalvingPruner"),
        ({"search_space": {"lr": hp.uniform}}, "must be a call"),
        ({"search_space": {"lr": {"grid_search": [1]}}}, "must be a call"),
        ({"search_space": {"batch_size": hp.uniform(8, 9)}}, "whole number"),
        ({"search_space": {"a": hp.sample_from(lambda spec: spec.config.a)}}, "on itself"),
        ({"search_space": {"a": hp.sample_from(lambda: hp.grid_search([1]))}}, "hp.choice instead"),
        ({"search_space": {"a": hp.sample_from(lambda: [hp.randn])}}, "sample_from of 'a' returns"),
        ({"search_space": {"a": SimpleNamespace(b=hp.randn())}}, "a key of its own"),
        ({"resume": True}, "logs_dir"),
        ({"epoch": 2}, "Did you mean 'epochs'"),
    ],
)
def test_a_mistake_is_refused_before_the_data_is_looked_at(arguments, message):
    search = AutoEstimator.from_torch(model=mlp, optimizer="SGD", loss="MSELoss")
    with pytest.raises((ValueError, TypeError), match=message):
        search.fit(object(), **{"validation_data": 0.2, **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model_creator": mlp}, "exactly one"),
        ({"optimizer": "adam"}, "Did you mean 'Adam'"),
        ({"loss": "Linear"}, "no loss 'Linear'"),
        ({"config": {"net": {"width": hp.choice([1, 2])}}}, "only in search_space"),
        ({"logs_dir": "here", "name": "../there"}, "inside logs_dir"),
        ({"logs_dir": "here", "name": "/there"}, "inside logs_dir"),
        ({"logs_dir": "here", "name": "a::file://there"}, "inside logs_dir"),
        ({"model_dir": "here"}, "model_dir"),
        ({"resources_per_trial": {"cpus": 1}}, "'cpu', 'gpu'"),
    ],
)
def test_a_mistake_in_making_a_search(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        AutoEstimator.from_torch(model=mlp, **arguments)
