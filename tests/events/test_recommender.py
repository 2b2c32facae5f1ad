"""The Recommender learns an order, and ranks and scores as plain PyTorch and pandas do."""

import pickle
import sys
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional

import orca
from orca.errors import DataError
from orca.events import Events, Recommender, _chunks
from orca.events._events import sort_events
from orca.events._recommend import ranking
from orca.events._recommend.rows import NO_TARGET, Blocks
from orca.learn.pytorch import Estimator
from tests.events.engines import OnSpark, on_both

ITEMS = 40
SMALL = {"config": {"width": 16, "layers": 1}, "backend": "local", "seed": 0}


def walks(users=200, seed=0, items=ITEMS):
    """Each user takes consecutive items, and now and then any."""
    random = np.random.default_rng(seed)
    rows = []
    for user in range(users):
        item = random.integers(items)
        for time in range(random.integers(1, 14)):
            rows.append((f"u{seed}-{user}", time, 100 + item))
            item = random.integers(items) if random.random() < 0.1 else (item + 1) % items
    return pd.DataFrame(rows, columns=["user", "time", "item"]).sample(frac=1, random_state=0)


def events(frame):
    return Events(frame, "user", "time")


@pytest.fixture(scope="module")
def trained():
    with Recommender("item", length=6, **SMALL) as recommender:
        recommender.fit(events(walks()))
    return recommender


def test_it_stops_by_itself_and_beats_the_popular_items_on_new_entities(trained):
    scores = trained.evaluate(*events(walks(seed=1)).split(), k=3)
    assert len(trained.estimator.history) < 60
    assert scores["hit_rate"] > 0.7
    assert scores["popular_hit_rate"] < 0.2


@pytest.mark.parametrize("exclude_seen", [True, False])
def test_blocks_give_the_top_of_the_whole_matrix(trained, exclude_seen, monkeypatch):
    monkeypatch.setattr(ranking, "_BLOCK_ITEMS", 7)
    monkeypatch.setattr(ranking, "_BLOCK_ENTITIES", 3)
    monkeypatch.setattr(_chunks, "_CHUNK_ENTITIES", 8)
    frame = walks(20, seed=2)
    found = trained.recommend(events(frame), 35, exclude_seen)
    network = trained.estimator.get_model()
    ids = trained.estimator.encoder.vocabulary("items")
    table = functional.normalize(network.items.weight[2:]).detach()
    for user, own in frame.sort_values("time").groupby("user"):
        last = torch.tensor([[ids[each] for each in own.item[-6:]]])
        chances = (network(None, None, last)[0].detach() @ table.T).softmax(0)
        expected = pd.Series(chances.numpy(), list(ids)).sort_values(ascending=False)
        expected = (expected.drop(set(own.item)) if exclude_seen else expected)[:35]
        given = found[found.user == user]
        assert list(given.item) == list(expected.index)
        assert list(given["rank"]) == list(range(1, len(expected) + 1))
        assert np.allclose(given.score, expected, atol=1e-5)


def test_the_scores_are_those_of_the_recommendations(trained):
    frame = walks(60, seed=3, items=ITEMS + 5)
    earlier = frame[(frame.time < 4) & (frame.user != "u3-1")]
    later = frame[frame.time >= 4]
    counts = walks().item.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    recommended = trained.recommend(events(earlier), 4).groupby("user").item.agg(list)
    scores = []
    for user, relevant in later.groupby("user").item.agg(set).items():
        popular = list(counts.drop(earlier.item[earlier.user == user], errors="ignore").index[:4])
        row = {}
        for prefix, items in (("", recommended.get(user, popular)), ("popular_", popular)):
            gains = 1 / np.log2(np.arange(4) + 2)
            hits = np.isin(items, list(relevant))
            row[f"{prefix}hit_rate"] = hits.any()
            row[f"{prefix}ndcg"] = gains[hits].sum() / gains[: len(relevant)].sum()
        scores.append(row)
    expected = pd.DataFrame(scores).mean().to_dict()
    known = earlier.user[earlier.item.isin(trained.estimator.encoder.vocabulary("items"))]
    expected["cold_share"] = 1 - later.user.drop_duplicates().isin(known).mean()
    assert trained.evaluate(events(earlier), events(later), 4) == pytest.approx(expected)


def test_an_entity_without_a_known_item_gets_the_popular_ones(trained):
    request = [{"user": 1, "time": 0, "item": 999}, {"user": 2, "time": 0, "item": None}]
    found = trained.recommend(request, 3)
    shares = walks().item.value_counts(normalize=True)
    assert list(found.user) == [1, 1, 1, 2, 2, 2]
    assert np.allclose(found.score, [*shares.iloc[:3]] * 2)
    assert np.allclose(shares[found.item], found.score)


def test_later_events_that_were_trained_on_are_refused(trained):
    earlier, later = events(walks()).split()
    with pytest.raises(DataError, match="trained on events of later"):
        trained.evaluate(earlier, later)
    with pytest.raises(DataError, match="Each event of later is in events too"):
        trained.evaluate(events(walks()), later)
    one = pd.concat([walks(seed=1), later.data[:1].astype({"item": "int32"})])
    with pytest.raises(DataError, match="trained on events of later"):
        trained.evaluate(earlier, events(one))


def test_a_split_between_equal_events_is_no_leak():
    frame = walks(30)
    frame = pd.concat([frame, frame[frame.user == "u0-0"]])
    earlier, later = events(frame).split()
    with Recommender("item", **SMALL) as recommender:
        recommender.fit(earlier, 1)
    assert 0 <= recommender.evaluate(earlier, later)["ndcg"] <= 1


def fitted(events):
    with Recommender("item", **SMALL) as recommender:
        recommender.fit(events, 1)
    return recommender


def test_later_events_must_follow_the_earlier_ones(trained):
    frame = walks(20, seed=1)
    earlier, later = events(frame).split(3)
    with pytest.raises(DataError, match="predicted from its future"):
        trained.evaluate(later, earlier)
    with pytest.raises(DataError, match="Each event of later is in events too"):
        trained.evaluate(events(frame), later)
    asked = pd.concat([earlier.data, frame.assign(time=99, item=np.nan)])
    assert trained.evaluate(events(asked), later) == trained.evaluate(earlier, later)


def test_trained_events_are_recognised_without_their_zone():
    frame = walks(20)
    frame.loc[frame.time.isin([3, 8]), "item"] = 100  # Five hours apart, as are the two clocks.
    times = pd.to_datetime(frame.time, unit="h").dt.tz_localize("America/New_York")
    earlier, _ = events(frame.assign(time=times)).split("1970-01-01 06:00")
    recommender = fitted(earlier)
    for other in (
        times.dt.tz_localize(None),
        times.dt.tz_convert(None),
        times.dt.tz_convert("UTC"),
    ):
        moved = frame.assign(time=other)
        before = events(moved[frame.time < 6])
        assert recommender.evaluate(before, events(moved[frame.time >= 6]))["hit_rate"] > 0
        with pytest.raises(DataError, match="trained on events of later"):
            recommender.evaluate(*before.split())


def test_loading_brings_back_what_was_known_of_the_trained_events(tmp_path):
    earlier, later = events(walks(20)).split()
    with fitted(earlier) as recommender:
        expected = recommender.evaluate(earlier, later)
        path = recommender.estimator.save(tmp_path / "first.pt")
        recommender.fit(events(walks(20)), 1)
    recommender.estimator.load(path)
    assert recommender.evaluate(earlier, later) == expected
    with pytest.raises(DataError, match="trained on events of later"):
        recommender.evaluate(*earlier.split())

    with Recommender("item", **SMALL) as other:
        other.estimator.load(path)
        other.fit(events(walks(20, seed=1)), 1)
    with pytest.warns(UserWarning, match="cannot tell"):
        other.evaluate(*earlier.split())


def test_long_decimal_ids_are_never_rounded():
    def as_decimals(numbers):
        return [Decimal(f"{10**17 + each}.00") for each in numbers]

    frame = walks(60, items=8)
    users = as_decimals(frame.user.factorize()[0].tolist())
    earlier, later = events(frame.assign(user=users)).split()
    assert fitted(earlier).evaluate(earlier, later)["hit_rate"] > 0
    with pytest.raises(DataError, match="round its long ids"):
        fitted(events(frame.assign(item=as_decimals(frame.item))))


@pytest.mark.parametrize(
    ("known", "given"),
    [
        ([2.0**30, 2.0**30 + 1], np.float32([1])),
        (pd.to_datetime(["2020-01-01 10:00", "2020-01-01 11:00"]), [pd.Timestamp(0).date()]),
        (["1", "2"], [np.nan]),
    ],
)
def test_the_type_of_a_request_changes_no_item(known, given):
    recommender = fitted(events({"user": [1, 1], "time": [1, 2], "item": known}))
    found = recommender.recommend(pd.DataFrame({"user": [1], "time": [1], "item": given}))
    assert list(found.item) == list(known)


def test_any_k_beyond_the_catalogue_gives_all_items(trained):
    earlier, later = events(walks(9, seed=1)).split()
    expected = trained.recommend(earlier, ITEMS)
    pd.testing.assert_frame_equal(trained.recommend(earlier, sys.maxsize), expected)
    assert trained.evaluate(earlier, later, sys.maxsize) == trained.evaluate(earlier, later, ITEMS)


@on_both("seed", [(0,), (1,), (2,)])
def test_each_item_is_predicted_from_strictly_earlier_ones_only(engine, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"user": random.integers(4, size=90), "time": random.integers(9, size=90)})
    frame["item"] = random.permutation(90)
    table = sort_events(events(engine.table(frame)), ["item"])
    cut = Blocks("item", 8, table.scale).rows
    parts = table.summaries(lambda chunk: [each.to_pylist() for each in cut(0.0, False, chunk)])
    blocks = [block for part in parts for block in zip(*part, strict=True)]
    assert sorted(item for items, _ in blocks for item in items) == list(range(90))
    for items, labels in blocks:
        own = frame.set_index("item").loc[items].reset_index()
        assert own.user.nunique() == 1
        assert own.equals(own.sort_values(["time", "item"]))
        expected = [(own.time < time).sum() - 1 for time in own.time]
        assert labels == expected + [NO_TARGET] * (8 - len(items))


def test_a_sampled_softmax_learns_the_probabilities_of_the_whole_one():
    random = np.random.default_rng(0)
    chances = np.append([0.4, 0.2], np.full(200, 0.002))
    items = np.column_stack([np.full(2000, -1), random.choice(202, 2000, p=chances)])
    frame = {"user": np.arange(4000) // 2, "time": np.arange(4000) % 2, "item": items.ravel()}
    config = {"width": 16, "layers": 1, "negatives": 32, "dropout": 0, "lr": 0.02}
    with Recommender("item", **(SMALL | {"config": config})) as recommender:
        recommender.fit(events(frame), 8)
    found = recommender.recommend([{"user": 0, "time": 0, "item": -1}], 2)
    assert list(found.item) == [0, 1]
    assert list(found.score) == pytest.approx([0.4, 0.2], abs=0.07)


def test_an_export_says_what_to_call_in_the_place_of_an_estimators_methods(trained, tmp_path):
    model = orca.load_model(trained.export(tmp_path / "model"))
    with pytest.raises(TypeError, match="Call its recommend"):
        model.predict({"items": [1, 2]})
    with pytest.raises(DataError, match="give it one event"):
        model.recommend([])
    with pytest.raises(TypeError, match="trains on from a checkpoint"):
        Estimator.from_trained(model)


def test_an_export_recommends_the_same_from_a_list_of_dicts(trained, tmp_path):
    frame = walks(5, seed=4)
    model = orca.load_model(trained.export(tmp_path / "model"))
    request = frame.to_dict("records")
    expected = trained.recommend(events(frame))
    pd.testing.assert_frame_equal(model.recommend(request), expected)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(model)).recommend(request), expected)


def test_ids_come_back_as_they_were_given(trained):
    frame = walks(3, seed=4).astype({"user": "category", "item": "int16"}).assign(shop=2**62 + 1)
    found = trained.recommend(Events(frame, ["shop", "user"], "time"), 1)
    assert found.dtypes[:3].to_dict() == frame.dtypes[["shop", "user", "item"]].to_dict()
    assert list(found.shop) == [2**62 + 1] * 3


def test_a_later_fit_learns_new_items():
    with Recommender("item", **SMALL) as recommender:
        recommender.fit(events(walks(60)), 2)
        recommender.fit(events(walks(seed=1, items=ITEMS + 5)), 8)
    request = [{"user": 0, "time": 0, "item": 100 + ITEMS + 1}]
    assert list(recommender.recommend(request, 1).item) == [100 + ITEMS + 2]


def test_the_order_of_the_rows_does_not_change_two_workers_weights():
    found = []
    for frame in (walks(40), walks(40)[::-1]):
        with Recommender("item", num_workers=2, **SMALL) as recommender:
            recommender.fit(events(frame), 1)
        found.append(recommender.estimator.get_model().state_dict())
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_spark_trains_and_gives_the_local_results(spark, trained):
    engine = OnSpark(spark)
    frame = walks(30, seed=5).astype({"item": "int32"})
    on_spark = events(engine.table(frame))
    found = trained.recommend(on_spark, 3)
    assert found.dtypes[:2] == [("user", "string"), ("item", "int")]
    found = pd.DataFrame(engine.records(found)).sort_values(["user", "rank"], ignore_index=True)
    expected = trained.recommend(events(frame), 3)
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-5)

    with Recommender("item", **SMALL) as recommender:
        earlier, later = on_spark.split()
        recommender.fit(earlier, 1)
    expected = recommender.evaluate(*events(frame).split())
    assert recommender.evaluate(earlier, later) == pytest.approx(expected)
    with pytest.raises(DataError, match="trained on"):
        recommender.evaluate(*events(frame).split()[0].split())


def test_long_ids_are_not_matched_with_floats(engine, trained):
    frame = pd.DataFrame({"user": [2**62, 2**62 + 1], "time": 0, "item": [100, 101]})
    later = frame.astype({"user": float}).assign(time=1)
    with pytest.raises(DataError, match="no type holds both exactly"):
        trained.evaluate(events(engine.table(frame)), events(engine.table(later)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: r.recommend([{"user": 1, "time": 1, "items": 1}]), DataError, "mean 'items'"),
        (lambda r: r.recommend([{"user": 1, "time": 1, "item": "a"}]), DataError, "held numbers"),
        (lambda r: r.recommend([{"user": 1, "time": 1, "item": [1]}]), DataError, "explode"),
        (lambda r: r.recommend([{"user": None, "time": 1, "item": 1}]), DataError, "null"),
        (lambda r: r.recommend(Events(walks(), "item", "time")), DataError, "is the item"),
        (lambda r: r.fit(events(walks().assign(item=uuid.UUID(int=1)))), DataError, "UUID"),
        (lambda r: r.evaluate(events(walks()), None), TypeError, "later must be Events"),
        (lambda r: Recommender("Score"), DataError, "needs the name 'score'"),
        (lambda r: r.fit(walks()), TypeError, "must be Events"),
        (lambda r: r.fit(events(walks().assign(time=0))), DataError, "no order to learn"),
        (lambda r: r.fit(events(walks()), shuffle=False), TypeError, "no argument 'shuffle'"),
        (lambda r: Recommender("item").recommend(events(walks())), ValueError, "Call fit"),
        (lambda r: Recommender("item", config={"widht": 8}), ValueError, "mean 'width'"),
        (lambda r: Recommender("item", loss=None), TypeError, "takes no loss"),
    ],
)
def test_a_mistake_is_named(trained, call, error, message):
    with pytest.raises(error, match=message):
        call(trained)
