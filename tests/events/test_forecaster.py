"""The Forecaster learns any scale, sees nothing after a cut, and scores as pandas does."""

import numpy as np
import pandas as pd
import pytest
import torch

import orca
from orca.errors import DataError
from orca.events import Events, Forecaster, _chunks
from orca.events._forecast import level_shifts, windows
from orca.learn.pytorch.callbacks import ModelCheckpoint
from tests.events.engines import OnSpark

DAYS = pd.date_range("2026-01-01", periods=127)
HORIZON = 7
CUT = DAYS[-HORIZON]
SMALL = {"config": {"width": 16, "layers": 1}, "backend": "local", "seed": 0}


def sales(seed=0, shops=12):
    """Shops of very different sizes, with a weekend, promotions and noise."""
    random = np.random.default_rng(seed)
    frame = pd.MultiIndex.from_product([range(shops), DAYS], names=["shop", "day"]).to_frame(False)
    frame["promotion"] = random.random(len(frame)) < 0.2
    frame["region"] = np.where(frame.shop % 2, "north", "south")
    frame["size"] = 10.0 ** (frame.shop % 6 - 2)
    usual = 10 + 4 * (frame.day.dt.weekday > 4) + 5 * frame.promotion
    frame["sold"] = frame["size"] * (usual + random.normal(0, 0.5, len(frame)))
    return frame.sample(frac=1, random_state=0)


def events(frame):
    return Events(frame, "shop", "day")


def forecaster(**keywords):
    return Forecaster("sold", HORIZON, **(SMALL | keywords))


@pytest.fixture(scope="module")
def informed():
    with forecaster(known="promotion", static="region") as trained:
        trained.fit(events(sales()).split(CUT)[0], 4)
    return trained


@pytest.fixture(scope="module")
def plain():
    with forecaster(quantiles=[0.975, 0.1, 0.025, 0.9]) as trained:
        trained.fit(events(sales()), 1)
    return trained


def test_new_series_of_any_scale_follow_their_known_columns(informed):
    frame = sales(seed=1, shops=60)
    earlier, later = events(frame).split(CUT)
    found = informed.forecast(earlier, later.data.drop(columns="sold")).merge(frame)
    errors = (found.prediction - found.sold).abs() / found["size"]
    assert len(found) == 60 * HORIZON
    assert errors.groupby(found["size"]).mean().max() < 0.8  # The noise alone gives 0.4.
    assert 0.65 < found.sold.between(found.q10, found.q90).mean() < 0.95


def test_it_stops_by_itself():
    with forecaster() as trained:
        assert len(trained.fit(events(sales(shops=1)[:30]), batch_size=256)) < 100


@pytest.mark.parametrize("seed", range(2))
def test_nothing_from_a_cut_off_on_changes_a_forecast(seed):
    random = np.random.default_rng(seed)
    cut = DAYS[random.integers(60, 110)]
    frame = sales(shops=3)
    changed = frame.assign(sold=frame.sold.where(frame.day < cut, -1e6 * random.random(len(frame))))
    found = []
    for each in (frame, changed[::-1]):
        earlier, later = events(each).split(cut)
        with forecaster(known="promotion") as trained:
            trained.fit(earlier, max_steps=3)
        found.append(trained.forecast(earlier, later))
    pd.testing.assert_frame_equal(*found, check_exact=True)


def test_a_training_window_sees_nothing_after_its_cut(plain):
    network = plain.estimator.get_model()
    context = 35
    values = torch.rand(1, 2 * context + HORIZON - 1, dtype=torch.float64) + 1
    labels = torch.zeros(1, 3 + values.shape[1], dtype=torch.long)
    labels[0, :3] = torch.tensor([context + 4, 1, 1])
    seen = []
    network.members[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for factor in (1, 50):
        values[:, context + 4 :] *= factor
        network(torch.zeros(1, 0), torch.zeros(1, 0, dtype=torch.long), values, labels=labels)
    torch.testing.assert_close(*seen, rtol=0, atol=0)


def test_a_missing_period_is_unknown_and_not_zero(plain):
    frame = sales(shops=2)
    is_gap = frame.day.between(DAYS[-12], DAYS[-3])
    without = plain.forecast(events(frame[~is_gap]))
    pd.testing.assert_frame_equal(
        plain.forecast(events(frame.assign(sold=frame.sold.mask(is_gap)))), without
    )
    assert np.allclose(without.prediction, plain.forecast(events(frame)).prediction, rtol=0.3)


def test_odd_series_are_forecast_and_quantiles_never_cross(plain):
    series = {
        "zeros": [0.0] * 40,
        "constant": [5.0] * 40,
        "one value": [3.0],
        "two values": [3.0, 4.0],
        "negative": -100 + np.arange(40) % 2,
        "far from 0": 1e12 + np.arange(40) % 2,
        "spikes": [0, 0, 0, 0, 900] * 8,
        "no value": [np.nan] * 3,
    }
    parts = [
        pd.DataFrame({"shop": name, "day": DAYS[: len(each)], "sold": each})
        for name, each in series.items()
    ]
    found = plain.forecast(events(pd.concat(parts))).set_index("shop")
    assert list(found.columns) == ["day", "prediction", "q2.5", "q10", "q90", "q97.5"]
    assert found.loc["no value"].prediction.isna().all()
    found = found.drop("no value")
    assert (np.diff(found[["q2.5", "q10", "prediction", "q90", "q97.5"]]) >= 0).all()
    assert (found.drop("negative")["q2.5"] >= 0).all()
    expected = {"zeros": 0, "constant": 5, "one value": 3, "negative": -99.5, "far from 0": 1e12}
    for name, level in expected.items():
        assert np.abs(found.prediction[name] - level).max() < (1e-3 if level in (0, 5) else 2)
    assert list(found.day["one value"]) == list(DAYS[1 : 1 + HORIZON])


def parts_of(values, season, seasons=3):
    """Split a window that ends with these values, for a horizon of one season."""
    context = torch.full((1, seasons * season), torch.nan, dtype=torch.float64)
    context[0, -len(values) :] = torch.tensor(values)
    known = torch.zeros(1, (seasons + 1) * season, 0)
    return windows.split(context, known, season, season, tries_logs=True)


def untrained_forecast(parts):
    return parts.unscaled(parts.bases @ torch.tensor(windows.FIRST_WEIGHTS))[0].numpy()


def test_a_trend_shorter_than_a_season_is_not_taken_for_one():
    assert untrained_forecast(parts_of(100.0 + 5 * np.arange(11), 12)).min() > 135


def test_a_season_shows_in_opening_hours_alone():
    day = np.full(24, np.nan)
    day[9:17] = [10, 20, 30, 60, 60, 30, 20, 10]
    found = untrained_forecast(parts_of(np.tile(day, 3), 24))
    assert np.allclose(found[9:17], day[9:17], rtol=0.15)


@pytest.mark.parametrize("weeks", [45, 52, 70])
def test_a_single_season_does_not_hide_the_noise(weeks):
    values = np.random.default_rng(0).normal(0, 1, weeks)
    parts = parts_of(values, 52)
    assert 0.9 < parts.noise * parts.scale / np.abs(np.diff(values)).mean() < 2


@pytest.mark.parametrize("jump", [40, -40])
@pytest.mark.parametrize("since", [3, 12, 30])
def test_a_level_shift_is_neither_a_trend_nor_a_season(since, jump):
    days = np.arange(42)
    usual = 50 + 8 * (days % 7 == 0) + jump * (days >= 35 - since)
    values = usual[:35] + np.random.default_rng(0).normal(0, 1, 35)
    assert np.abs(untrained_forecast(parts_of(values, 7, 5)) - usual[35:]).max() < 3


@pytest.mark.parametrize("change", ["spike", "last value", "spike before a gap", "known cause"])
def test_other_jumps_are_no_level_shift(change):
    context = torch.tensor(np.random.default_rng(0).normal(0, 1, (1, 35)))
    known = torch.zeros(1, 35, 1)
    if change == "known cause":
        known[0, 30:] = 1
        context[0, 30:] += 40
    else:
        context[0, 34 if change == "last value" else 20] += 40
    if change == "spike before a gap":
        context[0, 21] = torch.nan
    found = level_shifts.removed(context, known, 7)
    torch.testing.assert_close(found, context, rtol=0, atol=0, equal_nan=True)


def test_intermittent_demand_keeps_its_upper_quantile_near_its_values(plain):
    random = np.random.default_rng(0)
    frame = sales()
    frame["sold"] = random.integers(1, 6, len(frame)) * (random.random(len(frame)) < 0.4)
    assert plain.forecast(events(frame)).q90.max() < 10


def test_codes_and_the_entity_are_categories(recwarn):
    frame = pd.DataFrame({"shop": np.arange(2200) // 2, "day": np.arange(2200) % 2, "sold": 1.0})
    frame["zip"] = (10_000 + frame.shop).astype(str)
    frame["key"] = frame.zip.str.encode("ascii")
    frame["area"] = 3 * frame.shop
    with forecaster(static=["shop", "zip", "key", "area"]) as trained:
        trained.fit(events(frame), max_steps=1)
    tables = trained.estimator.get_model().members[0].static
    assert [each.num_embeddings for each in tables] == [2 + 1100] * 3
    assert not recwarn.list


def test_the_future_of_business_days_may_have_weekends():
    frame = sales(shops=2)
    earlier, later = events(frame[frame.day.dt.weekday < 5]).split(DAYS[-14])
    with forecaster(known="promotion") as trained:
        trained.fit(earlier, max_steps=1)
    pd.testing.assert_frame_equal(
        trained.forecast(earlier, frame), trained.forecast(earlier, later)
    )


def test_a_backtest_ends_with_the_last_value_and_one_quantile_has_no_coverage():
    frame = sales(shops=2)
    frame["sold"] = frame.sold.where(frame.day < CUT)
    found = forecaster(quantiles=[0.9]).backtest(events(frame), 1, max_steps=1).iloc[0]
    assert (found.cutoff, found.test_rows) == (DAYS[-14], 2 * HORIZON)
    assert np.isnan(found.coverage)


def test_a_loaded_checkpoint_forecasts_and_continues_in_a_fit(informed, tmp_path):
    informed.estimator.save(tmp_path / "saved.ckpt")
    earlier, later = events(sales(shops=2)).split(CUT)
    with forecaster(known="promotion", static="region") as loaded:
        loaded.estimator.load(tmp_path / "saved.ckpt")
        found, expected = (each.forecast(earlier, later) for each in (loaded, informed))
        pd.testing.assert_frame_equal(found, expected)
        (epoch,) = loaded.fit(earlier, max_steps=1)
    assert (epoch["epoch"], epoch["batch_count"]) == (len(informed.estimator.history) + 1, 1)
    found, expected = (each.forecast(earlier, later) for each in (loaded, informed))
    assert np.allclose(found.prediction, expected.prediction, rtol=0.02)


def test_a_checkpoint_keeps_the_season_and_the_frequency(tmp_path):
    def cycles(season, step):
        times = np.arange(200)
        return Events({"id": times * 0, "t": times * step, "sold": times % season}, "id", "t")

    with forecaster() as first, forecaster() as loaded:
        first.fit(cycles(6, 1), max_steps=1)
        loaded.estimator.load(first.estimator.save(tmp_path / "saved.ckpt"))
        for each in first, loaded:
            each.fit(cycles(9, 2), max_steps=1)
    found, expected = (each.forecast(cycles(9, 2)) for each in (loaded, first))
    pd.testing.assert_frame_equal(found, expected)
    other = forecaster(config=SMALL["config"] | {"season": 9})
    other.estimator.load(tmp_path / "saved.ckpt")
    with pytest.raises(ValueError, match="trained with another season"):
        other.fit(cycles(9, 1))
    wider = forecaster(quantiles=[0.01, 0.99])
    wider.estimator.load(tmp_path / "saved.ckpt")
    with pytest.raises(ValueError, match="another set of quantiles"):
        wider.forecast(cycles(9, 1))


def test_a_known_column_may_be_called_age():
    frame = sales(shops=2)
    frame["days"] = frame.day.dt.dayofyear
    forecasts = []
    for name in "days", "age":
        earlier, later = events(frame.rename(columns={"days": name})).split(CUT)
        with forecaster(known=name) as trained:
            trained.fit(earlier, max_steps=2)
        forecasts.append(trained.forecast(earlier, later))
    pd.testing.assert_frame_equal(*forecasts)


def test_a_forecast_does_not_depend_on_other_series(informed, monkeypatch):
    earlier, later = events(sales()).split(CUT)
    together = informed.forecast(earlier, later)
    monkeypatch.setattr(_chunks, "_CHUNK_ENTITIES", 1)
    pd.testing.assert_frame_equal(informed.forecast(earlier, later), together, rtol=1e-5)


def test_a_backtest_scores_what_a_fit_at_each_cut_off_forecasts():
    frame = sales(shops=3).sort_values("day")
    frame = frame[(frame.shop != 1) | (frame.day != DAYS[-2])]
    found = forecaster().backtest(events(frame), 2, max_steps=2)
    assert list(found.cutoff) == [DAYS[-14], CUT]

    earlier = frame[frame.day < CUT]
    with forecaster() as trained:
        trained.fit(events(earlier), max_steps=2)
    rows = trained.forecast(events(earlier)).merge(frame)
    week_ago = earlier.assign(day=earlier.day + pd.Timedelta(days=7), naive=earlier.sold)
    rows = rows.merge(week_ago[["shop", "day", "naive"]])
    scales = earlier.groupby("shop").sold.agg(lambda sold: sold.diff(7).abs().mean())
    expected = {"test_rows": 20, "coverage": rows.sold.between(rows.q10, rows.q90).mean()}
    for prefix, guess in (("", rows.prediction), ("naive_", rows.naive)):
        errors = (guess - rows.sold).abs()
        expected[f"{prefix}mae"] = errors.mean()
        expected[f"{prefix}smape"] = (200 * errors / (guess.abs() + rows.sold.abs())).mean()
        expected[f"{prefix}mase"] = (errors / rows.shop.map(scales)).mean()
    assert found.drop(columns="cutoff").iloc[1].to_dict() == pytest.approx(expected)


def test_a_backtest_refuses_a_fold_that_a_stray_time_leaves_empty():
    frame = sales(shops=2)
    stray = frame[:1].assign(shop=99, day=pd.Timestamp("2051-01-01"))
    with pytest.raises(DataError, match="stray late times in 'day'"):
        forecaster().backtest(events(pd.concat([frame, stray])), 1, max_steps=1)


def test_a_backtest_keeps_no_files(tmp_path):
    sharded = forecaster(sharding="full", model_dir=tmp_path)
    found = sharded.backtest(events(sales()), 1, epochs=1)
    pd.testing.assert_frame_equal(found, forecaster().backtest(events(sales()), 1, epochs=1))
    with pytest.raises(ValueError, match="A backtest takes no ModelCheckpoint"):
        sharded.backtest(events(sales()), callbacks=ModelCheckpoint(tmp_path / "best"))
    assert not list(tmp_path.iterdir())


def test_an_export_forecasts_the_same_from_lists_of_dicts_and_plots_it(informed, tmp_path):
    earlier, later = events(sales(shops=2)).split(CUT)
    model = orca.load_model(informed.export(tmp_path / "model"))
    request, future = (
        each.data.astype({"day": str}).to_dict("records") for each in (earlier, later)
    )
    found = model.forecast(request, future)
    expected = informed.forecast(earlier, later)
    pd.testing.assert_frame_equal(found, expected.assign(day=expected.day.dt.date))

    pytest.importorskip("matplotlib").use("agg")
    _, second = model.plot(request, future).axes
    assert second.get_title() == "1"
    assert list(second.lines[1].get_ydata()) == list(found.prediction[HORIZON:])
    band = second.collections[0].get_paths()[0].vertices[:, 1]
    assert set(band) == {*found.q10[HORIZON:], *found.q90[HORIZON:]}


def test_spark_trains_and_gives_the_local_results(spark, informed):
    engine = OnSpark(spark)
    frame = sales(shops=3)
    earlier, later = events(engine.table(frame)).split(CUT)
    with forecaster(known="promotion", static="region") as trained:
        trained.fit(earlier, max_steps=2)
    found = pd.DataFrame(engine.records(trained.forecast(earlier, later.data)))
    found = found.sort_values(["shop", "day"], ignore_index=True)
    expected = trained.forecast(*events(frame).split(CUT))
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-5)
    with pytest.raises(DataError, match="future has no row for the series 1 at 2026-05-01"):
        informed.forecast(earlier, later.data.where("shop != 1"))


def by_entity(name):
    return Events(sales().rename(columns={"shop": name}), name, "day").split(CUT)


def with_future(model, change):
    earlier, later = events(sales(shops=2)).split(CUT)
    return model.forecast(earlier, change(later.data))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: with_future(f, lambda rows: None), DataError, "Pass future"),
        (lambda f: with_future(f, lambda rows: rows[1:]), DataError, "future has no row"),
        (lambda f: with_future(f, lambda rows: rows[["shop", "day"]]), DataError, "'promotion'"),
        (lambda f: with_future(f, lambda rows: pd.concat([rows] * 2)), DataError, "two rows"),
        (lambda f: with_future(f, lambda rows: rows[["day"]]), DataError, "In future.*'shop'"),
        (lambda f: f.forecast(*by_entity("q10")), DataError, "needs the name 'q10'"),
        (lambda f: f.fit(events(pd.concat([sales()] * 2))), DataError, "two rows for one period"),
        (lambda f: f.fit(events(sales().assign(sold=np.inf))), DataError, "infinite"),
        (lambda f: f.fit(events(sales().assign(sold="3"))), DataError, "needs numbers"),
        (lambda f: f.fit(events(sales().assign(sold=None))), DataError, "nothing to learn"),
        (lambda f: f.fit(events(sales().eval("region = sold"))), DataError, "'region' changes"),
        (lambda f: f.fit(events(sales().assign(day=range(1524)))), DataError, "holds numbers"),
        (lambda f: f.backtest(events(sales()), 30), DataError, "Fewer folds"),
        (lambda f: forecaster(frequency="W").fit(events(sales())), DataError, "period of 7 days"),
        (lambda f: forecaster(known="sold"), ValueError, "named twice"),
        (lambda f: forecaster(quantiles=[10, 90]), ValueError, "between 0 and 1"),
        (lambda f: Forecaster("sold", 10**6), ValueError, "at most 2,048"),
    ],
)
def test_a_mistake_is_named(informed, call, error, message):
    with pytest.raises(error, match=message):
        call(informed)
