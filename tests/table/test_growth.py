"""A later fit gives ids to new values, and changes nothing else until its first step."""

import logging
import os

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from orca.errors import DataError, WorkerError
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback
from orca.table import Categorical, CategoryList, TableEncoder, TableInput, TableNet
from tests.table.tables import learnt, table_estimator

pytestmark = pytest.mark.filterwarnings("ignore:Most values", "ignore:The scheduler has brought")

KINDS = {"seen": CategoryList(2, share="item")}
USERS = ["ann", "bo", "cy"]
ITEMS = ["tea", "jam", "oil"]


def sales(users=USERS, items=ITEMS, rows=120):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "user": random.choice(users, rows),
            "item": random.choice(items, rows),
            "seen": random.choice(items, (rows, 2)).tolist(),
            "x": random.normal(size=rows),
            "y": random.normal(size=rows),
        }
    )


# Both vocabularies have the same size before and after.
LATER = sales([*USERS, "di", "ed"], [*ITEMS, "rye", "fig"])
PROBE = sales([*USERS, "di", "ed", "nobody", None], [*ITEMS, "TEA ", "rye", "fig", "nothing"])


def regressor(model=TableNet, workers=1, **options):
    options = {"encoder": TableEncoder(KINDS), "task": "regression"} | options
    return table_estimator(workers, model=model, **options)


def predicted(estimator, rows=PROBE):
    return estimator.predict(rows).concat_to_pdf()["prediction"].to_numpy()


def standing_after(steps):
    """Return an optimizer creator and a scheduler creator whose rate is 0 after some steps."""
    return {
        "optimizer": lambda model, config: torch.optim.Adam(model.parameters(), 0.05),
        "scheduler_creator": lambda optimizer, config: torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: float(step < steps)
        ),
    }


class Separate(nn.Module):
    def __init__(self, config):
        super().__init__()
        users, items = config["encoder"].cardinalities
        self.items = nn.Embedding(items + 1, 3)  # With a spare row at the end.
        self.users = nn.Embedding(users, 3)
        self.seen = nn.EmbeddingBag(len(config["encoder"].vocabulary("seen")) + 2, 3, padding_idx=0)
        self.bias = nn.Parameter(torch.randn(users))
        self.register_buffer("noise", torch.randn(3))

    def forward(self, numbers, categories, seen):
        user, item = categories.unbind(1)
        taste = self.users(user) + self.seen(seen) + self.noise
        return (taste * self.items(item)).sum(1) + self.bias[user]


class OneTable(nn.Module):
    """The items come first in the table, and a persistent buffer has the offsets."""

    def __init__(self, config):
        super().__init__()
        users, items = config["encoder"].cardinalities
        self.table = nn.Embedding(users + items, 3)
        self.register_buffer("offsets", torch.tensor([items, 0]))

    def forward(self, numbers, categories, seen):
        return self.table(categories + self.offsets).prod(1).sum(1)


def sequential(config):
    first = TableInput(config["encoder"])
    return nn.Sequential(first, nn.Linear(first.out_features, 1))


class Fixed(nn.Module):
    def __init__(self, config=None, size=5):
        super().__init__()
        self.table = nn.Embedding(size, 1)

    def forward(self, numbers, categories, seen):
        return self.table(categories).sum(1)


class Widening(nn.Module):
    def __init__(self, config):
        super().__init__()
        users = config["encoder"].cardinalities[0]
        self.table = nn.Embedding(users, users // 2)

    def forward(self, numbers, categories, seen):
        return self.table(categories[:, 0]).sum(1)


class Crash(Callback):
    def __init__(self, step):
        self.step = step

    def before_train_epoch(self, runner):
        if runner.global_step == self.step:
            raise RuntimeError("crash")


@pytest.mark.parametrize("model", [TableNet, sequential, Separate, OneTable])
def test_new_values_start_as_unseen_did_and_all_else_stays(model):
    est = regressor(model, **standing_after(4))
    est.fit(sales(), label_cols="y")
    known = est.encoder.vocabulary("item")
    before = predicted(est)
    est.fit(LATER)
    vocabulary = est.encoder.vocabulary("item")
    assert known.items() < vocabulary.items()
    assert {vocabulary["rye"], vocabulary["fig"]} == {5, 6}
    assert est.encoder.cardinalities == [7, 7]
    np.testing.assert_array_equal(predicted(est), before)


def test_the_optimizers_moments_move_with_their_rows():
    def moments():
        return est.get_state_dict()["optimizers"][0]["state"][0]["sum"]

    def adagrad(model, config):
        return torch.optim.Adagrad(model.parameters())

    est = regressor(OneTable, optimizer=adagrad)
    est.fit(sales(), label_cols="y")
    before = moments()
    est.fit(LATER.assign(weight=1.0 * (LATER.index == 0)), weight_col="weight")
    expected = before[[0, 1, 2, 3, 4, 1, 1, 5, 6, 7, 8, 9, 6, 6]]
    # Adagrad only adds, and only to the two rows that the one row with a weight looks up.
    assert (moments() != expected).any(1).sum() == 2
    assert (moments() >= expected).all()


def test_a_new_store_does_not_lend_its_effect_to_unseen_ones():
    random = np.random.default_rng(0)
    old = [f"store {number}" for number in range(20)]

    def rows(stores):
        store = random.choice(stores, 2000)
        x = random.normal(size=2000)
        return pd.DataFrame({"store": store, "x": x, "y": x + 5 * (store == "flagship")})

    est = regressor(encoder=TableEncoder(), config={"width": 16, "lr": 0.02})
    est.fit(rows(old), 5, 128, label_cols="y")
    est.fit(rows([*old, *["flagship"] * 5]), 5, 128)
    probe = pd.DataFrame({"store": ["store 3", "never seen", "flagship"], "x": 0.0})
    np.testing.assert_allclose(predicted(est, probe), [0, 0, 5], atol=0.6)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Fixed(), "given as a module"),
        (Fixed, "fails with IndexError"),
        (lambda config: Fixed(size=50), "no row of its own"),
        (Widening, r"table.weight goes from shape (5, 2) to (7, 3)"),
    ],
)
def test_a_model_that_cannot_grow_keeps_its_vocabulary_and_says_why(model, reason, caplog):
    est = regressor(model)
    est.fit(sales(), label_cols="y")
    before = learnt(est.encoder)
    with caplog.at_level(logging.INFO, "orca"), pytest.warns(match="new and frequent"):
        est.fit(LATER)
    assert "cannot grow" in caplog.text
    assert reason in caplog.text
    assert learnt(est.encoder) == before


def test_what_does_not_grow_a_vocabulary():
    frozen = regressor(encoder=TableEncoder(KINDS, grow=False))
    frozen.fit(sales(), label_cols="y")
    with pytest.warns(match="grow=False"):
        frozen.fit(LATER)
    assert frozen.encoder.cardinalities == [5, 5]

    est = regressor()
    est.fit(sales(), label_cols="y")
    before = learnt(est.encoder)
    est.fit(sales(), validation_data=LATER)
    assert learnt(est.encoder) == before

    other = regressor(encoder=est.encoder)
    other.fit(LATER, label_cols="y")
    assert other.encoder.cardinalities == [5, 5]


def test_limits_spellings_and_wider_types():
    def rows(names, codes):
        return pd.DataFrame({"name": names, "code": codes, "y": np.arange(len(names), dtype=float)})

    kinds = {"name": Categorical(max_categories=4), "code": Categorical()}
    est = regressor(encoder=TableEncoder(kinds, min_count=2))
    est.fit(rows(["pro", "free"] * 3, np.int8([1, 2] * 3)), label_cols="y")
    names = ["PRO "] * 6 + ["Team"] * 5 + ["team"] * 4 + ["gold"] * 3 + ["over"] * 2 + ["once"]
    with pytest.warns(match="'over'.*max_categories"):
        est.fit(rows(names, [2] * 10 + [1000] * 10 + [7]))
    assert est.encoder.vocabulary("name") == {"free": 2, "pro": 3, "Team": 4, "gold": 5}
    assert est.encoder.vocabulary("code") == {1: 2, 2: 3, 1000: 4}
    ids = est.encoder.transform(rows(["Pro", "TEAM"], [1, 1000]))["categories"]
    assert [each.tolist() for each in ids] == [[3, 2], [4, 4]]
    assert est.encoder.describe()["rare"].between(0, 1).all()


def test_a_fit_that_fails_before_training_changes_nothing():
    est = regressor()
    est.fit(sales(), label_cols="y")
    before = predicted(est)
    with pytest.raises(DataError, match="validation_data"):
        est.fit(LATER, validation_data=LATER.assign(y=np.nan))
    assert est.encoder.cardinalities == [5, 5]
    np.testing.assert_array_equal(predicted(est), before)


@pytest.mark.parametrize("way", ["load", "from_trained"])
def test_a_killed_later_fit_resumes_to_the_same_bits(way, tmp_path):
    first = regressor()
    first.fit(sales(), label_cols="y")
    first.save(tmp_path / "first.ckpt")
    first.export(tmp_path / "first")

    def later(folder):
        if way == "from_trained":
            return Estimator.from_trained(
                tmp_path / "first", backend="local", seed=0, model_dir=tmp_path / folder
            )
        est = regressor(model_dir=tmp_path / folder)
        est.load(tmp_path / "first.ckpt")
        return est

    done = int(way == "load")
    whole = later("whole")
    whole.fit(LATER, 3)
    with pytest.raises(WorkerError, match="crash"):
        later("killed").fit(LATER, done + 3, resume=True, callbacks=[Crash(step=12)])
    resumed = later("killed")
    resumed.fit(LATER, done + 3, resume=True, callbacks=[Crash(step=4)])
    assert learnt(resumed.encoder) == learnt(whole.encoder)
    assert resumed.encoder.cardinalities == [7, 7]
    np.testing.assert_array_equal(predicted(resumed), predicted(whole))


class LoseWorker(Callback):
    def __init__(self, marker):
        self.marker = marker

    def before_train_epoch(self, runner):
        if runner.global_step == 4 and runner.rank == 1 and not self.marker.exists():
            self.marker.touch()
            os._exit(1)


@pytest.mark.long
def test_a_lost_worker_changes_nothing_in_a_growing_fit(tmp_path):
    results = []
    for callbacks in ([], [LoseWorker(tmp_path / "lost")]):
        with regressor(workers=2) as est:
            est.fit(sales(), label_cols="y")
            est.fit(LATER, 3, callbacks=callbacks)
            assert est.encoder.cardinalities == [7, 7]
            results.append(predicted(est))
    assert (tmp_path / "lost").exists()
    np.testing.assert_array_equal(*results)


@pytest.mark.cluster
def test_a_spark_table_grows_the_vocabulary_as_pandas_does(spark):
    found = []
    for later in (LATER, spark.createDataFrame(LATER).repartition(3)):
        est = regressor()
        est.fit(sales(), label_cols="y")
        est.fit(later)
        found.append([est.encoder.vocabulary(name) for name in ("user", "item")])
    assert found[0] == found[1]
    assert "rye" in found[1][1]


def test_new_rows_take_four_times_the_default_optimizers_step():
    def adamw(model, config):
        return torch.optim.AdamW(model.parameters(), 0.005, weight_decay=0.05)

    tables = []
    for optimizer in (None, adamw):
        est = regressor(OneTable, optimizer=optimizer)
        est.fit(sales(), batch_size=120, label_cols="y")
        start = est.get_model().table.weight[[0, 1, 2, 3, 4, 1, 1, 5, 6, 7, 8, 9, 6, 6]]
        est.fit(LATER, batch_size=120)
        tables.append(est.get_model().table.weight - start)
    factors = torch.ones(14, 1).index_fill(0, torch.tensor([5, 6, 12, 13]), 4)
    assert tables[1][[5, 6, 12, 13]].abs().min() > 0
    torch.testing.assert_close(tables[0], tables[1] * factors)
