"""The Forecaster learns any scale, sees nothing after a cut, and scores as pandas does."""

import numpy as np
import pandas as pd
import pytest
import torch

import orca
from orca.errors import DataError
from orca.events import Events, Forecaster, _chunks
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
